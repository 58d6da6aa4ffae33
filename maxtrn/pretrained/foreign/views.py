"""Tensors that are joined, cut and reordered without being read. Reading a part reads no more than holds it."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.pretrained.source import Index


class View(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.read((slice(start, stop), *(slice(0, size) for size in self.shape[1:])))


def mosaic(shape: Sequence[int], corners: Sequence[Sequence[int]], pieces: Sequence[View]) -> View:
    """Returns a tensor of `shape` that `pieces` tile, each from its corner."""
    starts = np.array(corners, np.int64)
    stops = starts + [piece.shape for piece in pieces]

    def read(index: Index) -> np.ndarray:
        first, last = np.array([(cut.start, cut.stop) for cut in index]).T
        lows = np.maximum(starts, first)
        highs = np.minimum(stops, last)
        touched = np.flatnonzero((lows < highs).all(1)).tolist()
        result = None
        for at in touched:
            part = pieces[at].read(tuple(map(slice, lows[at] - starts[at], highs[at] - starts[at])))
            if len(touched) == 1:
                return part
            if result is None:
                result = np.zeros(last - first, part.dtype)
            elif result.dtype != part.dtype:
                result = result.astype(np.float32, copy=False)
            result[tuple(map(slice, lows[at] - first, highs[at] - first))] = part
        assert result is not None
        return result

    return View(tuple(shape), read)


def is_tiled(shape: Sequence[int], sizes: Mapping[tuple[int, ...], Sequence[int]]) -> bool:
    """Returns whether boxes of those `sizes`, by corner, cover `shape` once.

    Their signed corners then cancel its own.
    """
    total: collections.Counter[tuple[int, ...]] = collections.Counter()
    for sign, corner, size in [(-1, (0,) * len(shape), shape), *((1, *box) for box in sizes.items())]:
        for far in itertools.product((0, 1), repeat=len(shape)):
            total[tuple(a + b * c for a, b, c in zip(corner, size, far, strict=True))] += sign * (-1) ** sum(far)
    return not any(total.values())


def joined(pieces: Sequence[View], axis: int) -> View:
    """Returns `pieces`, which have one shape, end to end."""
    if len(pieces) == 1:
        return pieces[0]
    shape = list(pieces[0].shape)
    corners = [[at * size * (other == axis) for other, size in enumerate(shape)] for at in range(len(pieces))]
    shape[axis] *= len(pieces)
    return mosaic(shape, corners, pieces)


def narrowed(view: View, start: int, stop: int, axis: int = 0) -> View:
    def read(index: Index) -> np.ndarray:
        return view.read(_replaced(index, axis, slice(index[axis].start + start, index[axis].stop + start)))

    return View(_replaced(view.shape, axis, stop - start), read)


def taken(view: View, places: np.ndarray, axis: int = 0) -> View:
    """Returns those `places` along `axis`, in their order."""

    def read(index: Index) -> np.ndarray:
        wanted = places[index[axis]]
        parts = []
        for run in np.split(wanted, np.flatnonzero(abs(np.diff(wanted)) > 2) + 1):
            low = int(run.min())
            parts.append(view.read(_replaced(index, axis, slice(low, int(run.max()) + 1))).take(run - low, axis))
        return np.concatenate(parts, axis) if len(parts) > 1 else parts[0]

    return View(_replaced(view.shape, axis, len(places)), read)


def blocks(order: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """Returns the places of the blocks `order`, each of `size` places."""
    return (np.asarray(order).reshape(-1, 1) * size + np.arange(size)).ravel()


def unstacked(view: View) -> list[View]:
    def one(at: int) -> View:
        return View(view.shape[1:], lambda index: view.read((slice(at, at + 1), *index))[0])

    return [one(at) for at in range(view.shape[0])]


def reshaped(flat: View, shape: tuple[int, ...]) -> View:
    """Returns `flat`, which has one axis, in `shape`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def read(index: Index) -> np.ndarray:
        first = sum(cut.start * stride for cut, stride in zip(index, strides, strict=True))
        last = sum((cut.stop - 1) * stride for cut, stride in zip(index, strides, strict=True))
        values = np.ascontiguousarray(flat.rows(first, last + 1))
        sizes = [cut.stop - cut.start for cut in index]
        steps = [stride * values.itemsize for stride in strides]
        return np.array(np.ndarray(sizes, values.dtype, values.view(np.uint8), strides=steps))

    return View(shape, read)


def transposed(view: View) -> View:
    return View(view.shape[::-1], lambda index: view.read(index[::-1]).T)


def _replaced(items: tuple, axis: int, item: object) -> tuple:
    return (*items[:axis], item, *items[axis + 1 :])
