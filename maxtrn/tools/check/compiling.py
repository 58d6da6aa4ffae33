"""`maxtrn check --compile`: puts the training step through XLA's GPU compiler with no GPU, and reads the result."""

import math
import os

import jax

from maxtrn.config.layouts import Sizes
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, counted
from maxtrn.hardware import absent_gpus, environment, runtime
from maxtrn.hardware.chips import GIB, Machine
from maxtrn.planning.gpu_speeds import GpuSpeeds
from maxtrn.planning.roofline import Roofline
from maxtrn.planning.tables import size_text
from maxtrn.registry import Rows
from maxtrn.storage.files import JsonObject
from maxtrn.tables import format_table
from maxtrn.tools.check.report import CheckReport, Finding
from maxtrn.training.rl.rollouts import sampling_programs
from maxtrn.training.setup import Setup, layout_on, runtime_options

Figures = JsonObject  # What `check --compile --json` prints as `compiled`.
# These skip the polishing of each kernel's machine code. The kernels, their order and their memory stay the same.
_QUICKER = "--xla_gpu_disable_gpuasm_optimizations=true --xla_llvm_disable_expensive_passes=true"
_SAMPLER = "The sampler's two programs compile too. The figures leave them out, and `maxtrn plan` estimates them."
_SMALLEST_SHARE_SHOWN = 0.002  # Of the step's time.


def start_compiler(machine: Machine) -> None:
    """Starts JAX with the flags that a run on `machine` would have. Nothing in this process may have started it."""
    flags = environment.defaults("cuda", machine, os.environ, environment.RuntimeOptions()).get("XLA_FLAGS")
    if flags:
        runtime.set_variables({"XLA_FLAGS": f"{flags} {_QUICKER}"})
    runtime.stay_on_cpu(1)
    jax.config.update("jax_enable_compilation_cache", False)


def compile_step(config: Config, sizes: Sizes, machine: Machine) -> tuple[Setup, jax.stages.Compiled]:
    """Compiles the training step for a mesh of `sizes` of `machine`'s GPUs. `model.vocab_size` must be filled in."""
    variables = environment.defaults("cuda", machine, os.environ, runtime_options(config))
    jax.config.update("jax_optimization_level", variables["JAX_OPTIMIZATION_LEVEL"])
    devices = absent_gpus.compile_only_devices(machine, math.prod(sizes.values()))
    setup = Setup(config, layout_on(config, devices, sizes, runtime.StandIn(machine.chip)))
    if config.train.needs.rows is Rows.PROMPTS:  # The run could take no step without these.
        for program in sampling_programs(setup).values():
            program.trace().lower().compile()
    return setup, setup.compile_step()


def read_figures(setup: Setup, compiled: jax.stages.Compiled, machine: Machine) -> Figures:
    """Returns the memory, kernels, collectives and time of `compiled`, for one device and one step."""
    memory = compiled.memory_analysis()
    text = compiled.as_text()
    data = setup.config.data
    if memory is None or text is None:
        raise InputError(f"JAX {jax.__version__} does not show what it compiled. {absent_gpus.INSTALL}")
    roofline = Roofline(text, setup.layout.mesh.shape, machine)
    # The state is both an argument and a result, in the same memory.
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    kernels = sorted(roofline.kernels.items(), key=lambda item: -item[1].seconds)
    collectives = sorted(roofline.collectives.items(), key=lambda item: -item[1].waiting_seconds)
    return {
        "devices": setup.layout.mesh.size,
        "bytes_per_device": memory.argument_size_in_bytes + results + memory.temp_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "workspace_bytes": roofline.workspace_bytes,
        "step_seconds": roofline.step_seconds,
        "mfu": setup.mfu(data.batch_size * data.seq_len / roofline.step_seconds),
        "kernels": [
            {**name._asdict(), "launches": total.launches, "moved_bytes": round(total.bytes), "seconds": total.seconds}
            for name, total in kernels
        ],
        "collectives": [
            {
                **name._asdict(),
                "launches": total.launches,
                "sent_bytes": round(total.bytes),
                "seconds": total.seconds,
                "waiting_seconds": total.waiting_seconds,
            }
            for name, total in collectives
            if name.axes
        ],
        "assumptions": _assumptions(machine, roofline) + [_SAMPLER] * (setup.config.train.needs.rows is Rows.PROMPTS),
    }


