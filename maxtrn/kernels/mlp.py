"""The SwiGLU feed-forward layer."""

from typing import Any

import jax
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.matmul import matmuls
from maxtrn.kernels.operation import Backend, Operation
from maxtrn.kernels.remat import save_for_backward
from maxtrn.parallel.layout import constrain, dividing, gathered, own_part, per_device

_IN, _OUT = ("embed", "mlp"), ("mlp", "embed")


def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    """`(silu(x @ gate) * (x @ up)) @ down`, for `x` `[batch, length, width]`."""
    x = constrain(x, "batch", "seq", "embed")
    rows = dividing(x, ("batch", "seq", None))
    axes = (rows, (None, "mlp"), (None, "mlp"), ("mlp", None))
    narrow = [array.astype(compute.operand_dtype()) for array in (x, gate, up, down)]
    backend = choose(MLP, *map(own_part, narrow, axes))
    if backend is XLA:
        # Left whole, so that `matmuls` can gather and scatter no more than it must.
        gated, linear = (save_for_backward(y, "mlp") for y in matmuls(x, [gate, up], _IN))
        (out,) = matmuls(constrain(jax.nn.silu(gated) * linear, "batch", "seq", "mlp"), [down], _OUT)
    else:
        weights = map(gathered, narrow[1:], (_IN, _IN, _OUT))
        # Each piece of the `mlp` axis gives a partial sum.
        partial = per_device(lambda *own: backend(*own)[:, :, None], axes, (*rows[:2], "mlp", None))
        out = partial(narrow[0], *weights).astype(dtype := compute.activation_dtype()).sum(2, dtype=dtype)
    return constrain(out, "batch", "residual", "embed")


def on_one_device(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    gated, linear = matmuls(x, [gate, up])
    return matmuls(jax.nn.silu(gated) * linear, [down])[0]


def _example(random: np.random.Generator, x: Any, *weights: Any) -> Any:
    scaled = (random.standard_normal(like.shape, np.float32) * like.shape[0] ** -0.5 for like in weights)
    return random.standard_normal(x.shape, np.float32), *scaled


MLP = Operation("mlp", ("batch length width", "width mlp", "width mlp", "mlp width"), _example)
XLA = Backend(on_one_device)
