"""One allocation: its bytes, what has been written to it, and when it was in use."""

import functools
import math
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.constants import ON_CHIP, MemoryRegion
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE
from maxtrn.kernels.interpreter.errors import Site, site

# What a byte holds. The bits beside WRITTEN decide whether a matmul may add to it.
UNWRITTEN = 0
WRITTEN = 1
SUMMED = WRITTEN | 2  # By the tensor engine.
ZEROED = WRITTEN | 4  # By a memset of zero.

# Core, whether it wrote, the view's offset, shape and strides, and the bytes in an element.
Access = tuple[int, bool, int, tuple[int, ...], tuple[int, ...], int]


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Lifetime:
    """What the run remembers of a tensor. It is apart from the data, which goes when the kernel lets go of it."""

    born = first = last = 0  # The core's clock at allocation, and at the first and last use.
    expired = False  # It belongs to the body of a dynamic loop that has ended.
    start: int | None = None  # The byte in a partition, if the kernel placed it.

    def __init__(self, buffer: MemoryRegion, row_bytes: int, site: Site) -> None:
        self.buffer, self.row_bytes, self.site = buffer, row_bytes, site


class Storage:
    data: np.ndarray | None = None  # Bytes. A dry run has none.
    mark: int | None = UNWRITTEN  # What every byte holds, or None once they differ.
    marks: np.ndarray | None = None  # What each byte holds, once they differ. A dry run has none.
    written_bytes = 0  # Repeats included. It lets a dry run see that an output cannot be complete.
    address: tuple[int, int] | None = None  # Partition and byte, if the kernel placed it.
    # For shared HBM under two cores: the instruction and line of each access since the last barrier.
    accesses: dict[Access, tuple[str, Site]] | None = None
    is_argument = False
    scalar_access: tuple[str, Site] | None = None  # A scalar_load or scalar_store of it, which no output may have.

    def __init__(self, shape: tuple[int, ...], dtype: str, buffer: MemoryRegion, name: Any = "") -> None:
        self.shape, self.dtype, self.buffer, self.name = shape, dtype, buffer, name
        self.strides = dense_strides(shape)
        self.on_chip = buffer in ON_CHIP
        self.row_bytes = self.strides[0] * ITEMSIZE[dtype]  # On chip, the bytes in a partition.
        self.pitch = self.row_bytes  # Between partitions in `data`; placed tiles lie in one wider array.
        self.nbytes = self.row_bytes * shape[0]
        self.writes: list[tuple[Access, np.ndarray]] = []  # Beside `accesses`: what each write left, in order.
        self.site = site()
        self.life = Lifetime(buffer, self.row_bytes, self.site)

    def __str__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"the {self.buffer.name} tensor{name} {self.dtype}{list(self.shape)} from line {self.site[1]}"
