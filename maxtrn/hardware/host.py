"""Facts about this machine that the operating system gives without JAX."""

import ctypes
import functools
import os
import platform
from pathlib import Path
from typing import NamedTuple

DEVICE_FOLDER = Path("/dev")
PRODUCT_NAME = Path("/sys/devices/virtual/dmi/id/product_name")


class Accelerator(NamedTuple):
    vendor: str
    name: str
    install: str  # What JAX needs to use it.


# By the device files of its driver.
_ACCELERATORS = {
    "neuron[0-9]*": Accelerator("neuron", "AWS Neuron devices", "maxtrn[neuron], with AWS's Neuron package index"),
    "nvidia[0-9]*": Accelerator("cuda", "NVIDIA GPUs", "maxtrn[cuda13] or maxtrn[cuda12], as the driver requires"),
    "kfd": Accelerator("rocm", "AMD GPUs", "maxtrn[rocm]"),
}


def cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return count if quota == "max" else max(1, min(count, int(quota) // int(period)))


def memory_bytes() -> int:
    """The memory of this machine, within a container's limit."""
    physical, limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return min(physical, int(allowed)) if allowed.isdigit() else physical


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    pairs = (line.partition(":") for line in (path.read_text().splitlines() if path.exists() else []))
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively; without that, bf16 is slower than fp32."""
    return bool({"avx512_bf16", "amx_bf16"} & set(_cpu_info().get("flags", "").split()))


def installed_accelerator() -> Accelerator | None:
    """The kind of accelerator whose driver is loaded."""
    return next((found for files, found in _ACCELERATORS.items() if any(DEVICE_FOLDER.glob(files))), None)


def instance_type() -> str:
    """On EC2, a name such as `trn2.48xlarge`. The firmware gives it, so no metadata server is asked."""
    try:
        return PRODUCT_NAME.read_text().strip()
    except OSError:
        return ""


def release_freed_memory() -> None:
    """Give back what `keep_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed memory instead of returning it to the kernel.

    XLA's CPU runtime allocates a step's temporaries afresh each step. By default those are new
    mappings, whose every page faults in again. Only the main arena can serve blocks that large,
    hence one arena. The user's own `MALLOC_*` variables win.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    mallopt = ctypes.CDLL(None).mallopt
    for option, value in ((mmap_max, 0), (trim_threshold, -1), (arena_max, 1)):
        mallopt(option, value)
