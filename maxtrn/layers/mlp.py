"""Dense feed-forward layers."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from flax import nnx

from maxtrn.config.model.settings import GATED_ACTIVATIONS
from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.kernels.mlp import swiglu
from maxtrn.kernels.remat import save_for_backward
from maxtrn.layers.configs import MLPConfig, MLPSizes
from maxtrn.layers.dropout import Dropout
from maxtrn.layers.linear import Linear, project
from maxtrn.parallel.layout import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


class MLP(nnx.Module):
    """Computes `down(activation(up(x)))` over `[batch, length, width]`.

    With `swiglu` it computes what `SwiGLU` does, but it can also have biases and dropout.

    Args:
        width: The width of the residual stream.
        hidden: The number of hidden units.
        activation: One of `swiglu`, `geglu`, `gelu`, `gelu_tanh`, `relu` and `relu2`.
        rngs: The source of the initial weights.
        std: The standard deviation of the initial `up` and `gate` matrices.
        out_std: That of the `down` matrix.
        bias: Whether the projections have biases.
        dropout: The dropout rate of the hidden units.
    """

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
        to_hidden = functools.partial(Linear, width, hidden, ("embed", "mlp"), rngs=rngs, std=std, bias=bias)
        self.activation = activation
        self.gate = to_hidden() if activation in GATED_ACTIVATIONS else None
        self.up = to_hidden()
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std, bias=bias)
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, is_token: jax.Array | None = None) -> jax.Array:
        """Returns the output. A dense MLP treats padding as any other token, so it does not read `is_token`."""
        hidden = _hidden_units(x, self.activation, self.gate, self.up)
        return constrain(self.down(self.dropout(hidden)), "batch", "residual", "embed")


class SwiGLU(nnx.Module):
    """Computes `down(silu(gate(x)) * up(x))` over `[batch, length, width]`, with the kernel in `kernels.mlp`.

    The arguments are as for `MLP`.
    """

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, std: float, out_std: float) -> None:
        self.gate = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.up = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std)

    def __call__(self, x: jax.Array, is_token: jax.Array | None = None) -> jax.Array:
        """Returns the output. A dense MLP treats padding as any other token, so it does not read `is_token`."""
        if self.gate.is_plain and self.up.is_plain and self.down.is_plain:
            return swiglu(x, self.gate.kernel[...], self.up.kernel[...], self.down.kernel[...])
        kernel = compute.current().kernels.mlp
        if kernel not in ("auto", "xla"):
            raise InputError(
                f"kernels.mlp={kernel} takes no adapters, and no lora.base_precision=nf4. Unset it, or leave the MLP "
                "out of lora.targets and unquantised."
            )
        hidden = _hidden_units(x, "swiglu", self.gate, self.up)
        return constrain(self.down(hidden), "batch", "residual", "embed")


def _hidden_units(x: jax.Array, activation: str, gate: Linear | None, up: Linear) -> jax.Array:
    """Returns the activated hidden units `[batch, length, hidden]`."""
    x = constrain(x, "batch", "seq", "embed")
    activate = ACTIVATIONS[activation]
    if gate is None:
        hidden = activate(save_for_backward(up(x), "mlp"))
    else:
        gate_output, up_output = (save_for_backward(y, "mlp") for y in project(x, gate, up))
        hidden = activate(gate_output) * up_output
    return constrain(hidden, "batch", "seq", "mlp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseConfig(MLPConfig):
    """Describes a dense MLP. The fields are the arguments of `MLP`."""

    width: int
    hidden: int
    std: float
    out_std: float
    activation: str = "swiglu"
    bias: bool = False
    dropout: float = 0.0

    def build(self, rngs: nnx.Rngs) -> MLP | SwiGLU:
        if self.activation == "swiglu" and not self.bias and not self.dropout:
            return SwiGLU(self.width, self.hidden, rngs=rngs, std=self.std, out_std=self.out_std)
        return MLP(**vars(self), rngs=rngs)

    def sizes(self) -> MLPSizes:
        return MLPSizes(self.hidden, is_gated=self.activation in GATED_ACTIVATIONS)
