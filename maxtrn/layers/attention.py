"""Grouped-query self-attention."""

from typing import NamedTuple

import jax
from flax import nnx

from maxtrn.kernels.attention import attention, cached_attention
from maxtrn.kernels.remat import kept
from maxtrn.layers.linear import Linear, project
from maxtrn.layers.rotary import Rotation
from maxtrn.parallel.layout import constrain


class KVCache(NamedTuple):
    """One layer's keys and values `[batch, capacity, kv_heads, head_dim]`, and where the next go."""

    keys: jax.Array
    values: jax.Array
    start: jax.Array


class Attention(nnx.Module):
    """Causal attention over `[batch, length, width]`.

    The projections stay separate: fused ones shard badly with grouped queries, and have crashed
    Neuron's compiler.
    """

    def __init__(
        self, width: int, heads: int, kv_heads: int, head_dim: int, *, rngs: nnx.Rngs, std: float, out_std: float
    ) -> None:
        self.head_dim = head_dim
        self.query = Linear(width, heads * head_dim, ("embed", "heads"), rngs=rngs, std=std)
        self.key = Linear(width, kv_heads * head_dim, ("embed", "heads"), rngs=rngs, std=std)
        self.value = Linear(width, kv_heads * head_dim, ("embed", "heads"), rngs=rngs, std=std)
        self.out = Linear(heads * head_dim, width, ("heads", "embed"), rngs=rngs, std=out_std)

    def __call__(
        self, x: jax.Array, rotation: Rotation, segments: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """The output, and `cache` with these tokens added. With a cache, a row is one document."""
        projected = project(constrain(x, "batch", "seq", "embed"), self.query, self.key, self.value)
        q, k, v = (constrain(y, "batch", "seq", "heads").reshape(*x.shape[:2], -1, self.head_dim) for y in projected)
        q, k, v = map(kept, (rotation.apply(q), rotation.apply(k), v))
        if cache is None:
            mixed = attention(q, k, v, segments)
        else:
            keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, k, cache.start, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(cache.values, v, cache.start, axis=1)
            mixed = cached_attention(q, keys, values, cache.start)
            cache = KVCache(keys, values, cache.start)
        out = constrain(self.out(mixed.reshape(*x.shape[:2], -1)), "batch", "residual", "embed")
        return kept(out), cache
