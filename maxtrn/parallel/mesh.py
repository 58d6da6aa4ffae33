"""The six-axis device mesh."""

import math
import os
import re
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from maxtrn.config.layouts import Sizes, given_sizes, replicas
from maxtrn.config.schema import MeshConfig
from maxtrn.errors import InputError
from maxtrn.hardware import processes, runtime
from maxtrn.hardware.environment import RuntimeOptions
from maxtrn.hardware.runtime import Device
from maxtrn.hardware.wiring import Wiring
from maxtrn.logs import log


def find_devices(
    config: MeshConfig, suits: Callable[[int], bool] = lambda replicas: True, options: RuntimeOptions | None = None
) -> list[Device]:
    """Start JAX, and return the devices that the run will use.

    That is every accelerator. Where `config` leaves the count of CPU devices open, it is the
    largest for which the cores suffice and `suits(replicas)`.
    """
    count, sizes = processes.join(), given_sizes(config)
    least = math.prod(sizes.values())
    each = config.cpu_devices or math.lcm(least, count) // count
    devices = runtime.start(each, options or RuntimeOptions(stages=config.stage, neuron_cores=config.neuron_cores))
    if devices[0].platform != "cpu":
        return devices
    # Several processes may share the cores, and must all choose alike.
    if count == 1 and not (config.cpu_devices or config.data):
        fitting = range(1, runtime.useful_cpu_devices() // least + 1)
        each *= max((n for n in fitting if suits(n * replicas(sizes))), default=1)
    elif count > 1 and not config.cpu_devices:
        each = jax.local_device_count()
    if each > jax.local_device_count():
        raise InputError(
            f"The mesh needs {each} CPU devices, but JAX is already running with {jax.local_device_count()} and cannot "
            f"add more. Restart the notebook or process, with JAX_NUM_CPU_DEVICES={each} if JAX runs first."
        )
    return [device for rank in range(count) for device in jax.local_devices(rank)[:each]]


def arrange(devices: Sequence[Device], sizes: Sizes, hosts: Sequence[int]) -> np.ndarray:
    """`devices` in the shape `sizes`, host by host, so that the last axes stay inside one.

    `hosts` gives each process's host; ranks are not always dealt host by host.
    """
    ordered = sorted(devices, key=lambda device: (hosts[device.process_index], device.process_index, device.id))
    group = sizes["context"] * sizes["tensor"]
    spans = np.array([hosts[device.process_index] for device in ordered]).reshape(-1, group)
    if (spans != spans[:, :1]).any():
        log.warning(
            f"mesh.context x mesh.tensor is {group}, which does not divide a host's devices, "
            "so each layer's traffic crosses the network."
        )
    return np.array(ordered, object).reshape(tuple(sizes.values()))


def wiring_of(devices: Sequence[Device]) -> Wiring | None:
    """How `devices` are linked, if they are Trainiums in a machine that the table has."""
    if not (machine := runtime.machine_of(devices[0])):
        return None
    hosts = len(set(processes.hosts()))
    # Processes that share a host each see a range of their own, and together begin at its first device.
    visible = re.match(r"\d+", os.environ.get("NEURON_RT_VISIBLE_CORES", "")) if hosts == jax.process_count() else None
    return Wiring(machine, len(devices) // hosts, int(visible[0]) if visible else 0)


def make_mesh(devices: Sequence[Device], sizes: Sizes) -> Mesh:
    # GPUs that are only compiled for have processes that do not exist, one to a host.
    process_count = 1 + max(device.process_index for device in devices)
    hosts = processes.hosts() if process_count <= jax.process_count() else range(process_count)
    # The default axis type has changed between JAX releases.
    return Mesh(arrange(devices, sizes, hosts), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
