"""Faults at chosen steps of a real run, and ranks that only pretend."""

import os
import sys
from pathlib import Path

import pytest

from helpers import learning, tiny
from servers import is_gone, until

_PART = """
import os, signal, time
from maxtrn.training.run.progress import Progress

def count(self, *arguments, count=Progress.count, **options):
    count(self, *arguments, **options)
    rank = int(os.environ.get("JAX_PROCESS_ID", 0))
    open(f"{FOLDER}/pid {os.getpid()}", "w").close()
    if (self.step, rank) in FAULTS and not os.path.exists(mark := f"{FOLDER}/at {self.step}"):
        open(mark, "w").close()
        exec(FAULTS[self.step, rank])

Progress.count = count
"""
# Stands in for Python. Each start of a rank takes the next line of its plan, and does it as shell.
# `fail STATUS MESSAGE [KIND]` ends as maxtrn does, with a kind from `hardware.error_reports`.
RANK = r"""#!/bin/sh
[ "$1" = -c ] && exit
plan=plan${JAX_PROCESS_ID:-0}
echo "$JAX_NUM_PROCESSES" >>starts$JAX_PROCESS_ID; echo $$ >>pids
line=$(head -n 1 $plan); sed -i 1d $plan
fail() { echo "error: $2" >&2; printf '\036maxtrn error %s\n' "${3:-other}" >&2; exit $1; }
idle() { trap 'echo >>saved; exit 75' TERM; echo >>ready; while :; do sleep 0.1; done 2>/dev/null; }
eval "$line"
"""
LAUNCH = sys.executable, "-m", "maxtrn", "launch"
AWAIT_SIGNAL = "signal.pause()"


def planned(*plans):
    """The flags and command for ranks that follow `plans`."""
    Path("rank").write_text(RANK)
    Path("rank").chmod(0o755)
    for rank, plan in enumerate(plans):
        Path(f"plan{rank}").write_text("\n".join(plan) + "\n")
    return f"--python={Path.cwd()}/rank", "--log_file=merged", "--", "config", "list"


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def kill(name):
    return f"os.kill(os.getpid(), signal.{name})"


class Run:
    """The tiny config in an awkward folder. `faults` maps (step, rank) to code, which runs the first time only."""

    def __init__(self, corpus, folder, faults):
        self.folder, self.path = folder, folder / "it's a $run"
        (folder / "faults_part.py").write_text(f"FOLDER, FAULTS = {str(folder)!r}, {faults!r}\n{_PART}")
        self.arguments = ["base", *tiny(corpus, self.path), f"run.imports={folder}/faults_part.py"]

    def wait_for(self, step, is_alive=lambda: True):
        until(lambda: (self.folder / f"at {step}").exists() or not is_alive())

    def saved(self):
        return max(int(name) for name in os.listdir(self.path / "checkpoints") if name.isdecimal())

    def assert_none_left(self):
        assert all(is_gone(int(path.name.split()[1])) for path in Path(self.folder).glob("pid *"))

    def assert_learned_as(self, straight):
        for got, expected in zip(learning(self.path), learning(straight.directory.path), strict=True):
            assert got == pytest.approx(expected, 1e-4)
