"""Ranks a sweep's trials. The result is the ledger, which `maxtrn sweep --json` prints as it is."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

from maxtrn.tools.sweep.record import DONE, UNFINISHED, Record, Trial
from maxtrn.tools.sweep.scores import CONFIDENCE, Score, noise
from maxtrn.tools.sweep.settings import Point, value_in

# How a trial compares with the best.
BEST = "best"
WORSE = "worse"
WITHIN_NOISE = "within noise"
ONE_SEED = "one seed cannot tell"

_METHOD = f"Welch's t-test against the best trial, two-sided at {CONFIDENCE:.0%}, each comparison on its own"


class RunRow(TypedDict):
    seed: int
    status: str
    score: float | None
    cause: str | None
    run_dir: str


class TrialRow(TypedDict):
    trial: int
    overrides: Point
    status: str  # That of its first failed run, if it has one.
    score: float | None  # The mean over the seeds.
    spread: float | None  # Their sample standard deviation.
    seeds: int  # How many have a score.
    difference: float | None  # Its score less the best trial's.
    noise: float | None  # Half the width of the confidence interval of `difference`.
    within_noise: bool | None
    verdict: str | None
    tokens_per_second: float | None
    commit: str | None  # Several are separated by spaces.
    runs: list[RunRow]


class Ledger(TypedDict):
    folder: str
    metric: str
    direction: Literal["maximize", "minimize"]
    method: str
    best: int | None  # The number of the best trial.
    warnings: list[str]
    trials: list[TrialRow]  # The best first.


def ledger_of(record: Record, score: Score, folder: Path) -> Ledger:
    """Ranks the trials of `record`, which is kept in `folder`, and compares each with the best."""
    trials = {trial.number: trial for trial in record.trials if trial.runs}
    rows = [_trial_row(record, trial, score, folder) for trial in trials.values()]
    sign = -1 if score.maximize else 1
    # A trial with a failed run ranks below those with none, since its mean is of its luckier seeds.
    rows.sort(key=lambda row: (row["score"] is None, _has_failure(row), sign * (row["score"] or 0)))

    # For the same reason it gets no verdict, unless every trial with a score has a failed run.
    scored = [row for row in rows if row["score"] is not None]
    compared = [row for row in scored if not _has_failure(row)] or scored
    if compared:
        best, *others = compared
        best["verdict"] = BEST
        for row in others:
            _compare(row, score.of_trial(trials[row["trial"]]), score.of_trial(trials[best["trial"]]))
    return Ledger(
        folder=str(folder),
        metric=score.name,
        direction="maximize" if score.maximize else "minimize",
        method=_METHOD,
        best=compared[0]["trial"] if compared else None,
        warnings=_warnings(record, score),
        trials=rows,
    )


def _has_failure(row: TrialRow) -> bool:
    return row["status"] not in (DONE, UNFINISHED)


def _status(trial: Trial) -> str:
    for run in trial.runs:
        if run.failed:
            return run.status
    return DONE if all(run.status == DONE for run in trial.runs) else UNFINISHED


def _trial_row(record: Record, trial: Trial, score: Score, folder: Path) -> TrialRow:
    scores = score.of_trial(trial)
    speeds = Score("tokens_per_second").of_trial(trial)
    commits = dict.fromkeys(commit for run in trial.runs for commit in run.commits)
    runs = [
        RunRow(
            seed=run.seed,
            status=run.status,
            score=score.of_run(run),
            cause=run.cause,
            run_dir=str(folder / trial.run_name(run.seed)),
        )
        for run in trial.runs
    ]
    return TrialRow(
        trial=trial.number,
        overrides=record.point(trial),
        status=_status(trial),
        score=statistics.fmean(scores) if scores else None,
        spread=statistics.stdev(scores) if len(scores) > 1 else None,
        seeds=len(scores),
        difference=None,
        noise=None,
        within_noise=None,
        verdict=None,
        tokens_per_second=statistics.fmean(speeds) if speeds else None,
        commit=" ".join(commits) or None,
        runs=runs,
    )


def _compare(row: TrialRow, scores: Sequence[float], best_scores: Sequence[float]) -> None:
    """Fills in how the trial of `row`, whose seeds have `scores`, compares with the best trial."""
    difference = statistics.fmean(scores) - statistics.fmean(best_scores)
    half_width = noise(scores, best_scores)
    row["difference"] = difference
    row["noise"] = half_width
    if half_width is None:
        row["verdict"] = ONE_SEED
    else:
        row["within_noise"] = abs(difference) <= half_width
        row["verdict"] = WITHIN_NOISE if row["within_noise"] else WORSE


def _warnings(record: Record, score: Score) -> list[str]:
    """Returns the reasons why the trials' scores may not be comparable."""

    def differs(key: str) -> bool:
        return len({str(value_in(trial.settings, key)) for trial in record.trials}) > 1

    warnings = []
    if _picked_different_sizes(record):
        warnings.append(
            "The runs picked models of different sizes. To compare at one, give the keys of train.pick values."
        )

    validation_keys = ["data.valid"]
    if any(not value_in(trial.settings, "data.valid") for trial in record.trials):
        validation_keys += ["data.train", "data.holdout", "data.holdout_max_tokens"]
    differing = ", ".join(filter(differs, validation_keys))
    if differing and "val_" in score.name:
        warnings.append(
            f"The trials differ in {differing}, so they were scored on different text. Give all one data.valid."
        )
    if "loss" in score.name and differs("data.tokenizer"):
        warnings.append(
            f"The trials differ in data.tokenizer, so their {score.name} is per token of different sizes. Use val_bpb."
        )
    commits = {commit for trial in record.trials for run in trial.runs for commit in run.commits}
    if len(commits) > 1:
        warnings.append("The runs are of different commits.")
    return warnings


def _picked_different_sizes(record: Record) -> bool:
    """Returns whether runs that differ only in their seed or their optimizer have different numbers of parameters."""
    sizes: dict[str, set[float]] = {}
    for trial in record.trials:
        other_values = [value for key, value in record.point(trial).items() if not key.startswith("optimizer.")]
        sizes.setdefault(str(other_values), set()).update(Score("parameters").of_trial(trial))
    return any(len(group) > 1 for group in sizes.values())
