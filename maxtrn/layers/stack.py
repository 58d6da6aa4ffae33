"""A sequence of like blocks, stored as one with a leading `layers` axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels import compute
from maxtrn.layers import probes
from maxtrn.layers.linear import axes_of


class Stack(nnx.Module):
    """`count` blocks made by `make_block(rngs)`.

    They are stored stacked whether they run scanned or unrolled, so one checkpoint suits all hardware.
    """

    def __init__(self, make_block: Callable[[nnx.Rngs], nnx.Module], count: int, *, rngs: nnx.Rngs) -> None:
        self.count = count
        self.block = jax.vmap(lambda key: make_block(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
        for _, variable in nnx.iter_graph(self.block):
            if isinstance(variable, nnx.Variable):
                axes = axes_of(variable)
                own = axes[1:] if len(axes) == variable.get_value().ndim else axes
                variable.set_metadata(logical_axes=("layers", *own))

    def __call__(self, x: jax.Array, *shared: Any) -> jax.Array:
        """Pass `x` through `block(x, *shared)` for each block in turn."""
        return self.scan(lambda block, x, _: (block(x, *shared), None), x, None)[0]

    def scan(self, apply: Callable[[Any, jax.Array, Any], Any], x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        """Run `x, output = apply(block, x, input)` for each block.

        `inputs` and the outputs returned are trees of `[layers, ...]` arrays, or None.
        """

        def layer(x: jax.Array, own: Any) -> Any:
            return apply(own[0], x, own[1])

        settings = compute.current()
        if settings.remat == "full":
            layer = jax.checkpoint(layer, prevent_cse=not settings.scan_layers)
        if settings.scan_layers:
            return jax.lax.scan(layer, x, (self.block, inputs), length=self.count)
        # Unstacked once: indexing layer by layer would pad each gradient to the whole stack's size.
        leaves, structure = jax.tree.flatten((self.block, inputs))
        unstacked = [jnp.unstack(leaf) for leaf in leaves]
        outputs = []
        for index in range(self.count):
            with probes.scope(f"layers.{index}"):
                x, output = layer(x, jax.tree.unflatten(structure, [leaf[index] for leaf in unstacked]))
                probes.probe("output", x)
            outputs.append(output)
        return x, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)
