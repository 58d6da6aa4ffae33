"""How much memory the devices of a layout have for arrays."""

import math
from typing import NamedTuple

import jax

from maxtrn.hardware import heap, host, processes, runtime
from maxtrn.hardware.chips import GIB, Machine
from maxtrn.parallel.layout import Layout

# A CPU's arrays leave the greater of these free, though never more than half.
_RESERVED_SHARE = 0.1
_RESERVED_BYTES = 2**29


class Room(NamedTuple):
    """The memory for arrays on one accelerator, or on all the virtual devices of one process.

    Attributes:
        size: Its bytes, or infinity if they are not known.
        devices: How many devices share it.
        where: Words that follow the size in a message.
    """

    size: float
    devices: int
    where: str


def device_bytes(layout: Layout) -> float:
    """Returns the memory that one device has for arrays when it is empty. It does not change during a run."""
    if layout.options.memory_gib:
        return layout.options.memory_gib * GIB / _sharing(layout)
    if layout.device.platform == "cpu":
        return host.memory_bytes() / _sharing(layout)
    chip = runtime.chip_of(layout.device)
    return chip.memory_gib * GIB * Machine.usable_memory if chip else math.inf


def free_room(layout: Layout, held: int = 0, *, keeps_reserve: bool = True) -> Room:
    """Returns the room for new arrays, in the process that has the least. Every process must call it.

    Args:
        layout: The devices.
        held: The bytes that each device is known to hold already. They matter where nothing can be measured.
        keeps_reserve: Whether a CPU is to leave some memory for compiling, for batches and for other programs.
    """
    devices = _sharing(layout)
    if layout.options.memory_gib:
        return Room(devices * (device_bytes(layout) - held), devices, "that mesh.memory_gib allows")
    if layout.device.platform == "cpu":
        where = "free on this machine" if jax.process_count() == 1 else "free for each process"
        free = free_host_bytes()
        reserve = max(_RESERVED_SHARE * free, min(_RESERVED_BYTES, free / 2))
        return Room(free - reserve * keeps_reserve, devices, where)
    reports = [device.memory_stats() or {} for device in layout.mesh.local_devices]
    # It is not known whether a Trainium's figure allows for its programs, so the chip table's is taken.
    if layout.device.platform != "neuron" and all(report.get("bytes_limit") for report in reports):
        free = min(report["bytes_limit"] - report.get("bytes_in_use", 0) for report in reports)
        return Room(processes.least(free), devices, "free on each device")
    return Room(device_bytes(layout) - held, devices, "usable on each device")


def free_host_bytes() -> int:
    """Returns a process's share of its host's free memory, where that is least. Every process must call it."""
    hosts = processes.hosts()
    heap.release_freed_memory()
    return processes.least(host.available_bytes() // hosts.count(hosts[jax.process_index()]))


def _sharing(layout: Layout) -> int:
    return len(layout.mesh.local_devices) if layout.device.platform == "cpu" else 1
