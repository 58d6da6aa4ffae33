"""Works out what ordinary runs came to: their scores, how each ended, and how they rank."""

import re
from collections.abc import Mapping, Sequence

from maxtrn.storage.files import JsonObject
from maxtrn.storage.metrics import is_task_accuracy, is_task_score
from maxtrn.storage.status import RunStatus, divergence
from maxtrn.tools.report.results import Cell, Metric, Ranking, Results
from maxtrn.tools.sweep.ledger import comparability_warnings
from maxtrn.tools.sweep.ranking import rank
from maxtrn.tools.sweep.record import CRASHED, DIVERGED, DONE, REFUSED, TIMED_OUT, UNFINISHED, Record, Run, Trial
from maxtrn.tools.sweep.scores import HIGHER_IS_BETTER, LOWER_IS_BETTER, Score

# The numbers of `summary.json` that are shown, in order, with their units.
_UNITS = {
    "val_reward": "",
    "reward": "",
    "val_bpb": "bits/byte",
    "val_loss": "",
    "best_val_loss": "",
    "start_val_loss": "",
    "loss": "",
    "val_accuracy": "",
    "val_f1": "",
    "val_margin": "",
    "tokens_per_second": "tokens/s",
    "train_seconds": "s",
    "steps": "",
    "tokens": "",
    "parameters": "",
}
_SIZES = ("steps", "tokens", "parameters")  # These are chosen and not achieved, so neither direction is better.
_SWEPT_RUN = re.compile(r"(.*\btrial-\d+)-seed-\d+", re.DOTALL)


def trial_name(cell: Cell) -> str:
    """Returns the name under which a run is ranked. The seeds of a sweep's trial share one."""
    match = _SWEPT_RUN.fullmatch(cell.key)
    return match[1] if match else cell.key


def _last_logged(cell: Cell) -> int:
    return max((curve.steps[-1] for curve in cell.curves.values()), default=0)


def _whole(value: object) -> int | None:
    return value if type(value) is int else None


def scores(cell: Cell, summary: JsonObject, status: RunStatus | None, ranked_by: str) -> list[Metric]:
    """Returns the numbers of a run whose curves are read. Where its summary has none, the last one logged stands in."""
    steps = _whole(summary.get("steps")) or max(_last_logged(cell), status.step if status else 0)
    # Each value is paired with the step at which it was measured.
    found: dict[str, tuple[object, int | None]] = {"steps": (steps or None, None)}
    for name, curve in cell.curves.items():
        if name in ("loss", "reward") or name.startswith("val_"):
            found[name] = (curve.values[-1], curve.steps[-1])
    other_steps = {"best_val_loss": _whole(summary.get("best_step")), "start_val_loss": 0, "loss": steps}
    scored_step = _whole(summary.get("best_step")) if summary.get("ended_on_best") else steps
    for name, value in summary.items():
        if value is not None:
            found[name] = (value, scored_step if name.startswith("val_") else other_steps.get(name))
    if summary.get("best_val_loss") == summary.get("val_loss") and ranked_by != "best_val_loss":
        found.pop("best_val_loss", None)

    metrics = []
    for name in dict.fromkeys([*_UNITS, *filter(is_task_score, found), ranked_by]):
        actual, step = found.get(name, (None, None))
        if isinstance(actual, int | float):
            metrics.append(Metric(name, actual, unit=_UNITS.get(name, ""), step=step))
            if name in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER, "reward") and name not in _SIZES:
                metrics[-1].better = "lower" if name in LOWER_IS_BETTER else "higher"
            if is_task_score(name):
                metrics[-1].unit = _uncertainty(name, found)
                metrics[-1].better = "higher" if is_task_accuracy(name) else ""
    return metrics


def _uncertainty(name: str, found: Mapping[str, tuple[object, int | None]]) -> str:
    """Returns the words that follow a benchmark's score: its standard error, and its count of rows."""
    error, _ = found.get(f"{name}_stderr", (None, None))
    rows, _ = found.get(f"{name.rpartition('/')[0]}/rows", (None, None))
    spread = f"± {error:.3g} " if isinstance(error, int | float) else ""
    return f"{spread}on {rows:,.0f} rows" if isinstance(rows, int | float) else spread.strip()


