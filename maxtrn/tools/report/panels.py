"""What each panel of the page shows, worked out so that the templates only lay it out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from maxtrn.tools.report.differences import compared
from maxtrn.tools.report.gauges import Bar, Gauge, bars, better
from maxtrn.tools.report.results import Cell, Check, Metric, Node, Results, Stage, Status, overall
from maxtrn.tools.report.text import one_line

_LONG_KEY = 32  # Characters. A longer key gives way to the dimensions that set its cell apart.
_MOST_BARS = 2000
_MOST_FILTERS, _MOST_CHOICES = 6, 40
_MOST_SETTINGS, _SETTINGS_CHARACTERS = 20_000, 600_000
_STAGES = "stages"
_TIER_PLACES = {_STAGES: 0, "throughput": 1, "convergence": 2, "stability": 3, "record": 5}


def _place(tier: str) -> int:
    return _TIER_PLACES.get(tier, 4)


def gauges_of(metrics: Sequence[Metric]) -> list[Gauge]:
    return [Gauge.of(metric, metrics) for metric in metrics]


@dataclass
class Entry:
    """A cell, with its place on the page."""

    index: int
    cell: Cell
    label: str
    varied: dict[str, str]  # Its dimensions that not all cells share.
    gauges: list[Gauge]
    tiers: dict[str, list[tuple[str, Status]]]  # The name and status of each check.

    @property
    def status(self) -> Status:
        return overall(status for checks in self.tiers.values() for _, status in checks)

    @property
    def failing(self) -> list[str]:
        return [tier for tier, checks in self.tiers.items() if any(status == "FAIL" for _, status in checks)]

    @property
    def note(self) -> str:
        """What its label leaves unsaid."""
        words = (f"{key}={value}" for key, value in self.varied.items())
        return ", ".join(word for word in words if word not in self.label)

    def gauge(self, name: str) -> Gauge | None:
        return next((gauge for gauge in self.gauges if gauge.metric.name == name), None)


def choices(cells: Sequence[Cell]) -> dict[str, list[str]]:
    """The values of each dimension that has more than one."""
    found: dict[str, dict[str, None]] = {}
    for cell in cells:
        for key, value in cell.dimensions.items():
            found.setdefault(key, {})[str(value)] = None
    return {key: list(values) for key, values in found.items() if len(values) > 1}


def filters(cells: Sequence[Cell]) -> dict[str, list[str]]:
    few = [(key, values) for key, values in choices(cells).items() if len(values) <= _MOST_CHOICES]
    return dict(few[:_MOST_FILTERS])


def having(cells: Sequence[Entry], key: str, value: str) -> list[int]:
    return [entry.index for entry in cells if entry.varied.get(key) == value]


def failing_in(cells: Sequence[Entry], tier: str) -> list[int]:
    return [entry.index for entry in cells if tier in entry.failing]


def entries(results: Results) -> list[Entry]:
    keys, found = choices(results.cells), []
    for index, cell in enumerate(results.cells):
        tiers: dict[str, list[tuple[str, Status]]] = {}
        if stages := [(stage.name, stage.status) for stage in results.stages if stage.cell == cell.key]:
            tiers[_STAGES] = stages
        for metric in cell.metrics:
            tiers.setdefault(metric.tier, []).append((metric.name, metric.status))
        varied = {key: str(value) for key, value in cell.dimensions.items() if key in keys}
        gauges = sorted(gauges_of(cell.metrics), key=lambda gauge: _place(gauge.metric.tier))
        found.append(Entry(index, cell, cell.key, varied, gauges, tiers))
    short = [", ".join(f"{key}={value}" for key, value in entry.varied.items()) for entry in found]
    if results.card.suite and all(short) and len(set(short)) == len(short):
        for entry, label in zip(found, short, strict=True):
            entry.label = label if max(_LONG_KEY, len(label)) < len(entry.label) else entry.label
    return found


def tiers(cells: Sequence[Entry]) -> list[str]:
    """The gate matrix's columns."""
    found = dict.fromkeys(tier for entry in cells for tier in entry.tiers)
    return sorted(found, key=_place)


