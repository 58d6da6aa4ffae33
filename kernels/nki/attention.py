"""Flash attention.

The keys and values of one key head stay in SBUF while every query of its group goes by, so each array crosses HBM once.
Both kernels take these, with lengths that are multiples of 128 and `head_dim` at most 128:

    q: `[batch, queries, heads, head_dim]`.
    k, v: `[batch, keys, kv_heads, head_dim]`, of q's type.
    rules: fp32 `[batch, queries, 2]`: each query's segment, and the first key that it may see.
    segments: fp32 `[batch, 1, keys]`, of the keys.
    causal: query i sees no key after key i.
    window: 0 if the first keys in `rules` are to be ignored. With `causal`, tiles further back than this are skipped.
"""

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from maxtrn.kernels.nki.tiles import (
    BANK,
    MASKED,
    ROWS,
    Tile,
    every,
    exponentiate,
    filled,
    identity,
    load,
    load_to_all_rows,
    log_sum_exp,
    own_rows,
    psum,
    result,
    sbuf,
    scale_and_add,
    shift_to_max,
    transposed,
)

CHUNK = 2048  # Keys in one step of the running softmax. Wider steps take fewer instructions, and more SBUF.
HEADS_AT_ONCE = 8  # They share a mask, and each keeps its own running sums.


@nki.jit
def forward(q: Tile, k: Tile, v: Tile, rules: Tile, segments: Tile, causal: bool, window: int) -> tuple:
    """The output, shaped as `q`, and the fp32 log-sum-exp of the scores `[batch, queries, heads]`."""
    batch, queries, heads, width = q.shape
    keys, kv_heads, group = k.shape[1], k.shape[2], heads // k.shape[2]
    out, log_sums = result(q.shape, q.dtype), result((batch, queries, heads), nl.float32)
    eye = identity(q.dtype)
    units, tops = _own_work(batch * kv_heads, queries)
    for unit in units:
        row, kv_head = unit // kv_heads, unit % kv_heads
        key_segments = load_to_all_rows(segments[row])
        k_t = transposed(_load_head(k, row, kv_head), eye).reshape((width, keys))
        values = _load_head(v, row, kv_head)
        for top in tops:
            own_rules = load(rules[row, top : top + ROWS, :])
            start, stop = _reach(top, keys, causal, window)
            for head in range(kv_head * group, (kv_head + 1) * group, HEADS_AT_ONCE):
                count = min(HEADS_AT_ONCE, (kv_head + 1) * group - head)
                q_t = transposed(load(q[row, top : top + ROWS, head : head + count, :]), eye)
                mixed, sums = filled((ROWS, count, width), 0.0), filled((ROWS, count), 0.0)
                # This floor under the maximum gives a query that sees no key weights of 0.
                shifts = filled((ROWS, count), -MASKED / 2)
                for left in range(start, stop, CHUNK):
                    size = min(CHUNK, stop - left)
                    bias = _mask(own_rules, key_segments, top, left, size, causal, window)
                    for at in range(count):
                        scores = _scores(q_t[:, at, :], k_t, left, bias)
                        factor = shift_to_max(scores, shifts[:, at : at + 1])
                        weights = sbuf((ROWS, size), q.dtype)
                        exponentiate(weights, scores, shifts[:, at : at + 1], sums[:, at : at + 1], factor)
                        scale_and_add(mixed[:, at, :], mixed[:, at, :], factor, _mix(weights, values, left, eye))
                # A sum is 1 or more if any key was seen. Else this keeps the reciprocal and the log in range.
                nisa.tensor_scalar(dst=sums, data=sums, op0=nl.maximum, operand0=0.5)
                shares, done = sbuf((ROWS, count)), sbuf((ROWS, count, width), q.dtype)
                nisa.reciprocal(dst=shares, data=sums)
                for at in range(count):
                    share = shares[:, at : at + 1]
                    nisa.tensor_scalar(dst=done[:, at, :], data=mixed[:, at, :], op0=nl.multiply, operand0=share)
                nisa.dma_copy(dst=out[row, top : top + ROWS, head : head + count, :], src=done)
                nisa.dma_copy(dst=log_sums[row, top : top + ROWS, head : head + count], src=log_sum_exp(sums, shifts))
    return out, log_sums


