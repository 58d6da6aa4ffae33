"""Stochastic rounding, which lets `train.precision=bf16_sr` keep the weights and the optimizer's state in bf16."""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def widened(tree: Tree) -> Tree:
    """Convert the bf16 arrays of `tree` to fp32, for the arithmetic of an update."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def rounded_like(tree: Tree, like: Tree, key: jax.Array) -> Tree:
    """Round each array of `tree` stochastically to bf16, wherever the same array of `like` is bf16.

    A value goes up or down with the probabilities that make it right on average. Rounding to the nearest value would
    lose every update that is smaller than about 1/500 of its weight.
    """
    leaves, structure = jax.tree.flatten(tree)
    rounded = []
    for index, (x, old) in enumerate(zip(leaves, jax.tree.leaves(like), strict=True)):
        needs_rounding = old.dtype == jnp.bfloat16 and x.dtype != jnp.bfloat16
        rounded.append(_round_to_bf16(x, jax.random.fold_in(key, index)) if needs_rounding else x)
    return jax.tree.unflatten(structure, rounded)


def _round_to_bf16(x: jax.Array, key: jax.Array) -> jax.Array:
    # bf16 is the upper half of fp32. Noise added to the lower half carries into it with just the right probability.
    noise = jax.random.bits(key, x.shape, jnp.uint16)
    upper_half = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16
    return jax.lax.bitcast_convert_type(upper_half.astype(jnp.uint16), jnp.bfloat16)
