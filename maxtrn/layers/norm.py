"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels.norm import rms_norm
from maxtrn.layers.linear import parameter
from maxtrn.parallel.layout import gathered


class RMSNorm(nnx.Module):
    """Scales the last axis to unit root mean square, then by a learned vector."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.scale = parameter(jnp.ones(width), ("embed",))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, gathered(self.scale[...], ("embed",)), self.eps)
