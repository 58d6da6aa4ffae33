"""The environment variables that an accelerator's runtime and compiler read when JAX starts.

These are only defaults. A value that the user has set always wins, and in a variable of flags it wins flag by flag.
"""

import dataclasses
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from maxtrn.errors import InputError
from maxtrn.hardware import deadlines, host, ranks
from maxtrn.hardware.chips import CHIPS, MACHINES, Machine
from maxtrn.hardware.ranks import Variables
from maxtrn.storage.files import cache_home

_LNC = "NEURON_LOGICAL_NC_CONFIG"
PROFILE_FOLDER = "NEURON_RT_INSPECT_OUTPUT_DIR"  # JAX's profiler must be given the same folder.
_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_LEAST_EFA_GBITS = 800  # The one-chip instances have no EFA.


class RuntimeOptions(NamedTuple):
    """The settings of a config that affect an accelerator's runtime and compiler."""

    precision: str = "auto"  # train.precision
    seed: int = 0  # run.seed
    compile_cache: bool = True  # run.compile_cache
    stages: int = 1  # mesh.stage
    neuron_cores: int | None = None  # mesh.neuron_cores
    profile_folder: str | None = None  # A local folder, if train.profile_start is set.


def local_machine(environ: Variables, neuron_cores: int | None = None) -> Machine | None:
    """Return the EC2 instance that this process runs on, if it is a known machine."""
    name = host.instance_type()
    machine = MACHINES.get("trn3" if name.startswith("trn3") else name)
    return as_configured(machine, environ, neuron_cores) if machine else None


def as_configured(machine: Machine, environ: Variables, neuron_cores: int | None = None) -> Machine:
    """Adjust a Trainium machine to the user's choice of physical cores in each device. Others are returned unchanged.

    With one core in each device in place of two, the machine has twice as many devices, each half as large.
    """
    chip = machine.chip
    if not chip.target or _cores_per_device(machine, environ, neuron_cores) == chip.cores:
        return machine
    if chip.target == "trn2":
        one_core = CHIPS["Trainium2, one physical core"]
    else:
        one_core = dataclasses.replace(
            chip,
            cores=1,
            memory_gib=chip.memory_gib / 2,
            bf16_tflops=chip.bf16_tflops / 2,
            fp8_tflops=chip.fp8_tflops / 2,
            fp32_tflops=chip.fp32_tflops / 2,
        )
    return dataclasses.replace(machine, chip=one_core, link_gbytes=machine.link_gbytes / 2, devices=2 * machine.devices)


def _cores_per_device(machine: Machine, environ: Variables, neuron_cores: int | None) -> int:
    """Read the number from `mesh.neuron_cores`, the runtime's variable and the compiler's flag, which must agree."""
    by_source = {}
    if neuron_cores:
        by_source[f"mesh.neuron_cores={neuron_cores}"] = str(neuron_cores)
    if environ.get(_LNC):
        by_source[f"{_LNC}={environ[_LNC]}"] = environ[_LNC]
    if flag := re.search(r"(?<!\S)(?:--logical-nc-config|--?lnc)[= ]+(\S+)", environ.get("NEURON_CC_FLAGS", "")):
        by_source[f"{flag[0]} in NEURON_CC_FLAGS"] = flag[1]
    if not by_source:
        return machine.chip.cores
    if len(set(by_source.values())) > 1:
        raise InputError(f"{' and '.join(by_source)} must agree. Keep one of them.")
    source, cores = next(iter(by_source.items()))
    allowed = ("1",) if machine.chip.target == "trn1" else ("1", "2")
    if cores not in allowed:
        raise InputError(f"{source} cannot be: it must be {' or '.join(allowed)} on {machine.name}.")
    return int(cores)


def defaults(vendor: str, machine: Machine | None, environ: Variables, options: RuntimeOptions) -> dict[str, str]:
    """Return the value of each variable that we set for a `vendor`, given the user's own variables `environ`."""
    ours = _neuron(machine, environ, options) if vendor == "neuron" else _gpu(vendor, environ, options)
    # A variable of flags already includes the user's own flags.
    return {name: value if name.endswith("_FLAGS") else environ.get(name, value) for name, value in ours.items()}


def cpu_defaults(environ: Variables) -> dict[str, str]:
    """Return the variables that we set for a run on the CPU, given the user's own variables `environ`."""
    # By default XLA orders a step so that many operations can run at once, which holds far more arrays. Each device
    # has only one core, and so gains nothing by that.
    flag = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
    return _xla_flags(environ, {flag: "(no)?xla_cpu_(enable_concurrency_optimized_scheduler|scheduler_type)"})


def _xla_flags(environ: Variables, ours: Mapping[str, str]) -> dict[str, str]:
    """Return `XLA_FLAGS` with our flags, unless it names a file of flags, as it does if it begins with no dash."""
    names_file = environ.get("XLA_FLAGS", "").strip()[:1] not in ("", "-")
    return {} if names_file else {"XLA_FLAGS": _with_flags("XLA_FLAGS", environ, ours)}


def _with_flags(variable: str, environ: Variables, ours: Mapping[str, str]) -> str:
    """Put our flags before the user's. `ours` maps each flag to a pattern for the user's flags that replace it."""
    theirs = environ.get(variable, "")
    missing = [flag for flag, pattern in ours.items() if not re.search(rf"(?<!\S)-*(?:{pattern})", theirs)]
    return " ".join([*missing, theirs]).strip()


