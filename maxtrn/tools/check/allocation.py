"""Checks a config against the devices that a launch asks for. The planner, and JAX, load only for a known machine."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

from maxtrn.config.layouts import Sizes, check_layout, clashes, given_sizes, mesh_sizes
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, counted
from maxtrn.hardware.chips import Machine
from maxtrn.hardware.environment import as_configured
from maxtrn.hardware.ranks import Variables
from maxtrn.hardware.wiring import Wiring
from maxtrn.tools.launch.devices import CPU, Devices

if TYPE_CHECKING:
    from maxtrn.planning.workload import Subject

_ANY_DEPTH = 2**20  # More layers than any pipeline has stages.
_MOST_DEVICES = 128  # Of any node: a trn2.48xlarge with one physical core in each.


@dataclasses.dataclass
class Allocation:
    """Says whether a config can run on some number of nodes of one kind.

    Attributes:
        config: A resolved config.
        has_shape: Whether its model's shape is the one that will be trained. If not, the mesh need not divide it.
        devices: What each node has.
        environ: The ranks' variables.
        by_slurm: Whether Slurm gives the ranks their devices.
    """

    config: Config
    has_shape: bool
    devices: Devices
    environ: Variables
    by_slurm: bool = False

    def __post_init__(self) -> None:
        if "data.batch_size" in self.config.train.pick:
            from maxtrn.training.budget.sizing import for_any_mesh

            self.config = for_any_mesh(self.config)
        if not self.has_shape:  # Every mesh divides a size of 0.
            sizes = dict.fromkeys(("width", "heads", "kv_heads", "mlp_width", "experts"), 0)
            self.config = self.config.replace("model", layers=_ANY_DEPTH, **sizes)

    def unchecked(self, processes: int) -> str | None:
        """Returns a line that says what is not checked for want of a machine or a shape, and how to have it checked."""
        if self.devices.vendor == CPU:
            return None
        counts = self._per_node(processes)
        if not self.devices.machine:
            parts = ["memory"]
            if self.devices.vendor in (None, "neuron"):
                parts.append("Trainium's routing")
            if len(counts) != 1:
                parts.append("the mesh and the batch against the number of devices")
            return f"{'; '.join(parts)}. To check {'those' if parts[1:] else 'it'}, name the machine with --hardware."
        if not counts:
            return "the mesh, its routing and memory. A NEURON_RT_* variable chooses the devices."
        if not self.has_shape:
            return "memory, and the mesh against the model's shape. They need the starting model."
        return "memory. The sizes are picked when training starts." if self.config.train.pick else None

    def problem(self, nodes: int, processes: int) -> str | None:
        """Returns why the config cannot run on `nodes` with `processes` ranks on each, and a fix. None if it can."""
        try:
            if count := self._cpu_devices(nodes * processes):
                check_layout(self.config, count)
            elif not self._per_node(processes):
                self._check_for_any_machine(nodes * processes)
        except InputError as error:
            return str(error)
        problems = [self._problem_with(count, nodes, processes) for count in self._per_node(processes)]
        if not problems or None in problems:
            return None
        if len(problems) > 1:
            return f"As Trainium2: {problems[1]}\nAs Trainium1: {problems[0]}"
        return problems[0]

    def works(self, nodes: int, processes: int) -> bool:
        """Returns whether `problem` is None. It is much quicker for a mesh that does not divide, as it seeks no fix."""
        counts = [count * nodes for count in self._per_node(processes)]
        cpu_count = self._cpu_devices(nodes * processes)
        if (cpu_count and not self._divides(cpu_count)) or (counts and not any(map(self._divides, counts))):
            return False
        return self.problem(nodes, processes) is None

    def _check_for_any_machine(self, ranks: int) -> None:
        """Refuses a mesh that works on no devices at all, or on no number that `ranks` could have between them."""
        check_layout(self.config)
        if ranks > 1 and not any(self._divides(ranks * each) for each in range(1, _MOST_DEVICES + 1)):
            raise InputError(
                f"The mesh and data.batch_size={self.config.data.batch_size} do not suit {ranks:,} ranks, whatever "
                "number of devices each has. Change the number of nodes, or add --hardware NAME to be told what works."
            )

    def _divides(self, count: int) -> bool:
        try:
            return not any(clashes(self.config, mesh_sizes(self.config.mesh, count, self.config.common_width)))
        except InputError:
            return False

    def _cpu_devices(self, ranks: int) -> int | None:
        """Returns the number of CPU devices that the mesh must suit, if there is one."""
        mesh = self.config.mesh
        if mesh.cpu_devices:  # `maxtrn train` holds the mesh to this, whatever devices it then finds.
            return mesh.cpu_devices * ranks
        if self.devices.vendor == CPU and ranks > 1:  # One process would take as many as suit the batch.
            return math.lcm(math.prod(given_sizes(mesh).values()), ranks)
        return None

    def _per_node(self, processes: int) -> list[int]:
        return self.devices.counts(self.environ, self.config.mesh.neuron_cores, processes, self.by_slurm)

    def _problem_with(self, per_node: int, nodes: int, processes: int) -> str | None:
        if per_node % processes:
            return f"{processes} processes cannot share a node's {per_node} devices evenly. Change --processes."
        known = self.devices.machine
        machine = known and as_configured(known, self.environ, self.config.mesh.neuron_cores)
        wiring = machine and Wiring(machine, per_node)
        where = f"On {counted(nodes, 'node')} of {counted(per_node, 'device')}"
        try:
            sizes = check_layout(self.config, per_node * nodes, lambda sizes: not wiring or wiring.routes(sizes))
        except InputError as error:
            return f"{where}: {error}"
        problem = self._planner_problem(machine, wiring, sizes, nodes) if machine and wiring else None
        return problem and f"{where}: {problem}"

    def _planner_problem(self, machine: Machine, wiring: Wiring, sizes: Sizes, nodes: int) -> str | None:
        if not self.has_shape:
            problem = wiring.layout_problem(sizes)
            return problem and f"{problem} {wiring.rule}"
        from maxtrn.planning.plan import Plan
        from maxtrn.tools.check.estimates import memory_finding, routing_finding

        if finding := routing_finding(self.config, wiring, sizes):
            return f"{finding.what} {finding.remedy}"
        if self.config.train.pick:
            return None
        config, subject = self._planned
        finding = memory_finding(Plan(config, subject, sizes, machine, nodes).as_run())
        return finding and f"{finding.what} That is an estimate. {finding.remedy}"

    @functools.cached_property
    def _planned(self) -> tuple[Config, "Subject"]:
        from maxtrn.planning.plan import with_vocabulary
        from maxtrn.planning.workload import Subject

        config = with_vocabulary(self.config)
        return config, Subject(config)
