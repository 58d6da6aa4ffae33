"""Compute, communication, their overlap and the spread between ranks."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from maxtrn.errors import InputError
from maxtrn.tools.report.results import Cell, Metric, Node
from maxtrn.tools.validate.gates import intervals
from maxtrn.tools.validate.gates.metrics import AORTA
from maxtrn.tools.validate.gates.reading import Source, by_name
from maxtrn.tools.validate.gates.thresholds import Specs, judge
from maxtrn.tools.validate.gates.traces import Timeline, read_trace

_RANK = re.compile(r"rank[-_]?(\d+)", re.IGNORECASE)
# JAX names a trace after its host, in a folder named after the time.
_NOT_OF_THE_RANK = re.compile(r"(tensorboard/)?(plugins/)?(profile/)?\d{4}(_\d\d){5}/|(\.pt)?(\.trace)?\.json(\.gz)?$")


@dataclasses.dataclass(frozen=True)
class Rank:
    """One device's milliseconds. Time in which several of its streams were at work counts once."""

    name: str
    total: float  # From its first event to its last.
    compute: float
    communication: float
    overlap: float
    world_size: int = 0

    @classmethod
    def of(cls, name: str, timeline: Timeline, world_size: int = 0) -> "Rank":
        compute, communication = timeline.compute, timeline.communication
        times = np.concatenate([compute, communication, timeline.copies])
        spans = (compute, communication, intervals.intersection(compute, communication))
        busy, talking, both = (intervals.length(each) / 1000 for each in spans)
        return cls(name, float(np.ptp(times)) / 1000 if times.size else 0.0, busy, talking, both, world_size)

    def metrics(self) -> dict[str, float]:
        return {
            "aorta.avg_iteration_ms": self.total,
            "aorta.compute_ratio": self.compute / self.total,
            "aorta.overlap_ratio": self.overlap / self.communication if self.communication else 0.0,
            "aorta.compute_ms": self.compute,
            "aorta.communication_ms": self.communication,
            "aorta.exposed_communication_ms": self.communication - self.overlap,
        }


def _in_order(text: str) -> list[str]:
    """So that step 10 comes after step 9."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _files(path: Path) -> Iterator[tuple[Path, str]]:
    """Each file that may be a trace, with the part of its path that may name a rank."""
    if not path.is_dir():
        yield path, path.name
        return
    for file in sorted(path.rglob("*.json*"), key=lambda file: _in_order(str(file))):
        # JAX writes the same events again for Perfetto.
        if (
            file.name.endswith((".json", ".json.gz"))
            and file.is_file()
            and not file.name.startswith(("perfetto_", "."))
        ):
            yield file, str(file.relative_to(path))


def read_ranks(source: Source) -> list[Rank]:
    """`source` is a trace or a folder of them, or several by the name of their node. A rank's last capture counts."""
    paths, ranks = by_name(source), {}
    for node, path in paths.items():
        for file, tail in _files(path):
            if not (trace := read_trace(file)):
                continue
            named = _RANK.findall(tail)
            index = trace.rank if trace.rank is not None else int(named[-1]) if named else None
            owner = _NOT_OF_THE_RANK.sub("", tail)
            owner = f"{node} " * (len(paths) > 1) + (owner if index is None else f"rank {index}")
            several = len(trace.devices) > 1
            found = [
                Rank.of(f"{owner}, {device}" if several else owner, timeline, trace.world_size or 0)
                for device, timeline in trace.devices.items()
            ]
            if not any(rank.total for rank in found):
                raise InputError(f"{file} has no operation of any device. Profile steps that run, with their devices.")
            ranks[owner] = [rank for rank in found if rank.total]
    if not ranks:
        where = ", ".join(map(str, paths.values()))
        raise InputError(
            f"{where} holds no Chrome trace. Give the .json or .json.gz files of a profiler, or their folder."
        )
    return sorted((rank for found in ranks.values() for rank in found), key=lambda rank: _in_order(rank.name))


def _spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / statistics.mean(values) if len(values) > 1 and any(values) else 0.0


def gate_traces(
    key: str, ranks: Sequence[Rank], specs: Specs, enforce: bool = True, expected_ranks: int = 0
) -> tuple[Cell, list[Node]]:
    """The means over `ranks` with their verdicts, and each rank's own figures."""
    each = [rank.metrics() for rank in ranks]
    actuals = {name: statistics.mean(metrics[name] for metrics in each) for name in each[0]}
    actuals["aorta.time_variance_ratio"] = _spread([rank.total for rank in ranks])
    # Collectives make all ranks end together, so a slow one stands out only by its time in compute.
    actuals["aorta.compute_variance_ratio"] = _spread([rank.compute for rank in ranks])
    rows = judge(actuals, specs, AORTA, enforce)
    slowest = {
        "aorta.time_variance_ratio": max(ranks, key=lambda rank: rank.total),
        "aorta.compute_variance_ratio": max(ranks, key=lambda rank: rank.compute),
    }
    for row in rows:
        if row.reason and row.name in slowest:
            row.reason += f" The slowest is {slowest[row.name].name}."
    wanted = expected_ranks or max(rank.world_size for rank in ranks)
    traced = Metric("ranks_traced", len(ranks), "RECORD", "ranks", tier="stability")
    if wanted:
        traced.kind, traced.limit, traced.status = "min", wanted, "PASS"
    if len(ranks) < wanted:
        traced.status, traced.reason = "FAIL", f"Only {len(ranks)} of {wanted} ranks left a trace."
    nodes = [Node(rank.name, judge(metrics, {}, AORTA)) for rank, metrics in zip(ranks, each, strict=True)]
    return Cell(key, metrics=[traced, *rows]), nodes
