"""When each device computed and communicated, from the Chrome trace of PyTorch's profiler or JAX's."""

import array
import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.text_files import open_bytes
from maxtrn.tools.validate.gates import intervals

_LIBRARY = re.compile(r"nccl|rccl|msccl", re.IGNORECASE)
# XLA names an operation after its opcode, or after the JAX primitive that it came from.
_COLLECTIVE = re.compile(
    r"(ragged[-_])?(all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective[-_]|p(sum|max|min|permute|broadcast)"
    r"|(p?send|p?recv)\b)(?!.*fusion)"
)
_CONTAINER = re.compile(r"(while|cond|conditional|call|closed_call)(\.|$)")  # Their bodies have events of their own.
_JAX_MOST_EVENTS = 1_000_000


def _spans() -> array.array:
    return array.array("d")


@dataclasses.dataclass
class Timeline:
    """One device's events: starts and ends by turns, in microseconds."""

    compute: Any = dataclasses.field(default_factory=_spans)
    communication: Any = dataclasses.field(default_factory=_spans)
    copies: Any = dataclasses.field(default_factory=_spans)

    def add(self, kind: str | None, start: float, end: float) -> None:
        if kind:
            getattr(self, kind).extend((start, end))


@dataclasses.dataclass
class Trace:
    devices: dict[str, Timeline]
    rank: int | None = None
    world_size: int | None = None


@functools.lru_cache(maxsize=4096)
def _kernel_kind(name: str) -> str:
    if _LIBRARY.search(name):
        return "communication"
    return "copies" if name.lower().startswith(("memcpy", "memset")) else "compute"


@functools.lru_cache(maxsize=4096)
def _operation_kind(name: str) -> str | None:
    return None if _CONTAINER.match(name) else "communication" if _COLLECTIVE.match(name) else "compute"


