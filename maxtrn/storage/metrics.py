"""Reads a run's `metrics.jsonl`, which holds one JSON object for each logged step or validation."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.storage.text_files import detect_encoding

METRICS_FILE = "metrics.jsonl"
# Some of the samples of a run that learns from them. It is read in the same way.
COMPLETIONS_FILE = "completions.jsonl"
# The metrics of `train.eval_tasks` are this, the task's name, a slash, and a figure such as `accuracy` or `rows`.
TASK_PREFIX = "val_tasks/"

Row = JsonObject  # `step` is an int. Objectives and callbacks may add any JSON value.

_MAX_LINE_CHARACTERS = 2**20
_MAX_DEPTH = 32  # Of lists and objects. The parser takes more than the code that walks a row could.
_MAX_STEP = 2**53  # Above this a float, which is what charts hold, cannot tell one step from the next.


def is_task_score(name: str) -> bool:
    """Returns whether the metric `name` is a benchmark's score, and not its standard error or its count of rows."""
    return name.startswith(TASK_PREFIX) and not name.endswith(("_stderr", "/rows"))


def is_task_accuracy(name: str) -> bool:
    """Returns whether the metric `name` is a benchmark's accuracy, or a bundle's mean. More of those is better."""
    return name.startswith(TASK_PREFIX) and name.endswith(("/accuracy", "/acc_norm", "/score"))


def describe_task_score(row: Row, name: str) -> str:
    """Returns the score `name` of a validation's `row` with its standard error, as in "0.6230 +- 0.0113"."""
    error = row.get(f"{name}_stderr")
    return f"{row[name]:.4f}" + ("" if error is None else f" +- {error:.4f}")


def read_metrics(path: Path, on_damaged: Callable[[int], object] | None = None) -> Iterator[Row]:
    """Yields the rows of a `metrics.jsonl` in order, holding one line in memory at a time.

    A row is a JSON object whose `step` is a whole number. Other lines are left out. A last line that is no row and has
    no newline is not counted as damage: the run is still writing it, or was when it died.

    Args:
        path: A local file, in UTF-8, UTF-16 or UTF-32.
        on_damaged: Called with the number, counted from 1, of each whole line that is neither blank nor a row.

    Raises:
        OSError: If the file cannot be read.
    """
    with path.open("rb") as raw, io.TextIOWrapper(raw, detect_encoding(raw.peek(4)), errors="replace") as file:
        number = 0
        while line := file.readline(_MAX_LINE_CHARACTERS):
            number += 1
            row = _parse_row(line)
            if row is not None:
                yield row
                continue
            is_blank = line.isspace()
            while line and not line.endswith("\n"):  # Pass over the rest of a line that is too long.
                line = file.readline(_MAX_LINE_CHARACTERS)
            if line and not is_blank and on_damaged:
                on_damaged(number)


def _parse_row(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict):
        return None
    if line.count("[") + line.count("{") > _MAX_DEPTH and _is_deeper(row, _MAX_DEPTH):
        return None
    step = row.get("step")
    if type(step) is float and step.is_integer():  # A table that went through pandas has steps such as 3.0.
        step = row["step"] = int(step)
    return row if type(step) is int and abs(step) < _MAX_STEP else None


def _is_deeper(value: JsonValue, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)
