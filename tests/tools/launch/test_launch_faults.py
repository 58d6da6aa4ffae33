"""Real training under `maxtrn launch`, disturbed in each way, against a run that was not."""

import os
import signal
import subprocess
import sys

import pytest

from faults import AWAIT_SIGNAL, LAUNCH, Run, kill
from helpers import ROOT, python, tiny

pytest_plugins = ["servers"]
pytestmark = pytest.mark.slow


def test_dead_frozen_and_stopped_ranks(corpus, straight, tmp_path):
    faults = {(5, 1): kill("SIGKILL"), (7, 1): kill("SIGSTOP"), (9, 1): kill("SIGUSR1"), (11, 0): "time.sleep(900)"}
    run = Run(corpus, tmp_path, faults)
    # More restarts than faults, since a busy machine may miss a deadline by itself.
    flags = *LAUNCH[1:], "local", "--restarts=9", "--deadline=step=5", "--log_dir=logs"
    command = "--", "train", *run.arguments, "checkpoint.every=2"
    said = python(*flags, "--processes=2", *command, status=75, cwd=tmp_path).stderr
    assert "Rank 1 on localhost was ended by signal 9" in said and "Rank 1 on localhost stopped answering" in said
    assert "Lost another" not in said and "Traceback" not in said
    assert run.saved() == 9 and "Stopped and saved at step 9" in said.rpartition("Restart")[2]
    assert said.count("step 1/12") == 1  # Each restart was from a checkpoint.
    run.assert_none_left()
    said = python(*flags, *command, cwd=tmp_path).stderr
    assert "The step phase took over 5 s. This process was in <module>" in said
    run.assert_learned_as(straight)


def test_over_ssh_and_then_in_a_container(corpus, straight, ssh_cluster_file, podman, tmp_path):
    run = Run(corpus, tmp_path, {(5, 0): AWAIT_SIGNAL})
    argv = [*LAUNCH, "ssh", "--cluster_file", ssh_cluster_file, "--restarts=1", "--", "train", *run.arguments]
    with subprocess.Popen(argv, cwd=tmp_path) as launcher:
        run.wait_for(5, lambda: launcher.poll() is None)
        launcher.send_signal(signal.SIGTERM)
    assert (launcher.returncode, run.saved()) == (75, 5)
    run.assert_none_left()

    needed = {sys.prefix, sys.base_prefix, ROOT, corpus.parent} - {"/usr"}
    mounts = [f"--mount={mount}" for mount in (*podman.mounts, *(f"{path}:{path}:ro" for path in needed))]
    flags = f"--image={podman.image}", "--runtime=podman", f"--python={sys.executable}", f"--env=PYTHONPATH={ROOT}"
    flags += (f"--mount={os.environ['JAX_COMPILATION_CACHE_DIR']}",)
    env = os.environ | podman.env
    python(*LAUNCH[1:], "local", *flags, *mounts, "--", "train", *run.arguments, cwd=tmp_path, env=env)
    # A container numbers its own processes from 1.
    assert min(int(path.name.split()[1]) for path in tmp_path.glob("pid *")) < 20 and not podman.containers()
    run.assert_learned_as(straight)


def test_compile_only_leaves_a_start_nothing_to_compile(corpus, tmp_path):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache := tmp_path / "cache")}
    command = "-m", "maxtrn.train", "base", *tiny(corpus, tmp_path / "run"), "train.sample_tokens=2"
    assert str(cache) in python(*command, "--compile-only", env=env).stdout and not (tmp_path / "run").exists()
    programs = set(os.listdir(cache))
    python(*command, env=env)
    assert programs and set(os.listdir(cache)) == programs
