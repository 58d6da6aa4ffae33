"""Feed-forward layers."""

import jax
from flax import nnx

from maxtrn.layers.linear import Linear, project
from maxtrn.parallel.layout import constrain


class SwiGLU(nnx.Module):
    """`down(silu(gate(x)) * up(x))` over `[batch, length, width]`."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, std: float, out_std: float) -> None:
        self.gate = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.up = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = project(constrain(x, "batch", "seq", "embed"), self.gate, self.up)
        return constrain(
            self.down(constrain(jax.nn.silu(gate) * up, "batch", "seq", "mlp")), "batch", "residual", "embed"
        )
