"""Rows in which several continuations follow one context, so that the context is computed only once.

Inside `branching(True)`, an even segment is a trunk: a text, or the start that several texts share. Each odd segment
after it is a branch, which goes on from the trunk's end and does not see the other branches. For the texts "a b c" and
"a b d e":

    tokens     a  b  c  d  e
    positions  0  1  2  2  3
    segments   0  0  1  3  3

This is for scoring, and has no gradient.
"""

import jax
import jax.numpy as jnp

from maxtrn.kernels import blockwise
from maxtrn.parallel.context import Keys, Queries, merge

branching = jax.make_user_context(False)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array,
    sinks: jax.Array | None = None,
    *,
    window: int | None,
    scale: float,
) -> jax.Array:
    """Let each token attend to its trunk and to its own branch. The arrays are those of an attention back end."""
    is_trunk = segments % 2 == 0
    indexes = jnp.arange(segments.shape[1])

    def attend(query_segments: jax.Array, is_key: jax.Array, first_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = Queries(q, query_segments, None if window is None else first_key - window + 1)
        keys = Keys(k, v, jnp.where(is_key, segments, blockwise.PAD_KEY))
        # Other branches lie between a branch and its trunk, so no tile can be ruled out by its distance alone.
        return blockwise.forward(queries, keys, causal=True, window=None, scale=scale)

    trunks = _latest(segments, is_trunk)
    to_trunk = attend(trunks, is_trunk, indexes - _gaps(segments))
    to_branch = attend(segments, ~is_trunk & (segments >= 0), indexes[None])
    out, log_sum = merge(to_trunk, to_branch)
    if sinks is not None:
        out, _ = merge((out, log_sum), (jnp.zeros_like(out), sinks))
    return out.astype(q.dtype)


def of_previous_token(values: jax.Array, segments: jax.Array) -> jax.Array:
    """Return, for each token, the one of `values` `[batch, length]` that belongs to the token before it in its text.

    The result for a text's first token means nothing.
    """
    if not branching.value:
        return _shifted(values)
    previous = jnp.arange(segments.shape[1]) - 1 - jnp.where(segments != _shifted(segments), _gaps(segments), 0)
    return jnp.take_along_axis(values, jnp.maximum(previous, 0), 1, mode="clip")


def _gaps(segments: jax.Array) -> jax.Array:
    """Return, for each token of a branch, how many tokens of other branches lie between that and its trunk."""
    is_trunk = segments % 2 == 0
    indexes = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)
    segment_starts = _latest(indexes, segments != _shifted(segments))
    return jnp.where(is_trunk, 0, segment_starts - _latest(indexes + 1, is_trunk))


def _latest(rising: jax.Array, is_chosen: jax.Array) -> jax.Array:
    """Return, for each token, the value in `rising` of the last chosen token up to it, or 0."""
    return jax.lax.cummax(jnp.where(is_chosen, rising, 0).astype(jnp.float32), axis=1).astype(jnp.int32)


def _shifted(values: jax.Array) -> jax.Array:
    return jnp.pad(values, ((0, 0), (1, 0)))[:, :-1]
