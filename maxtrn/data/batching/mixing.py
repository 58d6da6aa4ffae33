"""A mix whose weights change with the count of rows consumed."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

_PHASES = 256  # The weights are constant within each.
_PERIOD = 2**20  # Rows after which the final mix repeats.


class MovingMix:
    """Rows of the endless `parts`, in shares that go from `first` to `final` over `rows` rows and then stay.

    Each part is read in order with no gap, and a row depends on its index alone.
    """

    def __init__(self, parts: Sequence[Any], first: Sequence[float], final: Sequence[float], rows: int) -> None:
        self._parts = parts
        start, end = (np.divide(weights, sum(weights)) for weights in (first, final))
        along = np.linspace(0, 1, _PHASES + 1)[:, None]
        # For the start of each phase, the rows that each part has given. Python's integers cannot overflow.
        self._given = np.rint(rows * (start * along + (end - start) * along**2 / 2)).astype(np.int64).tolist()
        self._starts = [sum(given) for given in self._given]
        self._final = np.ceil(end * _PERIOD).astype(np.int64).tolist()

    def __call__(self, index: int) -> Any:
        phase = bisect.bisect(self._starts, index) - 1
        before, place = self._given[phase], index - self._starts[phase]
        counts = (
            self._final if phase == _PHASES else [b - a for a, b in zip(before, self._given[phase + 1], strict=True)]
        )
        # The first part takes evenly spaced places, the second evenly spaced ones of those left, and so on.
        for part, count in enumerate(counts):
            total = sum(counts[part:])
            taken = place * count // total
            if (place + 1) * count // total > taken:
                break
            place -= taken
        return self._parts[part][before[part] + taken]
