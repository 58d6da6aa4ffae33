"""Threshold files, and the verdict of each kind of threshold."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError, listing, suggest
from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate.gates.metrics import AORTA, TRAINING, About
from maxtrn.tools.validate.gates.rules import BLOCKS, Rules
from maxtrn.tools.validate.gates.values import entries, flag, number, read_json

KINDS = ("min", "min_tok_s", "max", "max_ms", "within", "min_ratio", "info")
AORTA_CELL = "expected_results"
AORTA_KEYS = {f"{'max' if about.better == 'lower' else 'min'}_{name[6:]}": name for name, about in AORTA.items()}
# CVS asks every MaxText cell for these.
MAXTEXT_REQUIRED = tuple(
    f"training.{name}" for name in ("tflops_per_sec_per_gpu", "tokens_per_sec_per_gpu", "final_loss", "loss_decreased")
)


@dataclasses.dataclass(frozen=True)
class Spec:
    kind: str
    value: float | None = None
    tolerance_pct: float | None = None
    reference: str = ""
    optional: bool = False


Specs = Mapping[str, Spec]


def dimensions(key: str) -> dict[str, str]:
    """`{"MBS": "1", "PRECISION": "FP8"}` for the cell `MBS=1,PRECISION=FP8`."""
    pairs = (part.partition("=") for part in key.split(","))
    return {name.strip(): value.strip() for name, equals, value in pairs if equals}


def same_cell(key: str) -> tuple[str, ...]:
    """Equal for keys that differ only in case, spaces or order."""
    return tuple(sorted("".join(key.lower().split()).split(",")))


@dataclasses.dataclass(frozen=True)
class Thresholds:
    path: Path
    cells: dict[str, dict[str, Spec]]
    blocks: dict[str, Any]  # For `Rules.with_blocks`.

    def find(self, key: str) -> str | None:
        """The file's own spelling of a cell's key."""
        return next((own for own in self.cells if same_cell(own) == same_cell(key)), None)

    def specs(self, key: str) -> dict[str, Spec]:
        own = self.find(key)
        return {} if own is None else self.cells[own]

    def choose(self, key: str | None) -> str:
        if key is None and len(self.cells) == 1:
            return next(iter(self.cells))
        if key is None or (own := self.find(key)) is None:
            fault = f"has {len(self.cells)} cells" if key is None else f"has no cell {key!r:.200}"
            raise InputError(f"{self.path} {fault}. Choose one with --cell: {listing(self.cells, 30)}.")
        return own

    def mismatches(self, declared: Iterable[str], running: Iterable[str], required: Collection[str] = ()) -> list[str]:
        """Sentences on where the file and a sweep disagree. Of the `declared` cells, some are `running`."""
        keys = list(declared)
        known = {same_cell(key) for key in keys}
        faults = []
        if stray := [key for key in self.cells if same_cell(key) not in known]:
            faults.append(f"In {self.path}, {listing(stray)} matches no cell. The cells are {listing(keys)}.")
        for key in running:
            if self.find(key) is None:
                faults.append(f"{self.path} has no thresholds for the cell {key!r}. Add them, or use --calibrate.")
            elif lacking := [name for name in required if name not in self.specs(key)]:
                faults.append(f"In {self.path}, the cell {key!r} needs a threshold for {listing(lacking)}.")
        return faults


def _metric_name(name: Any, known: Collection[str], where: str) -> str:
    for spelling in (str(name), f"training.{name}"):
        if spelling in known:
            return spelling
    short = [each.removeprefix("training.") for each in known]
    raise InputError(f"{where}: {name!r:.80} is not a metric. {suggest(str(name).removeprefix('training.'), short)}")


def _spec(written: Any, known: Collection[str], where: str) -> Spec:
    fields = entries(written, where, [field.name for field in dataclasses.fields(Spec)])
    if (kind := fields.get("kind")) not in KINDS:
        fault = f"has the unknown kind {kind!r:.60}" if "kind" in fields else "has no kind"
        raise InputError(f"{where} {fault}. {suggest(str(kind), KINDS)}")
    needed = {"info": [], "within": ["value", "tolerance_pct"], "min_ratio": ["value", "reference"]}.get(
        kind, ["value"]
    )
    if lacking := [key for key in needed if key not in fields]:
        raise InputError(f"{where} is of the kind {kind}, which needs {' and '.join(lacking)}. Add that.")
    tolerance = number(fields["tolerance_pct"], f"{where}: tolerance_pct") if kind == "within" else None
    if tolerance is not None and tolerance < 0:
        raise InputError(f"{where} has a negative tolerance_pct, which nothing can meet. Give 0 or more.")
    return Spec(
        kind,
        number(fields["value"], f"{where}: value") if needed or fields.get("value") is not None else None,
        tolerance,
        _metric_name(fields["reference"], known, where) if kind == "min_ratio" else "",
        flag(fields.get("optional", False), f"{where}: optional"),
    )


def aorta_specs(expected: Any, where: str) -> dict[str, Spec]:
    """From the `expected_results` of a config or a threshold file."""
    where = f"In {where}, {AORTA_CELL}"
    limits = {key: value for key, value in entries(expected, where, AORTA_KEYS).items() if value is not None}
    return {AORTA_KEYS[key]: Spec(key[:3], number(value, f"{where}.{key}")) for key, value in limits.items()}


def load_thresholds(source: str | os.PathLike[str], extra: Iterable[str] = ()) -> Thresholds:
    """`extra` names further metrics that the caller measures. One message gives all that is wrong with the cells."""
    path, known = Path(source).expanduser(), [*TRAINING, *extra]
    tree = entries(read_json(path), str(path))
    blocks = {name: tree.pop(name) for name in BLOCKS if name in tree}
    Rules().with_blocks(blocks, str(path))
    if any(isinstance(value, dict) and "kind" in value for value in tree.values()):
        tree = {"default": tree}  # Metrics with no cell around them.
    thresholds, faults = Thresholds(path, {}, blocks), []
    for key, cell in tree.items():
        where = f"In {path}, the cell {key!r:.200}"
        if (twin := thresholds.find(key)) is not None:
            faults.append(f"{where} is the same as {twin!r:.200}. Keep one.")
        specs = thresholds.cells[key] = aorta_specs(cell, str(path)) if key == AORTA_CELL else {}
        if not (specs if key == AORTA_CELL else entries(cell, where)):
            faults.append(f"{where} has no thresholds. Add one, or remove the cell.")
        for written, spec in entries(cell, where).items() if key != AORTA_CELL else ():
            try:
                if (name := _metric_name(written, known, where)) in specs:
                    raise InputError(f"{where} has {name} twice. Keep one.")
                specs[name] = _spec(spec, known, f"{where}: {name}")
            except InputError as error:
                faults.append(str(error))
    if faults or not tree:
        raise InputError("\n".join(faults[:20]) or f"{path} has no thresholds. Write some with --calibrate.")
    return thresholds


def _at_most(a: float, b: float) -> bool:
    """Bounds are inclusive, even after the rounding of a mean or a percentage."""
    return a <= b or math.isclose(a, b, rel_tol=1e-12)


def _violation(name: str, actual: float, spec: Spec, actuals: Mapping[str, float | None]) -> str:
    value, said = spec.value or 0.0, f"{name} is {actual:.6g}"
    if not math.isfinite(actual):
        return f"{said}, which is not a finite number."
    if spec.kind in ("min", "min_tok_s") and not _at_most(value, actual):
        return f"{said}, below the minimum of {value:.6g}."
    if spec.kind in ("max", "max_ms") and not _at_most(actual, value):
        return f"{said}, above the maximum of {value:.6g}."
    if spec.kind == "within":
        slack = abs(value) * (spec.tolerance_pct or 0) / 100
        if not (_at_most(value - slack, actual) and _at_most(actual, value + slack)):
            return f"{said}, not within {spec.tolerance_pct:g}% of {value:.6g}."
    if spec.kind == "min_ratio":
        if not (reference := actuals.get(spec.reference)) or not math.isfinite(reference):
            return f"{name} has no ratio, as {spec.reference} is {'missing' if reference is None else reference}."
        if not _at_most(value, actual / reference):
            return f"{name} is {actual / reference:.6g} of {spec.reference}, below the minimum of {value:.6g}."
    return ""


def judge(
    actuals: Mapping[str, float | None], specs: Specs, abouts: Mapping[str, About], enforce: bool = True
) -> list[Metric]:
    """A row for each of `abouts` that has a value or a threshold. One violation never hides another."""
    rows = []
    for name, about in abouts.items():
        actual, spec = actuals.get(name), specs.get(name)
        row = Metric(name, actual, "RECORD", about.unit, tier=about.tier, better=about.better)
        if spec:
            row.kind, row.limit, row.tolerance_pct, row.reference = dataclasses.astuple(spec)[:4]
            if actual is None:
                row.reason = f"{name} is missing" + (f": it needs {about.needs}." if about.needs else ".")
                row.status = "SKIP" if spec.optional or spec.kind == "info" or not enforce else "FAIL"
            else:
                row.reason = _violation(name, actual, spec, actuals)
                met = "RECORD" if spec.kind == "info" else "PASS"  # With no limit, nothing was passed.
                row.status = "RECORD" if not enforce else "FAIL" if row.reason else met  # type: ignore[assignment]
        if spec or actual is not None:
            rows.append(row)
    return rows
