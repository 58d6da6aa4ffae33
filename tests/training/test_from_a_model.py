"""A run from a model trains the user's class and tokenizer, on batches that suit it, and says whether it helped."""

import collections
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

import maxtrn
from helpers import assert_same, cli, learning, refused, tiny
from maxtrn.models.families.llama import Llama
from maxtrn.tokenizers.tokenizer import ByteTokenizer
from oracles import TOKENS, oracle, reopened, their_logits
from tuning import PAIRS, chat_model, settings, trainer, write_rows

TEXTS = [f"{number} squared is {number * number}." for number in range(60)]
ON_TEXT = "train.objective=lm data.seq_len=32"


@maxtrn.register_model("cooled")
class Cooled(Llama):
    def __call__(self, tokens, positions, segments):
        return super().__call__(tokens, positions, segments)[..., ::-1] / 8


@maxtrn.register_model("with_gain")
class WithGain(Llama):
    def __init__(self, shape, *, rngs):
        super().__init__(shape, rngs=rngs)
        self.gain = nnx.Param(np.ones(1, np.float32))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    chat_model(folder)
    return folder


@pytest.mark.slow
def test_the_users_own_forward_pass_is_trained_validated_scored_and_sampled(start, tmp_path, monkeypatch):
    run = trainer(
        start, tmp_path, ON_TEXT, "model.name=cooled optimizer.lr=0 train.steps=1", data=TEXTS, valid=["Other text."]
    )
    batch = run.next_batch()
    logits = run.setup.model.bind(run.state.params, run.state.frozen)(
        batch["tokens"], batch["positions"], batch["segments"]
    )
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), batch["targets"][..., None], -1)[..., 0]
    result = run.fit()
    assert result.loss == pytest.approx((losses * batch["weights"]).sum() / batch["weights"].sum(), rel=1e-5)

    model = maxtrn.load(tmp_path)
    theirs = their_logits(reopened(start)).detach().numpy()
    np.testing.assert_allclose(model.logits(TOKENS), theirs[..., ::-1] / 8, atol=1e-4)
    assert model.evaluate(["Other text."], seq_len=32)["loss"] == pytest.approx(result.val_loss, rel=1e-5)
    ids = [5, 6, 7]
    for token in model.generate(ids.copy(), max_tokens=3, temperature=0):
        assert token == model.logits([ids])[0, -1, :258].argmax()
        ids.append(token)
    assert len(ids) > 3
    monkeypatch.setattr(Cooled, "hugging_face", Llama.hugging_face)
    with pytest.raises(maxtrn.InputError, match="has its own '__call__', which a llama model lacks"):
        maxtrn.convert(tmp_path, tmp_path / "export")


def test_a_class_with_other_parameters_is_refused(start, tmp_path):
    with pytest.raises(maxtrn.InputError, match=r"do not fit model.name=with_gain: 'gain'"):
        trainer(start, tmp_path, "model.name=with_gain")


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "lora.rank=2"])
def test_a_tokenizer_that_extends_the_models_is_used(start, tmp_path, more):
    backend = ByteTokenizer().library()
    backend.add_tokens(["It is", *(f"<new{index}>" for index in range(80))])
    backend.save(str(tmp_path / "more.json"))
    run = trainer(start, tmp_path / "run", f"data.tokenizer={tmp_path}/more.json train.steps=1", more)
    assert 258 in run.next_batch()["targets"] and run.config.model.vocab_size == 339
    run.fit()
    maxtrn.convert(tmp_path / "run", tmp_path / "out", merge=bool(more))
    assert reopened(tmp_path / "out").config.vocab_size == 339
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).token_to_id("It is") == 258


def test_a_tokenizer_with_other_ids_is_refused(start, tmp_path):
    definition = json.loads(ByteTokenizer().library().to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "other.json").write_text(json.dumps(definition))
    with pytest.raises(maxtrn.InputError, match=r"does not extend the tokenizer of .*: 2 of the model's 258 tokens"):
        trainer(start, tmp_path / "run", f"data.tokenizer={tmp_path}/other.json")


def test_a_model_with_no_tokenizer_needs_one_that_fits_or_ids(start, tmp_path, capsys):
    oracle("llama2", tmp_path / "bare", vocab_size=320)
    oracle("llama2", tmp_path / "wide", vocab_size=5000)
    text = write_rows(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])
    ids = write_rows(tmp_path / "ids.jsonl", [{"input_ids": list(range(first, 300))} for first in range(9)])

    def command(model, data, *more):
        return ["prepare", "base", f"model.init_from={tmp_path / model}", f"data.train={data}", *more]

    assert "has no tokenizer. Its vocabulary has 320 tokens" in refused(capsys, *command("bare", text))
    assert "would be trained anew" in refused(capsys, *command("bare", text, "data.tokenizer=bpe:320"))
    assert "has 258." in refused(capsys, *command("wide", text, f"data.tokenizer={start}"))
    assert cli(capsys, *command("bare", text, f"data.tokenizer={start}"))[0] == 0
    assert cli(capsys, *command("wide", ids))[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["llama3_8b_sft", "llama3_8b_dpo"])
