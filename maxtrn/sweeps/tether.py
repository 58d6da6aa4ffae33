"""Child processes that cannot outlive the sweep, even if it is killed.

A child runs `python -m maxtrn.sweeps.tether PIPE LOCK MODULE ARGUMENT...`, which is `python -m MODULE ARGUMENT...`
with a thread that waits on a pipe. The system closes the pipe's other end when the sweep dies, however it dies.
"""

import contextlib
import fcntl
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_SECONDS_TO_SAVE = 120


@contextlib.contextmanager
def child(
    module: str, arguments: Sequence[str], lock: Path | None = None, **streams: Any
) -> Iterator[subprocess.Popen]:
    """The process is gone when the block ends: it gets SIGTERM, and time to save.

    It starts its work once it holds `lock`, and so not before the child of a killed sweep has left the devices.
    """
    theirs, ours = os.pipe()
    process = None
    try:
        command = [sys.executable, "-m", "maxtrn.sweeps.tether", str(theirs), str(lock or ""), module, *arguments]
        process = subprocess.Popen(command, pass_fds=[theirs], **streams)
        yield process
    finally:
        os.close(theirs)
        os.close(ours)
        if process:
            _await(process)


def _await(process: subprocess.Popen) -> None:
    asked_at, interrupted = time.monotonic(), False
    while process.poll() is None:
        try:
            process.wait(_SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            process.kill()
        except KeyboardInterrupt:
            interrupted = True
            # A terminal, make and a launcher may each pass on the same key press; only a later one insists.
            if time.monotonic() - asked_at > 1:
                process.kill()
    if interrupted:
        raise KeyboardInterrupt


def _follow(pipe: int) -> None:
    os.read(pipe, 1)
    # Again and again, since Python drops an interruption that lands in a finaliser, or just before a blocking call.
    for _ in range(_SECONDS_TO_SAVE // 2):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


def _main(pipe: str, lock: str, module: str, *arguments: str) -> None:
    threading.Thread(target=_follow, args=[int(pipe)], daemon=True).start()
    if lock:
        fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)  # Held until the process is gone.
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
