"""The store by itself, and what damage and a full disk do to a run."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import maxtrn
from helpers import ROOT, assert_same, cli, learning, python, refused, snapshot, tiny
from maxtrn.checkpoint import chunks
from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.tokenizers.tokenizer import Tokenizer

CHUNK = "optimizer/step/c"
TABLE = "model/params.embedding.table"


def state(step, **params):
    params = params or {"w": np.full(3, step, np.int32)}
    return maxtrn.TrainState(np.int32(step), params, {}, (), np.uint32(0))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_store_keeps_the_newest_and_the_best_across_restarts(tmp_path):
    for scores in ({1: 3.0, 2: 1.0}, {4: 2.0, 5: float("nan"), 6: None}):
        with maxtrn.CheckpointStore(tmp_path, keep=2) as store:
            for step, score in scores.items():
                store.save(state(step), val_loss=score)
    assert sorted(os.listdir(tmp_path)) == ["2", "5", "6", "best"] and os.readlink(tmp_path / "best") == "2"
    assert_same(store.restore(state(0), 2), state(2))
    with pytest.raises(maxtrn.InputError, match=r"params.w: int32\[3\] -> int32\[4\]"):
        Checkpoint.find(tmp_path).restore({"params": {"w": np.zeros(4, np.int32)}})
    with pytest.raises(maxtrn.InputError, match="already has step 6"):
        store.save(state(6))


@pytest.mark.core
def test_any_array_comes_back_on_another_mesh_and_through_orbax_alone(tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    random = np.random.default_rng(0)
    values = {"stack": random.normal(size=(3, 8, 44)).astype("f4"), "odd": random.normal(size=(101, 4)).astype("f4")}
    values |= {"zeros": np.zeros((8, 8), jnp.bfloat16), "flag": np.array(True), "none": np.zeros((0, 4), "f4")}
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))

    def placed(seed, **specs):
        arrays = {
            name: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*specs.get(name, ()))))
            for name, x in values.items()
        }
        return state(1, **arrays, key=jax.random.key(seed))

    with maxtrn.CheckpointStore(tmp_path) as store:
        store.save(placed(7, stack=(None, "a", "b"), odd=(None, "a")))
    like = placed(0, stack=(None, "b"), zeros=("b", "a"))
    got = store.restore(like).params
    assert got["stack"].sharding == like.params["stack"].sharding and got.pop("key") == jax.random.key(7)
    assert_same(got, values)
    narrow = Checkpoint.find(tmp_path).restore({"params": {**like.params, "odd": values["odd"].astype(jnp.bfloat16)}})
    assert_same(narrow["params"]["odd"], values["odd"].astype(jnp.bfloat16))
    theirs = ocp.StandardCheckpointer().restore(tmp_path / "1/model")
    assert_same({name: theirs[f"params.{name}"] for name in values}, values)


@given(st.lists(st.tuples(st.integers(1, 60_000), st.sampled_from([1, 2, 8])), min_size=1, max_size=3))
def test_no_chunk_lies_in_two_shards_or_is_needlessly_small(axes):
    shard, shape = [size for size, _ in axes], [size * ways for size, ways in axes]
    chunk = chunks.chunk_shape(shape, shard, 4)
    assert all(size % part == 0 or ways == 1 for part, (size, ways) in zip(chunk, axes, strict=True))
    assert min(4 * math.prod(shard), chunks.CHUNK_BYTES / 8) <= 4 * math.prod(chunk) <= 4 * chunks.CHUNK_BYTES


def test_every_file_that_is_read_is_checked(tmp_path):
    stored = Checkpoint.find(ROOT / "tests/stored/1/run").tokenizer()
    with maxtrn.CheckpointStore(tmp_path) as store:
        store.save(state(1, w=np.zeros(300, "f4")), tokenizer=stored, metadata={"rows": 12345})

    def read():
        found = Checkpoint(tmp_path / "1")
        return found.restore(state(0, w=np.ones(300, "f4"))), found.tokenizer()

    files = [*tmp_path.rglob("*.json"), *tmp_path.glob("1/*/*/c*")]
    assert len(files) == 8 and isinstance(read()[1], Tokenizer)
    hooks = sys.excepthook, sys.unraisablehook
    for path in files:
        whole = path.read_bytes()
        # In JSON a digit, which leaves it well formed.
        at = {"metadata.json": whole.find(b"12345"), "tokenizer.json": whole.find(b"264")}.get(path.name, 0)
        for harm in (path.unlink, lambda: path.write_bytes(whole[:-3]), lambda: flip(path, at)):  # noqa: B023
            harm()
            with pytest.raises(DamageError):
                read()
            path.write_bytes(whole)
    assert hooks == (sys.excepthook, sys.unraisablehook)


@pytest.fixture(scope="module")
def thrice(corpus, tmp_path_factory):
    """A finished run with checkpoints at 4, 8 and 12."""
    folder = tmp_path_factory.mktemp("thrice")
    maxtrn.Trainer(maxtrn.load_config("base", [*tiny(corpus, folder), "checkpoint.every=4", "checkpoint.keep=3"])).fit()
    return folder


@pytest.fixture
def run(thrice, tmp_path):
    return shutil.copytree(thrice, tmp_path / "run")


def test_damaged_checkpoints_are_set_aside_and_the_run_ends_as_it_would_have(run, config, straight, capsys):
    flip(next((run / "checkpoints/12" / TABLE).glob("c*")), 99)
    (run / "checkpoints/8/metadata/metadata.json").write_text("{")
    (run / "checkpoints/12.damaged").mkdir()
    before = {step: list(snapshot(run / f"checkpoints/{step}").values()) for step in (8, 12)}
    trainer = maxtrn.Trainer(config("checkpoint.keep=1"))
    assert trainer.step == 4 and capsys.readouterr().err.count("warning: ") == 2
    trainer.fit()
    assert learning(run) == learning(straight.directory.path)
    assert sorted(os.listdir(run / "checkpoints")) == ["12", "12.damaged", "12.damaged-2", "8.damaged", "best"]
    for step, name in ((8, "8.damaged"), (12, "12.damaged-2")):
        assert sorted(snapshot(run / "checkpoints" / name).values()) == sorted(before[step])
        assert all(f"set aside as {name}," in (run / file).read_text() for file in ("train.log", "summary.json"))


def test_nothing_is_moved_unless_an_earlier_checkpoint_can_be_resumed(run, corpus, capsys, monkeypatch):
    command = "train", "base", *tiny(corpus, run)

    def denied(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:  # Root may read any file.
        whole = type(run).read_bytes
        patch.setattr(type(run), "read_bytes", lambda path: (denied if "12" in path.parts else whole)(path))
        assert "Cannot read metadata/metadata.json" in refused(capsys, *command)
    (run / "checkpoints/12" / CHUNK).unlink()
    (run / "checkpoints/12" / CHUNK).symlink_to("c")  # Which the system refuses to open.
    assert "Cannot read step" in refused(capsys, *command)
    (run / "checkpoints/12/metadata/metadata.json").unlink()
    assert "run.seed: 0 -> 1" in refused(capsys, *command, "run.seed=1")
    for step in (4, 8):
        (run / f"checkpoints/{step}" / CHUNK).unlink()
    assert "So are the 2 before it" in refused(capsys, *command)
    assert sorted(os.listdir(run / "checkpoints")) == ["12", "4", "8", "best"]


def test_a_chunk_cut_short_is_named_with_the_whole_reason(run):
    next((run / "checkpoints/12" / TABLE).glob("c*")).write_bytes(b"short")
    with pytest.raises(DamageError, match=r'FAILED_PRECONDITION: Error reading local file "params\.'):
        maxtrn.load(run)


def test_damage_to_format_1_is_told_from_a_good_checkpoint(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/1/run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/3/model/ocdbt.process_0")
    with pytest.raises(DamageError):
        maxtrn.load(run)


FULL = """
import os, shutil, sys
from pathlib import Path
import maxtrn
from maxtrn.cli.main import main

