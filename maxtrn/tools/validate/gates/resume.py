"""Whether a run that was stopped and started again went on as it should."""

import math

import numpy as np

from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate.gates.history import History

_LEARNING = ("loss", "grad_norm", "learning_rate", "tokens", "val_loss")


def _row(name: str, actual: float | None, kind: str, limit: float | None, passed: bool, reason: str) -> Metric:
    status, reason = ("PASS", "") if passed else ("FAIL", reason)
    return Metric(name, actual, status, "", kind, limit, tier="stability", reason=reason)  # type: ignore[arg-type]


def _from_checkpoint(found: float | None, saved_step: int) -> Metric:
    said = "did not start from a checkpoint" if not found else f"went on from step {found:,.0f}"
    reason = f"The second start {said}, and step {saved_step:,} was saved."
    row = _row("resumed_from_step", found, "within", saved_step, found == saved_step, reason)
    row.tolerance_pct = 0
    return row


def _first_difference(straight: History, resumed: History, name: str, saved_step: int) -> tuple[int, str] | None:
    runs = (straight, resumed)
    one, other = (dict(zip(run.steps(name).tolist(), run.values(name).tolist(), strict=True)) for run in runs)
    for step in sorted(one.keys() | other.keys()):
        expected, found = one.get(step), other.get(step)
        # The stop itself may log or validate a step that the other run passed over.
        if found != expected and (step > saved_step or None not in (expected, found)):
            return step, f"At step {step:,}, {name} is {found} in the resumed run and {expected} in the other."
    return None


def resumed_exactly(straight: History, resumed: History, saved_step: int) -> list[Metric]:
    """For maxtrn's run directories: every digit must agree. No tolerance could tell lost optimizer state from noise."""
    differences = list(filter(None, (_first_difference(straight, resumed, name, saved_step) for name in _LEARNING)))
    reason = min(differences, key=lambda difference: difference[0])[1] if differences else ""
    # The first step after the checkpoint shows the weights and the data; only the second shows the optimizer.
    past = int(resumed.steps("loss").max(initial=saved_step)) - saved_step
    return [
        _from_checkpoint(resumed.notes.get("resumed_from"), saved_step),
        _row("steps_after_resume", past, "min", 2, past >= 2, "The optimizer's state shows only after two steps."),
        _row("resume_differences", len(differences), "max", 0, not differences, reason),
    ]


def resumed_within(before: History, after: History, loss_tolerance: float = 0.1) -> list[Metric]:
    """CVS's rule for MaxText, except that every step which both logs have is compared, and not just the first."""
    first, old, new = after.first_step, before.values("loss"), after.values("loss")
    reason = "The second start logged no step." if first is None else "The second start began again at step 0."
    rows = [_row("first_resumed_step", first, "min", after.origin + 1, (first or 0) > after.origin, reason)]
    gap = None
    if old.size and new.size:
        shared, ours, theirs = np.intersect1d(before.steps("loss"), after.steps("loss"), return_indices=True)
        with np.errstate(all="ignore"):
            gap = float(np.abs(old[ours] - new[theirs]).max() if shared.size else abs(old[-1] - new[0]))
    passed = gap is not None and gap <= loss_tolerance + 1e-12
    reason = "A start logged no loss." if gap is None else f"The loss moved by {gap:.4g} across the checkpoint."
    return [*rows, _row("resume_loss_gap", gap, "max", loss_tolerance, passed, reason)]


def resumed_no_worse(before: History, after: History, saved_step: int, loss_rtol: float = 0.05) -> list[Metric]:
    """CVS's rule for Megatron, which serves TorchTitan too."""
    start = after.notes.get("resumed_from", None if after.first_step is None else after.first_step - 1)
    old, new = before.values("loss")[before.steps("loss") == saved_step], after.values("loss")
    if not (old.size and new.size):
        reason = f"The logs lack the loss of step {saved_step:,}, or of a step after it. Log every step."
        return [_from_checkpoint(start, saved_step), _row("resume_loss", None, "max", None, False, reason)]
    found, limit = float(new[0]), float(old[0]) + abs(float(old[0])) * loss_rtol
    reason = f"The loss was {old[0]:.5g} at the checkpoint and {found:.5g} after it."
    passed = math.isfinite(found) and math.isfinite(limit) and found <= limit
    return [_from_checkpoint(start, saved_step), _row("resume_loss", found, "max", limit, passed, reason)]


def checkpoint_times(before: History, after: History, max_save: float = 0, max_load: float = 0) -> list[Metric]:
    """Seconds, as the logs report them. A limit that is not positive only records."""
    rows = []
    for verb, history, limit in (("save", before, max_save), ("load", after, max_load)):
        name, seconds = f"checkpoint_{verb}_seconds", history.notes.get(f"{verb}_seconds")
        if limit > 0:
            said = "The log does not say how long it took" if seconds is None else f"It took {seconds:g} s"
            passed = seconds is not None and seconds <= limit
            rows.append(_row(name, seconds, "max", limit, passed, f"{said} to {verb}, and {limit:g} s are allowed."))
        elif seconds is not None:
            rows.append(Metric(name, seconds, tier="stability"))
    for row in rows:
        row.unit, row.better = "s", "lower"
    return rows
