"""Keeping XLA's GPU scheduler from putting work off for too long, when the layers are unrolled."""

from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from maxtrn.kernels import compute
from maxtrn.parallel.layout import shards

Weights = TypeVar("Weights")


def one_layer_ahead(x: jax.Array, next_weights: Weights) -> tuple[jax.Array, Weights]:
    """A layer's input `x` and the next layer's weights, tied so that their gradients are also ready together.

    Under tensor parallelism XLA saves the weights' gradients up as work to overlap collectives with, and meanwhile
    holds the gathered inputs of many layers. Other meshes gain more from that freedom than it costs.
    """
    if compute.device().platform != "gpu" or shards("heads") == 1:
        return x, next_weights
    arrays, structure = jax.tree.flatten((x, next_weights))
    return jax.tree.unflatten(structure, _together(arrays))


@jax.custom_jvp
def _together(arrays: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.optimization_barrier(arrays)


def _together_with_tangents(primals: Any, tangents: Any) -> Any:
    """Before JAX 0.11 a barrier gives frozen weights tangents too, and their gradients would then be computed."""
    trained = {at: tangent for at, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}
    trained = jax.lax.optimization_barrier(trained)
    return _together(primals[0]), [trained.get(at, tangent) for at, tangent in enumerate(tangents[0])]


_together.defjvp(_together_with_tangents, symbolic_zeros=True)
