"""The data of a report: stages, training runs, hosts, and the metrics measured on them.

`results.json` holds these classes field for field, so renaming a field changes a stored format.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from maxtrn.tools.report.text import from_next_line

# RECORD is the status of a measurement that has no limit to be judged by.
Status = Literal["PASS", "FAIL", "SKIP", "RECORD"]

LOG_BYTES = 256 * 1024


def overall(statuses: Iterable[Status]) -> Status:
    """Returns the status of a group of checks: the first of FAIL, PASS and RECORD that any has, or else SKIP."""
    found = set(statuses)
    precedence: tuple[Status, ...] = ("FAIL", "PASS", "RECORD")
    return next((status for status in precedence if status in found), "SKIP")


@dataclass
class Log:
    """The text of a log, which may have had its middle cut out."""

    name: str  # Whose it is, such as a host or a rank.
    text: str
    path: str = ""  # Where the whole file is.

    @classmethod
    def read(cls, path: Path, name: str = "", size: int = LOG_BYTES) -> "Log":
        """Reads at most `size` bytes of a file, from its two ends. If it cannot be read, the text says why."""
        head = size // 4
        try:
            with path.open("rb") as file:
                excess = file.seek(0, os.SEEK_END) - size
                file.seek(0)
                if excess <= 0:
                    data = file.read(size)
                else:
                    data = file.read(head) + f"\n[... {excess:,} bytes left out ...]\n".encode()
                    file.seek(head + excess)
                    data += from_next_line(file.read(size - head).decode(errors="replace")).encode()
        except OSError as error:
            data = f"[Cannot read this log: {error.strerror or error}]".encode()
        return cls(name or path.name, data.decode("utf-8-sig", errors="replace"), str(path))


@dataclass
class Stage:
    """One step of a validation suite, such as `smoke`. A stage that runs for each cell appears once for each."""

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
    """A measurement, the limit that it was judged by, and whether it passed."""

    name: str
    actual: float | None  # None if it is missing; NaN and infinities are kept.
    status: Status = "RECORD"
    unit: str = ""
    kind: str = ""  # The kind of limit: min, min_tok_s, max, max_ms, within, min_ratio or info.
    limit: float | None = None
    tolerance_pct: float | None = None  # For `within`: how far from `limit` the value may be.
    reference: str = ""  # For `min_ratio`: the metric of the same cell that this one is divided by.
    tier: str = "record"  # Its column in the gate matrix, such as throughput, convergence or stability.
    reason: str = ""  # Why it failed or was skipped.
    better: Literal["higher", "lower", ""] = ""  # For comparisons. If it is empty, `kind` decides.


@dataclass
class Curve:
    """A value at each step, in order of step. None is a gap; NaN and infinities are kept."""

    steps: Sequence[int]
    values: Sequence[float | None]
    points: int = 0  # How many points there were before downsampling, or 0 if these are all of them.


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
    """One host, and what a validation's probes measured on it."""

    name: str
    metrics: list[Metric] = field(default_factory=list)
    flag: str = ""  # Its fault in one word, such as slow, wrong or unreachable. Any flag fails the verdict.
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
    """Anything that has a status: a stage, a faulty node, or a metric of a cell or a node."""

    group: Literal["stage", "cell", "node"]
    owner: str  # The key of its cell or the name of its node, if it has one.
    name: str
    status: Status
    message: str
    source: Stage | Metric | Node = field(repr=False)


@dataclass
class Results:
    """All that one report shows. Ordinary runs have only `cells`, and a validation also has `stages` and `nodes`."""

    card: RunCard = field(default_factory=RunCard)
    stages: list[Stage] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    def checks(self) -> Iterator[Check]:
        """Yields the checks of the nodes, then the stages, and then the cells."""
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
        """The overall status of the checks. It is derived from them, so it cannot contradict one."""
        return overall(check.status for check in self.checks())
