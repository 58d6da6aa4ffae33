"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels.norm import rms_norm
from maxtrn.layers.linear import parameter
from maxtrn.parallel.layout import gathered


class RMSNorm(nnx.Module):
    """Scales the last axis to unit root mean square, then by a learned vector."""

    def __init__(self, width: int, eps: float = 1e-5, axis: str | None = "embed") -> None:
        self.scale = parameter(jnp.ones(width), (axis,))
        self.eps, self.axis = eps, axis

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, gathered(self.scale[...], (self.axis,)), self.eps)


class LayerNorm(RMSNorm):
    """Takes away the last axis's mean, scales it as `RMSNorm` does, and adds a learned vector."""

    def __init__(self, width: int, eps: float = 1e-5, axis: str | None = "embed") -> None:
        super().__init__(width, eps, axis)
        self.bias = parameter(jnp.zeros(width), (axis,))

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = (x - x.mean(-1, jnp.float32, keepdims=True)).astype(x.dtype)
        return super().__call__(centred) + gathered(self.bias[...], (self.axis,)).astype(x.dtype)
