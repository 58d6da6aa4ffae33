"""Training to a time budget: the clock, the ramp, the picks and the score."""

import json
import math
import time
import types

import jax
import numpy as np
import pytest

import maxtrn
from helpers import TEXTS, assert_close, cli, learning, refused, write_jsonl
from maxtrn.config.layouts import AXES
from maxtrn.kernels import compute, norm
from maxtrn.kernels.operation import Backend
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import KERNELS
from maxtrn.training import trainer as trainer_module
from maxtrn.training.budget import clock, sizing


class Pace(maxtrn.Callback):
    """Stands in for the time of day, which only steps, validations and saves move."""

    def __init__(self, monkeypatch, step=1.0, validation=0.0, save=0.0):
        self.now, self.step, self.validation, self.save, self.rows = 0.0, step, validation, save, []
        for module in (clock, trainer_module):
            fake = types.SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)
            monkeypatch.setattr(module, "time", fake)

    def on_step_start(self, trainer, batch):
        self.now += self.step
        self.rows.append(batch["tokens"])

    def on_eval_start(self, trainer):
        self.now += self.validation

    def on_save(self, trainer, step):
        self.now += self.save


def paced(config, pace, *overrides, startup=7.0):
    trainer = maxtrn.Trainer(config("optimizer.schedule=linear", *overrides), [pace])
    trainer.startup_seconds = startup
    return trainer


