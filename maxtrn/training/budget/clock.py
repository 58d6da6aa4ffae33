"""The pace of a run with `train.budget_seconds`."""

import collections
import contextlib
import importlib
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.logs import log
from maxtrn.training.pace import Task
from maxtrn.training.run.run import Run

_MIN_CHARGED_STEPS = 3  # A budget that pays for fewer is refused.
# A step is begun only if there is time for the slowest recent one times this margin, and for a stall of the machine.
_SAFETY_MARGIN = 1.5
_RECENT_STEPS = 50
_STALL_SHARE = 0.03  # Of the budget.
_MAX_STALL_SECONDS = 0.5
# Until a save has been timed, it is taken to cost one of these, and to copy the state at this rate.
_DISK_SAVE_SECONDS = 0.25
_BUCKET_SAVE_SECONDS = 4.0
_SAVED_BYTES_PER_SECOND = 5e8


class ClockPace:
    """The `Pace` that charges wall time to a budget, from the launch of one start to the end of its last step.

    Start-up and the first `train.free_steps` steps are free, up to `train.free_seconds`. Every reading of the clock is
    that of the slowest process, so all decide alike.

    Args:
        run: The run, whose progress holds the time charged so far.
        launched_at: The `time.monotonic()` at which this start began.
    """

    def __init__(self, run: Run, launched_at: float) -> None:
        self._run = run
        self._train = run.config.train
        self._budget = self._train.budget_seconds or 0.0
        self._free_left = self._train.free_seconds
        self._launched_at = launched_at
        # Both are in seconds since the launch.
        self._last_reading = 0.0
        self._charged_until = 0.0
        self._steps_taken = 0
        self._recent_seconds_per_row: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._longest: dict[Task, float] = {}
        self._left_out: set[Task] = set()

    def start(self, validation_seconds: float) -> None:
        """Marks the end of start-up. `validation_seconds` is how long a validation is expected to take."""
        importlib.import_module("maxtrn.checkpoint.writing")  # The first save would pay a second or two for Orbax.
        self._longest["validation"] = _max_over_processes(validation_seconds)
        self._charge(is_free=True)
        if self._run.progress.seconds_per_row:
            self._recent_seconds_per_row.append(2 * self._run.progress.seconds_per_row)  # A first step is slow.

    def before_step(self) -> None:
        self._read()
        self._finish_if_spent()

    def budget_used(self) -> float:
        return self._run.progress.fraction_done(self._run.config)

    def charge_step(self, rows: int, seconds: float) -> None:
        """Charges all the time since the step before, and so any validation or save between them."""
        progress = self._run.progress
        step_began = self._last_reading
        self._charge(is_free=progress.step <= self._train.free_steps)
        self._steps_taken += 1
        if self._steps_taken == 2:
            self._recent_seconds_per_row.clear()  # The first step paid for the first use of memory and threads.
        self._recent_seconds_per_row.append((self._last_reading - step_began) / rows)
        progress.seconds_per_row = max(self._recent_seconds_per_row)
        overrun = progress.train_seconds - self._budget
        if overrun > 0 and progress.step >= self._min_steps:
            log.warning(f"Step {progress.step:,} stalled, and ended {overrun:.3g} s after train.budget_seconds.")

    def after_step(self) -> None:
        self._finish_if_spent()

    def has_time(self, task: Task | None = None) -> bool:
        if self._run.is_finished:
            return True  # What follows the last step is off the clock.
        self._read()
        step = self._run.progress.step
        needed = self._longest.get(task, 0.0) if task else 0.0
        if task == "save":
            if step < self._min_steps:
                return False  # The budget may yet be refused, which must leave nothing behind.
            # A save cannot be abandoned, and slows the steps while it goes on in the background.
            needed = max(needed or self._first_save_seconds, min(self._budget / 30, 60))
        fits = self._fits_before_a_step(needed)
        if task and not fits and task not in self._left_out:
            self._left_out.add(task)
            log.info(f"Leaving out the {task} at step {step:,}, as the budget may have no time for it.")
        return fits

    @contextlib.contextmanager
    def timing(self, task: Task) -> Iterator[None]:
        began = self._read()
        yield
        self._longest[task] = max(self._read() - began, self._longest.get(task, 0))

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = self._read()
        yield
        self._launched_at += self._read() - began
        self._last_reading = began

    @property
    def _min_steps(self) -> int:
        return _MIN_CHARGED_STEPS + (self._train.free_steps if self._free_left else 0)

    @property
    def _first_save_seconds(self) -> float:
        run = self._run
        state_bytes = sum(array.nbytes for array in jax.tree.leaves((run.state.params, run.state.opt_state)))
        is_on_disk = isinstance(run.directory.checkpoints, Path)
        fixed = _DISK_SAVE_SECONDS if is_on_disk else _BUCKET_SAVE_SECONDS
        return fixed + state_bytes / jax.process_count() / _SAVED_BYTES_PER_SECOND

    @property
    def _step_seconds(self) -> float:
        """How long the next step would take at the slowest recent speed."""
        return max(self._recent_seconds_per_row, default=0.0) * self._run.next_rows

    def _fits_before_a_step(self, seconds: float) -> bool:
        """Returns whether, at the last reading, the budget had time for `seconds` of other work and then a step."""
        progress = self._run.progress
        free = self._free_left if progress.step < self._train.free_steps else 0
        left = self._budget + free - progress.train_seconds - (self._last_reading - self._charged_until)
        stall = min(_STALL_SHARE * self._budget, _MAX_STALL_SECONDS)
        return left > _SAFETY_MARGIN * (self._step_seconds + seconds) + stall

    def _finish_if_spent(self) -> None:
        run = self._run
        if not run.is_finished and not self._fits_before_a_step(0.0):
            run.progress.spent_budget = self._budget
        if run.progress.is_at_end(run.config) and not run.saved_step and run.progress.step < self._min_steps:
            run.must_reload = True  # The next attempt starts afresh.
            raise self._too_short()

    def _too_short(self) -> InputError:
        step = self._step_seconds
        charged = self._run.progress.train_seconds
        costs = []
        advice = "Raise it"
        if step:
            costs.append(f"a step takes {step:.3g} s")
            advice += f" to {2 * charged + 4 * _MIN_CHARGED_STEPS * step:.2g} or more"
        if charged:
            costs.append(f"{charged:.3g} s is charged already")
        advice += ", or use a smaller model or batch." if self._free_left else ", or train.free_seconds."
        return InputError(
            f"train.budget_seconds={self._budget:g} is too short for {_MIN_CHARGED_STEPS} steps: "
            f"{', and '.join(costs)}. {advice}"
        )

    def _charge(self, *, is_free: bool) -> None:
        """Adds the time since the last charge to the run's: as free time while some is left, if it `is_free`."""
        passed = self._read() - self._charged_until
        free = min(passed, self._free_left) if is_free else 0.0
        self._charged_until = self._last_reading
        self._free_left -= free
        self._run.progress.free_seconds += free
        self._run.progress.train_seconds += passed - free

    def _read(self) -> float:
        """Returns the seconds since the launch."""
        self._last_reading = _max_over_processes(time.monotonic() - self._launched_at)
        return self._last_reading


def _max_over_processes(seconds: float) -> float:
    """Returns the greatest of the processes' values. They travel as two 32-bit words, so that all get the same bits."""
    words = processes.gather(*np.array([seconds], np.float64).view(np.int32))
    return float(np.ascontiguousarray(words).view(np.float64).max())
