"""`optimizer.ngram_lr`: Adagrad on only those rows of the n-gram tables that a step has looked up.

A dense update reads and writes every row, so its cost grows with the tables. This one costs the same whatever their
size.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax

from maxtrn.layers.ngrams import Lookups
from maxtrn.models.definition import Arrays

Value = TypeVar("Value")

# Every row starts as if it had been seen this often, which keeps a slight first gradient from moving it a whole step.
_PRIOR_LOOKUPS = 1.0


class SparseState(NamedTuple):
    """The state of an optimizer beside which some tables are updated sparsely.

    Attributes:
        squares: For each table, `[rows]`: the sum of the squares of each row's gradients. A lookup adds 1 on average.
        others: The state of the optimizer of all the other parameters.
    """

    squares: Arrays
    others: optax.OptState


@dataclasses.dataclass(frozen=True)
class WithSparseTables:
    """An optimizer that leaves the tables `names` to Adagrad at `rate`, and all other parameters to `others`.

    The rate follows no schedule, since each row slows down by itself as it is used.
    """

    others: optax.GradientTransformationExtraArgs
    names: tuple[str, ...]
    rate: float

    def init(self, params: Arrays) -> SparseState:
        squares = {name: jnp.zeros(len(params[name])) for name in self.names}
        return SparseState(squares, self.others.init(without(params, self.names)))

    def update_rows(
        self, table: jax.Array, squares: jax.Array, lookups: Lookups, is_applied: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `table` `[rows, width]` and its `squares` after a step, or as they are unless it `is_applied`."""
        rows = lookups.rows.astype(jnp.int32)
        gradients = jnp.where(is_applied, lookups.gradients, 0)
        sizes = jnp.square(gradients).mean(-1)
        mean_size = sizes.mean() + jnp.finfo(jnp.float32).tiny  # Dividing by it takes the loss's scale out.
        squares = squares.at[rows].add(sizes / mean_size)
        steps = self.rate * jax.lax.rsqrt(mean_size) * jax.lax.rsqrt(squares[rows] + _PRIOR_LOOKUPS)
        return table.at[rows].add(-steps[:, None] * gradients), squares


Optimizer: TypeAlias = optax.GradientTransformation | WithSparseTables


def without(by_name: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """Returns what `by_name` has for each parameter, such as its array or its shape, but for the tables `names`."""
    return {name: value for name, value in by_name.items() if name not in names}
