"""Causal attention with grouped queries, over packed rows or a cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtrn.errors import InputError
from maxtrn.kernels import blockwise
from maxtrn.kernels.dispatch import Backend, choose
from maxtrn.kernels.matmul import product
from maxtrn.parallel.context import context_attention, row_sums
from maxtrn.parallel.layout import active_layout, per_device, shards
from maxtrn.parallel.ordering import balance, is_balanced, unbalance

# Up to this length, keeping the weights for the backward pass costs little memory and saves time.
KEEPS_WEIGHTS_UP_TO = 256
# There, queries go in blocks, each against the keys up to its end, which skips much of the masked half.
QUERY_BLOCK = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionBackend(Backend):
    """`run` is `attention` on one device. Context parallelism builds on the two passes beneath it.

    `forward((q, segments), (k, v, segments), causal=)` gives the output and the log-sum-exp of the scores
    `[batch, length, heads]`, in fp32. `backward((q, segments), (log_sum, row_sums, d_out), (k, v, segments),
    causal=)` gives dq, dk and dv, where `row_sums` is the sum of `out * d_out` over a head.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]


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
    spread, axes = shards("seq") > 1, ("batch", "seq", "heads", None)

    def local(*arrays: jax.Array) -> jax.Array:
        backend = choose("attention", *arrays)
        if spread:
            return context_attention(backend, active_layout.value.options.context_method, *arrays)
        return backend(*arrays)

    run = per_device(local, (axes, axes, axes, ("batch", "seq")), axes)
    if is_balanced():
        return run(q, k, v, segments)
    return unbalance(run(*(balance(x, "heads", None) for x in (q, k, v)), balance(segments)), "heads", None)


def cached_attention(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array) -> jax.Array:
    """Attention of the tokens from index `start` over a cache `[batch, capacity, kv_heads, head_dim]`."""
    visible = start + jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    out = _attend(_group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2), visible[None])
    return _ungroup(out)


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    if (length := q.shape[1]) > KEEPS_WEIGHTS_UP_TO:
        return _in_tiles(q, k, v, segments)
    q, k, v = _group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
    blocks = []
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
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
    scores = jnp.where(visible[:, None, None], product("bhgqd,bhkd->bhgqk", q, k), blockwise.MASKED)
    weights = jax.nn.softmax(scores).astype(q.dtype)
    out = product("bhgqk,bhkd->bhgqd", weights, v).astype(q.dtype)
    return out, (q, k, v, weights, out)


def _attend_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, weights, out = saved
    d_scores = weights * (product("bhgqd,bhkd->bhgqk", d_out, v) - row_sums(out, d_out)[..., None])
    return (
        product("bhgqk,bhkd->bhgqd", d_scores, k).astype(q.dtype),
        product("bhgqk,bhgqd->bhkd", d_scores, q).astype(k.dtype),
        product("bhgqk,bhgqd->bhkd", weights, d_out).astype(v.dtype),
        None,
    )


_attend.defvjp(_attend_forward, _attend_backward)


@jax.custom_vjp
def _in_tiles(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    return _in_tiles_forward(q, k, v, segments)[0]


def _in_tiles_forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> tuple[jax.Array, Any]:
    out, log_sum = blockwise.forward((q, segments), (k, v, segments), causal=True)
    out, log_sum = checkpoint_name(out.astype(q.dtype), "attention"), checkpoint_name(log_sum, "attention")
    return out, (q, k, v, segments, out, log_sum)


def _in_tiles_backward(saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, out, log_sum = saved
    known = log_sum, row_sums(out, d_out), d_out
    dq, dk, dv = blockwise.backward((q, segments), known, (k, v, segments), causal=True)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_in_tiles.defvjp(_in_tiles_forward, _in_tiles_backward)

XLA = AttentionBackend(_xla, forward=blockwise.forward, backward=blockwise.backward)
