"""Checks that the loss fell, and that it stayed down."""

import dataclasses
import math

import numpy as np

from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate.gate_settings import GateSettings
from maxtrn.tools.validate.parsing.history import History

_MIN_STEPS_FOR_TREND = 5
_STRETCHES = 20  # A long run is cut into about this many stretches, to find the one with the lowest loss.
_STANDARD_ERRORS = 5  # A rise must exceed this many.
_SHARE_OF_FALL = 0.02  # A rise must also exceed this, because a loss near zero wanders by many times its own size.
# For normal noise: the standard deviation over the median absolute deviation, and a median's standard error over a
# mean's.
_MAD_TO_STD = 1.4826
_MEDIAN_ERROR = 1.2533


@dataclasses.dataclass(frozen=True)
class _Rise:
    """How far the median of the last `window` losses lies above that of the best stretch before them."""

    size: float
    allowed: float
    window: int
    best_loss: float
    best_index: int  # The middle of the best stretch.


@np.errstate(all="ignore")
def check_loss_curve(history: History, settings: GateSettings) -> list[Metric]:
    """Returns the gates `loss_slope`, which is CVS's rule, and `loss_rise`, which sees a late divergence."""
    steps = history.steps("loss")
    losses = history.values("loss")
    slope_gate = Metric("loss_slope", None, "SKIP", "a step", "max", settings.max_slope, tier="convergence")
    slope_gate.reason = "A slope needs two logged steps."
    rise_gate = Metric("loss_rise", None, "SKIP", "", "max", tier="convergence")
    rise_gate.reason = f"A trend needs {_MIN_STEPS_FOR_TREND} logged steps."

    def decide(gate: Metric, actual: float, passed: bool, reason: str) -> None:
        gate.actual = actual
        gate.reason = "" if passed else reason
        if settings.enforce_curve:
            gate.status = "PASS" if passed else "FAIL"
        else:
            gate.status = "RECORD"

    bad_steps = steps[~np.isfinite(losses)]
    if bad_steps.size:
        for gate in (slope_gate, rise_gate):
            decide(gate, math.nan, False, f"The loss is not finite at step {bad_steps[0]:,}.")
        return [slope_gate, rise_gate]
    if len(losses) >= 2:
        slope = _slope(steps, losses, settings)
        reason = f"The loss does not fall: its slope is {slope:.3g} a step, and must be below {settings.max_slope:g}."
        decide(slope_gate, slope, slope < settings.max_slope, reason)
    if len(losses) >= _MIN_STEPS_FOR_TREND:
        rise = _worst_rise(losses, settings)
        rise_gate.limit = rise.allowed
        reason = (
            f"The loss diverged late: it was {rise.best_loss:.4g} near step {steps[rise.best_index]:,}, "
            f"and {rise.best_loss + rise.size:.4g} from step {steps[-rise.window]:,} on."
        )
        decide(rise_gate, max(0.0, rise.size), rise.size <= rise.allowed, reason)
    return [slope_gate, rise_gate]


def _slope(steps: np.ndarray, losses: np.ndarray, settings: GateSettings) -> float:
    """Returns the least-squares slope over the first step, the last one, and those that the settings sample."""
    sampled = (steps % max(1, settings.sample_every) == 0) | np.isin(steps, settings.milestone_steps)
    sampled[[0, -1]] = True
    offsets = steps[sampled] - steps[sampled].mean()
    # The losses are measured from the first one, so that a flat curve gives exactly 0.
    return float(offsets @ (losses[sampled] - losses[0]) / (offsets @ offsets))


def _worst_rise(losses: np.ndarray, settings: GateSettings) -> _Rise:
    """Tries windows of 1, 3, 9, ... losses. A short one sees a sudden blow-up, and a long one a slow drift."""
    windows = [3**power for power in range(20) if 3**power <= len(losses) // 3]
    rises = [_rise(losses, window, settings) for window in windows]
    return max(rises, key=lambda rise: (rise.size > rise.allowed, rise.size / (rise.allowed or 1)))


def _rise(losses: np.ndarray, window: int, settings: GateSettings) -> _Rise:
    stretch = max(3, window, len(losses) // _STRETCHES)
    start = (len(losses) - window) % stretch
    medians = np.median(losses[start:-window].reshape(-1, stretch), axis=1)
    best_loss = float(medians.min())
    best_index = start + int(medians.argmin()) * stretch + stretch // 2

    fall = max(0.0, float(losses[0]) - best_loss)
    # This is the standard error of the difference between two medians.
    error = _MEDIAN_ERROR * _noise(losses) * math.sqrt(1 / window + 1 / stretch)
    allowed = max(abs(best_loss) * settings.max_rise_pct / 100, fall * _SHARE_OF_FALL, _STANDARD_ERRORS * error)
    if window == 1:  # A single loss may be a spike, so it has to undo half of what was learned.
        allowed = max(2 * allowed, fall / 2)
    size = float(np.median(losses[-window:])) - best_loss
    return _Rise(size, allowed, window, best_loss, best_index)


def _noise(losses: np.ndarray) -> float:
    """Estimates the standard deviation of one step's loss.

    Second differences ignore the trend, and their median ignores spikes. Each has six times the variance of one loss.
    """
    recent = losses[-max(30, len(losses) // 2) :]
    return float(_MAD_TO_STD * np.median(np.abs(np.diff(recent, 2))) / math.sqrt(6))
