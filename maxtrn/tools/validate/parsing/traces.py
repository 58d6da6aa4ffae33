"""Finds when each device computed and communicated, in the Chrome trace of PyTorch's profiler or of JAX's."""

import array
import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

import ijson
import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject
from maxtrn.storage.text_files import open_text
from maxtrn.tools.validate.parsing import intervals

Activity = Literal["compute", "communication", "copies"]

_COLLECTIVE_LIBRARY = re.compile(r"nccl|rccl|msccl", re.IGNORECASE)
# XLA names an operation after its opcode, or after the JAX primitive that it came from.
_COLLECTIVE_OPERATION = re.compile(
    r"(ragged[-_])?(all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective[-_]|p(sum|max|min|permute|broadcast)"
    r"|(p?send|p?recv)\b)(?!.*fusion)"
)
_CONTROL_FLOW = re.compile(r"(while|cond|conditional|call|closed_call)(\.|$)")  # Their bodies have events of their own.
_JAX_MAX_EVENTS = 1_000_000
_MAX_AWAITING_END = 1024  # Some releases of XLA write no end marks, so the operations that wait for one would pile up.


class Timeline:
    """One device's events. Each array holds starts and ends by turns, in microseconds."""

    def __init__(self) -> None:
        self.compute = array.array("d")
        self.communication = array.array("d")
        self.copies = array.array("d")

    def add(self, activity: Activity | None, start: float, end: float) -> None:
        """Adds an event, unless its activity is None."""
        if activity:
            getattr(self, activity).extend((start, end))

    def extend(self, other: "Timeline") -> None:
        self.compute.extend(other.compute)
        self.communication.extend(other.communication)
        self.copies.extend(other.copies)


@dataclasses.dataclass
class Trace:
    """The timelines in one file, by device. Only PyTorch says which rank of how many wrote it."""

    devices: dict[str, Timeline]
    rank: int | None = None
    world_size: int | None = None


def read_trace(path: Path) -> Trace | None:
    """Reads a trace, or returns None for JSON that is not one. It streams, since a few steps can take gigabytes."""
    events_prefix, rank_info = _read_header(path)
    if events_prefix is None:
        return None
    collector = _EventCollector()
    with _open_for_ijson(path) as stream:
        for event in ijson.items(stream, events_prefix, use_float=True):
            if isinstance(event, dict):
                collector.add(event)
    if collector.count == _JAX_MAX_EVENTS:
        raise InputError(
            f"{path} stops at the {_JAX_MAX_EVENTS:,} events that JAX's profiler keeps. Profile fewer steps, "
            "or raise TF_PROFILER_TRACE_VIEWER_MAX_EVENTS."
        )
    if events_prefix == "item" and not collector.count:
        return None  # It is a list of something else.
    return Trace(collector.devices(), **rank_info)


def _read_header(path: Path) -> tuple[str | None, dict[str, int]]:
    """Returns ijson's prefix for the events, or None if there are none, and the `rank` and `world_size` before them."""
    rank_info: dict[str, int] = {}
    with _open_for_ijson(path) as stream:
        for prefix, token, value in ijson.parse(stream, use_float=True):
            if token == "start_array" and prefix in ("", "traceEvents"):
                return f"{prefix}.item".lstrip("."), rank_info
            if prefix in ("distributedInfo.rank", "distributedInfo.world_size"):
                rank_info[prefix.removeprefix("distributedInfo.")] = int(value)
    return None, rank_info


class _Utf8Reader:
    """Gives ijson the only thing that it reads: UTF-8 with no byte-order mark."""

    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()


@contextlib.contextmanager
def _open_for_ijson(path: Path) -> Iterator[_Utf8Reader]:
    """Opens a trace, and reports malformed JSON or a malformed event in this block as bad input."""
    with open_text(path, errors="replace") as text:
        try:
            yield _Utf8Reader(text)
        except (ijson.JSONError, ValueError, TypeError, KeyError, AttributeError) as error:
            first_line = str(error).partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line:.100}"
            raise InputError(f"{path} is not a whole profiler trace ({reason}). Profile or copy it again.") from None


@functools.lru_cache(maxsize=4096)
def _kernel_activity(name: str) -> Activity:
    if _COLLECTIVE_LIBRARY.search(name):
        return "communication"
    return "copies" if name.lower().startswith(("memcpy", "memset")) else "compute"


@functools.lru_cache(maxsize=4096)
def _xla_activity(name: str) -> Activity | None:
    if _CONTROL_FLOW.match(name):
        return None
    return "communication" if _COLLECTIVE_OPERATION.match(name) else "compute"


def _torch_cpu_activity(name: str) -> Activity | None:
    if name.startswith(("gloo:", "mpi:")):
        return "communication"
    # PyTorch's other events enclose these, and with them the waits for other ranks.
    return "compute" if name.startswith("aten::") else None


class _Thread(NamedTuple):
    pid: Hashable
    tid: Hashable


