"""Reading a job's logs, in one pass and whatever their size."""

import collections
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError
from maxtrn.tools.report.results import Log
from maxtrn.tools.validate.gates.formats import PARSERS, TITLES, Row, maxtext_validation
from maxtrn.tools.validate.gates.history import History, Series
from maxtrn.tools.validate.gates.lines import read_lines, split_rank
from maxtrn.tools.validate.gates.notes import notes_in
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.gates.scan import Scan

Source = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]]
_HEAD, _TAIL, _WIDTH, _MOST_SERIES = 300, 700, 1000, 64
# Others, such as a perplexity, may overflow in a sound run.
_MUST_BE_FINITE = (
    *("loss", "val_loss", "grad_norm", "learning_rate", "step_seconds", "memory_share"),
    *("tokens_per_second", "tokens_per_second_per_device", "tflops_per_device"),
)
_BROKEN = "Line {:,} of {} is cut short or damaged."
RUN_FILES = ("metrics.jsonl", "train.log", "config.json", "summary.json")
_OF_ONE_START = ("done", "enough", "stopped")


def by_name(source: Source) -> dict[str, Path]:
    if isinstance(source, Mapping):
        return {name: Path(path) for name, path in source.items()}
    path = Path(source).expanduser()
    return {path.absolute().name: path}


def read_log(source: Source, rules: Rules | None = None) -> History:
    """`source` is a log or a maxtrn run directory, or several of them by the name of their node."""
    rules = rules or Rules()
    history, scan, paths = History(), Scan(rules.error_patterns), by_name(source)
    # A run directory has every digit, so it goes first, and the logs beside it are not read for their steps.
    runs = {name: path for name, path in paths.items() if path.is_dir() or path.name == "metrics.jsonl"}
    with scan.limited():
        for name, path in runs.items():
            _read_run(history, scan, name, path)
        has_steps = bool(history.last_steps)
        for name, path in paths.items():
            if name not in runs:
                _Reader(history, scan, name, takes_steps=not has_steps).read(path)
    history.errors, history.error_lines = scan.hits, scan.count
    for size in ("devices", "global_batch", "seq_len"):
        if getattr(rules, size) and not history.notes.get(size):
            history.notes[size] = getattr(rules, size)
    history.derive()
    return history


def _json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def _read_run(history: History, scan: Scan, name: str, path: Path) -> None:
    folder = path if path.is_dir() else path.parent
    metrics, log = folder / "metrics.jsonl", folder / "train.log"
    if path.is_dir() and not (metrics.exists() or log.exists()):
        raise InputError(f"{path} has no metrics.jsonl, so it is not a maxtrn run directory. Name a log file in it.")
    if log.exists():
        _Reader(history, scan, name if path.is_dir() else log.name, takes_steps=False).read(log)
    if metrics.exists() or not path.is_dir():
        _Reader(history, scan, name).read(metrics, keep_text=not log.exists())
    config, summary = _json(folder / "config.json"), _json(folder / "summary.json")
    train, hardware = (
        part if isinstance(part, dict) else {} for part in (config.get("train"), summary.get("hardware"))
    )
    if not summary and (path.is_dir() or train.get("budget_seconds")):
        history.unfinished = f"{folder} has no summary.json, which a run writes as it ends."
    stated = {**hardware, "steps": summary.get("steps") or (not train.get("budget_seconds") and train.get("steps"))}
    found = {key: float(value) for key, value in stated.items() if value and isinstance(value, int | float)}
    history.notes |= {key: found[key] for key in ("steps", "devices") if key in found}
    if peak := found.get("peak_memory_bytes"):
        history.notes["mem_usage_gb"] = peak / 2**30
        history.notes |= {"mem_usage": peak / found["memory_bytes"]} if "memory_bytes" in found else {}


