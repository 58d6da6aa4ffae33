"""The functions of `nki.language` that view a tensor as a grid, or allocate one."""

import dataclasses
import math
from collections.abc import Sequence

from maxtrn.kernels.interpreter.allocation import ndarray
from maxtrn.kernels.interpreter.constants import ON_CHIP, SBUF, MemoryRegion
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.grids.views import Axis, NkiBlockGrid, NkiGrid, NkiTileGrid
from maxtrn.kernels.interpreter.isa.checks import Unchecked
from maxtrn.kernels.interpreter.shapes import Shape
from maxtrn.kernels.interpreter.storage import Address, dense_strides
from maxtrn.kernels.interpreter.tensor import NkiTensor

_TRANSPOSES = ((1, 0), (2, 1, 0), (3, 1, 2, 0))


def _check_shape(what: str, role: str, shape: object, least_rank: int, most_rank: float = math.inf) -> None:
    if type(shape) is not tuple or not all(type(size) is int and size > 0 for size in shape):
        raise kernel_error(what, f"{role} is {shape!r}. Give a tuple of positive Python integers.")
    if not least_rank <= len(shape) <= most_rank:
        wanted = least_rank if len(shape) < least_rank else most_rank
        raise kernel_error(what, f"{role} {shape} has the wrong number of axes. Give it {wanted}.")


def _tile_sizes(what: str, tile_shape: Unchecked, rank: int, buffer: MemoryRegion) -> list[int | None]:
    """Return the tile size of each axis, or None for a leading axis that is not tiled. Only HBM can have those."""
    _check_shape(what, "tile_shape", tile_shape, max(2, rank) if buffer in ON_CHIP else 2, rank)
    return [*[None] * (rank - len(tile_shape)), *tile_shape]


def _retiled(what: str, axis: Axis, tile_size: int | None) -> Axis:
    if axis.is_unbroken:
        return Axis.cut(axis.size, axis.stride, tile_size, axis.tiles[0][0])
    if tile_size is None or any(size % tile_size for _, size in axis.tiles[:-1]):
        raise kernel_error(
            what, "a new tile would span a gap between the selected ones. Use a size that divides theirs."
        )
    parts = [Axis.cut(size, axis.stride, tile_size, offset) for offset, size in axis.tiles]
    return Axis(tuple(tile for part in parts for tile in part.tiles), axis.stride, tile_size)


def _tiled(what: str, source: NkiTensor | NkiGrid, tile_shape: Shape | None) -> NkiTileGrid:
    if isinstance(source, NkiTileGrid) and tile_shape is None:
        return source
    if isinstance(source, NkiGrid):
        shape = source.tile_shape if tile_shape is None else tile_shape
        sizes = _tile_sizes(what, shape, len(source.axes), source.buffer)
        axes = [_retiled(what, axis, size) for axis, size in zip(source.axes, sizes, strict=True)]
        return NkiTileGrid(source.source, tuple(axes))
    if not isinstance(source, NkiTensor) or source.indirection:
        raise kernel_error(what, f"{source!r} cannot be tiled. Pass a grid, or a tensor with no run-time index.")
    sizes = _tile_sizes(what, tile_shape, source.ndim, source.buffer)
    return NkiTileGrid(source, tuple(map(Axis.cut, source.shape, source.strides, sizes)))


def _grouped(what: str, grid: NkiTileGrid, block_shape: Shape) -> NkiBlockGrid:
    rank = len(grid.tile_shape)
    _check_shape(what, "block_shape", block_shape, rank, rank)
    sizes = zip(grid.axes, (1,) * (len(grid.axes) - rank) + block_shape, strict=True)
    return NkiBlockGrid(grid.source, tuple(dataclasses.replace(axis, block_size=size) for axis, size in sizes))


def _allocated(
    what: str,
    tile_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: Address | None,
    name: str,
) -> NkiTileGrid:
    _check_shape(what, "element_shape", element_shape, 2)
    sizes = _tile_sizes(what, tile_shape, len(element_shape), buffer)
    if buffer not in ON_CHIP:
        return _tiled(what, ndarray(element_shape, dtype, buffer, name, address), tile_shape)
    # Every row of tiles takes the same partitions, so the rows lie one after another along the free axis.
    height, *free = element_shape
    row = math.prod(free)
    tops = range(0, height, tile_shape[0])
    source = ndarray((min(height, tile_shape[0]), len(tops) * row), dtype, buffer, name, address)
    rows = tuple((at * row, min(tile_shape[0], height - top)) for at, top in enumerate(tops))
    others = map(Axis.cut, free, dense_strides(tuple(free)), sizes[1:])
    return NkiTileGrid(source, (Axis(rows, source.strides[0], tile_shape[0]), *others))


def tiles(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None) -> NkiTileGrid:
    return _tiled("nl.tiles", source, tile_shape)


def blocks(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None, block_shape: Shape) -> NkiBlockGrid:
    return _grouped("nl.blocks", _tiled("nl.blocks", source, tile_shape), block_shape)


def alloc_tiles(
    *,
    tile_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: Address | None = None,
    name: str = "",
) -> NkiTileGrid:
    return _allocated("nl.alloc_tiles", tile_shape, element_shape, buffer, dtype, address, name)


def alloc_blocks(
    *,
    tile_shape: Shape,
    block_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: Address | None = None,
    name: str = "",
) -> NkiBlockGrid:
    grid = _allocated("nl.alloc_blocks", tile_shape, element_shape, buffer, dtype, address, name)
    return _grouped("nl.alloc_blocks", grid, block_shape)


def empty_like(
    x: NkiTensor | NkiGrid,
    dtype: str | None = None,
    buffer: MemoryRegion | None = None,
    name: str = "",
    transpose_axes: Sequence[int] | None = None,
    address: Address | None = None,
) -> NkiTensor | NkiGrid:
    """Returns a new tensor or grid with the geometry of `x`. Tiles that `x` selects with gaps lie together in it."""
    what = "nl.empty_like"
    dtype = dtype or x.dtype
    buffer = buffer or x.buffer
    if isinstance(x, NkiGrid):
        if transpose_axes is not None:
            raise kernel_error(what, "the interpreter does not transpose grids. Pass one tile's .data.")
        grid = _allocated(what, x.tile_shape, x.element_shape, buffer, dtype, address, name)
        pairs = zip(grid.axes, x.axes, strict=True)
        axes = [dataclasses.replace(new, block_size=old.block_size, is_open=old.is_open) for new, old in pairs]
        return type(x)(grid.source, tuple(axes))
    if transpose_axes is None:
        return ndarray(x.shape, dtype, buffer, name, address)
    if transpose_axes not in _TRANSPOSES or len(transpose_axes) != x.ndim or buffer is not SBUF:
        raise kernel_error(
            what, f"nisa.dma_transpose writes to SBUF, in one of the orders {_TRANSPOSES}. Ask for that."
        )
    return ndarray(tuple(x.shape[axis] for axis in transpose_axes), dtype, buffer, name, address)
