"""Sets of time, as arrays `[intervals, 2]` of starts and ends."""

from typing import Any

import numpy as np


def union(spans: Any) -> np.ndarray:
    """The same time, as sorted intervals that do not touch."""
    spans = np.asarray(spans, float).reshape(-1, 2)
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return spans
    starts, ends = spans[np.argsort(spans[:, 0])].T
    ends = np.maximum.accumulate(ends)
    gaps = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1)


def _outside(spans: Any) -> np.ndarray:
    return np.concatenate([[-np.inf], union(spans).ravel(), [np.inf]]).reshape(-1, 2)


def intersection(a: Any, b: Any) -> np.ndarray:
    return union(_outside(np.concatenate([_outside(a), _outside(b)])))


def difference(a: Any, b: Any) -> np.ndarray:
    return intersection(a, _outside(b))


def length(spans: Any) -> float:
    return float(np.diff(union(spans)).sum())
