"""The clock of `train.budget_seconds`."""

import collections
import contextlib
import time
from collections.abc import Iterator

import numpy as np

from maxtrn.config.schema import TrainConfig
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.logs import log
from maxtrn.training.run.progress import Progress

_FEWEST_STEPS = 3  # That a budget must pay for.
# A step is begun only if there is time for this many of the slowest recent one, and for a stall of the machine.
_CAUTION, _RECENT = 1.5, 50
_STALL_SHARE, _LONGEST_STALL = 0.03, 0.5
_FIRST_SAVE_SECONDS = 4.0  # What a save is taken to cost until one has been timed.


def _greatest(seconds: float) -> float:
    """Over the processes, and to the last bit."""
    words = processes.gather(*np.array([seconds], np.float64).view(np.int32))
    return float(np.ascontiguousarray(words).view(np.float64).max())


class Clock:
    """Wall time for one start of a run, from its `launch`, a `time.monotonic()`, to the end of its last step.

    It is made once start-up is over. Every reading is that of the slowest process, so all decide alike. They must
    make the same calls.
    """

    def __init__(self, train: TrainConfig, progress: Progress, launch: float, validation: float = 0.0) -> None:
        """`validation` is the seconds that one is expected to take."""
        self._train, self._progress, self._budget = train, progress, train.budget_seconds or 0.0
        self._launch, self._allowance = launch, train.free_seconds
        self._booked = self._read_at = 0.0  # Seconds since the launch.
        self._seconds_a_row: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._steps = 0
        self._longest: dict[str, float] = {"validation": _greatest(validation)}  # By chore.
        self._left_out: set[str] = set()
        self._book(is_free=True)
        if progress.seconds_a_row:
            self._seconds_a_row.append(2 * progress.seconds_a_row)  # A start's first step is slow.

    def end_step(self, rows: int) -> None:
        """Book the step that `progress` has just counted, and whatever came between it and the one before."""
        begun, progress = self._read_at, self._progress
        self._book(is_free=progress.step <= self._train.free_steps)
        self._steps += 1
        if self._steps == 2:
            self._seconds_a_row.clear()  # The first paid for first use of memory and threads.
        self._seconds_a_row.append((self._booked - begun) / rows)
        progress.seconds_a_row = max(self._seconds_a_row)
        if (late := progress.train_seconds - self._budget) > 0 and progress.step >= self._fewest:
            log.warning(f"Step {progress.step:,} stalled, and ended {late:.3g} s after train.budget_seconds.")

    def allows(self, rows: int, chore: str | None = None) -> bool:
        """Whether there is time for a step of `rows`, after any `chore`, as of the last reading."""
        progress = self._progress
        free = self._allowance if progress.step < self._train.free_steps else 0
        left = self._budget + free - progress.train_seconds - (self._read_at - self._booked)
        needed = self._longest.get(chore or "", 0.0)
        if chore == "save":  # It cannot be abandoned, and slows the steps while it goes on in the background.
            needed = max(needed or _FIRST_SAVE_SECONDS, min(self._budget / 30, 60))
            if progress.step < self._fewest:
                return False  # The budget may yet be refused, which must leave nothing behind.
        has_time = left > self._reserve(rows) + _CAUTION * needed
        if chore and not has_time and chore not in self._left_out:
            self._left_out.add(chore)
            log.info(f"Leaving out the {chore} at step {progress.step:,}, as the budget may have no time for it.")
        return has_time

    @contextlib.contextmanager
    def timing(self, chore: str) -> Iterator[None]:
        begun = self.read()
        yield
        self._longest[chore] = max(self.read() - begun, self._longest.get(chore, 0))

    def check_enough(self, rows: int) -> None:
        """Once time is up, refuse a budget that has bought next to nothing."""
        if self._progress.step >= self._fewest:
            return
        step, charged = self._slowest * rows, self._progress.train_seconds
        costs = [f"a step takes {step:.3g} s"] * bool(step) + [f"{charged:.3g} s is charged already"] * bool(charged)
        least = f" to {2 * charged + 4 * _FEWEST_STEPS * step:.2g} or more" * bool(step)
        raise InputError(
            f"train.budget_seconds={self._budget:g} is too short for {_FEWEST_STEPS} steps: {', and '.join(costs)}. "
            f"Raise it{least}, " + ("or use a smaller model or batch." if self._allowance else "or train.free_seconds.")
        )

    @property
    def _fewest(self) -> int:
        return _FEWEST_STEPS + (self._train.free_steps if self._allowance else 0)

    @property
    def _slowest(self) -> float:
        return max(self._seconds_a_row, default=0.0)

    def _reserve(self, rows: int) -> float:
        return _CAUTION * self._slowest * rows + min(_STALL_SHARE * self._budget, _LONGEST_STALL)

    def _book(self, *, is_free: bool) -> None:
        passed = self.read() - self._booked
        free = min(passed, self._allowance) if is_free else 0.0
        self._booked, self._allowance = self._read_at, self._allowance - free
        self._progress.free_seconds += free
        self._progress.train_seconds += passed - free

    def read(self) -> float:
        """Seconds since the launch."""
        self._read_at = _greatest(time.monotonic() - self._launch)
        return self._read_at
