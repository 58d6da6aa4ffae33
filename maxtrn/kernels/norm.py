"""RMSNorm, and its XLA back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.operation import Backend, Operation, Shape
from maxtrn.parallel.layout import constrain, dividing, own_part, per_device, shards

# An input with three axes is the residual stream, and one with four is the heads of a projection.
_AXES_BY_RANK = {3: ("batch", "residual", None), 4: ("batch", "seq", "heads", None)}


@jax.named_scope("norm")
def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    """Normalise `x` `[..., width]` in fp32 and multiply it by `scale` `[width]`. The result has the dtype of `x`."""
    axes = dividing(x, _AXES_BY_RANK.get(x.ndim, (None,) * x.ndim))
    backend = choose(NORM, own_part(x, axes), scale, eps=eps)
    run = functools.partial(backend, eps=eps)
    if backend is not XLA:
        return per_device(run, (axes, (None,)), axes)(x, scale)
    if compute.device().platform == "cpu" and all(shards(axis) == 1 for axis in axes[1:] if axis):
        # A CPU's sums are ten times slower in an array whose first axis is 1, as when each core has one row.
        return run(x.reshape(-1, x.shape[-1]), scale).reshape(x.shape)
    out = run(x, scale)  # XLA partitions its own implementation.
    if shards("residual") > shards("seq"):
        # Under sequence parallelism, XLA would otherwise gather the fp32 values and only then round them.
        out = constrain(out, *axes)
    return out


def _xla(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
    x_fp32 = x.astype(jnp.float32)
    mean_square = jnp.mean(x_fp32 * x_fp32, axis=-1, keepdims=True)
    return (x_fp32 * jax.lax.rsqrt(mean_square + eps) * scale).astype(x.dtype)


def _example(random: np.random.Generator, x: Shape, scale: Shape) -> tuple[np.ndarray, ...]:
    # Some rows are small enough for `eps` to matter.
    magnitudes = 10 ** random.uniform(-2.5, 1, (*x.shape[:-1], 1))
    return random.standard_normal(x.shape, np.float32) * magnitudes, random.normal(1, 0.5, scale.shape)


NORM = Operation("norm", ("... width", "width"), _example)
XLA = Backend(_xla)
