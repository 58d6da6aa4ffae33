"""What depends on a checkpoint, while the run that saved it goes on and prunes it."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

import maxtrn
from helpers import assert_same, cli, learning, refused, tiny
from maxtrn.checkpoint import steps
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.pretrained.saved_run import SavedRun
from tuning import PAIRS, chat_model, trainer

slow = pytest.mark.slow


@pytest.fixture
def base(straight, tmp_path):
    """A finished run, whose one checkpoint is of step 12."""
    return shutil.copytree(straight.directory.path, tmp_path / "base", symlinks=True)


def save_next(run, **options):
    """Does what a live run with `checkpoint.keep=1` does: saves a later step, and prunes."""
    newest = Checkpoint.find(run)
    shapes = SavedRun(newest).arrays
    params = newest.restore({"params": {name: np.zeros(shape, "f4") for name, shape in shapes.items()}})["params"]
    metadata = {key: newest.raw_metadata[key] for key in ("config", "progress", "data", "callbacks")}
    with maxtrn.CheckpointStore(run / "checkpoints", **{"keep": 1, "keep_best": False, **options}) as store:
        state = maxtrn.TrainState(np.int32(newest.step + 1), params, {}, (), np.uint32(0))
        store.save(state, tokenizer=newest.tokenizer(), metadata=metadata)


def test_an_adapter_outlives_its_base_and_a_move(base, corpus, tmp_path):
    def lora(folder):
        overrides = tiny(corpus, tmp_path / folder, f"model.init_from={base}", "lora.rank=2", "train.steps=2")
        return maxtrn.Trainer(maxtrn.load_config("base", [*overrides, "data.holdout=0"]))

    first = lora("run")
    save_next(base)  # The Trainer has read its base, and has not yet written anything.
    first.fit()
    (held,) = (tmp_path / "run/origins").iterdir()
    chunk = next(held.glob("model/*/c*"))
    assert sorted(os.listdir(held)) == ["metadata", "model"]
    assert chunk.samefile(base / "checkpoints/12" / chunk.relative_to(held))
    expected = maxtrn.load(tmp_path / "run").params
    adapter = maxtrn.convert(tmp_path / "run", tmp_path / "adapter") / "adapter_config.json"
    assert json.loads(adapter.read_text())["base_model_name_or_path"] == str(held)

    save_next(base)
    assert steps.saved_steps(base / "checkpoints") == [14]
    shutil.rmtree(base)
    assert_same(maxtrn.load(adapter.parent).params, expected)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_same(maxtrn.load(moved).params, expected)
    assert_same(maxtrn.load(maxtrn.convert(moved, tmp_path / "later adapter")).params, expected)
    assert_same(lora("moved").state, first.state)


@slow
def test_a_run_from_before_takes_a_copy_when_it_is_next_started(base, corpus, tmp_path, capsys, monkeypatch):
    run = tmp_path / "run"
    command = "train", "base", *tiny(corpus, run, f"model.init_from={base}", "lora.rank=2", "train.steps=2")
    assert cli(capsys, *command, "data.holdout=0")[0] == 0
    shutil.rmtree(run / "origins")
    (run / "status.json").unlink()
    expected = maxtrn.load(run).params

    def across_disks(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_disks)
    assert cli(capsys, *command, "data.holdout=0")[0] == 0
    shutil.rmtree(base)
    assert_same(maxtrn.load(run).params, expected)


@slow
@pytest.mark.parametrize("lora", ["", "lora.rank=2"])
def test_dpo_and_a_job_that_takes_it_over_hold_their_reference_and_its_base(lora, tmp_path):
    chat_model(tmp_path / "model")
    trainer(tmp_path / "model", tmp_path / "sft", "train.steps=1").fit()
    start = tmp_path / "sft"
    if lora:  # The reference is then an adapter, on a base that is a third run's.
        trainer(start, start := tmp_path / "adapter", "train.steps=1", lora).fit()
    dpo = "train.objective=dpo checkpoint.every=2"
    trainer(start, tmp_path / "whole", dpo).fit()
    before = maxtrn.load(tmp_path / "whole").evaluate(PAIRS)
    losses = learning(tmp_path / "whole")
    for name in ("sft", "adapter"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)

    job = tmp_path / "whole/checkpoints/2", tmp_path / "job", dpo, "train.continue_job=true"
    next(trainer(*job).steps())
    shutil.rmtree(tmp_path / "whole")
    trainer(*job).fit()
    assert learning(tmp_path / "job") == losses[2:]
    after = maxtrn.load(tmp_path / "job").evaluate(PAIRS)
    assert after.pop("reference").startswith(str(tmp_path / "job/origins"))
    assert before.pop("reference") == str(start / "checkpoints/1") and after == before


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("command", ["load", "convert"])
def test_a_checkpoint_that_is_pruned_while_it_is_read(command, has_locks, base, straight, tmp_path, monkeypatch):
    read = SavedRun.read

    def prune_and_read(self, name, index):
        monkeypatch.setattr(SavedRun, "read", read)
        save_next(base)
        return read(self, name, index)

    monkeypatch.setattr(SavedRun, "read", prune_and_read)
    if not has_locks:
        monkeypatch.setattr(steps, "is_protected", lambda path: False)
    model = maxtrn.load(base if command == "load" else maxtrn.convert(base, tmp_path / "out"))
    assert_same(model.params, straight.state.params)
    assert steps.saved_steps(base / "checkpoints") == ([12, 13] if has_locks else [13])
    save_next(base)
    assert steps.saved_steps(base / "checkpoints") == [14]


def test_a_checkpoint_that_is_pruned_just_after_the_listing(base, monkeypatch):
    save_next(base)
    listings = iter([[12], [13]])
    monkeypatch.setattr("maxtrn.checkpoint.saved.saved_steps", lambda folder: next(listings))
    assert Checkpoint.find(base).step == 13


def test_no_other_checkpoint_stands_in_for_a_damaged_one(base, corpus, tmp_path, capsys):
    for _ in range(2):
        save_next(base, keep=3)
    folder = base / "checkpoints"
    (folder / "13" / steps.METADATA).write_text("[" * 100_000)
    assert Checkpoint.find(folder / "best").step == 12  # The checkpoint of step 14 says that 13 was no better.
    (folder / "14" / steps.METADATA).write_text("{")
    for command in (
        ("convert", base, tmp_path / "out"),
        ("eval", base, "--data", corpus),
        ("generate", folder / "best", "--prompt", "a"),
        ("train", "base", *tiny(corpus, tmp_path / "run", f"model.init_from={base}")),
    ):
        message = refused(capsys, *command)
        assert "is damaged" in message and f"ask for {folder}/12 in its place" in message


@pytest.mark.parametrize("inside", ["12/hf", "best/hf", "12/model/a/b", "30"])
def test_nothing_is_written_where_pruning_would_delete_it(inside, base, corpus, capsys):
    path = base / "checkpoints" / inside
    assert "Choose a DEST outside" in refused(capsys, "convert", base, path)
    assert "Choose a run.dir outside" in refused(capsys, "train", "base", *tiny(corpus, path))
    assert not path.exists()
