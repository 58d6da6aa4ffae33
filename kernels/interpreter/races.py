"""Finding an element of shared HBM that one core writes while the other may be using it."""

import types
from collections.abc import Iterable

import numpy as np

from maxtrn.kernels.interpreter.errors import broken
from maxtrn.kernels.interpreter.shapes import span
from maxtrn.kernels.interpreter.storage import Access, Storage


def _footprint(access: Access) -> np.ndarray:
    """An array with addresses and no memory, for NumPy's exact overlap test. Its elements must never be read."""
    _, _, offset, shape, strides, itemsize = access
    interface = {
        "data": (4096 + offset * itemsize, True),
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"<u{itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _collision(accesses: Iterable[Access]) -> tuple[Access, Access] | None:
    """A sweep by address, so that only views whose ranges meet get the exact test."""
    ranges = []
    for access in accesses:
        low, high = span(*access[2:5])
        ranges.append((low * access[5], (high + 1) * access[5], access))
    open_ranges: list[list[tuple[int, Access, np.ndarray]]] = [[], []]
    for start, stop, access in sorted(ranges):
        core, writes = access[:2]
        footprint = _footprint(access)
        open_ranges[1 - core] = [entry for entry in open_ranges[1 - core] if entry[0] > start]
        for _, other, theirs in open_ranges[1 - core]:
            if (writes or other[1]) and np.shares_memory(footprint, theirs):
                return (other, access) if other[1] else (access, other)
        open_ranges[core].append((stop, access, footprint))
    return None


def check_races(storage: Storage) -> None:
    """Call when both cores have reached a barrier on `storage`, or the end."""
    accesses = storage.accesses
    if not accesses:
        return
    if any(access[1] for access in accesses) and (pair := _collision(accesses)):
        writer, other = pair
        what, where = accesses[other]
        raise broken(
            what,
            f"core {other[0]} {'writes' if other[1] else 'reads'} elements of {storage} that core {writer[0]} writes "
            f"at line {accesses[writer][1][1]}, with no barrier between. "
            "Divide the work by nl.program_id(0), or call nisa.core_barrier on the tensor.",
            where,
        )
    accesses.clear()
