"""The step and validation lines of each trainer. Values take the names that `metrics.jsonl` has."""

import dataclasses
import json
import math
import re
from collections.abc import Callable

from maxtrn.tools.report.curves import NEVER_NULL
from maxtrn.tools.validate.gates.notes import NUMBER, to_float

TITLES = {"maxtrn": "maxtrn", "maxtext": "MaxText", "megatron": "Megatron", "torchtitan": "TorchTitan"}
SPEED, TFLOPS = "tokens_per_second_per_device", "tflops_per_device"
Fields = dict[str, tuple[str, float]]  # For a field's label: our name, and the factor to our unit.


@dataclasses.dataclass(slots=True)
class Row:
    step: int | None  # None for a validation that does not say.
    values: dict[str, float]
    total: int = 0  # The run's length, if the line gives it.
    not_finite: bool = False  # The line counts such steps, whatever its own values are.
    lost_loss: bool = False


_LEADING_NUMBER = re.compile(rf"\s*({NUMBER})")


def _values(pairs: list[tuple[str, str]], fields: Fields) -> dict[str, float]:
    values = {}
    for label, text in pairs:
        if (field := fields.get(label)) and (found := _LEADING_NUMBER.match(text)):
            values[field[0]] = to_float(found[1]) * field[1]
    return values


def _split(text: str, separator: str) -> list[tuple[str, str]]:
    return [part.strip().partition(":")[::2] for part in text.split(separator)]


_MAXTRN_STEP = re.compile(
    rf"\bstep (\d{{1,15}})(?:/(\d{{1,15}}))?\s+loss ({NUMBER})\s+({NUMBER}) tokens/s(?:\s+MFU ({NUMBER})%)?"
)
_MAXTRN_VALIDATION = re.compile(rf"\bstep (\d{{1,15}})\s+validation loss (n/a|{NUMBER})")


def _json_row(line: str) -> Row | None:
    try:
        row = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    step = row.pop("step", None)
    if not (isinstance(step, float) and 0 <= step < 2**53 and ("loss" in row or "val_loss" in row)):
        return None
    values = {name: value for name, value in row.items() if isinstance(value, float)}
    values |= {name: math.nan for name in NEVER_NULL if name in row and name not in values}
    return Row(int(step), values)


def _maxtrn(line: str) -> Row | None:
    if line.startswith("{"):
        return _json_row(line)
    if " tokens/s" in line and (found := _MAXTRN_STEP.search(line)):
        values = {"loss": to_float(found[3]), "tokens_per_second": to_float(found[4])}
        return Row(int(found[1]), values | ({"mfu": to_float(found[5]) / 100} if found[5] else {}), int(found[2] or 0))
    if " validation loss " in line and (found := _MAXTRN_VALIDATION.search(line)):
        return Row(int(found[1]), {"val_loss": math.nan if found[2] == "n/a" else to_float(found[2])})
    return None


_MAXTEXT_STEP = re.compile(r"completed (profiler \S+ )?step:\s*(\d{1,15}),")
_MAXTEXT_FIELDS: Fields = {
    "seconds": ("step_seconds", 1),
    "TFLOP/s/device": (TFLOPS, 1),
    "Tokens/s/device": (SPEED, 1),
    "total_weights": ("step_tokens", 1),
    "loss": ("loss", 1),
}
_MAXTEXT_STEP_WORD = re.compile(r"\bstep[:=]? ?(\d{1,15})")
_MAXTEXT_EVAL_LOSS = re.compile(rf"\b(?:eval_)?loss[:=] ?(?:[\w.]+\()?({NUMBER})")


def _maxtext(line: str) -> Row | None:
    if "completed " not in line or not (found := _MAXTEXT_STEP.search(line)):
        return None
    values = _values(_split(line[found.end() :], ", "), _MAXTEXT_FIELDS)
    if found[1]:  # The profiler's steps are measured by nothing, but they count as taken.
        return Row(int(found[2]), {}, not_finite=not math.isfinite(values.get("loss", 0)))
    return Row(int(found[2]), values)


def maxtext_validation(line: str) -> Row | None:
    """Its wording changes with each release, so this is too loose to try on another trainer's log."""
    if "eval" not in line or "Config param" in line or "running loss" in line:
        return None
    if not (found := _MAXTEXT_EVAL_LOSS.search(line)):
        return None
    step = _MAXTEXT_STEP_WORD.search(line)
    return Row(int(step[1]) if step else None, {"val_loss": to_float(found[1])})


