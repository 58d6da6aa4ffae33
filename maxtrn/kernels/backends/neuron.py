"""The `nki` back ends: what JAX does on each side of the kernels in `nki/`."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.kernels import attention, compute, loss
from maxtrn.kernels.backends import sdk
from maxtrn.kernels.blockwise import MASKED
from maxtrn.kernels.launch import launch, nki_refusal
from maxtrn.kernels.operation import Backend, Passes
from maxtrn.parallel.context import Known, merge

TILE = 128
# Bytes that the keys of one call may have in one type. The backward pass then holds up to 128 KiB of each partition,
# of the 192 on a trn1. Longer rows go in sections.
SECTION_BYTES = 2 * 8192
_WIDEST_NORM = 8192

# From the queries' and the keys' segments, to fp32 `[batch, queries]` twice: the first key of each query's document,
# and the one after its last. A document's tokens are consecutive, so these are its whole mask.
Documents = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def kernels(name: str) -> Any:
    """A module of `nki/`. It is imported late, since it imports `nki`."""
    sdk.provide_nki()
    return importlib.import_module(f"maxtrn.kernels.nki.{name}")


def _type_refusal(*arrays: Any) -> str | None:
    odd = [str(array.dtype) for array in arrays if array.dtype not in (jnp.float32, jnp.bfloat16)]
    return nki_refusal() or (f"it takes bf16 and fp32, not {odd[0]}" if odd else None)


def _padded(x: jax.Array) -> jax.Array:
    """`[batch, length, ...]` with whole tiles of tokens."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % TILE), *[(0, 0)] * (x.ndim - 2)])


def _document_starts(segments: jax.Array) -> jax.Array:
    """fp32 `[batch, length]`: the place of the first token of each token's document.

    It is a running maximum, taken within tiles and then across them. `cummax` would be a window as wide as the row.
    """
    batch, length = segments.shape
    edges = jnp.where(segments[:, 1:] != segments[:, :-1], jnp.arange(1, length, dtype=jnp.float32), 0)
    tiles = _padded(jnp.pad(edges, ((0, 0), (1, 0)))).reshape(batch, -1, TILE)
    within = jnp.where(jnp.tri(TILE, dtype=bool), tiles[:, :, None], 0).max(-1)
    earlier = jnp.where(jnp.tri(tiles.shape[1], k=-1, dtype=bool), tiles.max(-1)[:, None], 0).max(-1)
    return jnp.maximum(within, earlier[..., None]).reshape(batch, -1)[:, :length]


