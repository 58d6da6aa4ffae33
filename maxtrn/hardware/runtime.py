"""Starting JAX: its devices, its compile cache, and the check that it sees the accelerators."""

import contextlib
import dataclasses
import logging
import os
import re
import shutil
import sysconfig
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxtrn.config.limits import MAX_CPU_DEVICES
from maxtrn.errors import InputError
from maxtrn.hardware import environment, heap, host, program_cache
from maxtrn.hardware.chips import Chip, Machine, find_chip
from maxtrn.hardware.environment import RuntimeOptions
from maxtrn.logs import log
from maxtrn.storage.files import cache_home

Device = Any  # A JAX device or a `StandIn`. JAX exports no usable type for a device.


@dataclasses.dataclass(frozen=True)
class StandIn:
    """A device that this machine lacks. A layout that has one traces that device's program on virtual CPU devices.

    Attributes:
        chip: the device's figures.
        machine: the node that holds it, if the links between devices matter.
    """

    chip: Chip
    machine: Machine | None = None

    @property
    def platform(self) -> str:
        return self.chip.platform

    @property
    def device_kind(self) -> str:
        return self.chip.kind or self.chip.name


def machine_of(device: Device) -> Machine | None:
    """Return the machine of a stand-in or of a Trainium, if it is a known one."""
    if isinstance(device, StandIn):
        return device.machine
    return environment.local_machine(os.environ) if device.platform == "neuron" else None


def chip_of(device: Device) -> Chip | None:
    """Return the figures of `device`, or None for a CPU or an unknown accelerator."""
    if isinstance(device, StandIn):
        return device.chip
    # The kind that a Trainium3 reports is not documented, so the instance type is tried first.
    machine = machine_of(device)
    return machine.chip if machine else find_chip(device.device_kind)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Hide the CUDA plugin's complaints on a host with no GPU, where it is installed only for `check --compile`."""
    is_complaint = "xla_cuda" in record.name + record.getMessage()
    return not is_complaint or host.installed_accelerator() is not None


for _logger in ("jax._src.xla_bridge", "jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13"):
    logging.getLogger(_logger).addFilter(_is_worth_showing)


def _user_cpu_devices() -> int:
    """Return the number of CPU devices that JAX has been asked for, or 0."""
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 0)


# This is read at import, before `start` makes a choice of its own.
_USER_CPU_DEVICES = _user_cpu_devices()


def accelerator_in_use() -> host.Accelerator | None:
    """Return the kind of accelerator that this host has, unless JAX has been told to use the CPU."""
    return None if _asked_for_cpu() else host.installed_accelerator()


def reuse_freed_memory() -> None:
    """On a CPU, keep a program's freed temporaries for the next. Call it before JAX starts its threads.

    It is not for a user's own loop, in which nothing would release them as they pile up.
    """
    if not accelerator_in_use():
        heap.keep_freed_memory()


def start(cpu_devices: int = 1, options: RuntimeOptions | None = None) -> list[Device]:
    """Set the accelerator's default variables, start JAX, and return all of the job's devices.

    On a CPU, a single process gets one virtual device for each core, and at least `cpu_devices`. JAX fixes that number
    when it first runs, so later calls return the same devices.
    """
    if cpu_devices > MAX_CPU_DEVICES:
        raise InputError(
            f"The mesh takes {cpu_devices:,} devices in one process, and the limit is {MAX_CPU_DEVICES:,}. "
            "Make the mesh smaller, or start more processes with `maxtrn launch`."
        )
    accelerator = accelerator_in_use()
    if accelerator:
        options = options or RuntimeOptions()
        machine = environment.local_machine(os.environ, options.neuron_cores)
        set_variables(environment.defaults(accelerator.vendor, machine, os.environ, options))
        if accelerator.vendor == "neuron":
            _put_own_programs_on_path()
    else:
        set_variables(environment.cpu_defaults(os.environ))
    default_cpu_devices = 1 if jax.distributed.is_initialized() else host.cores()
    with contextlib.suppress(RuntimeError):  # JAX is running already.
        jax.config.update("jax_num_cpu_devices", max(cpu_devices, _USER_CPU_DEVICES or default_cpu_devices))
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise InputError(f"JAX could not start: {error}") from None
    if accelerator and devices[0].platform == "cpu":
        raise InputError(
            f"This host has {accelerator.name}, but JAX sees only the CPU. Install {accelerator.install}, and check "
            "that no *_VISIBLE_* variable hides them. To use the CPU on purpose, set JAX_PLATFORMS=cpu."
        )
    if devices[0].platform == "neuron" and not shutil.which("neuronx-cc"):
        raise InputError(
            f"AWS's compiler neuronx-cc is neither in {sysconfig.get_path('scripts')} nor on PATH. "
            "Install maxtrn[neuron], with AWS's Neuron package index."
        )
    return devices


