"""`maxtrn check`."""

import argparse
import math
import os
from pathlib import Path

from maxtrn.cli.arguments import add_overrides, at_least, printable, read_config, read_nodes
from maxtrn.config.layouts import check_layout
from maxtrn.errors import InputError
from maxtrn.hardware.chips import MACHINES, find_machine
from maxtrn.hardware.environment import as_configured
from maxtrn.storage.files import to_json

_MOST_DEVICES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a recipe or YAML; default: a tiny model on all devices"
    )
    add_overrides(parser, "as in mesh.tensor=4")
    parser.add_argument("--hardware", metavar="NAME", help=f"default: the devices here. {', '.join(MACHINES)}")
    parser.add_argument(
        "--nodes", metavar="N", type=at_least(1), help="with --hardware; default: a YAML's own count, else 1"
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
        arguments.config, arguments.overrides = None, [arguments.config, *arguments.overrides]
    fits_rows = not arguments.config and not any(text.startswith("data.batch_size=") for text in arguments.overrides)
    arguments.config = arguments.config or "configs/base.py"
    config = read_config(arguments)
    machine, nodes = arguments.hardware and find_machine(arguments.hardware), read_nodes(arguments)
    machine = machine and as_configured(machine, os.environ, config.mesh.neuron_cores)
    if machine and machine.devices * nodes > _MOST_DEVICES:
        raise InputError(
            f"That is {machine.devices * nodes:,} devices, and the limit is {_MOST_DEVICES:,}. Lower --nodes."
        )
    if not fits_rows:
        check_layout(config)
    from maxtrn.cli import check_compile
    from maxtrn.hardware.absent_gpus import check_can_compile
    from maxtrn.parallel.mesh import find_devices
    from maxtrn.tools.check.elsewhere import check_for
    from maxtrn.tools.check.here import check_here
    from maxtrn.training.setup import runtime_options

    if arguments.compile:
        check_can_compile(machine)
    if fits_rows:
        count = machine.devices * nodes if machine else len(find_devices(config.mesh, options=runtime_options(config)))
        arguments.overrides = [*arguments.overrides, f"data.batch_size={math.lcm(config.data.batch_size, count)}"]
        config = read_config(arguments)
    report = check_for(config, machine, nodes, will_compile=arguments.compile) if machine else check_here(config)
    if arguments.compile and report.has_train_step:
        request = check_compile.Request(arguments.config, arguments.overrides, machine.name, nodes)
        check_compile.add_to_report(request, report)
    print(to_json(report.to_dict(), indent=2) if arguments.json else printable(str(report)))
    return 1 if report.findings else 0
