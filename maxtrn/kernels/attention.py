"""Attention with grouped queries, over packed rows or a cache.

A back end's `run` is `attention` on one device. Context parallelism needs the two passes beneath it:

- `forward(queries, keys, causal=, window=)` gives the output and the log-sum-exp of the scores
  `[batch, length, heads]`, in fp32. A query that sees no key has the output 0, and a hugely negative log-sum-exp.
- `backward(queries, known, keys, causal=, window=)` gives dq, dk and dv in fp32. `known` is a `context.Known`.

`keys` is `(k, v, segments)` and `queries` is `(q, segments, first)`. With a window, `first` `[1, length]` is the first
key that each query may see; if `causal`, that is never more than `window - 1` before the query itself.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.errors import InputError
from maxtrn.kernels import blockwise, compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.matmul import product
from maxtrn.kernels.operation import Backend, Operation, Passes
from maxtrn.kernels.remat import save_for_backward
from maxtrn.parallel import context
from maxtrn.parallel.layout import active_layout, constrain, mesh_axes, per_device, shards, shared_key
from maxtrn.parallel.zigzag import from_zigzag, is_zigzag, to_zigzag

# Up to this length, keeping the weights for the backward pass costs little memory and saves time.
KEEPS_WEIGHTS_UP_TO = 256
# There, queries go in blocks, each against the keys up to its end, which skips much of the masked half.
QUERY_BLOCK = 128


@jax.named_scope("attention")
def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, causal: bool = True, window: int | None = None
) -> jax.Array:
    """Let each token attend to the tokens of its segment: if `causal`, to itself and the earlier ones.

    Args:
        q: `[batch, length, heads, head_dim]`, as is the result.
        k, v: `[batch, length, kv_heads, head_dim]`.
        segments: `[batch, length]` integers, equal within a document, whose tokens are consecutive.
        window: the most tokens that one sees, itself included.
    """
    heads, pieces = q.shape[2], shards("heads")
    if window is not None and (window < 1 or not causal):
        raise InputError(f"A sliding window needs causal attention and at least 1 token, not {window=}, {causal=}.")
    window = window if window and window < q.shape[1] else None
    if heads % pieces:
        raise InputError(f"mesh.tensor={pieces} does not divide model.heads={heads}. Choose a size that does.")
    k, v = for_each_device(k), for_each_device(v)
    spread, axes = shards("seq") > 1, ("batch", "seq", "heads", None)

    def local(*arrays: jax.Array) -> jax.Array:
        if not spread:
            return choose(ATTENTION, *arrays, causal=causal, window=window)(*arrays, causal=causal, window=window)
        own = choose(IN_CONTEXT, *arrays, needs="mesh.context", causal=causal, window=window)
        visiting = [x[:, : x.shape[1] // 2] for x in arrays] if causal else arrays
        others = own.earlier_passes if causal else None
        others = others or choose(ATTENTION, *visiting, needs="mesh.context", causal=False, window=window).passes
        layout = active_layout.value
        plan = context.Plan(causal, window, own.passes, others, layout.options.context_method, layout.context_ring)
        return _by_passes(plan, *arrays)

    run = per_device(local, (axes, axes, axes, ("batch", "seq")), axes)
    if is_zigzag() or not causal:  # Without a causal mask, every order is as balanced as any other.
        return run(q, k, v, segments)
    return from_zigzag(run(*(to_zigzag(x, "heads", None) for x in (q, k, v)), to_zigzag(segments)), "heads", None)


def for_each_device(x: jax.Array) -> jax.Array:
    """Keys or values `[batch, length, kv_heads, dim]`, repeated until each device has those of its own queries."""
    kv_heads, pieces = x.shape[2], shards("heads")
    if kv_heads % pieces == 0:
        return x
    copies = math.lcm(kv_heads, pieces)

    def own_heads(x: jax.Array) -> jax.Array:
        first = jax.lax.axis_index(mesh_axes("heads")) * (copies // pieces)
        return jax.lax.dynamic_slice_in_dim(jnp.repeat(x, copies // kv_heads, axis=2), first, copies // pieces, axis=2)

    # Left to itself XLA would use parts of the tensor axis as groups, and some of those form no ring on Neuron.
    return per_device(own_heads, (("batch", "seq", None, None),), ("batch", "seq", "heads", None))(x)


def from_passes(passes: Passes, *arrays: jax.Array, causal: bool, window: int | None) -> jax.Array:
    """A back end's `run`, made of its two passes."""
    return _by_passes(context.Plan(causal, window, passes), *arrays)


