"""A run's `metrics.jsonl` as curves, read in flat memory."""

import contextlib
import io
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.errors import listing
from maxtrn.tools.report.results import Curve
from maxtrn.tools.report.thinning import thinned

MOST_CURVES = 200
_CHUNK = 2**20  # Characters.
_HELD_POINTS = 100_000
# The file has null for a value that is not finite, and for one that is unknown. These are never unknown.
NEVER_NULL = ("loss", "val_loss", "grad_norm")

Unread = Counter[str | None]  # Values that are text, by their name; and under None, lines that are not rows.
Columns = dict[str, np.ndarray]  # By name, [2, points]: the steps, and the values with NaN for null.


def _chunks(path: Path) -> Iterator[str]:
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace") as file:
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            yield chunk


def _row(line: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line, parse_int=float)
        if type(row) is dict and type(step := row.get("step")) is float and step.is_integer() and abs(step) < 2**53:
            return row
    return None


def _parsed(chunk: str) -> tuple[Columns, Unread]:
    """The numbers of any rows, and what was passed over."""
    *lines, unended = chunk.split("\n")
    rows = [_row(line) for line in lines if line.strip()]
    unread: Unread = Counter({None: rows.count(None)})
    points: dict[str, list[tuple[float, float | None]]] = {}
    # A last line that is cut short is being written, or was when the run died.
    for row in filter(None, [*rows, _row(unended)]):
        for name, value in row.items():
            if name != "step" and (value is None or type(value) is float):
                points.setdefault(name, []).append((row["step"], value))
            elif type(value) is str and (name in unread or len(unread) <= MOST_CURVES):
                unread[name] += 1
    return {name: np.array(pairs, np.float64).T for name, pairs in points.items()}, unread


def _parsed_quickly(chunk: str, names: Sequence[str]) -> tuple[Columns, Unread]:
    """`_parsed` in a fraction of the time, wherever every line is a row with no more than `names`."""
    import pyarrow as pa
    from pyarrow import json as arrow_json

    lines = chunk.count("\n")
    if chunk[0] != "{" or chunk.count("}\n{") != lines - 1:
        return _parsed(chunk)
    # Arrow makes a null of a name that a row lacks, so the file's own have to be something else.
    text = chunk.replace('": null', '": NaN').replace('":null', '":NaN').encode()
    try:
        schema = pa.schema([("step", pa.int64()), *((name, pa.float64()) for name in names)])
        options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        table = arrow_json.read_json(pa.BufferReader(text), arrow_json.ReadOptions(use_threads=False), options)
    except ValueError:
        return _parsed(chunk)
    if len(table) != lines or not np.all(np.abs(steps := table["step"].to_numpy()) < 2**53):
        return _parsed(chunk)
    found = {name: np.stack([steps, table[name].to_numpy()])[:, table[name].is_valid().to_numpy()] for name in names}
    return found, Counter()


def _curve(parts: Sequence[np.ndarray], most: int, count: int = 0) -> Curve:
    steps, values = np.concatenate(parts, axis=1)
    return thinned(Curve(steps, values, count * (count > most)), most)


def read_curves(path: Path, most: int) -> tuple[dict[str, Curve], list[str]]:
    """Each number of the rows as a curve of at most `most` points, and a sentence on whatever was passed over."""
    held: dict[str, list[np.ndarray]] = {}
    counts: dict[str, int] = {}
    passed_over: Unread = Counter()
    too_many = False
    for chunk in _chunks(path):
        columns, unread = _parsed_quickly(chunk, list(held)) if held else _parsed(chunk)
        passed_over += unread
        for name, column in columns.items():
            if name not in held and len(held) == MOST_CURVES:
                too_many = True
                continue
            held.setdefault(name, []).append(column)
            counts[name] = counts.get(name, 0) + column.shape[1]
            if sum(part.shape[1] for part in held[name]) > _HELD_POINTS:
                kept = _curve(held[name], 2 * most)
                held[name] = [np.array([kept.steps, kept.values])]
    curves = {name: _curve(parts, most, counts[name]) for name, parts in held.items()}
    for name in curves.keys() - set(NEVER_NULL):
        curves[name].values = [None if value is None or math.isnan(value) else value for value in curves[name].values]
    damaged = passed_over.pop(None, 0)
    notes = [f"Lines of {path.name} that cannot be read, and are left out: {damaged:,}."] * (damaged > 0)
    if passed_over:
        names = listing(map(str, passed_over))
        notes.append(f"Values of {path.name} that are text, and are left out: {passed_over.total():,}, of {names}.")
    notes += [f"Only the first {MOST_CURVES} figures of {path.name} are shown."] * too_many
    return {name: curve for name, curve in curves.items() if any(value is not None for value in curve.values)}, notes
