"""Embeddings of the last few tokens together."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.layers.linear import Embedding, Linear
from maxtrn.parallel.layout import constrain

# A prime, and small: the hashes of a table of up to 2 ** 15 rows stay below 2 ** 24, and any stay within 32 bits.
_MULTIPLIER = 389


def row_width(width: int) -> int:
    """For the same cost, many narrow rows do better than few wide ones."""
    return max(16, width // 8)


class NGrams(nnx.Module):
    """A table of `rows` for each length from 2 to `longest`, looked up by a hash. They start at zero.

    A lookup costs no arithmetic, and spares the blocks from learning what usually follows what.
    """

    def __init__(self, longest: int, rows: int, width: int, *, rngs: nnx.Rngs) -> None:
        # One that shares a factor with `rows` would wipe out some of the hash so far.
        self.rows, self.multiplier = rows, _MULTIPLIER if rows % _MULTIPLIER else 397
        narrow = row_width(width)
        self.tables = nnx.List([Embedding(rows, narrow, rngs=rngs, std=0.0) for _ in range(1, longest)])
        self.up = Linear(narrow * (longest - 1), width, (None, "embed"), rngs=rngs, std=narrow**-0.5)

    def hashes(self, tokens: jax.Array, positions: jax.Array) -> list[jax.Array]:
        """For each table, the row of each of `tokens` `[batch, length]`. None looks back past position 0."""
        found, earlier = [tokens % self.rows], tokens + 1
        for back in range(1, len(self.tables) + 1):
            earlier = jnp.pad(earlier, ((0, 0), (1, 0)))[:, :-1]
            found.append((found[-1] * self.multiplier + jnp.where(positions >= back, earlier, 0)) % self.rows)
        # Each token looks back, so the row is cut among devices only after this.
        return [constrain(rows, "batch", None) for rows in found[1:]]

    def __call__(self, hashes: list[jax.Array]) -> jax.Array:
        """What to add to the embeddings, `[batch, length, width]`."""
        return self.up(jnp.concatenate([table(rows) for table, rows in zip(self.tables, hashes, strict=True)], -1))
