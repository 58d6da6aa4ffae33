"""Context parallelism: attention over a row whose tokens are spread among the devices of `mesh.context`.

Everything here runs inside `per_device`, on tokens in zigzag order (see `zigzag.py`). Each device holds an early half
and a late half of tokens. It attends to its own keys first, then to each other device's, and merges the results by
their log-sum-exp. Under a causal mask only two of the four pairs of halves are visible between any two devices, so
every device does the same amount of work.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AXIS = "context"

Tree = TypeVar("Tree")
State = TypeVar("State")
# The output `[batch, length, heads, value_dim]` and the log-sum-exp of the scores `[batch, length, heads]`, in fp32.
# A query that sees no key has the output 0 and a hugely negative log-sum-exp.
Attended = tuple[jax.Array, jax.Array]
Gradients = tuple[jax.Array, jax.Array, jax.Array]  # dq, dk and dv.
_KeyGradients = tuple[jax.Array, jax.Array]  # dk and dv.


class Queries(NamedTuple):
    """The queries of one attention pass.

    Attributes:
        q: `[batch, length, heads, dim]`.
        segments: `[batch, length]`, the document of each query.
        first_key: with a sliding window, `[1, length]`: the index of the first key that each query may see. Under a
            causal mask it is never more than `window - 1` before the query itself. None without a window.
    """

    q: jax.Array
    segments: jax.Array
    first_key: jax.Array | None = None


class Keys(NamedTuple):
    """The keys of one attention pass.

    Attributes:
        k: `[batch, length, kv_heads, dim]`.
        v: `[batch, length, kv_heads, value_dim]`.
        segments: `[batch, length]`, the document of each key.
    """

    k: jax.Array
    v: jax.Array
    segments: jax.Array


class BackwardInputs(NamedTuple):
    """What the backward pass needs for each query, computed over all of its keys on every device.

    A kernel reads either `row_sums` or `out`.

    Attributes:
        log_sum: `[batch, length, heads]`, the log-sum-exp of the scores, and of the sink if there is one.
        row_sums: `[batch, length, heads]`, as the function `row_sums` gives them.
        out: `[batch, length, heads, value_dim]`, the output.
        d_out: the output's gradient, of the same shape.
    """

    log_sum: jax.Array
    row_sums: jax.Array
    out: jax.Array
    d_out: jax.Array


class AttentionPasses(Protocol):
    """An attention kernel whose two passes can be called separately."""

    @property
    def forward(self) -> Callable[..., Attended]:
        """`forward(queries, keys, causal=, window=, scale=)`."""

    @property
    def backward(self) -> Callable[..., Gradients]:
        """`backward(queries, backward_inputs, keys, causal=, window=, scale=)`, whose results are in fp32."""


class AttentionPlan(NamedTuple):
    """How one attention layer runs.

    Attributes:
        causal: whether a token sees only itself and earlier tokens.
        window: the size of the sliding window, or None.
        scale: the factor on the scores.
        own: the kernel for this device's own keys.
        others: the kernel for other devices' keys, or None if one device has the whole row.
        method: how keys reach the other devices, `ring` or `all_gather`.
        ring: the devices, in the order in which they pass keys on.
    """

    causal: bool
    window: int | None
    scale: float
    own: AttentionPasses
    others: AttentionPasses | None = None
    method: str | None = None
    ring: tuple[int, ...] = ()


def attend(plan: AttentionPlan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> Attended:
    """Compute the output and the log-sum-exp of this device's queries, over the keys of every device."""
    queries = Queries(q, segments, _first_own_keys(plan, q.shape[1]))
    own_keys = Keys(k, v, segments)
    over_own_keys = plan.own.forward(queries, own_keys, causal=plan.causal, window=plan.window, scale=plan.scale)
    if plan.others is None:
        return over_own_keys
    forward = functools.partial(plan.others.forward, causal=False, window=plan.window, scale=plan.scale)

    def visit(so_far: Attended, keys: Keys, other: jax.Array) -> tuple[Attended, None]:
        if not plan.causal:
            return merge(so_far, forward(queries, keys)), None
        pairs = _visible_pairs(plan, Queries(q, segments), None, keys, other)
        for_late, for_either = (forward(ours, theirs) for ours, _, theirs in pairs)
        early, late = _halves(so_far)
        is_earlier = other < jax.lax.axis_index(AXIS)
        late = merge(late, for_late)
        merged = merge(_select(is_earlier, early, late), for_either)
        return _join_halves(_select(is_earlier, merged, early), _select(is_earlier, late, merged)), None

    over_all_keys, _ = _visit_others(plan, own_keys, visit, over_own_keys)
    return over_all_keys


