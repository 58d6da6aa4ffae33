"""Turns what the planner finds doomed on a machine into findings, for `check` to report and `launch` to refuse."""

import math

from maxtrn.config.layouts import Sizes
from maxtrn.config.schema import Config
from maxtrn.hardware.chips import GIB
from maxtrn.hardware.wiring import Wiring
from maxtrn.planning.fitting import overrides_to_fit
from maxtrn.planning.plan import Plan, routing_advice
from maxtrn.tools.check.report import Finding


def routing_finding(config: Config, wiring: Wiring, sizes: Sizes) -> Finding | None:
    """Returns why the chips cannot route a mesh of `sizes`, with the nearest mesh that they can."""
    problem = wiring.layout_problem(sizes)
    return Finding(problem, routing_advice(config, wiring, math.prod(sizes.values()))) if problem else None


def memory_needed(plan: Plan) -> str:
    return f"{sum(plan.memory.values()) / GIB:,.1f} GiB of a device's {plan.usable_bytes / GIB:.1f}"


def memory_finding(plan: Plan) -> Finding | None:
    """Returns by how much the step does not fit, with the overrides that make it fit if there are any."""
    if plan.fits:
        return None
    changes = " ".join(overrides_to_fit(plan))
    remedy = f"To fit on this mesh, add: {changes}" if changes else "`maxtrn plan --search` finds a layout that fits."
    return Finding(f"The step would need {memory_needed(plan)}.", remedy)
