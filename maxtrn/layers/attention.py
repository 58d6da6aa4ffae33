"""Grouped-query self-attention."""

import functools
from typing import NamedTuple

import jax
from flax import nnx

from maxtrn.kernels.attention import attention, attention_with_dropout, cached_attention, for_each_device
from maxtrn.kernels.remat import save_for_backward
from maxtrn.layers.dropout import Dropout
from maxtrn.layers.linear import Linear, project
from maxtrn.layers.norm import RMSNorm
from maxtrn.layers.rotary import Rotation
from maxtrn.parallel.layout import constrain, shards

_GATE_INPUTS = 32  # The first channels of the stream, which are all that the gate of the added values sees.


class KVCache(NamedTuple):
    """One layer's keys and values `[batch, capacity, kv_heads, head_dim]`, and where each row's next go `[batch]`."""

    keys: jax.Array
    values: jax.Array
    start: jax.Array


class Attention(nnx.Module):
    """Attention over `[batch, length, width]`.

    The projections stay separate: fused ones shard badly with grouped queries, and have crashed
    Neuron's compiler. With `head_norm_eps`, each head's queries and keys go through an RMSNorm.
    With `adds_values`, a call also takes values to add, and each head learns how much of them it wants.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rngs: nnx.Rngs,
        std: float,
        out_std: float,
        causal: bool = True,
        window: int | None = None,
        bias: bool = False,
        out_bias: bool = False,
        head_norm_eps: float | None = None,
        dropout: float = 0.0,
        adds_values: bool = False,
    ) -> None:
        self.head_dim, self.causal, self.window = head_dim, causal, window
        self.query = Linear(width, heads * head_dim, ("embed", "heads"), rngs=rngs, std=std, bias=bias)
        self.key = Linear(width, kv_heads * head_dim, ("embed", "heads"), rngs=rngs, std=std, bias=bias)
        self.value = Linear(width, kv_heads * head_dim, ("embed", "heads"), rngs=rngs, std=std, bias=bias)
        self.out = Linear(heads * head_dim, width, ("heads", "embed"), rngs=rngs, std=out_std, bias=out_bias)
        self.query_norm = RMSNorm(head_dim, head_norm_eps, axis=None) if head_norm_eps else None
        self.key_norm = RMSNorm(head_dim, head_norm_eps, axis=None) if head_norm_eps else None
        self.dropout = Dropout(dropout, rngs=rngs)
        inputs = min(width, _GATE_INPUTS)
        self.value_gate = Linear(inputs, kv_heads, (None, None), rngs=rngs, std=0.0) if adds_values else None

    def __call__(
        self,
        x: jax.Array,
        rotation: Rotation | None,
        segments: jax.Array,
        cache: KVCache | None = None,
        *,
        values: jax.Array | None = None,
        windowed: bool = True,
    ) -> tuple[jax.Array, KVCache | None]:
        """The output, and `cache` with these tokens added. With a cache, a row is one document.

        `values` are `[batch, length, kv_heads x head_dim]`. A call that is not `windowed` sets the window aside.
        """
        x, window = constrain(x, "batch", "seq", "embed"), self.window if windowed else None
        q, k, v = map(self._by_head, project(x, self.query, self.key, self.value))
        if self.value_gate is not None and values is not None:
            gate = 2 * jax.nn.sigmoid(self.value_gate(x[..., :_GATE_INPUTS]))
            v += gate[..., None] * self._by_head(values)
        if cache is None:
            k, v = for_each_device(k), for_each_device(v)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = rotation.apply(q), rotation.apply(k)
        q, k, v = map(save_for_backward, (q, k, v))
        if cache is not None:
            write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
            cache = KVCache(write(cache.keys, k, cache.start), write(cache.values, v, cache.start), cache.start)
            mixed = cached_attention(q, *cache, window=window)
        elif (key := self.dropout.key()) is None:
            mixed = attention(q, k, v, segments, causal=self.causal, window=window)
        else:
            mixed = attention_with_dropout(q, k, v, segments, key, self.dropout.rate, causal=self.causal, window=window)
        out = constrain(self.out(mixed.reshape(*x.shape[:2], -1)), "batch", "residual", "embed")
        return save_for_backward(out), cache

    def _by_head(self, x: jax.Array) -> jax.Array:
        """`[batch, length, heads x head_dim] -> [batch, length, heads, head_dim]`, with no head cut among devices."""
        x = constrain(x, "batch", "seq", "heads")
        if (x.shape[-1] // self.head_dim) % shards("heads") == 0:
            return x.reshape(*x.shape[:2], -1, self.head_dim)
        # RoPE pairs a head's two halves, and XLA would bring them together by permutes, which Neuron cannot route.
        whole = constrain(x, "batch", "seq", None).reshape(*x.shape[:2], -1, self.head_dim)
        return constrain(whole, "batch", "seq", None, None)
