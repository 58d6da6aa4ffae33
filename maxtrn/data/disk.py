"""Reads and searches arrays of numbers in files of any size.

The files are read, not mapped into memory. So memory use stays flat, and a file that is lost raises an error where a
mapped one would crash the process.
"""

import array
import dataclasses
import errno
import functools
import os
from pathlib import Path
from typing import Protocol

import numpy as np

from maxtrn.data.streams import DataChangedError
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


def changed(name: Path | str) -> DataChangedError:
    """Returns the error for a file that was written to, replaced or removed while it was in use."""
    return DataChangedError(
        f"{name} was changed or removed while it was being read. "
        "Restore it, and run the command again. To use its new content instead, let whatever writes it finish first, "
        "and set another run.dir if a run has already trained on the old."
    )


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    """Returns what differs after any write to a file. A program can set `mtime` back, but not `ctime`."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Bytes(Protocol):
    """The content of a file, which any thread may read at any offset."""

    path: Path

    def read(self, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes from `offset` on."""


class File:
    """The `Bytes` of a file as it is now. Once it has changed, reading raises `DataChangedError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status: os.stat_result | None = None
        self._version = (0, 0, 0)
        with reading(path):
            _descriptor(self)
        self.size = self._version[0]

    def read(self, offset: int, size: int, refuse_change: bool = True) -> bytes:
        """Returns exactly `size` bytes from `offset` on. A caller that has checksums can do without `refuse_change`."""
        try:
            descriptor = _descriptor(self)
            content = os.pread(descriptor.number, size, offset) if size else b""
            while len(content) < size:
                more = os.pread(descriptor.number, size - len(content), offset + len(content))
                if not more:
                    self.check_unchanged(descriptor)
                    raise damaged(self.path, f"it ends before byte {offset + size:,}")
                content += more
            # The system stamps a file before it changes the content, so a look after the read misses nothing.
            if refuse_change and version_of(os.fstat(descriptor.number)) != self._version:
                self.check_unchanged(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise changed(self.path) from None
            with reading(self.path):  # Entered only after a failure, because it costs more than a read.
                raise
        return content

    def check_unchanged(self, descriptor: "_Descriptor") -> None:
        """Raises `DataChangedError` if the open file's content may differ from what it was when first opened."""
        before = self._status
        now = os.fstat(descriptor.number)
        if before and version_of(now) != version_of(before) and not _only_access_differs(before, now):
            raise changed(self.path)
        self._status = now
        self._version = version_of(now)


def _only_access_differs(before: os.stat_result, now: os.stat_result) -> bool:
    """Returns whether `chmod`, `chown` or a hard link explains why a file's `ctime` has moved."""

    def differs(*names: str) -> bool:
        return any(getattr(before, name) != getattr(now, name) for name in names)

    is_same_file = now.st_nlink > 0 and not differs("st_ino", "st_size", "st_mtime_ns")
    return is_same_file and differs("st_mode", "st_uid", "st_gid", "st_nlink")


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
    descriptor = _Descriptor(os.open(file.path, os.O_RDONLY))
    file.check_unchanged(descriptor)
    return descriptor


@dataclasses.dataclass(frozen=True, slots=True)
class DiskArray:
    """A flat array of `count` numbers, which starts at the byte `offset` of `file`."""

    file: Bytes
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

    Every search begins by probing the same few elements, so their values are remembered. It ends by reading up to
    `block` numbers.
    """

    __slots__ = ("_block", "_probes", "numbers")

    def __init__(self, numbers: DiskArray, block: int | None = None) -> None:
        self.numbers = numbers
        self._block = block or _BLOCK
        # The search tree, laid out as a heap: node n has the children 2n and 2n + 1. A 0 is a value not yet read.
        self._probes = array.array("q", bytes(8 * min(_MAX_PROBES, 2 * numbers.count // self._block + 1)))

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
        """Returns a lower and an upper bound, at most a block apart, on how many numbers are below `value`."""
        low = 0
        high = self.numbers.count
        node = 1
        probes = self._probes
        remembered = len(probes)
        block = self._block
        while high - low > block:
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