def test_a_stopwatch_agrees_with_the_clock_and_nothing_compiles_on_it(config):
    ends, compiles = {}, []

    class Stopwatch(maxtrn.Callback):
        def on_step_start(self, trainer, batch):
            # One slow step makes the clock cautious enough for a busy machine.
            time.sleep(0.7 if trainer.step == 5 else 0.04)

        def on_step_end(self, trainer, metrics):
            ends[trainer.step] = time.monotonic()

    def note(event, seconds, **_):
        compiles.extend([time.monotonic()] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    launch = time.monotonic()
    trainer = maxtrn.Trainer(config("train.budget_seconds=3", "data.ramp_stages=2"), [Stopwatch()])
    result = trainer.fit()
    jax.monitoring.unregister_event_duration_listener(note)
    summary, charged = json.loads(trainer.directory.summary.read_text()), ends[result.steps] - ends[5]
    assert 1 < charged <= 3
    assert summary["train_seconds"] == pytest.approx(charged, abs=0.15)
    assert summary["startup_seconds"] == pytest.approx(ends[5] - launch, abs=0.3)
    assert compiles and not [at for at in compiles if ends[1] < at < ends[result.steps]]


@pytest.mark.parametrize(
    ("overrides", "steps", "free"),
    [
        ([], 24, 12),
        (["train.free_steps=0"], 19, 7),
        (["train.free_seconds=9"], 21, 9),
        (["train.free_seconds=0"], 12, 0),
    ],
)
def test_what_is_charged_and_the_rate_by_the_time_used(overrides, steps, free, config, monkeypatch):
    trainer = paced(config, Pace(monkeypatch), "train.budget_seconds=20.1", *overrides)
    result, rows = trainer.fit(), trainer.history()[:-1]
    # The last step leaves room for one and a half more, and half a second.
    assert (result.steps, trainer.progress.free_seconds) == (steps, free)
    assert result.train_seconds == 7 + steps - free == 19
    used = [max(0, 7 + step - free) / 20.1 for step in range(steps)]
    expected = [0.01 * min(1, (step + 1) / 2) * (1 - 0.9 * share) for step, share in enumerate(used)]
    assert [row["learning_rate"] for row in rows] == pytest.approx(expected)


def test_validations_and_saves_are_charged_and_left_out_when_they_would_overrun(config, monkeypatch):
    pace = Pace(monkeypatch, validation=5, save=6)
    every = "train.eval_every=4", "checkpoint.every=9", "checkpoint.keep_best=false", "checkpoint.keep=9"
    trainer = paced(config, pace, "train.budget_seconds=30.1", *every)
    monkeypatch.setattr(trainer, "time_validation", lambda: 5)
    result = trainer.fit()
    validated = [row["step"] for row in trainer.history() if "val_loss" in row]
    assert (validated, trainer.store.steps(), result.steps) == ([4, 8, 12, 18], [9, 18], 18)
    assert result.train_seconds == 13 + 2 * 5 + 6
    assert "Leaving out the validation at step 16" in trainer.directory.log.read_text()


def test_a_validation_longer_than_the_budget_is_never_begun(config, monkeypatch):
    trainer = paced(config, Pace(monkeypatch, validation=40), "train.budget_seconds=20.1", "train.eval_every=10")
    assert 0 < trainer.time_validation() < 10
    monkeypatch.setattr(trainer, "time_validation", lambda: 40)
    assert trainer.fit().steps == 24


def test_a_budget_that_ends_worse_than_it_was_hands_over_its_best_model(config, monkeypatch, capsys, tmp_path):
    class Harm(maxtrn.Callback):
        def on_step_start(self, trainer, batch):
            return batch | {"targets": 0 * batch["targets"]} if trainer.step >= 8 else batch

    def trainer_for(seconds, *callbacks):
        overrides = "optimizer.schedule=linear", f"train.budget_seconds={seconds}", "train.eval_every=8"
        return maxtrn.Trainer(config(*overrides), [Pace(monkeypatch), *callbacks])

    trainer = trainer_for(20.1, Harm())
    result = trainer.fit()
    losses = {row["step"]: row["val_loss"] for row in trainer.history() if "val_loss" in row}
    lowest = min(losses.values())
    assert result.val_loss == losses[result.best_step] == lowest < losses[result.steps]
    assert json.loads(trainer.directory.summary.read_text())["val_loss"] == lowest
    best = maxtrn.load(trainer.directory.checkpoints / str(result.best_step))
    assert_close(maxtrn.load(trainer.directory.path).params, best.params, 0)
    cli(capsys, "report", trainer.directory.path, "--html", tmp_path / "page.html")
    assert f"those of step {result.best_step}," in (tmp_path / "page.html").read_text()

    extended = trainer_for(80.1).fit()
    assert extended.steps > result.steps and extended.val_loss < lowest


def test_a_step_that_there_was_no_time_to_save_is_not_called_the_best(config, monkeypatch):
    class Harm(maxtrn.Callback):
        def on_step_start(self, trainer, batch):
            return batch | {"targets": 0 * batch["targets"]} if trainer.step >= 16 else batch

    trainer = paced(config, Pace(monkeypatch, save=6), "train.budget_seconds=26.1", "train.eval_every=8")
    trainer.callbacks.append(Harm())
    result = trainer.fit()
    losses = {row["step"]: row["val_loss"] for row in trainer.history() if "val_loss" in row}
    assert min(losses, key=losses.get) == 16 and 16 not in trainer.store.steps()
    assert trainer.progress.best_val_loss == losses[result.best_step] == result.val_loss > losses[16]
    assert "Step 16 is the best so far, but" in trainer.directory.log.read_text()


def test_a_resumed_run_keeps_the_time_spent_and_a_larger_budget_extends_it(config, monkeypatch):
    pace = Pace(monkeypatch)
    for metrics in paced(config, pace, "train.budget_seconds=20.1").steps():
        if metrics["step"] == 12:
            break
    pace.now += 1000
    trainer = paced(config, pace, "train.budget_seconds=20.1")
    assert (trainer.step, trainer.progress.train_seconds) == (12, 7)
    result = trainer.fit()
    assert (result.steps, result.train_seconds, trainer.progress.free_seconds) == (24, 19, 19)
    assert paced(config, pace, "train.budget_seconds=20.1").fit().steps == 24
    with pytest.raises(maxtrn.InputError, match=r"Raise train\.budget_seconds"):
        paced(config, pace, "train.budget_seconds=20.1", "optimizer.lr=1")
    assert paced(config, pace, "train.budget_seconds=30.1").fit().steps == 34


@pytest.mark.parametrize(("more", "cause"), [([], "a step takes 1 s"), (["train.free_seconds=0"], "7 s is charged")])
def test_a_budget_too_short_for_a_few_steps_is_refused(more, cause, config, monkeypatch):
    trainer = paced(config, Pace(monkeypatch), "train.budget_seconds=3", "checkpoint.every=2", *more)
    with pytest.raises(maxtrn.InputError, match=f"budget_seconds=3 is too short for 3 steps: {cause}"):
        trainer.fit()
    assert not trainer.store.steps() and not trainer.directory.summary.exists()


def test_a_ramp_takes_the_rows_in_order_and_each_stage_is_a_plain_step(config, monkeypatch, tmp_path):
    pace, fixed = Pace(monkeypatch), ("optimizer.schedule=constant", "optimizer.warmup_steps=0")
    trainer = maxtrn.Trainer(config("data.batch_size=16", "data.ramp_stages=2", *fixed), [pace])
    trainer.fit()
    assert [len(rows) for rows in pace.rows] == [8] * 6 + [16] * 6
    np.testing.assert_array_equal(np.concatenate(pace.rows), trainer.data.batch(0, range(144))["tokens"])
    half = f"run.dir={tmp_path / 'half'}", "train.steps=6", f"optimizer.lr={0.01 * 0.5**0.5}"
    maxtrn.Trainer(config(*half, *fixed)).fit()
    assert_close(learning(tmp_path / "run")[:6], learning(tmp_path / "half")[:6], 1e-4)


def picks(seconds, *overrides, **mesh):
    config = resolve(
        maxtrn.load_config("budget", ["model.vocab_size=258", f"train.budget_seconds={seconds}", *overrides])
    )
    return sizing.sized_for(config, seconds * 7e10, 10**12, dict.fromkeys(AXES, 1) | mesh)[0]


def test_picks_grow_with_the_budget_and_keep_to_what_is_given():
    ladder = [picks(seconds) for seconds in (5, 300, 3e4, 1e7)]
    for size in (lambda one: one.model.layers * one.model.width**2, lambda one: one.data.batch_size):
        assert sorted(set(map(size, ladder))) == list(map(size, ladder))
    given = picks(300, "model.width=80", "data.batch_size=16", "optimizer.lr=0.003")
    assert (given.model.width, given.data.batch_size, given.optimizer.lr) == (80, 16, 0.003)
    assert picks(300, "model.width=32").model.layers > ladder[1].model.layers
    assert given.model.heads * given.model.head_dim == 80
    meshed = picks(300, "data.ramp_stages=2", data=7, tensor=4)
    assert meshed.data.batch_size % 14 == meshed.model.heads % 4 == 0


@pytest.mark.parametrize(
    "given", ["model.heads=6", "model.kv_heads=8", "model.width=90", "model.value_embeddings=4", "model.dropout=0.1"]
)
def test_the_picks_fit_round_any_one_size(given):
    key, value = given.removeprefix("model.").split("=")
    model = picks(60, given).model
    assert str(getattr(model, key)) == value and model.embedding_dropout == model.dropout


def test_the_tables_fit_the_memory_and_a_small_text_has_many_steps_an_epoch():
    config = resolve(maxtrn.load_config("budget", ["model.vocab_size=258"]))
    roomy, tight = (sizing.sized_for(config, 4e12, 10**9, dict.fromkeys(AXES, 1), size)[0] for size in (2**30, 2**24))
    assert tight.model.ngram_rows * 7 * 16 * 4 == pytest.approx(2**24, rel=0.01)
    assert roomy.model.ngram_rows == 2**19 - 1
    assert sizing.sized_for(config, 4e12, 8000, dict.fromkeys(AXES, 1))[0].data.batch_size * 128 < 8000 / 20


def test_a_text_that_repeats_is_validated_just_before_epochs_end(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "measure_speed", lambda *_: 2e8)
    overrides = [f"data.train={corpus}", f"run.dir={tmp_path}", "data.seq_len=16", "data.holdout=0.1"]
    overrides += ["data.batch_size=4", "mesh.cpu_devices=1"]
    trainer = maxtrn.Trainer(maxtrn.load_config("budget", overrides))
    rows, epoch = trainer.config.train.eval_every * 4, trainer.data.rows_per_epoch
    assert rows > epoch - 4 and -rows % epoch < 4


def test_the_picks_fit_the_mesh_and_a_model_to_start_from(straight):
    model = picks(60, "mesh.tensor=8", "mesh.stage=4", "mesh.fsdp=3", tensor=8, stage=4, fsdp=3).model
    assert model.heads % 8 == model.width % 3 == 0 and model.layers >= 4
    started = picks(60, f"model.init_from={straight.directory.path}")
    assert (started.model.width, started.model.ngrams) == (16, 1) and started.data.batch_size != 16


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.budget_seconds=None", "needs train.budget_seconds. Set that, or give values to model.layers"),
        ("train.pick=optimizer.beta1", "train.pick cannot have 'optimizer.beta1'"),
        ("model.window_pattern=SM", "takes the letters S and L"),
        ("model.window_pattern=SL", "needs model.sliding_window"),
        ("optimizer.schedule=inverse_sqrt", "counts steps"),
        ("optimizer.decay_steps=9", "counts steps"),
        ("data.mix_rows=9", "go together"),
    ],
)
def test_settings_that_clash_are_refused(override, message, capsys):
    assert message in refused(capsys, "train", "budget", override)


