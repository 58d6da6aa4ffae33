"""How long a run lasts: for a number of steps, or until a clock runs out. `budget/clock.py` has the second kind."""

import contextlib
from typing import Literal, Protocol

from maxtrn.training.run.run import Run

Task = Literal["save", "validation", "rest of the validation"]  # Work between steps, as the log names it.


class Pace(Protocol):
    """Keeps a run's time, and says what there is time for. Every process must make the same calls."""

    def before_step(self) -> None:
        """Marks the run as finished if there is no time for another step."""

    def budget_used(self) -> float | None:
        """Returns the share of the time budget that is spent, or None if the run has none."""

    def charge_step(self, rows: int, seconds: float) -> None:
        """Adds the step that the run has just counted, of `rows` rows, to its training time."""

    def after_step(self) -> None:
        """Marks the run as finished if the step that was charged has left no time for another."""

    def has_time(self, task: Task | None = None) -> bool:
        """Returns whether there is time for `task`, if one is given, and for a step after it."""

    def timing(self, task: Task) -> contextlib.AbstractContextManager[None]:
        """Times `task`, to know how much the next one will need."""

    def off_the_clock(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the time of a block out of the run's, so that the work in it cannot change the training."""


class StepPace:
    """The `Pace` of `train.steps`. There is always time, and only the steps themselves count as training time."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def before_step(self) -> None:
        pass

    def budget_used(self) -> None:
        return None

    def charge_step(self, rows: int, seconds: float) -> None:
        self._run.progress.train_seconds += seconds

    def after_step(self) -> None:
        pass

    def has_time(self, task: Task | None = None) -> bool:
        return True

    def timing(self, task: Task) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def off_the_clock(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
