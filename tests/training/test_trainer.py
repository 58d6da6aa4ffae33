"""What a run writes and shows, its callbacks, and using it afterwards."""

import io
import json
import math
import sys

import jax
import numpy as np
import optax
import pytest

import maxtrn
from helpers import TEXTS, assert_close, assert_same, cli, refused, tiny, write_jsonl
from maxtrn.data.loader import validation_batches


def test_run_directory_has_the_fixed_files(straight):
    folder = straight.directory.path
    *rows, validation = straight.history()
    assert [row["step"] for row in rows] == [*range(1, 13)] and rows[-1]["tokens"] == 12 * 8 * 16
    assert rows[0]["loss"] == pytest.approx(math.log(258), 0.01) and rows[-1]["loss"] < rows[0]["loss"] - 1
    assert [row["learning_rate"] for row in rows[:2]] == [0.005, 0.01] and rows[0]["mfu"] is None
    assert all(row["tokens_per_second"] == pytest.approx(128 / row["step_seconds"]) for row in rows)
    summary = json.loads((folder / "summary.json").read_text())
    expected = {"steps": 12, "loss": rows[-1]["loss"], **{key: validation[key] for key in ("val_loss", "val_bpb")}}
    assert expected.items() <= summary.items() and summary["versions"]["jax"] == jax.__version__
    assert summary["train_seconds"] == pytest.approx(sum(row["step_seconds"] for row in rows))
    assert json.loads((folder / "config.json").read_text())["model"]["vocab_size"] == 258
    log = (folder / "train.log").read_text()
    for words in (
        "1 x cpu",
        "fsdp=1",
        "14,480 parameters",
        "attention=xla, loss=xla, mlp=xla, norm=xla",
        "step 12/12  loss",
    ):
        assert words in log


def test_eval_agrees_with_the_logits_and_with_training(straight, config, capsys, tmp_path):
    text = "the naïve cat sees a café."
    path, model = write_jsonl(tmp_path / "one.jsonl", [text]), maxtrn.load(straight.directory.path)
    ids = np.array([[256, *text.encode(), 257]])
    nats = np.array(optax.softmax_cross_entropy_with_integer_labels(model.logits(ids[:, :-1]), ids[:, 1:])[0])
    status, out, _ = cli(capsys, "eval", straight.store.directory / "12", "--data", path, "--seq-len", 40, "--json")
    expected = {"loss": nats.mean(), "bpb": nats[:-1].mean() / math.log(2), "perplexity": np.exp(nats.mean())}
    expected = {name: pytest.approx(value, 1e-5) for name, value in expected.items()}
    expected |= {"tokens": len(nats), "documents": 1, "dropped": 0}
    expected |= {"seq_len": 40, "objective": "lm", "precision": "fp32", "step": 12}
    assert (status, json.loads(out)) == (0, expected)


def test_evaluate_can_stop_after_some_batches(config):
    trainer = maxtrn.Trainer(config(), valid=[text.upper() for text in TEXTS])
    data = trainer.config.data
    batches = validation_batches(trainer.corpus.valid, trainer.tokenizer, data, data.batch_size)
    first, second, *_ = (np.count_nonzero(batch["weights"]) for batch in batches)
    assert [trainer.evaluate(max_batches=count)["val_tokens"] for count in (1, 2)] == [first, first + second]
    assert trainer.evaluate(max_batches=99) == trainer.evaluate()
    with pytest.raises(maxtrn.InputError, match="max_batches must be at least 1"):
        trainer.evaluate(max_batches=0)


@pytest.mark.slow
def test_validation_does_not_depend_on_accumulation(config, corpus, tmp_path):
    """Fault 7 (pytorch/torchtitan#4167): validation loss was divided by the accumulation count."""
    valid = write_jsonl(tmp_path / "valid.jsonl", TEXTS[:7])
    for rows in (8, 2):
        trainer = maxtrn.Trainer(
            config(f"data.valid={valid}", f"data.micro_batch_size={rows}", f"run.dir={tmp_path}/{rows}")
        )
        result = trainer.fit()
        scores = maxtrn.load(result.run_dir).evaluate(valid)
        assert trainer.setup.accumulation == 8 // rows
        assert (result.val_loss, result.val_bpb) == pytest.approx((scores["loss"], scores["bpb"]), 1e-5)


