"""Checks that a run which was stopped and started again went on as it should."""

import math

import numpy as np

from maxtrn.tools.report.results import Metric, Status
from maxtrn.tools.validate.parsing.history import History

_DETERMINISTIC_SERIES = ("loss", "grad_norm", "learning_rate", "tokens", "val_loss")


def check_exact_resume(uninterrupted: History, resumed: History, saved_step: int) -> list[Metric]:
    """Requires two maxtrn runs to agree in every digit. No tolerance could tell lost optimizer state from noise."""
    differences = []
    for name in _DETERMINISTIC_SERIES:
        if difference := _first_difference(uninterrupted, resumed, name, saved_step):
            differences.append(difference)
    _, reason = min(differences, key=lambda difference: difference[0], default=(0, ""))
    # The first step after the checkpoint shows the weights and the data. Only the second shows the optimizer's state.
    steps_after = int(resumed.steps("loss").max(initial=saved_step)) - saved_step
    too_few = "The optimizer's state shows only after two steps."
    return [
        _check_start(resumed.facts.get("resumed_from"), saved_step),
        _gate("steps_after_resume", steps_after, "min", 2, steps_after >= 2, too_few),
        _gate("resume_differences", len(differences), "max", 0, not differences, reason),
    ]


@np.errstate(all="ignore")
def check_loss_gap(before: History, after: History, loss_tolerance: float = 0.1) -> list[Metric]:
    """Requires the loss to move by at most `loss_tolerance` across the checkpoint.

    This is CVS's rule for MaxText, except that every step which both logs have is compared, and not just the first.
    """
    first_step = after.first_step
    reason = "The second start logged no step." if first_step is None else "The second start began again at step 0."
    has_resumed = first_step is not None and first_step > after.counts_from
    start_gate = _gate("first_resumed_step", first_step, "min", after.counts_from + 1, has_resumed, reason)

    old_losses = before.values("loss")
    new_losses = after.values("loss")
    if not (old_losses.size and new_losses.size):
        return [start_gate, _gate("resume_loss_gap", None, "max", loss_tolerance, False, "A start logged no loss.")]
    shared, old_indices, new_indices = np.intersect1d(before.steps("loss"), after.steps("loss"), return_indices=True)
    if shared.size:
        gap = float(np.abs(old_losses[old_indices] - new_losses[new_indices]).max())
    else:
        gap = float(abs(old_losses[-1] - new_losses[0]))
    reason = f"The loss moved by {gap:.4g} across the checkpoint."
    return [start_gate, _gate("resume_loss_gap", gap, "max", loss_tolerance, gap <= loss_tolerance + 1e-12, reason)]


def check_loss_no_worse(before: History, after: History, saved_step: int, loss_rtol: float = 0.05) -> list[Metric]:
    """Requires the first loss after the checkpoint to exceed the saved step's by at most the share `loss_rtol`.

    This is CVS's rule for Megatron, which serves TorchTitan too.
    """
    resumed_from = after.facts.get("resumed_from")
    if resumed_from is None and after.first_step is not None:
        resumed_from = after.first_step - 1
    start_gate = _check_start(resumed_from, saved_step)

    saved_losses = before.values("loss")[before.steps("loss") == saved_step]
    new_losses = after.values("loss")
    if not (saved_losses.size and new_losses.size):
        reason = f"The logs lack the loss of step {saved_step:,}, or of a step after it. Log every step."
        return [start_gate, _gate("resume_loss", None, "max", None, False, reason)]
    saved_loss = float(saved_losses[0])
    loss = float(new_losses[0])
    limit = saved_loss + abs(saved_loss) * loss_rtol
    passed = math.isfinite(loss) and math.isfinite(limit) and loss <= limit
    reason = f"The loss was {saved_loss:.5g} at the checkpoint and {loss:.5g} after it."
    return [start_gate, _gate("resume_loss", loss, "max", limit, passed, reason)]


def check_checkpoint_times(before: History, after: History, max_save: float = 0, max_load: float = 0) -> list[Metric]:
    """Checks the seconds that the logs report for saving and loading. A limit that is not positive only records."""
    metrics = []
    for verb, history, limit in (("save", before, max_save), ("load", after, max_load)):
        name = f"checkpoint_{verb}_seconds"
        seconds = history.facts.get(f"{verb}_seconds")
        if limit > 0:
            took = "The log does not say how long it took" if seconds is None else f"It took {seconds:g} s"
            passed = seconds is not None and seconds <= limit
            metrics.append(
                _gate(name, seconds, "max", limit, passed, f"{took} to {verb}, and {limit:g} s are allowed.")
            )
        elif seconds is not None:
            metrics.append(Metric(name, seconds, tier="stability"))
    for metric in metrics:
        metric.unit = "s"
        metric.better = "lower"
    return metrics


def _gate(name: str, actual: float | None, kind: str, limit: float | None, passed: bool, reason: str) -> Metric:
    status: Status = "PASS" if passed else "FAIL"
    return Metric(name, actual, status, kind=kind, limit=limit, tier="stability", reason="" if passed else reason)


def _check_start(resumed_from: float | None, saved_step: int) -> Metric:
    started = f"went on from step {resumed_from:,.0f}" if resumed_from else "did not start from a checkpoint"
    reason = f"The second start {started}, and step {saved_step:,} was saved."
    gate = _gate("resumed_from_step", resumed_from, "within", saved_step, resumed_from == saved_step, reason)
    gate.tolerance_pct = 0
    return gate


def _by_step(history: History, name: str) -> dict[int, float]:
    return dict(zip(history.steps(name).tolist(), history.values(name).tolist(), strict=True))


def _first_difference(uninterrupted: History, resumed: History, name: str, saved_step: int) -> tuple[int, str] | None:
    """Returns the first step at which the series `name` differs between the runs, and a sentence that says how."""
    expected_values = _by_step(uninterrupted, name)
    actual_values = _by_step(resumed, name)
    for step in sorted(expected_values.keys() | actual_values.keys()):
        expected = expected_values.get(step)
        actual = actual_values.get(step)
        if step <= saved_step and None in (expected, actual):
            continue  # The stop itself may log or validate a step that the other run passed over.
        if actual != expected:
            return step, f"At step {step:,}, {name} is {actual} in the resumed run and {expected} in the other."
    return None
