"""Learning-rate schedules.

They run on the host, and the step takes the rate as an argument, so no change to a schedule or to
the length of a run compiles anything again. Each maps `progress`, which climbs from 0 at the end of
warm-up to 1 at the last step, to a share of the peak rate. Under a budget it is the share of the time used.
"""

import math
from collections.abc import Callable

from maxtrn.config.schema import OptimizerConfig
from maxtrn.registry import SCHEDULES


def make_schedule(config: OptimizerConfig, steps: int) -> Callable[..., float]:
    """`rate(step)`, for steps counted from 1, of a run of `steps`; or `rate(step, used)`, of one that has a budget."""
    share = SCHEDULES.bind(config.schedule, config.schedule_options, "optimizer.schedule_options")

    def rate(step: int, used: float | None = None) -> float:
        if used is not None:
            return config.lr * min(1, step / max(1, config.warmup_steps)) * float(share(config, used))
        if step <= config.warmup_steps:
            return config.lr * step / config.warmup_steps
        return config.lr * float(share(config, (step - config.warmup_steps) / (steps - config.warmup_steps)))

    return rate


def constant(config: OptimizerConfig, progress: float) -> float:
    return 1.0


def linear(config: OptimizerConfig, progress: float) -> float:
    return 1 - (1 - config.min_lr_ratio) * progress


def cosine(config: OptimizerConfig, progress: float) -> float:
    return linear(config, (1 - math.cos(math.pi * progress)) / 2)


def wsd(config: OptimizerConfig, progress: float) -> float:
    """Warm-up, stable, decay: the peak rate, then a straight line down."""
    return linear(config, max(0.0, 1 - (1 - progress) / config.decay_fraction))
