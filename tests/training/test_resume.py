"""Stopping and starting again, against a run that never stopped."""

import dataclasses
import json
import shutil
import signal

import jax
import numpy as np
import pytest
from flax import nnx

import maxtrn
from helpers import TEXTS, assert_close, assert_same, cli, learning, refused, snapshot, tiny, write_jsonl
from maxtrn.layers import MixerConfig
from maxtrn.models.transformer import Transformer
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import MODELS
from maxtrn.training.run.resuming import code_digests


def run_to(trainer, step):
    for metrics in trainer.steps():
        if metrics["step"] == step:
            break
    return trainer


def finished_like(trainer, straight):
    assert learning(trainer.directory.path) == learning(straight.directory.path)
    assert_same(trainer.state, straight.state)


@pytest.fixture
def copied(straight, corpus, tmp_path):
    """The command that made a finished run, which is now in this test's own folder."""
    shutil.copytree(straight.directory.path, tmp_path / "run")
    return "train", "base", *tiny(corpus, tmp_path / "run")


def test_trainer_notices_that_its_folder_was_reused_deleted_or_taken_over(config, straight, tmp_path):
    first = run_to(maxtrn.Trainer(config()), 1)
    shutil.rmtree(tmp_path / "run")
    run_to(maxtrn.Trainer(config("run.seed=1")), 1)
    with pytest.raises(maxtrn.InputError, match=r"run\.seed: 1 -> 0"):
        first.fit()
    shutil.rmtree(tmp_path / "run")
    loop = first.steps()
    assert [next(loop)["step"] for _ in range(5)] == [1, 2, 3, 4, 5]
    second = maxtrn.Trainer(config("data.workers=2"))
    assert second.step == 5
    run_to(second, 9)
    first.fit()  # It finds that the run has moved on.
    finished_like(first, straight)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_interrupt_saves_and_returns_and_fit_goes_on(config, straight):
    class Interrupt(maxtrn.Callback):
        validations = 0

        def on_step_end(self, trainer, metrics):
            if trainer.step == 3:
                signal.raise_signal(signal.SIGINT)
            if trainer.step == 6:
                raise KeyboardInterrupt
            if trainer.step == 8:
                signal.raise_signal(signal.SIGTERM)

        def on_eval_start(self, trainer):
            self.validations += 1
            if self.validations == 1:
                signal.raise_signal(signal.SIGINT)

    trainer = maxtrn.Trainer(config(), [Interrupt()])
    for step in (3, 6, 8, 12):
        if step == 8:
            with pytest.raises(SystemExit, match="75"):
                trainer.fit()
        else:
            assert trainer.fit().interrupted
        assert trainer.store.steps()[-1] == step and not trainer.directory.summary.exists()
    result = trainer.fit()
    assert not result.interrupted and result.val_loss == straight.result().val_loss
    finished_like(trainer, straight)


