"""A full disk, and then a damaged file, at each thing that a run writes. `MAXTRN_TEST_SEED` picks other places."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

import maxtrn
from helpers import cli, learning, python, tiny
from maxtrn.storage.status import RunStatus, read_status

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("MAXTRN_TEST_SEED", 0))
WRITTEN = {"config.json", "status.json", "train.log", "metrics.jsonl", "summary.json", "tensorboard", "origins"}

# It runs beside a small tmpfs. An undisturbed run shows what is written, and then the disk is filled just before
# one write of each kind. Python's audit events do not show TensorStore's writes, which follow the folders that do.
FILLING = r"""
import collections, contextlib, io, json, os, random, re, shutil, sys
from pathlib import Path
from maxtrn.cli.main import main

disk, results, seed, *overrides = sys.argv[1:]
run, ballast = Path(disk, "run"), Path(disk, "ballast")
counts, fault = collections.Counter(), None

def watch(event, arguments):
    is_write = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if not (is_write and str(arguments[0]).startswith(str(run))):
        return
    first, *rest = Path(arguments[0]).relative_to(run).parts or ["folder"]
    kind = re.sub(r"^\.(.*)\.[0-9a-f]{32}partial$", r"\1", first)
    if kind == "checkpoints":
        kind += " metadata" if "metadata" in rest else " arrays"
    counts[kind] += 1
    if fault == (kind, counts[kind]):
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free))

def train():
    counts.clear()
    with contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["train", "base", *overrides])
    recorded = (run / "status.json").read_text() if (run / "status.json").exists() else None
    return {"status": status, "err": err.getvalue(), "recorded": recorded}

sys.addaudithook(watch)
train()
outcomes = {}
for kind, count in sorted(counts.items()):
    if kind in ("folder", ".lock"):  # They take no room on a tmpfs.
        continue
    shutil.rmtree(run)
    fault = kind, random.Random(seed + kind).randint(1, count)
    full = train()
    fault = None
    ballast.unlink()
    outcomes[kind] = full, train()
    shutil.copytree(run, Path(results, kind), symlinks=True)
Path(results, "outcomes.json").write_text(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def overrides(straight, corpus):
    """Those of a run that writes one of everything, in a given folder. It holds a base, since it trains adapters."""
    more = "lora.rank=2 train.steps=6 train.eval_every=3 checkpoint.every=3 train.tensorboard=true"
    return lambda folder: tiny(corpus, folder, f"model.init_from={straight.directory.path}", *more.split())


@pytest.fixture(scope="module")
def undisturbed(overrides, tmp_path_factory):
    """The folder of that run when it has finished, and a copy from when it was stopped at step 4."""
    folder = tmp_path_factory.mktemp("undisturbed")
    maxtrn.Trainer(maxtrn.load_config("base", overrides(folder / "finished"))).fit()
    for metrics in maxtrn.Trainer(maxtrn.load_config("base", overrides(folder / "stopped"))).steps():
        if metrics["step"] == 4:
            break
    return folder / "finished", folder / "stopped"


def test_a_full_disk_at_each_write(overrides, undisturbed, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', disk]
    if not os.environ.get("CI") and subprocess.run(["sh", "-c", '"$@"', "sh", *mounted, "true"]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    arguments = sys.executable, "-c", FILLING, disk, tmp_path, SEED, *overrides(disk / "run")
    done = python(*mounted[1:], *arguments, executable=mounted[0], timeout=1200)
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert outcomes.keys() == WRITTEN | {"checkpoints arrays", "checkpoints metadata"} and not done.stderr
    for kind, (full, again) in outcomes.items():
        errors = re.findall(r"^error: (.*)", full["err"], re.M)
        # The status is written last, over the file that says "running", and needs no room then.
        is_unharmed = kind == "status.json" and full["status"] == 0
        assert is_unharmed or (full["status"], len(errors)) == (1, 1), (kind, full["err"])
        assert "Traceback" not in full["err"] and all("No space left on device" in error for error in errors), kind
        if errors and full["recorded"]:
            assert json.loads(full["recorded"])["cause"] == errors[0], kind
        assert again["status"] == 0 and learning(tmp_path / kind) == learning(undisturbed[0]), again["err"]
        assert read_status(tmp_path / kind) == RunStatus("finished", 6)


@pytest.mark.parametrize(
    "pattern",
    [
        *("config.json status.json train.log .lock tensorboard/* checkpoints/best", "metrics.jsonl", "summary.json"),
        *("origins/*/metadata/*", "origins/*/model/*/*"),
        *("checkpoints/4/metadata/*", "checkpoints/4/model/*/*", "checkpoints/4/optimizer/*/*"),
    ],
)
def test_damage_to_each_file(pattern, overrides, undisturbed, tmp_path, capsys):
    finished, stopped = undisturbed
    assert set(os.listdir(finished)) == WRITTEN | {"checkpoints", ".lock"}
    run = shutil.copytree(finished if pattern == "summary.json" else stopped, tmp_path / "run", symlinks=True)
    chance = random.Random(f"{SEED} {pattern}")
    expected = learning(finished)
    paths = [chance.choice(sorted(run.glob(part))) for part in pattern.split()]
    for path in paths:
        content = bytearray(b"3" if path.is_symlink() else path.read_bytes() or b"x")
        at = chance.choice([index for index, byte in enumerate(content) if byte not in b"\0\n"])
        content[at] = 0
        if pattern == "metrics.jsonl":  # That row is lost, since no other file has it.
            del expected[content[:at].count(b"\n")]
        elif chance.random() < 0.5:
            del content[at:]
        path.unlink()
        path.write_bytes(content)

    status, _, err = cli(capsys, "train", "base", *overrides(run))
    needs_warning = pattern.startswith(("origins", "checkpoints", "metrics"))
    assert (status, err.count("warning: "), "error: " in err) == (0, needs_warning, False), err
    assert learning(run) == expected and read_status(run) == RunStatus("finished", 6)
    assert json.loads((run / "summary.json").read_text())["steps"] == 6
    if pattern.startswith("origins"):
        assert paths[0].read_bytes() == (stopped / paths[0].relative_to(run)).read_bytes()
