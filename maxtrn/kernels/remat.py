"""What a recomputed block keeps from its forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtrn.kernels import compute

# Ops that only pick or move values. Their results would be copies of weights, and cost nothing to redo.
_MOVES = {"select_n", "slice", "squeeze", "split", "reshape", "broadcast_in_dim", "sharding_constraint"}
_POLICIES = {
    "none": lambda primitive, *_, **__: primitive.name not in _MOVES,
    "light": jax.checkpoint_policies.save_only_these_names("attention", "mlp"),
    "selective": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def policy(remat: str) -> Any:
    """For `jax.checkpoint`. On Neuron it can keep only what has been through `save_for_backward`."""
    return _POLICIES["light" if remat == "none" and compute.device().platform == "neuron" else remat]


def save_for_backward(x: jax.Array, part: str = "attention") -> jax.Array:
    """`x`, marked for light remat to keep, and unless its `part` is `mlp`, for selective too."""
    return _kept_as_bits(x, part) if compute.device().platform == "neuron" else checkpoint_name(x, part)


def _through_bits(x: jax.Array, part: str) -> jax.Array:
    """JAX puts `reduce_precision`, which Neuron lacks, on each float that it keeps. Integers it leaves alone."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(checkpoint_name(bits, part), x.dtype)


_kept_as_bits = jax.custom_jvp(_through_bits, nondiff_argnums=(1,))
_kept_as_bits.defjvp(lambda part, primals, tangents: (_through_bits(primals[0], part), tangents[0]))
