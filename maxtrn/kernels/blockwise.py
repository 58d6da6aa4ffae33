"""Attention in XLA a tile at a time, so that memory grows linearly with length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.matmul import product
from maxtrn.parallel.context import Known, merge

MASKED = -1e30  # Finite, so that no subtraction can give NaN.
PAD_QUERY, PAD_KEY = -2, -3  # Segments that match nothing.


def tile_length(platform: str) -> int:
    """A CPU wants a tile's scores in its cache; an accelerator wants few, large launches."""
    return 128 if platform == "cpu" else 1024


class _Tiles:
    """The tiles of equally long queries and keys, and the pairs of them that are not wholly masked."""

    def __init__(self, length: int, kv_heads: int, causal: bool, window: int | None) -> None:
        self.count = -(-length // tile_length(compute.device().platform))
        self.size, self.length, self.kv_heads, self.causal = -(-length // self.count), length, kv_heads, causal
        apart = np.subtract.outer(*[np.arange(self.count)] * 2)
        near = (apart >= 0) & ((apart - 1) * self.size + 1 < (window or length + 1))
        self.pairs = np.argwhere(near | (not causal)).astype(np.int32)

    def cut(self, x: jax.Array, fill: float = 0) -> jax.Array:
        """`[batch, length, ...] -> [tiles, batch, size, ...]`."""
        spare = [(0, 0), (0, self.count * self.size - self.length)] + [(0, 0)] * (x.ndim - 2)
        return (
            jnp.pad(x, spare, constant_values=fill).reshape(len(x), self.count, self.size, *x.shape[2:]).swapaxes(0, 1)
        )

    def cut_heads(self, x: jax.Array) -> jax.Array:
        """`[batch, length, heads, ...] -> [tiles, batch, kv_heads, group, size, ...]`."""
        return jnp.moveaxis(self.cut(x.reshape(*x.shape[:2], self.kv_heads, -1, *x.shape[3:])), 2, 4)

    def join_heads(self, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 4, 2).swapaxes(0, 1)
        return x.reshape(len(x), self.count * self.size, -1, *x.shape[5:])[:, : self.length]

    def fold(self, add: Callable[[Any, Any], Any], state: Any, masks: Any) -> Any:
        """`state = add(state, pair)` for each pair. A CPU passes over those that share no document."""
        if compute.device().platform != "cpu":  # Neuron has no such loop, and a GPU would stop to ask the host.
            return jax.lax.scan(lambda state, pair: (add(state, pair), None), state, self.pairs)[0]
        pairs = jnp.asarray(self.pairs)
        queries, keys = masks[0][pairs[:, 0]], masks[1][pairs[:, 1]]
        meet = ((queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1))).any(-1)
        pairs = pairs[jnp.argsort(~meet)]
        return jax.lax.fori_loop(0, meet.sum(), lambda at, state: add(state, pairs[at]), state)

    def visible(self, masks: Any, pair: jax.Array) -> jax.Array:
        """`[batch, queries, keys]` of one pair of tiles."""
        (row, column), (q_segments, k_segments, first) = pair, masks
        visible = q_segments[row][:, :, None] == k_segments[column][:, None, :]
        if first is not None:
            visible &= first[row][:, :, None] <= column * self.size + jnp.arange(self.size)
        if self.causal:
            visible &= (row - column) * self.size + jnp.arange(self.size)[:, None] >= jnp.arange(self.size)
        return visible


def _prepare(queries: Any, keys: Any, causal: bool, window: int | None) -> Any:
    (q, q_segments, first), (k, v, k_segments) = queries, keys
    tiles = _Tiles(q.shape[1], k.shape[2], causal, window)
    masks = (
        tiles.cut(q_segments, PAD_QUERY),
        tiles.cut(k_segments, PAD_KEY),
        None if first is None else tiles.cut(first),
    )
    # Masks are the same for every layer, so JAX would compute those of all the tiles once, outside a scan
    # over layers, and keep them: memory quadratic in length. Tied to the queries, they stay in the loop.
    q, masks, tiles.pairs = jax.lax.optimization_barrier((q, masks, tiles.pairs))
    return tiles, tiles.cut_heads(q), tiles.cut_heads(k)[:, :, :, 0], tiles.cut_heads(v)[:, :, :, 0], masks


def _put(whole: jax.Array, part: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(whole, part, index, 0)


def forward(queries: Any, keys: Any, *, causal: bool, window: int | None) -> tuple[jax.Array, jax.Array]:
    tiles, q, k, v, masks = _prepare(queries, keys, causal, window)

    def add(state: Any, pair: jax.Array) -> Any:
        row, column = pair
        scores = product("bhgqd,bhkd->bhgqk", q[row], k[column]) * q.shape[-1] ** -0.5
        scores = jnp.where(tiles.visible(masks, pair)[:, None, None], scores, MASKED)
        # The two floors give a query that sees no key weights of 0, and so an output of 0.
        top = jnp.maximum(scores.max(-1, keepdims=True), MASKED / 2)
        weights = jnp.exp(scores - top)
        sums = jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
        found = product("bhgqk,bhkd->bhgqd", weights, v[column]) / sums, (jnp.log(sums) + top)[..., 0]
        merged = merge((state[0][row], state[1][row]), found)
        return tuple(_put(whole, part, row) for whole, part in zip(state, merged, strict=True))

    start = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], 2 * MASKED, jnp.float32)
    out, log_sum = tiles.fold(add, start, masks)
    return tiles.join_heads(out), tiles.join_heads(log_sum)


def backward(queries: Any, known: Known, keys: Any, *, causal: bool, window: int | None) -> tuple[jax.Array, ...]:
    tiles, q, k, v, masks = _prepare(queries, keys, causal, window)
    log_sum, row_sums, d_out = map(tiles.cut_heads, (known.log_sum, known.row_sums, known.d_out))
    # Here a tile has a row for each key. With dq turned too, no product needs the scores transposed.
    turned_k, scale = k.swapaxes(-1, -2), q.shape[-1] ** -0.5

    def add(grads: Any, pair: jax.Array) -> Any:
        row, column = pair
        visible = tiles.visible(masks, pair).swapaxes(1, 2)[:, None, :, None]
        scores = jnp.where(visible, product("bhkd,bhgqd->bhkgq", k[column], q[row]) * scale, MASKED)
        weights = jnp.exp(scores - log_sum[row][:, :, None])
        d_weights = product("bhkd,bhgqd->bhkgq", v[column], d_out[row])
        d_scores = weights * (d_weights - row_sums[row][:, :, None]) * scale
        found = (
            (product("bhdk,bhkgq->bhdgq", turned_k[column], d_scores), row),
            (product("bhkgq,bhgqd->bhkd", d_scores, q[row]), column),
            (product("bhkgq,bhgqd->bhkd", weights, d_out[row]), column),
        )
        return tuple(_put(whole, whole[at] + part, at) for whole, (part, at) in zip(grads, found, strict=True))

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (jnp.moveaxis(q, -1, 3), k, v))
    dq, dk, dv = tiles.fold(add, start, masks)
    return tuple(map(tiles.join_heads, (jnp.moveaxis(dq, 3, -1), dk[:, :, :, None], dv[:, :, :, None])))