def test_generate_continues_a_memorised_text_and_stops(config, capsys):
    text = "the naïve cat sees a dog"
    settings = config(
        "train.steps=80", "data.tokenizer=bpe:265", "data.seq_len=32", "data.holdout=0", "optimizer.lr=0.02"
    )
    result = maxtrn.Trainer(settings, data=[text] * 30).fit()
    assert result.val_loss is None
    assert cli(capsys, "generate", result.run_dir, "--prompt", "the", "--temperature", 0)[:2] == (0, text[3:] + "\n")
    model = maxtrn.load(result.run_dir)
    hot = [model.generate("the", 20, temperature=5, seed=seed) for seed in (0, 0, 1)]
    assert hot[0] == hot[1] != hot[2]
    with pytest.raises(maxtrn.InputError, match="token id 265 is beyond"):
        model.logits([[1, 265]])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["eval", "{run}/nowhere", "--data", "x"], "does not exist"),
        (["eval", "{run}", "--data", "{run}/none.txt"], "none.txt does not exist"),
        (["eval", "{run}", "--data", "x", "--objective", "ml"], "no objective named 'ml'"),
        (["eval", "{run}", "--data", "x", "model.width=8"], "cannot be set here"),
        (["generate", "{run}", "--prompt", "a", "--temperature", "-1"], "0 or more"),
        (["generate", "{run}"], "--prompt"),
        (["trian"], "Did you mean train?"),
    ],
)
def test_bad_arguments(arguments, words, straight, capsys):
    assert words in refused(capsys, *(argument.format(run=straight.directory.path) for argument in arguments))


def test_hooks_run_in_order_and_early_stopping_ends_the_run(config):
    calls = []

    class Spy(maxtrn.Callback):
        def on_gradients(self, grads):
            return {**grads, "norm.scale": grads["norm.scale"] * 0}

        def on_step_end(self, trainer, metrics):
            metrics["double"] = 2 * trainer.step

    for name in ("fit_start", "step_start", "epoch_end", "eval_start", "eval_end", "log", "save", "fit_end"):
        setattr(Spy, f"on_{name}", lambda self, trainer, *_, name=name: calls.append(f"{trainer.step} {name}"))
    settings = config("train.eval_every=2", "train.log_every=3", "data.batch_size=24", "run.peak_tflops=1")
    trainer = maxtrn.Trainer(settings, [Spy(), maxtrn.EarlyStopping(patience=1, min_delta=9)])
    assert trainer.fit().steps == 4
    assert " ".join(calls) == (
        "0 fit_start 0 step_start 1 step_start 2 eval_start 2 eval_end 2 log 2 save 2 step_start 3 epoch_end 3 log "
        "3 step_start 4 eval_start 4 eval_end 4 log 4 save 4 log 4 fit_end"
    )
    row = trainer.history()[1]
    flops = 6 * (14_480 - 258 * 16) + 12 * 2 * 16 * 16
    assert row["double"] == 6 and row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e12)
    assert (trainer.state.params["norm.scale"] == 1).all()
    assert maxtrn.Trainer(settings, again := maxtrn.EarlyStopping()).fit().steps == 4
    assert (again.waited, again.best) == (1, trainer.history()[0]["val_loss"])


def test_misspelt_hook_is_refused(config):
    class Mine(maxtrn.Callback):
        def on_train_step_end(self, trainer, metrics):
            pass

    with pytest.raises(maxtrn.InputError, match="Did you mean on_step_end"):
        maxtrn.Trainer(config(), [Mine()])


def test_looking_between_steps_shows_the_truth_and_changes_nothing(config, straight):
    trainer = maxtrn.Trainer(config())
    for metrics in trainer.steps():
        if metrics["step"] == 2:
            params, grads, seen = trainer.parameters(), trainer.gradients(), trainer.activations()
            tokens = trainer.next_batch()["tokens"]
    assert_same(trainer.state, straight.state)
    assert grads.keys() == params.keys()
    assert optax.tree.norm(grads) == pytest.approx(trainer.history()[2]["grad_norm"], 1e-5)
    assert list(seen)[:4] == ["embedding", "layers.0.attention", "layers.0.mlp", "layers.0.output"]
    assert_same(seen["embedding"], params["embedding.table"][tokens])
    assert_close(seen["layers.1.output"], seen["layers.0.output"] + seen["layers.1.attention"] + seen["layers.1.mlp"])


def test_terminal_gets_a_bar_and_the_window_a_profile(corpus, tmp_path, capsys, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    more = "train.profile_start=3", "train.sample_tokens=5", "train.sample_prompt=the"
    status, out, _ = cli(capsys, "train", "base", *tiny(corpus, tmp_path / "[red] run"), *more)
    shown = terminal.getvalue()
    assert status == 0 and "━" in shown and "step 12/12" in shown and "MFU n/a" in shown and "[red] run" in shown
    assert "Bits per byte: " in out and "Sample:\nthe" in out and out.endswith(f"{tmp_path}/[red] run\n")
    assert len(list(tmp_path.glob("*/tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
