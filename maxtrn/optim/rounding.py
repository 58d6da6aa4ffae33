"""Keeping weights and optimizer state in bf16."""

from typing import Any

import jax
import jax.numpy as jnp


def widened(tree: Any) -> Any:
    """`tree` with fp32 in place of bf16, for the arithmetic of an update."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def rounded_like(tree: Any, like: Any, key: jax.Array) -> Any:
    """`tree` in the types of `like`.

    To bf16, a value goes up or down with the chances that make it right on average. Rounding to
    the nearest would lose every update smaller than about 1/500 of its weight.
    """

    def narrow(index: int, x: jax.Array, dtype: Any) -> jax.Array:
        if dtype != jnp.bfloat16 or x.dtype == dtype:
            return x
        # bf16 is the upper half of fp32, so noise in the lower half carries with just that chance.
        noise = jax.random.bits(jax.random.fold_in(key, index), x.shape, jnp.uint16)
        upper = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16
        return jax.lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)

    leaves, structure = jax.tree.flatten(tree)
    pairs = enumerate(zip(leaves, jax.tree.leaves(like), strict=True))
    return jax.tree.unflatten(structure, [narrow(index, x, old.dtype) for index, (x, old) in pairs])
