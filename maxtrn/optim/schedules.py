"""Learning-rate schedules.

A schedule is a function `(config, progress)` that returns a share of the peak rate. `progress` climbs from 0 at the end
of warm-up to 1 at the last step. Under a time budget, it is the share of the time that has been used.

Schedules run on the host, and the step takes the rate as an argument. So changing a schedule, or the length of a run,
never compiles anything again.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

from maxtrn.config.schema import OptimizerConfig
from maxtrn.errors import InputError, suggest
from maxtrn.registry import SCHEDULES

# Each maps the progress through a decay to how far the rate has fallen. Both go from 0 to 1.
_DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 - 2 * 0.5**progress,
    "minus_sqrt": math.sqrt,
}


class LearningRate(Protocol):
    """Gives the rate of a `step`, counted from 1. Under a time budget, `used` is the share of it that is spent."""

    def __call__(self, step: int, used: float | None = None) -> float: ...


def make_schedule(config: OptimizerConfig, steps: int) -> LearningRate:
    """Combine the warm-up and the configured schedule, for a run of `steps`."""
    schedule = SCHEDULES.bind(config.schedule, config.schedule_options, "optimizer.schedule_options")
    decay_end = steps if config.decay_steps is None else config.decay_steps
    config = dataclasses.replace(config, decay_steps=decay_end)
    warmup = config.warmup_steps

    def rate(step: int, used: float | None = None) -> float:
        if used is not None:
            return config.lr * min(1, step / max(1, warmup)) * float(schedule(config, used))
        # Other trainers go by the number of steps already taken.
        count = step if config.schedule_style == "maxtrn" else step - 1
        if warmup and count <= warmup:
            lead = _warmup_lead(config)
            return config.lr * (count + lead) / (warmup + lead)
        if count > decay_end and decay_end != steps:
            return config.lr * config.min_lr_ratio
        progress = (count - warmup) / max(1, decay_end - warmup)
        return config.lr * float(schedule(config, progress))

    return rate


def _warmup_lead(config: OptimizerConfig) -> int:
    """Return how many steps the warm-up is ahead of the rest of the schedule. Only NeMo's is."""
    return 1 if config.schedule_style == "nemo" else 0


def constant(config: OptimizerConfig, progress: float) -> float:
    """Stay at the peak rate."""
    return 1.0


def linear(config: OptimizerConfig, progress: float) -> float:
    """Fall in a straight line to the lowest rate, `min_lr_ratio`."""
    return 1 - (1 - config.min_lr_ratio) * progress


def cosine(config: OptimizerConfig, progress: float) -> float:
    """Fall along half a cosine to the lowest rate."""
    return linear(config, _DECAY_SHAPES["cosine"](progress))


def wsd(config: OptimizerConfig, progress: float, *, shape: str = "linear") -> float:
    """Warm-up, stable, decay: stay at the peak rate, and fall with the given `shape` over the last `decay_fraction`."""
    if str(shape) not in _DECAY_SHAPES:
        raise InputError(f"optimizer.schedule_options.shape cannot be {shape!r}. {suggest(str(shape), _DECAY_SHAPES)}")
    decay_progress = max(0.0, 1 - (1 - progress) / config.decay_fraction)
    return linear(config, _DECAY_SHAPES[shape](decay_progress))


def polynomial(
    config: OptimizerConfig, progress: float, *, power: float = 1.0, clipped: bool = False, from_start: bool = False
) -> float:
    """Fall to the lowest rate as the remaining share of the decay, raised to `power`.

    If `clipped`, the curve aims at 0 and stops at the lowest rate. With `from_start`, the decay includes the warm-up.
    """
    if not isinstance(power, int | float) or power <= 0:
        raise InputError(f"optimizer.schedule_options.power must be a number above 0, not {power!r}.")
    remaining = 1 - progress
    if from_start:
        remaining *= 1 - config.warmup_steps / (config.decay_steps or 1)
    height = max(0.0, remaining) ** power
    return max(height, config.min_lr_ratio) if clipped else linear(config, 1 - height)


def inverse_sqrt(config: OptimizerConfig, progress: float, *, clipped: bool = True) -> float:
    """Fall in inverse proportion to the square root of the step. If `clipped`, stop at the lowest rate."""
    peak_step = config.warmup_steps + _warmup_lead(config)
    step = peak_step + progress * ((config.decay_steps or 0) - config.warmup_steps)
    share = math.sqrt(max(peak_step, 1) / max(step, 1))
    return max(config.min_lr_ratio, share) if clipped else share
