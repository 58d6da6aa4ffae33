"""What a layer can hand to the training step besides its output.

`report` logs a metric, and can add it to the loss. `record_statistic` feeds a `running_state`: a variable that has
no gradient, and that a rule of its own updates once a step. Both take one value for each row of the batch, so their
results do not depend on how the rows are divided among devices and micro-batches. Both do nothing unless the step is
collecting them.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.parallel.layout import Axes

T = TypeVar("T")
Reports = dict[str, tuple[jax.Array, float]]  # By the metric's name: its values `[batch]`, and its weight in the loss.
Statistics = dict[str, jax.Array]  # By the name that the variable has in `TrainState.frozen`.
UpdateRule = Callable[[jax.Array, jax.Array], jax.Array]  # (value, summed statistic) -> new value

_reports: contextvars.ContextVar[Reports | None] = contextvars.ContextVar("reports", default=None)
_statistics: contextvars.ContextVar[Statistics | None] = contextvars.ContextVar("statistics", default=None)


def report(name: str, per_row: jax.Array, weight: float = 0.0) -> None:
    """Logs `per_row` `[batch]` as the metric `name`, and adds it to the loss, times `weight`.

    Inside a `Stack`, the metric is the mean over the layers that report it.
    """
    reports = _reports.get()
    if reports is not None:
        reports[name] = (per_row, weight)


def running_state(value: jax.Array, axes: Axes, update: UpdateRule) -> nnx.Variable:
    """Returns a variable that has no gradient, and that `update` changes once in each training step.

    Args:
        value: The initial value.
        axes: A logical name, or None, for each axis of `value`.
        update: Called as `update(value, statistic)`, and returns the new value. `statistic` is the sum, over all the
            rows of the step, of what the layer gave to `record_statistic`.

    Example:
        >>> self.bias = running_state(jnp.zeros(experts), (None,), lambda bias, load: bias - 1e-3 * load)
        >>> record_statistic(self.bias, tokens_per_expert)  # In `__call__`, with the shape `[batch, experts]`.
    """
    return nnx.Variable(value, logical_axes=tuple(axes), update_rule=update)


def record_statistic(variable: nnx.Variable, per_row: jax.Array) -> None:
    """Adds `per_row` `[batch, ...]` to this step's statistic for `variable`, which `running_state` made.

    A module in evaluation mode records nothing.
    """
    name = variable.get_metadata().get("array_name")
    if name is not None:
        _add_statistic(name, jax.lax.stop_gradient(per_row).astype(jnp.float32))


def _add_statistic(name: str, per_row: jax.Array) -> None:
    statistics = _statistics.get()
    if statistics is not None:
        statistics[name] = statistics[name] + per_row if name in statistics else per_row


@contextlib.contextmanager
def _collecting(collector: contextvars.ContextVar[dict[str, T] | None]) -> Iterator[dict[str, T]]:
    collected: dict[str, T] = {}
    token = collector.set(collected)
    try:
        yield collected
    finally:
        collector.reset(token)


def collecting_reports() -> contextlib.AbstractContextManager[Reports]:
    """Collects what `report` is given inside the `with` block."""
    return _collecting(_reports)


@contextlib.contextmanager
def collecting_statistics() -> Iterator[Statistics]:
    """Collects what `record_statistic` is given inside the `with` block, summed over the rows in fp32.

    The dictionary is filled when the block ends. A stacked variable's statistic has a leading `layers` axis.
    """
    sums: Statistics = {}
    with _collecting(_statistics) as per_row:
        yield sums
    sums.update({name: values.sum(0) for name, values in per_row.items()})


class Captured(NamedTuple):
    """What one layer reported and recorded, as a tree of `[batch, ...]` arrays.

    An array cannot leave a scan or a rematerialised function except as a result, so a `Stack` returns this from each
    layer, and calls `release` outside.
    """

    reports: dict[tuple[str, float], jax.Array]  # By name and weight.
    statistics: Statistics


def capture(run_layer: Callable[[], T]) -> tuple[T, Captured]:
    """Returns the result of `run_layer()`, and what it reported and recorded."""
    with _collecting(_reports) as reports, _collecting(_statistics) as statistics:
        result = run_layer()
    return result, Captured({(name, weight): values for name, (values, weight) in reports.items()}, statistics)


def release(groups: Sequence[Captured]) -> None:
    """Reports and records what was captured from groups of layers, whose arrays are `[layers, batch, ...]`."""
    for name, weight in dict.fromkeys(key for group in groups for key in group.reports):
        by_layer = [group.reports[name, weight] for group in groups if (name, weight) in group.reports]
        report(name, jnp.concatenate(by_layer).mean(0), weight)
    for group in groups:
        for name, values in group.statistics.items():
            _add_statistic(name, values.swapaxes(0, 1))
