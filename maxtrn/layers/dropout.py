"""Dropout."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.parallel.layout import shared_key


class Dropout(nnx.Module):
    """Zeroes the share `rate` of its input in training, and scales up the rest. At 0 it holds no random state."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False  # Flax's `eval()` and `train()` set it.
        self.stream = nnx.RngStream(rngs.dropout(), tag="dropout") if rate else None

    def key(self) -> jax.Array | None:
        """A new random key, or None if nothing is to be dropped."""
        return None if self.stream is None or self.deterministic else self.stream()

    def __call__(self, x: jax.Array) -> jax.Array:
        return x if (key := self.key()) is None else dropped(x, self.rate, key)


def dropped(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(shared_key(key), rate, x.shape), 0, x / (1 - rate))
