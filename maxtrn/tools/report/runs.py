"""Run directories, sweeps and earlier reports, as the results of one page."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from maxtrn.errors import InputError, counted, listing
from maxtrn.storage import s3
from maxtrn.storage.s3 import Place
from maxtrn.storage.s3.copies import on_disk
from maxtrn.tools.report.curves import read_curves
from maxtrn.tools.report.differences import compared, spelt
from maxtrn.tools.report.results import LOG_BYTES, Cell, Log, Metric, Results, RunCard
from maxtrn.tools.report.stored import read_results
from maxtrn.tools.report.thinning import CURVE_POINTS, PAGE_LOG_BYTES, PAGE_POINTS
from maxtrn.tools.report.writing import RESULTS
from maxtrn.tools.sweep.record import DONE, RECORD, Record, Run, Trial
from maxtrn.tools.sweep.scores import HIGHER, LOWER

MOST_RUNS = 1000
_MOST_DIMENSIONS = 3
# The figures of `summary.json`, by their units. The first that a run has ranks it.
_FIGURES = {
    **{"val_bpb": "bits/byte", "val_loss": "", "loss": "", "val_accuracy": "", "val_f1": "", "val_margin": ""},
    **{"tokens_per_second": "tokens/s", "train_seconds": "s", "steps": "", "tokens": "", "parameters": ""},
}
_SIZES = ("steps", "tokens", "parameters")  # Chosen, not achieved, so neither way is better.
_RUN_FILES = ("metrics.jsonl", "summary.json", "config.json")


def _object(path: Place, notes: list[str]) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, RecursionError):
        notes.append(f"Its {path.name} is damaged, and is left out.")
        return {}


def _metrics(figures: dict[str, Any]) -> list[Metric]:
    metrics = []
    for name, unit in _FIGURES.items():
        if isinstance(figures.get(name), int | float):
            metrics.append(metric := Metric(name, figures[name], unit=unit))
            if name not in _SIZES:
                metric.better = "lower" if name in LOWER else "higher" if name in HIGHER else ""
    return metrics


def _card(summary: dict[str, Any], notes: list[str]) -> RunCard:
    versions, hardware = (
        part if isinstance(part := summary.get(key), dict) else {} for key in ("versions", "hardware")
    )
    devices = f"{hardware.get('devices')} x {hardware.get('platform')} ({hardware.get('device')})"
    return RunCard(versions=versions, notices=notes, facts={"Devices": devices} if hardware else {})


def _run(folder: Place, sharing: int, recorded: Run | None = None) -> Results:
    """`sharing` runs will be on the page. What a sweep has `recorded` outlives the run's directory."""
    notes: list[str] = []
    config, summary = (_object(folder / name, notes) for name in ("config.json", "summary.json"))
    cell = Cell("", config=config)
    if (folder / "metrics.jsonl").exists():
        with on_disk(folder / "metrics.jsonl") as file:
            cell.curves, more = read_curves(file, min(CURVE_POINTS, PAGE_POINTS // sharing))
        notes += more
    # A sweep's output.log has all of train.log, and the traceback of a crash.
    if log := next((folder / name for name in ("output.log", "train.log") if (folder / name).exists()), None):
        with on_disk(log) as file:
            cell.logs = [Log(log.name, Log.read(file, size=min(LOG_BYTES, PAGE_LOG_BYTES // sharing)).text, str(log))]
    summary = summary or (recorded.summary if recorded else {})
    last = max((curve.steps[-1] for curve in cell.curves.values()), default=0)
    latest = {name: curve.values[-1] for name, curve in cell.curves.items() if name.startswith(("loss", "val_"))}
    known = {name: value for name, value in summary.items() if value is not None}
    cell.metrics = _metrics({"steps": last or None, **latest, **known})
    if recorded and recorded.failed:
        cell.message = f"{recorded.status.capitalize()}: {recorded.cause}"
    elif not summary:
        cell.message = "Unfinished: " + (f"logged to step {last:,}." if last else "no step is logged.")
    elif not cell.curves and recorded and recorded.status == DONE:
        cell.message = "Its directory is gone, so it has no curves."
    return Results(_card(summary, notes), cells=[cell])


def _rank(results: Results) -> tuple[bool, float]:
    """Finished runs first, and of those the lowest loss."""
    (cell,) = results.cells
    score = next((metric.actual for metric in cell.metrics if metric.better == "lower"), None)
    return bool(cell.message and cell.curves), score if score is not None and math.isfinite(score) else math.inf


def _trials(record: Record) -> list[tuple[Trial, Run]]:
    return [(trial, run) for trial in record.trials for run in trial.runs]


def _sweep(record: Record, sharing: int) -> Results:
    found = {}
    seeds = {run.seed for _, run in _trials(record)}
    for trial, run in _trials(record):
        folder = record.run_dir(trial, run.seed)
        found[folder.name] = results = _run(folder, sharing, run)
        point = record.point(trial) | ({"run.seed": run.seed} if len(seeds) > 1 else {})
        results.cells[0].dimensions = {key: spelt(value) for key, value in point.items()}
    return _joined(dict(sorted(found.items(), key=lambda item: _rank(item[1]))))


def _agreed(tables: Sequence[dict[str, str]]) -> dict[str, str]:
    """Each key with all the values that it has."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: ", ".join(dict.fromkeys(str(table[key]) for table in tables if table.get(key))) for key in keys}


def _joined(parts: dict[str, Results]) -> Results:
    """Several results as one, with the name of each before its cells, stages, nodes and notices."""
    cards = [part.card for part in parts.values()]
    words = [{"suite": it.suite, "engine": it.engine, "workload": it.workload, "image": it.image} for it in cards]
    whole = Results()
    card = whole.card
    vars(card).update(_agreed(words))
    card.hosts = list(dict.fromkeys(host for each in cards for host in each.hosts))
    card.versions, card.facts = _agreed([it.versions for it in cards]), _agreed([it.facts for it in cards])
    for name, part in parts.items():
        card.notices += [f"{name}: {notice}" for notice in part.card.notices]
        whole.cells += [dataclasses.replace(it, key=f"{name}: {it.key}" if it.key else name) for it in part.cells]
        whole.nodes += [dataclasses.replace(it, name=f"{name}: {it.name}") for it in part.nodes]
        # With no start, the timeline puts them end to end instead of days apart.
        whole.stages += [
            dataclasses.replace(it, name=f"{name}: {it.name}", cell=it.cell and f"{name}: {it.cell}", start=None)
            for it in part.stages
        ]
    return whole


def _is_run(folder: Place) -> bool:
    """A Hugging Face folder has a config.json too."""
    return (folder / "metrics.jsonl").exists() or {"run", "optimizer"} <= _object(folder / "config.json", []).keys()


def _located(source: str | os.PathLike[str]) -> Place:
    """A run's directory, a `sweep.json` or a file of results."""
    path = s3.place(source, "RUN")
    if not path.exists():
        raise InputError(f"There is no {source}. Give a run directory, a sweep's folder or a {RESULTS}.")
    if not path.is_dir():
        return path.parent if path.name in _RUN_FILES and _is_run(path.parent) else path
    if _is_run(path):
        return path
    if found := next((path / name for name in (RECORD, RESULTS) if (path / name).exists()), None):
        return found
    children: list[Place] = [*path.iterdir()]
    inside = sorted(it.name for it in children[:50] if (it / "metrics.jsonl").exists() or (it / RECORD).exists())
    advice = f"It holds {listing(inside, 4)}: name those."
    raise InputError(
        f"{source} is not a run: it has no metrics.jsonl, {RECORD} or {RESULTS}. "
        + (advice if inside else "Give the run.dir of a run or a sweep.")
    )


def _names(paths: Sequence[Place]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    whole = [Path(os.path.abspath(path.parent if path.name in (RECORD, RESULTS) else path)).parts for path in paths]
    for length in range(1, max(map(len, whole)) + 1):
        if len(set(names := ["/".join(parts[-length:]) for parts in whole])) == len(names):
            return names
    return [str(path) for path in paths]


def _mark_differences(cells: Sequence[Cell]) -> None:
    """Runs that differ in just a few settings are labelled, and can be filtered, by those."""
    plain = [cell for cell in cells if cell.config and not cell.dimensions]
    differing, _ = compared([cell.config for cell in plain])
    if len(differing) <= _MOST_DIMENSIONS:
        for index, cell in enumerate(plain):
            cell.dimensions = {key: values[index] for key, values in differing.items()}


def _gathered(paths: Sequence[Place]) -> Results:
    # A record only joins names to its folder and reads them, as a URL can.
    records = {path: Record.read(cast(Path, path.parent)) for path in paths if path.name == RECORD}
    count = sum(len(_trials(records[path])) if path in records else 1 for path in paths)
    if count > MOST_RUNS:
        raise InputError(f"These are {counted(count, 'run')}, and a page holds {MOST_RUNS:,}. Name fewer.")
    parts = {
        name: _sweep(records[path], count)
        if path in records
        else _run(path, count)
        if path.is_dir()
        else read_results(path)
        for name, path in zip(_names(paths), paths, strict=True)
    }
    results = next(iter(parts.values())) if len(paths) == 1 and not paths[0].is_dir() else _joined(parts)
    if not results.card.suite:
        results.card.workload = results.card.workload or ", ".join(parts) * (len(parts) <= _MOST_DIMENSIONS)
        _mark_differences(results.cells)
    return results


def read_runs(sources: Sequence[str | os.PathLike[str]]) -> tuple[Results, list[Place]]:
    """The results of `sources` together, and where each was found. Nothing is locked, so they may be running."""
    if not sources:
        raise InputError(f"Name a run directory, a sweep's folder or a {RESULTS}.")
    try:
        paths = list(
            {path.resolve() if isinstance(path, Path) else path: path for path in map(_located, sources)}.values()
        )
        return _gathered(paths), paths
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
