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

from maxtrn.errors import InputError
from maxtrn.hardware import environment, host
from maxtrn.hardware.chips import Chip, Machine, find_chip
from maxtrn.hardware.environment import RuntimeOptions
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, make_folder

Device = Any  # JAX exports no usable type for a device.


@dataclasses.dataclass(frozen=True)
class StandIn:
    """A device that is not here. A layout that has one traces that device's program on virtual CPUs."""

    chip: Chip
    machine: Machine | None = None  # That holds it, where the links between devices matter.

    @property
    def platform(self) -> str:
        return self.chip.platform

    @property
    def device_kind(self) -> str:
        return self.chip.kind or self.chip.name


def machine_of(device: Device) -> Machine | None:
    """The machine of a stand-in or of a Trainium, if the table has it."""
    if isinstance(device, StandIn):
        return device.machine
    return environment.local_machine(os.environ) if device.platform == "neuron" else None


def chip_of(device: Device) -> Chip | None:
    if isinstance(device, StandIn):
        return device.chip
    # The kind that a Trainium3 reports is not documented, but its instance's name tells.
    machine = machine_of(device)
    return machine.chip if machine else find_chip(device.device_kind)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """JAX's CUDA plugin complains on a host with no GPU, where it is installed only for `check --compile`."""
    is_complaint = "xla_cuda" in record.name + record.getMessage()
    return not is_complaint or host.installed_accelerator() is not None


for _logger in ("jax._src.xla_bridge", "jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13"):
    logging.getLogger(_logger).addFilter(_is_worth_showing)


def _user_cpu_devices() -> int:
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 0)


# The count that the user gave JAX, or 0; read before `start` makes a choice of its own.
_USER_CPU_DEVICES = _user_cpu_devices()


def start(cpu_devices: int = 1, options: RuntimeOptions | None = None) -> list[Device]:
    """All the devices. A lone process has one for each core of a CPU, and `cpu_devices` at the least.

    JAX fixes the count when it first runs; later calls return what there is.
    """
    if not (accelerator := host.installed_accelerator()) or _asked_for_cpu():
        host.keep_freed_memory()
    else:
        options = options or RuntimeOptions()
        machine = environment.local_machine(os.environ, options.neuron_cores)
        set_variables(environment.defaults(accelerator.vendor, machine, os.environ, options))
        if accelerator.vendor == "neuron":
            _put_own_programs_on_path()
    alone = not jax.distributed.is_initialized()
    with contextlib.suppress(RuntimeError):  # JAX is running already.
        jax.config.update("jax_num_cpu_devices", max(cpu_devices, _USER_CPU_DEVICES or (host.cores() if alone else 1)))
    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise InputError(f"JAX could not start: {error}") from None
    if accelerator and devices[0].platform == "cpu" and not _asked_for_cpu():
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
    """AWS's plugin starts its compiler by name, but make and the launchers call Python without activating it."""
    folder, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if folder not in path.split(os.pathsep):
        os.environ["PATH"] = f"{folder}{os.pathsep}{path}"


def set_variables(variables: environment.Variables) -> None:
    """Give the runtime and the compiler `variables`, as far as they can still take effect."""
    from jax._src.xla_bridge import backends_are_initialized

    # XLA reads its flags once. Setting them later would only mislead whoever reads the variable.
    too_late = ("XLA_FLAGS",) if backends_are_initialized() else ()
    os.environ.update({name: value for name, value in variables.items() if name not in too_late})
    # JAX read this variable as it was imported. A level that the program has chosen since then stays.
    if "JAX_OPTIMIZATION_LEVEL" in variables and jax.config.values["jax_optimization_level"] == "UNKNOWN":
        jax.config.update("jax_optimization_level", variables["JAX_OPTIMIZATION_LEVEL"])


def stay_on_cpu(devices: int) -> None:
    """For work that needs no accelerator, and must not take one from a running job."""
    with contextlib.suppress(RuntimeError):  # JAX is running already.
        jax.config.update("jax_num_cpu_devices", max(devices, _user_cpu_devices()))
        jax.config.update("jax_platforms", "cpu")


def virtual_devices(count: int) -> list[Device]:
    stay_on_cpu(count)
    if len(devices := jax.devices("cpu")) < count:
        raise InputError(f"JAX is already running with {len(devices)} CPU devices, not {count}. Use a new process.")
    return devices[:count]


def host_device() -> Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError(
            "This needs the CPU beside the accelerators. Add it, as in JAX_PLATFORMS=neuron,cpu."
        ) from None


def key_kind(device: Device) -> contextlib.AbstractContextManager[Any]:
    """In this block, new random keys are of a kind that `device` can use. Neuron lacks part of threefry."""
    is_open = device.platform == "neuron" and "JAX_DEFAULT_PRNG_IMPL" not in os.environ
    return jax.default_prng_impl("rbg") if is_open else contextlib.nullcontext()


def _asked_for_cpu() -> bool:
    return (jax.config.values["jax_platforms"] or "").split(",")[0] == "cpu"


def useful_cpu_devices() -> int:
    """The most CPU devices that a run takes unasked."""
    return jax.device_count() if _USER_CPU_DEVICES else min(jax.device_count(), host.cores())


def use_compile_cache(enabled: bool) -> None:
    """Keep compiled programs on disk. A folder that the user gave JAX wins over ours."""
    if enabled and _cache_could_hang():
        log.warning(
            "The compile cache is off, since with it several hosts of GPUs can hang on their second start. To use it, "
            "put --xla_gpu_shard_autotuning=false in XLA_FLAGS before JAX starts."
        )
        enabled = False
        compilation_cache.reset_cache()  # JAX remembers whether it used the cache for its first program.
    jax.config.update("jax_enable_compilation_cache", enabled)
    if enabled and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(make_folder(cache_home() / "compile", "MAXTRN_CACHE")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _cache_could_hang() -> bool:
    """Our default flags rule it out, but the user's own win, and a program may have started JAX without ours."""
    is_job = jax.distributed.is_initialized() and jax.process_count() > 1
    return is_job and jax.default_backend() == "gpu" and environment.shares_autotuning(os.environ)


def best_precision(device: Device) -> str:
    """What `train.precision=auto` means on `device`."""
    if device.platform == "cpu":
        return "bf16" if host.cpu_has_bf16() else "fp32"
    # NVIDIA's bf16 units came with compute capability 8.
    return "fp32" if (0, 0) < compute_capability(device) < (8, 0) else "bf16"


def compute_capability(device: Device) -> tuple[int, int]:
    """That of an NVIDIA GPU, or (0, 0) for any other device."""
    if isinstance(device, StandIn):
        return device.chip.cuda.compute_capability if device.chip.cuda else (0, 0)
    # AMD gives a name there, not a number.
    found = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def device_name(device: Device) -> str:
    return host.cpu_name() if device.platform == "cpu" else device.device_kind


def peak_tflops(device: Device) -> float | None:
    """Dense bf16 TFLOP/s of one device, or None for a chip that the table lacks."""
    chip = chip_of(device)
    return chip.bf16_tflops if chip else None
