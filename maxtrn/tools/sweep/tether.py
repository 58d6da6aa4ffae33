"""A sweep's child processes, which cannot outlive it and take the devices in turn.

With a lock, a child runs `python -m maxtrn.tools.sweep.tether LOCK MODULE ARGUMENT...`.
"""

import contextlib
import fcntl
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtrn.hardware import tether


def child(
    module: str, arguments: Sequence[str], lock: Path | None = None, **streams: Any
) -> contextlib.AbstractContextManager[subprocess.Popen]:
    """`python -m MODULE ARGUMENT...`, which is gone when the block ends.

    It starts its work once it holds `lock`, and so not before the child of a killed sweep has left the devices.
    """
    waiting = ["maxtrn.tools.sweep.tether", str(lock)] if lock else []
    return tether.child([sys.executable, "-m", *waiting, module, *arguments], **streams)


def _main(lock: str, module: str, *arguments: str) -> None:
    fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)  # Held until the process is gone.
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
