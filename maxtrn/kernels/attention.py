"""Attention with grouped queries, over packed rows or over a cache, and its XLA back end.

A back end's `run` is `attention` on one device. It takes q, k, v and segments, then the sinks if there are any, as fp32
`[batch, length, heads]`. It is given `scale=` only where that is not the default. Context parallelism also needs its
separate forward and backward passes, which `parallel.context.AttentionPasses` describes.

The passes know nothing of sinks. A sink is a key whose value is 0, so it is merged into their result by the
log-sum-exp, once, after the keys of every device.

In the einsums, b is the batch, h the key head, g the query within that head's group, q the query, k the key, and d
the head's dimension.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.errors import InputError
from maxtrn.kernels import blockwise, branches, compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.matmul import product
from maxtrn.kernels.operation import Backend, Operation, Option, Passes, Shape
from maxtrn.kernels.remat import save_for_backward
from maxtrn.parallel import context
from maxtrn.parallel.context import AttentionPlan, BackwardInputs, Keys, Queries
from maxtrn.parallel.layout import Axes, active_layout, constrain, mesh_axes, per_device, shards, shared_key
from maxtrn.parallel.zigzag import from_zigzag, is_zigzag, to_zigzag

# Up to this length, saving the attention weights for the backward pass costs little memory and saves time.
KEEPS_WEIGHTS_UP_TO = 256
# Such short rows take their queries in blocks, each against the keys up to its end. That skips much of the masked half.
QUERY_BLOCK = 128

# True while the tokens that `cached_attention` is given are the first in their cache.
cache_was_empty = jax.make_user_context(False)

_Saved = tuple[Any, ...]  # The arrays that a forward pass saves for its backward pass. The sinks may be None.
# Of q, k, v, the mask, which has none, and the sinks.
_InputGradients = tuple[jax.Array, jax.Array, jax.Array, None, jax.Array | None]


@jax.named_scope("attention")
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Let each token attend to the tokens of its own document.

    Args:
        q: the queries, `[batch, length, heads, head_dim]`.
        k: the keys, `[batch, length, kv_heads, head_dim]`.
        v: the values, `[batch, length, kv_heads, value_dim]`. They may be narrower than the keys.
        segments: `[batch, length]` integers that are equal within a document. A document's tokens are consecutive.
        causal: whether a token sees only itself and earlier tokens.
        window: the most tokens that one token sees, itself included.
        scale: the factor on the scores. The default is `head_dim ** -0.5`.
        sinks: `[heads]`, one more logit in each head's softmax. It is not scaled, and has no value.

    Returns:
        `[batch, length, heads, value_dim]`.
    """
    if window is not None and (window < 1 or not causal):
        raise InputError(f"A sliding window needs causal attention and at least 1 token, not {window=}, {causal=}.")
    if window is not None and window >= q.shape[1]:
        window = None
    heads = q.shape[2]
    head_shards = shards("heads")
    if heads % head_shards:
        raise InputError(f"mesh.tensor={head_shards} does not divide model.heads={heads}. Choose a size that does.")
    k = for_each_device(k)
    v = for_each_device(v)
    is_context_parallel = shards("seq") > 1

    options: dict[str, Option] = {"causal": causal, "window": window}
    if scale is not None and scale != q.shape[-1] ** -0.5:
        options["scale"] = scale

    def on_one_device(*arrays: jax.Array) -> jax.Array:
        if branches.branching.value:
            return branches.attention(*arrays, window=window, scale=_factor(scale, q))
        if is_context_parallel:
            return _by_passes(_plan_context_parallelism(arrays, options), *arrays)
        return choose(ATTENTION, *arrays, passes_for=None, **options)(*arrays, **options)

    axes = ("batch", "seq", "heads", None)
    input_axes: list[Axes] = [axes, axes, axes, ("batch", "seq")]
    own_sinks = []
    if sinks is not None:
        # With a copy for each query, XLA sums the sinks' gradient across devices as it does any other parameter's.
        input_axes.append(("batch", "seq", "heads"))
        own_sinks.append(_for_each_query(sinks, q))
    run = per_device(on_one_device, input_axes, axes)
    if is_zigzag() or not causal:  # Without a causal mask, the devices have equal work in any order.
        return run(q, k, v, segments, *own_sinks)
    q, k, v = (to_zigzag(x, "heads", None) for x in (q, k, v))
    return from_zigzag(run(q, k, v, to_zigzag(segments), *own_sinks), "heads", None)


