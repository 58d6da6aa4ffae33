"""What an objective returns: sums, to be divided once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Batch = dict[str, jax.Array]  # Arrays whose first axis is the rows. `docs/python.md` names those of each kind.
Metrics = dict[str, jax.Array | tuple[jax.Array, jax.Array]]  # Each is a sum, or a sum and its own divisor.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A summed loss and the weight that it was summed over, such as a count of tokens.

    Sums add up across micro-batches, devices and validation batches, so every token counts the same
    however the rows were grouped. Each of `metrics` is a sum to divide by `weight`, or a pair of a sum
    and its own divisor. A pair of vectors stands for the mean of their ratios, as in an average over classes.
    """

    total: Any
    weight: Any
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __add__(self, other: "Loss") -> "Loss":
        return jax.tree.map(lambda a, b: a + b, self, other)

    @property
    def divisor(self) -> Any:
        """`weight`, or 1 where there is none, and so nothing to divide."""
        return jnp.where(self.weight > 0, self.weight, 1)

    def ratios(self) -> dict[str, tuple[Any, Any]]:
        """`loss` and each metric, as (sum, divisor)."""
        sums = {"loss": self.total, **self.metrics}
        return {name: value if isinstance(value, tuple) else (value, self.weight) for name, value in sums.items()}


def divide(total: Any, divisor: Any, library: Any = jnp) -> Any:
    """One of `Loss.ratios`, as a number. Entries with nothing to divide by are left out of a mean."""
    counted = divisor != 0
    return library.sum(total / library.where(counted, divisor, 1) * counted) / library.sum(counted * 1.0)


# (module, batch) -> Loss. One that needs a count over the whole batch has an attribute `before_splitting`, a function
# that adds it to the batch as an array with a value for each row.
Objective = Callable[[Any, Any], Loss]
