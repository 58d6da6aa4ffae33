"""Compile-only NVIDIA GPUs: descriptions that let XLA compile a program for GPUs that this machine lacks."""

import importlib.metadata
import math

import jax
from jax.experimental import topologies

from maxtrn.errors import InputError
from maxtrn.hardware.chips import GIB, MACHINES, Chip, Machine
from maxtrn.hardware.runtime import Device

INSTALL = 'On Linux, run `pip install "maxtrn[compile]"`. It needs no GPU and no driver.'
_PLUGINS = ("jax-cuda13-pjrt", "jax-cuda12-pjrt")
_OLDEST_JAX = (0, 10, 2)
_NEWEST_JAX = (0, 11, 2)  # Later releases cannot compile a call to cuDNN without a GPU.


def check_can_compile(machine: Machine) -> None:
    """Raise an `InputError` if `machine` has no NVIDIA GPUs, or if this installation cannot compile for them."""
    if machine.chip.cuda is None:
        names = ", ".join(name for name, other in MACHINES.items() if other.chip.cuda)
        raise InputError(f"--compile is for the NVIDIA machines ({names}), not {machine.name}. Leave it out.")
    if not _OLDEST_JAX <= jax.__version_info__[:3] <= _NEWEST_JAX:
        oldest, newest = (".".join(map(str, release)) for release in (_OLDEST_JAX, _NEWEST_JAX))
        raise InputError(f"--compile needs JAX {oldest} to {newest}, and this is {jax.__version__}. {INSTALL}")
    versions: list[str] = []
    for name in _PLUGINS:
        versions += [package.version for package in importlib.metadata.distributions(name=name)]
    if jax.__version__ not in versions:
        raise InputError(f"--compile needs the CUDA plugin of JAX {jax.__version__}, which is missing. {INSTALL}")


def check_toolchain(machine: Machine) -> None:
    """Raise an `InputError` unless a sine compiles, which takes both NVIDIA's assembler and its math library."""
    try:
        (device,) = compile_only_devices(machine, 1)
        replicated = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
        jax.jit(jax.lax.sin).lower(jax.ShapeDtypeStruct((), "float32", sharding=replicated)).compile()
    except (RuntimeError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"--compile needs NVIDIA's ptxas and libdevice. XLA says: {reason} {INSTALL}") from None


def compile_only_devices(machine: Machine, count: int) -> list[Device]:
    """Describe `count` GPUs, on as many nodes of `machine` as that takes. Programs compile for them, but cannot run."""
    jax.devices()  # Starting JAX is what registers its plugins.
    # Each node is a slice of its own, which is XLA's word for the GPUs that NVLink joins.
    shape = f"{math.ceil(count / machine.devices)}x1x{min(count, machine.devices)}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=_target_config(machine.chip), topology=shape)
    return topology.devices[:count]


def _target_config(chip: Chip) -> str:
    """Write XLA's `GpuTargetConfigProto` for `chip`, as text."""
    assert chip.cuda and chip.memory_gbytes
    cores = chip.cuda
    major, minor = cores.compute_capability
    # Without a CUDA version, XLA would assume one that is too old to multiply in FP8.
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {chip.kind}"
        runtime_version {{ major: 13 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {cores.multiprocessors}
            fpus_per_core: {cores.fp32_units}
            clock_rate_ghz: {cores.clock_ghz}
            threads_per_core_limit: {cores.threads}
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            shared_memory_per_core: {cores.shared_memory_kib * 1024}
            shared_memory_per_block_optin: {(cores.shared_memory_kib - 1) * 1024}
            shared_memory_per_block: 49152
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            l2_cache_size: {round(cores.l2_cache_mib * 2**20)}
            memory_bandwidth: {round(chip.memory_gbytes * 1e9)}
            device_memory_size: {round(chip.memory_gib * GIB)}
        }}
    """
