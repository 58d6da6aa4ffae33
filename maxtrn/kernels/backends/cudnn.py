"""The `cudnn` back end: each of our masks as calls to cuDNN that skip the tiles which it hides.

| Attention | Calls |
|---|---|
| Causal, with a row as one document | One, with no mask |
| Causal, over packed documents | Two: see `_packed_calls` |
| Under `mesh.context`, to an earlier piece of the row | One, over the document that the two pieces share |
| Any other | One, with the whole mask |
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtrn.hardware import runtime
from maxtrn.kernels import attention, compute
from maxtrn.kernels.backends import cudnn_calls
from maxtrn.kernels.backends.cudnn_calls import Mask
from maxtrn.kernels.blockwise import MASKED, PAD_KEY, PAD_QUERY
from maxtrn.kernels.operation import Backend, Passes
from maxtrn.parallel.context import Known
from maxtrn.parallel.layout import shards

# With a mask, cuDNN's backward pass has given NaN for rows that end inside a tile.
_TILE = 128
# More blocks leave less to the slow call with a mask, but cuDNN's workspace grows with their count.
_MOST_BLOCKS = 8
_SHORTEST_BLOCK = 512
_WANTED_WORKSPACE_BYTES = 2**32
# For each value of the queries, in each slot: its gradient in fp32, and those of a key and a value in bf16.
WORKSPACE_BYTES_PER_VALUE = 4 + 2 + 2
_MOST_MASK_BYTES = 2**31
_HOPPER = (9, 0)  # The packed layout needs it, or a later one.


class _Call(NamedTuple):
    """One call to cuDNN, and the tokens that its results are for."""

    mask: Mask
    causal: bool
    window: int | None = None
    padding: int = 0  # Tokens to add to each row first.
    queries: jax.Array | None = None  # `[batch, length]`, true for those that it covers. None is all of them.
    keys: jax.Array | None = None
    blocks: int = 1  # It takes each row as this many shorter ones.
    reverses_keys: bool = False


# (queries, the keys' segments, causal, window) -> calls, of which no two cover one token. `queries` is as for a pass.
Planner = Callable[[Any, jax.Array, bool, int | None], list[_Call]]


def block_length(shape: tuple[int, ...], capability: tuple[int, int]) -> int:
    """For packed queries of `shape` `[batch, length, heads, dim]`. A block as long as the row takes the whole mask."""
    batch, length = shape[:2]
    if capability < _HOPPER or length <= 2 * _SHORTEST_BLOCK:
        return length
    for_workspace = _WANTED_WORKSPACE_BYTES // (WORKSPACE_BYTES_PER_VALUE * math.prod(shape))
    for_mask = math.ceil(2 * batch * length**2 / _MOST_MASK_BYTES)
    blocks = min(_MOST_BLOCKS, max(2, for_workspace, for_mask))
    return max(_SHORTEST_BLOCK, _TILE * math.ceil(length / (blocks * _TILE)))


def _whole_row(queries: Any, key_segments: jax.Array, causal: bool, window: int | None) -> list[_Call]:
    """A row's attention to itself."""
    q, segments, _ = queries
    if causal and not compute.current().packed:
        return [_Call(Mask(), causal, window)]  # Padding comes last, where no real token looks.
    if causal and (size := block_length(q.shape, _capability())) < q.shape[1]:
        return _packed_calls(segments, size, window)
    return _masked(queries, key_segments, causal)


def _own_piece(queries: Any, key_segments: jax.Array, causal: bool, window: int | None) -> list[_Call]:
    """Under `mesh.context`. A device's tokens are two pieces of the row, so only a mask can express a window."""
    if causal and window is None:
        return _whole_row(queries, key_segments, causal, window)
    return _masked(queries, key_segments, causal)


def _earlier_piece(queries: Any, key_segments: jax.Array, causal: bool, window: int | None) -> list[_Call]:
    """All the keys come before all the queries, so at most one document has both: the keys' last.

    cuDNN can be told to read only the start of a row, hence the keys are reversed.
    """
    if window is not None:
        return _masked(queries, key_segments, causal)
    if not compute.current().packed:
        return [_Call(Mask(), causal=False)]
    segments, key_starts = queries[1], _document_starts(key_segments)
    is_shared = segments[:, :1] == key_segments[:, -1:]
    seeing = is_shared & (_document_starts(segments) == 0)
    seen = is_shared & (key_starts == key_starts[:, -1:])
    mask = Mask(None, _at_least_one(seeing.sum(1)), _at_least_one(seen.sum(1)))
    return [_Call(mask, causal=False, queries=seeing, keys=seen, reverses_keys=True)]