def test_steps_lost_in_a_crash_are_logged_once(config, straight):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Crash(maxtrn.Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 7:
                raise ZeroDivisionError

    settings = config("checkpoint.every=4", "train.tensorboard=true")
    with pytest.raises(ZeroDivisionError):
        maxtrn.Trainer(settings, [Crash()]).fit()
    trainer = maxtrn.Trainer(settings)
    with trainer.directory.metrics.open("a") as file:
        file.write('{"step": 7, "lo')
    assert trainer.step == 4
    trainer.fit()
    finished_like(trainer, straight)
    curve = EventAccumulator(str(trainer.directory.tensorboard)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in curve] == [
        (row["step"], row["loss"]) for row in straight.history()[:12]
    ]


@pytest.mark.slow
def test_resume_on_fewer_and_more_replicas_gives_the_same_batches(config, corpus, tmp_path):
    """Fault 2 (pytorch/torchtitan#811, #409): loader state was kept per rank."""

    class Batches(maxtrn.Callback, list):
        def on_step_start(self, trainer, batch):
            self.append(batch)

    other = write_jsonl(tmp_path / "other.jsonl", [text.upper() for text in TEXTS[:9]])
    mix = "data.train=" + json.dumps({str(corpus): 2, str(other): 1})
    straight = run_to(maxtrn.Trainer(config(mix, "mesh.cpu_devices=2"), [expected := Batches()]), 5)
    copies = {replicas: shutil.copytree(tmp_path / "run", tmp_path / f"on {replicas}") for replicas in (1, 4)}
    straight.fit()
    for replicas, folder in copies.items():
        resumed = maxtrn.Trainer(config(mix, f"mesh.cpu_devices={replicas}", f"run.dir={folder}"), [seen := Batches()])
        resumed.fit()
        assert resumed.layout.shards("batch") == replicas
        assert_same(list(seen), expected[5:])
        assert_close(*jax.device_get((resumed.state.params, straight.state.params)), 1e-3)


def test_finished_run_is_reported_and_left_alone(copied, straight, capsys, tmp_path):
    before = snapshot(tmp_path / "run")
    status, out, err = cli(capsys, *copied, "train.log_every=3")
    assert (status, snapshot(tmp_path / "run")) == (0, before)
    assert "nothing was trained now" in err and "train.log_every: 1 -> 3" in err
    assert f"Validation loss: {straight.result().val_loss:.4f}" in out


def test_raising_the_steps_extends_a_run_whose_data_has_moved(copied, corpus, straight, capsys, tmp_path):
    moved = tmp_path / "moved.json"
    moved.write_text(json.dumps(TEXTS))
    status, _, err = cli(capsys, *copied, "train.steps=15", "optimizer.lr=0.001", f"data.train={moved}")
    assert status == 0 and "train.steps: 12 -> 15" in err and "optimizer.lr: 0.01 -> 0.001" in err
    rows = learning(tmp_path / "run")
    assert rows[:13] == learning(straight.directory.path) and [row["step"] for row in rows[13:]] == [13, 14, 15, 15]
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["steps"] == 15 and "after step 12, train.steps: 12 -> 15" in summary["changes"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["model.width=32", "train.steps=20"], "model.width: 16 -> 32"),
        (["run.seed=1", "train.steps=20"], "run.seed: 0 -> 1"),
        (["data.train={other}", "train.steps=20"], "added '{other}'"),
        (["data.tokenizer=bpe:270"], "data.tokenizer: 'bytes' -> 'bpe:270'"),
        (["optimizer.lr=0.5"], "optimizer.lr: 0.01 -> 0.5\nRaise train.steps above 12"),
        (["train.steps=5"], "train.steps: 12 -> 5"),
    ],
)
def test_changed_run_is_refused_with_the_difference(changes, words, copied, capsys, tmp_path):
    other, before = write_jsonl(tmp_path / "other.jsonl", TEXTS[1:]), snapshot(tmp_path / "run")
    assert words.format(other=other) in refused(capsys, *copied, *(change.format(other=other) for change in changes))
    assert snapshot(tmp_path / "run") == before


def test_folder_that_is_not_a_resumable_run_is_left_alone(copied, capsys, tmp_path):
    run = tmp_path / "run"
    metadata = run / "checkpoints/12/metadata/metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"format_version": 99}))
    assert "Upgrade maxtrn" in refused(capsys, *copied)
    shutil.rmtree(run / "checkpoints")
    assert "checkpoints are gone" in refused(capsys, *copied)
    (run / "config.json").write_text('{"hidden_size": 8}')
    assert "that maxtrn did not write" in refused(capsys, *copied)
    assert "a file has that name" in refused(capsys, *copied, f"run.dir={run}/config.json")
    assert (run / "config.json").read_text() == '{"hidden_size": 8}'


def test_non_finite_steps_are_skipped_and_a_streak_stops_the_run(config):
    class Poison(maxtrn.Callback):
        def on_step_start(self, trainer, batch):
            if trainer.step + 1 in (2, 5, 6, 7):
                return {**batch, "weights": batch["weights"] * np.nan}

    trainer = maxtrn.Trainer(config("checkpoint.every=2", "train.max_nonfinite_steps=3"), [Poison()])
    with pytest.raises(maxtrn.TrainingError, match=r"3 steps in a row.*step 4 is intact"):
        trainer.fit()
    rows = trainer.history()
    assert [row["skipped_steps"] for row in rows] == [0, 1, 1, 1, 2, 3, 4] and rows[1]["loss"] is None
    assert trainer.store.steps() == [3, 4]
    assert_same(maxtrn.load(trainer.directory.path).params, trainer.state.params)


