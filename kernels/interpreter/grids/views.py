"""Selecting tiles and blocks of a grid, and the tensor that a selection stands for."""

import dataclasses
import itertools
from typing import NoReturn, Self

from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.objects import NKIObject, VirtualRegister
from maxtrn.kernels.interpreter.shapes import resolve_slice
from maxtrn.kernels.interpreter.tensor import Index, NkiTensor, is_in_bounds


@dataclasses.dataclass(frozen=True)
class Axis:
    """One axis of the source, and the tiles that are selected along it."""

    tiles: tuple[tuple[int, int], ...]  # Each one's offset in the tensor's storage, and its size, in elements.
    stride: int  # Between the elements of a tile.
    tile_size: int | None  # The nominal size. None is a leading axis that is not tiled, and has one element a tile.
    block_size: int = 1  # Tiles to a coordinate.
    is_open: bool = True  # False once an integer has consumed its coordinate.

    @classmethod
    def cut(cls, size: int, stride: int, tile_size: int | None, offset: int = 0) -> "Axis":
        step = tile_size or 1
        return cls(
            tuple((offset + at * stride, min(step, size - at)) for at in range(0, size, step)), stride, tile_size
        )

    @property
    def size(self) -> int:
        return sum(size for _, size in self.tiles)

    @property
    def coordinates(self) -> int:
        return -(-len(self.tiles) // self.block_size)

    @property
    def is_unbroken(self) -> bool:
        """Whether each tile starts where the one before it ends."""
        return all(at + size * self.stride == after for (at, size), (after, _) in itertools.pairwise(self.tiles))

    def selected(self, key: Index, number: int) -> "Axis":
        if isinstance(key, (VirtualRegister, NkiTensor)):
            raise kernel_error(
                "indexing", "the interpreter does not index grids at run time. Index the tensor, with nl.ds."
            )
        start, count, step = resolve_slice(key, self.coordinates, number)
        firsts = [(start + at * step) * self.block_size for at in range(count)]
        tiles = tuple(tile for first in firsts for tile in self.tiles[first : first + self.block_size])
        return dataclasses.replace(self, tiles=tiles, is_open=type(key) is slice)

    def pattern(self, keeps_tiles: bool) -> list[tuple[int, int]] | None:
        """(size, stride) of one axis, or of the tiles and then their elements; or None if they are uneven."""
        if len(self.tiles) == 1 or (self.is_unbroken and not keeps_tiles):
            return [(self.size, self.stride)]
        steps = {after - at for (at, _), (after, _) in itertools.pairwise(self.tiles)}
        if len(steps) > 1 or len({size for _, size in self.tiles}) > 1:
            return None
        return [(len(self.tiles), steps.pop()), (self.tiles[0][1], self.stride)]


class NkiGrid(NKIObject):
    """A view of `source`. An integer index consumes a coordinate, and a slice keeps it."""

    def __init__(self, source: NkiTensor, axes: tuple[Axis, ...]) -> None:
        self.source = source
        self.axes = axes
        self.dtype = source.dtype
        self.buffer = source.buffer

    def __repr__(self) -> str:
        return f"a grid {list(self.shape)} of {self.dtype}{list(self.tile_shape)} tiles in {self.buffer.name}"

    @property
    def tiled_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.tile_size]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.coordinates for axis in self.axes if axis.is_open)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(axis.tile_size for axis in self.axes if axis.tile_size)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def is_remainder(self) -> bool:
        return any(axis.tiles[-1][1] != axis.tile_size for axis in self.tiled_axes)

    def __getitem__(self, key: Index) -> Self:
        keys = key if type(key) is tuple else (key,)
        axes = list(self.axes)
        places = [at for at, axis in enumerate(axes) if axis.is_open]
        if len(keys) > len(places):
            raise kernel_error(
                "indexing", f"{len(keys)} indices are too many for {self}. Give one for each coordinate."
            )
        for number, (at, own) in enumerate(zip(places, keys, strict=False)):
            axes[at] = axes[at].selected(own, number)
        slabs = [axis for axis in axes if not (axis.tile_size or axis.is_open)]
        source = self.source
        offset = source.offset + sum(axis.tiles[0][0] for axis in slabs)
        moved = NkiTensor(source.storage, source.shape, source.strides, offset, source.dtype)
        return type(self)(moved, tuple(axis for axis in axes if axis.tile_size or axis.is_open))

    def _operand(self) -> NkiTensor | None:
        """Returns the grid as an instruction's operand.

        The axis that lies across the partitions comes first, then the rows of tiles, then the other axes.
        """
        first, *others = self.tiled_axes
        parts = [first.pattern(keeps_tiles=True), *(axis.pattern(keeps_tiles=False) for axis in others)]
        if len(parts) < len(self.axes) or None in parts:
            return None
        rows, *rest = [part for part in parts if part]
        shape, strides = zip(*reversed(rows), *itertools.chain(*rest), strict=True)
        offset = self.source.offset + sum(axis.tiles[0][0] for axis in self.axes)
        view = NkiTensor(self.source.storage, shape, strides, offset, self.dtype)
        return view if is_in_bounds(view) else None  # On chip, rows of tiles cannot lie in different partitions.

    @property
    def is_data_representable(self) -> bool:
        return self._operand() is not None

    @property
    def data(self) -> NkiTensor:
        """The selection as an instruction's operand."""
        if (view := self._operand()) is None:
            raise kernel_error(
                "data", f"{self} is no single access pattern. Select one row of tiles, or only whole ones."
            )
        return view

    @property
    def index_step_elements(self) -> NoReturn:
        raise kernel_error("index_step_elements", "the interpreter does not implement it. Compute it from tile_shape.")


class NkiTileGrid(NkiGrid):
    """Its coordinates count tiles."""


class NkiBlockGrid(NkiGrid):
    """Its coordinates count blocks of tiles."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        return tuple(axis.block_size for axis in self.tiled_axes)
