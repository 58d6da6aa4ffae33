"""RMSNorm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.operation import Backend, Operation
from maxtrn.parallel.layout import constrain, dividing, own_part, per_device, shards

# By rank: the residual stream, and each head of a projection.
_AXES = {3: ("batch", "residual", None), 4: ("batch", "seq", "heads", None)}


@jax.named_scope("norm")
def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    """Normalise `x` `[..., width]` in fp32 and multiply by `scale` `[width]`; the result has `x`'s type."""
    axes = dividing(x, _AXES.get(x.ndim, (None,) * x.ndim))
    backend = choose(NORM, own_part(x, axes), scale, eps=eps)
    run = functools.partial(backend, eps=eps)
    if backend is not XLA:
        return per_device(run, (axes, (None,)), axes)(x, scale)
    # XLA partitions its own form. Under sequence parallelism it would gather the fp32 values, and then round them.
    return constrain(run(x, scale), *axes) if shards("residual") > shards("seq") else run(x, scale)


def _xla(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * scale).astype(x.dtype)


def _example(random: np.random.Generator, x: Any, scale: Any) -> Any:
    # Some rows are small enough for `eps` to matter.
    sizes = 10 ** random.uniform(-2.5, 1, (*x.shape[:-1], 1))
    return random.standard_normal(x.shape, np.float32) * sizes, random.normal(1, 0.5, scale.shape)


NORM = Operation("norm", ("... width", "width"), _example)
XLA = Backend(_xla)
