"""What a log is judged by besides its thresholds: the workload's size, and the check blocks of a CVS config."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from maxtrn.errors import InputError, suggest
from maxtrn.tools.validate.gates.values import entries, flag, number

BLOCKS = ("convergence", "enforce_thresholds", "error_patterns", "loss_curve", "scaling_baseline")
_TARGETS = ("auto", "train_loss", "eval_loss")


def _whole(value: Any, where: str) -> int:
    if not (found := number(value, where)).is_integer() or not 0 <= found < 2**53:
        raise InputError(f"{where} is {value!r:.60}. Give a whole number that is not negative.")
    return int(found)


def _steps(values: Any, where: str) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{where} is {values!r:.60}. Give a list of steps.")
    return tuple(_whole(value, where) for value in values)


def _target(value: Any, where: str) -> str:
    if value not in _TARGETS:
        raise InputError(f"{where} is {value!r:.60}. {suggest(str(value), _TARGETS)}")
    return value


def _pattern(text: Any, where: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{where} is not a regular expression: {error}. Correct it.") from None
    if pattern.search(""):
        raise InputError(f"{where} matches empty text, and so any log. Look for a stray | or *.")
    return pattern


# For each key of a block: the field that it sets, and its reader.
_KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "convergence": {"target_metric": ("target_metric", _target), "target_value": ("target_loss", number)},
    "scaling_baseline": {"tokens_per_sec_total": ("baseline_speed", number), "num_nodes": ("baseline_nodes", _whole)},
    "loss_curve": {
        "sample_every": ("sample_every", _whole),
        "milestone_steps": ("milestone_steps", _steps),
        "max_slope": ("max_slope", number),
        "max_rise_pct": ("max_rise_pct", number),
        "enforce": ("enforce_curve", flag),
    },
}


@dataclasses.dataclass(frozen=True)
class Rules:
    """Of the sizes, 0 is unknown. `steps` overrules the log; the others stand in where the log is silent."""

    steps: int = 0
    devices: int = 0
    nodes: int = 0
    global_batch: int = 0
    seq_len: int = 0
    framework: str = ""  # Whose names the thresholds use, if not those of the log's own format.
    enforce: bool = True  # Of the thresholds. A NaN, an error or an early end fails in any case.
    target_metric: str = "auto"
    target_loss: float = 0.0
    baseline_speed: float = 0.0  # Tokens a second, of all `baseline_nodes` together.
    baseline_nodes: int = 1
    sample_every: int = 10
    milestone_steps: tuple[int, ...] = (100, 500, 1000, 5000)
    max_slope: float = 0.0
    max_rise_pct: float = 5.0
    enforce_curve: bool = True
    error_patterns: Mapping[str, re.Pattern[str]] | None = None  # None: the built-in ones.

    def __post_init__(self) -> None:
        for name in ("steps", "devices", "nodes", "global_batch", "seq_len"):
            object.__setattr__(self, name, _whole(getattr(self, name) or 0, name))

    def with_blocks(self, holder: Mapping[str, Any], where: str) -> "Rules":
        """These rules, changed by whichever of `BLOCKS` are among the keys of `holder`."""
        changes: dict[str, Any] = {}
        for block, keys in _KEYS.items():
            if holder.get(block) is not None:
                for key, value in entries(holder[block], f"In {where}, {block}", keys).items():
                    field, read = keys[key]
                    changes[field] = read(value, f"In {where}, {block}.{key}")
        if "enforce_thresholds" in holder:
            changes["enforce"] = flag(holder["enforce_thresholds"], f"In {where}, enforce_thresholds")
        if patterns := entries(holder.get("error_patterns") or {}, f"In {where}, error_patterns"):
            changes["error_patterns"] = {
                name: _pattern(text, f"In {where}, the error pattern {name!r:.60}") for name, text in patterns.items()
            }
        return dataclasses.replace(self, **changes)
