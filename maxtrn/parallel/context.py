"""Attention over a row that is spread among the devices of `mesh.context`.

This runs inside `per_device`, on tokens in the balanced order. Besides its own causal square, a device
then has the same work for each other device's keys: two of the four pairs of half pieces.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

AXIS = "context"


class Plan(NamedTuple):
    """How one attention runs. `own` and `others` are kernels' passes, whose signatures `kernels.attention` gives."""

    causal: bool
    window: int | None
    own: Any  # For this device's own keys.
    others: Any = None
    method: str | None = None  # `ring` or `all_gather`; None where one device has the whole row.
    ring: tuple[int, ...] = ()  # The devices, in the order in which they pass keys on.


class Known(NamedTuple):
    """What the backward pass knows of each query, over all of its keys. A kernel reads `row_sums` or `out`."""

    log_sum: jax.Array  # `[batch, length, heads]`, as is the next.
    row_sums: jax.Array
    out: jax.Array  # `[batch, length, heads, dim]`, as is its gradient.
    d_out: jax.Array


def merge(first: tuple[jax.Array, jax.Array], second: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """(output `[..., dim]`, log-sum-exp `[...]`) over two sets of keys, from those over each."""
    # Written so that a side with no visible key is multiplied by exactly 0, and leaves no trace.
    gap = (first[1] - second[1])[..., None]
    return first[0] * jax.nn.sigmoid(gap) + second[0] * jax.nn.sigmoid(-gap), jnp.logaddexp(first[1], second[1])


def row_sums(out: jax.Array, d_out: jax.Array) -> jax.Array:
    """The softmax's backward sums `[...]`, from the output `[..., dim]`, which is much smaller than the weights."""
    return jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)


def _halves(tree: Any) -> tuple[Any, Any]:
    return tuple(jax.tree.map(lambda x, at=at: jnp.split(x, 2, axis=1)[at], tree) for at in (0, 1))


def _joined(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), first, second)


def _pick(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _pass_on(tree: Any, ring: tuple[int, ...]) -> Any:
    return jax.lax.ppermute(tree, AXIS, list(zip(ring, (*ring[1:], ring[0]), strict=True)))


def _visit_others(
    plan: Plan, keys: Any, visit: Callable[[Any, Any, jax.Array], tuple[Any, Any]], state: Any
) -> tuple[Any, Any]:
    """Run `state, d_keys = visit(state, their_keys, their_index)` for each other device's `keys`.

    Returns the last state, and the sum of the `d_keys` that the others found for this device's keys.
    """
    count, own = jax.lax.axis_size(AXIS), jax.lax.axis_index(AXIS)
    distances = jnp.arange(1, count)
    if plan.method == "all_gather":
        everyone = jax.lax.all_gather(keys, AXIS)

        def take(state: Any, distance: jax.Array) -> Any:
            other = (own - distance) % count
            return visit(state, jax.tree.map(lambda x: x[other], everyone), other)

        def send_home(found: jax.Array) -> jax.Array:
            by_distance = jnp.concatenate([jnp.zeros_like(found[:1]), found])
            return jax.lax.psum_scatter(by_distance[(own - jnp.arange(count)) % count], AXIS)

        state, found = jax.lax.scan(take, state, distances)
        return state, jax.tree.map(send_home, found)

    own_place = jnp.asarray(np.argsort(plan.ring))[own]

    def hop(carry: Any, distance: jax.Array) -> Any:
        state, keys, sums = carry
        keys = _pass_on(keys, plan.ring)
        state, found = visit(state, keys, jnp.asarray(plan.ring)[(own_place - distance) % count])
        # The sums follow their keys round the ring, and the last hop brings them home.
        return (state, keys, _pass_on(jax.tree.map(jnp.add, sums, found), plan.ring)), None

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, state, keys, own)[1])
    state, _, sums = jax.lax.scan(hop, (state, keys, sums), distances)[0]
    return state, sums


