"""The variables that an accelerator's runtime and compiler read as JAX starts. The user's own always win."""

import dataclasses
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from maxtrn.errors import InputError
from maxtrn.hardware import deadlines, host, ranks
from maxtrn.hardware.chips import CHIPS, MACHINES, Machine
from maxtrn.storage.files import cache_home

Variables = Mapping[str, str]
_LNC = "NEURON_LOGICAL_NC_CONFIG"
PROFILE_FOLDER = "NEURON_RT_INSPECT_OUTPUT_DIR"  # JAX's profiler must be given the same one.
_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_LEAST_EFA_GBITS = 800  # The one-chip instances have no EFA.


class RuntimeOptions(NamedTuple):
    """The settings that reach an accelerator's runtime and compiler."""

    precision: str = "auto"  # train.precision
    seed: int = 0  # run.seed
    compile_cache: bool = True  # run.compile_cache
    stages: int = 1  # mesh.stage
    neuron_cores: int | None = None  # mesh.neuron_cores
    profile_folder: str | None = None  # A local one, if train.profile_start is set.


def local_machine(environ: Variables, neuron_cores: int | None = None) -> Machine | None:
    """The Trainium instance that this is, if the table has it."""
    name = host.instance_type()
    machine = MACHINES.get("trn3" if name.startswith("trn3") else name)
    return machine and as_configured(machine, environ, neuron_cores)


def as_configured(machine: Machine, environ: Variables, neuron_cores: int | None = None) -> Machine:
    """`machine` under the user's count of cores in a device, which decides how many devices its chips are.

    That count may come from `mesh.neuron_cores`, the runtime's variable or the compiler's flag.
    """
    chip, flags = machine.chip, environ.get("NEURON_CC_FLAGS", "")
    if not chip.target:
        return machine
    flag = re.search(r"(?<!\S)(?:--logical-nc-config|--?lnc)[= ]+(\S+)", flags)
    sources = {
        f"mesh.neuron_cores={neuron_cores}": neuron_cores and str(neuron_cores),
        f"{_LNC}={environ.get(_LNC)}": environ.get(_LNC),
        f"{flag and flag[0]} in NEURON_CC_FLAGS": flag and flag[1],
    }
    given = {source: str(value) for source, value in sources.items() if value}
    if len(set(given.values())) > 1:
        raise InputError(f"{' and '.join(given)} must agree. Keep one of them.")
    cores, allowed = next(iter(given.values()), str(chip.cores)), ("1",) if chip.target == "trn1" else ("1", "2")
    if cores not in allowed:
        raise InputError(f"{next(iter(given))} cannot be: it must be {' or '.join(allowed)} on {machine.name}.")
    if int(cores) == chip.cores:
        return machine
    halves = {key: getattr(chip, key) / 2 for key in ("memory_gib", "bf16_tflops", "fp8_tflops", "fp32_tflops")}
    single = (
        CHIPS["Trainium2, one physical core"] if chip.target == "trn2" else dataclasses.replace(chip, cores=1, **halves)
    )
    return dataclasses.replace(machine, chip=single, link_gbytes=machine.link_gbytes / 2, devices=2 * machine.devices)


def defaults(vendor: str, machine: Machine | None, environ: Variables, options: RuntimeOptions) -> dict[str, str]:
    """The value that each variable which we set should have, given the user's `environ`."""
    found = _neuron(machine, environ, options) if vendor == "neuron" else _gpu(vendor, environ, options)
    return {name: value if name.endswith("_FLAGS") else environ.get(name, value) for name, value in found.items()}


def _with_flags(variable: str, environ: Variables, ours: Mapping[str, str]) -> str:
    """The user's flags, after those of `ours` whose pattern matches none of theirs."""
    theirs = environ.get(variable, "")
    missing = [flag for flag, pattern in ours.items() if not re.search(rf"(?<!\S)-*(?:{pattern})", theirs)]
    return " ".join([*missing, theirs]).strip()