def _put_own_programs_on_path() -> None:
    """Put this Python environment's programs on `PATH`.

    AWS's plugin starts its compiler by name, but make and the launchers run Python without activating its environment.
    """
    folder = sysconfig.get_path("scripts")
    path = os.environ.get("PATH", os.defpath)
    if folder not in path.split(os.pathsep):
        os.environ["PATH"] = f"{folder}{os.pathsep}{path}"


def set_variables(variables: environment.Variables) -> None:
    """Set those of `variables` that can still take effect in the runtime and the compiler."""
    from jax._src.xla_bridge import backends_are_initialized

    # XLA reads its flags once. Setting them later would only mislead whoever reads the variable.
    too_late = ("XLA_FLAGS",) if backends_are_initialized() else ()
    os.environ.update({name: value for name, value in variables.items() if name not in too_late})
    # JAX read this variable as it was imported. A level that the program has chosen since then stays.
    if "JAX_OPTIMIZATION_LEVEL" in variables and jax.config.values["jax_optimization_level"] == "UNKNOWN":
        jax.config.update("jax_optimization_level", variables["JAX_OPTIMIZATION_LEVEL"])


def stay_on_cpu(devices: int) -> None:
    """Keep JAX on at least `devices` CPU devices, for work that must not take an accelerator from a running job."""
    with contextlib.suppress(RuntimeError):  # JAX is running already.
        jax.config.update("jax_num_cpu_devices", max(devices, _user_cpu_devices()))
        jax.config.update("jax_platforms", "cpu")


def virtual_devices(count: int) -> list[Device]:
    """Return `count` virtual CPU devices, and keep JAX off the accelerators."""
    stay_on_cpu(count)
    devices = jax.devices("cpu")
    if len(devices) < count:
        raise InputError(f"JAX is already running with {len(devices)} CPU devices, not {count}. Use a new process.")
    return devices[:count]


def host_device() -> Device:
    """Return this process's first CPU device."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError(
            "This needs the CPU beside the accelerators. Add it, as in JAX_PLATFORMS=neuron,cpu."
        ) from None


def supported_random_keys(device: Device) -> contextlib.AbstractContextManager[object]:
    """Return a context in which new random keys are of a kind that `device` can use. Neuron lacks part of threefry."""
    if device.platform == "neuron" and "JAX_DEFAULT_PRNG_IMPL" not in os.environ:
        return jax.default_prng_impl("rbg")
    return contextlib.nullcontext()


def _asked_for_cpu() -> bool:
    return (jax.config.values["jax_platforms"] or "").split(",")[0] == "cpu"


def useful_cpu_devices() -> int:
    """Return the most CPU devices that a run takes when its config gives no number."""
    return jax.device_count() if _USER_CPU_DEVICES else min(jax.device_count(), host.cores())


def use_compile_cache(enabled: bool) -> None:
    """Turn the on-disk cache of compiled programs on or off. A folder that the user gave JAX wins over ours."""
    if enabled and _cache_could_hang():
        log.warning(
            "The compile cache is off, since with it several hosts of GPUs can hang on their second start. To use it, "
            "put --xla_gpu_shard_autotuning=false in XLA_FLAGS before JAX starts."
        )
        enabled = False
        compilation_cache.reset_cache()  # JAX remembers whether it used the cache for its first program.
    jax.config.update("jax_enable_compilation_cache", enabled)
    if enabled:
        program_cache.install()
    if enabled and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "compile"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _cache_could_hang() -> bool:
    """Returns whether several processes share their GPU autotuning, which can hang if only some find a cached program.

    Our default flags turn the sharing off. But the user's flags win, and a program may have started JAX without ours.
    """
    has_peers = jax.distributed.is_initialized() and jax.process_count() > 1
    return has_peers and jax.default_backend() == "gpu" and environment.shares_autotuning(os.environ)


def best_precision(device: Device) -> str:
    """Return the precision that `train.precision=auto` means on `device`."""
    if device.platform == "cpu":
        return "bf16" if host.cpu_has_bf16() else "fp32"
    # NVIDIA's bf16 units came with compute capability 8.
    return "fp32" if (0, 0) < compute_capability(device) < (8, 0) else "bf16"


def compute_capability(device: Device) -> tuple[int, int]:
    """Return an NVIDIA GPU's compute capability, or (0, 0) for any other device."""
    if isinstance(device, StandIn):
        return device.chip.cuda.compute_capability if device.chip.cuda else (0, 0)
    # AMD gives a name there, not a number.
    found = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def device_name(device: Device) -> str:
    """Return the model name of `device`, for reports."""
    return host.cpu_name() if device.platform == "cpu" else device.device_kind


def peak_tflops(device: Device) -> float | None:
    """Return one device's peak of dense bf16 products in TFLOP/s, or None for an unknown chip."""
    chip = chip_of(device)
    return chip.bf16_tflops if chip else None
