"""Losses and metrics that a model adds to whichever objective trains it."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

Reports = dict[str, tuple[jax.Array, float]]
_reports: contextvars.ContextVar[Reports | None] = contextvars.ContextVar("reports", default=None)


def report(name: str, per_row: jax.Array, weight: float = 0.0) -> None:
    """Log `per_row` `[batch]` as the metric `name`, and minimise it times `weight`.

    Call it outside `Stack.scan`, on values that the blocks returned.
    """
    if (reports := _reports.get()) is not None:
        reports[name] = per_row, weight


@contextlib.contextmanager
def collecting_reports() -> Iterator[Reports]:
    reports: Reports = {}
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)
