"""One allocation: its bytes, what has been written to it, and when it was in use."""

import functools
import math
from typing import NamedTuple

import numpy as np
from maxtrn.kernels.interpreter.constants import ON_CHIP, MemoryRegion
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE
from maxtrn.kernels.interpreter.errors import Site, call_site

# A byte's mark says how it was last written. The bits other than WRITTEN decide whether a matmul may add to it.
UNWRITTEN = 0
WRITTEN = 1
SUMMED = WRITTEN | 2  # By the tensor engine.
ZEROED = WRITTEN | 4  # By a memset of zero.

Address = tuple[int, int]  # A partition, and a byte within it.


class Access(NamedTuple):
    """One core's read or write of a view of shared HBM. `offset` and `strides` are in elements."""

    core: int
    writes: bool
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous array in row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Lifetime:
    """When a tensor was in use. This is separate from `Storage`, so that the data is freed when the kernel drops it."""

    # The core's clock at the allocation, the first use and the last use.
    allocated = 0
    first = 0
    last = 0
    expired = False  # It belongs to the body of a dynamic loop that has ended.
    start: int | None = None  # The byte in a partition, if the kernel placed it.

    def __init__(self, buffer: MemoryRegion, row_bytes: int, site: Site) -> None:
        self.buffer = buffer
        self.row_bytes = row_bytes
        self.site = site


class Storage:
    """The memory of one `nl.ndarray` or one argument. All views of that tensor share it."""

    data: np.ndarray | None = None  # Bytes. A dry run has none.
    mark: int | None = UNWRITTEN  # The mark of every byte, or None once they differ.
    marks: np.ndarray | None = None  # The mark of each byte, once they differ. A dry run has none.
    written_bytes = 0  # Repeats included. It lets a dry run see that an output cannot be complete.
    address: Address | None = None  # Set if the kernel placed it.
    # For shared HBM under two cores: the instruction and line of each access since the last barrier.
    accesses: dict[Access, tuple[str, Site]] | None = None
    is_argument = False
    scalar_access: tuple[str, Site] | None = None  # A scalar_load or scalar_store of it, which no output may have.

    def __init__(self, shape: tuple[int, ...], dtype: str, buffer: MemoryRegion, name: str = "") -> None:
        self.shape = shape
        self.dtype = dtype
        self.buffer = buffer
        self.name = name
        self.strides = dense_strides(shape)
        self.on_chip = buffer in ON_CHIP
        self.first_free_axis = 1 if self.on_chip else 0
        self.row_bytes = self.strides[0] * ITEMSIZE[dtype]  # On chip, the bytes in a partition.
        self.pitch = self.row_bytes  # Between partitions in `data`; placed tiles lie in one wider array.
        self.nbytes = self.row_bytes * shape[0]
        self.writes: list[tuple[Access, np.ndarray]] = []  # Beside `accesses`: what each write left, in order.
        self.site = call_site()
        self.lifetime = Lifetime(buffer, self.row_bytes, self.site)

    def __str__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"the {self.buffer.name} tensor{name} {self.dtype}{list(self.shape)} from line {self.site[1]}"
