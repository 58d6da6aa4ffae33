"""`maxtrn check`: says whether a config will run, on the devices here or on a machine elsewhere."""

import argparse
import math
import os
from pathlib import Path

from maxtrn.cli.arguments import add_overrides, between, printable, read_nodes
from maxtrn.config.layouts import check_layout
from maxtrn.config.limits import MAX_CPU_DEVICES
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.hardware.chips import MACHINES, Machine, find_machine
from maxtrn.hardware.environment import as_configured
from maxtrn.storage.files import to_json
from maxtrn.tools.check.inputs import read_to_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a recipe or YAML; default: a tiny model on all devices"
    )
    add_overrides(parser, "as in mesh.tensor=4")
    parser.add_argument("--hardware", metavar="NAME", help=f"default: the devices here. {', '.join(MACHINES)}")
    parser.add_argument(
        "--nodes",
        metavar="N",
        type=between(1, MAX_CPU_DEVICES),
        help="with --hardware; default: a YAML's own count, else 1",
    )
    parser.add_argument(
        "--compile", action="store_true", help="for an NVIDIA machine: also put the step through XLA's GPU compiler"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if arguments.nodes and not arguments.hardware:
        raise InputError("--nodes needs --hardware. To check a real cluster, run this in each of its processes.")
    if arguments.compile and not arguments.hardware:
        raise InputError("--compile needs --hardware, as in --hardware h100. On a GPU, check compiles a step anyway.")
    if arguments.config and "=" in arguments.config and not Path(arguments.config).exists():
        # No CONFIG was given, and argparse took the first override for it.
        arguments.overrides = [arguments.config, *arguments.overrides]
        arguments.config = None
    # The default model is to check the devices, so its batch is made to suit any number of them.
    has_batch = bool(arguments.config) or any(text.startswith("data.batch_size=") for text in arguments.overrides)
    arguments.config = arguments.config or "configs/base.py"
    named = find_machine(arguments.hardware) if arguments.hardware else None
    config, unchecked = read_to_check(arguments.config, arguments.overrides, named)
    nodes = read_nodes(arguments)
    machine = _configure_machine(named, nodes, config) if named else None
    if has_batch:
        check_layout(config)

    # These load JAX, so bad input is refused before them.
    from maxtrn.cli import check_compile
    from maxtrn.hardware.absent_gpus import check_can_compile
    from maxtrn.parallel.mesh import find_devices
    from maxtrn.tools.check.elsewhere import check_for
    from maxtrn.tools.check.here import check_here
    from maxtrn.training.setup import runtime_options

    if machine and arguments.compile:
        check_can_compile(machine)
    if not has_batch:
        count = machine.devices * nodes if machine else len(find_devices(config.mesh, options=runtime_options(config)))
        arguments.overrides = [*arguments.overrides, f"data.batch_size={math.lcm(config.data.batch_size, count)}"]
        config, unchecked = read_to_check(arguments.config, arguments.overrides, named)
    report = check_for(config, machine, nodes, will_compile=arguments.compile) if machine else check_here(config)
    if machine and arguments.compile and report.has_train_step:
        request = check_compile.Request(arguments.config, arguments.overrides, machine.name, nodes)
        check_compile.add_to_report(request, report, config.mesh.memory_gib)
    report.add_lines("Unchecked", *unchecked)
    print(to_json(report.to_dict(), indent=2) if arguments.json else printable(str(report)))
    return 1 if report.findings else 0


def _configure_machine(named: Machine, nodes: int, config: Config) -> Machine:
    machine = as_configured(named, os.environ, config.mesh.neuron_cores)
    devices = machine.devices * nodes
    if devices > MAX_CPU_DEVICES:
        raise InputError(f"That is {devices:,} devices, and the limit is {MAX_CPU_DEVICES:,}. Lower --nodes.")
    return machine
