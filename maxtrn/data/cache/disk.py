"""Numbers in a file of any size. They are read, not mapped, so memory stays flat and a lost file is an error."""

import array
import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.files import reading

_BLOCK = 512  # Numbers that cost no more to read than one.
_MOST_PROBES = 2**18  # Kept for each search tree: 2 MiB.
_SPOTS, _SPOT = 64, 4096


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged or cut short: {why}. Copy it again, or make it anew.")


def spots(count: int, whole: int) -> list[tuple[int, int]]:
    """Ranges that cover up to `whole` items, or else sample them evenly from the first to the last."""
    if count <= whole:
        return [(start, min(start + 2**20, count)) for start in range(0, count, 2**20)]
    starts = (spot * (count - _SPOT) // (_SPOTS - 1) for spot in range(_SPOTS))
    return [(start, start + _SPOT) for start in starts]


class File:
    """One reading of a path. A later one finds the file that is there by then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.size = os.fstat(_opened(self).number).st_size

    def read(self, offset: int, size: int) -> bytes:
        try:
            opened = _opened(self)
            found = os.pread(opened.number, size, offset) if size else b""
            while len(found) < size and (more := os.pread(opened.number, size - len(found), offset + len(found))):
                found += more
        except OSError:
            with reading(self.path):  # Entered only now: it costs more than a read.
                raise
        if len(found) < size:
            raise damaged(self.path, f"it ends before byte {offset + size:,}")
        return found


class _Descriptor:
    """Closed once the cache and every reading thread have let it go."""

    def __init__(self, number: int) -> None:
        self.number, self._close = number, os.close

    def __del__(self) -> None:
        self._close(self.number)


# A corpus may have more files than a process may open.
@functools.lru_cache(maxsize=128)
def _opened(file: File) -> _Descriptor:
    return _Descriptor(os.open(file.path, os.O_RDONLY))


@dataclasses.dataclass(frozen=True, slots=True)
class Numbers:
    """`count` numbers from the byte `offset` on."""

    file: File
    dtype: np.dtype
    offset: int
    count: int

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        """As a slice would, it stops at the last."""
        width, count = self.dtype.itemsize, (stop if stop < self.count else self.count) - start
        return np.frombuffer(self.file.read(self.offset + start * width, count * width if count > 0 else 0), self.dtype)

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])


class Sorted:
    """Searches `numbers`, which rise. Every search begins with the same probes, so those are kept."""

    __slots__ = ("_probes", "numbers")

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers
        # By place in the tree of halvings, as in a heap. One that is 0 is still to be read.
        self._probes = array.array("q", bytes(8 * min(_MOST_PROBES, 2 * numbers.count // _BLOCK + 1)))

    def between(self, least: int, below: int, margin: int = 0) -> tuple[int, np.ndarray]:
        """The index of the first in that range, and all that are in it. A `margin` of 1 adds one on each side."""
        low, high = self._narrow(least)
        low -= low > 0
        found = self.numbers.read(low, high + 1)
        if high + 1 < self.numbers.count and found.item(-1) < below:
            found = self.numbers.read(low, self._narrow(below)[1] + 1)
        first, stop = found.searchsorted((least, below)).tolist()
        first -= first and margin
        return low + first, found[first : stop + margin]

    def _narrow(self, value: int) -> tuple[int, int]:
        """Bounds, at most a block apart, on how many are below `value`."""
        low, high, node, probes, kept = 0, self.numbers.count, 1, self._probes, len(self._probes)
        while high - low > _BLOCK:
            middle = (low + high) // 2
            if not (probe := node < kept and probes[node]):
                probe = self.numbers.at(middle)
                if node < kept:
                    probes[node] = probe
            if probe < value:
                low, node = middle + 1, 2 * node + 1
            else:
                high, node = middle, 2 * node
        return low, high