def _masked(queries: Any, key_segments: jax.Array, causal: bool) -> list[_Call]:
    _, segments, first = queries
    padding = -segments.shape[1] % _TILE
    visible = _padded(segments, padding, PAD_QUERY)[:, :, None] == _padded(key_segments, padding, PAD_KEY)[:, None]
    if first is not None:
        visible &= _padded(first, padding)[:, :, None] <= jnp.arange(visible.shape[2])
    return [_Call(Mask(visible), causal, padding=padding)]


def _packed_calls(segments: jax.Array, size: int, window: int | None) -> list[_Call]:
    """cuDNN's packed layout has a fixed count of slots for documents, and a row may hold any number of them.

    So the row is cut into blocks of `size`, and a document that holds a block's first token gets a slot. Every
    other document lies inside one block, and is left to a call over the blocks, whose masks are small.
    """
    rows, real_length = segments.shape
    padding = -real_length % size
    segments, length = _padded(segments, padding, PAD_QUERY), real_length + padding
    starts = _document_starts(segments)
    ends = length - _document_starts(segments[:, ::-1])[:, ::-1]
    has_slot = (starts % size == 0) | (starts // size != (ends - 1) // size)

    # Of the blocks whose first token a document holds, only the first uses its slot.
    slot_starts, slot_ends = starts[:, ::size], ends[:, ::size]
    is_used = slot_starts > jnp.arange(0, length, size) - size
    lengths = _used_first(slot_ends - slot_starts, is_used, 0)
    flat_starts = _used_first(slot_starts + length * jnp.arange(rows)[:, None], is_used, rows * length)
    in_slots = Mask(None, lengths, lengths, flat_starts)

    # cuDNN stops after a block's last short document, and so skips a block that has none.
    reach = _at_least_one(jnp.where(has_slot.reshape(-1, size), 0, jnp.arange(1, size + 1)).max(1))
    visible = attention.visible_keys(starts.reshape(-1, size), slice(None), slice(None), False, window)
    is_long = has_slot[:, :real_length]
    return [
        _Call(in_slots, True, window, padding, queries=is_long, keys=is_long),
        _Call(Mask(visible, reach, reach), True, None, padding, queries=~is_long, keys=~is_long, blocks=length // size),
    ]


def _used_first(values: jax.Array, is_used: jax.Array, fill: int) -> jax.Array:
    """The used ones of `values` in order, flat, and then `fill` in place of the others."""
    places = jnp.where(is_used.ravel(), is_used.ravel().cumsum() - 1, values.size)
    return jnp.full(values.size, fill, jnp.int32).at[places].set(values.ravel(), mode="drop")


def _document_starts(segments: jax.Array) -> jax.Array:
    """`[batch, length]`: the place of the first token of each token's document."""
    is_start = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(is_start, jnp.arange(segments.shape[1]), 0), axis=1)


def _at_least_one(lengths: jax.Array) -> jax.Array:
    """Only the packed layout is known to take empty rows. The one token's results are thrown away."""
    return jnp.maximum(lengths, 1).astype(jnp.int32)


def _padded(x: jax.Array, padding: int, fill: int = 0) -> jax.Array:
    """`x` `[batch, length, ...]` with `padding` more tokens."""
    return jnp.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)], constant_values=fill) if padding else x


def _to_call(call: _Call, x: jax.Array, is_key: bool = False) -> jax.Array:
    """`x` `[batch, length, ...]` as the rows of `call`."""
    x = _padded(x[:, ::-1] if is_key and call.reverses_keys else x, call.padding)
    return x.reshape(len(x) * call.blocks, -1, *x.shape[2:])