def _neuron(machine: Machine | None, environ: Variables, options: RuntimeOptions) -> dict[str, str]:
    flags = {
        "--model-type=transformer": "model-type",
        "--distribution-strategy=llm-training": "distribution-strategy",
        # `train.precision` alone decides what is rounded to a smaller dtype, as on every other device.
        "--auto-cast=none": "auto-cast(?!-)",
    }
    variables = {}
    if machine:
        chip = machine.chip
        flags[f"--target={chip.target}"] = "target"
        variables["NEURON_PLATFORM_TARGET_OVERRIDE"] = str(chip.target)
        if chip.target != "trn1":
            flags[f"--logical-nc-config={chip.cores}"] = "logical-nc-config|lnc"
            variables[_LNC] = str(chip.cores)
    if options.compile_cache:
        variables["NEURON_COMPILE_CACHE_URL"] = str(cache_home() / "neuron")
    else:
        flags["--no_cache"] = "no_cache|cache_dir"
    variables["NEURON_CC_FLAGS"] = _with_flags("NEURON_CC_FLAGS", environ, flags)
    # The default limit is 30 s. A large step takes longer, and so does a wait for a process that is tokenising.
    variables["NEURON_RT_EXEC_TIMEOUT"] = str(max(deadlines.DEFAULTS.values()))
    variables["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = "1" if options.precision == "bf16_sr" else "0"
    if options.precision == "bf16_sr":
        variables["NEURON_RT_STOCHASTIC_ROUNDING_SEED"] = str(options.seed)
    if options.profile_folder:
        if environ.get("NEURON_RT_INSPECT_ENABLE") == "1":
            raise InputError("NEURON_RT_INSPECT_ENABLE=1 conflicts with train.profile_start. Unset one of them.")
        variables |= {"NEURON_RT_INSPECT_DEVICE_PROFILE": "1", PROFILE_FOLDER: options.profile_folder}
    return variables | _neuron_processes(machine, environ)


def _neuron_processes(machine: Machine | None, environ: Variables) -> dict[str, str]:
    """Return the variables that join the Neuron runtimes of a job with several processes."""
    count = environ.get("JAX_NUM_PROCESSES", "")
    address, _, port = environ.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")
    if not (count.isdecimal() and int(count) > 1 and port.isdecimal()):
        return {}
    variables = {}
    user_chose_cores = environ.get("NEURON_RT_VISIBLE_CORES") or environ.get("NEURON_RT_NUM_CORES")
    if machine and not user_chose_cores and (cores := ranks.share(machine.devices, environ)):
        variables["NEURON_RT_VISIBLE_CORES"] = f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else str(cores[0])
    # Neuron's collectives meet on a port of their own, next to the coordinator's.
    own_port = int(port) + 1 if int(port) < 65535 else int(port) - 1
    variables["NEURON_RT_ROOT_COMM_ID"] = f"{address}:{own_port}"
    variables["NEURON_PJRT_PROCESS_INDEX"] = environ.get("JAX_PROCESS_ID", "")
    device_counts = environ.get("NEURON_PJRT_PROCESSES_NUM_DEVICES")
    if not device_counts:
        per_process = _visible_devices(machine, {**environ, **variables})
        device_counts = ",".join([str(per_process)] * int(count))
    variables["NEURON_PJRT_PROCESSES_NUM_DEVICES"] = device_counts
    if machine and machine.network_gbits >= _LEAST_EFA_GBITS:
        variables |= _EFA
    return variables


def _visible_devices(machine: Machine | None, environ: Variables) -> int:
    """Return the number of Neuron devices that this process will see."""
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
    # XLA aborts on a flag that it does not know, so only flags that many releases have are used here.
    settings = {
        "enable_latency_hiding_scheduler": "true",
        "enable_triton_gemm": "false",
        # Collectives that are combined across layers have no computation left to overlap. XLA's default limits are
        # small enough, except for reduce-scatters, where it counts one device's shard and not the whole array.
        "reduce_scatter_combine_threshold_bytes": str(4 * 2**20),
        # Only the first process writes the compile cache. If it found its program there, it would skip its share of the
        # autotuning, and hosts with caches of their own would wait a day for that share.
        "shard_autotuning": "false",
    }
    if vendor == "rocm":
        settings["enable_command_buffer"] = ""  # As in AMD's own training set-ups.
    flags = {f"--xla_gpu_{name}={value}": f"(no)?xla_gpu_{name}" for name, value in settings.items()}
    # Near the limit of memory this pass recomputes values unasked, and on a large step it searches for many minutes.
    flags["--xla_disable_hlo_passes=rematerialization"] = "xla_disable_hlo_passes"
    # O1 moves a loop's collectives into the previous or the next iteration, where there is work to overlap. That suits
    # scanned layers and ring attention. In a pipeline's loop it only adds copies.
    variables = {"JAX_OPTIMIZATION_LEVEL": "O1" if options.stages == 1 else "O0"}
    variables |= _xla_flags(environ, flags)
    if "XLA_CLIENT_MEM_FRACTION" not in environ:  # JAX refuses the two names together.
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(Machine.usable_memory)
    if vendor == "rocm":
        # AMD reports NaN losses on an MI350X or MI355X when RCCL picks its warp-speed mode. Others have no such mode.
        variables |= {"HSA_NO_SCRATCH_RECLAIM": "1", "GPU_MAX_HW_QUEUES": "2", "RCCL_WARP_SPEED_AUTO": "0"}
    return variables


def shares_autotuning(environ: Variables) -> bool:
    """Returns whether XLA divides the tuning of a GPU's kernels among the processes, as it does unless told not to."""
    given = re.findall(r"--xla_gpu_shard_autotuning(?:=(\S*))?", environ.get("XLA_FLAGS", ""))
    return not given or given[-1].lower() not in ("false", "0")


def as_shell(variables: Variables) -> list[str]:
    """Write each variable as a quoted shell assignment."""
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
