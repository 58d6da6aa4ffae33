"""Converts between our arrays and another program's tensors, as a family's `Weight`s describe them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from maxtrn.models.mapping import Weight
from maxtrn.pretrained.source import Index

Reader = Callable[[str, Index], np.ndarray]  # Returns a part of the array or the tensor with that name.


class Tensor(NamedTuple):
    """One of the other program's tensors.

    Attributes:
        name: Its name.
        weights: Our arrays that it holds a slice of. There are several if it is fused.
        at: The slice's indexes along the leading axes of those arrays: the layer, and then the expert.
        slice_shape: The shape of one array's slice.
    """

    name: str
    weights: list[Weight]
    at: tuple[int, ...]
    slice_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape in their files."""
        fused = (*self.slice_shape[:-1], self.slice_shape[-1] * self.weights[0].parts)
        return fused[::-1] if self.weights[0].transposed else fused

    def gather(self, read: Reader) -> np.ndarray:
        """Returns the tensor's value, given a reader of our arrays. The result may be a transposed view."""
        index = (*(slice(at, at + 1) for at in self.at), *(slice(0, size) for size in self.slice_shape))
        outer_shape = self.slice_shape[:-1]
        weights = sorted(self.weights, key=lambda weight: weight.part)
        parts = [read(weight.ours, index).reshape(*outer_shape, weight.groups, -1) for weight in weights]
        fused = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)  # A lone part need not be copied.
        fused = fused.reshape(*outer_shape, -1)
        return fused.T if weights[0].transposed else fused


def their_tensors(weights: Iterable[Weight], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Tensor]:
    """Yields the tensors that hold our arrays. `shapes` has the shape of each array that the model has."""
    fused_together: dict[tuple, list[Weight]] = {}
    for weight in weights:
        if weight.ours in shapes:
            fused_together.setdefault(weight.tensor_key, []).append(weight)
    for parts in fused_together.values():
        weight = parts[0]
        shape = shapes[weight.ours]
        leading_axes = weight.theirs.count("{}")
        for at in np.ndindex(shape[:leading_axes]):
            yield Tensor(weight.theirs.format(*weight.their_indexes(at)), parts, at, shape[leading_axes:])


def read_part(weight: Weight, shape: tuple[int, ...], index: Index, read: Reader) -> np.ndarray:
    """Returns the part `index` of one of our arrays, given a reader of their tensors. No more is read than holds it.

    `shape` is the shape of the whole array.
    """
    leading_axes = weight.theirs.count("{}")
    group_width = shape[-1] // weight.groups
    group, within_group = np.divmod(np.arange(index[-1].start, index[-1].stop), group_width)
    columns = (group * weight.parts + weight.part) * group_width + within_group  # In their fused tensor.
    in_tensor = (*index[leading_axes:-1], slice(int(columns[0]), int(columns[-1]) + 1))

    def read_tensor(at: tuple[int, ...]) -> np.ndarray:
        name = weight.theirs.format(*weight.their_indexes(at))
        values = read(name, in_tensor[::-1]).T if weight.transposed else read(name, in_tensor)
        has_other_parts_between = values.shape[-1] != len(columns)
        return values[..., columns - columns[0]] if has_other_parts_between else values

    if not leading_axes:
        return read_tensor(())
    result = None
    leading_ranges = [range(axis.start, axis.stop) for axis in index[:leading_axes]]
    for at in itertools.product(*leading_ranges):
        values = read_tensor(at)
        if result is None:
            result = np.empty([axis.stop - axis.start for axis in index], values.dtype)
        elif values.dtype != result.dtype:  # Layers may be stored in different types.
            result = result.astype(np.float32, copy=False)
        result[tuple(place - axis.start for place, axis in zip(at, leading_ranges, strict=True))] = values
    assert result is not None
    return result
