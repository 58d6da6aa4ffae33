"""Stopping XLA's GPU scheduler from postponing the weights' gradients for too long, when the layers are unrolled."""

from typing import TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from maxtrn.kernels import compute
from maxtrn.parallel.layout import shards

Weights = TypeVar("Weights")
_Tangents = list[jax.Array | SymbolicZero]


def one_layer_ahead(x: jax.Array, next_weights: Weights) -> tuple[jax.Array, Weights]:
    """Tie a layer's input `x` to the next layer's weights, so that their gradients must be ready at the same time.

    Under tensor parallelism, XLA postpones the weights' gradients to have work that can overlap collectives, and
    meanwhile it holds the gathered inputs of many layers. On other meshes that freedom gains more than it costs, so
    there the arguments are returned unchanged.
    """
    if compute.device().platform != "gpu" or shards("heads") == 1:
        return x, next_weights
    arrays, structure = jax.tree.flatten((x, next_weights))
    return jax.tree.unflatten(structure, _barrier(arrays))


@jax.custom_jvp
def _barrier(arrays: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.optimization_barrier(arrays)


def _barrier_jvp(primals: tuple[list[jax.Array]], tangents: tuple[_Tangents]) -> tuple[list[jax.Array], _Tangents]:
    """Pass only the nonzero tangents through the barrier.

    Before JAX 0.11, a plain barrier gives frozen weights tangents too, and their gradients would then be computed.
    """
    (arrays,) = primals
    (all_tangents,) = tangents
    nonzero = {index: tangent for index, tangent in enumerate(all_tangents) if not isinstance(tangent, SymbolicZero)}
    nonzero = jax.lax.optimization_barrier(nonzero)
    return _barrier(arrays), [nonzero.get(index, tangent) for index, tangent in enumerate(all_tangents)]


_barrier.defjvp(_barrier_jvp, symbolic_zeros=True)  # type: ignore[arg-type]  # JAX's types omit symbolic zeros.
