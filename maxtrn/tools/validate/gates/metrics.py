"""The metrics that a threshold can name, and their values for a run."""

import dataclasses
from typing import Literal

import numpy as np

from maxtrn.tools.validate.gates.formats import SPEED, TFLOPS, TITLES
from maxtrn.tools.validate.gates.history import History
from maxtrn.tools.validate.gates.rules import Rules

_RECENT = 10


@dataclasses.dataclass(frozen=True)
class About:
    unit: str
    tier: str
    better: Literal["higher", "lower"]
    needs: str = ""  # What a log must have to give it.
    steady: bool = True  # It repeats well enough for calibration to set a limit.
    framework: str = ""  # It is this one's name, and shown for the others only if a threshold asks.


_DEVICES = "tokens a second, and the number of devices"
_TIMES = "step times, or speeds with the batch size, the sequence length and the number of devices"
_FLOPS = "TFLOP/s, which Megatron prints with --log-throughput, and maxtrn's train.log gives"
_TARGET = "a loss that reaches convergence.target_value"
_TRAINING = {
    "tflops_per_sec_per_gpu": About("TFLOP/s/device", "throughput", "higher", _FLOPS),
    "tokens_per_sec_per_gpu": About("tokens/s/device", "throughput", "higher", _DEVICES),
    "tokens_per_sec_total": About("tokens/s", "throughput", "higher", _DEVICES),
    "scaling_efficiency_pct": About(
        "%", "throughput", "higher", "scaling_baseline.tokens_per_sec_total, and the numbers of nodes and devices"
    ),
    "step_time_seconds": About("s", "stability", "lower", _TIMES, steady=False),
    "step_time_mean_ms": About("ms", "stability", "lower", _TIMES, steady=False),
    "step_time_p50_ms": About("ms", "stability", "lower", _TIMES),
    "step_time_p95_ms": About("ms", "stability", "lower", _TIMES, steady=False),
    "final_loss": About("", "convergence", "lower", "a loss"),
    "loss_decreased": About("", "convergence", "higher", "a loss"),
    "eval_loss": About("", "convergence", "lower", "a validation"),
    "steps_to_target": About("steps", "convergence", "lower", _TARGET, steady=False),
    "time_to_target_seconds": About("s", "convergence", "lower", f"step times and {_TARGET}", steady=False),
    "throughput_per_gpu": About("TFLOP/s/device", "throughput", "higher", _FLOPS, framework="megatron"),
    "tokens_per_gpu": About("tokens/s/device", "throughput", "higher", _DEVICES, framework="megatron"),
    "elapsed_time_per_iteration": About("ms", "throughput", "lower", _TIMES, framework="megatron"),
    "mem_usage": About("of memory", "stability", "lower", "the share of memory in use", framework="megatron"),
    "tokens_per_sec": About("tokens/s/device", "throughput", "higher", _DEVICES, False, "torchtitan"),
    "loss": About("", "convergence", "lower", "a loss", framework="torchtitan"),
    "mem_usage_gb": About("GiB", "stability", "lower", "the memory in use", framework="torchtitan"),
}
TRAINING = {f"training.{name}": about for name, about in _TRAINING.items()}
# CVS's thresholds for TorchTitan borrow two of Megatron's names, and their comments work the limits out in these units.
_TORCHTITAN = {
    "training.throughput_per_gpu": About("tokens/s/device", "throughput", "higher", _DEVICES, framework="megatron"),
    "training.tokens_per_gpu": About(
        "tokens/s/device x global batch", "throughput", "higher", "the global batch size", framework="megatron"
    ),
}
AORTA = {
    "aorta.avg_iteration_ms": About("ms", "throughput", "lower"),
    "aorta.compute_ratio": About("", "throughput", "higher"),
    "aorta.overlap_ratio": About("", "throughput", "higher"),
    "aorta.time_variance_ratio": About("", "stability", "lower"),
    "aorta.compute_variance_ratio": About("", "stability", "lower", steady=False),
    "aorta.compute_ms": About("ms", "throughput", "lower", steady=False),
    "aorta.communication_ms": About("ms", "throughput", "lower", steady=False),
    "aorta.exposed_communication_ms": About("ms", "throughput", "lower", steady=False),
}


