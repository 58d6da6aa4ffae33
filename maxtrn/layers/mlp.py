"""Feed-forward layers."""

import jax
from flax import nnx

from maxtrn.kernels.mlp import swiglu
from maxtrn.layers.linear import Linear


class SwiGLU(nnx.Module):
    """`down(silu(gate(x)) * up(x))` over `[batch, length, width]`."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, std: float, out_std: float) -> None:
        self.gate = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.up = Linear(width, hidden, ("embed", "mlp"), rngs=rngs, std=std)
        self.down = Linear(hidden, width, ("mlp", "embed"), rngs=rngs, std=out_std)

    def __call__(self, x: jax.Array) -> jax.Array:
        return swiglu(x, self.gate.kernel[...], self.up.kernel[...], self.down.kernel[...])
