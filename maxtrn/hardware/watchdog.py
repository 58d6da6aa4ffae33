"""Ends a process that has hung. It works from a thread inside the process, and so under any scheduler.

Each phase of a run has a deadline. The thread also sends the launcher a heartbeat, so that a process which is too
frozen to end itself is noticed from outside.
"""

import contextlib
import dataclasses
import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from maxtrn.hardware import deadlines, error_reports, tether

PULSE_SECONDS = 1  # The time between two heartbeats.
WAITING = "was waiting for the other processes"
_MAY_COMPILE = ("step", "validation")  # The first of each may also compile, or wait for a process that does.
_HEAD_START_SECONDS = 5  # A process that is only waiting lets the one at fault report first.


@dataclasses.dataclass(frozen=True, eq=False)
class _Phase:
    """One stay in a phase. Each is a new object, which is how the thread knows to count from zero."""

    name: str
    limit: float  # In seconds.


class _Watchdog(threading.Thread):
    """Times each phase by counting its own heartbeats, so that time spent suspended is not taken for a hang."""

    def __init__(self, limits: dict[str, float]) -> None:
        super().__init__(daemon=True)
        self.limits = limits
        self.finished = threading.Event()
        self.entered: set[str] = set()
        self.phase = _Phase("start", limits["start"])
        self.is_waiting_for_others = False

    def run(self) -> None:
        timed = None
        seconds = 0
        while not self.finished.wait(PULSE_SECONDS):
            phase = self.phase
            seconds = seconds + PULSE_SECONDS if phase is timed else 0
            timed = phase
            # A save is slow, but unlike a compiler it never holds up this thread.
            longest_silence = self.limits["step"] if phase.name == "save" else phase.limit
            tether.note("pulse", f"{phase.name} {longest_silence}")
            if seconds > phase.limit:
                self._handle_overrun(phase, seconds)
        tether.note("pulse", "exit")

    def _handle_overrun(self, phase: _Phase, seconds: float) -> None:
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        is_waiting = self.is_waiting_for_others or any(frame.name == "process_allgather" for frame in stack)
        if not is_waiting:
            _exit(phase, f"was in {stack[-1].name} ({stack[-1].filename}:{stack[-1].lineno})")
        elif seconds > phase.limit + _HEAD_START_SECONDS:
            tether.note(error_reports.NOTE, error_reports.PEER_FAILED)
            _exit(phase, WAITING)


def _exit(phase: _Phase, doing: str) -> None:
    try:
        faulthandler.dump_traceback(2)
        message = (
            f"error: The {phase.name} phase took over {phase.limit:g} s. This process {doing}. If it is only slow, "
            f"raise the deadline: `launch --deadline {phase.name}=SECONDS`, or {deadlines.VARIABLE}.\n"
        )
        os.write(2, message.encode())
    finally:
        os._exit(1)


_watchdog: _Watchdog | None = None


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Holds the phases in this block to the deadlines that the environment gives, if it gives any."""
    global _watchdog
    limits = deadlines.given(os.environ)
    if not limits:
        yield
        return
    _watchdog = watchdog = _Watchdog(limits)
    watchdog.start()
    try:
        yield
    finally:
        _watchdog = None
        watchdog.finished.set()
        watchdog.join()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Gives this block, or decorated function, the deadline `name`. The phase around it is timed afresh afterwards."""
    watchdog = _watchdog
    if not watchdog:
        yield
        return
    outer = watchdog.phase
    limit = watchdog.limits[name]
    if name in _MAY_COMPILE and name not in watchdog.entered:
        limit += watchdog.limits["compile"]
    watchdog.entered.add(name)
    watchdog.phase = _Phase(name, limit)
    try:
        yield
    finally:
        watchdog.phase = _Phase(outer.name, outer.limit)


@contextlib.contextmanager
def waiting_for_others(is_waiting: bool) -> Iterator[None]:
    """Marks a block that cannot end before the other processes reach it, so that a hang is not blamed on this one."""
    watchdog = _watchdog
    if not watchdog:
        yield
        return
    watchdog.is_waiting_for_others = is_waiting
    try:
        yield
    finally:
        watchdog.is_waiting_for_others = False
