"""`maxtrn check --hardware`: checks a config for a machine that is not here, by tracing it on virtual devices."""

import math
import os

from maxtrn.config.layouts import Sizes, check_layout
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, counted
from maxtrn.hardware import environment, runtime
from maxtrn.hardware.chips import Machine
from maxtrn.hardware.wiring import Wiring
from maxtrn.planning.plan import Plan, with_vocabulary
from maxtrn.planning.tables import picks_text
from maxtrn.tools.check.estimates import memory_finding, memory_needed, routing_finding
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import CheckReport, Finding
from maxtrn.training.setup import Setup, layout_on, runtime_options


def sizes_to_check(config: Config, machine: Machine, nodes: int) -> tuple[Sizes, Finding | None]:
    """Returns the mesh on all the devices. If the config does not suit them, it returns its smallest, and why."""
    count = machine.devices * nodes
    try:
        return check_layout(config, count, Wiring.of(machine).routes), None
    except InputError as error:
        # The program is much the same on fewer replicas.
        return check_layout(config), Finding(f"The config does not suit {count:,} devices.", str(error))


def check_for(config: Config, machine: Machine, nodes: int, *, will_compile: bool = False) -> CheckReport:
    """Checks `config` for `nodes` of `machine`. If the caller `will_compile` the step, memory is left to that."""
    report = CheckReport()
    chip = machine.chip
    count = machine.devices * nodes
    runtime.stay_on_cpu(count)
    config = with_vocabulary(config)
    devices_text = f"{counted(count, 'device')} of {chip.name}"
    report.add_lines("Machine", f"{nodes} x {machine.name}: {devices_text}, traced on this CPU")
    # This host's XLA variables say nothing about that machine's, but a compiler that runs here reads them.
    inherited = {name: value for name, value in os.environ.items() if will_compile or name.startswith("NEURON_")}
    job = {"JAX_NUM_PROCESSES": str(nodes), "JAX_COORDINATOR_ADDRESS": "FIRST_HOST:1234", "JAX_PROCESS_ID": "RANK"}
    variables = environment.defaults(chip.vendor, machine, inherited | job, runtime_options(config))
    report.add_lines("Environment", *environment.as_shell(variables))

    sizes, unsuited = sizes_to_check(config, machine, nodes)
    if unsuited:
        report.add_findings(unsuited)
    else:
        plan = Plan.of(config, machine, nodes).as_run()
        config = plan.config
        _check_plan(plan, report, checks_memory=not will_compile)
    if config.kernels.interpret:
        report.add_findings(Finding("kernels.interpret runs kernels on the CPU.", "Unset it for an accelerator."))
        config = config.replace("kernels", interpret=False)
    devices = runtime.virtual_devices(math.prod(sizes.values()))
    check_program(Setup(config, layout_on(config, devices, sizes, runtime.StandIn(chip, machine))), report)
    return report


def _check_plan(plan: Plan, report: CheckReport, checks_memory: bool) -> None:
    if unroutable := routing_finding(plan.config, Wiring.of(plan.machine), plan.work.sizes):
        report.add_findings(unroutable)
    cautions = [(warning, "`maxtrn plan --search` finds faster layouts.") for warning in plan.warnings()]
    cautions += filter(None, [plan.size_caution()])
    report.add_findings(*(Finding(what, remedy, is_caution=True) for what, remedy in cautions))
    if plan.instructions:
        report.add_lines("Machine", f"instructions, by estimate: at least {plan.instructions:,} a core in one pass")
    if plan.picks:
        report.add_lines("Machine", picks_text(plan))
    if checks_memory:
        report.add_lines("Machine", f"memory, by estimate: {memory_needed(plan)}")
        if too_large := memory_finding(plan):
            report.add_findings(too_large)