def _neuron(machine: Machine | None, environ: Variables, options: RuntimeOptions) -> dict[str, str]:
    flags = {
        "--model-type=transformer": "model-type",
        "--distribution-strategy=llm-training": "distribution-strategy",
        # `train.precision` alone decides what is narrowed, as on every other device.
        "--auto-cast=none": "auto-cast(?!-)",
    }
    found = {}
    if machine:
        chip = machine.chip
        flags[f"--target={chip.target}"] = "target"
        found["NEURON_PLATFORM_TARGET_OVERRIDE"] = str(chip.target)
        if chip.target != "trn1":
            flags[f"--logical-nc-config={chip.cores}"] = "logical-nc-config|lnc"
            found[_LNC] = str(chip.cores)
    if options.compile_cache:
        found["NEURON_COMPILE_CACHE_URL"] = str(cache_home() / "neuron")
    else:
        flags["--no_cache"] = "no_cache|cache_dir"
    found["NEURON_CC_FLAGS"] = _with_flags("NEURON_CC_FLAGS", environ, flags)
    # The runtime gives a program 30 s. A large step takes longer, and so does a wait for a process that is tokenising.
    found["NEURON_RT_EXEC_TIMEOUT"] = str(max(deadlines.DEFAULTS.values()))
    found["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = str(int(options.precision == "bf16_sr"))
    if options.precision == "bf16_sr":
        found["NEURON_RT_STOCHASTIC_ROUNDING_SEED"] = str(options.seed)
    if options.profile_folder:
        if environ.get("NEURON_RT_INSPECT_ENABLE") == "1":
            raise InputError("NEURON_RT_INSPECT_ENABLE=1 conflicts with train.profile_start. Unset one of them.")
        found |= {"NEURON_RT_INSPECT_DEVICE_PROFILE": "1", PROFILE_FOLDER: options.profile_folder}
    return found | _neuron_processes(machine, environ)


def _neuron_processes(machine: Machine | None, environ: Variables) -> dict[str, str]:
    count = environ.get("JAX_NUM_PROCESSES", "")
    address, _, port = environ.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")
    if not (count.isdecimal() and int(count) > 1 and port.isdecimal()):
        return {}
    own = {}
    is_dealt = environ.get("NEURON_RT_VISIBLE_CORES") or environ.get("NEURON_RT_NUM_CORES")
    if machine and not is_dealt and (cores := ranks.share(machine.devices, environ)):
        own["NEURON_RT_VISIBLE_CORES"] = f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else str(cores[0])
    return {
        **own,
        # Neuron's collectives meet on a port of their own.
        "NEURON_RT_ROOT_COMM_ID": f"{address}:{int(port) + (1 if int(port) < 65535 else -1)}",
        "NEURON_PJRT_PROCESS_INDEX": environ.get("JAX_PROCESS_ID", ""),
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": environ.get("NEURON_PJRT_PROCESSES_NUM_DEVICES")
        or ",".join([str(_visible_devices(machine, {**environ, **own}))] * int(count)),
        **(_EFA if machine and machine.network_gbits >= _LEAST_EFA_GBITS else {}),
    }


def _visible_devices(machine: Machine | None, environ: Variables) -> int:
    if visible := environ.get("NEURON_RT_VISIBLE_CORES"):
        if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", visible):
            raise InputError(f"NEURON_RT_VISIBLE_CORES must be a range such as 0-3, not {visible!r}.")
        ranges = [part.split("-") for part in visible.split(",")]
        return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)
    if environ.get("NEURON_RT_NUM_CORES", "").isdecimal():
        return int(environ["NEURON_RT_NUM_CORES"])
    if machine is None:
        raise InputError(
            f"The instance type {host.instance_type()!r} is not known, and so neither is its count of devices. "
            "Set NEURON_PJRT_PROCESSES_NUM_DEVICES, as in 64,64 for two hosts."
        )
    return machine.devices


def _gpu(vendor: str, environ: Variables, options: RuntimeOptions) -> dict[str, str]:
    # XLA aborts on a flag that it does not know, so only long-lived ones are here.
    settings = {
        "enable_latency_hiding_scheduler": "true",
        "enable_triton_gemm": "false",
        # Collectives that are combined across layers have nothing left to hide behind. XLA's own limit is small enough,
        # except that for this kind it counts one device's share and not the whole.
        "reduce_scatter_combine_threshold_bytes": str(4 * 2**20),
        # Only the first process writes the compile cache. With a program from there it would skip its share of the
        # tuning, for which hosts with a cache of their own would wait a day.
        "shard_autotuning": "false",
    }
    if vendor == "rocm":
        settings["enable_command_buffer"] = ""  # As in AMD's own training set-ups.
    flags = {f"--xla_gpu_{name}={value}": f"(no)?xla_gpu_{name}" for name, value in settings.items()}
    # Near the limit of memory this pass recomputes values unasked, and on a large step it searches for many minutes.
    flags["--xla_disable_hlo_passes=rematerialization"] = "xla_disable_hlo_passes"
    # O1 moves a loop's collectives into the turn before or after, where there is work to overlap. That suits scanned
    # layers and a ring. In a pipeline's loop it only adds copies.
    found = {"JAX_OPTIMIZATION_LEVEL": "O1" if options.stages == 1 else "O0"}
    # Unless it begins with a dash, the variable names a file of flags.
    if environ.get("XLA_FLAGS", "").strip()[:1] in ("", "-"):
        found["XLA_FLAGS"] = _with_flags("XLA_FLAGS", environ, flags)
    if "XLA_CLIENT_MEM_FRACTION" not in environ:  # JAX refuses the two names together.
        found["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(Machine.usable_memory)
    if vendor == "rocm":
        # AMD reports NaN losses on an MI350X or MI355X when RCCL picks its warp-speed mode. Others have no such mode.
        found |= {"HSA_NO_SCRATCH_RECLAIM": "1", "GPU_MAX_HW_QUEUES": "2", "RCCL_WARP_SPEED_AUTO": "0"}
    return found


def shares_autotuning(environ: Variables) -> bool:
    """Whether XLA divides the tuning of a GPU's kernels among the processes, as it does unless told not to."""
    given = re.findall(r"--xla_gpu_shard_autotuning(?:=(\S*))?", environ.get("XLA_FLAGS", ""))
    return not given or given[-1].lower() not in ("false", "0")


def as_shell(variables: Variables) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