class _CpuEvent(NamedTuple):
    """An XLA operation on a CPU, or with no `device` the mark of its end."""

    start: float
    end: float
    thread: _Thread
    device: Hashable | None


class _EventCollector:
    """Sorts events as they stream by. It files them for every kind of trace, since only the end tells which this is."""

    def __init__(self) -> None:
        self.count = 0
        self._process_names: dict[Hashable, str] = {}
        self._thread_names: dict[_Thread, str] = {}
        self._torch_gpus: dict[Hashable, Timeline] = collections.defaultdict(Timeline)
        self._torch_threads: dict[_Thread, Timeline] = collections.defaultdict(Timeline)
        self._xla_kernels: dict[_Thread, Timeline] = collections.defaultdict(Timeline)
        self._xla_operations: dict[_Thread, Timeline] = collections.defaultdict(Timeline)
        self._xla_cpu_events: dict[str, list[_CpuEvent]] = collections.defaultdict(list)  # By operation.

    def add(self, event: JsonObject) -> None:
        name = str(event.get("name"))
        arguments = event.get("args") or {}
        thread = _Thread(event.get("pid"), event.get("tid"))
        phase = event.get("ph")  # "M" is metadata, and "X" is an event with a duration.
        if phase == "M" and name == "process_name":
            self._process_names[thread.pid] = str(arguments.get("name"))
        if phase == "M" and name == "thread_name":
            self._thread_names[thread] = str(arguments.get("name"))
        if phase != "X":
            return
        self.count += 1
        start = float(event["ts"])
        end = start + float(event.get("dur", 0))
        if not math.isfinite(end):
            raise ValueError(f"an event ends at {end}")

        category = str(event.get("cat", "")).lower()  # Only PyTorch's events have one.
        if category == "kernel":
            self._torch_gpus[thread.pid].add(_kernel_activity(name), start, end)
        elif category in ("gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            self._torch_gpus[thread.pid].add("copies", start, end)
        elif category:
            self._torch_threads[thread].add(_torch_cpu_activity(name), start, end)
        elif name.startswith("end: "):
            self._xla_cpu_events[name.removeprefix("end: ")].append(_CpuEvent(start, start, thread, None))
        else:
            self._xla_kernels[thread].add(_kernel_activity(name), start, end)
            self._xla_operations[thread].add(_xla_activity(name), start, end)
            if "hlo_op" in arguments:
                self._xla_cpu_events[name].append(_CpuEvent(start, end, thread, arguments.get("device_ordinal", 0)))

    def devices(self) -> dict[str, Timeline]:
        """Returns the timelines of the first kind of device that the trace has."""
        torch_gpus = {f"GPU {index}": timeline for index, timeline in self._torch_gpus.items()}
        return (
            torch_gpus
            or self._xla_accelerators(self._xla_kernels, "Stream")
            or self._xla_accelerators(self._xla_operations, "XLA Ops")
            or self._xla_cpus()
            or self._torch_cpu()
        )

    def _xla_accelerators(self, threads: Mapping[_Thread, Timeline], name_prefix: str) -> dict[str, Timeline]:
        """Joins each device's threads whose names have this prefix.

        Its other threads, such as those for modules and steps, say the same again more coarsely.
        """
        devices: dict[str, Timeline] = collections.defaultdict(Timeline)
        for thread, timeline in threads.items():
            _, is_device, device = self._process_names.get(thread.pid, "").partition("/device:")
            if is_device and self._thread_names.get(thread, "").startswith(name_prefix):
                devices[device].extend(timeline)
        return dict(devices)

    def _xla_cpus(self) -> dict[str, Timeline]:
        """Returns the timelines of JAX's CPU devices.

        An operation that is handed to other threads outlasts its event, until an end mark that names no device. A mark
        is matched with the oldest waiting operation on its own thread, or else with the oldest of all.
        """
        if any("/device:" in name for name in (*self._process_names.values(), *self._thread_names.values())):
            return {}  # The host's operations only launch the accelerator's.
        devices: dict[str, Timeline] = collections.defaultdict(Timeline)
        for name, events in self._xla_cpu_events.items():
            activity = _xla_activity(name)
            waiting: list[_CpuEvent] = []
            for event in sorted(events, key=lambda event: event.start):
                if event.device is not None:
                    devices[f"CPU {event.device}"].add(activity, event.start, event.end)
                    waiting.append(event)
                    del waiting[:-_MAX_AWAITING_END]
                elif waiting:
                    same_thread = (index for index, other in enumerate(waiting) if other.thread == event.thread)
                    operation = waiting.pop(next(same_thread, 0))
                    devices[f"CPU {operation.device}"].add(activity, operation.start, event.end)
        return dict(devices)

    def _torch_cpu(self) -> dict[str, Timeline]:
        cpu = Timeline()
        for thread in self._torch_threads.values():
            # What a collective copies or adds on its own thread is part of the collective.
            cpu.compute.extend(np.ravel(intervals.difference(thread.compute, thread.communication)))
            cpu.communication.extend(thread.communication)
        return {"CPU": cpu} if cpu.compute or cpu.communication else {}