def test_an_8b_recipe_takes_many_steps_over_2000_examples_and_each_once(start, tmp_path, recipe):
    rows = [{"prompt": f"{number}?", "chosen": "Yes", "rejected": "No"} for number in range(2000)]
    small = "mesh.tensor=1 mesh.cpu_devices=1 data.seq_len=256 data.holdout=0"
    config = maxtrn.load_config(recipe, [f"model.init_from={start}", f"run.dir={tmp_path}", *small.split()])
    config.train.reference = "live"
    run = maxtrn.Trainer(config, data=rows)
    assert (run.config.steps, run.config.optimizer.warmup_steps) == (32, 4)
    seen = collections.Counter()
    for step in range(run.config.steps):
        batch = run.data.batch(32 * step)
        for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True):
            seen.update(tuple(tokens[segments == segment]) for segment in set(segments) - {-1})
    assert set(seen.values()) == {1} and len(seen) == 2000 * (2 if "dpo" in recipe else 1)


@pytest.mark.slow
def test_an_epoch_is_one_and_a_second_can_be_added(start, tmp_path):
    class Count(maxtrn.Callback):
        pairs = 0

        def on_step_start(self, trainer, batch):
            self.pairs += batch["weights"].sum()

    more = "train.objective=orpo data.pack=false optimizer.schedule=constant train.steps=None"
    for folder, epochs, pairs in (("straight", 2, 24), ("extended", 1, 12), ("extended", 2, 12)):
        trainer(start, tmp_path / folder, more, f"train.epochs={epochs}", callbacks=(count := Count())).fit()
        assert count.pairs == pairs == len(PAIRS) * (2 if folder == "straight" else 1)
    assert learning(tmp_path / "extended") == learning(tmp_path / "straight")


@pytest.mark.slow
def test_a_run_from_a_model_validates_first_and_closes_with_before_and_after(start, tmp_path, capsys):
    data = [f"data.train={write_rows(tmp_path / 'a.jsonl', PAIRS[:9])}"]
    data += [f"data.valid={write_rows(tmp_path / 'b.jsonl', PAIRS[9:])}"]
    untouched = maxtrn.load(start).evaluate(PAIRS[9:], objective="sft")["loss"]
    died = maxtrn.Trainer(maxtrn.load_config("base", settings(start, tmp_path / "good", *data)))
    next(died.steps())
    died.close()
    shutil.rmtree(tmp_path / "good/checkpoints")  # As if it had been killed before it saved.
    for folder, rate, harms in (("good", 0.003, False), ("bad", 3.0, True)):
        status, out, err = cli(
            capsys, "train", "base", *settings(start, tmp_path / folder, *data, f"optimizer.lr={rate}")
        )
        first, *later = (row for row in learning(tmp_path / folder) if "val_loss" in row)
        summary = json.loads((tmp_path / folder / "summary.json").read_text())
        assert status == 0 and first["step"] == 0 and all(row["step"] for row in later)
        assert summary["start_val_loss"] == first["val_loss"] == pytest.approx(untouched, rel=1e-5)
        assert f"validation loss: {untouched:.4f} at step 0, {later[-1]['val_loss']:.4f} at step 4" in out
        assert ("Training did not help" in err) == harms


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    ["", "optimizer.name=muon optimizer.average=0.5 model.dropout=0.1 mesh.cpu_devices=2 mesh.zero1=true"],
)
def test_a_continued_job_has_the_losses_of_one_that_never_stopped(corpus, tmp_path, more):
    unset = ["optimizer.lr=None", "optimizer.warmup_steps=None", "checkpoint.every=4", "checkpoint.keep=9"]

    def fit(folder, *overrides):
        maxtrn.Trainer(
            maxtrn.load_config("base", [*tiny(corpus, tmp_path / folder), *unset, *more.split(), *overrides])
        ).fit()
        return [row for row in learning(tmp_path / folder) if row["step"] > 4]

    job = [f"model.init_from={tmp_path}/whole/checkpoints/4", "train.continue_job=true"]
    assert fit("whole") == fit("continued", *job)
    if not more:
        rates = [row["learning_rate"] for row in fit("other", *job, "optimizer.name=sgd") if "loss" in row]
        usual = [row["learning_rate"] for row in learning(tmp_path / "whole")[4:12]]
        assert rates == pytest.approx([usual[0] / 2, *usual[1:]])
        assert (
            "another optimizer.name), so the rate warms up again over 2" in (tmp_path / "other/train.log").read_text()
        )


@pytest.mark.slow
@pytest.mark.parametrize("more", ["lora.rank=2", "train.reference=precomputed"])
def test_a_continued_dpo_job_keeps_its_reference(start, tmp_path, more):
    common = f"train.objective=dpo checkpoint.every=2 {more}"
    trainer(start, tmp_path / "whole", common).fit()
    trainer(tmp_path / "whole/checkpoints/2", tmp_path / "continued", common, "train.continue_job=true").fit()
    assert learning(tmp_path / "continued") == learning(tmp_path / "whole")[2:]
    assert_same(maxtrn.load(tmp_path / "continued").params, maxtrn.load(tmp_path / "whole").params)