def attend_backward(
    plan: AttentionPlan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, inputs: BackwardInputs
) -> Gradients:
    """Compute the fp32 gradients of this device's queries, keys and values."""
    queries = Queries(q, segments, _first_own_keys(plan, q.shape[1]))
    own_keys = Keys(k, v, segments)
    dq, dk, dv = plan.own.backward(queries, inputs, own_keys, causal=plan.causal, window=plan.window, scale=plan.scale)
    if plan.others is None:
        return dq, dk, dv
    backward = functools.partial(plan.others.backward, causal=False, window=plan.window, scale=plan.scale)

    def visit(dq: jax.Array, keys: Keys, other: jax.Array) -> tuple[jax.Array, _KeyGradients]:
        def by_half(gradients: Tree) -> tuple[Tree, Tree]:
            """Give the second pair's gradients to the half that they belong to, and zeros to the other half."""
            is_earlier = other < jax.lax.axis_index(AXIS)
            zeros = jax.tree.map(jnp.zeros_like, gradients)
            return _select(is_earlier, gradients, zeros), _select(is_earlier, zeros, gradients)

        if not plan.causal:
            more_dq, their_dk, their_dv = backward(queries, inputs, keys)
            return dq + more_dq, (their_dk, their_dv)
        pairs = _visible_pairs(plan, Queries(q, segments), inputs, keys, other)
        first_pair, second_pair = (backward(*pair) for pair in pairs)
        dq_early, dq_late = by_half(second_pair[0])
        d_early_keys, d_late_keys = by_half((second_pair[1], second_pair[2]))
        d_early_keys = jax.tree.map(jnp.add, (first_pair[1], first_pair[2]), d_early_keys)
        d_keys = _join_halves(d_early_keys, d_late_keys)
        return dq + _join_halves(dq_early, dq_late + first_pair[0]), d_keys

    from_others: _KeyGradients
    dq, from_others = _visit_others(plan, own_keys, visit, dq)
    dk_from_others, dv_from_others = from_others
    return dq, jnp.add(dk, dk_from_others), jnp.add(dv, dv_from_others)


def merge(first: Attended, second: Attended) -> Attended:
    """Combine the results of attention over two sets of keys into the result over both."""
    first_out, first_log_sum = first
    second_out, second_log_sum = second
    # In this form a side with no visible key is multiplied by exactly 0, so it has no effect.
    gap = (first_log_sum - second_log_sum)[..., None]
    out = first_out * jax.nn.sigmoid(gap) + second_out * jax.nn.sigmoid(-gap)
    return out, jnp.logaddexp(first_log_sum, second_log_sum)


def row_sums(out: jax.Array, d_out: jax.Array) -> jax.Array:
    """Compute the sums `[...]` that the softmax's backward pass subtracts from each row.

    They come from the output `[..., dim]` and its gradient, which are much smaller than the attention weights.
    """
    width = out.shape[-1]  # A CPU sums the rows of a matrix far faster than those of an array with an axis of 1.
    return jnp.sum(out.reshape(-1, width).astype(jnp.float32) * d_out.reshape(-1, width), -1).reshape(out.shape[:-1])


