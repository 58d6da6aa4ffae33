"""Writes a threshold file from a good run."""

import datetime
import itertools
import json
import math
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import JsonObject, read_json, write_text
from maxtrn.tools.report.results import Cell, Metric
from maxtrn.tools.validate.gate_settings import GATE_KEYS
from maxtrn.tools.validate.gates.metrics import AORTA_METRICS, TRAINING_METRICS
from maxtrn.tools.validate.gates.thresholds import AORTA_CELL, AORTA_KEYS, is_threshold, normalize_key

DEFAULT_MARGIN_PCT = 10.0
BAD_RUN_NOTICE = "No thresholds were written, as this was not a good run."
# These ratios are often near 0, where a share of the value would be no margin at all. So the margin is added to them.
_ABSOLUTE_MARGIN = ("aorta.overlap_ratio", "aorta.time_variance_ratio")


def check_margin(margin_pct: float) -> None:
    if not 0 <= margin_pct < 100:
        raise InputError(f"The margin is {margin_pct:g}%. Give at least 0 and less than 100.")


def written_notice(path: Path, margin_pct: float) -> str:
    return f"Wrote thresholds to {path}, with a margin of {margin_pct:g}%."


def calibrate(
    cells: Sequence[Cell],
    target: str | os.PathLike[str],
    margin_pct: float = DEFAULT_MARGIN_PCT,
    stale_keys: Collection[str] = (),
) -> None:
    """Writes thresholds that are `margin_pct` percent worse than what `cells` measured to the file `target`.

    The file's other cells stay, except for `stale_keys`. The old file is kept as a numbered copy.

    Raises:
        TrainingError: If a cell failed a gate, or measured nothing.
    """
    check_margin(margin_pct)
    path = Path(target).expanduser()
    new_cells = dict(_cell_thresholds(cell, margin_pct) for cell in cells)
    old_tree = read_json(path) if path.exists() else {}
    replaced = {normalize_key(key) for key in (*new_cells, *stale_keys)}
    tree = {}
    for key, value in old_tree.items():
        # Thresholds with no cell around them belong to the cell that is being calibrated.
        is_replaced = normalize_key(key) in replaced or is_threshold(value)
        if key in GATE_KEYS or not is_replaced:
            tree[key] = value
    comment = f"Calibrated on {datetime.date.today()}: each limit is {margin_pct:g}% worse than a good run."
    for key, thresholds in new_cells.items():
        tree[key] = {"_calibration": comment, **thresholds}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if old_tree:
            _back_up(path)
        write_text(path.resolve(), json.dumps(tree, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another threshold file.") from None


def _back_up(path: Path) -> None:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    backup = next(name for name in names if not name.exists())
    shutil.copyfile(path, backup)
    log.info(f"Kept the old thresholds as {backup}")


def _cell_thresholds(cell: Cell, margin_pct: float) -> tuple[str, JsonObject]:
    """Returns a cell's key in the file, and its thresholds."""
    thresholds = {}
    for metric in cell.metrics:
        # A threshold can name only the metrics with a dot in their names. The others say whether the run was good.
        if "." not in metric.name:
            if metric.status == "FAIL":
                raise TrainingError(f"No thresholds were written, as {cell.key} was not a good run. {metric.reason}")
        elif metric.actual is not None and math.isfinite(metric.actual):
            thresholds[metric.name] = _threshold(metric, margin_pct)
    if not thresholds:
        raise TrainingError(f"No thresholds were written, as nothing was measured for {cell.key}.")
    if not thresholds.keys() & AORTA_METRICS.keys():
        return cell.key, thresholds
    limited = {name: threshold["value"] for name, threshold in thresholds.items() if threshold["kind"] != "info"}
    return AORTA_CELL, {key: limited[name] for key, name in AORTA_KEYS.items() if name in limited}


def _threshold(metric: Metric, margin_pct: float) -> JsonObject:
    actual = metric.actual or 0.0
    if metric.name == "training.loss_decreased" and actual:
        return {"kind": "min", "value": 1}
    info = (TRAINING_METRICS | AORTA_METRICS).get(metric.name)
    is_absolute = metric.name in _ABSOLUTE_MARGIN
    if not metric.better or (info and not info.repeatable) or not (actual or is_absolute):
        return {"kind": "info", "value": actual}

    is_minimum = metric.better == "higher"
    margin = margin_pct / 100 if is_absolute else margin_pct / 100 * abs(actual)
    limit = actual - margin if is_minimum else actual + margin
    if is_absolute:
        limit = max(0.0, limit)
    rounded = float(f"{limit:.6g}")
    still_passes = rounded <= actual if is_minimum else rounded >= actual
    return {"kind": "min" if is_minimum else "max", "value": rounded if still_passes else limit, "_measured": actual}