def test_the_recipe_keeps_its_picks_and_its_score_is_that_of_the_logits(corpus, tmp_path, monkeypatch, capsys):
    valid, run = write_jsonl(tmp_path / "valid.jsonl", [" ".join(TEXTS[:5]), "naïve café"]), tmp_path / "run"
    overrides = [f"data.train={corpus}", f"data.valid={valid}", f"run.dir={run}", "data.seq_len=16"]
    overrides += ["train.budget_seconds=20", "optimizer.average=0.2", "train.precision=bf16", "mesh.cpu_devices=1"]
    # The score is in fp32, which a kernel that was asked for may lack.
    narrow = Backend(norm.XLA.run, lambda *_, **__: None if compute.current().precision == "bf16" else "it needs bf16")
    monkeypatch.setitem(KERNELS["norm"]._parts, "narrow", narrow)
    overrides.append("kernels.norm=narrow")
    assert sizing.measure_speed(maxtrn.Layout.create(cpu_devices=1), "fp32") > 1e8
    pace, trainers = Pace(monkeypatch), []
    for speed, last in ((1e8, 9), (1e12, None)):
        monkeypatch.setattr(sizing, "measure_speed", lambda *_, speed=speed: speed)
        trainers.append(trainer := maxtrn.Trainer(maxtrn.load_config("budget", overrides), [pace]))
        next((None for metrics in trainer.steps() if metrics["step"] == last), None)
        trainer.close()
    assert trainers[0].config == trainer.config and trainer.config.model.width == 32
    assert "model.width=32" in trainer.directory.log.read_text()

    score = json.loads(trainer.directory.summary.read_text())["val_bpb"]
    assert json.loads(cli(capsys, "eval", run, "--data", valid, "--json")[1])["bpb"] == pytest.approx(score, rel=1e-6)
    model, tokenizer, nats, texts = maxtrn.load(run), trainer.tokenizer, 0.0, [" ".join(TEXTS[:5]), "naïve café"]
    ids = [token for text in texts for token in (tokenizer.bos, *text.encode(), tokenizer.eos)]
    rows = np.array(ids + [tokenizer.bos] * (16 - (len(ids) - 1) % 16))
    inputs, targets = rows[:-1].reshape(-1, 16), rows[1:].reshape(-1, 16)
    picked = np.take_along_axis(np.array(jax.nn.log_softmax(model.logits(inputs))), targets[..., None], -1)[..., 0]
    nats = -picked[~np.isin(targets, [tokenizer.bos, tokenizer.eos])].sum()
    assert nats / math.log(2) / len("".join(texts).encode()) == pytest.approx(score, rel=1e-5)


def test_eval_does_not_take_a_models_word_for_its_losses(straight, corpus, monkeypatch):
    honest = maxtrn.load(straight.directory.path).evaluate(corpus)
    monkeypatch.setattr(straight.setup.model.module_type, "losses", lambda self, tokens, *others: 0.0 * tokens)
    assert maxtrn.load(straight.directory.path).evaluate(corpus)["bpb"] == honest["bpb"] > 1