def columns(owners: Iterable[Cell | Node]) -> dict[str, Metric]:
    """The first metric of each name."""
    found: dict[str, Metric] = {}
    for owner in owners:
        for metric in owner.metrics:
            found.setdefault(metric.name, metric)
    return found


@dataclass(frozen=True)
class Comparison:
    """One metric across the cells."""

    metric: Metric
    rows: list[tuple[Entry, Gauge, Bar]]

    @property
    def better(self) -> str:
        return better(self.metric)


def comparisons(cells: Sequence[Entry]) -> list[Comparison]:
    """Those that were judged come first. One on which the cells agree is left out."""
    found = []
    for name, metric in columns(entry.cell for entry in cells).items():
        pairs = [(entry, gauge) for entry in cells if (gauge := entry.gauge(name))]
        values = {gauge.value for _, gauge in pairs}
        if len(values) > 1 and any(values):
            drawn = bars([gauge for _, gauge in pairs])
            found.append(Comparison(metric, [(*pair, bar) for pair, bar in zip(pairs, drawn, strict=True)]))
    found.sort(key=lambda chart: (chart.metric.status == "RECORD", _place(chart.metric.tier)))
    return found[: _MOST_BARS // max(1, len(cells))]


def timeline(stages: Sequence[Stage]) -> tuple[list[Bar], float]:
    """A bar for each stage, and the seconds that they span. One with no start follows the one before."""
    first = min((stage.start for stage in stages if stage.start and math.isfinite(stage.start)), default=0.0)
    spans, end = [], 0.0
    for stage in stages:
        start = stage.start - first if stage.start and math.isfinite(stage.start) else end
        spans.append((start, end := start + (stage.seconds if 0 < stage.seconds < math.inf else 0.0)))
    total = max((end for _, end in spans), default=0.0)
    scale = 99.4 / total if total else 0.0  # The rest lets the last, shortest stage be seen.
    return [Bar(round(start * scale, 2), round(max((end - start) * scale, 0.6), 2), []) for start, end in spans], total


@dataclass(frozen=True)
class Failure:
    target: str  # The id of the element that has the details.
    title: str
    message: str


def _why(check: Check) -> str:
    if check.message or not isinstance(check.source, Metric):
        return one_line(check.message)
    gauge = Gauge.of(check.source)
    return f"{gauge.actual} {check.source.unit}".strip() + f", expected {gauge.expected}" * bool(gauge.expected)


def failures(results: Results, cells: Sequence[Entry]) -> list[Failure]:
    """Faulty nodes first, and the probes that gave them away last. A stage that only repeats its gates is left out."""
    labels = {entry.cell.key: entry.label for entry in cells}
    targets = {id(stage): f"stage-{index}" for index, stage in enumerate(results.stages)}
    targets |= {id(metric): f"cell-{entry.index}" for entry in cells for metric in entry.cell.metrics}
    failed, found = [check for check in results.checks() if check.status == "FAIL"], []
    said = {line for check in failed if check.group == "cell" for line in check.message.splitlines()}
    failed = [it for it in failed if not (it.group == "stage" and it.message and said >= {*it.message.splitlines()})]
    for check in sorted(failed, key=lambda check: (not isinstance(check.source, Node), check.group == "node")):
        if isinstance(check.source, Node):
            found.append(Failure("nodes", f"{check.owner} is {check.name}", one_line(check.message)))
        else:
            title = " · ".join(filter(None, [check.name, labels.get(check.owner, check.owner)]))
            found.append(Failure(targets.get(id(check.source), "nodes"), title, _why(check)))
    return found


@dataclass(frozen=True)
class Settings:
    cells: list[Entry]  # Those that have a config.
    differing: dict[str, list[str]]
    shared: dict[str, str]
    left_out: int  # Keys that differ, and for which there is no room.
    length: int  # Characters that a value may take.


def settings(cells: Sequence[Entry]) -> Settings:
    known = [entry for entry in cells if entry.cell.config]
    differing, shared = compared([entry.cell.config for entry in known])
    shown = dict(list(differing.items())[: _MOST_SETTINGS // max(1, len(known))])
    length = _SETTINGS_CHARACTERS // max(1, len(shown) * len(known) + len(shared))
    return Settings(known, shown, shared, len(differing) - len(shown), max(length, 30))
