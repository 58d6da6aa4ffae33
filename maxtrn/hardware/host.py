"""Facts about this machine that the operating system gives without JAX."""

import functools
import os
import platform
import resource
from pathlib import Path
from typing import NamedTuple

import psutil

from maxtrn.hardware import cgroups

DEVICE_FOLDER = Path("/dev")
PRODUCT_NAME = Path("/sys/devices/virtual/dmi/id/product_name")


class Accelerator(NamedTuple):
    """A kind of accelerator: its JAX platform, its name in messages, and what must be installed for JAX to use it."""

    vendor: str
    name: str
    install: str


# Each is recognised by the device files that its driver makes.
_ACCELERATORS = {
    "neuron[0-9]*": Accelerator("neuron", "AWS Neuron devices", "maxtrn[neuron], with AWS's Neuron package index"),
    "nvidia[0-9]*": Accelerator("cuda", "NVIDIA GPUs", "maxtrn[cuda13] or maxtrn[cuda12], as the driver requires"),
    "kfd": Accelerator("rocm", "AMD GPUs", "maxtrn[rocm]"),
}


def cores() -> int:
    """Return the number of cores that this process may use, within a container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    if not limit.exists():
        return count
    quota, period = limit.read_text().split()
    return count if quota == "max" else max(1, min(count, int(quota) // int(period)))


def memory_bytes() -> int:
    """Return this machine's memory, within a container's limit."""
    return min([psutil.virtual_memory().total, *(limit.allowed for limit in cgroups.memory_limits())])


def available_bytes() -> int:
    """Return the memory that this process could take now without swapping, within a container's limit and `ulimit`."""
    left = [psutil.virtual_memory().available, *(limit.allowed - limit.used for limit in cgroups.memory_limits())]
    taken = psutil.Process().memory_info()
    # Only Linux holds a process to these two.
    for kind, used in ((resource.RLIMIT_AS, taken.vms), (resource.RLIMIT_DATA, taken.data)) if psutil.LINUX else ():
        allowed, _ = resource.getrlimit(kind)
        if allowed != resource.RLIM_INFINITY:
            left.append(allowed - used)
    return max(0, min(left))


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    info = {}
    for line in lines:
        key, _, value = line.partition(":")
        info[key.strip()] = value.strip()
    return info


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def cpu_has_bf16() -> bool:
    """Returns whether the CPU has instructions that multiply bf16. Without them, bf16 is slower than fp32."""
    flags = _cpu_info().get("flags", "").split()
    return "avx512_bf16" in flags or "amx_bf16" in flags


def installed_accelerator() -> Accelerator | None:
    """Return the kind of accelerator whose driver is loaded, if any."""
    for pattern, accelerator in _ACCELERATORS.items():
        if any(DEVICE_FOLDER.glob(pattern)):
            return accelerator
    return None


def instance_type() -> str:
    """Return the product's name, which on EC2 is an instance type such as `trn2.48xlarge`.

    It comes from the firmware, so no metadata server is contacted.
    """
    try:
        return PRODUCT_NAME.read_text().strip()
    except OSError:
        return ""
