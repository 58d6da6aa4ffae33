"""Writing thresholds from a good run."""

import datetime
import itertools
import json
import math
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import replacing
from maxtrn.tools.report.results import Cell, Metric
from maxtrn.tools.validate.gates.metrics import AORTA, TRAINING
from maxtrn.tools.validate.gates.rules import BLOCKS
from maxtrn.tools.validate.gates.thresholds import AORTA_CELL, AORTA_KEYS, same_cell
from maxtrn.tools.validate.gates.values import read_json

MARGIN_PCT = 10.0
NOT_GOOD = "No thresholds were written, as this was not a good run."
# These are often near 0, where a share of the value would be no margin at all.
_ADDED = ("aorta.overlap_ratio", "aorta.time_variance_ratio")


def check_margin(margin_pct: float) -> None:
    if not 0 <= margin_pct < 100:
        raise InputError(f"The margin is {margin_pct:g}%. Give at least 0 and less than 100.")


def _spec(row: Metric, margin_pct: float) -> dict[str, Any]:
    actual, about = row.actual or 0.0, (TRAINING | AORTA).get(row.name)
    if row.name == "training.loss_decreased" and actual:
        return {"kind": "min", "value": 1}
    if not row.better or (about and not about.steady) or not (actual or row.name in _ADDED):
        return {"kind": "info", "value": actual}
    sign = -1 if row.better == "higher" else 1
    limit = actual + sign * margin_pct / 100 * (1 if row.name in _ADDED else abs(actual))
    limit = max(0.0, limit) if row.name in _ADDED else limit
    rounded = float(f"{limit:.6g}")
    value = rounded if sign * (rounded - actual) >= 0 else limit  # The run itself must pass.
    return {"kind": "min" if sign < 0 else "max", "value": value, "_measured": actual}


def _thresholds(cell: Cell, margin_pct: float) -> tuple[str, dict[str, Any]]:
    """Rows with a dot in their names are metrics. The others are gates, which say if the run was good."""
    if failed := [row for row in cell.metrics if row.status == "FAIL" and "." not in row.name]:
        raise TrainingError(f"No thresholds were written, as {cell.key} was not a good run. {failed[0].reason}")
    measured = [row for row in cell.metrics if "." in row.name and row.actual is not None]
    specs = {row.name: _spec(row, margin_pct) for row in measured if math.isfinite(row.actual or 0)}
    if not specs:
        raise TrainingError(f"No thresholds were written, as nothing was measured for {cell.key}.")
    if specs.keys() & AORTA.keys():
        limits = {key: specs[name] for key, name in AORTA_KEYS.items() if name in specs}
        return AORTA_CELL, {key: spec["value"] for key, spec in limits.items() if spec["kind"] != "info"}
    return cell.key, specs


def written(path: Path, margin_pct: float) -> str:
    return f"Wrote thresholds to {path}, with a margin of {margin_pct:g}%."


def calibrate(
    cells: Sequence[Cell], target: str | os.PathLike[str], margin_pct: float = MARGIN_PCT, stale: Collection[str] = ()
) -> Path:
    """Set the thresholds of `cells` in the file `target`. Its other cells stay unless `stale`, and so does a copy."""
    check_margin(margin_pct)
    path, new = Path(target).expanduser(), dict(_thresholds(cell, margin_pct) for cell in cells)
    old = read_json(path) if path.exists() else {}
    replaced = {same_cell(key) for key in (*new, *stale)}
    kept = {
        key: value
        for key, value in old.items()
        # Metrics with no cell around them are what is being calibrated.
        if key in BLOCKS or not (same_cell(key) in replaced or (isinstance(value, dict) and "kind" in value))
    }
    note = f"Calibrated on {datetime.date.today()}: each limit is {margin_pct:g}% worse than a good run."
    tree = kept | {key: {"_calibration": note, **specs} for key, specs in new.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if old:
            copies = (path.with_name(f"{path.name}.{count}.bak") for count in itertools.count(1))
            copy = shutil.copyfile(path, next(name for name in copies if not name.exists()))
            log.info(f"Kept the old thresholds as {copy}")
        with replacing(path.resolve()) as file:
            file.write(json.dumps(tree, indent=2).encode() + b"\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another threshold file.") from None
    return path
