"""Reading and writing through views, with a record of what has been written."""

from collections.abc import Callable
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE, NUMPY, convert, fp32
from maxtrn.kernels.interpreter.errors import call_site
from maxtrn.kernels.interpreter.objects import VirtualRegister
from maxtrn.kernels.interpreter.storage import WRITTEN, Access
from maxtrn.kernels.interpreter.tensor import NkiTensor, is_in_bounds

# A NumPy array, or None in a dry run. Whether the run is dry decides which, and a type checker cannot follow that.
Values = Any

_EACH_BYTE = {1: 0x01, 2: 0x0101, 4: 0x01010101}  # For each size of element, repeats a mark in all its bytes.


def _strided(view: NkiTensor, raw: Values, dtype: np.dtype | str, pitch: int) -> np.ndarray:
    itemsize = ITEMSIZE[view.dtype]
    offset = view.offset * itemsize
    strides = [stride * itemsize for stride in view.strides]
    if view.storage.on_chip:
        partition, column = divmod(offset, strides[0])
        offset = partition * pitch + column
        strides[0] = pitch
    return np.ndarray(view.shape, dtype, raw, offset, strides)


def contents(view: NkiTensor) -> np.ndarray:
    """Return a NumPy view of the elements, with no check and no record of the access."""
    return _strided(view, view.storage.data, NUMPY[view.dtype], view.storage.pitch)


def _marks(view: NkiTensor) -> np.ndarray:
    """Return the marks of each element's bytes as one integer, so that a view of another type sees the right ones."""
    return _strided(view, view.storage.marks, f"u{ITEMSIZE[view.dtype]}", view.storage.row_bytes)


def has_mark(view: NkiTensor, mark: int) -> Values:
    """Return which elements carry `mark`: an array, one bool for them all, or None where a dry run cannot tell."""
    storage = view.storage
    if storage.mark is not None:
        return storage.mark & mark == mark
    if storage.marks is None:
        return None
    bits = mark * _EACH_BYTE[ITEMSIZE[view.dtype]]
    return _marks(view) & bits == bits


def describe_unwritten(view: NkiTensor) -> str | None:
    """Describe the part of `view` that nothing has written, or return None if there is none."""
    written = has_mark(view, WRITTEN)
    if written is None:
        short = view.storage.written_bytes < view.size * ITEMSIZE[view.dtype] and view.is_contiguous()
        return "unwritten elements" if short else None
    if np.all(written):
        return None
    return f"unwritten elements (first {[int(n) for n in np.unravel_index(np.argmin(written), view.shape)]})"


def value_of(core: Core, index: VirtualRegister | NkiTensor) -> Values:
    """Return what a register or a tile of indices holds, or None in a dry run that cannot know."""
    if not isinstance(index, VirtualRegister):
        return read(core, index)
    if not index.written:
        raise core.error("a register is read before it is written. Give register_alloc a value.")
    return index.value


def at_index(core: Core, view: NkiTensor, index: int, skip: bool = False) -> NkiTensor | None:
    """Return an indirect view at one value of its index. Out of bounds, return None with `skip`, and else raise."""
    assert view.indirection
    _, stride, extent, per_row = view.indirection
    shape = (1, *view.shape[1:]) if per_row else view.shape
    moved = NkiTensor(view.storage, shape, view.strides, view.offset + index * stride, view.dtype)
    if 0 <= index < extent and is_in_bounds(moved):
        return moved
    if skip:
        return None
    raise core.error(f"the run-time index {index} is out of bounds for {view.storage}. Keep it in range.")


def resolve_index(core: Core, view: NkiTensor, skip: bool = False) -> NkiTensor | None:
    """Apply the run-time index of `view`. The view stays indirect if that index is unknown or differs by row."""
    if view.indirection is None:
        return view
    index = value_of(core, view.indirection.source)
    if index is None or view.indirection.per_row or not core.executions:
        return view
    return at_index(core, view, np.asarray(index).item(), skip)


def _access(core: Core, view: NkiTensor, writing: bool) -> Access:
    return Access(core.index, writing, view.offset, view.shape, view.strides, ITEMSIZE[view.dtype])


def _use(core: Core, view: NkiTensor, writing: bool) -> NkiTensor:
    """Record an access, for the tile's lifetime and for the check of races. Returns the view with its index applied."""
    if view.indirection:
        view = resolve_index(core, view) or view
    storage = view.storage
    lifetime = view.storage.lifetime
    lifetime.last = core.clock
    if not lifetime.first:
        lifetime.first = core.clock
    if lifetime.expired:
        raise core.error(f"{storage} was made inside a dynamic loop that has ended. Allocate it before the loop.")
    if storage.accesses is not None and core.executions and not view.indirection:
        access = _access(core, view, writing)
        if access not in storage.accesses:
            storage.accesses[access] = (core.instruction, call_site())
    return view


def read(core: Core, view: NkiTensor) -> Values:
    """Return the elements of `view`, in its own shape and type. All of them must have been written."""
    view = _use(core, view, False)
    storage = view.storage
    if not storage.mark and core.executions and (gap := describe_unwritten(view)):
        shared = ", and call nisa.core_barrier if the other core does" if storage.accesses is not None else ""
        raise core.error(f"reads {gap} in a view of {storage}. Write them first{shared}.")
    return None if core.dry else contents(view)


def write(core: Core, view: NkiTensor, values: Values, mark: int = WRITTEN, where: Values = None) -> None:
    """Round `values` to the view's type and store them. `where` is a mask of the elements to write."""
    view = _use(core, view, True)
    if not core.executions:
        return
    storage = view.storage
    itemsize = ITEMSIZE[view.dtype]
    storage.written_bytes += view.size * itemsize * core.executions
    where = True if where is None else where.reshape(view.shape)
    if where is True and view.size * itemsize == storage.nbytes and view.strides == storage.strides:
        storage.mark = mark
        storage.marks = None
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


def read_rows(core: Core, operand: NkiTensor | float | None, raw: bool = False) -> Values:
    """Read a tile as `[partitions, elements]`, in fp32 unless `raw`. A constant stays a scalar."""
    if not isinstance(operand, NkiTensor):
        return operand if raw or core.dry or operand is None else np.float32(operand)
    values = read(core, operand)
    if values is None:
        return None
    return (values if raw else fp32(values)).reshape(operand.shape[0], -1)


def compute(
    core: Core, dst: NkiTensor, function: Callable[..., Values], *operands: NkiTensor | float | None, raw: bool = False
) -> Values:
    """Write `function` of the operands to `dst`, and return the result before rounding.

    The operands are read by `read_rows`. In a dry run `function` is not called.
    """
    values = [read_rows(core, operand, raw) for operand in operands]
    result = None if core.dry else function(*values)
    write(core, dst, result)
    return result
