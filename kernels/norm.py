"""RMSNorm."""

import jax
import jax.numpy as jnp

from maxtrn.kernels.dispatch import Backend, dispatch


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    """Normalise `x` `[..., width]` in fp32 and multiply by `scale` `[width]`; the result has `x`'s type."""
    return dispatch("norm", x, scale, eps)


def _xla(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * scale).astype(x.dtype)


XLA = Backend(_xla)
