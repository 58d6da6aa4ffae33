"""How a run ends, what it records of that, and which checkpoints are left."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import maxtrn
from helpers import assert_same, cli, learning, refused, tiny
from maxtrn.pretrained.resolving import resolve
from maxtrn.storage.status import RunStatus, read_status
from maxtrn.training.batches import DatasetBatches
from maxtrn.training.run.resuming import as_it_began
from maxtrn.training.run.run import Run

slow = pytest.mark.slow


def checkpoints(run):
    return sorted(set(os.listdir(run / "checkpoints")) - {"best"})


def test_each_ending_is_recorded_and_the_run_goes_on_from_it(config, straight, tmp_path, monkeypatch):
    run = tmp_path / "run"
    take = DatasetBatches.take
    validation_batches = Run.validation_batches

    class Faults(maxtrn.Callback):
        def on_step_end(self, trainer, metrics):
            assert read_status(run).status == "running"
            if trainer.step == 2:
                signal.raise_signal(signal.SIGTERM)

        def on_step_start(self, trainer, batch):
            if trainer.step == 4 and 4 not in trainer.store.steps():
                trainer.save()
                raise ValueError("no answer from https://me:hunter2@example.invalid")

    def changed_at_step_7(self, first_row, rows):
        if first_row == 6 * rows:
            monkeypatch.setattr(DatasetBatches, "take", take)
            raise maxtrn.TrainingError("a.bin has changed.")
        return take(self, first_row, rows)

    def changed_in_validation(self):
        monkeypatch.setattr(Run, "validation_batches", validation_batches)
        yield next(validation_batches(self))
        raise maxtrn.TrainingError("valid.bin has changed.")

    monkeypatch.setattr(DatasetBatches, "take", changed_at_step_7)
    monkeypatch.setattr(Run, "validation_batches", changed_in_validation)
    trainer = maxtrn.Trainer(config(), [Faults()])
    for error, status in (
        (SystemExit, RunStatus("stopped", 2, "SIGTERM or SIGUSR1.")),
        (ValueError, RunStatus("failed", 4, "ValueError: no answer from https://***@example.invalid")),
        (maxtrn.TrainingError, RunStatus("failed", 6, "a.bin has changed.")),
        (maxtrn.TrainingError, RunStatus("failed", 12, "valid.bin has changed.")),
    ):
        with pytest.raises(error):
            trainer.fit()
        assert read_status(run) == status and trainer.store.steps()[-1] == status.step
        assert status.status == "stopped" or (run / "train.log").read_text().endswith(f"{status.cause}\n")
        assert not (run / "summary.json").exists()
    trainer.fit()
    assert json.loads((run / "status.json").read_text()) == {
        "version": 1,
        "status": "finished",
        "step": 12,
        "cause": None,
    }
    assert learning(run) == learning(straight.directory.path) and "hunter2" not in (run / "train.log").read_text()


@slow
def test_a_failed_save_ends_the_run_before_the_next_is_due(config, tmp_path, monkeypatch):
    class Save(maxtrn.Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 2:
                trainer.save()
                trainer.store._saving[1].exception()  # Waits, and raises nothing.

    def denied(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("maxtrn.checkpoint.chunks.ItemStore.write", denied)
    with pytest.raises(maxtrn.TrainingError, match="Could not save a checkpoint"):
        maxtrn.Trainer(config(), [Save()]).fit()
    assert read_status(tmp_path / "run").step == 2


@pytest.fixture(scope="module")
def unvalidated(corpus, tmp_path_factory):
    """A finished run that has no validation data, and one checkpoint."""
    folder = tmp_path_factory.mktemp("unvalidated")
    overrides = *tiny(corpus, folder), "data.holdout=0", "checkpoint.keep=1", "checkpoint.every=4"
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides))
    trainer.fit()
    assert checkpoints(folder) == ["12"]
    return trainer


@slow
@pytest.mark.parametrize(
    ("more", "left"),
    [
        ("train.steps=13 optimizer.lr=1e12", ["12"]),
        ("train.steps=13 optimizer.lr=1e30", ["12"]),  # Its norms give zeros, and no NaN.
        ("train.steps=13 optimizer.lr=1e12 checkpoint.every=1", ["12", "13.diverged"]),
        ("train.steps=40 optimizer.lr=1e12 checkpoint.every=1", ["12", "13.diverged"]),
    ],
)
def test_ruined_weights_do_not_replace_the_last_good_checkpoint(more, left, unvalidated, corpus, tmp_path, capsys):
    run = shutil.copytree(unvalidated.directory.path, tmp_path / "run")
    overrides = *tiny(corpus, run), "data.holdout=0", "checkpoint.keep=1", *more.split()
    status, _, err = cli(capsys, "train", "base", *overrides)
    assert (status, checkpoints(run)) == (1, left) and "step 12 is intact" in err
    assert read_status(run).status == "diverged" and not (run / "summary.json").exists()
    assert_same(maxtrn.load(run).params, unvalidated.state.params)


def test_a_checkpoint_that_is_not_yet_proven_leaves_the_one_before(tmp_path):
    with maxtrn.CheckpointStore(tmp_path, keep=1) as store:
        for step in (1, 2, 3):
            store.save(maxtrn.TrainState(np.int32(step), {"w": np.zeros(1)}, {}, (), np.uint32(0)), proven=False)
        store.wait()
        assert store.steps() == [2, 3]
        store.confirm()
    assert store.steps() == [3]


@slow
def test_only_the_users_own_setting_deletes_what_was_kept(config, corpus, tmp_path, capsys):
    run = tmp_path / "run"
    maxtrn.Trainer(config("train.steps=4", "checkpoint.every=1", "checkpoint.keep=50")).fit()
    status, _, err = cli(capsys, "train", "base", *tiny(corpus, run), "train.steps=5")
    assert (status, checkpoints(run)) == (0, [*"12345"]) and "give the override checkpoint.keep=2" in err

    def settled(recipe_line, *overrides):
        recipe = tmp_path / f"recipe{len(os.listdir(tmp_path))}.py"
        lines = "config = maxtrn.default_config()", f"config.checkpoint.{recipe_line}", "return config"
        recipe.write_text("import maxtrn\ndef get_config():" + "".join(f"\n    {line}" for line in lines))
        settings = resolve(maxtrn.load_config(recipe, [*tiny(corpus, run), *overrides]))
        kept = as_it_began(run / "checkpoints", settings)[0].checkpoint
        return kept.keep, kept.keep_best

    assert settled("keep = 3") == settled("keep_best = False") == (50, True)
    assert settled("keep = 60") == (60, True)
    assert settled("keep = 60", "checkpoint.keep=2", "checkpoint.keep_best=false") == (2, False)


def test_a_status_file_of_someone_elses_is_not_written_over(corpus, tmp_path, capsys):
    (tmp_path / "status.json").write_text('{"status": "mine"}')
    assert "status.json that maxtrn did not write" in refused(capsys, "train", "base", *tiny(corpus, tmp_path))
