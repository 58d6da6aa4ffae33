"""`maxtrn validate log`: the gates, for a run that is over."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage import s3
from maxtrn.storage.s3.copies import on_disk
from maxtrn.tools.report.results import Results, RunCard, Stage
from maxtrn.tools.validate.gates import calibration
from maxtrn.tools.validate.gates.aorta import gate_traces, read_ranks
from maxtrn.tools.validate.gates.formats import TITLES
from maxtrn.tools.validate.gates.reading import RUN_FILES, Source, read_log
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.gates.thresholds import AORTA_CELL, Specs, Thresholds, load_thresholds
from maxtrn.tools.validate.gates.verdicts import gate, with_sizes
from maxtrn.version import __version__


def _places(source: Source) -> dict[str, s3.Place]:
    if isinstance(source, Mapping):
        return {name: s3.place(path, "FILE") for name, path in source.items()}
    place = s3.place(source, "FILE")
    return {(place.absolute() if isinstance(place, Path) else place).name: place}


@contextlib.contextmanager
def _fetched(places: Mapping[str, s3.Place], are_traces: bool) -> Iterator[dict[str, Path]]:
    """Of a folder on S3 only what the gates read is copied, and never a checkpoint."""

    def wanted(name: str) -> bool:
        return name.endswith((".json", ".json.gz")) and "checkpoints/" not in name if are_traces else name in RUN_FILES

    with contextlib.ExitStack() as stack:
        paths = {}
        for name, place in places.items():
            if isinstance(place, s3.Url) and place.name == RUN_FILES[0] and place.is_file():
                paths[name] = stack.enter_context(on_disk(place.parent, wanted)) / place.name  # With its neighbours.
            else:
                paths[name] = stack.enter_context(on_disk(place, wanted))
        yield paths


def _gate_log(results: Results, source: Source, key: str, specs: Specs, rules: Rules) -> None:
    history, card = read_log(source, rules), results.card
    # An empty log, or one of a job that died as it started, is a failed run. Anything else is the wrong file.
    if not (history.format or history.notes or history.errors) and any(log.text.strip() for log in history.logs):
        raise InputError(
            f"{card.workload} has no training step of {', '.join(TITLES.values())}. "
            "Give the log of the rank that prints them, which for Megatron is the last."
        )
    card.engine = TITLES.get(history.format, "")
    card.facts |= {"Devices": f"{history.notes['devices']:,.0f}"} if history.notes.get("devices") else {}
    if history.restarts:
        times = "once" if history.restarts == 1 else f"{history.restarts} times"
        card.notices.append(f"The job started again {times}. Of a step that was repeated, the last try counts.")
    results.cells, results.stages[0].logs = [gate(key, history, specs, rules)], history.logs


def validate_log(
    source: Source,
    thresholds: str | os.PathLike[str],
    cell: str | None = None,
    *,
    rules: Rules | None = None,
    calibrate: bool = False,
    margin_pct: float = calibration.MARGIN_PCT,
) -> Results:
    """Gate a log, a run directory or, by aorta's thresholds, traces. `calibrate` writes `thresholds` from it."""
    started, path = time.time(), Path(thresholds).expanduser()
    calibration.check_margin(margin_pct)
    limits = Thresholds(path, {}, {}) if calibrate and not path.exists() else load_thresholds(path)
    if calibrate and (cell is not None or not limits.cells):
        key = limits.find(cell or "default") or cell or "default"
    else:
        key = limits.choose(cell)
    rules = with_sizes((rules or Rules()).with_blocks(limits.blocks, str(path)), key)
    specs = {} if calibrate else limits.specs(key)

    places = _places(source)
    names = ", ".join(map(str, places.values()))
    card = RunCard("log", workload=names, versions={"maxtrn": __version__}, facts={"Thresholds": str(path)})
    results = Results(card, [Stage("read", "RECORD", started)])
    with _fetched(places, key == AORTA_CELL) as paths:
        if key == AORTA_CELL:
            found, results.nodes = gate_traces("aorta", read_ranks(paths), specs, rules.enforce, rules.devices)
            results.cells = [found]
        else:
            _gate_log(results, paths, key, specs, rules)
    for log in results.stages[0].logs:
        for name in (name for name, place in places.items() if isinstance(place, s3.Url)):
            log.path = log.path.replace(str(paths[name].parent), str(places[name].parent))
    results.stages[0].seconds = time.time() - started
    if calibrate and results.verdict == "FAIL":
        card.notices.append(calibration.NOT_GOOD)
    elif calibrate:
        calibration.calibrate(results.cells, path, margin_pct)
        card.notices.append(calibration.written(path, margin_pct))
    elif not rules.enforce:
        card.notices.append("enforce_thresholds is false, so the metrics are only recorded.")
    return results
