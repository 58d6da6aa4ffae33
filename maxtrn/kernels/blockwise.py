"""Flash attention written in JAX: it works a tile at a time, so that memory grows linearly with the length.

In the einsums, b is the batch, h the key head, g the query within that head's group, q the query, k the key, and d
the head's dimension.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.matmul import product
from maxtrn.parallel.context import Attended, BackwardInputs, Gradients, Keys, Queries, merge

MASKED = -1e30  # The score of a hidden key. It is finite, so that no subtraction can give NaN.
# The segments of queries and keys that are added as padding. They match no document, nor each other.
PAD_QUERY = -2
PAD_KEY = -3

State = TypeVar("State")


def tile_length(platform: str) -> int:
    """Return the most tokens in a tile. A CPU wants a tile's scores in its cache, and an accelerator few launches."""
    return 128 if platform == "cpu" else 1024


class _TiledMask(NamedTuple):
    """The arrays that define the mask, each `[tiles, batch, size]`."""

    query_segments: jax.Array
    key_segments: jax.Array
    first_key: jax.Array | None


class _Tiles:
    """The division of equally long queries and keys into tiles.

    Attributes:
        count: the number of tiles.
        size: the tokens in each tile.
        pairs: `[pairs, 2]`, the (query tile, key tile) pairs that the causal mask and the window do not wholly hide.
    """

    def __init__(self, length: int, kv_heads: int, causal: bool, window: int | None) -> None:
        self.length = length
        self.kv_heads = kv_heads
        self.causal = causal
        self.count = math.ceil(length / tile_length(compute.device().platform))
        self.size = math.ceil(length / self.count)
        is_needed = np.ones((self.count, self.count), bool)
        if causal:
            tiles_apart = np.subtract.outer(np.arange(self.count), np.arange(self.count))
            least_distance = (tiles_apart - 1) * self.size + 1
            is_needed = (tiles_apart >= 0) & (least_distance < (window or length + 1))
        self.pairs = np.argwhere(is_needed).astype(np.int32)

    def split(self, x: jax.Array, fill: float = 0) -> jax.Array:
        """Arrange `[batch, length, ...]` as `[tiles, batch, size, ...]`, padded with `fill`."""
        padding = [(0, 0)] * x.ndim
        padding[1] = (0, self.count * self.size - self.length)
        padded = jnp.pad(x, padding, constant_values=fill)
        return padded.reshape(len(x), self.count, self.size, *x.shape[2:]).swapaxes(0, 1)

    def split_heads(self, x: jax.Array) -> jax.Array:
        """Arrange `[batch, length, heads, ...]` as `[tiles, batch, kv_heads, group, size, ...]`."""
        grouped = x.reshape(*x.shape[:2], self.kv_heads, -1, *x.shape[3:])
        return jnp.moveaxis(self.split(grouped), 2, 4)

    def join_heads(self, x: jax.Array) -> jax.Array:
        """Undo `split_heads`."""
        x = jnp.moveaxis(x, 4, 2).swapaxes(0, 1)
        return x.reshape(len(x), self.count * self.size, -1, *x.shape[5:])[:, : self.length]

    def loop(self, update: Callable[[State, jax.Array], State], state: State, mask: _TiledMask) -> State:
        """Run `state = update(state, pair)` for each pair of tiles. A CPU skips the pairs that share no document."""
        pairs = jnp.asarray(self.pairs)
        if compute.device().platform != "cpu":
            # Neuron has no loop of unknown length, and for one a GPU would stop to ask the host.
            return jax.lax.scan(lambda state, pair: (update(state, pair), None), state, pairs)[0]
        queries = mask.query_segments[pairs[:, 0]]
        keys = mask.key_segments[pairs[:, 1]]
        may_share_document = ((queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1))).any(-1)
        needed_first = pairs[jnp.argsort(~may_share_document)]
        needed = may_share_document.sum()
        return jax.lax.fori_loop(0, needed, lambda index, state: update(state, needed_first[index]), state)

    def visible(self, mask: _TiledMask, pair: jax.Array) -> jax.Array:
        """Return the mask `[batch, queries, keys]` of one pair of tiles."""
        row, column = pair
        visible = mask.query_segments[row][:, :, None] == mask.key_segments[column][:, None, :]
        if mask.first_key is not None:
            visible &= mask.first_key[row][:, :, None] <= column * self.size + jnp.arange(self.size)
        if self.causal:
            visible &= (row - column) * self.size + jnp.arange(self.size)[:, None] >= jnp.arange(self.size)
        return visible


