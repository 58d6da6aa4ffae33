"""SFT, DPO and ORPO against TRL, and the faults that users met in other trainers."""

import json
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, cli, learning, refused
from maxtrn.kernels.compute import running
from maxtrn.objectives.orpo import orpo
from maxtrn.objectives.pairs import reply_scores
from maxtrn.pretrained.tensors import their_tensors
from maxtrn.training.reference import gather_scores
from oracles import reopened
from tuning import PAIRS, chat_model, settings, trainer, turn, write_rows

CHATS = [{key: [turn("user" if key == "prompt" else "assistant", text)] for key, text in row.items()} for row in PAIRS]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    chat_model(folder := tmp_path_factory.mktemp("start"))
    return folder


def their_answer(start, moved, objective, tmp_path, **options):
    """TRL's loss and gradients on all the rows at once, for the model `moved` from `start`."""
    import datasets
    import transformers
    import trl
    import trl.experimental.orpo

    model, given, rows = reopened(moved), {}, CHATS
    model.get_input_embeddings().padding_idx = None  # Transformers would not train the row of the EOS.
    if objective == "sft":
        kinds, rows = (
            (trl.SFTTrainer, trl.SFTConfig),
            [{"prompt": r["prompt"], "completion": r["chosen"]} for r in rows],
        )
    elif objective == "dpo":
        kinds, given = (trl.DPOTrainer, trl.DPOConfig), {"ref_model": reopened(start)}
    else:
        # It ends every reply with an EOS of its own, so it gets the template's text without one.
        kinds = trl.experimental.orpo.ORPOTrainer, trl.experimental.orpo.ORPOConfig
        rows = [{**row, "prompt": f"<|bos|>u:{row['prompt']}<|eos|>a:"} for row in PAIRS]
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    theirs = kinds[0](
        model,
        args=kinds[1](str(tmp_path / "trl"), **plain, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(start),
        **given,
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    logged = getattr(theirs, "_stored_metrics", None) or theirs._metrics
    return loss.item(), {name: weight.grad.numpy() for name, weight in model.named_parameters()}, logged["train"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "ours", "theirs"),
    [
        ("sft", "", {}),
        ("dpo", "", {}),
        ("dpo", "train.options.loss=hinge train.options.beta=0.5", {"loss_type": ["hinge"], "beta": 0.5}),
        ("dpo", "train.options.loss=ipo train.reference=precomputed", {"loss_type": ["ipo"]}),
        ("orpo", "train.options.beta=0.7", {"beta": 0.7}),
    ],
)
def test_loss_and_gradients_equal_trls(objective, ours, theirs, start, tmp_path):
    """Ours is packed, spread over two replicas and accumulated. A step first parts it from its reference."""
    more = f"train.objective={objective} {ours} train.steps=1 data.micro_batch_size=2 mesh.cpu_devices=2"
    run = trainer(start, tmp_path / "run", more, "data.seq_len=96 model.max_positions=64", valid=PAIRS * 2)
    run.fit()
    moved = maxtrn.convert(tmp_path / "run", tmp_path / "moved")
    loss, expected, logged = their_answer(start, moved, objective, tmp_path, **theirs)
    (batch,) = maxtrn.data.loader.validation_batches(run.corpus.train, run.tokenizer, run.config.data, 8)
    grads, shape = jax.device_get(run.gradients(batch)), maxtrn.load(moved).shape
    tensors = their_tensors(
        run.setup.model.module_type.hugging_face.weights(shape), {k: x.shape for k, x in grads.items()}
    )
    assert_close({tensor.name: tensor.gather(lambda name, at: grads[name][at]) for tensor in tensors}, expected, 2e-4)
    scores = maxtrn.load(tmp_path / "run").evaluate(PAIRS)
    assert [run.progress.val_loss, scores["loss"]] == pytest.approx([loss] * 2, 1e-4)
    names = {"chosen": "reward_chosen", "rejected": "reward_rejected", "margins": "margin", "accuracies": "accuracy"}
    for key, name in names.items() if objective != "sft" else ():
        assert scores[name] == pytest.approx(logged[f"rewards/{key}"][-1], 1e-3)


def one_pair(means):
    """A model whose two replies, of two tokens each, have these mean log-probabilities."""
    batch = {
        "segments": np.array([[0, 0, 0, 1, 1, 1]]),
        "replies": np.array([[0, 1, 1] * 2]),
        "weights": np.ones((1, 1)),
    }
    nats = jnp.array([[9, -means[0], -means[0], 9, -means[1], -means[1]]])
    model = types.SimpleNamespace(eval=lambda: None, losses=lambda *_: nats)
    return model, batch | dict.fromkeys(("tokens", "positions", "targets"))


def test_nxds_orpo_leaves_the_prompt_out():
    odds = [mean - math.log(1 - math.exp(mean)) for mean in (-0.5, -2.0)]
    penalty = 0.1 * math.log(1 + math.exp(odds[1] - odds[0]))
    found = [orpo(*one_pair((-0.5, -2.0)), definition=name).total for name in ("nxd", "trl")]
    assert found == pytest.approx([0.5 + penalty, 10 / 3 + penalty])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_orpo_is_finite_when_the_model_is_certain(dtype):
    """Fault 13."""
    means = jnp.array([[a, b] for a in (0, -1e-8, -80) for b in (0, -1e-8, -80)], dtype)
    found = jax.jit(jax.vmap(jax.value_and_grad(lambda means: orpo(*one_pair(means)).total)))(means)
    assert all(jnp.isfinite(x).all() for x in found)


@pytest.mark.parametrize("backend", ["xla", pytest.param("nki", marks=pytest.mark.slow)])
def test_a_packed_pair_scores_as_it_does_alone(backend, start, tmp_path):
    """Fault 8."""
    more, scores = f"train.objective=orpo data.seq_len=128 kernels.attention={backend} kernels.interpret=true", []
    for pack in (True, False):
        run = trainer(start, tmp_path, more, f"data.pack={pack} kernels.norm=xla kernels.loss=xla", data=PAIRS[:5])
        (batch,) = maxtrn.data.loader.validation_batches(run.corpus.train, run.tokenizer, run.config.data, 5)
        with running(run.layout, run.setup.compute):
            found = jax.jit(reply_scores)(run.setup.model.bind(run.state.params, {}), batch)
        assert batch["weights"].sum(1).max() > 1 if pack else batch["weights"].sum(1).max() == 1
        scores.append(np.sort(np.asarray(found)[batch["weights"] > 0], 0))
    assert_close(*scores)


def test_a_tuned_model_stops_and_keeps_the_template_that_it_was_given(config, tmp_path, capsys):
    """Fault 12, on a model that had no template, and by epochs."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Yo!"}])
    more = "train.objective=sft", "train.epochs=60", "data.batch_size=1", "data.seq_len=40", "data.holdout=0"
    run = maxtrn.Trainer(config(f"data.train={rows}", *more, "train.scan_layers=true", "optimizer.lr=0.02"))
    assert run.fit().steps == 60
    assert "instruction, output with no template; 0 truncated" in (tmp_path / "run/train.log").read_text()
    assert cli(capsys, "generate", tmp_path / "run", "--chat", "--prompt", "Hi", "--temperature", 0)[1] == "Yo!\n"


@pytest.mark.parametrize(
    "more",
    [
        "train.reference=precomputed",
        pytest.param("train.reference=live model.dropout=0.3", marks=pytest.mark.slow),
        pytest.param("train.reference=base lora.rank=2", marks=pytest.mark.slow),
    ],
)
def test_the_reference_never_moves(more, start, tmp_path, capsys):
    """Fault 14."""
    train = write_rows(tmp_path / "train.jsonl", PAIRS)
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS[1:])
    more = (
        more,
        f"train.objective=dpo mesh.cpu_devices=2 data.batch_size=4 train.steps=7 data.train={train} data.valid={rows}",
    )
    whole, first = (trainer(start, tmp_path / name, *more, data=None) for name in ("whole", "parts"))
    whole.fit()
    assert next(metrics for metrics in first.steps() if metrics["step"] == 5)
    first.close()
    second = trainer(start, tmp_path / "parts", *more, data=None)
    assert (second.step, second.fit().steps) == (5, 7)
    history = learning(tmp_path / "whole")
    assert history == learning(tmp_path / "parts") and history[1]["loss"] == pytest.approx(math.log(2), 1e-5)
    assert history[-1]["val_margin"] > 0.1 and history[-1]["val_accuracy"] > 0.9
    np.testing.assert_array_equal(*(gather_scores(run.corpus.train) for run in (whole, second)))
    saved = json.loads((tmp_path / "parts/checkpoints/7/metadata/metadata.json").read_text())["arrays"]
    assert [name for name in saved if name.startswith("frozen.")] in ([], ["frozen.reference.scores"])
    scores = json.loads(cli(capsys, "eval", tmp_path / "parts", "--data", rows, "--json")[1])
    assert scores["bpb"] is None
    names = "loss", "perplexity", "tokens", "nll", "reward_chosen", "reward_rejected", "margin", "accuracy"
    assert [history[-1][f"val_{name}"] for name in names] == pytest.approx([scores[name] for name in names], 1e-3)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("train.options.loss=kto", "hinge, ipo, sigmoid"),
        ("train.options.beta=0", "above 0"),
        ("train.options.gamma=1", "gamma"),
        ("train.reference=base", "Set lora.rank"),
    ],
)
def test_bad_options_are_refused(more, words, start, tmp_path, capsys):
    rows = f"data.train={write_rows(tmp_path / 'rows.jsonl', PAIRS)}"
    assert words in refused(
        capsys, "train", "base", *settings(start, tmp_path / "run", rows, "train.objective=dpo", more)
    )
