"""Finding an element of shared HBM that one core writes while the other may be using it.

Both may write an element if they leave the same bits there, since then their order does not matter.
"""

import types
from collections.abc import Iterable, Iterator

import numpy as np
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.shapes import span
from maxtrn.kernels.interpreter.storage import Access, Storage


def _footprint(access: Access) -> np.ndarray:
    """Returns an array with addresses and no memory, for NumPy's exact overlap test.

    Its elements must never be read.
    """
    _, _, offset, shape, strides, itemsize = access
    interface = {
        "data": (4096 + offset * itemsize, True),
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"<u{itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _collisions(accesses: Iterable[Access]) -> Iterator[tuple[Access, Access]]:
    """Yield each write together with each access by the other core that overlaps it.

    This sweeps by address, so that only views whose ranges meet get the exact test.
    """
    ranges = []
    for access in accesses:
        low, high = span(access.offset, access.shape, access.strides)
        ranges.append((low * access.itemsize, (high + 1) * access.itemsize, access))
    open_ranges: list[list[tuple[int, Access, np.ndarray]]] = [[], []]
    for start, stop, access in sorted(ranges):
        other_core = 1 - access.core
        footprint = _footprint(access)
        open_ranges[other_core] = [entry for entry in open_ranges[other_core] if entry[0] > start]
        for _, other, theirs in open_ranges[other_core]:
            if (access.writes or other.writes) and np.shares_memory(footprint, theirs):
                yield (other, access) if other.writes else (access, other)
        open_ranges[access.core].append((stop, access, footprint))


def _within(raw: np.ndarray, access: Access) -> np.ndarray:
    """Returns the elements that `access` reaches in an array of the tensor's bytes, as unsigned integers."""
    _, _, offset, shape, strides, itemsize = access
    return np.ndarray(shape, f"u{itemsize}", raw, offset * itemsize, [stride * itemsize for stride in strides])


def _disagreement(storage: Storage) -> np.ndarray:
    """For each byte, 1 if both cores wrote it and their last values differ."""
    values, written = np.zeros((2, 2, storage.nbytes), np.uint8)
    for access, found in storage.writes:
        target = _within(values[access.core], access)
        target[...] = found.view(target.dtype)
        _within(written[access.core], access)[...] = np.iinfo(target.dtype).max
    return (written.all(0) & (values[0] != values[1])).view(np.uint8)


def _differ(disagreement: np.ndarray, first: Access, second: Access) -> bool:
    """Returns whether two writes share a byte on which the cores disagree."""
    if not _within(disagreement, first).any():
        return False
    shared = np.zeros_like(disagreement)
    _within(shared, first)[...] = _within(disagreement, first)
    return bool(_within(shared, second).any())


def check_races(storage: Storage) -> None:
    """Check the accesses to `storage`, and forget them.

    Call this when both cores are at a barrier on it, or at the end.
    """
    accesses = storage.accesses
    disagreement = None
    if not accesses:
        return
    has_writes = any(access.writes for access in accesses)
    collisions = _collisions(accesses) if has_writes else ()
    for writer, other in collisions:
        if other.writes:
            if not storage.writes:  # A dry run has no values to compare.
                continue
            if disagreement is None:
                disagreement = _disagreement(storage)
            if not _differ(disagreement, writer, other):
                continue
        what, where = accesses[other]
        _, (_, writers_line) = accesses[writer]
        raise kernel_error(
            what,
            f"core {other.core} {'writes different values to' if other.writes else 'reads'} elements of {storage} that "
            f"core {writer.core} writes at line {writers_line}, with no barrier between. "
            "Divide the work by nl.program_id(0), or call nisa.core_barrier on the tensor.",
            where,
        )
    accesses.clear()
    storage.writes.clear()
