"""Calling a scheduler's own command."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from maxtrn.errors import InputError


def find(name: str, advice: str) -> str:
    if not (path := shutil.which(name)):
        raise InputError(f"There is no {name} on PATH. {advice}")
    return path


def call(argv: Sequence[str], text: str, advice: str) -> str:
    """What it prints, given `text`. `advice` is for when it is missing; when it refuses, its own words are enough."""
    done = subprocess.run([find(argv[0], advice), *argv[1:]], input=os.fsencode(text), capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()[-5:]
        reason = " ".join(line.rpartition("error: ")[2] for line in lines) or f"it exited with status {done.returncode}"
        raise InputError(f"{argv[0]} refused: {reason}")
    return done.stdout.decode(errors="replace").strip()
