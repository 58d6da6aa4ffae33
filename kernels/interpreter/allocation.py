"""`nl.ndarray`: new tensors, and the limits on any one of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter import dtypes
from maxtrn.kernels.interpreter.chips import PARTITIONS, PSUM_BYTES
from maxtrn.kernels.interpreter.constants import ON_CHIP, SBUF, SHARED_HBM, MemoryRegion
from maxtrn.kernels.interpreter.core import Core, current
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.shapes import integer
from maxtrn.kernels.interpreter.storage import WRITTEN, Address, Storage
from maxtrn.kernels.interpreter.tensor import NkiTensor

_WHAT = "nl.ndarray"


def capacity(core: Core, buffer: MemoryRegion) -> int:
    """Return the usable bytes in each partition of SBUF or PSUM."""
    return core.chip.usable_sbuf_bytes if buffer is SBUF else PSUM_BYTES


def ndarray(
    shape: Sequence[int] | int, dtype: str, buffer: MemoryRegion = SBUF, name: str = "", address: Address | None = None
) -> NkiTensor:
    core = current(_WHAT)
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    shape = tuple([integer(size, _WHAT) for size in sizes])
    if not shape or min(shape) < 1:
        raise kernel_error(_WHAT, f"the shape {shape} holds nothing. Give every axis a positive size.")
    if type(buffer) is not MemoryRegion:
        raise kernel_error(_WHAT, f"{buffer!r} is not a memory. Use nl.sbuf, nl.psum, nl.shared_hbm or nl.private_hbm.")
    storage = Storage(shape, dtypes.check_dtype(dtype, _WHAT), buffer, name)
    if buffer in ON_CHIP:
        _place(core, storage, address)
    elif address is not None:
        raise kernel_error(_WHAT, "only tiles in SBUF or PSUM take an address. Leave it out.")
    elif buffer is SHARED_HBM:
        storage = _shared(core, storage)
    if storage.data is None and not core.dry:
        storage.data = np.zeros(storage.nbytes, np.uint8)
    return NkiTensor.of(storage)


def _place(core: Core, storage: Storage, address: Address | None) -> None:
    """Check that a new tile fits on the chip, and add it to the core."""
    shape = storage.shape
    buffer = storage.buffer
    partition, start = address or (0, 0)
    if len(shape) < 2:
        raise kernel_error(_WHAT, f"a tile needs a partition axis and a free axis. Make the shape ({shape[0]}, 1).")
    if not 0 <= partition <= PARTITIONS - shape[0]:
        raise kernel_error(_WHAT, f"{storage} reaches past the chip's {PARTITIONS} partitions. Tile its first axis.")
    room = capacity(core, buffer)
    if not 0 <= start <= room - storage.row_bytes:
        raise kernel_error(
            _WHAT,
            f"{storage} ends at byte {start + storage.row_bytes:,} of a partition, "
            f"but {core.chip.name} has {room:,} usable. Tile its free axes.",
        )
    storage.lifetime.allocated = core.clock
    core.tiles.append(storage.lifetime)
    if address is not None:
        storage.address = (partition, start)
        storage.lifetime.start = start
        if not core.dry:
            # Placed tiles share bytes, so one that overlaps another spoils it as it would on the chip.
            if buffer not in core.arenas:
                core.arenas[buffer] = np.zeros(PARTITIONS * room, np.uint8)
            storage.data = core.arenas[buffer][partition * room + start :]
            storage.pitch = room


def _shared(core: Core, storage: Storage) -> Storage:
    """Return the storage for a new tensor in shared HBM. The n-th allocation there is the same tensor on both cores."""
    if core.shared_count == len(core.shared):
        storage.accesses = {} if core.lnc == 2 else None
        core.shared.append(storage)
    known = core.shared[core.shared_count]
    if (known.shape, known.dtype) != (storage.shape, storage.dtype):
        raise kernel_error(_WHAT, f"the other core made {known} here. Allocate shared HBM alike on both cores.")
    core.shared_count += 1
    return known


def storage_from_array(array: Any, what: str, name: str, dry: bool) -> Storage:
    """Allocate shared HBM that holds a copy of `array`. In a dry run only its shape and dtype are used."""
    dtype = np.dtype(array.dtype).name
    if dtype in ("float64", "int64", "uint64"):
        raise kernel_error(what, f"{name} is {dtype}, and the chip has no 64-bit types. Cast it to {dtype[:-2]}32.")
    shape = tuple(map(int, array.shape))
    if not shape or not all(shape):
        raise kernel_error(what, f"{name} has the shape {shape}. Give it at least one axis, and none of size 0.")
    storage = Storage(shape, dtypes.check_dtype(dtype, what), SHARED_HBM, name)
    storage.mark = WRITTEN
    if not dry:
        storage.data = np.array(array, order="C").reshape(-1).view(np.uint8)
    return storage
