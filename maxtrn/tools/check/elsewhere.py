"""Checking a config for a machine that is not here."""

import math
import os

from maxtrn.config.layouts import Sizes, check_layout
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, counted
from maxtrn.hardware import environment, runtime
from maxtrn.hardware.chips import GIB, Machine
from maxtrn.hardware.wiring import Wiring
from maxtrn.planning.plan import Plan, routing_advice, with_vocabulary
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import Finding, Report
from maxtrn.training.setup import Setup, layout_on, runtime_options


def sizes_to_check(config: Config, machine: Machine, nodes: int) -> tuple[Sizes, Finding | None]:
    """The mesh on all the devices. If the config does not suit them: its smallest mesh, and why."""
    count = machine.devices * nodes
    try:
        return check_layout(config, count, Wiring.of(machine).routes), None
    except InputError as error:
        # The program is much the same on fewer replicas.
        return check_layout(config), Finding(f"The config does not suit {count:,} devices.", str(error))


def check_for(config: Config, machine: Machine, nodes: int, *, will_compile: bool = False) -> Report:
    """If the caller `will_compile` the step, the compiler's figure for memory replaces the planner's."""
    report, chip, count = Report(), machine.chip, machine.devices * nodes
    runtime.stay_on_cpu(count)
    config = with_vocabulary(config)
    report.say("Machine", f"{nodes} x {machine.name}: {counted(count, 'device')} of {chip.name}, traced on this CPU")
    # The variables of this laptop's XLA say nothing about that machine's, but a compiler that runs here reads them.
    own = {name: value for name, value in os.environ.items() if will_compile or name.startswith("NEURON_")}
    job = {"JAX_NUM_PROCESSES": str(nodes), "JAX_COORDINATOR_ADDRESS": "FIRST_HOST:1234", "JAX_PROCESS_ID": "RANK"}
    report.say(
        "Environment",
        *environment.as_shell(environment.defaults(chip.vendor, machine, own | job, runtime_options(config))),
    )
    sizes, unsuited = sizes_to_check(config, machine, nodes)
    if unsuited:
        report.note(unsuited)
    else:
        _check_plan(Plan.of(config, machine, nodes), report, checks_memory=not will_compile)
    if config.kernels.interpret:
        report.note(Finding("kernels.interpret runs kernels on the CPU.", "Unset it for an accelerator."))
        config = config.replace("kernels", interpret=False)
    devices = runtime.virtual_devices(math.prod(sizes.values()))
    check_program(Setup(config, layout_on(config, devices, sizes, runtime.StandIn(chip, machine))), report)
    return report


def _check_plan(plan: Plan, report: Report, checks_memory: bool) -> None:
    wiring, sizes = Wiring.of(plan.machine), plan.work.sizes
    if problem := wiring.layout_problem(sizes):
        report.note(Finding(problem, routing_advice(plan.config, wiring, math.prod(sizes.values()))))
    cautions = [(warning, "`maxtrn plan --search` finds faster layouts.") for warning in plan.warnings()]
    cautions += filter(None, [plan.size_caution()])
    report.note(*(Finding(what, remedy, is_caution=True) for what, remedy in cautions))
    if plan.instructions:
        report.say("Machine", f"instructions, by estimate: at least {plan.instructions:,} a core in one pass")
    if checks_memory:
        need = f"{sum(plan.memory.values()) / GIB:,.1f} GiB of a device's {plan.usable_bytes / GIB:.1f}"
        report.say("Machine", f"memory, by estimate: {need}")
        if not plan.fits:
            report.note(Finding(f"The step would need {need}.", "`maxtrn plan --search` finds a layout that fits."))
