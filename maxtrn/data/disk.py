"""Numbers in a file of any size. They are read, not mapped, so memory stays flat and a lost file is an error."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from maxtrn.data.streams import reading
from maxtrn.errors import InputError

_BLOCK = 512  # Numbers that cost no more to read than one.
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
            opened, parts = _opened(self), []
            while size and (part := os.pread(opened.number, size, offset)):
                parts.append(part)
                offset, size = offset + len(part), size - len(part)
        except OSError:
            with reading(self.path):  # Entered only now: a search makes many reads, and it costs more than one.
                raise
        if size:
            raise damaged(self.path, f"it ends before byte {offset + size:,}")
        return b"".join(parts)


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
        width, count = self.dtype.itemsize, max(0, min(stop, self.count) - start)
        return np.frombuffer(self.file.read(self.offset + start * width, count * width), self.dtype)

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def search(self, value: int) -> int:
        """Of sorted numbers: how many are below `value`."""
        low, high = 0, self.count
        while high - low > _BLOCK:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.at(middle) < value else (low, middle)
        return low + int(self.read(low, high).searchsorted(value))

    def between(self, least: int, below: int) -> tuple[int, np.ndarray]:
        """Of sorted numbers: the index of the first in that range, and all that are in it."""
        first = self.search(least)
        found = self.read(first, first + _BLOCK)
        if len(found) and found[-1] < below:
            found = self.read(first, self.search(below))
        return first, found[: found.searchsorted(below)]