def _assumptions(machine: Machine, roofline: Roofline) -> list[str]:
    flags = os.environ.get("XLA_FLAGS", "").removesuffix(_QUICKER).strip()
    unknown = f"{counted(roofline.unknown_loops, 'loop')} of unknown length counted once, so the time is too low."
    return [
        "These are estimates. Nothing ran on a GPU, and no rate below was measured.",
        str(GpuSpeeds(machine)),
        "A kernel takes as long as its arithmetic or its memory traffic, whichever is slower. Launches are free, and "
        "collectives run one at a time and do not slow the kernels beside them. So a tiny model's time is too low.",
        "Each row is one document, which is the most work for attention. Experts get even shares of the tokens.",
        *([unknown] if roofline.unknown_loops else []),
        "MFU is against the bf16 peak and counts attention's masked half, so FP8 and long rows raise it.",
        "The bytes are the compiler's, with no autotuning. cuDNN's workspace is worked out from its shapes.",
        f"JAX {jax.__version__} compiled at level {jax.config.values['jax_optimization_level']}, with {flags}",
    ]


def describe(figures: Figures, machine: Machine, nodes: int, report: CheckReport) -> None:
    """Adds `figures` to `report`, with a finding if the step does not fit."""
    report.figures["compiled"] = figures
    step_seconds = figures["step_seconds"]
    waiting_seconds = sum(collective["waiting_seconds"] for collective in figures["collectives"])
    devices = f"{figures['devices']:,} x {machine.chip.name}"
    if figures["devices"] < machine.devices * nodes:
        devices += f", since the config does not suit {machine.devices * nodes:,}"
    memory = f"{size_text(figures['bytes_per_device'])} of {machine.usable_bytes / GIB:.1f} GiB"
    if figures["workspace_bytes"]:
        memory += f", and up to {size_text(figures['workspace_bytes'])} more for cuDNN's workspace"
    report.add_lines(
        "Compiled",
        f"by XLA for {devices}; these are estimates for one device and one step",
        f"memory: {memory}",
        f"time: {_milliseconds(step_seconds)}, of which {_milliseconds(waiting_seconds)} waits for collectives",
        f"MFU: {figures['mfu']:.1%}",
    )

    shown = [kernel for kernel in figures["kernels"] if kernel["seconds"] >= _SMALLEST_SHARE_SHOWN * step_seconds]
    rest = [kernel for kernel in figures["kernels"] if kernel not in shown]
    rows = [_kernel_row(f"{kernel['operation']}: {kernel['kernel']}", [kernel]) for kernel in shown]
    if rest:
        rows.append(_kernel_row("all the smaller ones", rest))
    report.add_lines("Compiled", *_table_lines([("operation: kernel", "launches", "moves", "takes"), *rows]))
    if figures["collectives"]:
        headings = ("collective", "launches", "sends", "takes", "not overlapped")
        report.add_lines("Compiled", *_table_lines([headings, *map(_collective_row, figures["collectives"])]))
    report.add_lines("Assumptions", *figures["assumptions"])

    needed = figures["bytes_per_device"] + figures["workspace_bytes"]
    if needed > machine.usable_bytes:
        what = f"The compiled step needs {needed / GIB:,.1f} GiB of a device's {machine.usable_bytes / GIB:.1f}."
        remedy = (
            "A run would try a smaller micro-batch and more remat, unless you have set them. "
            "`maxtrn plan --search` finds a layout that fits."
        )
        report.add_findings(Finding(what, remedy))


def _kernel_row(name: str, kernels: list[Figures]) -> tuple[str, ...]:
    total = {key: sum(kernel[key] for kernel in kernels) for key in ("launches", "moved_bytes", "seconds")}
    return name, f"{total['launches']:,}", size_text(total["moved_bytes"]), _milliseconds(total["seconds"])


def _collective_row(collective: Figures) -> tuple[str, ...]:
    name = f"{collective['kind']} over {' and '.join(collective['axes'])}"
    times = (_milliseconds(collective[key]) for key in ("seconds", "waiting_seconds"))
    return name, f"{collective['launches']:,}", size_text(collective["sent_bytes"]), *times


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds >= 1e-3 else 3}f} ms"


def _table_lines(rows: list[tuple[str, ...]]) -> list[str]:
    return format_table(rows, align="lr", indent=2, gap=3).splitlines()
