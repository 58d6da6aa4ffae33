"""Reads and searches arrays of numbers in files of any size.

The files are read, not mapped into memory. So memory use stays flat, and a file that is lost raises an error where a
mapped one would crash the process.
"""

import array
import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.files import reading

_BLOCK = 512  # Reading this many numbers costs no more than reading one.
_MAX_PROBES = 2**18  # How many values a `SortedArray` remembers: 2 MiB.
_SAMPLES = 64
_SAMPLE_LENGTH = 4096


def damaged(path: Path, why: str) -> InputError:
    """Returns the error for a binary file whose content makes no sense."""
    return InputError(f"{path} is damaged or cut short: {why}. Copy it again, or make it anew.")


def sample_ranges(count: int, read_all_up_to: int) -> list[tuple[int, int]]:
    """Returns `(start, stop)` ranges that cover `count` items, or that sample them evenly if there are too many.

    The samples include the first item and the last. Token digests are made from them, so they must never change.
    """
    if count <= read_all_up_to:
        return [(start, min(start + 2**20, count)) for start in range(0, count, 2**20)]
    starts = (sample * (count - _SAMPLE_LENGTH) // (_SAMPLES - 1) for sample in range(_SAMPLES))
    return [(start, start + _SAMPLE_LENGTH) for start in starts]


class File:
    """A file that any thread may read at any offset. A new `File` of the same path sees the file that is there then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.size = os.fstat(_descriptor(self).number).st_size

    def read(self, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes from `offset` on, or raises `InputError`."""
        try:
            descriptor = _descriptor(self)
            content = os.pread(descriptor.number, size, offset) if size else b""
            while len(content) < size:
                more = os.pread(descriptor.number, size - len(content), offset + len(content))
                if not more:
                    raise damaged(self.path, f"it ends before byte {offset + size:,}")
                content += more
        except OSError:
            with reading(self.path):  # Entered only after a failure, because it costs more than a read.
                raise
        return content


class _Descriptor:
    """An open file descriptor, which is closed once the cache below and every reading thread have dropped it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._close = os.close  # When Python exits, the module `os` may be gone before this object.

    def __del__(self) -> None:
        self._close(self.number)


# A corpus may have more files than a process may keep open.
@functools.lru_cache(maxsize=128)
def _descriptor(file: File) -> _Descriptor:
    return _Descriptor(os.open(file.path, os.O_RDONLY))


@dataclasses.dataclass(frozen=True, slots=True)
class DiskArray:
    """A flat array of `count` numbers, which starts at the byte `offset` of `file`."""

    file: File
    dtype: np.dtype
    offset: int
    count: int

    @property
    def end(self) -> int:
        """The offset of the first byte after the array."""
        return self.offset + self.count * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the slice `[start:stop]`. As with any slice, `stop` may be past the end."""
        width = self.dtype.itemsize
        count = (stop if stop < self.count else self.count) - start  # Every row comes here, and `min` is slower.
        return np.frombuffer(self.file.read(self.offset + start * width, count * width if count > 0 else 0), self.dtype)

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])


class SortedArray:
    """Binary search in a `DiskArray` whose numbers are in rising order.

    Every search begins by probing the same few elements, so their values are remembered.
    """

    __slots__ = ("_probes", "numbers")

    def __init__(self, numbers: DiskArray) -> None:
        self.numbers = numbers
        # The search tree, laid out as a heap: node n has the children 2n and 2n + 1. A 0 is a value not yet read.
        self._probes = array.array("q", bytes(8 * min(_MAX_PROBES, 2 * numbers.count // _BLOCK + 1)))

    def between(self, least: int, below: int, margin: int = 0) -> tuple[int, np.ndarray]:
        """Returns the numbers with `least <= number < below`, after the index of the first that is returned.

        A `margin` of 1 adds the neighbour on each side, where there is one.
        """
        low, high = self._narrow(least)
        if low:
            low -= 1
        block = self.numbers.read(low, high + 1)
        if high + 1 < self.numbers.count and block.item(-1) < below:
            block = self.numbers.read(low, self._narrow(below)[1] + 1)
        first, stop = block.searchsorted((least, below)).tolist()
        if first:
            first -= margin
        return low + first, block[first : stop + margin]

    def _narrow(self, value: int) -> tuple[int, int]:
        """Returns a lower and an upper bound, at most `_BLOCK` apart, on how many numbers are below `value`."""
        low = 0
        high = self.numbers.count
        node = 1
        probes = self._probes
        remembered = len(probes)
        while high - low > _BLOCK:
            middle = (low + high) // 2
            probe = probes[node] if node < remembered else 0
            if not probe:
                probe = self.numbers.at(middle)
                if node < remembered:
                    probes[node] = probe
            if probe < value:
                low = middle + 1
                node = 2 * node + 1
            else:
                high = middle
                node = 2 * node
        return low, high
