"""Measures each rank's compute, communication and their overlap in profiler traces, and gates them as Aorta does."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from maxtrn.errors import InputError
from maxtrn.tools.report.results import Cell, Metric, Node
from maxtrn.tools.validate.gates.metrics import AORTA_METRICS
from maxtrn.tools.validate.gates.thresholds import CellThresholds, apply_thresholds
from maxtrn.tools.validate.parsing import intervals
from maxtrn.tools.validate.parsing.reading import Paths, paths_by_name
from maxtrn.tools.validate.parsing.traces import Timeline, Trace, read_trace

_RANK_IN_PATH = re.compile(r"rank[-_]?(\d+)", re.IGNORECASE)
# JAX names a trace after its host, in a folder that is named after the time. This matches all but the host.
_TIME_AND_SUFFIX = re.compile(r"(tensorboard/)?(plugins/)?(profile/)?\d{4}(_\d\d){5}/|(\.pt)?(\.trace)?\.json(\.gz)?$")


@dataclasses.dataclass(frozen=True)
class RankTimes:
    """How one device spent a trace, in milliseconds. Time in which several of its streams were at work counts once."""

    name: str
    total: float  # From its first event to its last.
    compute: float
    communication: float
    overlap: float  # The time in which it both computed and communicated.
    world_size: int = 0  # The number of ranks in the job, if the trace says.

    @classmethod
    def from_timeline(cls, name: str, timeline: Timeline, world_size: int = 0) -> "RankTimes":
        microseconds = np.concatenate([timeline.compute, timeline.communication, timeline.copies])
        return cls(
            name,
            total=float(np.ptp(microseconds)) / 1000 if microseconds.size else 0.0,
            compute=intervals.length(timeline.compute) / 1000,
            communication=intervals.length(timeline.communication) / 1000,
            overlap=intervals.length(intervals.intersection(timeline.compute, timeline.communication)) / 1000,
            world_size=world_size,
        )

    @property
    def exposed_communication(self) -> float:
        """The communication that no compute hides."""
        return self.communication - self.overlap

    def metrics(self) -> dict[str, float]:
        return {
            "aorta.avg_iteration_ms": self.total,
            "aorta.compute_ratio": self.compute / self.total,
            "aorta.overlap_ratio": self.overlap / self.communication if self.communication else 0.0,
            "aorta.compute_ms": self.compute,
            "aorta.communication_ms": self.communication,
            "aorta.exposed_communication_ms": self.exposed_communication,
        }


def read_ranks(source: Paths) -> list[RankTimes]:
    """Returns the times of every device in a trace, in a folder of them, or in several by the name of their node.

    If a rank was traced more than once, its last trace counts.
    """
    paths = paths_by_name(source)
    by_process: dict[str, list[RankTimes]] = {}
    for node, path in paths.items():
        for file, relative_path in _json_files(path):
            trace = read_trace(file)
            if not trace:
                continue
            process = _process_name(trace, relative_path)
            if len(paths) > 1:
                process = f"{node} {process}"
            devices = []
            for device, timeline in trace.devices.items():
                name = f"{process}, {device}" if len(trace.devices) > 1 else process
                devices.append(RankTimes.from_timeline(name, timeline, trace.world_size or 0))
            by_process[process] = [device for device in devices if device.total]
            if not by_process[process]:
                raise InputError(f"{file} has no operation of any device. Profile steps that run, with their devices.")
    if not by_process:
        where = ", ".join(map(str, paths.values()))
        raise InputError(
            f"{where} holds no Chrome trace. Give the .json or .json.gz files of a profiler, or their folder."
        )
    ranks = [rank for devices in by_process.values() for rank in devices]
    return sorted(ranks, key=lambda rank: _natural_order(rank.name))


def gate_traces(
    key: str, ranks: Sequence[RankTimes], thresholds: CellThresholds, enforce: bool = True, expected_ranks: int = 0
) -> tuple[Cell, list[Node]]:
    """Applies `thresholds` to the means over `ranks`. Returns that cell, and a node with each rank's own figures."""
    rank_metrics = [rank.metrics() for rank in ranks]
    actuals = {name: statistics.mean(metrics[name] for metrics in rank_metrics) for name in rank_metrics[0]}
    actuals["aorta.time_variance_ratio"] = _relative_spread([rank.total for rank in ranks])
    # Collectives make all ranks end together, so a slow one stands out only by its time in compute.
    actuals["aorta.compute_variance_ratio"] = _relative_spread([rank.compute for rank in ranks])
    gates = apply_thresholds(actuals, thresholds, AORTA_METRICS, enforce)
    slowest = {
        "aorta.time_variance_ratio": max(ranks, key=lambda rank: rank.total),
        "aorta.compute_variance_ratio": max(ranks, key=lambda rank: rank.compute),
    }
    for gate in gates:
        if gate.reason and gate.name in slowest:
            gate.reason += f" The slowest is {slowest[gate.name].name}."
    all_traced = _check_rank_count(len(ranks), expected_ranks or max(rank.world_size for rank in ranks))
    nodes = [Node(rank.name, apply_thresholds(rank.metrics(), {}, AORTA_METRICS)) for rank in ranks]
    return Cell(key, metrics=[all_traced, *gates]), nodes


def _check_rank_count(traced: int, expected: int) -> Metric:
    if not expected:
        return Metric("ranks_traced", traced, "RECORD", "ranks", tier="stability")
    gate = Metric("ranks_traced", traced, "PASS", "ranks", "min", expected, tier="stability")
    if traced < expected:
        gate.status = "FAIL"
        gate.reason = f"Only {traced} of {expected} ranks left a trace."
    return gate


def _relative_spread(values: Sequence[float]) -> float:
    """Returns the sample standard deviation over the mean."""
    return statistics.stdev(values) / statistics.mean(values) if len(values) > 1 and any(values) else 0.0


def _natural_order(text: str) -> list[str]:
    """Returns a sort key by which step 10 comes after step 9."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _json_files(path: Path) -> Iterator[tuple[Path, str]]:
    """Yields each file that may be a trace, with the part of its path that may name a rank."""
    if not path.is_dir():
        yield path, path.name
        return
    for file in sorted(path.rglob("*.json*"), key=lambda file: _natural_order(str(file))):
        is_ignored = file.name.startswith(("perfetto_", "."))  # JAX writes the same events again for Perfetto.
        if file.name.endswith((".json", ".json.gz")) and file.is_file() and not is_ignored:
            yield file, str(file.relative_to(path))


def _process_name(trace: Trace, relative_path: str) -> str:
    """Names the process that wrote a trace: by the rank in the trace, the rank in its path, or else its host."""
    if trace.rank is not None:
        return f"rank {trace.rank}"
    if ranks_in_path := _RANK_IN_PATH.findall(relative_path):
        return f"rank {int(ranks_in_path[-1])}"
    return _TIME_AND_SUFFIX.sub("", relative_path)