def test_divergence_exits_1_and_keeps_the_good_checkpoint(copied, capsys, tmp_path):
    status, _, err = cli(
        capsys, *copied, "train.steps=40", "optimizer.lr=1e30", "checkpoint.keep=1", "checkpoint.every=1"
    )
    assert status == 1 and "Lower optimizer.lr" in err and not (tmp_path / "run" / "summary.json").exists()
    assert np.isfinite(maxtrn.load(tmp_path / "run").logits([[1, 2]])).all()


def test_score_that_comes_after_the_save_counts(config):
    class Early(maxtrn.Callback):
        best = float("inf")

        def on_step_start(self, trainer, batch):
            return {**batch, "targets": batch["targets"] * 0} if trainer.step >= 4 else None

        def on_step_end(self, trainer, metrics):
            if trainer.step in (4, 12):
                trainer.save()

        def state_dict(self):
            return {"best": self.best}

        def load_state_dict(self, state):
            self.best = state["best"]

    settings = config("train.eval_every=4", "checkpoint.keep=1", "optimizer.lr=0.1")
    trainer = maxtrn.Trainer(settings, [Early()])
    result = trainer.fit()
    assert trainer.store.steps() == [4, 12]
    assert maxtrn.Trainer(settings, [again := Early()]).fit() == result and again.best == float("inf")


def test_work_can_be_saved_after_a_callback_fails(config):
    class Fail(maxtrn.Callback):
        def on_step_end(self, trainer, metrics):
            metrics["ratio"] = 1 / (5 - trainer.step)

    trainer = maxtrn.Trainer(config(), [Fail()])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.save()
    assert_same(trainer.store.restore(trainer.state), trainer.state)
    trainer.state = jax.tree.map(lambda x: x * 0, trainer.state)
    with pytest.raises(maxtrn.InputError, match="has a checkpoint already"):
        trainer.save()


def test_redefined_part_is_not_passed_off_as_the_old(config):
    def define(schedule):
        maxtrn.register_schedule("mine")(schedule)
        return config("optimizer.schedule=mine", "train.steps=1", "data.holdout=0")

    maxtrn.Trainer(define(lambda config, progress: 1.0)).fit()
    assert maxtrn.Trainer(define(lambda config, progress: 1.0)).step == 1
    with pytest.raises(maxtrn.InputError, match="the schedule 'mine': its code has changed"):
        maxtrn.Trainer(define(lambda config, progress: 0.5))


def test_an_edited_block_or_mixer_counts_as_changed_code(config, monkeypatch):
    monkeypatch.setattr(MODELS, "_parts", dict(MODELS._parts))

    def digests(block_code="x", mixer_code="x"):
        source = f"""
class Block(nnx.Module):
    def __call__(self, x, context, cache):
        return {block_code}, cache

class Mixer(nnx.Module):
    def __call__(self, x, context, cache):
        return {mixer_code}, cache

class OwnConfig(MixerConfig):
    def build(self, rngs):
        return Mixer()

    def init_cache(self, rows, length):
        return None

class Family(Transformer):
    block = Block

    @classmethod
    def layer_configs(cls, shape):
        return [replace(layer, mixer=OwnConfig()) for layer in super().layer_configs(shape)]
"""
        scope = {"__name__": "own", "nnx": nnx, "MixerConfig": MixerConfig, "Transformer": Transformer}
        scope["replace"] = dataclasses.replace
        exec(source, scope)
        maxtrn.register_model("edited")(scope["Family"])
        return code_digests(resolve(config("model.name=edited", "model.vocab_size=260")))

    assert digests() == digests()
    assert digests(block_code="2 * x") != digests()
    assert digests(mixer_code="2 * x") != digests()
