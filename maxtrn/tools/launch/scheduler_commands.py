"""Calls a scheduler's own programs, such as `sbatch` and `kubectl`."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from maxtrn.errors import InputError


class SchedulerError(InputError):
    """A scheduler's program refused a request. `stderr` is all that it printed about that."""

    def __init__(self, program: str, status: int, stderr: str) -> None:
        last_lines = stderr.strip().splitlines()[-5:]
        reason = " ".join(line.rpartition("error: ")[2] for line in last_lines) or f"it exited with status {status}"
        super().__init__(f"{program} refused: {reason}")
        self.stderr = stderr


def find(program: str, advice: str) -> str:
    """Returns the path of `program`. If it is not installed, the error ends with `advice`."""
    path = shutil.which(program)
    if not path:
        raise InputError(f"There is no {program} on PATH. {advice}")
    return path


def call(argv: Sequence[str], stdin: str, advice_if_missing: str, env: Mapping[str, str] | None = None) -> str:
    """Runs `argv` with the input `stdin`, and returns what it prints. Raises `SchedulerError` if it fails."""
    program = find(argv[0], advice_if_missing)
    process = subprocess.run([program, *argv[1:]], input=os.fsencode(stdin), capture_output=True, env=env)
    if process.returncode:
        raise SchedulerError(argv[0], process.returncode, process.stderr.decode(errors="replace"))
    return process.stdout.decode(errors="replace").strip()
