"""Between our arrays and another program's tensors, as a family's `Weight`s describe them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from maxtrn.models.mapping import Weight
from maxtrn.pretrained.source import Index

Reader = Callable[[str, Index], np.ndarray]


class Tensor(NamedTuple):
    """One of theirs: our arrays at the leading indexes `at`, each of the shape `each`."""

    name: str
    weights: list[Weight]
    at: tuple[int, ...]
    each: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (*self.each[:-1], self.each[-1] * self.weights[0].parts)
        return joined[::-1] if self.weights[0].transposed else joined

    def gather(self, read: Reader) -> np.ndarray:
        """Its value, from `read` of our arrays. It may be a transposed view."""
        index = (*(slice(at, at + 1) for at in self.at), *(slice(0, size) for size in self.each))
        first, *others = parts = sorted(self.weights, key=lambda weight: weight.part)
        pieces = [read(weight.ours, index).reshape(*self.each[:-1], first.groups, -1) for weight in parts]
        joined = (np.concatenate(pieces, axis=-1) if others else pieces[0]).reshape(*self.each[:-1], -1)
        return joined.T if first.transposed else joined


def their_tensors(weights: Iterable[Weight], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Tensor]:
    """The tensors that hold those of our arrays that are in `shapes`."""
    fused: dict[str, list[Weight]] = {}
    for weight in weights:
        if weight.ours in shapes:
            fused.setdefault(weight.theirs, []).append(weight)
    for pattern, parts in fused.items():
        shape, leading = shapes[parts[0].ours], pattern.count("{}")
        for at in np.ndindex(shape[:leading]):
            yield Tensor(pattern.format(*at), parts, at, shape[leading:])


def read_part(weight: Weight, shape: tuple[int, ...], index: Index, read: Reader) -> np.ndarray:
    """The part `index` of our array of `shape`, from `read` of no more of their tensors than holds it."""
    leading = weight.theirs.count("{}")
    size, wanted = shape[-1] // weight.groups, np.arange(index[-1].start, index[-1].stop)
    places = (wanted // size * weight.parts + weight.part) * size + wanted % size
    inner = (*index[leading:-1], slice(int(places[0]), int(places[-1]) + 1))
    result = None
    for at in itertools.product(*(range(cut.start, cut.stop) for cut in index[:leading])):
        name = weight.theirs.format(*at)
        piece = read(name, inner[::-1]).T if weight.transposed else read(name, inner)
        piece = piece if piece.shape[-1] == len(places) else piece[..., places - places[0]]
        if not leading:
            return piece
        if result is None:
            result = np.empty([cut.stop - cut.start for cut in index], piece.dtype)
        elif piece.dtype != result.dtype:  # Layers may differ in type.
            result = result.astype(np.float32, copy=False)
        result[tuple(place - cut.start for place, cut in zip(at, index, strict=False))] = piece
    assert result is not None
    return result