disk, start, room, *overrides = sys.argv[1:]
run = shutil.copytree(start, Path(disk, "run"))
for spare in map(int, room.split()):
    Path(disk, "ballast").write_bytes(b"")
    Path(disk, "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - spare))
    print(main(["train", "base", *overrides]), *sorted(os.listdir(run / "checkpoints")), flush=True)
shutil.copytree(run, Path(disk).with_name("after"))
"""


@pytest.mark.slow
def test_full_disk_costs_no_checkpoint(run, corpus, straight, tmp_path):
    """On a real file system: with no room at all, with room for part of a save, and then with enough."""
    for name in ("4", "12"):
        shutil.rmtree(run / "checkpoints" / name)
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', disk]
    if not os.environ.get("CI") and subprocess.run(["sh", "-c", '"$@"', "sh", *mounted, "true"]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    overrides = *tiny(corpus, disk / "run"), "checkpoint.keep=1", "checkpoint.keep_best=false", "checkpoint.every=2"
    arguments = sys.executable, "-c", FULL, disk, run, "0 4096 20480 200000 2000000", *overrides
    done = python(*mounted[1:], *arguments, executable=mounted[0])
    assert [line for line in done.stdout.splitlines() if line[:1].isdigit()] == [*["1 8 best"] * 4, "0 12 best"]
    assert done.stderr.count("error: Could not") == 4 and "Traceback" not in done.stderr, done.stderr
    assert "No space left on device. Earlier checkpoints are intact" in done.stderr
    assert learning(tmp_path / "after") == learning(straight.directory.path)


def test_source_options_keep_their_keys_out_of_the_run(config, tmp_path, monkeypatch, capsys):
    seen = []

    @maxtrn.register_source("private")
    def private(token, headers):
        seen.append(token)
        return ["some text to learn from"] * 40

    for steps, key in ((1, "first-key-of-20-chars"), (2, "other-key-of-20-chars")):
        monkeypatch.setenv("HF_TOKEN", f"hf_{key}")
        options = json.dumps({"token": key, "headers": {"Authorization": f"Bearer hf_{key}"}})
        trainer = maxtrn.Trainer(config("data.train=private", f"data.options={options}", f"train.steps={steps}"))
        assert (trainer.fit().steps, seen[-1]) == (steps, key)
    assert not any(b"key-of-20" in content for content in snapshot(tmp_path / "run").values())
    assert "key-of-20" not in capsys.readouterr().err
    assert "hunter2" not in refused(capsys, "train", "base", "data.valid=s3://me:hunter2@bucket/valid.txt")


@pytest.mark.parametrize(
    ("row", "objective"),
    [
        ({"messages": [{"role": "user", "content": "a"}]}, "sft"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo"),
    ],
)
def test_eval_of_dialogues_names_their_objective(row, objective, thrice, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert f"Add --objective {objective}" in refused(capsys, "eval", thrice, "--data", tmp_path / "rows.jsonl")


def test_one_example_is_counted_in_the_singular(tmp_path, capsys):
    (tmp_path / "one.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    settings = f"data.train={tmp_path}/one.jsonl", "train.objective=sft", "data.holdout=0"
    assert "one.jsonl, 1 example\n" in cli(capsys, "prepare", "base", *settings)[1]
