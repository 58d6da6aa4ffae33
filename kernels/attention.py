"""Causal attention with grouped queries, over packed rows or a cache."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.errors import InputError
from maxtrn.kernels.dispatch import Backend, dispatch
from maxtrn.kernels.matmul import product
from maxtrn.parallel.layout import per_device, shards

_MASKED = -1e30  # Finite, so that no subtraction can give NaN.
# Queries go in blocks, each against the keys up to its end: that skips most of the masked half.
_LEAST_BLOCK, _MOST_BLOCKS = 128, 8


def attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    """Let each token attend to itself and the earlier tokens of its segment.

    Args:
        q: `[batch, length, heads, head_dim]`, as is the result.
        k, v: `[batch, length, kv_heads, head_dim]`.
        segments: `[batch, length]` integers, equal within a document.
    """
    heads, kv_heads, pieces = q.shape[2], k.shape[2], shards("heads")
    if heads % pieces:
        raise InputError(f"mesh.tensor={pieces} does not divide model.heads={heads}. Choose a size that does.")
    if kv_heads % pieces:
        # Each device needs the key heads of its own queries, so some are held more than once.
        k, v = (jnp.repeat(x, math.lcm(kv_heads, pieces) // kv_heads, axis=2) for x in (k, v))
    axes = ("batch", None, "heads", None)
    local = per_device(functools.partial(dispatch, "attention"), (axes, axes, axes, ("batch", None)), axes)
    return local(q, k, v, segments)


def cached_attention(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array) -> jax.Array:
    """Attention of the tokens from index `start` over a cache `[batch, capacity, kv_heads, head_dim]`."""
    visible = start + jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    out = _attend(_group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2), visible[None])
    return _ungroup(out)


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    length = q.shape[1]
    q, k, v = _group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
    block = max(_LEAST_BLOCK, -(-length // _MOST_BLOCKS))
    blocks = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        causal = jnp.arange(start, stop)[:, None] >= jnp.arange(stop)
        visible = causal & (segments[:, start:stop, None] == segments[:, None, :stop])
        blocks.append(_attend(q[:, :, :, start:stop], k[:, :, :stop], v[:, :, :stop], visible))
    return _ungroup(jnp.concatenate(blocks, axis=3))


def _group(q: jax.Array, kv_heads: int) -> jax.Array:
    """`[batch, length, heads, dim]` -> `[batch, kv_heads, group, length, dim]`, scaled for the softmax."""
    batch, length, _, dim = q.shape
    return (q * dim**-0.5).reshape(batch, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)


def _ungroup(out: jax.Array) -> jax.Array:
    batch, _, _, length, dim = out.shape
    return out.transpose(0, 3, 1, 2, 4).reshape(batch, length, -1, dim)


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Grouped `q` against `k`, `v` `[batch, kv_heads, keys, dim]` where `visible` `[batch, queries, keys]`."""
    return _attend_forward(q, k, v, visible)[0]


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> tuple[jax.Array, Any]:
    scores = jnp.where(visible[:, None, None], product("bhgqd,bhkd->bhgqk", q, k), _MASKED)
    weights = jax.nn.softmax(scores).astype(q.dtype)
    out = product("bhgqk,bhkd->bhgqd", weights, v).astype(q.dtype)
    return out, (q, k, v, weights, out)


def _attend_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, weights, out = saved
    # The softmax's row sums come from the output, which is much smaller than the weights.
    row_sums = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1, keepdims=True)
    d_scores = weights * (product("bhgqd,bhkd->bhgqk", d_out, v) - row_sums)
    return (
        product("bhgqk,bhkd->bhgqd", d_scores, k).astype(q.dtype),
        product("bhgqk,bhgqd->bhkd", d_scores, q).astype(k.dtype),
        product("bhgqk,bhgqd->bhkd", weights, d_out).astype(v.dtype),
        None,
    )


_attend.defvjp(_attend_forward, _attend_backward)

XLA = Backend(_xla)