def _split_into_tiles(
    queries: Queries, keys: Keys, causal: bool, window: int | None
) -> tuple[_Tiles, jax.Array, jax.Array, jax.Array, _TiledMask]:
    """Return the tiling, and q, k, v and the mask in tiles. The keys and values have no group axis."""
    tiles = _Tiles(queries.q.shape[1], keys.k.shape[2], causal, window)
    mask = _TiledMask(
        tiles.split(queries.segments, PAD_QUERY),
        tiles.split(keys.segments, PAD_KEY),
        None if queries.first_key is None else tiles.split(queries.first_key),
    )
    # The mask is the same for every layer. JAX would therefore compute it for all the tiles once, outside a scan over
    # the layers, and keep it, in memory that is quadratic in the length. Tying it to the queries keeps it in the loop.
    q, mask, tiles.pairs = jax.lax.optimization_barrier((queries.q, mask, tiles.pairs))
    q = tiles.split_heads(q)
    k = tiles.split_heads(keys.k)[:, :, :, 0]
    v = tiles.split_heads(keys.v)[:, :, :, 0]
    return tiles, q, k, v, mask


def _set_tile(tiled: jax.Array, index: jax.Array, tile: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(tiled, tile, index, 0)


def _add_to_tile(tiled: jax.Array, index: jax.Array, tile: jax.Array) -> jax.Array:
    return _set_tile(tiled, index, tiled[index] + tile)


def forward(queries: Queries, keys: Keys, *, causal: bool, window: int | None, scale: float) -> Attended:
    """Compute attention's output and the log-sum-exp of its scores."""
    tiles, q, k, v, mask = _split_into_tiles(queries, keys, causal, window)
    k_transposed = k.swapaxes(-1, -2)  # Once, where a CPU's product would do it for each pair of tiles.

    def add_pair(so_far: Attended, pair: jax.Array) -> Attended:
        out, log_sum = so_far
        row, column = pair
        scores = product("bhgqd,bhdk->bhgqk", q[row], k_transposed[column]) * scale
        scores = jnp.where(tiles.visible(mask, pair)[:, None, None], scores, MASKED)
        # The two lower bounds give a query that sees no key weights of 0, and so an output of 0.
        largest = jnp.maximum(scores.max(-1, keepdims=True), MASKED / 2)
        weights = jnp.exp(scores - largest)
        sums = jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
        pair_out = product("bhgqk,bhkd->bhgqd", weights, v[column]) / sums
        pair_log_sum = (jnp.log(sums) + largest)[..., 0]
        row_out, row_log_sum = merge((out[row], log_sum[row]), (pair_out, pair_log_sum))
        return _set_tile(out, row, row_out), _set_tile(log_sum, row, row_log_sum)

    by_query = q.shape[:-1]
    over_no_keys = jnp.zeros((*by_query, v.shape[-1]), jnp.float32), jnp.full(by_query, 2 * MASKED, jnp.float32)
    out, log_sum = tiles.loop(add_pair, over_no_keys, mask)
    return tiles.join_heads(out), tiles.join_heads(log_sum)


def backward(
    queries: Queries, inputs: BackwardInputs, keys: Keys, *, causal: bool, window: int | None, scale: float
) -> Gradients:
    """Compute dq, dk and dv in fp32, recomputing each tile's attention weights from the log-sum-exp."""
    tiles, q, k, v, mask = _split_into_tiles(queries, keys, causal, window)
    log_sum, row_sums, d_out = map(tiles.split_heads, (inputs.log_sum, inputs.row_sums, inputs.d_out))
    # Here the scores have a row for each key. With k and dq transposed too, no product has to transpose the scores.
    k_transposed = k.swapaxes(-1, -2)
    q_transposed, d_out_transposed = (jnp.moveaxis(x, -1, 3) for x in (q, d_out))

    def add_pair(so_far: Gradients, pair: jax.Array) -> Gradients:
        dq, dk, dv = so_far
        row, column = pair
        visible = tiles.visible(mask, pair).swapaxes(1, 2)[:, None, :, None]
        scores = jnp.where(visible, product("bhkd,bhdgq->bhkgq", k[column], q_transposed[row]) * scale, MASKED)
        weights = jnp.exp(scores - log_sum[row][:, :, None])
        d_weights = product("bhkd,bhdgq->bhkgq", v[column], d_out_transposed[row])
        d_scores = weights * (d_weights - row_sums[row][:, :, None]) * scale
        pair_dq = product("bhdk,bhkgq->bhdgq", k_transposed[column], d_scores)
        pair_dk = product("bhkgq,bhgqd->bhkd", d_scores, q[row])
        pair_dv = product("bhkgq,bhgqd->bhkd", weights, d_out[row])
        return _add_to_tile(dq, row, pair_dq), _add_to_tile(dk, column, pair_dk), _add_to_tile(dv, column, pair_dv)

    dq, dk, dv = (jnp.zeros(x.shape, jnp.float32) for x in (q_transposed, k, v))
    dq, dk, dv = tiles.loop(add_pair, (dq, dk, dv), mask)
    dq = jnp.moveaxis(dq, 3, -1)
    dk = dk[:, :, :, None]
    dv = dv[:, :, :, None]
    return tiles.join_heads(dq), tiles.join_heads(dk), tiles.join_heads(dv)
