"""What a report says. `results.json` holds these classes field for field."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

# RECORD is a measurement that no limit judged.
Status = Literal["PASS", "FAIL", "SKIP", "RECORD"]

LOG_BYTES = 256 * 1024


def overall(statuses: Iterable[Status]) -> Status:
    """The status of a group of checks."""
    found = set(statuses)
    order: tuple[Status, ...] = ("FAIL", "PASS", "RECORD")
    return next((status for status in order if status in found), "SKIP")


@dataclass
class Log:
    name: str  # Whose it is, such as a host or a rank.
    text: str
    path: str = ""  # Where the whole of it is.

    @classmethod
    def read(cls, path: Path, name: str = "", size: int = LOG_BYTES) -> "Log":
        """The start and the end of a file of any length, `size` bytes in all."""
        head = size // 4
        try:
            with path.open("rb") as file:
                between = file.seek(0, os.SEEK_END) - size
                file.seek(0)
                data = file.read(head if between > 0 else size)
                if between > 0:
                    file.seek(head + between)
                    data += f"\n[... {between:,} bytes left out ...]\n".encode() + file.read(size - head)
        except OSError as error:
            data = f"[Cannot read this log: {error.strerror or error}]".encode()
        return cls(name or path.name, data.decode("utf-8-sig", errors="replace"), str(path))


@dataclass
class Stage:
    """One step of a suite's lifecycle. A stage that runs for each cell appears once for each."""

    name: str
    status: Status
    start: float | None = None  # Seconds since 1970; None if it never began.
    seconds: float = 0.0
    message: str = ""
    logs: list[Log] = field(default_factory=list)
    cell: str = ""  # The key of the cell that it ran for.

    @property
    def title(self) -> str:
        return f"{self.name}[{self.cell}]" if self.cell else self.name


@dataclass
class Metric:
    """A measurement and its gate."""

    name: str
    actual: float | None  # None if it is missing; NaN and infinities are kept.
    status: Status = "RECORD"
    unit: str = ""
    kind: str = ""  # The threshold's: min, min_tok_s, max, max_ms, within, min_ratio or info.
    limit: float | None = None
    tolerance_pct: float | None = None  # Of `within`.
    reference: str = ""  # Of `min_ratio`: the metric of the same cell that divides this one.
    tier: str = "record"  # Its column in the gate matrix, such as throughput, convergence or stability.
    reason: str = ""  # Why it failed or was skipped.
    better: Literal["higher", "lower", ""] = ""  # For comparisons with a baseline. Left empty, `kind` tells.


@dataclass
class Curve:
    """A value at each step, in order of step. None is a gap; NaN and infinities are kept."""

    steps: Sequence[int]
    values: Sequence[float | None]
    points: int = 0  # How many there were, if these are what thinning kept.


@dataclass
class Cell:
    """One training run: a cell of a suite's sweep, a gated log, or an ordinary run."""

    key: str
    dimensions: dict[str, str] = field(default_factory=dict)  # What sets it apart, such as {"PRECISION": "BF16"}.
    metrics: list[Metric] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)  # Named as in metrics.jsonl.
    config: dict[str, Any] = field(default_factory=dict)  # Nested or flat; the page shows where cells differ.
    message: str = ""
    logs: list[Log] = field(default_factory=list)  # Those that belong to no stage.


@dataclass
class Node:
    """One host and what the probes measured on it."""

    name: str
    metrics: list[Metric] = field(default_factory=list)
    flag: str = ""  # What is the matter with it, in a word: slow, wrong or unreachable. Any flag fails the verdict.
    reason: str = ""
    facts: dict[str, str] = field(default_factory=dict)  # Such as its devices, or the digest of what it computed.


@dataclass
class RunCard:
    """What ran, and on what. With no suite, the report is of ordinary runs and has no verdict."""

    suite: str = ""
    engine: str = ""
    workload: str = ""
    image: str = ""
    hosts: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # Shown under the verdict.
    facts: dict[str, str] = field(default_factory=dict)  # Further rows, such as the command and the config file.


@dataclass(frozen=True)
class Check:
    """A row of the JUnit file: a stage, a node, or a metric of a cell or a node."""

    group: Literal["stage", "cell", "node"]
    owner: str
    name: str
    status: Status
    message: str
    source: Stage | Metric | Node = field(repr=False)


@dataclass
class Results:
    card: RunCard = field(default_factory=RunCard)
    stages: list[Stage] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    def checks(self) -> Iterator[Check]:
        for node in self.nodes:
            if node.flag:
                yield Check("node", node.name, node.flag, "FAIL", node.reason, node)
            for metric in node.metrics:
                yield Check("node", node.name, metric.name, metric.status, metric.reason, metric)
        for stage in self.stages:
            yield Check("stage", stage.cell, stage.name, stage.status, stage.message, stage)
        for cell in self.cells:
            for metric in cell.metrics:
                yield Check("cell", cell.key, metric.name, metric.status, metric.reason, metric)

    @property
    def verdict(self) -> Status:
        """FAIL if anything failed, else PASS if anything passed. It is derived, so it cannot contradict a row."""
        return overall(check.status for check in self.checks())