_MEGATRON_STEP = re.compile(r"\biteration\s+(\d{1,15})\s*/\s*(\d{1,15})\s*\|")
_MEGATRON_VALIDATION = re.compile(
    rf"validation loss at (?:iteration (\d{{1,15}})(?: on validation set)?|the end of training for val data)"
    rf" \|.*?\blm loss value: ({NUMBER})"
)
_MEGATRON_FIELDS: Fields = {
    "elapsed time per iteration (ms)": ("step_seconds", 1e-3),
    "throughput per GPU (TFLOP/s/GPU)": (TFLOPS, 1),
    "learning rate": ("learning_rate", 1),
    "global batch size": ("global_batch", 1),
    "lm loss": ("loss", 1),
    "grad norm": ("grad_norm", 1),
    "number of skipped iterations": ("skipped", 1),
    "number of nan iterations": ("nans", 1),
    # ROCm's fork, and Primus.
    "mem usages": ("memory_share", 1),
    "tokens/GPU/s": (SPEED, 1),
    "tokens per GPU (tokens/s/GPU)": (SPEED, 1),
    "tokens/s/GPU inst/harmonic mean": (SPEED, 1),
    "compute per GPU (TFLOP/s/GPU)": (TFLOPS, 1),
    "loss": ("loss", 1),
    "mfu": ("mfu", 0.01),
}
_PRIMUS_MEMORY = re.compile(r"mem(?:ory)? usage/[\w/]+: *(\d+\.?\d*)Gi?B[^|%]*[/(](\d+\.?\d*)%")


def _megatron(line: str) -> Row | None:
    if "validation loss at " in line and (found := _MEGATRON_VALIDATION.search(line)):
        return Row(int(found[1]) if found[1] else None, {"val_loss": to_float(found[2])})
    if "iteration" not in line or not (found := _MEGATRON_STEP.search(line)):
        return None
    values = _values(_split(line[found.end() :], "|"), _MEGATRON_FIELDS)
    if " usage/" in line and (memory := _PRIMUS_MEMORY.findall(line)):
        values["memory_gib"], values["memory_share"] = float(memory[-1][0]), float(memory[-1][1]) / 100
    skipped, nans = values.pop("skipped", None), values.pop("nans", 0)
    if skipped and values.get("loss") == 0:  # The mean of no steps: fp16 skips some while it finds its scale.
        del values["loss"]
    # Megatron prints a loss only if it compares as positive, which leaves a NaN out.
    return Row(int(found[1]), values, int(found[2]), nans > 0, lost_loss=skipped == 0 and "loss" not in values)


_TITAN_STEP = re.compile(r"\b(validate )?step:\s*(\d{1,15})\s+(?=loss:)")
_TITAN_FIELD = re.compile(r"(\w+):\s*(\S+)")
_TITAN_FIELDS: Fields = {
    "loss": ("loss", 1),
    "grad_norm": ("grad_norm", 1),
    "memory": ("memory_gib", 1),
    "tps": (SPEED, 1),
    "wps": (SPEED, 1),
    "tflops": (TFLOPS, 1),
    "mfu": ("mfu", 0.01),
}
_TITAN_SHARE = re.compile(r"GiB\((\d+\.?\d*)%")


def _torchtitan(line: str) -> Row | None:
    if "step:" not in line or not (found := _TITAN_STEP.search(line)):
        return None
    values = _values(_TITAN_FIELD.findall(line, found.end()), _TITAN_FIELDS)
    if -math.inf < values.get("loss", 0) < 0:  # What the stages of a pipeline print, except its last.
        del values["loss"]
    if found[1]:
        return Row(int(found[2]), {"val_loss": values["loss"]}) if "loss" in values else None
    if share := _TITAN_SHARE.search(line):
        values["memory_share"] = float(share[1]) / 100
    return Row(int(found[2]), values)


PARSERS: dict[str, Callable[[str], Row | None]] = {
    "maxtrn": _maxtrn,
    "maxtext": _maxtext,
    "megatron": _megatron,
    "torchtitan": _torchtitan,
}
