"""What every kind of benchmark is given, and what it gives back."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Protocol

from maxtrn.errors import InputError
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.storage.files import JsonObject

OnAnswer = Callable[[JsonObject], None]


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """How to put the questions. `Model.evaluate_tasks` describes the fields."""

    shots: int | None = None
    limit: int | None = None
    delimiter: str | None = None
    chat: bool = False
    system: str | None = None
    allow_code: bool = False

    def __post_init__(self) -> None:
        for name, value, least in (("shots", self.shots, 0), ("limit", self.limit, 1)):
            if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
                raise InputError(f"{name} must be a whole number of {least} or more, not {value!r:.60}.")


class Task(Protocol):
    """A benchmark whose rows have been read and checked.

    Attributes:
        names: The names of its scores. A group of the harness has one for each of its tasks too.
    """

    @property
    def names(self) -> Sequence[str]: ...

    def check(self, candidate: Candidate) -> None:
        """Refuses a model that cannot take the task, without running it."""

    def score(self, candidate: Candidate, on_answer: OnAnswer | None) -> dict[str, JsonObject]:
        """Returns the scores by name. Each has `accuracy`, `stderr`, `rows`, `total_rows` and `shots`."""


def standard_error(accuracy: float, rows: int) -> float | None:
    """Returns the standard error of the share of `rows` that were right, or None for a single row."""
    return math.sqrt(accuracy * (1 - accuracy) / (rows - 1)) if rows > 1 else None
