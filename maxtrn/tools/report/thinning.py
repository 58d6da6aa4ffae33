"""Making results fit to hand on: curves and logs cut down to what a page holds, and keys hidden."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import escape

from maxtrn.storage.files import HIDDEN, hide_keys, without_secrets
from maxtrn.tools.report.results import LOG_BYTES, Curve, Log, Results
from maxtrn.tools.report.text import shortened, visible

CURVE_POINTS = 10_000
# A point takes up to 34 bytes, so these two leave a quarter of a page for its tables.
PAGE_POINTS = 150_000
PAGE_LOG_BYTES = 2_000_000
# Trainers print their arguments and their environment, with keys that this machine has never seen.
_PRINTED_KEY = re.compile(
    r"((?:_TOKEN|(?i:secret|password|(?:api|access)_?key|(?:hf|hub|auth|access|session|api)_token))"
    r"[\"']?(?:=|: | \.+ )[\"']?)[^\s\"',]{8,}|\bhf_[A-Za-z0-9]{30,}"
)
_FEWEST_POINTS = 6  # The ends, and one stretch's lowest, highest, NaN and gap.


def thinned(curve: Curve, most: int) -> Curve:
    """At most `most` of a curve's own points, in order of step.

    The steps are cut into equal stretches. Each keeps its lowest and its highest value, its first value that is
    not finite, and its first gap. So a spike survives, where sampling or averaging would lose it.
    """
    order = np.argsort(np.asarray(curve.steps), kind="stable")
    steps, values = np.asarray(curve.steps, np.int64)[order], np.asarray(curve.values, np.float64)[order]
    gap = np.isnan(values)
    gap[gap] = [curve.values[index] is None for index in order[gap]]
    kept = np.arange(len(steps))
    if len(steps) > (most := max(most, _FEWEST_POINTS)):
        finite = np.isfinite(values)
        marks = [mark for mark in (gap, ~finite & ~gap) if mark.any()]
        stretches = (most - 2) // (2 + len(marks))
        stretch = np.minimum((steps - steps[0]) / (steps[-1] - steps[0] + 1) * stretches, stretches - 1).astype(int)
        _, starts, sizes = np.unique(stretch, return_index=True, return_counts=True)
        numbers = np.where(finite, values, np.nan)
        marks += [numbers == np.repeat(extreme.reduceat(numbers, starts), sizes) for extreme in (np.fmin, np.fmax)]
        firsts = [kept[mark][np.unique(stretch[mark], return_index=True)[1]] for mark in marks]
        kept = np.unique(np.concatenate([kept[[0, -1]], *firsts]))
    shown = [None if missing else value for value, missing in zip(values[kept].tolist(), gap[kept], strict=True)]
    return Curve(steps[kept].tolist(), shown, curve.points or len(steps) * (len(kept) < len(steps)))


def _share(sizes: Sequence[int], total: int) -> int:
    """The most that each may keep of `total`, when the small keep all that they have."""
    for index, size in enumerate(sorted(sizes)):
        if size > (even := total // (len(sizes) - index)):
            return even
        total -= size
    return max(sizes, default=0)


def _weight(text: str) -> int:
    return len(escape(text).encode())


def _cut(text: str, most: int) -> str:
    length, kept = len(text), text
    while length and (weight := _weight(kept)) > most:
        length = max(0, length * most // weight - 40)
        kept = shortened(text, length)
    return kept


def _fitted_logs(groups: Sequence[Sequence[Log]], room: int) -> dict[int, Log]:
    """By the `id` of the original. An earlier group may take two thirds of the room that is left."""
    fitted = {}
    for logs in groups:
        # The allowance is for the note in a log that `Log.read` has cut already.
        texts = [visible(shortened(log.text, LOG_BYTES + 100)) for log in logs]
        most = _share([_weight(text) for text in texts], room if logs is groups[-1] else room * 2 // 3)
        for log, text in zip(logs, texts, strict=True):
            fitted[id(log)] = dataclasses.replace(log, text=_cut(text, most))
            room -= _weight(fitted[id(log)].text)
    return fitted


def _hidden(value: Any) -> Any:
    """Any text may quote a log. It is searched in pieces, as the time grows with the square of a word's length."""
    if isinstance(value, str):
        value = _PRINTED_KEY.sub(rf"\1{HIDDEN}", value)
        return re.sub(r"(?s).{1,4000}(?:\s|\Z)|.{4000}", lambda piece: without_secrets(piece[0]), value)
    if isinstance(value, list):
        return [_hidden(item) for item in value]
    if isinstance(value, dict):
        return {_hidden(key): _hidden(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, Curve | type):
        return dataclasses.replace(value, **_hidden(vars(value)))
    return value


def fitted(results: Results, scale: float = 1.0) -> Results:
    """A copy of `results` within `scale` of a page's room for points and logs. The logs of failures get the most."""
    owners = [(stage.status == "FAIL", stage.logs) for stage in results.stages]
    owners += [(any(metric.status == "FAIL" for metric in cell.metrics), cell.logs) for cell in results.cells]
    groups = [[log for failed, own in owners if failed == first for log in own] for first in (True, False)]
    logs = _fitted_logs(groups, int(scale * PAGE_LOG_BYTES))
    lengths = [min(len(curve.steps), CURVE_POINTS) for cell in results.cells for curve in cell.curves.values()]
    most = _share(lengths, int(scale * PAGE_POINTS))
    stages = [dataclasses.replace(stage, logs=[logs[id(log)] for log in stage.logs]) for stage in results.stages]
    cells = [
        dataclasses.replace(
            cell,
            config=hide_keys(cell.config),
            logs=[logs[id(log)] for log in cell.logs],
            curves={name: thinned(curve, most) for name, curve in cell.curves.items() if len(curve.steps)},
        )
        for cell in results.cells
    ]
    return _hidden(dataclasses.replace(results, stages=stages, cells=cells))
