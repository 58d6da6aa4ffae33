"""A metric beside its limit: in words, and as the lengths of a bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from maxtrn.tools.report.results import Metric
from maxtrn.tools.report.text import figure


def better(metric: Metric) -> str:
    return metric.better or {"min": "higher", "max": "lower"}.get(metric.kind[:3], "")


@dataclass(frozen=True)
class Gauge:
    """It only describes: the status is the metric's own."""

    metric: Metric
    low: float | None = None  # The bounds, in the metric's own unit.
    high: float | None = None

    @classmethod
    def of(cls, metric: Metric, others: Sequence[Metric] = ()) -> "Gauge":
        if (limit := metric.limit) is None:
            return cls(metric)
        if metric.kind == "within":
            slack = abs(limit) * (metric.tolerance_pct or 0) / 100
            return cls(metric, limit - slack, limit + slack)
        if metric.kind == "min_ratio":
            reference = next((other.actual for other in others if other.name == metric.reference), None)
            return cls(metric, limit * reference if reference and reference > 0 else None)
        return cls(metric, *(limit if metric.kind.startswith(side) else None for side in ("min", "max")))

    @property
    def bounds(self) -> list[float]:
        return [bound for bound in (self.low, self.high) if bound is not None and math.isfinite(bound)]

    @property
    def value(self) -> float | None:
        """The measurement, if it can be drawn."""
        actual = self.metric.actual
        return actual if actual is not None and math.isfinite(actual) else None

    @property
    def _digits(self) -> int:
        """Enough that a near miss does not read as the limit itself."""
        others = [bound for bound in self.bounds if bound != self.value]
        return next((n for n in range(4, 17) if all(figure(self.value, n) != figure(it, n) for it in others)), 17)

    @property
    def actual(self) -> str:
        """Empty for a check that has only a yes or a no."""
        metric = self.metric
        is_wordless = metric.actual is None and not metric.kind and metric.status in ("PASS", "FAIL")
        return "" if is_wordless else figure(metric.actual, self._digits)

    @property
    def expected(self) -> str:
        metric = self.metric
        if metric.limit is None or metric.kind in ("", "info"):
            return ""
        limit = figure(metric.limit, self._digits)
        if metric.kind == "within":
            return f"{limit} ± {figure(metric.tolerance_pct)}%" if metric.tolerance_pct else f"exactly {limit}"
        if metric.kind == "min_ratio":
            return f"≥ {limit} \N{MULTIPLICATION SIGN} {metric.reference}"
        return f"{({'min': '≥', 'max': '≤'}).get(metric.kind[:3], metric.kind)} {limit}"

    @property
    def margin(self) -> str:
        """How far inside the nearer bound it is, as a share of that bound. Empty where that says nothing."""
        if self.value is None or not self.bounds or not all(self.bounds) or self.value in self.bounds:
            return ""
        sides = ((self.low, 1), (self.high, -1))
        share = min(sign * (self.value - bound) / abs(bound) for bound, sign in sides if bound is not None)
        return f"{'+' * (share > 0)}{figure(100 * share, 2)}%"


@dataclass(frozen=True)
class Bar:
    """Places from 0 to 100."""

    start: float
    length: float
    marks: list[float]


def bars(gauges: Sequence[Gauge]) -> list[Bar]:
    """On one scale, which includes zero and every limit."""
    numbers = [0.0, *(number for gauge in gauges for number in (gauge.value or 0.0, *gauge.bounds))]
    least, span = min(numbers), max(numbers) - min(numbers)

    def place(number: float) -> float:
        return round((number - least) / span * 96, 2) if 0 < span < math.inf else 0.0

    ends = [sorted((place(0.0), place(gauge.value or 0.0))) for gauge in gauges]
    return [
        Bar(start, round(end - start, 2), [*map(place, gauge.bounds)])
        for gauge, (start, end) in zip(gauges, ends, strict=True)
    ]
