"""Chooses the number that trials are ranked by, and tests whether two trials differ by more than their seeds do."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence

from maxtrn.errors import InputError, suggest
from maxtrn.storage.metrics import TASK_PREFIX, is_task_accuracy
from maxtrn.tools.sweep.record import DONE, Run, Trial

CONFIDENCE = 0.95
# The numbers in `summary.json`.
LOWER_IS_BETTER = (
    "val_bpb",
    "val_loss",
    "best_step",
    "best_val_loss",
    "start_val_loss",
    "loss",
    "train_seconds",
    "startup_seconds",
    "skipped_steps",
    "parameters",
)
HIGHER_IS_BETTER = ("val_accuracy", "val_f1", "val_margin", "val_reward", "tokens_per_second", "tokens", "steps")


def _numbers(run: Run) -> dict[str, float]:
    """Returns the numbers in a run's summary, or none if the run did not end well."""
    if run.status != DONE:
        return {}
    return {name: it for name, it in run.summary.items() if isinstance(it, int | float) and math.isfinite(it)}


def format_score(value: float | None, sign: str = "") -> str:
    """Formats a score, or a dash for none. `sign` is as in a format specification, so "+" always shows one."""
    if value is None:
        return "-"
    if abs(value) >= 1000:
        return f"{value:{sign},.0f}"
    if 0 < abs(value) < 1e-4:
        return f"{value:{sign}.1e}"
    return f"{value:{sign}.4f}"


@dataclasses.dataclass(frozen=True)
class Score:
    """The name of a number in `summary.json`, and whether more of it is better."""

    name: str
    maximize: bool = False

    @classmethod
    def named(cls, name: str | None, maximize: bool | None, runs: Iterable[Run]) -> "Score":
        """Fills in the usual direction, and the default: `val_bpb`, or else `val_loss`, or else `val_reward`."""
        if name is None:
            usual = ("val_bpb", "val_loss", "val_reward")
            firsts = {next((one for one in usual if one in numbers), usual[0]) for numbers in map(_numbers, runs)}
            name = max(firsts, key=usual.index, default=usual[0])
        return cls(name, (name in HIGHER_IS_BETTER or is_task_accuracy(name)) if maximize is None else maximize)

    @classmethod
    def choose(cls, name: str | None, maximize: bool | None, trials: Sequence[Trial]) -> "Score":
        """Does what `named` does, and refuses a name that the runs so far do not have."""
        runs = [run for trial in trials for run in trial.runs]
        score = cls.named(name, maximize, runs)
        known = {key for run in runs for key in _numbers(run)} or {*LOWER_IS_BETTER, *HIGHER_IS_BETTER}
        is_still_to_come = score.name.startswith(TASK_PREFIX) and not any(map(_numbers, runs))
        if score.name not in known and not is_still_to_come:
            problem = f"--score {score.name} is not a figure in these runs' summary.json."
            raise InputError(f"{problem} {suggest(score.name, known)}")
        return score

    def of_run(self, run: Run) -> float | None:
        return _numbers(run).get(self.name)

    def of_runs(self, runs: Iterable[Run]) -> list[float]:
        """Returns the score of each run that has one."""
        return [score for score in map(self.of_run, runs) if score is not None]


def noise(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Returns half the width of Welch's confidence interval for the difference of two means.

    It returns None unless both samples have at least two values.

    Trials share their seeds, but a paired test would call a difference real that a change of seed far outweighs.
    Variances are not pooled, since an unstable trial's would hide the differences between all the others.
    """
    if min(len(first), len(second)) < 2:
        return None
    from scipy import stats  # This takes a second, which a sweep with one seed need not spend.

    # SciPy warns when all the values of a sample are equal.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval(CONFIDENCE)
    return float(interval.high - interval.low) / 2
