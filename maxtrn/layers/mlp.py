"""Feed-forward layers."""

import functools
from collections.abc import Callable

import jax
from flax import nnx

from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.kernels.mlp import swiglu
from maxtrn.kernels.remat import save_for_backward
from maxtrn.layers.dropout import Dropout
from maxtrn.layers.linear import Linear, project
from maxtrn.parallel.layout import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swiglu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


class MLP(nnx.Module):
    """`down(activation(up(x)))` over `[batch, length, width]`; for `swiglu`, as `SwiGLU` but with any biases."""

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: str,
        *,
        rngs: nnx.Rngs,
        std: float,
        out_std: float,
        bias: bool,
        dropout: float = 0.0,
    ) -> None:
        widen = functools.partial(Linear, width, hidden, ("embed", "mlp"), rngs=rngs, std=std, bias=bias)
        self.activation = activation
        self.gate = widen() if activation == "swiglu" else None
        self.up = widen()
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std, bias=bias)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _feed_forward(x, self.activation, self.gate, self.up, lambda hidden: self.down(self.dropout(hidden)))


def _feed_forward(
    x: jax.Array, activation: str, gate: Linear | None, up: Linear, down: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    x, activate = constrain(x, "batch", "seq", "embed"), ACTIVATIONS[activation]
    if gate is None:
        hidden = activate(save_for_backward(up(x), "mlp"))
    else:
        gated, linear = (save_for_backward(y, "mlp") for y in project(x, gate, up))
        hidden = activate(gated) * linear
    return constrain(down(constrain(hidden, "batch", "seq", "mlp")), "batch", "residual", "embed")


class SwiGLU(nnx.Module):
    """`down(silu(gate(x)) * up(x))` over `[batch, length, width]`."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, std: float, out_std: float) -> None:
        self.gate = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.up = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.gate.adapter or self.up.adapter or self.down.adapter:
            if (kernel := compute.current().kernels.mlp) not in ("auto", "xla"):
                raise InputError(
                    f"kernels.mlp={kernel} takes no adapters. Unset it, or leave the MLP out of lora.targets."
                )
            return _feed_forward(x, "swiglu", self.gate, self.up, self.down)
        return swiglu(x, self.gate.kernel[...], self.up.kernel[...], self.down.kernel[...])
