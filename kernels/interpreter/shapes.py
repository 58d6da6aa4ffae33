"""The integer arithmetic of views."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.objects import DynamicSlice

Shape = tuple[int, ...]


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise kernel_error(what, f"{value!r} is not an integer. Use integers, slices of them or nl.ds.") from None


def resolve_slice(index: object, size: int, axis: int) -> tuple[int, int, int]:
    """Return the start, count and step of an integer, a slice or an `nl.ds`. Unlike in Python, nothing is clipped."""
    if type(index) is slice:
        start = 0 if index.start is None else integer(index.start, "indexing")
        stop = size if index.stop is None else integer(index.stop, "indexing")
        step = 1 if index.step is None else integer(index.step, "indexing")
        if start < 0:
            start += size
        if stop < 0:
            stop += size
    elif type(index) is DynamicSlice:
        start = integer(index.start, "indexing")
        stop = start + integer(index.size, "indexing")
        step = 1
    else:
        start = integer(index, "indexing")
        if start < 0:
            start += size
        stop = start + 1
        step = 1
    if step < 1 or start >= stop:
        raise kernel_error(
            "indexing", f"{start}:{stop}:{step} on axis {axis} is empty or runs backwards. Make it ascend."
        )
    count = (stop - start + step - 1) // step
    if start < 0 or start + (count - 1) * step >= size:
        raise kernel_error(
            "indexing", f"{start}:{stop} is out of range on axis {axis}, of size {size}. Clip it with min()."
        )
    return start, count, step


def span(offset: int, shape: Shape, strides: Shape) -> tuple[int, int]:
    """Returns the lowest and highest position that a view reaches."""
    low = high = offset
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def infer_shape(sizes: Sequence[int], total: int, what: str) -> Shape:
    """Fill in the -1 of `sizes`, so that they multiply to `total`."""
    known = math.prod(integer(size, what) for size in sizes if size != -1)
    shape = tuple(total // max(known, 1) if size == -1 else int(size) for size in sizes)
    if math.prod(shape) != total or min(shape, default=1) < 1:
        raise kernel_error(what, f"{total} elements do not have the shape {tuple(sizes)}. Keep the number of elements.")
    return shape


def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Return strides that walk the same elements in the shape `wanted`, or None if there are none."""
    runs: list[tuple[int, int]] = []  # The size and stride of each group of axes that can be walked as one.
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            if runs and runs[-1][1] == size * stride:  # This axis continues the one before it.
                runs[-1] = (runs[-1][0] * size, stride)
            else:
                runs.append((size, stride))
    result: list[int] = []
    left = stride = 1
    for size in reversed(wanted):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        result.insert(0, stride)
        left = left // size
        stride = stride * size
    return tuple(result)


def rearrangement(shape: Shape, source: tuple, result: tuple, fixed: dict[str, int]) -> tuple[Shape, Shape, Shape]:
    """Returns an einops pattern as three steps: the split shape, the order of its axes, and the merged shape."""
    before, after = ([(item,) if isinstance(item, str) else item for item in side] for side in (source, result))
    names, order = ([name for group in side for name in group] for side in (before, after))
    if len(before) != len(shape) or sorted(names) != sorted(set(order)):
        raise kernel_error(
            "rearrange", f"{source} to {result} does not fit the shape {shape}. Name each axis once a side."
        )
    sizes: dict[str, int] = {}
    for group, total in zip(before, shape, strict=True):
        sizes.update(zip(group, infer_shape([fixed.get(name, -1) for name in group], total, "rearrange"), strict=True))
    merged = tuple(math.prod(sizes[name] for name in group) for group in after)
    return tuple(sizes.values()), tuple(map(names.index, order)), merged
