"""The collectives of a compiled program."""

import dataclasses
import math
import re
from collections import defaultdict

import numpy as np

from maxtrn.config.layouts import Sizes
from maxtrn.planning.hlo import Instruction, Program, numbers

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]  # Of the mesh, that a group of devices spans.
    array_bytes: int  # Of the whole array that the group gathers, reduces or exchanges.
    sent_bytes: float  # By one device, each time, with ring algorithms.
    times: int  # In a step: the product of the trip counts of the loops around it.


def device_groups(attributes: str, devices: int) -> np.ndarray:
    """`[groups, size]` device numbers, from any of XLA's three spellings. A permute's are (source, target)."""
    if found := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return np.array([numbers(group) for group in found[1].split("},")])
    if found := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", attributes):
        shape, whole, order = (numbers(text) for text in found.groups(""))
        return np.arange(devices).reshape(whole).transpose(order or range(len(whole))).reshape(shape)
    if found := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes):
        axes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", found[1])}
        whole_text, _, order_text = (found[2] or f"[{devices}]").partition("T")
        if found[2] and "[" not in whole_text:
            ids = np.array(numbers(whole_text))
        else:
            whole = numbers(whole_text)
            ids = np.arange(devices).reshape(whole).transpose(numbers(order_text) or range(len(whole)))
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
    """Returns every collective in the HLO `text` of a CPU's program for a mesh of `sizes`.

    XLA's CPU compiler writes a reduce-scatter as an all-reduce and a slice; that pair counts as one.
    """
    program = Program(text)
    found = []
    for instruction, times in program.walk(program.entry):
        if instruction.kind not in KINDS:
            continue
        if instruction.kind != "all-reduce":
            found.append(describe(program, instruction, sizes, times))
            continue
        axes, count = _group(instruction, sizes)
        for array in program.users[instruction.name] if len(instruction.arrays) > 1 else [instruction]:
            # What stays of the gathering half is what the slice keeps beyond this device's own share.
            needed = max(program.needed_bytes(array), array.bytes // count)
            sent = array.bytes * (count - 2) / count + needed
            kind = "all-reduce" if needed == array.bytes else "reduce-scatter"
            found.append(Collective(kind, axes, array.bytes, sent, times))
    return found


def describe(program: Program, instruction: Instruction, sizes: Sizes, times: int) -> Collective:
    """Returns the collective that `instruction` is, or starts."""
    kind = instruction.kind.removesuffix("-start")
    axes, count = _group(instruction, sizes)
    given = sum(operand.bytes for operand in program.operands(instruction))
    whole = given * count if kind == "all-gather" else given
    # An all-reduce is a reduce-scatter and then an all-gather.
    rounds = 2 if kind == "all-reduce" else 1
    sent = whole if kind == "collective-permute" else rounds * whole * (count - 1) / count
    return Collective(kind, axes, whole, sent, times)


def _group(instruction: Instruction, sizes: Sizes) -> tuple[tuple[str, ...], int]:
    """Returns the mesh axes that each group of a collective's devices spans, and how many devices are in one."""
    groups = device_groups(instruction.attributes, math.prod(sizes.values()))
    places = np.unravel_index(groups, tuple(sizes.values()))
    axes = tuple(axis for axis, place in zip(sizes, places, strict=True) if (place != place[:, :1]).any())
    return axes, groups.shape[1]


def sent_by_axis(collectives: list[Collective]) -> dict[str, int]:
    """Bytes that one device sends in a step. A group that spans several axes has their names joined by `+`."""
    sent: dict[str, float] = defaultdict(float)
    for collective in collectives:
        sent["+".join(collective.axes)] += collective.sent_bytes * collective.times
    return {axes: round(count) for axes, count in sent.items() if axes}