def _from_call(call: _Call, found: jax.Array, elsewhere: jax.Array | float, is_key: bool = False) -> jax.Array:
    """A result of `call` as `[batch, length, ...]`, with `elsewhere` for the tokens that it does not cover."""
    found = found.reshape(len(found) // call.blocks, -1, *found.shape[2:])
    found = found[:, : found.shape[1] - call.padding]
    found = found[:, ::-1] if is_key and call.reverses_keys else found
    covered = call.keys if is_key else call.queries
    if covered is None:
        return found
    # It is the same for every layer, so JAX would broadcast it once, outside a scan over them, and read all of that.
    found, covered = jax.lax.optimization_barrier((found, covered))
    return jnp.where(jnp.expand_dims(covered, range(2, found.ndim)), found, elsewhere)


def _operands(call: _Call, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, Mask]:
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    return _to_call(call, q), _to_call(call, k, is_key=True), _to_call(call, v, is_key=True), call.mask


def _forward(planner: Planner, queries: Any, keys: Any, *, causal: bool, window: int | None) -> tuple[jax.Array, ...]:
    q, (k, v, key_segments) = queries[0], keys
    out, log_sum = jnp.zeros((), jnp.bfloat16), jnp.float32(MASKED)
    for call in planner(queries, key_segments, causal, window):
        found = cudnn_calls.forward(*_operands(call, q, k, v), causal=call.causal, window=call.window)
        out, log_sum = _from_call(call, found[0], out), _from_call(call, found[1], log_sum)
    return out.astype(jnp.float32), log_sum


def _backward(
    planner: Planner, queries: Any, known: Known, keys: Any, *, causal: bool, window: int | None
) -> tuple[jax.Array, ...]:
    q, (k, v, key_segments) = queries[0], keys
    dq = dk = dv = jnp.zeros((), jnp.bfloat16)
    for call in planner(queries, key_segments, causal, window):
        results = (_to_call(call, x) for x in (known.log_sum, known.out.astype(dq.dtype), known.d_out.astype(dq.dtype)))
        found = cudnn_calls.backward(*_operands(call, q, k, v), *results, causal=call.causal, window=call.window)
        dq = _from_call(call, found[0], dq)
        dk, dv = _from_call(call, found[1], dk, is_key=True), _from_call(call, found[2], dv, is_key=True)
    return tuple(gradient.astype(jnp.float32) for gradient in (dq, dk, dv))


def _passes(planner: Planner) -> Passes:
    return Passes(functools.partial(_forward, planner), functools.partial(_backward, planner))


def _capability() -> tuple[int, int]:
    """The compute capability of the NVIDIA GPU that this is traced for, or (0, 0) if it is not for one."""
    return runtime.compute_capability(compute.device())


def _refusal(q: Any, *others: Any, causal: bool, window: int | None) -> str | None:
    needs_whole_mask = not causal or bool(window and shards("seq") > 1)
    is_bf16 = compute.operand_dtype() == jnp.bfloat16
    return refusal(q.shape, _capability(), is_bf16, compute.current().packed, needs_whole_mask)


def refusal(
    shape: tuple[int, ...], capability: tuple[int, int], is_bf16: bool, is_packed: bool, needs_whole_mask: bool
) -> str | None:
    """Why cuDNN cannot attend for one device's queries of `shape` `[batch, length, heads, dim]`, if it cannot."""
    batch, length, _, width = shape
    if capability == (0, 0):
        return "it needs an NVIDIA GPU"
    if not is_bf16 or capability < (8, 0):
        return "it needs bf16, on a GPU of compute capability 8 or more"
    if width % 8 or width > 128:
        return f"it needs heads of a multiple of 8 up to 128, not {width}"
    if math.prod(shape) >= 2**31:
        return f"its offsets are 32-bit, and the queries have {math.prod(shape):,} values"
    masked_keys = length if needs_whole_mask else block_length(shape, capability) * is_packed
    if 2 * batch * length * masked_keys > _MOST_MASK_BYTES:
        return f"the mask of {batch} rows of {length:,} tokens would pass {_MOST_MASK_BYTES >> 30} GiB"
    return None


ATTENTION = Backend(
    functools.partial(attention.from_passes, _passes(_whole_row)),
    _refusal,
    passes=_passes(_own_piece),
    earlier_passes=_passes(_earlier_piece),
    needs_its_device=True,
)
