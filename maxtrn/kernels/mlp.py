"""The SwiGLU feed-forward layer as one operation, so that a user's kernel can fuse it."""

import jax
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.matmul import matmuls
from maxtrn.kernels.operation import Backend, Operation, Shape
from maxtrn.kernels.remat import save_for_backward
from maxtrn.parallel.layout import constrain, dividing, gathered, own_part, per_device

_UP_AXES = ("embed", "mlp")
_DOWN_AXES = ("mlp", "embed")


def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    """Compute `(silu(x @ gate) * (x @ up)) @ down` on the mesh. The shapes are those of `on_one_device`."""
    x = constrain(x, "batch", "seq", "embed")
    x_axes = dividing(x, ("batch", "seq", None))
    input_axes = (x_axes, (None, "mlp"), (None, "mlp"), ("mlp", None))
    operands = [array.astype(compute.operand_dtype()) for array in (x, gate, up, down)]
    backend = choose(MLP, *map(own_part, operands, input_axes))
    if backend is XLA:
        # This stays outside `per_device`, so that `matmuls` can gather and scatter no more than it must.
        gated, linear = (save_for_backward(y, "mlp") for y in matmuls(x, [gate, up], _UP_AXES))
        # A CPU would save three more arrays of this size, and it recomputes them as quickly as it reads them.
        saves_less = compute.device().platform == "cpu" and not compute.recomputing.value
        out = (jax.checkpoint(_gate_and_project) if saves_less else _gate_and_project)(gated, linear, down)
    else:
        weights = map(gathered, operands[1:], (_UP_AXES, _UP_AXES, _DOWN_AXES))
        # Each shard of the `mlp` axis gives a partial sum.
        run = per_device(lambda *arrays: backend(*arrays)[:, :, None], input_axes, (*x_axes[:2], "mlp", None))
        dtype = compute.activation_dtype()
        out = run(operands[0], *weights).astype(dtype).sum(2, dtype=dtype)
    return constrain(out, "batch", "residual", "embed")


def _gate_and_project(gated: jax.Array, linear: jax.Array, down: jax.Array) -> jax.Array:
    hidden = constrain(jax.nn.silu(gated) * linear, "batch", "seq", "mlp")
    return matmuls(hidden, [down], _DOWN_AXES)[0]


def on_one_device(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    """Compute `(silu(x @ gate) * (x @ up)) @ down` with XLA, in the run's precision and with no sharding.

    This is the reference that `mlp` kernels are verified against. A kernel can also use it for its backward pass.

    Args:
        x: `[batch, length, width]`. The result has the same shape.
        gate: `[width, mlp]`.
        up: `[width, mlp]`.
        down: `[mlp, width]`.
    """
    gated, linear = matmuls(x, [gate, up])
    return matmuls(jax.nn.silu(gated) * linear, [down])[0]


def _example(random: np.random.Generator, x: Shape, *weights: Shape) -> tuple[np.ndarray, ...]:
    tokens = random.standard_normal(x.shape, np.float32)
    matrices = [random.standard_normal(like.shape, np.float32) * like.shape[0] ** -0.5 for like in weights]
    return tokens, *matrices


MLP = Operation("mlp", ("batch length width", "width mlp", "width mlp", "mlp width"), _example)
XLA = Backend(on_one_device)
