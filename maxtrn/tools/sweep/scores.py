"""Chooses the number that trials are ranked by, and tests whether two trials differ by more than their seeds do."""

import dataclasses
import warnings
from collections.abc import Sequence

from maxtrn.errors import InputError, suggest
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
HIGHER_IS_BETTER = ("val_accuracy", "val_f1", "val_margin", "tokens_per_second", "tokens", "steps")


def _numbers(run: Run) -> dict[str, float]:
    """Returns the numbers in a run's summary, or none if the run did not end well."""
    if run.status != DONE:
        return {}
    return {name: value for name, value in run.summary.items() if isinstance(value, int | float)}


@dataclasses.dataclass(frozen=True)
class Score:
    """The name of a number in `summary.json`, and whether more of it is better."""

    name: str
    maximize: bool = False

    @classmethod
    def choose(cls, name: str | None, maximize: bool | None, trials: Sequence[Trial]) -> "Score":
        """Checks `name` against the runs so far. The default is `val_bpb`, or `val_loss` if a run has only that."""
        summaries = [_numbers(run) for trial in trials for run in trial.runs]
        if name is None:
            lacks_bpb = any("val_loss" in summary and "val_bpb" not in summary for summary in summaries)
            name = "val_loss" if lacks_bpb else "val_bpb"
        known = {key for summary in summaries for key in summary} or {*LOWER_IS_BETTER, *HIGHER_IS_BETTER}
        if name not in known:
            raise InputError(f"--score {name} is not a figure in these runs' summary.json. {suggest(name, known)}")
        if maximize is None:
            maximize = name in HIGHER_IS_BETTER
        return cls(name, maximize)

    def of_run(self, run: Run) -> float | None:
        return _numbers(run).get(self.name)

    def of_trial(self, trial: Trial) -> list[float]:
        """Returns the score of each of the trial's runs that has one."""
        scores = [self.of_run(run) for run in trial.runs]
        return [score for score in scores if score is not None]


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
