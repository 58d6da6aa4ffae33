"""The entry point of a run's process: `python -m maxtrn.tools.sweep.child LOCK ERROR_FILE VERB ...`.

It runs `maxtrn VERB ...` once it holds the file LOCK. The run of a sweep that was killed may still be saving, and the
lock keeps the next run off the devices until that one has gone.
"""

import fcntl
import os
import runpy
import sys

from maxtrn.hardware import error_reports


def _main(lock: str, error_file: str, *arguments: str) -> None:
    fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)  # Held until the process exits.
    os.environ[error_reports.FILE_VARIABLE] = error_file
    sys.argv[1:] = arguments
    runpy.run_module("maxtrn", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
