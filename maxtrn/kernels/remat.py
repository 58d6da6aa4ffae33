"""Rematerialisation: what a block saves from its forward pass, and so what its backward pass must recompute."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtrn.kernels import compute

Policy = Callable[..., bool]  # Says whether to save the result of a primitive.

# These primitives only select or move values. Their results would be copies of weights, and cost nothing to recompute.
_DATA_MOVEMENT = {"select_n", "slice", "squeeze", "split", "reshape", "broadcast_in_dim", "sharding_constraint"}
_POLICIES: dict[str, Policy] = {
    "none": lambda primitive, *_, **__: primitive.name not in _DATA_MOVEMENT,
    "light": jax.checkpoint_policies.save_only_these_names("attention", "mlp"),
    "selective": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def policy(remat: str) -> Policy:
    """Return the `jax.checkpoint` policy for a value of `train.remat`."""
    if remat == "none" and compute.device().platform == "neuron":
        return _POLICIES["light"]  # Neuron can save only what has been through `save_for_backward`.
    return _POLICIES[remat]


def save_for_backward(x: jax.Array, part: str = "attention") -> jax.Array:
    """Mark `x` as worth saving, and return it.

    `light` remat saves the values of both parts, `attention` and `mlp`. `selective` remat saves only attention's.
    """
    if compute.device().platform == "neuron":
        return _save_as_integers(x, part)
    return checkpoint_name(x, part)


def _name_as_integers(x: jax.Array, part: str) -> jax.Array:
    """Mark the bits of `x` as integers. JAX puts `reduce_precision`, which Neuron lacks, on each saved float."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(checkpoint_name(bits, part), x.dtype)


# Integers have no derivative, so the tangent has to go round them.
_save_as_integers = jax.custom_jvp(_name_as_integers, nondiff_argnums=(1,))
_save_as_integers.defjvp(lambda part, primals, tangents: (_name_as_integers(primals[0], part), tangents[0]))
