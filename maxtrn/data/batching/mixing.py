"""A mix whose weights change with the count of rows consumed."""

import bisect
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

Row = TypeVar("Row", covariant=True)

_PHASES = 256  # The weights are constant within each.
_PERIOD = 2**20  # Rows after which the final mix repeats.


class Endless(Protocol[Row]):
    def __getitem__(self, index: int, /) -> Row: ...


class MovingMix(Generic[Row]):
    """Rows of the endless `parts`, in shares that go from `first` to `final` over `rows` rows and then stay.

    Each part is read in order with no gap, and a row depends on its index alone.
    """

    def __init__(
        self, parts: Sequence[Endless[Row]], first: Sequence[float], final: Sequence[float], rows: int
    ) -> None:
        self._parts = parts
        start, end = (np.divide(weights, sum(weights)) for weights in (first, final))
        along = np.linspace(0, 1, _PHASES + 1)[:, None]
        # For the start of each phase, the rows that each part has given. Python's integers cannot overflow.
        self._given = np.rint(rows * (start * along + (end - start) * along**2 / 2)).astype(np.int64).tolist()
        self._starts = [sum(given) for given in self._given]
        self._final = np.ceil(end * _PERIOD).astype(np.int64).tolist()

    def __call__(self, index: int) -> Row:
        """Returns the row of the mix at `index`."""
        phase = bisect.bisect(self._starts, index) - 1
        before = self._given[phase]
        place = index - self._starts[phase]
        if phase == _PHASES:
            counts = self._final
        else:
            counts = [after - given for given, after in zip(before, self._given[phase + 1], strict=True)]
        # The first part takes evenly spaced places, the second evenly spaced ones of those left, and so on.
        for part, count in enumerate(counts):
            total = sum(counts[part:])
            taken = place * count // total
            if (place + 1) * count // total > taken:
                break
            place -= taken
        return self._parts[part][before[part] + taken]