def _as_in_context(backend: Backend, *arrays: jax.Array, causal: bool, window: int | None) -> list[jax.Array]:
    """On one device, the calls that `backend` gets under `mesh.context`: for its own keys, and for earlier ones."""
    assert backend.passes
    results = [from_passes(backend.passes, *arrays, causal=causal, window=window)]
    if not causal:
        return results
    # The row's second half attends to its first.
    halves = [jnp.split(jax.lax.stop_gradient(x)[:, : x.shape[1] // 2 * 2], 2, axis=1) for x in arrays]
    ((_, q), (k, _), (v, _), (key_segments, segments)), half = halves, arrays[0].shape[1] // 2
    first = None if window is None else half + jnp.arange(half)[None] - window + 1
    passes, queries, keys = backend.earlier_passes or backend.passes, (q, segments, first), (k, v, key_segments)
    out, log_sum = passes.forward(queries, keys, causal=False, window=window)
    # As in a run, every query also has keys elsewhere.
    out, log_sum = context.merge((out, log_sum), (jnp.zeros_like(out), jnp.zeros_like(log_sum)))
    known = context.Known(log_sum, context.row_sums(out, q), out.astype(q.dtype), q)
    return [*results, out, *passes.backward(queries, known, keys, causal=False, window=window)]


def visible_keys(segments: jax.Array, queries: slice, keys: slice, causal: bool, window: int | None) -> jax.Array:
    """`[batch, queries, keys]`: whether each of these queries sees each of these keys."""
    places = jnp.arange(segments.shape[1])
    visible, behind = segments[:, queries, None] == segments[:, None, keys], places[queries, None] - places[keys]
    if causal:
        visible &= behind >= 0
    return visible & (behind < window) if window else visible


def cached_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, *, window: int | None = None
) -> jax.Array:
    """Attention of the tokens from the indexes `start` `[batch]` over a cache `[batch, capacity, kv_heads, dim]`."""
    k, v = for_each_device(k), for_each_device(v)
    behind = start[:, None, None] + jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    visible = (behind >= 0) & (behind < (window or k.shape[1]))
    return _ungroup(_attend(_group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2), visible))


@jax.named_scope("attention")
def attention_with_dropout(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array,
    key: jax.Array,
    rate: float,
    *,
    causal: bool = True,
    window: int | None = None,
) -> jax.Array:
    """`attention` with the share `rate` of its weights dropped at random.

    No kernel has dropout, so this holds one layer's weights whole, and under `mesh.context` gathers the keys.
    """
    if (asked := compute.current().kernels.attention) not in ("auto", "xla"):
        raise InputError(f"kernels.attention={asked} has no dropout. Set model.attention_dropout=0, or it to auto.")
    places = jnp.broadcast_to(jnp.arange(q.shape[1]), segments.shape)
    places = to_zigzag(places) if is_zigzag() else places

    def run(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, places: jax.Array, key: jax.Array) -> Any:
        k, v = (constrain(jnp.repeat(x, q.shape[2] // x.shape[2], axis=2), "batch", None, "heads") for x in (k, v))
        visible, behind = segments[:, :, None] == segments[:, None], places[:, :, None] - places[:, None]
        if causal:
            visible &= (behind >= 0) & (behind < (window or q.shape[1]))
        scores = constrain(product("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k), "batch", "heads", "seq")
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, blockwise.MASKED))
        weights = jnp.where(jax.random.bernoulli(shared_key(key), rate, weights.shape), 0, weights / (1 - rate))
        return constrain(product("bhqk,bkhd->bqhd", weights, v).astype(q.dtype), "batch", "seq", "heads")

    return (jax.checkpoint(run) if q.shape[1] > KEEPS_WEIGHTS_UP_TO else run)(q, k, v, segments, places, key)


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, causal: bool, window: int | None) -> Any:
    if (length := q.shape[1]) > KEEPS_WEIGHTS_UP_TO:
        return from_passes(_IN_TILES, q, k, v, segments, causal=causal, window=window)
    q, k, v = _group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
    blocks = []
    for start in range(0, length, QUERY_BLOCK if causal else length):
        stop = start + QUERY_BLOCK if causal else length
        visible = visible_keys(segments, slice(start, stop), slice(stop), causal, window)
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
    d_scores = weights * (product("bhgqd,bhkd->bhgqk", d_out, v) - context.row_sums(out, d_out)[..., None])
    return (
        product("bhgqk,bhkd->bhgqd", d_scores, k).astype(q.dtype),
        product("bhgqk,bhgqd->bhkd", d_scores, q).astype(k.dtype),
        product("bhgqk,bhgqd->bhkd", weights, d_out).astype(v.dtype),
        None,
    )


_attend.defvjp(_attend_forward, _attend_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_passes(plan: context.Plan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    return _by_passes_forward(plan, q, k, v, segments)[0]


def _by_passes_forward(plan: context.Plan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> Any:
    out, log_sum = context.attend(plan, q, k, v, segments)
    out = save_for_backward(out.astype(q.dtype))
    return out, (q, k, v, segments, out, save_for_backward(log_sum))


def _by_passes_backward(plan: context.Plan, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, out, log_sum = saved
    known = context.Known(log_sum, context.row_sums(out, d_out), out, d_out)
    dq, dk, dv = context.attend_backward(plan, q, k, v, segments, known)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_by_passes.defvjp(_by_passes_forward, _by_passes_backward)


def _example(random: np.random.Generator, q: Any, k: Any, v: Any, segments: Any) -> Any:
    length = segments.shape[1]
    # A few long documents, and in the second eighth of a row many short ones.
    chance_of_start = np.where(np.arange(length) * 8 // length == 1, 1 / 20, 3 / length)
    documents = (random.random(segments.shape) < chance_of_start).cumsum(1)
    documents[-1, -length // 8 :] = -1  # Padding.
    if not compute.current().packed:
        documents[:] = 0
    return *(random.standard_normal(like.shape, np.float32) for like in (q, k, v)), documents


ATTENTION = Operation("attention", (*["batch length heads head_dim"] * 3, "batch length"), _example)
IN_CONTEXT = ATTENTION._replace(
    to_try=lambda backend: functools.partial(_as_in_context, backend), use="under mesh.context"
)
_IN_TILES = Passes(blockwise.forward, blockwise.backward)
XLA = Backend(_xla, passes=_IN_TILES)
