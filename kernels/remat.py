"""What a recomputed block keeps from its forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtrn.kernels import compute

_NAME = "attention"
# Ops that only pick or move values. Their results would be copies of weights, and cost nothing to redo.
_MOVES = {"select_n", "slice", "squeeze", "split", "reshape", "broadcast_in_dim", "sharding_constraint"}
_POLICIES = {
    "none": lambda primitive, *_, **__: primitive.name not in _MOVES,
    "selective": jax.checkpoint_policies.save_only_these_names(_NAME),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def policy(remat: str) -> Any:
    """For `jax.checkpoint`. On Neuron it can keep only what has been through `kept`."""
    return _POLICIES["selective" if remat == "none" and compute.device().platform == "neuron" else remat]


def kept(x: jax.Array) -> jax.Array:
    """`x`, marked for selective remat to keep."""
    return _kept_as_bits(x) if compute.device().platform == "neuron" else checkpoint_name(x, _NAME)


def _through_bits(x: jax.Array) -> jax.Array:
    """JAX puts `reduce_precision`, which Neuron lacks, on each float that it keeps. Integers it leaves alone."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(checkpoint_name(bits, _NAME), x.dtype)


_kept_as_bits = jax.custom_jvp(_through_bits)
_kept_as_bits.defjvp(lambda primals, tangents: (_through_bits(*primals), tangents[0]))