class _Reader:
    """Adds one file to a history."""

    def __init__(self, history: History, scan: Scan, name: str, takes_steps: bool = True) -> None:
        self._history, self._scan, self._name, self._takes_steps = history, scan, name, takes_steps
        self._reached: dict[str, int] = {}  # The last step of each rank.
        self._starting = False  # The trainer has announced a start, and logged no step since.
        self._fields = 0  # Of the last step line.
        self._torn = ""  # Of a step line that breaks off, until a whole one follows.
        self._skipped = 0.0

    def read(self, path: Path, keep_text: bool = True) -> None:
        head: list[str] = []
        tail: collections.deque[str] = collections.deque(maxlen=_TAIL)
        count, sampling = 0, None
        for count, (line, ended) in enumerate(read_lines(path), 1):
            (head if count <= _HEAD else tail).append(line[:_WIDTH])
            rank, text = split_rank(line)
            node = f"{self._name} ({rank})" if rank else self._name
            # What `maxtrn train` prints last is the model's own prose or code, which may say anything.
            if text == "Sample:" and "maxtrn" in self._history.notes:
                sampling = rank
            elif text.startswith("Run directory: "):
                sampling = None
            if rank != sampling:
                self._scan.look(text, node, count)
                self._take(text, ended, node, count)
        self._history.unfinished = self._history.unfinished or self._torn
        if keep_text:
            gap = [f"[{count - _HEAD - _TAIL:,} lines left out]"] * (count > _HEAD + _TAIL)
            self._history.logs.append(Log(self._name, "\n".join([*head, *gap, *tail]), str(path)))

    def _take(self, text: str, ended: bool, node: str, count: int) -> None:
        history = self._history
        row = self._parse(text.lstrip()) if self._takes_steps else None
        if row is None:
            if self._takes_steps and text.startswith('{"step"') and ('"loss"' in text or text[-1] != "}"):
                history.unfinished = _BROKEN.format(count, self._name)
            for name, value in notes_in(text):
                self._note(name, value, node)
            return
        step = (history.last_step or 0) if row.step is None else row.step
        if "loss" in row.values or "val_loss" not in row.values:
            fields = text.count(":")
            if fields < self._fields and not text.endswith("}") and not (ended and "loss" in text):
                if step > history.last_steps[self._name]:
                    self._torn = _BROKEN.format(count, self._name)
                return
            self._fields, self._torn = fields, ""
            self._advance(step, row, node)
        self._record(step, row, node)

    def _parse(self, text: str) -> Row | None:
        history = self._history
        if history.format:
            row = PARSERS[history.format](text) or (maxtext_validation(text) if history.format == "maxtext" else None)
            if row:
                return row
        for name, parse in PARSERS.items():
            if name != history.format and (row := parse(text)):
                if history.format:
                    both = f"{TITLES[history.format]} and of {TITLES[name]}"
                    raise InputError(f"{self._name} mixes the steps of {both}. Give each run a log of its own.")
                history.format = name
                return row
        return None

    def _note(self, name: str, value: float, node: str) -> None:
        notes = self._history.notes
        if name == "start":
            self._starting |= node in self._reached
            for stale in _OF_ONE_START if self._reached or not self._takes_steps else ():
                notes.pop(stale, None)
        if name == "skipped":
            self._not_finite(f"Step {value:,.0f} was skipped on {node}, as its loss or gradients were not finite.")
        elif not math.isfinite(value):
            self._not_finite(f"{node} reports {name} as {value}.")
        notes[name] = max(value, notes.get(name, 0)) if name in ("load_seconds", "mem_usage_gb") else value

    def _advance(self, step: int, row: Row, node: str) -> None:
        """A step that is not new is another rank's report of it, or else the job has gone back to a checkpoint."""
        history = self._history
        if self._reached and step <= history.last_steps[self._name]:
            loss, known = row.values.get("loss"), history.series.get("loss", Series()).at(step)
            differs = loss is not None and repr(loss) != repr(known)
            if self._starting or (differs and step < self._reached.get(node, step)):
                history.restarts += 1
                self._reached.clear()
                del history.last_steps[self._name]
                for series in history.series.values():
                    series.forget_from(step)
        elif self._starting:
            history.restarts += 1
        self._starting, self._reached[node] = False, step
        history.last_steps[self._name] = max(step, history.last_steps.get(self._name, step))
        history.first_step = step if history.first_step is None else min(step, history.first_step)
        if row.total:
            history.notes["steps"] = row.total

    def _record(self, step: int, row: Row, node: str) -> None:
        series, values = self._history.series, row.values
        if row.lost_loss and "loss" in series:
            values["loss"] = math.nan
        skipped = values.pop("skipped_steps", self._skipped)
        if bad := [name for name in _MUST_BE_FINITE if not math.isfinite(values.get(name, 0))]:
            self._not_finite(f"At step {step:,}, {bad[0]} is {values[bad[0]]} on {node}.")
        elif row.not_finite or skipped > self._skipped:
            self._not_finite(f"By step {step:,}, {node} counts a step that was not finite.")
        self._skipped = skipped
        for name, value in values.items():
            if name not in series and len(series) < _MOST_SERIES:
                series[name] = Series()
            if name in series:
                series[name].add(step, value)

    def _not_finite(self, sentence: str) -> None:
        self._history.not_finite += 1
        self._history.first_not_finite = self._history.first_not_finite or sentence
