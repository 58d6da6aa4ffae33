"""What only separate processes can show: signals, kills, locks, and fewer devices than were saved."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_same, learning, python, refused, tiny
from maxtrn.checkpoint.steps import saved_steps

pytestmark = pytest.mark.slow

RECORDING = """
import os, signal, sys
import maxtrn

class Record(maxtrn.Callback):
    def on_step_start(self, trainer, batch):
        print(batch["tokens"].tolist(), flush=True)

    def on_step_end(self, trainer, metrics):
        if trainer.step == 5:
            os.kill(os.getpid(), signal.SIGTERM)

maxtrn.Trainer(maxtrn.load_config("base", sys.argv[1:]), [Record()]).fit()
"""

# The rename is what commits a checkpoint; by then its arrays are on disk and it looks most like a whole one.
KILLED_WHILE_SAVING = """
import os, signal, sys
from maxtrn.cli.main import main

def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoints/4"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main(["train", "base", *sys.argv[1:]])
"""

REOPENING = """
import pickle, sys
import jax, maxtrn

trainer = maxtrn.Trainer(maxtrn.load_config("base", sys.argv[2:]))
model = maxtrn.load(trainer.directory.path)
found = jax.device_count(), jax.device_get(jax.tree.leaves(trainer.state)), jax.device_get(model.params)
found = pickle.dumps(found)
trainer.fit()
open(sys.argv[1], "wb").write(found)
"""


def test_two_processes_equal_one_bit_for_bit(corpus, straight, tmp_path):
    """Fault 1 (pytorch/torchtitan#291, #809): a resumed job read its data from the start."""
    assert 5 * 8 < straight.data.rows_per_epoch < 12 * 8
    command = "-c", RECORDING, *tiny(corpus, tmp_path), "data.workers=2"
    seen = [list(map(json.loads, python(*command, status=status).stdout.splitlines())) for status in (75, 0)]
    expected = [straight.data.batch(8 * step)["tokens"].tolist() for step in range(12)]
    assert seen == [expected[:5], expected[5:]]
    assert learning(tmp_path) == learning(straight.directory.path)
    assert_same(
        straight.store.restore(straight.state), maxtrn.CheckpointStore(tmp_path / "checkpoints").restore(straight.state)
    )


def test_sigkill_during_a_save(corpus, straight, tmp_path):
    """Fault 4 (AI-Hypercomputer/maxtext#5260): recovery chose the unfinished step, and never saved it again."""
    overrides = [*tiny(corpus, tmp_path), "checkpoint.every=2", "checkpoint.keep=1"]
    python("-c", KILLED_WHILE_SAVING, *overrides, status=-signal.SIGKILL)
    assert sorted(name.partition(".")[:2] for name in os.listdir(tmp_path / "checkpoints")) == [("2", ""), ("4", ".")]
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides))
    assert trainer.step == 2
    for metrics in trainer.steps():
        if metrics["step"] == 4:
            trainer.store.wait()
            assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "4"]  # No step has tried its weights yet.
            assert_same(trainer.store.restore(trainer.state), trainer.state)
    assert learning(tmp_path) == learning(straight.directory.path)


def test_checkpoint_from_eight_devices_opens_on_one_and_two(config, corpus, tmp_path):
    """Fault 5 (google/orbax#648, #683): restoring rebuilt the saved mesh."""
    saver = maxtrn.Trainer(config("mesh.cpu_devices=8", "mesh.fsdp=2", "mesh.tensor=2"))
    saver.fit()
    state = jax.device_get(saver.state)
    for devices in (1, 2):
        run = tmp_path / f"on {devices}"
        shutil.copytree(saver.store.directory, run / "checkpoints")
        more = f"mesh.cpu_devices={devices}", f"mesh.fsdp={devices}", "train.steps=14"
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}
        python("-c", REOPENING, tmp_path / "found", *tiny(corpus, run), *more, env=environment)
        assert_same(pickle.loads((tmp_path / "found").read_bytes()), (devices, jax.tree.leaves(state), state.params))
    losses = [[row["loss"] for row in learning(tmp_path / f"on {devices}")[:2]] for devices in (1, 2)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@contextlib.contextmanager
def training(overrides, run):
    command = [sys.executable, "-m", "maxtrn.train", "configs/base.py", *overrides]
    with (run.parent / "stderr").open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
                assert process.poll() is None, (run.parent / "stderr").read_text()
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def test_running_command_holds_its_folder_and_saves_on_ctrl_c(corpus, capsys, tmp_path):
    run = tmp_path / "run"
    overrides = [*tiny(corpus, run), "train.steps=1000000"]
    with training(overrides, run) as process:
        assert "Another process is using" in refused(capsys, "train", "base", *overrides)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 75
    steps = [row["step"] for row in learning(run)]
    assert saved_steps(run / "checkpoints") == steps[-1:] and steps == [*range(1, len(steps) + 1)]
    assert "Traceback" not in (tmp_path / "stderr").read_text()


def test_damaged_checkpoint_gives_one_message(straight, tmp_path):
    run = shutil.copytree(straight.directory.path, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/12/model/params.norm.scale")
    errors = python("-m", "maxtrn", "generate", run, "--prompt", "a", status=2).stderr
    assert errors.count("12 is damaged") == 1 and "Exception ignored" not in errors