def _factor(scale: float | None, q: jax.Array) -> float:
    """Return the factor on the scores. It is applied to them in fp32, since scaling `q` would round it again."""
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def _for_each_query(sinks: jax.Array, q: jax.Array) -> jax.Array:
    """Repeat `sinks` `[heads]` as fp32 `[batch, length, heads]`."""
    return jnp.broadcast_to(sinks.astype(jnp.float32), q.shape[:3])


def _plan_context_parallelism(arrays: tuple[jax.Array, ...], options: dict[str, Any]) -> AttentionPlan:
    """Choose the kernels for a device's own keys and for other devices', given the arguments of a back end's `run`."""
    causal = options["causal"]
    own = choose(CONTEXT_PARALLEL, *arrays, passes_for="mesh.context", **options)
    assert own.passes
    # Under a causal mask, other devices' keys are taken half at a time.
    visiting = [x[:, : x.shape[1] // 2] for x in arrays] if causal else arrays
    if causal and own.earlier_passes:
        others: Passes | None = own.earlier_passes
    else:
        others = choose(ATTENTION, *visiting, passes_for="mesh.context", **(options | {"causal": False})).passes
    layout = active_layout.value
    scale = _factor(options.get("scale"), arrays[0])
    method = layout.options.context_method
    return AttentionPlan(causal, options["window"], scale, own.passes, others, method, layout.context_ring)


def for_each_device(x: jax.Array) -> jax.Array:
    """Repeat the heads of keys or values `[batch, length, kv_heads, dim]` until they divide among the devices.

    Each device then has the key heads of its own queries, even if there are fewer key heads than devices.
    """
    kv_heads = x.shape[2]
    head_shards = shards("heads")
    if kv_heads % head_shards == 0:
        return x
    repeated_heads = math.lcm(kv_heads, head_shards)
    heads_per_device = repeated_heads // head_shards

    def own_heads(x: jax.Array) -> jax.Array:
        first = jax.lax.axis_index(mesh_axes("heads")) * heads_per_device
        repeated = jnp.repeat(x, repeated_heads // kv_heads, axis=2)
        return jax.lax.dynamic_slice_in_dim(repeated, first, heads_per_device, axis=2)

    # Left to itself, XLA would use parts of the tensor axis as groups, and some of those form no ring on Neuron.
    return per_device(own_heads, (("batch", "seq", None, None),), ("batch", "seq", "heads", None))(x)


def cached_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    start: jax.Array,
    *,
    window: int | None = None,
    scale: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Let new tokens attend causally to a cache that already holds their own keys and values.

    Args:
        q: the new tokens' queries, `[batch, length, heads, dim]`.
        k: the cached keys, `[batch, capacity, kv_heads, dim]`.
        v: the cached values, `[batch, capacity, kv_heads, value_dim]`.
        start: `[batch]`, the index in the cache of each row's first new token.
        window: the most tokens that one token sees, itself included.
        scale: the factor on the scores, as in `attention`.
        sinks: `[heads]`, as in `attention`.

    Returns:
        `[batch, length, heads, value_dim]`.
    """
    k = for_each_device(k)
    v = for_each_device(v)
    length = q.shape[1]
    if cache_was_empty.value:
        k, v = k[:, :length], v[:, :length]
    if cache_was_empty.value and length > KEEPS_WEIGHTS_UP_TO:  # A long prompt's scores are never held whole.
        own_sinks = [] if sinks is None else [_for_each_query(sinks, q)]
        axes = ("batch", "seq", "heads", None)
        input_axes: list[Axes] = [axes, axes, axes, axes[:2], axes[:3]]
        in_blocks = functools.partial(_xla, causal=True, window=window, scale=scale)
        segments = jnp.zeros(q.shape[:2], jnp.int32)
        return per_device(in_blocks, input_axes[: 4 + len(own_sinks)], axes)(q, k, v, segments, *own_sinks)
    capacity = k.shape[1]
    distance = start[:, None, None] + jnp.arange(length)[:, None] - jnp.arange(capacity)
    visible = (distance >= 0) & (distance < (window or capacity))
    kv_heads = k.shape[2]
    if sinks is not None:
        sinks = _group(_for_each_query(sinks, q)[..., None], kv_heads)
    if length == 1 and kv_heads > 1 and compute.device().platform == "cpu":
        return _one_query_without_products(_factor(scale, q), q, k, v, visible, sinks)
    return _ungroup(_dense(_factor(scale, q), _group(q, kv_heads), k.swapaxes(1, 2), v.swapaxes(1, 2), visible, sinks))


def _one_query_without_products(
    scale: float, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    """Compute `cached_attention` for one token a row. For a matrix product, a CPU would transpose the whole cache."""
    rows, _, heads, dim = q.shape
    scores = (q.reshape(rows, 1, k.shape[2], -1, dim) * k[:, :, :, None]).sum(-1)  # bkhg
    scores = jnp.where(visible[:, None], scores.transpose(0, 2, 3, 1) * scale, blockwise.MASKED)
    weights, _ = _softmax(scores, None if sinks is None else sinks[:, :, :, 0])
    return (weights.transpose(0, 3, 1, 2)[..., None] * v[:, :, :, None]).sum(1).reshape(rows, 1, heads, -1)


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
    scale: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Compute `attention`, and drop each attention weight with the probability `rate`, using the random `key`.

    No kernel has dropout. So this holds all of one layer's attention weights at once, and under `mesh.context` it
    gathers the keys.
    """
    wanted = compute.current().kernels.attention
    if wanted not in ("auto", "xla"):
        raise InputError(f"kernels.attention={wanted} has no dropout. Set model.attention_dropout=0, or it to auto.")
    length = q.shape[1]
    positions = jnp.broadcast_to(jnp.arange(length), segments.shape)
    if is_zigzag():
        positions = to_zigzag(positions)

    def run(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        segments: jax.Array,
        positions: jax.Array,
        key: jax.Array,
        sinks: jax.Array | None,
    ) -> jax.Array:
        group = q.shape[2] // k.shape[2]
        k, v = (constrain(jnp.repeat(x, group, axis=2), "batch", None, "heads") for x in (k, v))
        visible = segments[:, :, None] == segments[:, None]
        distance = positions[:, :, None] - positions[:, None]
        if causal:
            visible &= (distance >= 0) & (distance < (window or length))
        scores = constrain(product("bqhd,bkhd->bhqk", q, k) * _factor(scale, q), "batch", "heads", "seq")
        by_head = None if sinks is None else sinks.astype(jnp.float32)[:, None, None]
        weights, _ = _softmax(jnp.where(visible[:, None], scores, blockwise.MASKED), by_head)
        is_dropped = jax.random.bernoulli(shared_key(key), rate, weights.shape)
        weights = jnp.where(is_dropped, 0, weights / (1 - rate))
        return constrain(product("bhqk,bkhd->bqhd", weights, v).astype(q.dtype), "batch", "seq", "heads")

    if length > KEEPS_WEIGHTS_UP_TO:
        return jax.checkpoint(run)(q, k, v, segments, positions, key, sinks)
    return run(q, k, v, segments, positions, key, sinks)


def visible_keys(segments: jax.Array, queries: slice, keys: slice, causal: bool, window: int | None) -> jax.Array:
    """Return the mask `[batch, queries, keys]` between two slices of the tokens. It is true where a key is visible."""
    positions = jnp.arange(segments.shape[1])
    visible = segments[:, queries, None] == segments[:, None, keys]
    distance = positions[queries, None] - positions[keys]
    if causal:
        visible &= distance >= 0
    if window:
        visible &= distance < window
    return visible


def from_passes(
    passes: Passes, *arrays: jax.Array, causal: bool, window: int | None, scale: float | None = None
) -> jax.Array:
    """Compute differentiable attention on one device from a kernel's two passes. This serves as a back end's `run`."""
    return _by_passes(AttentionPlan(causal, window, _factor(scale, arrays[0]), passes), *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_passes(
    plan: AttentionPlan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, sinks: jax.Array | None = None
) -> jax.Array:
    return _by_passes_forward(plan, q, k, v, segments, sinks)[0]


def _by_passes_forward(
    plan: AttentionPlan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, sinks: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    out, log_sum = context.attend(plan, q, k, v, segments)
    if sinks is not None:
        out, log_sum = context.merge((out, log_sum), (jnp.zeros_like(out), sinks))
    out = save_for_backward(out.astype(q.dtype))
    return out, (q, k, v, segments, sinks, out, save_for_backward(log_sum))


def _by_passes_backward(plan: AttentionPlan, saved: _Saved, d_out: jax.Array) -> _InputGradients:
    q, k, v, segments, sinks, out, log_sum = saved
    inputs = BackwardInputs(log_sum, context.row_sums(out, d_out), out, d_out)
    dq, dk, dv = context.attend_backward(plan, q, k, v, segments, inputs)
    d_sinks = None if sinks is None else -jnp.exp(sinks - log_sum) * inputs.row_sums
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, d_sinks


_by_passes.defvjp(_by_passes_forward, _by_passes_backward)


def _xla(*arrays: jax.Array, causal: bool, window: int | None, scale: float | None = None) -> jax.Array:
    """Attend a tile at a time in long rows, and with dense scores in short ones."""
    q, k, v, segments, *sinks = arrays
    length = q.shape[1]
    if length > KEEPS_WEIGHTS_UP_TO:
        return from_passes(_BLOCKWISE, *arrays, causal=causal, window=window, scale=scale)
    kv_heads = k.shape[2]
    grouped_sinks = _group(sinks[0][..., None], kv_heads) if sinks else None
    q = _group(q, kv_heads)
    k = k.swapaxes(1, 2)
    v = v.swapaxes(1, 2)
    block_length = QUERY_BLOCK if causal else length
    blocks = []
    for start in range(0, length, block_length):
        queries = slice(start, start + block_length)
        keys = slice(queries.stop)
        visible = visible_keys(segments, queries, keys, causal, window)
        own_sinks = None if grouped_sinks is None else grouped_sinks[:, :, :, queries]
        blocks.append(_dense(_factor(scale, q), q[:, :, :, queries], k[:, :, keys], v[:, :, keys], visible, own_sinks))
    return _ungroup(jnp.concatenate(blocks, axis=3))


def _group(x: jax.Array, kv_heads: int) -> jax.Array:
    """Arrange `[batch, length, heads, dim]` as `[batch, kv_heads, group, length, dim]`."""
    batch, length, _, dim = x.shape
    return x.reshape(batch, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)


def _ungroup(out: jax.Array) -> jax.Array:
    """Arrange `[batch, kv_heads, group, length, dim]` as `[batch, length, heads, dim]`."""
    batch, _, _, length, dim = out.shape
    return out.transpose(0, 3, 1, 2, 4).reshape(batch, length, -1, dim)


def _softmax(scores: jax.Array, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    """Return the weights of the keys, whose `scores` are `[..., keys]`, and those of the `sinks` `[..., 1]`, if any."""
    if sinks is None:
        return jax.nn.softmax(scores), None
    largest = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
    weights = jnp.exp(scores - largest)
    sink_weights = jnp.exp(sinks - largest)
    total = weights.sum(-1, keepdims=True) + sink_weights
    return weights / total, sink_weights / total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dense(
    scale: float, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    """Attend from grouped queries to `k` and `v` `[batch, kv_heads, keys, dim]`, under `[batch, queries, keys]`.

    The sinks are grouped as the queries are, with a last axis of 1.
    """
    return _dense_forward(scale, q, k, v, visible, sinks)[0]


def _dense_forward(
    scale: float, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, sinks: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    scores = jnp.where(visible[:, None, None], product("bhgqd,bhkd->bhgqk", q, k) * scale, blockwise.MASKED)
    weights, sink_weights = _softmax(scores, sinks)
    weights = weights.astype(q.dtype)
    out = product("bhgqk,bhkd->bhgqd", weights, v).astype(q.dtype)
    return out, (q, k, v, weights, sink_weights, out)


def _dense_backward(scale: float, saved: _Saved, d_out: jax.Array) -> _InputGradients:
    q, k, v, weights, sink_weights, out = saved
    row_sums = context.row_sums(out, d_out)[..., None]
    d_weights = product("bhgqd,bhkd->bhgqk", d_out, v)
    d_scores = weights * (d_weights - row_sums) * scale
    dq = product("bhgqk,bhkd->bhgqd", d_scores, k).astype(q.dtype)
    dk = product("bhgqk,bhgqd->bhkd", d_scores, q).astype(k.dtype)
    dv = product("bhgqk,bhgqd->bhkd", weights, d_out).astype(v.dtype)
    return dq, dk, dv, None, None if sink_weights is None else -sink_weights * row_sums


_dense.defvjp(_dense_forward, _dense_backward)


def _example(
    random: np.random.Generator, q: Shape, k: Shape, v: Shape, segments: Shape, *sinks: Shape
) -> tuple[np.ndarray, ...]:
    """Make rows with a few long documents, many short ones in their second eighth, and padding in the last row."""
    length = segments.shape[1]
    is_in_second_eighth = np.arange(length) * 8 // length == 1
    chance_of_start = np.where(is_in_second_eighth, 1 / 20, 3 / length)
    documents = (random.random(segments.shape) < chance_of_start).cumsum(1)
    documents[-1, -length // 8 :] = -1
    if not compute.current().packed:
        documents[:] = 0
    values = [random.standard_normal(like.shape, np.float32) for like in (q, k, v)]
    # These sinks take anything from almost none of a query's weight to almost all of it.
    return *values, documents, *(random.uniform(-2, 10, like.shape) for like in sinks)


def _context_parallel_calls(
    backend: Backend, *arrays: jax.Array, causal: bool, window: int | None, scale: float | None = None
) -> list[jax.Array]:
    """Make, on one device, the calls that `backend` gets under `mesh.context`, so that they can be verified.

    One call is for the device's own keys. Under a causal mask there is another for earlier keys, and for that one the
    row's second half attends to its first.
    """
    assert backend.passes
    own_out = from_passes(backend.passes, *arrays, causal=causal, window=window, scale=scale)
    if not causal:
        return [own_out]
    half = arrays[0].shape[1] // 2
    halves = [jnp.split(jax.lax.stop_gradient(x)[:, : 2 * half], 2, axis=1) for x in arrays[:4]]
    (_, q), (k, _), (v, _), (key_segments, query_segments) = halves
    first_key = None if window is None else half + jnp.arange(half)[None] - window + 1
    queries = Queries(q, query_segments, first_key)
    keys = Keys(k, v, key_segments)
    passes = backend.earlier_passes or backend.passes
    options = {"causal": False, "window": window, "scale": _factor(scale, q)}
    out, log_sum = passes.forward(queries, keys, **options)
    # As in a real run, every query also has keys on another device.
    out, log_sum = context.merge((out, log_sum), (jnp.zeros_like(out), jnp.zeros_like(log_sum)))
    d_out = jnp.repeat(v, q.shape[2] // v.shape[2], axis=2)  # Any values of the output's shape will do.
    inputs = BackwardInputs(log_sum, context.row_sums(out, d_out), out.astype(q.dtype), d_out)
    return [own_out, out, *passes.backward(queries, inputs, keys, **options)]


_HEAD_AXES = "batch length heads head_dim"
ATTENTION = Operation("attention", (_HEAD_AXES, _HEAD_AXES, _HEAD_AXES, "batch length", "batch length heads"), _example)
CONTEXT_PARALLEL = ATTENTION._replace(
    to_verify=lambda backend: functools.partial(_context_parallel_calls, backend), label="under mesh.context"
)
_BLOCKWISE = Passes(blockwise.forward, blockwise.backward)
XLA = Backend(_xla, passes=_BLOCKWISE)
