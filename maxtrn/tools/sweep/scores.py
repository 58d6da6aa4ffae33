"""The figure that trials are ranked by, and whether two of them differ by more than their seeds do."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from maxtrn.errors import InputError, suggest
from maxtrn.tools.sweep.record import DONE, Run, Trial

CONFIDENCE = 0.95
# The figures of `summary.json`, by which way is better.
LOWER = (
    "val_bpb",
    "val_loss",
    "best_val_loss",
    "loss",
    "train_seconds",
    "startup_seconds",
    "skipped_steps",
    "parameters",
)
HIGHER = ("val_accuracy", "val_f1", "val_margin", "tokens_per_second", "tokens", "steps")


def _figures(run: Run) -> dict[str, float]:
    found = run.summary.items() if run.status == DONE else ()
    return {name: value for name, value in found if isinstance(value, int | float)}


@dataclasses.dataclass(frozen=True)
class Score:
    name: str
    maximize: bool = False

    @classmethod
    def choose(cls, name: str | None, maximize: bool | None, trials: Sequence[Trial]) -> "Score":
        """By default `val_bpb`, or `val_loss` if a run has only that."""
        seen = [figures for trial in trials for run in trial.runs if (figures := _figures(run))]
        if name is None:
            name = "val_loss" if any("val_loss" in run and "val_bpb" not in run for run in seen) else "val_bpb"
        known = {figure for run in seen for figure in run} or {*LOWER, *HIGHER}
        if name not in known:
            raise InputError(f"--score {name} is not a figure in these runs' summary.json. {suggest(name, known)}")
        return cls(name, name in HIGHER if maximize is None else maximize)

    def of(self, run: Run) -> float | None:
        return _figures(run).get(self.name)

    def of_all(self, trial: Trial) -> list[float]:
        return [value for run in trial.runs if (value := self.of(run)) is not None]


def noise(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Half the width of Welch's confidence interval for the difference of two means. None if one has no spread.

    Trials share their seeds, but a paired test would call a difference real that a change of seed far outweighs.
    Spreads are not pooled, since an unstable trial's would hide the differences between all the others.
    """
    from scipy.special import stdtrit

    if min(len(first), len(second)) < 2:
        return None
    errors = [(statistics.variance(values) / len(values), len(values) - 1) for values in (first, second)]
    if not (total := sum(error for error, _ in errors)):
        return 0.0
    freedom = 1 / sum((error / total) ** 2 / count for error, count in errors)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