def _own_first_keys(plan: Plan, length: int) -> jax.Array | None:
    """`[1, length]`: for each of this device's queries, the first of its own keys in the window."""
    if plan.window is None:
        return None
    places = jnp.arange(length)[None]
    first = places - plan.window + 1
    if plan.method is None:
        return first
    # Other devices' tokens lie between the two halves, and use up that much of a late query's window.
    half = length // 2
    between = 2 * (jax.lax.axis_size(AXIS) - 1 - jax.lax.axis_index(AXIS)) * half
    return jnp.where((places >= half) & (first < half), jnp.minimum(first + between, half), first)


def _pairs(plan: Plan, queries: Any, keys: Any, other: jax.Array) -> Iterator[tuple[Any, Any]]:
    """The two pairs of (queries, keys) that our tokens make with those of the device `other`.

    Our late queries see its early keys. If it is earlier, so do our early queries; if later, our late see its late.
    """
    (early_q, late_q), (early_keys, late_keys) = _halves(queries), _halves(keys)
    own, last, half = jax.lax.axis_index(AXIS), 2 * jax.lax.axis_size(AXIS) - 1, early_keys[0].shape[1]
    either = _pick(other < own, (early_q, early_keys), (late_q, late_keys))
    for (((q, segments), *rest), their), pieces_apart in (
        ((late_q, early_keys), last - own - other),
        (either, abs(own - other)),
    ):
        first = None if plan.window is None else pieces_apart * half + jnp.arange(half)[None] - plan.window + 1
        yield ((q, segments, first), *rest), their


def attend(plan: Plan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """This device's part of the output, and of the log-sum-exp."""
    queries = q, segments, _own_first_keys(plan, q.shape[1])
    own = plan.own.forward(queries, (k, v, segments), causal=plan.causal, window=plan.window)
    if plan.method is None:
        return own
    run = functools.partial(plan.others.forward, causal=False, window=plan.window)

    def visit(state: Any, keys: Any, other: jax.Array) -> Any:
        if not plan.causal:
            return merge(state, run(queries, keys)), None
        for_late, for_either = (run(*mine, theirs) for mine, theirs in _pairs(plan, ((q, segments),), keys, other))
        (early, late), earlier = _halves(state), other < jax.lax.axis_index(AXIS)
        late = merge(late, for_late)
        merged = merge(_pick(earlier, early, late), for_either)
        return _joined(_pick(earlier, merged, early), _pick(earlier, late, merged)), None

    return _visit_others(plan, (k, v, segments), visit, own)[0]


def attend_backward(plan: Plan, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, known: Known) -> Any:
    """dq, dk and dv in fp32."""
    queries = q, segments, _own_first_keys(plan, q.shape[1])
    dq, *d_own = plan.own.backward(queries, known, (k, v, segments), causal=plan.causal, window=plan.window)
    if plan.method is None:
        return dq, *d_own
    run = functools.partial(plan.others.backward, causal=False, window=plan.window)

    def visit(dq: jax.Array, keys: Any, other: jax.Array) -> Any:
        def placed(grads: Any) -> Any:
            earlier, nothing = other < jax.lax.axis_index(AXIS), jax.tree.map(jnp.zeros_like, grads)
            return _pick(earlier, grads, nothing), _pick(earlier, nothing, grads)

        if not plan.causal:
            found, *d_keys = run(queries, known, keys)
            return dq + found, d_keys
        pairs = _pairs(plan, ((q, segments), known), keys, other)
        (dq_late, *d_early), (dq_either, *d_either) = (run(*mine, theirs) for mine, theirs in pairs)
        (dq_first, dq_second), (d_first, d_second) = placed(dq_either), placed(d_either)
        d_keys = _joined(jax.tree.map(jnp.add, d_early, d_first), d_second)
        return dq + _joined(dq_first, dq_second + dq_late), d_keys

    dq, d_others = _visit_others(plan, (k, v, segments), visit, dq)
    return dq, *jax.tree.map(jnp.add, d_own, d_others)
