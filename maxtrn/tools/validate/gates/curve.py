"""Whether the loss fell, and stayed down."""

import dataclasses
import math

import numpy as np

from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate.gates.history import History
from maxtrn.tools.validate.gates.rules import Rules

_FEWEST, _BLOCKS = 5, 20
_ERRORS = 5  # Standard errors that a rise must exceed.
_SHARE_OF_FALL = 0.02  # A loss near zero wanders by many times itself.


@dataclasses.dataclass(frozen=True)
class _Rise:
    size: float
    allowed: float
    window: int
    best: float
    best_index: int


def _slope(steps: np.ndarray, losses: np.ndarray, rules: Rules) -> float:
    kept = (steps % max(1, rules.sample_every) == 0) | np.isin(steps, rules.milestone_steps)
    kept[[0, -1]] = True
    offsets = steps[kept] - steps[kept].mean()
    # Taken from the first loss, so that a flat curve gives exactly 0.
    return float(offsets @ (losses[kept] - losses[0]) / (offsets @ offsets))


def _noise(losses: np.ndarray) -> float:
    """The standard deviation of one step's loss. Second differences ignore the trend, and their median the spikes."""
    recent = losses[-max(30, len(losses) // 2) :]
    return float(1.4826 * np.median(np.abs(np.diff(recent, 2))) / math.sqrt(6))


def _rise(losses: np.ndarray, window: int, rules: Rules) -> _Rise:
    """How far the median of the last `window` losses lies above that of the best stretch before them."""
    width = max(3, window, len(losses) // _BLOCKS)
    skipped = (len(losses) - window) % width
    medians = np.median(losses[skipped:-window].reshape(-1, width), axis=1)
    best, noise = float(medians.min()), _noise(losses)
    fall = max(0.0, float(losses[0]) - best)
    error = 1.2533 * noise * math.sqrt(1 / window + 1 / width)  # Of the difference of two medians.
    allowed = max(abs(best) * rules.max_rise_pct / 100, fall * _SHARE_OF_FALL, _ERRORS * error)
    if window == 1:  # It may be a spike, so it has to undo half of what was learnt.
        allowed = max(2 * allowed, fall / 2)
    size = float(np.median(losses[-window:])) - best
    return _Rise(size, allowed, window, best, skipped + int(medians.argmin()) * width + width // 2)


def _worst_rise(losses: np.ndarray, rules: Rules) -> _Rise:
    """A short window sees a sudden blow-up, and a long one a drift under the noise."""
    windows = [3**power for power in range(20) if 3**power <= len(losses) // 3]
    rises = [_rise(losses, window, rules) for window in windows]
    return max(rises, key=lambda rise: (rise.size > rise.allowed, rise.size / (rise.allowed or 1)))


@np.errstate(all="ignore")
def loss_curve(history: History, rules: Rules) -> list[Metric]:
    """The rows `loss_slope`, which is CVS's rule, and `loss_rise`, which sees the late divergence that it misses."""
    steps, losses = history.steps("loss"), history.values("loss")
    slope = Metric("loss_slope", None, "SKIP", "a step", "max", rules.max_slope, tier="convergence")
    rise = Metric("loss_rise", None, "SKIP", "", "max", tier="convergence")
    slope.reason, rise.reason = "A slope needs two logged steps.", f"A trend needs {_FEWEST} logged steps."

    def decide(row: Metric, actual: float, passed: bool, reason: str) -> None:
        row.actual, row.reason = actual, "" if passed else reason
        row.status = "RECORD" if not rules.enforce_curve else "PASS" if passed else "FAIL"

    if not np.isfinite(losses).all():
        for row in (slope, rise):
            decide(row, math.nan, False, f"The loss is not finite at step {steps[~np.isfinite(losses)][0]:,}.")
        return [slope, rise]
    if len(losses) >= 2:
        found = _slope(steps, losses, rules)
        reason = f"The loss does not fall: its slope is {found:.3g} a step, and must be below {rules.max_slope:g}."
        decide(slope, found, found < rules.max_slope, reason)
    if len(losses) >= _FEWEST:
        worst = _worst_rise(losses, rules)
        rise.limit = worst.allowed
        reason = (
            f"The loss diverged late: it was {worst.best:.4g} near step {steps[worst.best_index]:,}, "
            f"and {worst.best + worst.size:.4g} from step {steps[-worst.window]:,} on."
        )
        decide(rise, max(0.0, worst.size), worst.size <= worst.allowed, reason)
    return [slope, rise]
