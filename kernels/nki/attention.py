"""Attention that never writes its scores to HBM.

The keys and values of one key head stay in SBUF while every query of its group goes by, so each array crosses HBM once.
Both kernels take these, with lengths that are multiples of 128 and `head_dim` at most 128:

    q: `[batch, queries, heads, head_dim]`.
    k, v: `[batch, keys, kv_heads, head_dim]`, of q's type.
    bounds: fp32 `[batch, queries, 2]`: the first key that each query sees, and the one after its last. This is the
        whole mask: of documents, the causal one, and the window.
    causal: a promise that query i sees no key after key i, so that those tiles can be skipped.
    window: with `causal`, a promise that it sees no more than this many keys; or 0.

A name that ends in `_t` is transposed: the axis that was last lies across the partitions.
"""

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl
from maxtrn.kernels.nki.tiles import (
    BANK,
    MASKED,
    ROWS,
    Tile,
    every,
    filled,
    identity,
    is_trn1,
    load,
    log_sum_exp,
    own_rows,
    pieces,
    psum,
    result,
    sbuf,
    transposed,
)

CHUNK = 2048  # Keys whose weights are made and transposed at once.
HEADS_AT_ONCE = BANK // ROWS  # In the backward pass, their dq fills one PSUM bank.
QUERIES_AT_ONCE = 2 * ROWS  # In the backward pass, their shares of dk and dv add up in PSUM.
# The DMA engines would bound the forward pass if they transposed all its weights. The tensor engine takes one in four.
TENSOR_ENGINE_TURN = 4
HIDDEN = -1e38  # What trn1 adds to a hidden score. Scaled, it is still far below MASKED.


