"""The six-axis device mesh."""

import jax
from jax.sharding import AxisType, Mesh

from maxtrn.config.checking import mesh_sizes
from maxtrn.config.schema import MeshConfig
from maxtrn.errors import InputError
from maxtrn.hardware import runtime


def make_mesh(config: MeshConfig, most_replicas: int | None = None) -> Mesh:
    """Start JAX and arrange its devices as `config` says.

    `most_replicas` is the number of equal shares that a batch has. It guides only the choice of a
    CPU device count, where `config` leaves that open.
    """
    fixed_replicas = (config.data or 1) * config.fsdp * config.expert
    least = fixed_replicas * config.tensor * config.context * config.stage
    devices = runtime.start(config.cpu_devices or least)
    if devices[0].platform == "cpu":
        count = config.cpu_devices or least
        if not (config.cpu_devices or config.data):
            fitting = range(1, runtime.useful_cpu_devices() // least + 1)
            count *= max((n for n in fitting if (most_replicas or 0) % (n * fixed_replicas) == 0), default=1)
        if count > len(devices):
            raise InputError(
                f"The mesh needs {count} CPU devices, but JAX is already running with {len(devices)} and cannot "
                f"add more. Restart the notebook or process, with JAX_NUM_CPU_DEVICES={count} if JAX runs first."
            )
        devices = devices[:count]
    sizes = mesh_sizes(config, len(devices))
    # The default axis type has changed between JAX releases.
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), devices=devices)
