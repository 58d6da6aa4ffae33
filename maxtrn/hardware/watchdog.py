"""Ending a process that has hung. It works inside the process, and so under any scheduler."""

import contextlib
import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from maxtrn.hardware import deadlines, tether

PULSE_SECONDS = 1
WAITING = "was waiting for the other processes"
_COMPILING = ("step", "validation")  # The first of each may also compile, or wait for a process that does.
_HEAD_START = 5  # Seconds that a process which is only waiting leaves to the one at fault.


class _Watch(threading.Thread):
    """It counts its own pulses, so that time spent suspended is not taken for a hang."""

    def __init__(self, limits: dict[str, float]) -> None:
        super().__init__(daemon=True)
        self.limits, self.over = limits, threading.Event()
        self.entered: set[str] = set()
        self.phase = ("start", limits["start"], object())

    def run(self) -> None:
        watched, seconds = None, 0
        while not self.over.wait(PULSE_SECONDS):
            name, limit, turn = self.phase
            watched, seconds = turn, seconds + PULSE_SECONDS if turn is watched else 0
            # How long a silence may last. A save is slow, but unlike a compiler it never holds up this thread.
            tether.note("pulse", f"{name} {self.limits['step'] if name == 'save' else limit}")
            if seconds > limit:
                stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
                if not any(frame.name == "process_allgather" for frame in stack):
                    self._expire(name, limit, f"was in {stack[-1].name} ({stack[-1].filename}:{stack[-1].lineno})")
                elif seconds > limit + _HEAD_START:
                    self._expire(name, limit, WAITING)
        tether.note("pulse", "exit")

    def _expire(self, name: str, limit: float, where: str) -> None:
        try:
            faulthandler.dump_traceback(2)
            advice = (
                f"If it is only slow, raise the deadline: `launch --deadline {name}=SECONDS`, or {deadlines.VARIABLE}."
            )
            os.write(2, f"error: The {name} phase took over {limit:g} s. This process {where}. {advice}\n".encode())
        finally:
            os._exit(1)


_watch: _Watch | None = None


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Hold this block's phases to the deadlines that the environment gives, if it gives any."""
    global _watch
    if not (limits := deadlines.given(os.environ)):
        yield
        return
    _watch = watch = _Watch(limits)
    watch.start()
    try:
        yield
    finally:
        _watch = None
        watch.over.set()
        watch.join()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """This block, or decorated function, has the deadline `name`. That of the phase around it begins again after."""
    if not (watch := _watch):
        yield
        return
    outer, limit = watch.phase, watch.limits[name]
    if name not in watch.entered:
        watch.entered.add(name)
        limit += watch.limits["compile"] if name in _COMPILING else 0
    watch.phase = (name, limit, object())
    try:
        yield
    finally:
        watch.phase = (*outer[:2], object())
