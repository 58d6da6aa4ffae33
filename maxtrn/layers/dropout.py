"""Dropout."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.parallel.layout import shared_key


class Dropout(nnx.Module):
    """In training, sets a random share `rate` of its input to zero, and scales up the rest to keep the mean.

    With a `rate` of 0 it holds no random state.
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        self.rate = rate
        self.deterministic = False  # Flax's `eval()` and `train()` set it.
        self.stream = nnx.RngStream(rngs.dropout(), tag="dropout") if rate else None

    def key(self) -> jax.Array | None:
        """Returns a new random key, or None if nothing is to be dropped."""
        if self.stream is None or self.deterministic:
            return None
        return self.stream()

    def __call__(self, x: jax.Array) -> jax.Array:
        key = self.key()
        return x if key is None else apply_dropout(x, self.rate, key)


def apply_dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Returns `x` with each value set to zero with the probability `rate`, and the others divided by `1 - rate`."""
    is_dropped = jax.random.bernoulli(shared_key(key), rate, x.shape)
    return jnp.where(is_dropped, 0, x / (1 - rate))
