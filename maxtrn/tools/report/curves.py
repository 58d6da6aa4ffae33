"""Reads a run's `metrics.jsonl` as curves, in bounded memory, and downsamples curves without losing their spikes."""

import collections
import math
from array import array
from pathlib import Path

import numpy as np

from maxtrn.errors import listing
from maxtrn.storage.metrics import read_metrics
from maxtrn.tools.report.results import Curve

MAX_CURVES = 200
# The file has null both for a value that is not finite and for one that is unknown. These metrics are never unknown.
NEVER_NULL = ("loss", "val_loss", "grad_norm")
_BUFFERED_POINTS = 100_000
_MIN_POINTS = 6  # The two ends, and one bucket's lowest value, highest value, NaN and gap.


def downsample(curve: Curve, max_points: int) -> Curve:
    """Returns at most `max_points` of a curve's own points, in order of step.

    The steps are cut into equal buckets. Each bucket keeps its lowest value, its highest value, its first value that is
    not finite, and its first gap. So a spike survives, where sampling or averaging would lose it.
    """
    order = np.argsort(np.asarray(curve.steps), kind="stable")
    steps = np.asarray(curve.steps, np.int64)[order]
    values = np.asarray(curve.values, np.float64)[order]
    # NumPy has turned each None into NaN, so the original is asked which of the NaNs are gaps.
    is_gap = np.isnan(values)
    is_gap[is_gap] = [curve.values[index] is None for index in order[is_gap]]

    max_points = max(max_points, _MIN_POINTS)
    is_too_long = len(steps) > max_points
    kept = _indexes_to_keep(steps, values, is_gap, max_points) if is_too_long else np.arange(len(steps))
    kept_values = [None if gap else value for value, gap in zip(values[kept].tolist(), is_gap[kept], strict=True)]
    original_count = curve.points or (len(steps) if is_too_long else 0)
    return Curve(steps[kept].tolist(), kept_values, original_count)


def _indexes_to_keep(steps: np.ndarray, values: np.ndarray, is_gap: np.ndarray, max_points: int) -> np.ndarray:
    """Returns the sorted indexes that `downsample` keeps. The arrays are all [points], in order of step."""
    is_finite = np.isfinite(values)
    # Each mask marks one kind of point, and every bucket keeps its first of each kind.
    masks = [mask for mask in (is_gap, ~is_finite & ~is_gap) if mask.any()]
    bucket_count = (max_points - 2) // (2 + len(masks))
    fractions = (steps - steps[0]) / (steps[-1] - steps[0] + 1)
    buckets = np.minimum(fractions * bucket_count, bucket_count - 1).astype(int)
    _, starts, sizes = np.unique(buckets, return_index=True, return_counts=True)
    finite_values = np.where(is_finite, values, np.nan)
    for extreme in (np.fmin, np.fmax):
        masks.append(finite_values == np.repeat(extreme.reduceat(finite_values, starts), sizes))

    kept = [np.array([0, len(steps) - 1])]
    for mask in masks:
        _, first_in_bucket = np.unique(buckets[mask], return_index=True)
        kept.append(np.flatnonzero(mask)[first_in_bucket])
    return np.unique(np.concatenate(kept))


class _CurveBuilder:
    """Collects the points of one metric, and downsamples them whenever too many have piled up."""

    def __init__(self, max_points: int) -> None:
        self._max_points = max_points
        self._steps = array("q")
        self._values = array("d")  # With NaN for null.
        self._count = 0

    def add(self, step: int, value: float | None) -> None:
        self._steps.append(step)
        try:
            self._values.append(math.nan if value is None else value)
        except OverflowError:  # A whole number of over 300 digits.
            self._values.append(math.inf if value and value > 0 else -math.inf)
        self._count += 1
        if len(self._steps) > _BUFFERED_POINTS:
            kept = downsample(Curve(self._steps, self._values), 2 * self._max_points)
            self._steps = array("q", kept.steps)
            self._values = array("d", [math.nan if value is None else value for value in kept.values])

    def curve(self, *, null_is_nan: bool) -> Curve:
        """Returns the curve. A null is a gap in it, unless `null_is_nan`."""
        original_count = self._count if self._count > self._max_points else 0
        curve = downsample(Curve(self._steps, self._values, original_count), self._max_points)
        if not null_is_nan:
            curve.values = [None if value is None or math.isnan(value) else value for value in curve.values]
        return curve


def read_curves(path: Path, max_points: int) -> tuple[dict[str, Curve], list[str]]:
    """Reads each numeric metric of a `metrics.jsonl` as a curve of at most `max_points` points.

    Returns:
        The curves by name, and a notice for each kind of thing that was left out.
    """
    builders: dict[str, _CurveBuilder] = {}
    text_counts = collections.Counter[str]()  # How many values of each metric were text.
    damaged_lines = 0
    has_too_many = False

    def count_damaged(line_number: int) -> None:
        nonlocal damaged_lines
        damaged_lines += 1

    for row in read_metrics(path, count_damaged):
        step = row.pop("step")
        for name, value in row.items():
            if value is None or type(value) in (float, int):  # This leaves out booleans.
                if name not in builders:
                    if len(builders) == MAX_CURVES:
                        has_too_many = True
                        continue
                    builders[name] = _CurveBuilder(max_points)
                builders[name].add(step, value)
            elif isinstance(value, str) and (name in text_counts or len(text_counts) < MAX_CURVES):
                text_counts[name] += 1

    notices = []
    if damaged_lines:
        notices.append(f"Lines of {path.name} that cannot be read, and are left out: {damaged_lines:,}.")
    if text_counts:
        summary = f"{text_counts.total():,}, of {listing(text_counts)}"
        notices.append(f"Values of {path.name} that are text, and are left out: {summary}.")
    if has_too_many:
        notices.append(f"Only the first {MAX_CURVES} figures of {path.name} are shown.")
    curves = {name: builder.curve(null_is_nan=name in NEVER_NULL) for name, builder in builders.items()}
    return {name: curve for name, curve in curves.items() if any(value is not None for value in curve.values)}, notices
