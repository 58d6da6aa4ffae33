"""Hashed n-gram embeddings: an embedding of each token together with the few before it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels.branches import of_previous_token
from maxtrn.layers.linear import Embedding, Linear
from maxtrn.parallel.layout import constrain

# Small primes. With them, the hashes for a table of up to 2 ** 15 rows stay below 2 ** 24, and all stay within 32 bits.
_MULTIPLIER = 389
_OTHER_MULTIPLIER = 397
_TABLES = "ngrams.tables."  # How the name of each table begins.


def row_width(width: int) -> int:
    """Returns the width of an n-gram table in a model of `width`.

    For the same cost, many narrow rows do better than a few wide ones.
    """
    return max(16, width // 8)


def is_ngram_table(name: str) -> bool:
    """Returns whether the parameter `name` is one of a model's n-gram tables."""
    return name.startswith(_TABLES)


class Lookups(NamedTuple):
    """The gradient of one table, as a list with an entry for each time that a row was looked up."""

    rows: jax.Array  # `[lookups]`. They are in fp32, which holds them exactly, as Neuron sends no integers.
    gradients: jax.Array  # `[lookups, width]`


class Tap:
    """Lets a step find the gradient of what was looked up, and so spares it a gradient of each whole table.

    The model adds `zeros` to what it looks up. The gradient of those is the one that is wanted.

    Args:
        zeros: For each call of the model, and for each table by its name, `[batch, length, width]`. With None, nothing
            is added, and the pass only shows what shapes they must have.

    Attributes:
        rows: For each call so far, and for each table, the rows `[batch, length]` that were looked up.
    """

    def __init__(self, zeros: Sequence[dict[str, jax.Array]] | None = None) -> None:
        self._zeros = zeros
        self.rows: list[dict[str, jax.Array]] = []

    def __call__(self, hashes: Sequence[jax.Array], embedded: Sequence[jax.Array]) -> Sequence[jax.Array]:
        names = [f"{_TABLES}{index}.table" for index in range(len(hashes))]
        self.rows.append(dict(zip(names, hashes, strict=True)))
        if self._zeros is None:
            return embedded
        zeros = self._zeros[len(self.rows) - 1]
        return [x + zeros[name].astype(x.dtype) for name, x in zip(names, embedded, strict=True)]


class NGrams(nnx.Module):
    """One table for each n from 2 to `longest`, in which a hash of the last n tokens is looked up.

    A lookup costs no arithmetic, and it spares the layers from learning which tokens usually follow which. Each table
    has `rows` rows, and starts at zero.
    """

    tap: Tap | None = None  # A step that updates the tables sparsely sets it.

    def __init__(self, longest: int, rows: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.rows = rows
        # A multiplier that shares a factor with `rows` would erase some of the hash so far.
        self.multiplier = _MULTIPLIER if rows % _MULTIPLIER else _OTHER_MULTIPLIER
        table_width = row_width(width)
        self.tables = nnx.List([Embedding(rows, table_width, rngs=rngs, std=0.0) for _ in range(1, longest)])
        self.up = Linear(table_width * (longest - 1), width, (None, "embed"), rngs=rngs, std=table_width**-0.5)

    def hashes(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> list[jax.Array]:
        """Returns the row of each of `tokens` `[batch, length]` in each table. No hash looks back past position 0."""
        hashes = []
        running_hash = tokens % self.rows
        earlier_tokens = tokens + 1  # 0 stands for no token.
        for distance in range(1, len(self.tables) + 1):
            earlier_tokens = of_previous_token(earlier_tokens, segments)
            in_document = jnp.where(positions >= distance, earlier_tokens, 0)
            running_hash = (running_hash * self.multiplier + in_document) % self.rows
            # Each token looks at those before it, so the row is divided among devices only after this.
            hashes.append(constrain(running_hash, "batch", None))
        return hashes

    def __call__(self, hashes: Sequence[jax.Array]) -> jax.Array:
        """Returns what to add to the token embeddings, `[batch, length, width]`."""
        embedded: Sequence[jax.Array] = [table(rows) for table, rows in zip(self.tables, hashes, strict=True)]
        if self.tap is not None:
            embedded = self.tap(hashes, embedded)
        return self.up(jnp.concatenate(embedded, -1))
