"""Set operations on intervals of time. Each set that they return is an array `[intervals, 2]` of starts and ends."""

import numpy as np
from numpy.typing import ArrayLike


def union(spans: ArrayLike) -> np.ndarray:
    """Returns the time that `spans` cover, as sorted intervals that do not touch."""
    pairs = np.asarray(spans, float).reshape(-1, 2)
    pairs = pairs[pairs[:, 1] > pairs[:, 0]]
    if not len(pairs):
        return pairs
    starts, ends = pairs[np.argsort(pairs[:, 0])].T
    ends = np.maximum.accumulate(ends)
    gaps = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1)


def _complement(spans: ArrayLike) -> np.ndarray:
    return np.concatenate([[-np.inf], union(spans).ravel(), [np.inf]]).reshape(-1, 2)


def intersection(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Returns the time that is in both `a` and `b`."""
    outside_either = np.concatenate([_complement(a), _complement(b)])
    return union(_complement(outside_either))


def difference(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Returns the time that is in `a` and not in `b`."""
    return intersection(a, _complement(b))


def length(spans: ArrayLike) -> float:
    """Returns how much time `spans` cover. Where they overlap, the time counts once."""
    return float(np.diff(union(spans)).sum())
