"""Which groups of Trainium devices can run a collective together.

Neuron's runtime needs the chips of a group to form a ring on the links between them. Otherwise it stops with
`no_hier no_mesh`. Devices are numbered in id order, node after node.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from maxtrn.config.layouts import Sizes, named_sizes
from maxtrn.hardware.chips import Machine


@dataclasses.dataclass(frozen=True)
class Wiring:
    """The links of a job on `machine`. The network is taken to join any two devices of different nodes."""

    machine: Machine
    devices_per_node: int  # Those in use.
    first_device: int = 0  # The place of the first of them in its node.

    @classmethod
    def of(cls, machine: Machine) -> "Wiring":
        """For a job that uses whole nodes."""
        return cls(machine, machine.devices)

    @property
    def rule(self) -> str:
        """Which meshes can be routed on a torus, as a sentence."""
        rows, columns = self.machine.torus or (1, 1)
        row = self.machine.devices // rows
        return (
            "Multiply the axes' sizes from mesh.tensor outwards: each product must divide a chip's "
            f"{row // columns} devices, equal a row's {row}, or be a multiple of a node's {self.machine.devices}."
        )

    def ring_through(self, group: Sequence[int]) -> list[int] | None:
        """`group` in an order in which each device is linked to the next, and the last to the first, if it has one."""
        if not self.machine.torus:
            return list(group)
        nodes: dict[int, dict[int, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for device in group:
            nodes[device // self.devices_per_node][self._chip(device)].append(device)
        ring: list[int] = []
        for chips in nodes.values():
            order = _ring_of_chips(self.machine.torus, tuple(sorted(chips)))
            # The runtime also refuses a group that takes more devices of one chip than of another.
            if order is None or len(set(map(len, chips.values()))) > 1:
                return None
            ring += [device for chip in order for device in chips[chip]]
        return ring

    def group_problem(self, group: Sequence[int]) -> str | None:
        """Why `group` cannot gather, reduce or exchange an array, if it cannot."""
        if self.ring_through(group):
            return None
        chips = sorted({self._chip(device) for device in group})
        return f"the group of devices {_listed(group)} lies on the chips {_listed(chips)}, and forms no ring"

    def permute_problem(self, pairs: Iterable[tuple[int, int]]) -> str | None:
        """Why each source of `pairs` cannot send to its target. AWS allows only closed rings of direct links."""
        targets = dict(pairs)
        if ends := sorted(set(targets.values()) - set(targets)):
            return f"device {ends[0]} receives and does not send, so the chain forms no ring"
        for source, target in targets.items():
            is_within_node = source // self.devices_per_node == target // self.devices_per_node
            chips = self._chip(source), self._chip(target)
            if self.machine.torus and is_within_node and not _are_linked(self.machine.torus, *chips):
                return (
                    f"device {source} sends to device {target}, but the chips {chips[0]} and {chips[1]} have no link, "
                    "so the group forms no ring"
                )
        return None

    def layout_problem(self, sizes: Sizes) -> str | None:
        """Why a mesh of `sizes` cannot be routed, in whole sentences, if it cannot."""
        if not self.machine.torus:
            return None
        for axis in reversed(list(sizes)):
            for group in self._groups(sizes, axis):
                problem = self.group_problem(group)
                if axis == "stage" and not problem:
                    problem = self.permute_problem(zip(group, [*group[1:], group[0]], strict=True))
                if problem:
                    return f"{self.machine.name} cannot route {named_sizes(sizes)}. Along mesh.{axis}, {problem}."
        return None

    def routes(self, sizes: Sizes) -> bool:
        return self.layout_problem(sizes) is None

    def context_ring(self, sizes: Sizes) -> list[int]:
        """The places along `mesh.context`, in the order in which its ring can pass keys on."""
        group = self._groups(sizes, "context")[0]
        return [group.index(device) for device in self.ring_through(group) or group]

    def _groups(self, sizes: Sizes, axis: str) -> list[list[int]]:
        """The groups along `axis`, up to where they repeat on later nodes."""
        names = list(sizes)
        stride = math.prod(sizes[inner] for inner in names[names.index(axis) + 1 :])
        count = min(math.prod(sizes.values()), math.lcm(stride * sizes[axis], self.devices_per_node))
        groups = np.arange(count).reshape(-1, sizes[axis], stride).swapaxes(1, 2)
        return groups[:, : self.devices_per_node].reshape(-1, sizes[axis]).tolist()

    def _chip(self, device: int) -> int:
        chips = math.prod(self.machine.torus or (1,))
        return (self.first_device + device % self.devices_per_node) // (self.machine.devices // chips)


def _are_linked(torus: tuple[int, int], first: int, second: int) -> bool:
    """Whether two chips are the same, or neighbours in a row or a column. Both wrap round."""
    gaps = [abs(a - b) for a, b in zip(divmod(first, torus[1]), divmod(second, torus[1]), strict=True)]
    return sum(min(gap, size - gap) for gap, size in zip(gaps, torus, strict=True)) <= 1


@functools.cache
def _ring_of_chips(torus: tuple[int, int], chips: tuple[int, ...]) -> tuple[int, ...] | None:
    """A closed path over links that visits each of `chips` once, and no other chip."""

    def extend(path: tuple[int, ...]) -> tuple[int, ...] | None:
        if len(path) == len(chips):
            return path if _are_linked(torus, path[-1], path[0]) else None
        onward = (chip for chip in chips if chip not in path and _are_linked(torus, path[-1], chip))
        return next(filter(None, (extend((*path, chip)) for chip in onward)), None)

    return extend(chips[:1])


def _listed(numbers: Sequence[int]) -> str:
    words = list(map(str, numbers))
    return ", ".join(words if len(words) <= 8 else [*words[:3], "...", words[-1]])
