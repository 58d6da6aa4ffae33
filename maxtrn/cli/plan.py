"""`maxtrn plan` estimates a config's memory, traffic and time on a named machine."""

import argparse
import os

from maxtrn.cli.arguments import add_config, between, read_config, read_nodes
from maxtrn.config.layouts import check_layout
from maxtrn.config.limits import MAX_CPU_DEVICES, MAX_DEVICES
from maxtrn.config.vendors import for_vendor
from maxtrn.errors import InputError
from maxtrn.hardware.chips import MACHINES, find_machine
from maxtrn.hardware.environment import as_configured
from maxtrn.hardware.wiring import Wiring
from maxtrn.logs import log
from maxtrn.storage.files import to_json

_RANKED = 10
_NO_FIT = "No remat or micro-batch fits on this mesh. --search tries the other meshes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--hardware", metavar="NAME", required=True, help=", ".join(MACHINES))
    parser.add_argument(
        "--nodes", metavar="N", type=between(1, MAX_DEVICES), help="default: a YAML's own count, else 1"
    )
    parser.add_argument("--search", action="store_true", help="rank the mesh, remat and micro-batch choices that fit")
    parser.add_argument("--compile", action="store_true", help="also compile the step for that many virtual devices")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments)
    machine = as_configured(find_machine(arguments.hardware), os.environ, config.mesh.neuron_cores)
    config = for_vendor(config, machine.chip.vendor)
    arguments.nodes = read_nodes(arguments)
    devices = machine.devices * arguments.nodes
    most = MAX_CPU_DEVICES if arguments.compile else MAX_DEVICES
    if devices > most:
        raise InputError(f"That is {devices:,} devices, and the limit is {most:,}. Lower --nodes.")
    if not arguments.search:
        try:
            check_layout(config, devices, Wiring.of(machine).routes)
        except InputError as error:
            raise InputError(f"{error}\n--search finds layouts that also fit in memory.") from None
    from maxtrn.hardware import runtime

    runtime.stay_on_cpu(devices if arguments.compile else 1)
    from maxtrn.planning import tables
    from maxtrn.planning.fitting import overrides_to_fit
    from maxtrn.planning.plan import Plan, search

    if arguments.search:
        plans = search(config, machine, arguments.nodes)
    else:
        plans = [Plan.of(config, machine, arguments.nodes).as_run()]
    best = plans[0]
    facts = best.to_dict()
    text = [tables.plan_text(best)]
    if not (best.fits or arguments.search):
        facts["overrides_to_fit"] = changes = overrides_to_fit(best)
        text.append(f"To fit on this mesh, add: {' '.join(changes)}" if changes else _NO_FIT)
    if arguments.compile:
        from maxtrn.training.compile_ahead import compile_ahead

        log.info(f"Compiling the step for {devices:,} virtual devices")
        facts["compiled"] = compile_ahead(best.config, best.work.sizes).figures()
        text.append(tables.comparison_text(facts["compiled"]))
    if arguments.search:
        fitting = [plan for plan in plans if plan.fits]
        facts["overrides"] = best.overrides()
        facts["ranking"] = [{**plan.to_dict(), "overrides": plan.overrides()} for plan in fitting[:_RANKED]]
        if fitting:
            text.append(
                f"The fastest of the {len(fitting):,} choices that fit\n{tables.ranking_text(fitting[:_RANKED])}"
            )
        verdict = "The best, shown above" if fitting else "Nothing fits; use more nodes. The smallest, shown above"
        text.append(f"{verdict}:\n{' '.join(best.overrides())}")
    print(to_json(facts, indent=2) if arguments.json else "\n\n".join(text))
