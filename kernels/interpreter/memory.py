"""Reading and writing through views, with a record of what has been written."""

from collections.abc import Callable
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE, NUMPY, convert, fp32
from maxtrn.kernels.interpreter.errors import site
from maxtrn.kernels.interpreter.objects import VirtualRegister
from maxtrn.kernels.interpreter.storage import WRITTEN, Access
from maxtrn.kernels.interpreter.tensor import NkiTensor, inside

_EACH_BYTE = {1: 0x01, 2: 0x0101, 4: 0x01010101}


def _strided(view: NkiTensor, raw: Any, dtype: Any, pitch: int) -> np.ndarray:
    itemsize = ITEMSIZE[view.dtype]
    offset, strides = view.offset * itemsize, [stride * itemsize for stride in view.strides]
    if view.storage.on_chip:
        partition, column = divmod(offset, strides[0])
        offset, strides[0] = partition * pitch + column, pitch
    return np.ndarray(view.shape, dtype, raw, offset, strides)


def contents(view: NkiTensor) -> np.ndarray:
    """The elements themselves, unchecked."""
    return _strided(view, view.storage.data, NUMPY[view.dtype], view.storage.pitch)


def _marks(view: NkiTensor) -> np.ndarray:
    """The marks of each element's bytes as one integer, so that a view of another type sees the right ones."""
    return _strided(view, view.storage.marks, f"u{ITEMSIZE[view.dtype]}", view.storage.row_bytes)


def marked(view: NkiTensor, mark: int) -> Any:
    """Which elements carry `mark`: an array, one bool for them all, or None where a dry run cannot tell."""
    storage = view.storage
    if storage.mark is not None:
        return storage.mark & mark == mark
    if storage.marks is None:
        return None
    bits = mark * _EACH_BYTE[ITEMSIZE[view.dtype]]
    return _marks(view) & bits == bits


def unwritten(view: NkiTensor) -> str | None:
    """Words for the part of `view` that nothing has written, if there is one."""
    written = marked(view, WRITTEN)
    if written is None:
        short = view.storage.written_bytes < view.size * ITEMSIZE[view.dtype] and view.is_contiguous()
        return "unwritten elements" if short else None
    if np.all(written):
        return None
    return f"unwritten elements (first {[int(n) for n in np.unravel_index(np.argmin(written), view.shape)]})"


def value_of(core: Core, index: Any) -> Any:
    """What a register or a tile of indices holds, or None in a dry run that cannot know."""
    if not isinstance(index, VirtualRegister):
        return read(core, index)
    if not index.written:
        raise core.error("a register is read before it is written. Give register_alloc a value.")
    return index.value


def displaced(core: Core, view: NkiTensor, index: int, skip: bool = False) -> NkiTensor | None:
    """An indirect view at one value of its index, or None if that is out of bounds and may be skipped."""
    assert view.indirection
    _, stride, extent, per_row = view.indirection
    shape = (1, *view.shape[1:]) if per_row else view.shape
    moved = NkiTensor(view.storage, shape, view.strides, view.offset + index * stride, view.dtype)
    if 0 <= index < extent and inside(moved):
        return moved
    if skip:
        return None
    raise core.error(f"the run-time index {index} is out of bounds for {view.storage}. Keep it in range.")


def settled(core: Core, view: NkiTensor, skip: bool = False) -> NkiTensor | None:
    """`view` with its run-time index applied. It stays indirect if the index is unknown or differs by row."""
    if view.indirection is None:
        return view
    index = value_of(core, view.indirection.source)
    if index is None or view.indirection.per_row or not core.weight:
        return view
    return displaced(core, view, np.asarray(index).item(), skip)


def _access(core: Core, view: NkiTensor, writing: bool) -> Access:
    return core.index, writing, view.offset, view.shape, view.strides, ITEMSIZE[view.dtype]


def _use(core: Core, view: NkiTensor, writing: bool) -> NkiTensor:
    if view.indirection:
        view = settled(core, view) or view
    storage, life = view.storage, view.storage.life
    life.last = core.clock
    if not life.first:
        life.first = core.clock
    if life.expired:
        raise core.error(f"{storage} was made inside a dynamic loop that has ended. Allocate it before the loop.")
    if storage.accesses is not None and core.weight and not view.indirection:
        access = _access(core, view, writing)
        if access not in storage.accesses:
            storage.accesses[access] = (core.instruction, site())
    return view


def read(core: Core, view: NkiTensor) -> Any:
    """The elements of `view`, in its own shape and type, or None in a dry run."""
    view = _use(core, view, False)
    storage = view.storage
    if not storage.mark and core.weight and (gap := unwritten(view)):
        shared = ", and call nisa.core_barrier if the other core does" if storage.accesses is not None else ""
        raise core.error(f"reads {gap} in a view of {storage}. Write them first{shared}.")
    return None if core.dry else contents(view)


def write(core: Core, view: NkiTensor, values: Any, mark: int = WRITTEN, where: Any = None) -> None:
    """Round `values` to the view's type and store them. `where` is a mask of the elements to write."""
    view = _use(core, view, True)
    if not core.weight:
        return
    storage, itemsize = view.storage, ITEMSIZE[view.dtype]
    storage.written_bytes += view.size * itemsize * core.weight
    where = True if where is None else where.reshape(view.shape)
    if where is True and view.size * itemsize == storage.nbytes and view.strides == storage.strides:
        storage.mark, storage.marks = mark, None
    elif storage.mark != mark:
        if not core.dry:
            if storage.marks is None:
                storage.marks = np.full(storage.nbytes, storage.mark, np.uint8)
            np.copyto(_marks(view), mark * _EACH_BYTE[itemsize], where=where)
        storage.mark = None
    if not core.dry:
        values = convert(np.asarray(values), view.dtype)
        np.copyto(contents(view), values.reshape(view.shape) if values.ndim else values, where=where)
        if storage.accesses is not None:
            storage.writes.append((_access(core, view, True), contents(view).copy()))


def rows(core: Core, operand: Any, raw: bool = False) -> Any:
    """A tile as [partitions, elements], or a constant as it is; in fp32 unless `raw`. None in a dry run."""
    if type(operand) is not NkiTensor:
        return operand if raw or core.dry or operand is None else np.float32(operand)
    values = read(core, operand)
    if values is None:
        return None
    return (values if raw else fp32(values)).reshape(operand.shape[0], -1)


def compute(core: Core, dst: NkiTensor, function: Callable[..., Any], *operands: Any, raw: bool = False) -> Any:
    """Write `function` of the operands' rows to `dst`. Returns the result before rounding, or None in a dry run."""
    values = [rows(core, operand, raw) for operand in operands]
    result = None if core.dry else function(*values)
    write(core, dst, result)
    return result
