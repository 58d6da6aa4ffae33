"""Causal attention over a row that is spread among the devices of `mesh.context`.

This runs inside `per_device`, on tokens in the balanced order. Besides its own causal square, a device
then has the same work for each other device's keys: two of the four pairs of half pieces, unmasked.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

AXIS = "context"


class Blocks(Protocol):
    """An attention kernel's two passes; `kernels/attention.py` gives their signatures."""

    @property
    def forward(self) -> Callable[..., Any]: ...

    @property
    def backward(self) -> Callable[..., Any]: ...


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


def _pass_on(tree: Any, count: int) -> Any:
    return jax.lax.ppermute(tree, AXIS, [(device, (device + 1) % count) for device in range(count)])


def _visit_others(
    method: str, keys: Any, visit: Callable[[Any, Any, jax.Array], tuple[Any, Any]], state: Any
) -> tuple[Any, Any]:
    """Run `state, d_keys = visit(state, their_keys, they_are_earlier)` for each other device's `keys`.

    Returns the last state, and the sum of the `d_keys` that the others found for this device's keys.
    """
    count, own = jax.lax.axis_size(AXIS), jax.lax.axis_index(AXIS)
    distances = jnp.arange(1, count)
    if method == "all_gather":
        everyone = jax.lax.all_gather(keys, AXIS)

        def take(state: Any, distance: jax.Array) -> Any:
            return visit(state, jax.tree.map(lambda x: x[(own - distance) % count], everyone), distance <= own)

        def send_home(found: jax.Array) -> jax.Array:
            by_distance = jnp.concatenate([jnp.zeros_like(found[:1]), found])
            return jax.lax.psum_scatter(by_distance[(own - jnp.arange(count)) % count], AXIS)

        state, found = jax.lax.scan(take, state, distances)
        return state, jax.tree.map(send_home, found)

    def hop(carry: Any, distance: jax.Array) -> Any:
        state, keys, sums = carry
        keys = _pass_on(keys, count)
        state, found = visit(state, keys, distance <= own)
        # The sums follow their keys round the ring, and the last hop brings them home.
        return (state, keys, _pass_on(jax.tree.map(jnp.add, sums, found), count)), None

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, state, keys, True)[1])
    state, _, sums = jax.lax.scan(hop, (state, keys, sums), distances)[0]
    return state, sums


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def context_attention(
    blocks: Blocks, method: str, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array
) -> jax.Array:
    """This device's part of the output. `method` is `ring` or `all_gather`."""
    return _forward(blocks, method, q, k, v, segments)[0]


def _forward(blocks: Blocks, method: str, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> Any:
    early_q, late_q = _halves((q, segments))

    def visit(state: Any, keys: Any, earlier: jax.Array) -> Any:
        early, late = state
        early_keys, late_keys = _halves(keys)
        late = merge(late, blocks.forward(late_q, early_keys, causal=False))
        # An earlier device's early keys are seen by our early queries too; a later one's late keys, by our late.
        found = blocks.forward(_pick(earlier, early_q, late_q), _pick(earlier, early_keys, late_keys), causal=False)
        merged = merge(_pick(earlier, early, late), found)
        return (_pick(earlier, merged, early), _pick(earlier, late, merged)), None

    own = _halves(blocks.forward((q, segments), (k, v, segments), causal=True))
    out, log_sum = _joined(*_visit_others(method, (k, v, segments), visit, own)[0])
    out, log_sum = checkpoint_name(out.astype(q.dtype), "attention"), checkpoint_name(log_sum, "attention")
    return out, (q, k, v, segments, out, log_sum)


def _backward(blocks: Blocks, method: str, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, out, log_sum = saved
    queries = (q, segments), (log_sum, row_sums(out, d_out), d_out)
    early_q, late_q = _halves(queries)

    def visit(dq: jax.Array, keys: Any, earlier: jax.Array) -> Any:
        def placed(grads: Any) -> Any:
            nothing = jax.tree.map(jnp.zeros_like, grads)
            return _pick(earlier, grads, nothing), _pick(earlier, nothing, grads)

        early_keys, late_keys = _halves(keys)
        dq_late, *d_early = blocks.backward(*late_q, early_keys, causal=False)
        picked = _pick(earlier, early_q, late_q), _pick(earlier, early_keys, late_keys)
        dq_either, *d_either = blocks.backward(*picked[0], picked[1], causal=False)
        (dq_first, dq_second), (d_first, d_second) = placed(dq_either), placed(d_either)
        d_keys = _joined(jax.tree.map(jnp.add, d_early, d_first), d_second)
        return dq + _joined(dq_first, dq_second + dq_late), d_keys

    dq, *d_own = blocks.backward(*queries, (k, v, segments), causal=True)
    dq, d_others = _visit_others(method, (k, v, segments), visit, dq)
    dk, dv = jax.tree.map(jnp.add, d_own, d_others)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


context_attention.defvjp(_forward, _backward)
