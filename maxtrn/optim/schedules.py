"""Learning-rate schedules.

They run on the host, and the step takes the rate as an argument, so no change to a schedule or to
the length of a run compiles anything again. Each maps `progress`, which climbs from 0 at the end of
warm-up to 1 at the last step, to a share of the peak rate. Under a budget it is the share of the time used.
"""

import dataclasses
import math
from collections.abc import Callable

from maxtrn.config.schema import OptimizerConfig
from maxtrn.errors import InputError, suggest
from maxtrn.registry import SCHEDULES

# How far the rate has fallen, from 0 to 1, at each share of a decay.
_FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda share: share,
    "cosine": lambda share: (1 - math.cos(math.pi * share)) / 2,
    "exponential": lambda share: 2 - 2 * 0.5**share,
    "minus_sqrt": math.sqrt,
}


def make_schedule(config: OptimizerConfig, steps: int) -> Callable[..., float]:
    """`rate(step)`, for steps counted from 1, of a run of `steps`; or `rate(step, used)`, of one that has a budget."""
    share = SCHEDULES.bind(config.schedule, config.schedule_options, "optimizer.schedule_options")
    end = steps if config.decay_steps is None else config.decay_steps
    config, warmup = dataclasses.replace(config, decay_steps=end), config.warmup_steps

    def rate(step: int, used: float | None = None) -> float:
        if used is not None:
            return config.lr * min(1, step / max(1, config.warmup_steps)) * float(share(config, used))
        # Other tools go by the count of steps already taken. NeMo's warm-up alone is a step ahead of that.
        count, ahead = step - (config.schedule_style != "maxtrn"), config.schedule_style == "nemo"
        if count <= warmup and warmup:
            return config.lr * (count + ahead) / (warmup + ahead)
        if count > end and end != steps:
            return config.lr * config.min_lr_ratio
        return config.lr * float(share(config, (count - warmup) / max(1, end - warmup)))

    return rate


def constant(config: OptimizerConfig, progress: float) -> float:
    return 1.0


def linear(config: OptimizerConfig, progress: float) -> float:
    return 1 - (1 - config.min_lr_ratio) * progress


def cosine(config: OptimizerConfig, progress: float) -> float:
    return linear(config, _FALLS["cosine"](progress))


def wsd(config: OptimizerConfig, progress: float, *, shape: str = "linear") -> float:
    """Warm-up, stable, decay: the peak rate, then a fall of that `shape`."""
    if str(shape) not in _FALLS:
        raise InputError(f"optimizer.schedule_options.shape cannot be {shape!r}. {suggest(str(shape), _FALLS)}")
    return linear(config, _FALLS[shape](max(0.0, 1 - (1 - progress) / config.decay_fraction)))


def polynomial(
    config: OptimizerConfig, progress: float, *, power: float = 1.0, clipped: bool = False, from_start: bool = False
) -> float:
    """What is left of the decay, to a `power`, down to the lowest rate.

    If `clipped` it aims at 0, and stops at the lowest rate. With `from_start`, warm-up counts as part of the decay.
    """
    if not isinstance(power, int | float) or power <= 0:
        raise InputError(f"optimizer.schedule_options.power must be a number above 0, not {power!r}.")
    after_warmup = 1 - from_start * config.warmup_steps / (config.decay_steps or 1)
    left = max(0.0, (1 - progress) * after_warmup) ** power
    return max(left, config.min_lr_ratio) if clipped else linear(config, 1 - left)


def inverse_sqrt(config: OptimizerConfig, progress: float, *, clipped: bool = True) -> float:
    """In inverse proportion to the square root of the step. If `clipped`, it stops at the lowest rate."""
    first = config.warmup_steps + (config.schedule_style == "nemo")
    now = first + progress * ((config.decay_steps or 0) - config.warmup_steps)
    return max(config.min_lr_ratio * clipped, math.sqrt(max(first, 1) / max(now, 1)))
