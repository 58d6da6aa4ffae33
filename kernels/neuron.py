"""The `nki` back ends: what JAX does on each side of the kernels in `nki/`."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.kernels import attention, compute, loss, sdk
from maxtrn.kernels.blockwise import MASKED, PAD_KEY, PAD_QUERY
from maxtrn.kernels.launch import launch, nki_refusal
from maxtrn.kernels.operation import Backend, Passes
from maxtrn.parallel.context import Known, merge

TILE = 128
# Bytes that the keys of one call may have in one type. The backward pass then holds up to 144 KiB of each partition,
# of the 192 on a trn1. Longer rows go in sections.
SECTION_BYTES = 2 * 8192
_WIDEST_NORM = 8192


def kernels(name: str) -> Any:
    """A module of `nki/`. It is imported late, since it imports `nki`."""
    sdk.provide_nki()
    return importlib.import_module(f"maxtrn.kernels.nki.{name}")


def _type_refusal(*arrays: Any) -> str | None:
    odd = [str(array.dtype) for array in arrays if array.dtype not in (jnp.float32, jnp.bfloat16)]
    return nki_refusal() or (f"it takes bf16 and fp32, not {odd[0]}" if odd else None)


def _padded(x: jax.Array, fill: int = 0) -> jax.Array:
    """`[batch, length, ...]` with whole tiles of tokens."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % TILE), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)


def _sections(queries: Any, keys: Any, causal: bool, window: int | None) -> Iterator[tuple[slice, list[jax.Array]]]:
    """For each section of the keys: the queries that can see it, and the five arrays that both kernels take."""
    (q, q_segments, first), (k, v, k_segments) = queries, keys
    q, k, v = (_padded(x.astype(compute.operand_dtype())) for x in (q, k, v))
    first = _padded(jnp.broadcast_to(0 if first is None else first, q_segments.shape))
    q_segments, k_segments = _padded(q_segments, PAD_QUERY), _padded(k_segments, PAD_KEY)
    size = SECTION_BYTES // q.dtype.itemsize
    for start in range(0, k.shape[1], size):
        reach = start + size + -(-(window - 1) // TILE) * TILE if window else q.shape[1]
        rows = slice(start, min(reach, q.shape[1])) if causal else slice(0, q.shape[1])
        columns = slice(start, start + size)
        rules = jnp.stack([q_segments[:, rows], first[:, rows] - start], -1).astype(jnp.float32)
        yield rows, [q[:, rows], k[:, columns], v[:, columns], rules, k_segments[:, None, columns].astype(jnp.float32)]


def _placed(x: jax.Array, rows: slice, length: int, fill: float = 0) -> jax.Array:
    """`x`, which is `rows` of the padded queries, in fp32 among all `length` real ones."""
    around = [(0, 0), (rows.start, max(0, length - rows.stop)), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x.astype(jnp.float32), around, constant_values=fill)[:, :length]


def _attention_forward(queries: Any, keys: Any, *, causal: bool, window: int | None) -> Any:
    found, length = [], queries[0].shape[1]
    for rows, arrays in _sections(queries, keys, causal, window):
        out, log_sum = launch(kernels("attention").forward, *arrays, causal=causal, window=window or 0)
        found.append((_placed(out, rows, length), _placed(log_sum, rows, length, MASKED)))
    return functools.reduce(merge, found)


def _attention_backward(queries: Any, known: Known, keys: Any, *, causal: bool, window: int | None) -> Any:
    length = queries[0].shape[1]
    by_query = [_padded(x) for x in (known.log_sum, known.row_sums, known.d_out.astype(compute.operand_dtype()))]
    dq, d_keys = [], []
    for rows, arrays in _sections(queries, keys, causal, window):
        arrays += [x[:, rows] for x in by_query]
        found, *parts = launch(kernels("attention").backward, *arrays, causal=causal, window=window or 0)
        dq.append(_placed(found, rows, length))
        d_keys.append([part.sum(0, dtype=jnp.float32) for part in parts])
    dk, dv = (jnp.concatenate(pieces, 1)[:, : keys[0].shape[1]] for pieces in zip(*d_keys, strict=True))
    return functools.reduce(jnp.add, dq), dk, dv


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


_FLASH = Passes(_attention_forward, _attention_backward)
SOFTMAX = Passes(_loss_forward, _loss_backward)
ATTENTION = Backend(functools.partial(attention.from_passes, _FLASH), attention_refusal, _FLASH)
NORM = Backend(_rms_norm, _norm_refusal)
LOSS = Backend(functools.partial(loss.in_chunks, SOFTMAX), _loss_refusal, SOFTMAX)
