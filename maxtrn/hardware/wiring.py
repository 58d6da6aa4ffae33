"""Which groups of Trainium devices can run a collective together.

In the large instances the chips form a torus: each is linked only to its neighbours in its row and its column. Neuron's
runtime needs the chips of a group to form a ring on those links, and otherwise stops with `no_hier no_mesh`.
Here, devices are numbered in the order of their ids, node after node.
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
    """The links between the devices of a job. The network is assumed to join any two devices of different nodes.

    Attributes:
        machine: the kind of node.
        devices_per_node: how many devices of each node the job uses.
        first_device: the index, in its node, of the first device that the job uses.
    """

    machine: Machine
    devices_per_node: int
    first_device: int = 0

    @classmethod
    def of(cls, machine: Machine) -> "Wiring":
        """Return the wiring of a job that uses whole nodes."""
        return cls(machine, machine.devices)

    @property
    def rule(self) -> str:
        """A sentence that tells the user which meshes can be routed on a torus."""
        rows, columns = self.machine.torus or (1, 1)
        row = self.machine.devices // rows
        return (
            "Multiply the axes' sizes from mesh.tensor outwards: each product must divide a chip's "
            f"{row // columns} devices, equal a row's {row}, or be a multiple of a node's {self.machine.devices}."
        )

    def ring_through(self, group: Sequence[int]) -> list[int] | None:
        """Order `group` so that each device is linked to the next, and the last to the first. None if no order does."""
        if not self.machine.torus:
            return list(group)
        # The devices of the group, by node and then by chip.
        nodes: dict[int, dict[int, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for device in group:
            nodes[device // self.devices_per_node][self._chip(device)].append(device)
        ring: list[int] = []
        for chips in nodes.values():
            order = _ring_of_chips(self.machine.torus, tuple(sorted(chips)))
            # The runtime also refuses a group that takes more devices of one chip than of another.
            if order is None or len(set(map(len, chips.values()))) > 1:
                return None
            for chip in order:
                ring += chips[chip]
        return ring

    def group_problem(self, group: Sequence[int]) -> str | None:
        """Return why `group` cannot gather, reduce or exchange an array, or None if it can."""
        if self.ring_through(group):
            return None
        chips = sorted({self._chip(device) for device in group})
        return f"the group of devices {_listed(group)} lies on the chips {_listed(chips)}, and forms no ring"

    def permute_problem(self, pairs: Iterable[tuple[int, int]]) -> str | None:
        """Return why a permute of (source, target) `pairs` cannot be routed, or None if it can.

        AWS allows only closed rings of direct links.
        """
        targets = dict(pairs)
        only_receiving = set(targets.values()) - set(targets)
        if only_receiving:
            return f"device {min(only_receiving)} receives and does not send, so the chain forms no ring"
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
        """Return, in whole sentences, why a mesh of `sizes` cannot be routed, or None if it can."""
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
        """Returns whether every collective of a mesh of `sizes` can be routed."""
        return self.layout_problem(sizes) is None

    def context_ring(self, sizes: Sizes) -> list[int]:
        """Return the indices along `mesh.context`, in an order in which ring attention can pass keys on."""
        group = self._groups(sizes, "context")[0]
        return [group.index(device) for device in self.ring_through(group) or group]

    def _groups(self, sizes: Sizes, axis: str) -> list[list[int]]:
        """Return the groups of devices along `axis`, leaving out those that only repeat the pattern on later nodes."""
        names = list(sizes)
        stride = math.prod(sizes[inner] for inner in names[names.index(axis) + 1 :])
        count = min(math.prod(sizes.values()), math.lcm(stride * sizes[axis], self.devices_per_node))
        groups = np.arange(count).reshape(-1, sizes[axis], stride).swapaxes(1, 2)
        return groups[:, : self.devices_per_node].reshape(-1, sizes[axis]).tolist()

    def _chip(self, device: int) -> int:
        """Return the index, in its node, of the chip that holds `device`."""
        devices_per_chip = self.machine.devices // math.prod(self.machine.torus or (1,))
        return (self.first_device + device % self.devices_per_node) // devices_per_chip


def _are_linked(torus: tuple[int, int], first: int, second: int) -> bool:
    """Returns whether two chips are the same, or are neighbours in a row or a column.

    Rows and columns both wrap round.
    """
    rows, columns = torus
    rows_apart = abs(first // columns - second // columns)
    columns_apart = abs(first % columns - second % columns)
    return min(rows_apart, rows - rows_apart) + min(columns_apart, columns - columns_apart) <= 1


@functools.cache
def _ring_of_chips(torus: tuple[int, int], chips: tuple[int, ...]) -> tuple[int, ...] | None:
    """Search for a closed path over links that visits each of `chips` once, and no other chip."""

    def extend(path: tuple[int, ...]) -> tuple[int, ...] | None:
        if len(path) == len(chips):
            return path if _are_linked(torus, path[-1], path[0]) else None
        for chip in chips:
            if chip not in path and _are_linked(torus, path[-1], chip) and (ring := extend((*path, chip))):
                return ring
        return None

    return extend(chips[:1])


def _listed(numbers: Sequence[int]) -> str:
    """Join `numbers` with commas, and shorten a long list."""
    words = list(map(str, numbers))
    return ", ".join(words if len(words) <= 8 else [*words[:3], "...", words[-1]])