def framework_of(history: History, rules: Rules) -> str:
    """CVS's suites are called `jaxmaxtext_single` and the like."""
    return next((name for name in TITLES if name in rules.framework), history.format)


def catalogue(framework: str) -> dict[str, About]:
    return TRAINING | _TORCHTITAN if framework == "torchtitan" else TRAINING


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None


def _last(values: np.ndarray) -> float | None:
    return float(values[-1]) if values.size else None


def _times(value: float | None, factor: float | None) -> float | None:
    return value * factor if value is not None and factor else None


def _to_target(history: History, rules: Rules) -> tuple[float | None, float | None]:
    by_validation = (
        history.values("val_loss").size if rules.target_metric == "auto" else rules.target_metric == "eval_loss"
    )
    name = "val_loss" if by_validation else "loss"
    reached = history.steps(name)[history.values(name) <= rules.target_loss]
    if rules.target_loss <= 0 or not reached.size:
        return None, None
    steps, seconds = history.steps("step_seconds"), history.values("step_seconds")
    if not steps.size:
        return float(reached[0]), None
    # A line's time stands for each step since the line before. A log that begins late is charged for one such gap.
    gaps = np.diff(steps, prepend=history.origin - 1)
    gaps[0] = max(1, gaps[:2].min())
    taken = np.clip(reached[0] - (steps - gaps), 0, gaps)
    return float(reached[0]), float((seconds * taken)[taken > 0].sum())


@np.errstate(all="ignore")
def measure(history: History, rules: Rules) -> dict[str, float | None]:
    """Every metric of `TRAINING`. None is one that the log does not give; a NaN in the log stays a NaN."""
    notes, values = history.notes, history.values

    def after_first(name: str) -> float | None:
        return _mean(values(name)[1:] if values(name).size > 1 else values(name))

    # MaxText prints no speed while its batch grows, and those steps' times are left out too.
    rated = history.steps(SPEED) if history.format == "maxtext" else history.steps("step_seconds")
    seconds = values("step_seconds")[np.isin(history.steps("step_seconds"), rated)]
    p50, p95 = (np.percentile(seconds, [50, 95]) * 1000).tolist() if seconds.size else (None, None)
    loss, stated = values("loss"), notes.get("tokens_per_gpu")
    speed = _mean(values(SPEED)[-_RECENT:]) if SPEED in history.series else stated
    total = _mean(values("tokens_per_second")[-_RECENT:])
    total = _times(speed, notes.get("devices")) if total is None else total
    ideal = rules.baseline_speed * rules.nodes / rules.baseline_nodes if rules.baseline_nodes else 0
    steps_to_target, time_to_target = _to_target(history, rules)
    found = {
        "tflops_per_sec_per_gpu": _mean(values(TFLOPS)[-_RECENT:]),
        "tokens_per_sec_per_gpu": speed,
        "tokens_per_sec_total": total,
        "scaling_efficiency_pct": _times(total, 100 / ideal) if ideal > 0 else None,
        "step_time_seconds": _mean(seconds[-_RECENT:]),
        "step_time_mean_ms": _times(_mean(seconds), 1000),
        "step_time_p50_ms": p50,
        "step_time_p95_ms": p95,
        "final_loss": _last(loss),
        "loss_decreased": float(loss[-1] < loss[0] < np.inf) if loss.size else None,
        "eval_loss": _last(values("val_loss")),
        "steps_to_target": steps_to_target,
        "time_to_target_seconds": time_to_target,
        "throughput_per_gpu": notes.get("throughput_per_gpu", after_first(TFLOPS)),
        "tokens_per_gpu": notes.get("tokens_per_gpu", after_first(SPEED)),
        "elapsed_time_per_iteration": notes.get("elapsed_time_per_iteration", _times(after_first("step_seconds"), 1e3)),
        "mem_usage": notes.get("mem_usage", after_first("memory_share")),
        "tokens_per_sec": _last(values(SPEED)),
        "loss": _last(loss),
        "mem_usage_gb": _last(values("memory_gib")) or notes.get("mem_usage_gb"),
    }
    if framework_of(history, rules) == "torchtitan":
        found["throughput_per_gpu"] = after_first(SPEED)
        found["tokens_per_gpu"] = _times(after_first(SPEED), notes.get("global_batch"))
    return {f"training.{name}": value for name, value in found.items()}
