"""The collectives of a compiled program, read from its HLO text."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from maxtrn.config.layouts import Sizes

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
# What may stand between an all-reduce and the slice that makes it a reduce-scatter.
_TRANSPARENT = ("bitcast", "reshape", "transpose", "copy", "convert")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]  # Of the mesh, that a group of devices spans.
    array_bytes: int  # Of the whole array that the group gathers, reduces or exchanges.
    sent_bytes: float  # By one device, each time, with ring algorithms.
    times: int  # In a step: the product of the trip counts of the loops around it.


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    sizes: list[int]  # Bytes of each array of the result.
    kind: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)


class _Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[_Instruction]] = {}
        self.users: dict[str, list[_Instruction]] = defaultdict(list)
        self.entry, body = "", []
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                body = self.computations[header[2]] = []
                self.entry = header[2] if header[1] else self.entry
            elif found := _INSTRUCTION.match(line):
                name, result, kind, arguments, attributes = found.groups("")
                sizes = [math.prod(_numbers(dims)) * int(bits or 8) // 8 for bits, dims in _ARRAY.findall(result)]
                body.append(instruction := _Instruction(name, sizes, kind, arguments, attributes))
                for operand in set(instruction.operands):
                    self.users[operand].append(instruction)

    def walk(self, computation: str, times: int = 1) -> Iterator[tuple[_Instruction, int]]:
        for instruction in self.computations[computation]:
            yield instruction, times
            if instruction.kind in ("while", "call"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                inner = re.findall(r"(?:body|to_apply)=%([\w.-]+)", instruction.attributes)[0]
                if instruction.kind == "while" and not trips and any(one.kind in _KINDS for one, _ in self.walk(inner)):
                    raise ValueError(f"The loop {instruction.name} has collectives, and no known trip count.")
                yield from self.walk(inner, times * (int(trips[1]) if trips else 1))

    def needed_bytes(self, name: str, size: int) -> int:
        """How much of the array `name` is ever read: less than its `size` only if every user slices it."""
        needed = []
        for user in self.users[name]:
            if user.kind == "dynamic-slice":
                needed.append(user.sizes[0])
            elif user.kind in _TRANSPARENT:
                needed.append(self.needed_bytes(user.name, user.sizes[0]) * size // user.sizes[0])
            elif user.kind == "fusion":
                inner = self.computations[re.findall(r"calls=%([\w.-]+)", user.attributes)[0]]
                places = {str(place) for place, operand in enumerate(user.operands) if operand == name}
                needed += [
                    self.needed_bytes(one.name, size)
                    for one in inner
                    if one.kind == "parameter" and one.arguments in places
                ]
            else:
                return size
        return max(needed, default=size)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _groups(attributes: str, devices: int) -> np.ndarray:
    """`[groups, size]` device numbers, from any of XLA's three spellings."""
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return np.array([_numbers(group) for group in found[1].split("},")])
    if found := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", attributes):
        shape, whole, order = (_numbers(text) for text in found.groups(""))
        return np.arange(devices).reshape(whole).transpose(order or range(len(whole))).reshape(shape)
    if found := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes):
        axes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", found[1])}
        whole_text, _, order_text = (found[2] or f"[{devices}]").partition("T")
        if found[2] and "[" not in whole_text:
            ids = np.array(_numbers(whole_text))
        else:
            whole = _numbers(whole_text)
            ids = np.arange(devices).reshape(whole).transpose(_numbers(order_text) or range(len(whole)))
        used = re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", found[3])
        # Each device's group is that of the device with 0 in place of its coordinates along the used axes.
        coordinates = dict(zip(axes, np.indices(tuple(axes.values())), strict=True))
        for name, before, size in used:
            stride = axes[name] // int(before) // int(size) if size else 1
            coordinates[name] = coordinates[name] - coordinates[name] // stride % int(size or axes[name]) * stride
        first = np.ravel_multi_index(tuple(coordinates.values()), tuple(axes.values())).reshape(-1)
        return ids.reshape(-1)[np.argsort(first, kind="stable")].reshape(len(set(first)), -1)
    return np.arange(devices)[None]


def read_collectives(text: str, sizes: Sizes) -> list[Collective]:
    """Every collective in the HLO `text` of a program for a mesh of `sizes`.

    XLA's CPU compiler writes a reduce-scatter as an all-reduce and a slice; that pair counts as one.
    """
    program, found = _Program(text), []
    for instruction, times in program.walk(program.entry):
        if (kind := instruction.kind) not in _KINDS:
            continue
        groups = _groups(instruction.attributes, math.prod(sizes.values()))
        places = np.unravel_index(groups, tuple(sizes.values()))
        axes = tuple(axis for axis, place in zip(sizes, places, strict=True) if (place != place[:, :1]).any())
        count, arrays = groups.shape[1], [(instruction.name, sum(instruction.sizes))]
        if kind == "all-reduce" and len(instruction.sizes) > 1:
            arrays = [(part.name, part.sizes[0]) for part in program.users[instruction.name]]
        for name, size in arrays:
            label, whole, sent = kind, size, size * (count - 1) / count
            if kind == "all-reduce":
                # What stays of the gathering half is what the slice keeps beyond this device's own share.
                needed = max(program.needed_bytes(name, size), size // count)
                label, sent = "all-reduce" if needed == size else "reduce-scatter", sent + needed - size / count
            elif kind == "reduce-scatter":
                whole, sent = size * count, sent * count
            elif kind == "collective-permute":
                sent = size
            found.append(Collective(label, axes, whole, sent, times))
    return found


def sent_by_axis(collectives: list[Collective]) -> dict[str, int]:
    """Bytes that one device sends in a step. A group that spans several axes has their names joined by `+`."""
    sent: dict[str, float] = defaultdict(float)
    for collective in collectives:
        sent["+".join(collective.axes)] += collective.sent_bytes * collective.times
    return {axes: round(count) for axes, count in sent.items() if axes}
