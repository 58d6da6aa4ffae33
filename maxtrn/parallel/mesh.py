"""Finding a run's devices, and arranging them as the six-axis mesh."""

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
    """Start JAX, and return the devices that the run will use: every accelerator, or else some virtual CPU devices.

    Args:
        config: the `mesh` section.
        suits: says whether the batch can be divided among a given number of replicas. If `config` leaves the number of
            CPU devices open, the run takes the largest number that suits the batch and has a core for each device.
        options: the settings for an accelerator's runtime. By default they come from `config` alone.
    """
    process_count = processes.join()
    sizes = given_sizes(config)
    least_devices = math.prod(sizes.values())
    per_process = config.cpu_devices or math.lcm(least_devices, process_count) // process_count
    options = options or RuntimeOptions(stages=config.stage, neuron_cores=config.neuron_cores)
    devices = runtime.start(per_process, options)
    if devices[0].platform != "cpu":
        return devices
    if process_count == 1 and not (config.cpu_devices or config.data):
        multiples = range(1, runtime.useful_cpu_devices() // least_devices + 1)
        per_process *= max((multiple for multiple in multiples if suits(multiple * replicas(sizes))), default=1)
    elif process_count > 1 and not config.cpu_devices:
        # Several processes may share the cores, and must all make the same choice, so the cores play no part in it.
        per_process = jax.local_device_count()
    if per_process > jax.local_device_count():
        raise InputError(
            f"The mesh needs {per_process} CPU devices, but JAX is already running with {jax.local_device_count()} and "
            f"cannot add more. Restart the notebook or process, with JAX_NUM_CPU_DEVICES={per_process} if JAX runs "
            "first."
        )
    return [device for rank in range(process_count) for device in jax.local_devices(rank)[:per_process]]


def arrange(devices: Sequence[Device], sizes: Sizes, hosts: Sequence[int]) -> np.ndarray:
    """Arrange `devices` in the shape `sizes`, host by host, so that the mesh's last axes stay inside one host.

    `hosts` gives the host of each process, because a host's processes do not always have consecutive ranks.
    """
    ordered = sorted(devices, key=lambda device: (hosts[device.process_index], device.process_index, device.id))
    group_size = sizes["context"] * sizes["tensor"]
    hosts_by_group = np.array([hosts[device.process_index] for device in ordered]).reshape(-1, group_size)
    if (hosts_by_group != hosts_by_group[:, :1]).any():
        log.warning(
            f"mesh.context x mesh.tensor is {group_size}, which does not divide a host's devices, "
            "so each layer's traffic crosses the network."
        )
    return np.array(ordered, object).reshape(tuple(sizes.values()))


def wiring_of(devices: Sequence[Device]) -> Wiring | None:
    """Return how `devices` are linked, if they are Trainiums in a known machine."""
    machine = runtime.machine_of(devices[0])
    if machine is None:
        return None
    host_count = len(set(processes.hosts()))
    first_device = 0
    # Processes that share a host each see a range of their own, and together they begin at the host's first device.
    if host_count == jax.process_count():
        first_visible = re.match(r"\d+", os.environ.get("NEURON_RT_VISIBLE_CORES", ""))
        first_device = int(first_visible[0]) if first_visible else 0
    return Wiring(machine, len(devices) // host_count, first_device)


def make_mesh(devices: Sequence[Device], sizes: Sizes) -> Mesh:
    """Build the mesh of `devices` whose axes have `sizes`."""
    process_count = 1 + max(device.process_index for device in devices)
    # Compile-only GPUs belong to processes that do not exist, one for each host.
    hosts = processes.hosts() if process_count <= jax.process_count() else range(process_count)
    # The axis type is given because its default has changed between JAX releases.
    return Mesh(arrange(devices, sizes, hosts), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
