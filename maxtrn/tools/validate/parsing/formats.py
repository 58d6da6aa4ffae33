"""Parses the step and validation lines of each trainer. Values get the names that they have in `metrics.jsonl`.

Each parser looks for a substring before it tries a pattern, because most lines of a log are not step lines.
"""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping

from maxtrn.tools.report.curves import NEVER_NULL
from maxtrn.tools.validate.parsing.facts import NUMBER, to_float

TRAINER_TITLES = {"maxtrn": "maxtrn", "maxtext": "MaxText", "megatron": "Megatron", "torchtitan": "TorchTitan"}
DEVICE_SPEED = "tokens_per_second_per_device"
DEVICE_TFLOPS = "tflops_per_device"

# Maps the label that a trainer prints to our name for the value, and to the factor that converts it to our unit.
Fields = dict[str, tuple[str, float]]

_LEADING_NUMBER = re.compile(rf"\s*({NUMBER})")


@dataclasses.dataclass(slots=True)
class StepLine:
    """What one line says about a training step or a validation."""

    step: int | None  # None for a validation that does not give its step.
    values: dict[str, float]
    total_steps: int = 0  # The run's length, if the line gives it.
    counts_not_finite: bool = False  # The line says that a step was not finite, whatever its own values are.
    omits_loss: bool = False  # The step was taken, yet the line has no loss.

    @property
    def is_validation(self) -> bool:
        return "val_loss" in self.values and "loss" not in self.values


def _parse_values(pairs: Iterable[tuple[str, str]], fields: Fields) -> dict[str, float]:
    values = {}
    for label, text in pairs:
        if label in fields and (match := _LEADING_NUMBER.match(text)):
            name, factor = fields[label]
            values[name] = to_float(match[1]) * factor
    return values


def _split_fields(text: str, separator: str) -> list[tuple[str, str]]:
    """Splits text such as `a: 1 | b: 2` into pairs of a label and a value."""
    parts = (part.strip().partition(":") for part in text.split(separator))
    return [(label, value) for label, _, value in parts]


_MAXTRN_STEP = re.compile(
    rf"\bstep (\d{{1,15}})(?:/(\d{{1,15}}))?\s+loss ({NUMBER})\s+({NUMBER}) tokens/s(?:\s+MFU ({NUMBER})%)?"
)
_MAXTRN_VALIDATION = re.compile(rf"\bstep (\d{{1,15}})\s+validation loss (n/a|{NUMBER})")


def from_metrics_row(row: Mapping[str, object]) -> StepLine | None:
    """Converts a row of `metrics.jsonl`. Returns None for one that is neither a training step nor a validation."""
    step = row.get("step")
    if not (isinstance(step, int | float) and 0 <= step < 2**53 and ("loss" in row or "val_loss" in row)):
        return None
    # Going through text turns a whole number that is too large for a float into an infinity, and not an exception.
    values = {name: float(str(value)) for name, value in row.items() if name != "step" and type(value) in (int, float)}
    for name in NEVER_NULL:
        if name in row:
            values.setdefault(name, math.nan)  # JSON has no NaN, so the trainer wrote null.
    return StepLine(int(step), values)


def _parse_maxtrn(line: str) -> StepLine | None:
    if line.startswith("{"):  # A row of metrics among other output, or in a file with another name.
        try:
            return from_metrics_row(json.loads(line))
        except (ValueError, RecursionError):
            return None
    if " tokens/s" in line and (match := _MAXTRN_STEP.search(line)):
        step, total_steps, loss, speed, mfu_pct = match.groups()
        values = {"loss": to_float(loss), "tokens_per_second": to_float(speed)}
        if mfu_pct:
            values["mfu"] = to_float(mfu_pct) / 100
        return StepLine(int(step), values, int(total_steps or 0))
    if " validation loss " in line and (match := _MAXTRN_VALIDATION.search(line)):
        step, loss = match.groups()
        return StepLine(int(step), {"val_loss": math.nan if loss == "n/a" else to_float(loss)})
    return None


_MAXTEXT_STEP = re.compile(r"completed (profiler \S+ )?step:\s*(\d{1,15}),")
_MAXTEXT_FIELDS: Fields = {
    "seconds": ("step_seconds", 1),
    "TFLOP/s/device": (DEVICE_TFLOPS, 1),
    "Tokens/s/device": (DEVICE_SPEED, 1),
    "total_weights": ("step_tokens", 1),
    "loss": ("loss", 1),
}
_MAXTEXT_STEP_WORD = re.compile(r"\bstep[:=]? ?(\d{1,15})")
_MAXTEXT_EVAL_LOSS = re.compile(rf"\b(?:eval_)?loss[:=] ?(?:[\w.]+\()?({NUMBER})")


def _parse_maxtext(line: str) -> StepLine | None:
    match = _MAXTEXT_STEP.search(line) if "completed " in line else None
    if not match:
        return None
    is_profiled, step = match.groups()
    values = _parse_values(_split_fields(line[match.end() :], ", "), _MAXTEXT_FIELDS)
    if is_profiled:  # A step that starts or stops the profiler counts as taken, but goes into no metric.
        return StepLine(int(step), {}, counts_not_finite=not math.isfinite(values.get("loss", 0)))
    return StepLine(int(step), values)