@nki.jit
def backward(
    q: Tile,
    k: Tile,
    v: Tile,
    rules: Tile,
    segments: Tile,
    log_sums: Tile,
    row_sums: Tile,
    d_out: Tile,
    causal: bool,
    window: int,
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
    units, tops = _own_work(batch * kv_heads, queries)
    for unit in units:
        row, kv_head = unit // kv_heads, unit % kv_heads
        key_segments = load_to_all_rows(segments[row])
        v_t = transposed(_load_head(v, row, kv_head), eye).reshape((width, keys))
        own_keys = _load_head(k, row, kv_head)
        k_t = transposed(own_keys, eye).reshape((width, keys))
        dk_t, dv_t = filled((width, keys), 0.0), filled((width, keys), 0.0)
        for top in tops:
            own_rules = load(rules[row, top : top + ROWS, :])
            start, stop = _reach(top, keys, causal, window)
            for head in range(kv_head * group, (kv_head + 1) * group, HEADS_AT_ONCE):
                count = min(HEADS_AT_ONCE, (kv_head + 1) * group - head)
                own_q = load(q[row, top : top + ROWS, head : head + count, :])
                own_d_out = load(d_out[row, top : top + ROWS, head : head + count, :])
                q_t, d_out_t = transposed(own_q, eye), transposed(own_d_out, eye)
                shifts = load(log_sums[row, top : top + ROWS, head : head + count])
                nisa.tensor_scalar(dst=shifts, data=shifts, op0=nl.multiply, operand0=-1.0)
                own_sums = load(row_sums[row, top : top + ROWS, head : head + count])
                own_dq = filled((ROWS, count, width), 0.0)
                for left in range(start, stop, BANK):
                    size = min(BANK, stop - left)
                    bias = _mask(own_rules, key_segments, top, left, size, causal, window)
                    # The heads add up in PSUM.
                    more_dk, more_dv = psum((width, size)), psum((width, size))
                    for at in range(count):
                        weights, d_scores = sbuf((ROWS, size), q.dtype), sbuf((ROWS, size), q.dtype)
                        scores = _scores(q_t[:, at, :], k_t, left, bias)
                        nisa.activation(dst=weights, op=nl.exp, data=scores, bias=shifts[:, at : at + 1])
                        nisa.scalar_tensor_tensor(
                            dst=d_scores,
                            data=_product(d_out_t[:, at, :], v_t[:, left : left + size]),
                            op0=nl.subtract,
                            operand0=own_sums[:, at : at + 1],
                            op1=nl.multiply,
                            operand1=weights,
                        )
                        nisa.nc_matmul(dst=more_dv, stationary=own_d_out[:, at, :], moving=weights, accumulate=at > 0)
                        nisa.nc_matmul(dst=more_dk, stationary=own_q[:, at, :], moving=d_scores, accumulate=at > 0)
                        more_dq = _mix(d_scores, own_keys, left, eye)
                        scale_and_add(own_dq[:, at, :], more_dq, width**-0.5, own_dq[:, at, :])
                    scale_and_add(dk_t[:, left : left + size], more_dk, width**-0.5, dk_t[:, left : left + size])
                    scale_and_add(dv_t[:, left : left + size], more_dv, 1.0, dv_t[:, left : left + size])
                done = sbuf((ROWS, count, width), q.dtype)
                nisa.tensor_copy(dst=done, src=own_dq)
                nisa.dma_copy(dst=dq[row, top : top + ROWS, head : head + count, :], src=done)
        part = nl.program_id(0) % parts
        _store_head(dk[part], row, kv_head, dk_t, eye)
        _store_head(dv[part], row, kv_head, dv_t, eye)
    return dq, dk, dv


def _shares_heads(units: int) -> bool:
    return units % nl.num_programs(0) != 0


def _own_work(units: int, queries: int) -> tuple:
    """This core's (row, key head) pairs and tiles of queries: half of the pairs if they divide, else of the tiles."""
    if _shares_heads(units):
        return every(0, units, 1), own_rows(queries)
    return every(nl.program_id(0), units, nl.num_programs(0)), every(0, queries, ROWS)


def _reach(top: int, keys: int, causal: bool, window: int) -> tuple:
    """The range of keys that the 128 queries from `top` could see. Tiles that are wholly masked are not in it."""
    if not causal:
        return 0, keys
    start = max(0, top - window + 1) // ROWS * ROWS if window > 0 else 0
    return start, min(keys, top + ROWS)


def _load_head(source: Tile, row: int, head: int) -> Tile:
    """One head of `[batch, keys, kv_heads, head_dim]`, as `[128, keys / 128, head_dim]`."""
    tile = sbuf((ROWS, source.shape[1] // ROWS, source.shape[3]), source.dtype)
    for block in range(tile.shape[1]):
        nisa.dma_copy(dst=tile[:, block, :], src=source[row, block * ROWS : (block + 1) * ROWS, head, :])
    return tile


def _store_head(destination: Tile, row: int, head: int, tile_t: Tile, eye: Tile) -> None:
    """`tile_t` `[head_dim, keys]` to one head of `[batch, keys, kv_heads, head_dim]`."""
    for left in range(0, tile_t.shape[1], BANK):
        size = min(BANK, tile_t.shape[1] - left)
        narrow = sbuf((tile_t.shape[0], size // ROWS, ROWS), destination.dtype)
        nisa.tensor_copy(dst=narrow.reshape((tile_t.shape[0], size)), src=tile_t[:, left : left + size])
        tile = transposed(narrow, eye)
        for block in range(size // ROWS):
            top = left + block * ROWS
            nisa.dma_copy(dst=destination[row, top : top + ROWS, head, :], src=tile[:, block, :])


def _mask(rules: Tile, segments: Tile, top: int, left: int, size: int, causal: bool, window: int) -> Tile:
    """`[128, size]` to add to the scores: 0 where a query sees a key, and else hugely negative."""
    bias = _penalty(segments[:, left : left + size], nl.not_equal, rules[:, 0:1])
    if window > 0:
        places = sbuf((ROWS, size))
        nisa.iota(dst=places, pattern=[[1, size]], offset=left)
        nisa.tensor_tensor(dst=bias, data1=bias, data2=_penalty(places, nl.less, rules[:, 1:2]), op=nl.minimum)
    if causal and left + size > top:
        diagonal = bias[:, size - ROWS : size]
        nisa.affine_select(
            dst=diagonal,
            pattern=[[-1, ROWS]],
            channel_multiplier=1,
            on_true_tile=diagonal,
            on_false_value=MASKED,
            cmp_op=nl.greater_equal,
        )
    return bias


def _penalty(data: Tile, is_hidden: Any, bound: Tile) -> Tile:
    found = sbuf(data.shape)
    nisa.tensor_scalar(dst=found, data=data, op0=is_hidden, operand0=bound, op1=nl.multiply, operand1=MASKED)
    return found


def _product(stationary: Tile, moving: Tile) -> Tile:
    found = psum((stationary.shape[1], moving.shape[1]))
    nisa.nc_matmul(dst=found, stationary=stationary, moving=moving, accumulate=False)
    return found


def _scores(q_t: Tile, k_t: Tile, left: int, bias: Tile) -> Tile:
    """The scaled, masked scores of `q_t` `[head_dim, 128]` against the keys from `left`, shaped as `bias`."""
    scores = sbuf(bias.shape)
    for at in range(0, bias.shape[1], BANK):
        size = min(BANK, bias.shape[1] - at)
        found = _product(q_t, k_t[:, left + at : left + at + size])
        scale_and_add(scores[:, at : at + size], found, q_t.shape[0] ** -0.5, bias[:, at : at + size])
    return scores


def _mix(weights: Tile, values: Tile, left: int, eye: Tile) -> Tile:
    """`weights` `[128, size]` times those of `values`, as `_load_head` gives them, from `left`. It is in PSUM."""
    blocks = weights.shape[1] // ROWS
    weights_t = transposed(weights.reshape((ROWS, blocks, ROWS)), eye)
    mixed = psum((ROWS, values.shape[2]))
    for at in range(blocks):
        nisa.nc_matmul(
            dst=mixed, stationary=weights_t[:, at, :], moving=values[:, left // ROWS + at, :], accumulate=at > 0
        )
    return mixed
