"""`NkiTensor`: a strided view of an allocation. Views hold no data, so a dry run uses the same ones."""

import builtins
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn

from maxtrn.kernels.interpreter import dtypes
from maxtrn.kernels.interpreter.constants import SBUF
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.objects import DynamicSlice, NKIObject, VirtualRegister
from maxtrn.kernels.interpreter.shapes import infer_shape, integer, rearrangement, reshaped_strides, resolve_slice, span
from maxtrn.kernels.interpreter.storage import Storage, dense_strides

Index = Any  # Along one axis: an integer, a slice, `...`, an `nl.ds`, a register or a tile of indices.


class Indirection(NamedTuple):
    """An offset known only at run time: the index in `source` times `stride` elements."""

    source: "NkiTensor | VirtualRegister"
    stride: int
    extent: int  # The size of the axis that is indexed.
    per_row: bool  # One index for each row of the view, in place of one for all of it.


class NkiTensor(NKIObject):
    """A tensor as kernels see it, with NKI's own methods. On chip, axis 0 is the partition axis.

    Args:
        storage: the allocation that it is a view of.
        shape: its size along each axis.
        strides: the step of each axis, in elements.
        offset: the position of its first element in the storage, in elements.
        dtype: its element type, which `view` can make different from the storage's.
        indirection: a further offset that is known only at run time.
    """

    def __init__(
        self,
        storage: Storage,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: str,
        indirection: Indirection | None = None,
    ) -> None:
        self.storage = storage
        self.buffer = storage.buffer
        self.dtype = dtype
        self.indirection = indirection
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.size = math.prod(shape)

    @classmethod
    def of(cls, storage: Storage) -> "NkiTensor":
        """Return a view of the whole of `storage`."""
        return cls(storage, storage.shape, storage.strides, 0, storage.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def data(self) -> "NkiTensor":
        """Itself, so that a tensor and a grid of tiles are passed to instructions alike."""
        return self

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.buffer.name}"

    def is_indirect(self) -> bool:
        return self.indirection is not None

    def is_contiguous(self) -> bool:
        axes = list(zip(self.shape, self.strides, dense_strides(self.shape), strict=True))
        return all(size == 1 or stride == dense for size, stride, dense in axes[self.storage.first_free_axis :])

    def get_pattern(self) -> list[list[int]]:
        return [[stride, size] for stride, size in zip(self.strides, self.shape, strict=True)]

    def _view(self, shape: Sequence[int], strides: Sequence[int]) -> "NkiTensor":
        return NkiTensor(self.storage, tuple(shape), tuple(strides), self.offset, self.dtype, self.indirection)

    def _has_fixed_first_axis(self) -> bool:
        """Returns whether axis 0 must stay as it is."""
        return self.storage.on_chip or bool(self.indirection and self.indirection.per_row)

    def _axis(self, what: str, dim: int, free: bool = True, extra: int = 0) -> int:
        """Check the axis `dim`, and count it from 0. With `free` it cannot be the partition axis.

        `extra` is the number of axes that the caller is about to add.
        """
        rank = self.ndim + extra
        if not -rank <= integer(dim, what) < rank:
            raise kernel_error(what, f"{self} has no axis {dim}. Name one below {rank}.")
        if free and dim % rank == 0 and self._has_fixed_first_axis():
            raise kernel_error(
                what, f"a view cannot change the partition axis of {self}. Move data with an instruction."
            )
        return dim % rank

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "NkiTensor":
        keys = key if type(key) is tuple else (key,)
        kinds = list(map(type, keys))
        if EllipsisType in kinds:  # By type, since a register cannot be compared.
            at = kinds.index(EllipsisType)
            keys = keys[:at] + (builtins.slice(None),) * (len(self.shape) - len(keys) + 1) + keys[at + 1 :]
        if len(keys) > len(self.shape):
            raise kernel_error("indexing", f"{len(keys)} indices are too many for {self}. Give one for each axis.")
        on_chip = self.storage.on_chip
        offset = self.offset
        indirection = self.indirection
        shape: list[int] = []
        strides: list[int] = []
        for axis, index in enumerate(keys):
            size = self.shape[axis]
            stride = self.strides[axis]
            if type(index) is builtins.slice:
                start, count, step = resolve_slice(index, size, axis)
            else:
                at, length = (index.start, index.size) if type(index) is DynamicSlice else (index, None)
                if isinstance(at, (VirtualRegister, NkiTensor)):
                    indirection = self._indirection("indexing", at, axis, False, indirection)
                    at = 0
                start, count, step = resolve_slice(at if length is None else DynamicSlice(at, length), size, axis)
                if type(index) is not DynamicSlice and (axis or not on_chip):
                    count = 0  # An integer drops its axis, unless that is the partition axis.
            if axis == 0 and count != size:
                if on_chip and step != 1 and count > 1:
                    raise kernel_error("indexing", "partitions cannot be strided. Take a consecutive range of them.")
                if indirection and indirection.per_row:
                    raise kernel_error("indexing", "an indirect axis cannot be sliced. Slice the indices instead.")
            offset += start * stride
            if count:
                shape.append(count)
                strides.append(stride * step if count > 1 else stride)
        shape += self.shape[len(keys) :]
        strides += self.strides[len(keys) :]
        if len(shape) <= self.storage.first_free_axis:  # A view keeps at least one free axis.
            shape.append(1)
            strides.append(1)
        return NkiTensor(self.storage, tuple(shape), tuple(strides), offset, self.dtype, indirection)

    def _along(self, what: str, dim: int, index: Index) -> "NkiTensor":
        return self[(builtins.slice(None),) * self._axis(what, dim, free=False) + (index,)]

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> "NkiTensor":
        return self._along("slice", dim, builtins.slice(start, end, step))

    def select(self, dim: int, index: Index) -> "NkiTensor":
        return self._along("select", dim, index)

    def _indirection(
        self, what: str, index: Index, dim: int, per_row: bool, earlier: Indirection | None
    ) -> Indirection:
        if earlier:
            raise kernel_error(what, "a view takes only one run-time index. Combine the indices into one.")
        if per_row and (dim != 0 or self.storage.on_chip):
            raise kernel_error(what, "a vector of indices works only on axis 0 of an HBM tensor. Reshape the tensor.")
        dim = self._axis(what, dim, free=not per_row)
        if per_row or not isinstance(index, VirtualRegister):
            if not isinstance(index, NkiTensor) or index.buffer is not SBUF or index.dtype not in dtypes.INTEGERS:
                raise kernel_error(
                    what, f"a run-time index must be an integer tile in SBUF, not {index}. Load it first."
                )
            if not per_row and index.size != 1:
                raise kernel_error(
                    what, f"a scalar index has one element, but this is {index}. Use vector_select for rows."
                )
        return Indirection(index, self.strides[dim], self.shape[dim], per_row)

    def vector_select(self, dim: int, vector_offset: "NkiTensor") -> "NkiTensor":
        indirection = self._indirection("vector_select", vector_offset, dim, True, self.indirection)
        shape = (vector_offset.shape[0], *self.shape[1:])
        return NkiTensor(self.storage, shape, self.strides, self.offset, self.dtype, indirection)

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        if sorted(dims) != list(range(self.ndim)):
            raise kernel_error("permute", f"{dims} is not an order of the axes of {self}. Name each axis once.")
        if dims[0]:
            self._axis("permute", 0)
        return self._view([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def _axis_of_size_one(self, what: str, dim: int) -> int:
        dim = self._axis(what, dim)
        if self.shape[dim] != 1:
            raise kernel_error(what, f"axis {dim} of {self} must have size 1. Slice it, or add one with expand_dim.")
        return dim

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        shape = list(self.shape)
        strides = list(self.strides)
        dim = self._axis_of_size_one("broadcast", dim)
        shape[dim] = size
        strides[dim] = 0
        return self._view(shape, strides)

    def _reshape_axes(self, what: str, start: int, stop: int, sizes: Sequence[int]) -> "NkiTensor":
        """Give axes `start` to `stop` the shape `sizes`."""
        sizes = infer_shape(sizes, math.prod(self.shape[start:stop]), what)
        if start == 0 and self._has_fixed_first_axis():
            if sizes[:1] != self.shape[:1]:
                self._axis(what, 0)
            start = 1
            sizes = sizes[1:]
        strides = reshaped_strides(self.shape[start:stop], self.strides[start:stop], sizes)
        if strides is None:
            raise kernel_error(what, f"{self} with strides {self.strides} is not contiguous enough. Copy it first.")
        shape = self.shape[:start] + sizes + self.shape[stop:]
        if len(shape) <= self.storage.first_free_axis:
            raise kernel_error(what, "a tile needs a partition axis and a free axis. Keep a second axis of size 1.")
        return self._view(shape, self.strides[:start] + strides + self.strides[stop:])

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        return self._reshape_axes("reshape", 0, self.ndim, shape)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> "NkiTensor":
        dim = self._axis("reshape_dim", dim, free=len(shape) > 1)
        return self._reshape_axes("reshape_dim", dim, dim + 1, shape)

    def flatten_dims(self, start_dim: int, end_dim: int) -> "NkiTensor":
        start = self._axis("flatten_dims", start_dim)
        end = self._axis("flatten_dims", end_dim)
        return self._reshape_axes("flatten_dims", start, end + 1, (-1,))

    def expand_dim(self, dim: int) -> "NkiTensor":
        dim = self._axis("expand_dim", dim, extra=1)
        return self._reshape_axes("expand_dim", dim, dim, (1,))

    def squeeze_dim(self, dim: int) -> "NkiTensor":
        dim = self._axis_of_size_one("squeeze_dim", dim)
        return self._reshape_axes("squeeze_dim", dim, dim + 1, ())

    def rearrange(
        self, src_pattern: tuple, dst_pattern: tuple, fixed_sizes: dict[str, int] | None = None
    ) -> "NkiTensor":
        split, order, merged = rearrangement(self.shape, src_pattern, dst_pattern, fixed_sizes or {})
        return self.reshape(split).permute(order).reshape(merged)

    def view(self, dtype: str) -> "NkiTensor":
        old = dtypes.ITEMSIZE[self.dtype]
        new = dtypes.ITEMSIZE[dtypes.check_dtype(dtype, "view")]
        if self.indirection:
            raise kernel_error("view", "an indirect view cannot change type. Call view before indexing.")
        if old == new:
            return NkiTensor(self.storage, self.shape, self.strides, self.offset, dtype)
        counts = (self.offset, self.shape[-1], *self.strides[:-1])
        if (self.strides[-1] != 1 and self.shape[-1] > 1) or any(count * old % new for count in counts):
            raise kernel_error(
                "view", f"the last axis of {self} must be contiguous and hold whole {dtype}s. Copy it first."
            )
        offset, last, *strides = (count * old // new for count in counts)
        return NkiTensor(self.storage, (*self.shape[:-1], last), (*strides, 1), offset, dtype)

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: "NkiTensor | VirtualRegister | None" = None,
        vector_offset: "NkiTensor | None" = None,
        indirect_dim: int = 0,
        dtype: str | None = None,
    ) -> "NkiTensor":
        """Return the view with an access pattern `[[stride, count], ...]` over the whole flattened allocation."""
        dtype = dtypes.check_dtype(dtype or self.dtype, "ap")
        old = dtypes.ITEMSIZE[self.dtype]
        new = dtypes.ITEMSIZE[dtype]
        try:
            strides, shape = zip(*[map(operator.index, pair) for pair in pattern], strict=True)
        except (TypeError, ValueError):
            shape = ()
        if len(shape) <= self.storage.first_free_axis or min(shape) < 1:
            raise kernel_error("ap", f"{pattern} is no pattern. Give [[stride, count], ...], with two or more on chip.")
        if offset is not None and self.offset:
            raise kernel_error(
                "ap",
                "AWS documents an offset on a sliced view both as adding to the slice's and as replacing it. "
                "Call ap on the whole tensor, or leave the offset out.",
            )
        offset = self.offset * old // new if offset is None else integer(offset, "ap")
        indirection = self.indirection
        for index, per_row in ((scalar_offset, False), (vector_offset, True)):
            if index is not None:
                indirection = self._indirection("ap", index, indirect_dim, per_row, indirection)
                indirection = indirection._replace(stride=indirection.stride * old // new)
        if self.storage.on_chip:
            row = self.storage.row_bytes // new
            if strides[0] != row and shape[0] > 1:
                raise kernel_error(
                    "ap", f"the first stride steps over one partition, so make it {row}, not {strides[0]}."
                )
            strides = (row, *strides[1:])
        view = NkiTensor(self.storage, shape, strides, offset, dtype, indirection)
        if not indirection and not is_in_bounds(view):
            raise kernel_error(
                "ap", f"{pattern} at offset {offset} reaches outside {self.storage}. Shorten the pattern."
            )
        return view

    def indirect(self, index: "NkiTensor", num_elem: int | None = None) -> NoReturn:
        raise kernel_error("indirect", "the interpreter does not implement tensor indirection. Use nisa.nc_n_gather.")

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise kernel_error(
            "assignment", "instructions write into their dst. Pass the view as dst, as in nisa.tensor_copy."
        )

    def _arithmetic(self, *others: object) -> NoReturn:
        raise kernel_error("arithmetic", "Python's operators do not work on tensors. Use nisa.tensor_tensor or nl.add.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _arithmetic
    __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _arithmetic


def is_in_bounds(view: NkiTensor) -> bool:
    """Returns whether a view stays within its allocation, and on chip each row within its own partition."""
    storage = view.storage
    itemsize = dtypes.ITEMSIZE[view.dtype]
    if not storage.on_chip:
        low, high = span(view.offset, view.shape, view.strides)
        return low >= 0 and high < storage.nbytes // itemsize
    partition, column = divmod(view.offset, view.strides[0])
    low, high = span(column, view.shape[1:], view.strides[1:])
    return low >= 0 and high < view.strides[0] and 0 <= partition <= storage.shape[0] - view.shape[0]