def _visit_others(
    plan: AttentionPlan, keys: Keys, visit: Callable[[State, Keys, jax.Array], tuple[State, Tree]], state: State
) -> tuple[State, Tree]:
    """Run `state, d_keys = visit(state, their_keys, their_index)` for each other device.

    Returns:
        The last state, and the sum of the `d_keys` that the other devices computed for this device's `keys`.
    """
    count = jax.lax.axis_size(AXIS)
    own = jax.lax.axis_index(AXIS)
    distances = jnp.arange(1, count)
    if plan.method == "all_gather":
        all_keys = jax.lax.all_gather(keys, AXIS)

        def visit_gathered(state: State, distance: jax.Array) -> tuple[State, Tree]:
            other = (own - distance) % count
            return visit(state, jax.tree.map(lambda x: x[other], all_keys), other)

        def send_to_owners(gradients: jax.Array) -> jax.Array:
            by_distance = jnp.concatenate([jnp.zeros_like(gradients[:1]), gradients])
            return jax.lax.psum_scatter(by_distance[(own - jnp.arange(count)) % count], AXIS)

        state, d_keys = jax.lax.scan(visit_gathered, state, distances)
        return state, jax.tree.map(send_to_owners, d_keys)

    place_in_ring = jnp.asarray(np.argsort(plan.ring))[own]

    def hop(carry: tuple[State, Keys, Tree], distance: jax.Array) -> tuple[tuple[State, Keys, Tree], None]:
        state, keys, sums = carry
        keys = _send_to_next(keys, plan.ring)
        other = jnp.asarray(plan.ring)[(place_in_ring - distance) % count]
        state, d_keys = visit(state, keys, other)
        # The sums follow their keys round the ring, and the last hop returns them to the keys' owner.
        sums = _send_to_next(jax.tree.map(jnp.add, sums, d_keys), plan.ring)
        return (state, keys, sums), None

    _, d_keys_shapes = jax.eval_shape(visit, state, keys, own)
    zeros = jax.tree.map(jnp.zeros_like, d_keys_shapes)
    (state, _, sums), _ = jax.lax.scan(hop, (state, keys, zeros), distances)
    return state, sums


def _first_own_keys(plan: AttentionPlan, length: int) -> jax.Array | None:
    """Compute `Queries.first_key` for attention to this device's own keys."""
    if plan.window is None:
        return None
    positions = jnp.arange(length)[None]
    first = positions - plan.window + 1
    if plan.others is None:
        return first
    # Other devices' tokens lie between the two halves, and use up that much of a late query's window.
    half = length // 2
    between = 2 * (jax.lax.axis_size(AXIS) - 1 - jax.lax.axis_index(AXIS)) * half
    reaches_early_half = (positions >= half) & (first < half)
    return jnp.where(reaches_early_half, jnp.minimum(first + between, half), first)


def _visible_pairs(
    plan: AttentionPlan, queries: Queries, by_query: Tree, keys: Keys, other: jax.Array
) -> Iterator[tuple[Queries, Tree, Keys]]:
    """Yield the two pairs of our queries and the device `other`'s keys that a causal mask leaves visible.

    The first pair is our late queries with its early keys. The second is both early halves if `other` is an earlier
    device, and otherwise both late halves. The arrays of `by_query` are halved along with the queries.
    """
    early_queries, late_queries = _halves((queries, by_query))
    early_keys, late_keys = _halves(keys)
    own = jax.lax.axis_index(AXIS)
    last_piece = 2 * jax.lax.axis_size(AXIS) - 1
    half = early_keys.k.shape[1]
    pairs = [(late_queries, early_keys), _select(other < own, (early_queries, early_keys), (late_queries, late_keys))]
    distances = [last_piece - own - other, abs(own - other)]  # In pieces of the row, from the keys to the queries.
    for ((ours, our_inputs), theirs), distance in zip(pairs, distances, strict=True):
        if plan.window is not None:
            ours = ours._replace(first_key=distance * half + jnp.arange(half)[None] - plan.window + 1)
        yield ours, our_inputs, theirs


def _halves(tree: Tree) -> tuple[Tree, Tree]:
    """Split each array `[batch, length, ...]` into its early and its late tokens."""
    early = jax.tree.map(lambda x: jnp.split(x, 2, axis=1)[0], tree)
    late = jax.tree.map(lambda x: jnp.split(x, 2, axis=1)[1], tree)
    return early, late


def _join_halves(early: Tree, late: Tree) -> Tree:
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), early, late)


def _select(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _send_to_next(tree: Tree, ring: tuple[int, ...]) -> Tree:
    successors = (*ring[1:], ring[0])
    return jax.lax.ppermute(tree, AXIS, list(zip(ring, successors, strict=True)))