def ending(
    cell: Cell, summary: JsonObject, status: RunStatus | None, ruin: str | None, recorded: Run | None
) -> tuple[str, str]:
    """Returns a run's status in the ledger's words, and a sentence on it unless it simply took all its steps.

    Args:
        cell: The run, with its curves.
        summary: Its `summary.json`, which only a finished run has.
        status: Its `status.json`, which the runs of early releases lack.
        ruin: What `divergence` says of its summary.
        recorded: A sweep's record of it.
    """
    step = status.step if status and status.status != "running" else _whole(summary.get("steps"))
    at_step = f" at step {step:,}" if step else ""
    if recorded and recorded.failed:
        return recorded.status, f"{recorded.status.capitalize()}{at_step}: {recorded.cause}"
    if summary and ruin and not recorded:
        return DIVERGED, f"Diverged{at_step}: {ruin}"
    if summary or (recorded and recorded.status == DONE):
        notes = [f"Ended early{at_step}: {status.cause}"] if status and status.cause else []
        if summary.get("ended_on_best") and (best_step := _whole(summary.get("best_step"))):
            notes.append(f"The scores are those of step {best_step:,}, which validated better than the last.")
        start, best = summary.get("start_val_loss"), summary.get("best_val_loss")
        if isinstance(start, float) and isinstance(best, float) and best > start:
            notes.append("No step validated better than the model that it started from.")
        if recorded and not cell.curves:
            notes.append("Its directory is gone, so it has no curves.")
        return DONE, " ".join(notes)
    if status and status.status in ("diverged", "failed") and not recorded:
        word = DIVERGED if status.status == "diverged" else CRASHED
        return word, f"{word.capitalize()}{at_step}: {status.cause or 'No cause is recorded.'}"
    if status and status.status == "stopped":
        return UNFINISHED, f"Stopped{at_step}: {status.cause or 'No cause is recorded.'}"
    state = "Still running, or killed" if status and status.status == "running" else "Unfinished"
    logged = _last_logged(cell)
    return UNFINISHED, f"{state}: logged to step {logged:,}." if logged else f"{state}: no step is logged."


def infer_endings(results: Results) -> None:
    """Gives each run of a `results.json` of version 1 the ending that its message and its scores show."""
    if results.card.suite:
        return
    for cell in results.cells:
        if cell.ending:
            continue
        word = cell.message.partition(":")[0].lower()
        cell.ending = word if word in (UNFINISHED, DIVERGED, CRASHED, REFUSED, TIMED_OUT) else DONE
        if cell.ending == DONE and (ruin := divergence(_numbers(cell), [])):
            cell.ending = DIVERGED
            cell.message = f"Diverged: {ruin}"


def _numbers(cell: Cell) -> JsonObject:
    return {metric.name: metric.actual for metric in cell.metrics}


def rank_runs(results: Results, earlier: Sequence[Ranking | None]) -> None:
    """Ranks several runs, by the score of the `earlier` rankings of their sources if those agree on one."""
    trials: dict[str, Trial] = {}
    for cell in results.cells:
        sections = {name: values for name, values in cell.config.items() if isinstance(values, Mapping)}
        settings = {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
        trial = trials.setdefault(trial_name(cell), Trial(len(trials), settings))
        trial.runs.append(Run(len(trial.runs), cell.ending, summary=_numbers(cell)))
    runs = [run for trial in trials.values() for run in trial.runs]
    if len(runs) < 2:
        return
    chosen = {Score(ranking.metric, ranking.maximize) for ranking in earlier if ranking}
    score = chosen.pop() if len(chosen) == 1 else Score.named(None, None, runs)
    if not score.of_runs(runs):  # They have nothing to validate on.
        score = next((other for other in (Score("reward", True), Score("loss")) if other.of_runs(runs)), score)
    results.ranking = rank({name: trial.runs for name, trial in trials.items()}, score)
    # Without their runs, only the settings are compared. Unlike a sweep's, these may be meant to differ in size.
    scored = [trial for trial in trials.values() if trial.settings and score.of_runs(trial.runs)]
    apart = Record(trials=[Trial(trial.number, trial.settings) for trial in scored])
    warnings = [*comparability_warnings(apart, score), *_length_warnings(scored)]
    results.card.notices += [it for it in warnings if it not in results.card.notices]


def _length_warnings(trials: Sequence[Trial]) -> list[str]:
    """Returns a warning if the finished runs of `trials` differ in length by over a tenth, and none had a budget."""
    tokens = [count for trial in trials for count in Score("tokens").of_runs(trial.runs)]
    has_budget = any(trial.settings.get("train.budget_seconds") for trial in trials)
    if has_budget or not tokens or max(tokens) <= 1.1 * min(tokens):
        return []
    return [f"The runs trained on {min(tokens):,.0f} to {max(tokens):,.0f} tokens, which favours the longer ones."]