@nki.jit
def forward(q: Tile, k: Tile, v: Tile, bounds: Tile, causal: bool, window: int) -> tuple:
    """The output, shaped as `q`, and the fp32 log-sum-exp of the scores `[batch, queries, heads]`."""
    batch, queries, heads, width = q.shape
    keys, kv_heads, group = k.shape[1], k.shape[2], heads // k.shape[2]
    out, log_sums = result(q.shape, q.dtype), result((batch, queries, heads), nl.float32)
    eye = identity(q.dtype)
    units, tops = _own_work(batch * kv_heads, queries, ROWS)
    for unit in units:
        row, kv_head = unit // kv_heads, unit % kv_heads
        k_t = transposed(load(_in_blocks(k[row, :, kv_head, :])), eye).reshape((width, keys))
        values = load(_in_blocks(v[row, :, kv_head, :]))
        for top in tops:
            start, stop = _reach(top, top + ROWS, keys, causal, window)
            own_bounds, masks = load(bounds[row, top : top + ROWS, :]), []
            for left in range(start, stop, BANK):
                masks.append(_mask(own_bounds, left, min(BANK, stop - left)))
            for head in range(kv_head * group, (kv_head + 1) * group, HEADS_AT_ONCE):
                count = min(HEADS_AT_ONCE, (kv_head + 1) * group - head)
                q_t = transposed(load(q[row, top : top + ROWS, head : head + count, :]), eye)
                done, sums, shifts = sbuf((ROWS, count, width), q.dtype), sbuf((ROWS, count)), sbuf((ROWS, count))
                for at in range(count):
                    shift, total = shifts[:, at : at + 1], sums[:, at : at + 1]
                    scores = _row_of_scores(shift, q_t[:, at, :], k_t, masks, start, stop)
                    own_values = values[:, start // ROWS : stop // ROWS, :]
                    _mix(done[:, at, :], total, scores, shift, own_values, eye, top // ROWS + at)
                nisa.dma_copy(dst=out[row, top : top + ROWS, head : head + count, :], src=done)
                nisa.dma_copy(dst=log_sums[row, top : top + ROWS, head : head + count], src=log_sum_exp(sums, shifts))
    return out, log_sums


def _row_of_scores(shift: Tile, q_t: Tile, k_t: Tile, masks: list, start: int, stop: int) -> Tile:
    """The masked, unscaled scores `[128, stop - start]`. `shift` `[128, 1]` gets minus the largest scaled one.

    The whole row fits in SBUF, so no running softmax is needed.
    """
    scores, peaks = sbuf((ROWS, stop - start)), sbuf((ROWS, len(masks)))
    for at in range(len(masks)):
        left = start + at * BANK
        size = min(BANK, stop - left)
        found = _product(q_t, k_t[:, left : left + size])
        _hide(scores[:, at * BANK : at * BANK + size], found, masks[at], left, peaks[:, at : at + 1])
    nisa.tensor_reduce(dst=shift, op=nl.maximum, data=peaks, axis=(1,))
    # The limit gives a query that sees no key weights of 0.
    scale = q_t.shape[0] ** -0.5
    nisa.tensor_scalar(dst=shift, data=shift, op0=nl.multiply, operand0=-scale, op1=nl.minimum, operand1=-MASKED / 2)
    return scores


def _mix(out: Tile, total: Tile, scores: Tile, shift: Tile, values: Tile, eye: Tile, turn: int) -> None:
    """`out` gets the softmax of `scores` times `values` `[128, blocks, head_dim]`, and `total` the softmax's divisor.

    `turn` staggers, from one call to the next, which chunks the tensor engine transposes.
    """
    keys, width = scores.shape[1], values.shape[2]
    mixed, sums = psum((ROWS, width)), sbuf((ROWS, pieces(keys, CHUNK)))
    for chunk in range(pieces(keys, CHUNK)):
        left = chunk * CHUNK
        size = min(CHUNK, keys - left)
        weights = sbuf((ROWS, size), values.dtype)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=scores[:, left : left + size],
            scale=width**-0.5,
            bias=shift,
            reduce_op=nl.add,
            reduce_res=sums[:, chunk : chunk + 1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        on_tensor_engine = (turn + chunk) % TENSOR_ENGINE_TURN == 0
        weights_t = transposed(weights.reshape((ROWS, size // ROWS, ROWS)), eye, on_tensor_engine)
        for at in range(size // ROWS):
            block = left // ROWS + at
            nisa.nc_matmul(dst=mixed, stationary=weights_t[:, at, :], moving=values[:, block, :], accumulate=block > 0)
    nisa.tensor_reduce(dst=total, op=nl.add, data=sums, axis=(1,))
    # A sum is about 1 or more if any key was seen. Else this keeps the reciprocal and the log in range.
    nisa.tensor_scalar(dst=total, data=total, op0=nl.maximum, operand0=0.5)
    share = sbuf((ROWS, 1))
    nisa.reciprocal(dst=share, data=total)
    nisa.tensor_scalar(dst=out, data=mixed, op0=nl.multiply, operand0=share)


@dataclass
class _Queries(nl.NKIObject):
    """What the backward pass holds of 128 queries, for up to four heads."""

    q: Tile  # `[128, heads, head_dim]`, as is the next.
    d_out: Tile
    q_t: Tile  # `[head_dim, heads, 128]`, as are the next two.
    d_out_t: Tile
    dq_t: Tile  # In PSUM, where it adds up over the keys.
    shifts: Tile  # `[128, heads]`: minus the log-sum-exp.
    offsets: Tile  # `[128, heads]`: minus the scaled sum of `out * d_out`.
    bounds: Tile  # `[128, 2]`.


@nki.jit
def backward(
    q: Tile, k: Tile, v: Tile, bounds: Tile, log_sums: Tile, row_sums: Tile, d_out: Tile, causal: bool, window: int
) -> tuple:
    """dq, and dk and dv as `[parts, *k.shape]` to be added up: cores that share a key head have one part each.

    `log_sums` and `row_sums`, the sum of `out * d_out` over each head, are fp32 `[batch, queries, heads]`.
    """
    batch, queries, heads, width = q.shape
    keys, kv_heads, group = k.shape[1], k.shape[2], heads // k.shape[2]
    parts = nl.num_programs(0) if _shares_heads(batch * kv_heads) else 1
    dq = result(q.shape, q.dtype)
    dk = result((parts, batch, keys, kv_heads, width), q.dtype)
    dv = result(dk.shape, q.dtype)
    eye = identity(q.dtype)
    units, tops = _own_work(batch * kv_heads, queries, QUERIES_AT_ONCE)
    for unit in units:
        row, kv_head = unit // kv_heads, unit % kv_heads
        v_t = transposed(load(_in_blocks(v[row, :, kv_head, :])), eye).reshape((width, keys))
        own_keys = load(_in_blocks(k[row, :, kv_head, :]))
        k_t = transposed(own_keys, eye).reshape((width, keys))
        dk_t, dv_t = filled((width, keys), 0.0), filled((width, keys), 0.0)
        for top in tops:
            bottom = min(top + QUERIES_AT_ONCE, queries)
            start, stop = _reach(top, bottom, keys, causal, window)
            for head in range(kv_head * group, (kv_head + 1) * group, HEADS_AT_ONCE):
                count, tiles = min(HEADS_AT_ONCE, (kv_head + 1) * group - head), []
                for first in range(top, bottom, ROWS):
                    tiles.append(
                        _load_queries(
                            q[row, first : first + ROWS, head : head + count, :],
                            d_out[row, first : first + ROWS, head : head + count, :],
                            log_sums[row, first : first + ROWS, head : head + count],
                            row_sums[row, first : first + ROWS, head : head + count],
                            bounds[row, first : first + ROWS, :],
                            eye,
                        )
                    )
                for left in range(start, stop, BANK):
                    right = min(left + BANK, stop)
                    more_dk, more_dv = psum((width, right - left)), psum((width, right - left))
                    for at in range(len(tiles)):
                        d_scores = _add_to_keys(more_dk, more_dv, tiles[at], k_t, v_t, left, at > 0)
                        _add_to_dq(tiles[at].dq_t, d_scores, own_keys, left, eye, left > start)
                    nisa.tensor_tensor(dst=dk_t[:, left:right], data1=dk_t[:, left:right], data2=more_dk, op=nl.add)
                    nisa.tensor_tensor(dst=dv_t[:, left:right], data1=dv_t[:, left:right], data2=more_dv, op=nl.add)
                for at in range(len(tiles)):
                    first = top + at * ROWS
                    _store_transposed(dq[row, first : first + ROWS, head : head + count, :], tiles[at].dq_t, eye)
        part = nl.program_id(0) % parts
        _store_head(dk[part, row, :, kv_head, :], dk_t, eye)
        _store_head(dv[part, row, :, kv_head, :], dv_t, eye)
    return dq, dk, dv


def _load_queries(q: Tile, d_out: Tile, log_sums: Tile, row_sums: Tile, bounds: Tile, eye: Tile) -> _Queries:
    own_q, own_d_out, shifts, offsets = load(q), load(d_out), load(log_sums), load(row_sums)
    nisa.tensor_scalar(dst=shifts, data=shifts, op0=nl.multiply, operand0=-1.0)
    nisa.tensor_scalar(dst=offsets, data=offsets, op0=nl.multiply, operand0=-(q.shape[2] ** -0.5))
    return _Queries(
        q=own_q,
        d_out=own_d_out,
        q_t=transposed(own_q, eye),
        d_out_t=transposed(own_d_out, eye),
        dq_t=psum((q.shape[2], q.shape[1], ROWS)),
        shifts=shifts,
        offsets=offsets,
        bounds=load(bounds),
    )


def _add_to_keys(dk_t: Tile, dv_t: Tile, own: _Queries, k_t: Tile, v_t: Tile, left: int, accumulate: bool) -> Tile:
    """Put these queries' shares in `dk_t` and `dv_t`, `[head_dim, size]` in PSUM, for the keys from `left`.

    Returns the gradient of the unscaled scores, `[128, heads, size]`.
    """
    heads, size, scale = own.q.shape[1], dk_t.shape[1], own.q.shape[2] ** -0.5
    mask, d_scores = _mask(own.bounds, left, size), sbuf((ROWS, heads, size), own.q.dtype)
    for at in range(heads):
        scores, weights, centred = sbuf((ROWS, size)), sbuf((ROWS, size), own.q.dtype), sbuf((ROWS, size), own.q.dtype)
        _hide(scores, _product(own.q_t[:, at, :], k_t[:, left : left + size]), mask, left, None)
        nisa.activation(dst=weights, op=nl.exp, data=scores, scale=scale, bias=own.shifts[:, at : at + 1])
        # The scalar engine subtracts and rounds, which leaves the vector engine a product at its bf16 speed.
        d_weights = _product(own.d_out_t[:, at, :], v_t[:, left : left + size])
        nisa.activation(dst=centred, op=nl.copy, data=d_weights, scale=scale, bias=own.offsets[:, at : at + 1])
        nisa.tensor_tensor(dst=d_scores[:, at, :], data1=centred, data2=weights, op=nl.multiply)
        adds = accumulate or at > 0
        nisa.nc_matmul(dst=dv_t, stationary=own.d_out[:, at, :], moving=weights, accumulate=adds)
        nisa.nc_matmul(dst=dk_t, stationary=own.q[:, at, :], moving=d_scores[:, at, :], accumulate=adds)
    return d_scores


def _add_to_dq(dq_t: Tile, d_scores: Tile, keys: Tile, left: int, eye: Tile, accumulate: bool) -> None:
    """Put `d_scores` `[128, heads, size]` times the keys from `left` in `dq_t`. One product serves all the heads."""
    heads, blocks = d_scores.shape[1], d_scores.shape[2] // ROWS
    d_scores_t = transposed(d_scores.reshape((ROWS, heads * blocks, ROWS)), eye).reshape((ROWS, heads, blocks, ROWS))
    for at in range(blocks):
        block = keys[:, left // ROWS + at, :]
        nisa.nc_matmul(dst=dq_t, stationary=block, moving=d_scores_t[:, :, at, :], accumulate=accumulate or at > 0)


def _shares_heads(units: int) -> bool:
    return units % nl.num_programs(0) != 0


def _own_work(units: int, queries: int, step: int) -> tuple:
    """This core's (row, key head) pairs and runs of `step` queries: half the pairs if they divide, else of the runs."""
    if _shares_heads(units):
        return every(0, units, 1), own_rows(queries, step)
    return every(nl.program_id(0), units, nl.num_programs(0)), every(0, queries, step)


def _reach(top: int, bottom: int, keys: int, causal: bool, window: int) -> tuple:
    """The range of keys, in whole tiles, that the queries from `top` up to `bottom` could see."""
    if not causal:
        return 0, keys
    start = max(0, top - window + 1) // ROWS * ROWS if window > 0 else 0
    return start, min(keys, bottom)


def _in_blocks(head: Tile) -> Tile:
    """A view of `[keys, head_dim]` in HBM as `[128, keys / 128, head_dim]`, which one transfer can move."""
    return head.reshape_dim(0, (head.shape[0] // ROWS, ROWS)).permute((1, 0, 2))


def _store_transposed(destination: Tile, tile_t: Tile, eye: Tile) -> None:
    """Round fp32 `tile_t` `[head_dim, n, 128]` and write it to `destination` `[128, n, head_dim]`."""
    narrow = sbuf(tile_t.shape, destination.dtype)
    nisa.activation(dst=narrow, op=nl.copy, data=tile_t)
    nisa.dma_copy(dst=destination, src=transposed(narrow, eye))


def _store_head(head: Tile, tile_t: Tile, eye: Tile) -> None:
    """Write `tile_t` `[head_dim, keys]` to `head` `[keys, head_dim]`."""
    width, keys = tile_t.shape
    blocks_t = tile_t.reshape((width, keys // ROWS, ROWS))
    for left in range(0, keys, CHUNK):
        right = min(left + CHUNK, keys)
        _store_transposed(_in_blocks(head[left:right, :]), blocks_t[:, left // ROWS : right // ROWS, :], eye)


def _mask(bounds: Tile, left: int, size: int) -> Tile:
    """What `_hide` needs for `size` keys from `left`. trn1 has no `range_select`, so there it is a tile to add."""
    if not is_trn1():
        return bounds
    places, early, late = sbuf((ROWS, size)), sbuf((ROWS, size), nl.bfloat16), sbuf((ROWS, size), nl.bfloat16)
    nisa.iota(dst=places, pattern=[[1, size]], offset=left)
    first, after = bounds[:, 0:1], bounds[:, 1:2]
    nisa.tensor_scalar(dst=early, data=places, op0=nl.less, operand0=first, op1=nl.multiply, operand1=HIDDEN)
    nisa.tensor_scalar(dst=late, data=places, op0=nl.greater_equal, operand0=after, op1=nl.multiply, operand1=HIDDEN)
    nisa.tensor_tensor(dst=early, data1=early, data2=late, op=nl.add)
    return early


def _hide(dst: Tile, scores: Tile, mask: Tile, left: int, peak: Tile) -> None:
    """Copy the scores of the keys from `left`, with the hidden ones hugely negative.

    `peak` is None, or `[128, 1]` to get the largest.
    """
    if is_trn1():
        nisa.tensor_tensor(dst=dst, data1=scores, data2=mask, op=nl.add)
        if peak != None:  # noqa: E711  NKI 0.6 cannot compile `is`.
            nisa.tensor_reduce(dst=peak, op=nl.maximum, data=dst, axis=(1,))
        return
    nisa.range_select(
        dst=dst,
        on_true_tile=scores,
        comp_op0=nl.greater_equal,
        comp_op1=nl.less,
        bound0=mask[:, 0:1],
        bound1=mask[:, 1:2],
        range_start=left,
        reduce_op=nl.maximum,
        reduce_res=peak,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )


def _product(stationary: Tile, moving: Tile) -> Tile:
    found = psum((stationary.shape[1], moving.shape[1]))
    nisa.nc_matmul(dst=found, stationary=stationary, moving=moving, accumulate=False)
    return found