def document_bounds(q_segments: jax.Array, k_segments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`Documents` for any keys."""
    length = k_segments.shape[1]
    if q_segments is k_segments:
        return _document_starts(k_segments), length - _document_starts(k_segments[:, ::-1])[:, ::-1]
    # Only a ring with no causal mask comes here, where every query has to be compared with every key.
    is_shared, places = q_segments[:, :, None] == k_segments[:, None], jnp.arange(length, dtype=jnp.float32)
    return jnp.where(is_shared, places, length).min(-1), jnp.where(is_shared, places + 1, 0).max(-1)


def _last_document(q_segments: jax.Array, k_segments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`Documents` for keys that all come before the queries, so that only the keys' last document can have both."""
    length, last = k_segments.shape[1], k_segments[:, -1:]
    start = length - (k_segments == last).sum(1, jnp.float32, keepdims=True)
    return jnp.where(q_segments == last, start, length), jnp.full(q_segments.shape, length, jnp.float32)


def _sections(
    documents: Documents, queries: Any, keys: Any, causal: bool, window: int | None
) -> Iterator[tuple[slice, list[jax.Array]]]:
    """For each section of the keys: the queries that can see it, and the four arrays that both kernels take."""
    (q, q_segments, first_in_window), (k, v, k_segments) = queries, keys
    first, after = documents(q_segments, k_segments)
    if first_in_window is not None:
        first = jnp.maximum(first, first_in_window.astype(jnp.float32))
    if causal:
        after = jnp.minimum(after, jnp.arange(1, q.shape[1] + 1, dtype=jnp.float32))
    bounds = _padded(jnp.stack([first, after], -1))  # The added queries see no key, and no query sees the added keys.
    q, k, v = (_padded(x.astype(compute.operand_dtype())) for x in (q, k, v))
    size = SECTION_BYTES // q.dtype.itemsize
    for start in range(0, k.shape[1], size):
        reach = start + size + -(-(window - 1) // TILE) * TILE if window else q.shape[1]
        rows = slice(start, min(reach, q.shape[1])) if causal else slice(0, q.shape[1])
        columns = slice(start, start + size)
        yield rows, [q[:, rows], k[:, columns], v[:, columns], bounds[:, rows] - start]


def _placed(x: jax.Array, rows: slice, length: int, fill: float = 0) -> jax.Array:
    """`x`, which is `rows` of the padded queries, in fp32 among all `length` real ones."""
    around = [(0, 0), (rows.start, max(0, length - rows.stop)), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x.astype(jnp.float32), around, constant_values=fill)[:, :length]


def _attention_forward(documents: Documents, queries: Any, keys: Any, *, causal: bool, window: int | None) -> Any:
    found, length = [], queries[0].shape[1]
    for rows, arrays in _sections(documents, queries, keys, causal, window):
        out, log_sum = launch(kernels("attention").forward, *arrays, causal=causal, window=window or 0)
        found.append((_placed(out, rows, length), _placed(log_sum, rows, length, MASKED)))
    return functools.reduce(merge, found)


def _attention_backward(
    documents: Documents, queries: Any, known: Known, keys: Any, *, causal: bool, window: int | None
) -> Any:
    length = queries[0].shape[1]
    by_query = [_padded(x) for x in (known.log_sum, known.row_sums, known.d_out.astype(compute.operand_dtype()))]
    dq, d_keys = [], []
    for rows, arrays in _sections(documents, queries, keys, causal, window):
        arrays += [x[:, rows] for x in by_query]
        found, *parts = launch(kernels("attention").backward, *arrays, causal=causal, window=window or 0)
        dq.append(_placed(found, rows, length))
        d_keys.append([part.sum(0, dtype=jnp.float32) for part in parts])
    dk, dv = (jnp.concatenate(pieces, 1)[:, : keys[0].shape[1]] for pieces in zip(*d_keys, strict=True))
    return functools.reduce(jnp.add, dq), dk, dv


def _attention_passes(documents: Documents) -> Passes:
    return Passes(functools.partial(_attention_forward, documents), functools.partial(_attention_backward, documents))


def attention_refusal(q: Any, *others: Any, **options: Any) -> str | None:
    too_wide = q.shape[-1] > TILE and f"it takes heads of up to {TILE} values, not {q.shape[-1]}"
    return _type_refusal(q) or too_wide or None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _norm(rows: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    return launch(kernels("norm").forward, rows, scale, eps=eps)


def _norm_backward(eps: float, saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    dx, parts = launch(kernels("norm").backward, *saved, d_out, eps=eps)
    return dx, parts.sum(0, keepdims=True)


_norm.defvjp(lambda rows, scale, eps: (_norm(rows, scale, eps), (rows, scale)), _norm_backward)


def _rms_norm(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
    return _norm(x.reshape(-1, x.shape[-1]), scale.astype(jnp.float32)[None], float(eps)).reshape(x.shape)


def _norm_refusal(x: Any, scale: Any, **options: Any) -> str | None:
    too_wide = x.shape[-1] > _WIDEST_NORM and f"SBUF holds rows of up to {_WIDEST_NORM:,} values, not {x.shape[-1]:,}"
    return _type_refusal(x) or too_wide or None


def _column(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)[:, None]


def _loss_forward(logits: jax.Array, targets: jax.Array) -> Any:
    log_sum, picked = launch(kernels("loss").forward, logits, _column(targets))
    return log_sum[:, 0], picked[:, 0], (logits, log_sum)


def _loss_backward(kept: Any, targets: jax.Array, d_log_sum: jax.Array, d_picked: jax.Array) -> jax.Array:
    logits, log_sum = kept
    return launch(kernels("loss").backward, logits, _column(targets), log_sum, jnp.stack([d_log_sum, d_picked], -1))


def _loss_refusal(hidden: Any, table: Any, *others: Any, cap: float = 0.0) -> str | None:
    return nki_refusal() or ("fp32 cannot tell more than 2 ** 24 ids apart" if table.shape[0] > 2**24 else None)


_FLASH = _attention_passes(document_bounds)
SOFTMAX = Passes(_loss_forward, _loss_backward)
ATTENTION = Backend(
    functools.partial(attention.from_passes, _FLASH), attention_refusal, _FLASH, _attention_passes(_last_document)
)
NORM = Backend(_rms_norm, _norm_refusal)
LOSS = Backend(functools.partial(loss.in_chunks, SOFTMAX), _loss_refusal, SOFTMAX)
