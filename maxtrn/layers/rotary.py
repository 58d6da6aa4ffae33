"""Rotary positions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """The angles of one batch, `[batch, length, 1, head_dim / 2]`, computed once for all layers."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, head_dim: int, theta: float) -> "Rotation":
        """The rotation for `positions` `[batch, length]`."""
        frequencies = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
        angles = positions[:, :, None, None] * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotate `[batch, length, heads, head_dim]`, pairing the two halves as Transformers does."""
        first, second = jnp.split(x, 2, axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