class _Events:
    """Sorts events as they stream by. Only at the end is it known which kind of trace this is."""

    def __init__(self) -> None:
        self.count = 0
        self._names: dict[tuple[Any, Any], str] = {}  # Of threads, and with None for a thread, of processes.
        self._gpus: dict[Any, Timeline] = collections.defaultdict(Timeline)
        self._torch_threads: dict[Any, Timeline] = collections.defaultdict(Timeline)
        self._kernels: dict[Any, Timeline] = collections.defaultdict(Timeline)
        self._operations: dict[Any, Timeline] = collections.defaultdict(Timeline)
        self._thunks: dict[str, list[tuple[float, float, Any, Any]]] = collections.defaultdict(list)

    def add(self, event: dict[str, Any]) -> None:
        name, details, thread = str(event.get("name")), event.get("args") or {}, (event.get("pid"), event.get("tid"))
        if event.get("ph") == "M" and name in ("process_name", "thread_name"):
            self._names[thread if name == "thread_name" else (thread[0], None)] = str(details.get("name"))
        if event.get("ph") != "X":
            return
        self.count += 1
        start, category = float(event["ts"]), str(event.get("cat", "")).lower()
        end = start + float(event.get("dur", 0))
        if not math.isfinite(end):
            raise ValueError(f"an event ends at {end}")
        if category in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            self._gpus[thread[0]].add(_kernel_kind(name) if category == "kernel" else "copies", start, end)
        elif category:
            # Other operators enclose these, and with them the waits for other ranks.
            kind = "communication" if name.startswith(("gloo:", "mpi:")) else "compute" * name.startswith("aten::")
            self._torch_threads[thread].add(kind, start, end)
        elif name.startswith("end: "):
            self._thunks[name.removeprefix("end: ")].append((start, start, thread, None))
        else:
            self._kernels[thread].add(_kernel_kind(name), start, end)
            self._operations[thread].add(_operation_kind(name), start, end)
            if "hlo_op" in details:
                self._thunks[name].append((start, end, thread, details.get("device_ordinal", 0)))

    def devices(self) -> dict[str, Timeline]:
        gpus = {f"GPU {index}": timeline for index, timeline in self._gpus.items()}
        return (
            gpus
            or self._xla_devices(self._kernels, "Stream")
            or self._xla_devices(self._operations, "XLA Ops")
            or self._xla_cpus()
            or self._torch_cpu()
        )

    def _xla_devices(self, threads: dict[Any, Timeline], line: str) -> dict[str, Timeline]:
        """A device's other lines, such as its modules and steps, say the same again more coarsely."""
        devices: dict[str, Timeline] = {}
        for thread, timeline in threads.items():
            process = self._names.get((thread[0], None), "")
            if "/device:" in process and self._names.get(thread, "").startswith(line):
                device = devices.setdefault(process.partition("/device:")[2], Timeline())
                for kind, spans in vars(timeline).items():
                    getattr(device, kind).extend(spans)
        return devices

    def _xla_cpus(self) -> dict[str, Timeline]:
        """An operation that is handed to other threads outlasts its event, until a mark that names no device."""
        if any("/device:" in name for name in self._names.values()):
            return {}  # The host's operations only launch the accelerator's.
        devices: dict[str, Timeline] = collections.defaultdict(Timeline)
        for name, events in self._thunks.items():
            kind, waiting = _operation_kind(name), list[tuple[float, Any, Timeline]]()
            for start, end, thread, device in sorted(events, key=lambda event: event[0]):
                if device is not None:
                    waiting.append((start, thread, devices[f"CPU {device}"]))
                    waiting[-1][2].add(kind, start, end)
                    del waiting[:-1024]  # Some releases leave no marks.
                elif waiting:
                    index = next((index for index, each in enumerate(waiting) if each[1] == thread), 0)
                    began, _, timeline = waiting.pop(index)
                    timeline.add(kind, began, end)
        return dict(devices)

    def _torch_cpu(self) -> dict[str, Timeline]:
        threads = [thread for thread in self._torch_threads.values() if thread.compute or thread.communication]
        if not threads:
            return {}
        # What a collective copies or adds on its own thread is part of it.
        compute = np.concatenate([intervals.difference(thread.compute, thread.communication) for thread in threads])
        return {"CPU": Timeline(compute.ravel(), np.concatenate([thread.communication for thread in threads]))}


@contextlib.contextmanager
def _json_stream(path: Path) -> Iterator[Any]:
    with open_bytes(path) as stream:
        stream.read(3 * stream.peek(3).startswith(b"\xef\xbb\xbf"))
        try:
            yield stream
        except (ijson.JSONError, ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"
            raise InputError(f"{path} is not a whole profiler trace ({reason}). Profile or copy it again.") from None


def _header(path: Path) -> tuple[str | None, dict[str, int]]:
    """Where the events are, if this is a trace at all, and what PyTorch writes before them about the job."""
    job: dict[str, int] = {}
    with _json_stream(path) as stream:
        for place, kind, value in ijson.parse(stream, use_float=True):
            if kind == "start_array" and place in ("", "traceEvents"):
                return f"{place}.item".lstrip("."), job
            if place in ("distributedInfo.rank", "distributedInfo.world_size"):
                job[place.partition(".")[2]] = int(value)
    return None, job


def read_trace(path: Path) -> Trace | None:
    """None for JSON that is no trace. The file is streamed, since a few steps can take gigabytes."""
    place, job = _header(path)
    if place is None:
        return None
    events = _Events()
    with _json_stream(path) as stream:
        for event in ijson.items(stream, place, use_float=True):
            if isinstance(event, dict):
                events.add(event)
    if events.count == _JAX_MOST_EVENTS:
        raise InputError(
            f"{path} stops at the {_JAX_MOST_EVENTS:,} events that JAX's profiler keeps. Profile fewer steps, "
            "or raise TF_PROFILER_TRACE_VIEWER_MAX_EVENTS."
        )
    return Trace(events.devices(), **job) if events.count or place != "item" else None