def parse_maxtext_validation(line: str) -> StepLine | None:
    """Parses a validation line, in a log that is already known to be MaxText's.

    The wording changes with each release, so the pattern is too loose to try on another trainer's log.
    """
    if "eval" not in line or "Config param" in line or "running loss" in line:
        return None
    loss = _MAXTEXT_EVAL_LOSS.search(line)
    if not loss:
        return None
    step = _MAXTEXT_STEP_WORD.search(line)
    return StepLine(int(step[1]) if step else None, {"val_loss": to_float(loss[1])})


_MEGATRON_STEP = re.compile(r"\biteration\s+(\d{1,15})\s*/\s*(\d{1,15})\s*\|")
_MEGATRON_VALIDATION = re.compile(
    rf"validation loss at (?:iteration (\d{{1,15}})(?: on validation set)?|the end of training for val data)"
    rf" \|.*?\blm loss value: ({NUMBER})"
)
_MEGATRON_FIELDS: Fields = {
    "elapsed time per iteration (ms)": ("step_seconds", 1e-3),
    "throughput per GPU (TFLOP/s/GPU)": (DEVICE_TFLOPS, 1),
    "learning rate": ("learning_rate", 1),
    "global batch size": ("global_batch", 1),
    "lm loss": ("loss", 1),
    "grad norm": ("grad_norm", 1),
    "number of skipped iterations": ("skipped", 1),
    "number of nan iterations": ("nans", 1),
    # ROCm's fork and Primus print these.
    "mem usages": ("memory_share", 1),
    "tokens/GPU/s": (DEVICE_SPEED, 1),
    "tokens per GPU (tokens/s/GPU)": (DEVICE_SPEED, 1),
    "tokens/s/GPU inst/harmonic mean": (DEVICE_SPEED, 1),
    "compute per GPU (TFLOP/s/GPU)": (DEVICE_TFLOPS, 1),
    "loss": ("loss", 1),
    "mfu": ("mfu", 0.01),
}
_PRIMUS_MEMORY = re.compile(r"mem(?:ory)? usage/[\w/]+: *(\d+\.?\d*)Gi?B[^|%]*[/(](\d+\.?\d*)%")


def _parse_megatron(line: str) -> StepLine | None:
    if "validation loss at " in line and (match := _MEGATRON_VALIDATION.search(line)):
        step, loss = match.groups()
        return StepLine(int(step) if step else None, {"val_loss": to_float(loss)})
    match = _MEGATRON_STEP.search(line) if "iteration" in line else None
    if not match:
        return None
    step, total_steps = match.groups()
    values = _parse_values(_split_fields(line[match.end() :], "|"), _MEGATRON_FIELDS)
    if " usage/" in line and (memory := _PRIMUS_MEMORY.findall(line)):
        gib, percent = memory[-1]
        values["memory_gib"] = float(gib)
        values["memory_share"] = float(percent) / 100
    skipped_steps = values.pop("skipped", None)
    nan_steps = values.pop("nans", 0)
    # fp16 skips steps while it finds its loss scale. The loss is then the mean of no steps, which is printed as 0.
    if skipped_steps and values.get("loss") == 0:
        del values["loss"]
    # Megatron prints a loss only if it compares as positive, and a NaN does not.
    omits_loss = skipped_steps == 0 and "loss" not in values
    return StepLine(int(step), values, int(total_steps), counts_not_finite=nan_steps > 0, omits_loss=omits_loss)


_TITAN_STEP = re.compile(r"\b(validate )?step:\s*(\d{1,15})\s+(?=loss:)")
_TITAN_FIELD = re.compile(r"(\w+):\s*(\S+)")
_TITAN_FIELDS: Fields = {
    "loss": ("loss", 1),
    "grad_norm": ("grad_norm", 1),
    "memory": ("memory_gib", 1),
    "tps": (DEVICE_SPEED, 1),
    "wps": (DEVICE_SPEED, 1),
    "tflops": (DEVICE_TFLOPS, 1),
    "mfu": ("mfu", 0.01),
}
_TITAN_MEMORY_PCT = re.compile(r"GiB\((\d+\.?\d*)%")


def _parse_torchtitan(line: str) -> StepLine | None:
    match = _TITAN_STEP.search(line) if "step:" in line else None
    if not match:
        return None
    is_validation, step = match.groups()
    values = _parse_values(_TITAN_FIELD.findall(line, match.end()), _TITAN_FIELDS)
    if -math.inf < values.get("loss", 0) < 0:  # Each stage of a pipeline but the last prints a negative loss.
        del values["loss"]
    if is_validation:
        return StepLine(int(step), {"val_loss": values["loss"]}) if "loss" in values else None
    if memory_pct := _TITAN_MEMORY_PCT.search(line):
        values["memory_share"] = float(memory_pct[1]) / 100
    return StepLine(int(step), values)


# Each parser returns None for a line that is not a step or a validation in its trainer's format.
PARSERS: dict[str, Callable[[str], StepLine | None]] = {
    "maxtrn": _parse_maxtrn,
    "maxtext": _parse_maxtext,
    "megatron": _parse_megatron,
    "torchtitan": _parse_torchtitan,
}
