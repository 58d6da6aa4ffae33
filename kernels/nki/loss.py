"""Cross entropy of `logits` `[tokens, vocabulary]`, a chunk of the vocabulary at a time.

`targets` is fp32 `[tokens, 1]`. One outside the vocabulary matches nothing, so a device can take its own piece of a
sharded vocabulary: the pieces' log-sum-exps and picked logits are combined afterwards. No gather is used.
"""

import nki
import nki.isa as nisa
import nki.language as nl
from maxtrn.kernels.nki.tiles import (
    MASKED,
    ROWS,
    Tile,
    ceil_div,
    filled,
    hbm_output,
    is_trn1,
    load,
    log_sum_exp,
    rows_of_this_core,
    sbuf,
)

CHUNK = 4096  # The entries of the vocabulary that are read at once.


@nki.jit
def forward(logits: Tile, targets: Tile) -> tuple:
    """Return each token's log-sum-exp, and the logit of its target or 0. Both are fp32 `[tokens, 1]`."""
    tokens, vocabulary = logits.shape
    log_sums = hbm_output((tokens, 1), nl.float32)
    picked = hbm_output((tokens, 1), nl.float32)
    columns = _column_indices(min(CHUNK, vocabulary)) if is_trn1() else None
    for top in rows_of_this_core(tokens):
        rows = min(ROWS, tokens - top)
        own_targets = load(targets[top : top + rows, :])
        found = sbuf((rows, ceil_div(vocabulary, CHUNK)))
        shift = filled((rows, 1), -MASKED / 2)
        sums = filled((rows, 1), 0.0)
        for chunk in range(ceil_div(vocabulary, CHUNK)):
            left = chunk * CHUNK
            tile = load(logits[top : top + rows, left : min(left + CHUNK, vocabulary)])
            _add_exponentials(sums, tile, shift, _shift_to_max(tile, shift))
            _pick_targets(found[:, chunk : chunk + 1], tile, own_targets, left, columns)
        # A piece that is all padding has the sum 0, which is outside the log's range.
        nisa.tensor_scalar(dst=sums, data=sums, op0=nl.maximum, operand0=0.5)
        nisa.dma_copy(dst=log_sums[top : top + rows, :], src=log_sum_exp(sums, shift))
        nisa.dma_copy(dst=picked[top : top + rows, :], src=_target_logits(found, own_targets, vocabulary))
    return log_sums, picked


@nki.jit
def backward(logits: Tile, targets: Tile, log_sums: Tile, weights: Tile) -> Tile:
    """Return the gradient of the logits.

    `weights`, fp32 `[tokens, 2]`, holds the gradients of each token's log-sum-exp and of its target's logit.
    """
    tokens, vocabulary = logits.shape
    d_logits = hbm_output(logits.shape, logits.dtype)
    columns = _column_indices(min(CHUNK, vocabulary))
    for top in rows_of_this_core(tokens):
        rows = min(ROWS, tokens - top)
        own_targets = load(targets[top : top + rows, :])
        own_weights = load(weights[top : top + rows, :])
        shift = load(log_sums[top : top + rows, :])
        nisa.tensor_scalar(dst=shift, data=shift, op0=nl.multiply, operand0=-1.0)
        for left in range(0, vocabulary, CHUNK):
            size = min(CHUNK, vocabulary - left)
            tile = load(logits[top : top + rows, left : left + size])
            softmax = sbuf((rows, size))
            at_target = sbuf((rows, size))
            out_tile = sbuf((rows, size), logits.dtype)
            nisa.activation(dst=softmax, op=nl.exp, data=tile, bias=shift)
            nisa.tensor_scalar(
                dst=at_target,
                data=columns[0:rows, 0:size],
                op0=nl.equal,
                operand0=_targets_in_chunk(own_targets, left),
                op1=nl.multiply,
                operand1=own_weights[:, 1:2],
            )
            _scale_and_add(out_tile, softmax, own_weights[:, 0:1], at_target)
            nisa.dma_copy(dst=d_logits[top : top + rows, left : left + size], src=out_tile)
    return d_logits


def _shift_to_max(scores: Tile, shift: Tile) -> Tile:
    """Do one step of a running softmax: update `shift` `[rows, 1]`, which is minus the largest score so far.

    Returns the factor `[rows, 1]` by which the sums made under the old shift must shrink.
    """
    found = sbuf(shift.shape)
    factor = sbuf(shift.shape)
    nisa.tensor_reduce(dst=found, op=nl.maximum, data=scores, axis=(1,), negate=True)
    nisa.tensor_tensor(dst=found, data1=found, data2=shift, op=nl.minimum)
    nisa.activation(dst=factor, op=nl.exp, data=shift, scale=-1.0, bias=found)
    nisa.tensor_copy(dst=shift, src=found)
    return factor


def _add_exponentials(sums: Tile, scores: Tile, shift: Tile, factor: Tile) -> None:
    """Multiply `sums` by `factor`, and add the sum of `exp(scores + shift)` along each row."""
    found = sbuf(shift.shape)
    nisa.activation(
        dst=sbuf(scores.shape),
        op=nl.exp,
        data=scores,
        bias=shift,
        reduce_op=nl.add,
        reduce_res=found,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    _scale_and_add(sums, sums, factor, found)


def _pick_targets(found: Tile, tile: Tile, targets: Tile, left: int, columns: Tile) -> None:
    """Write each row's logit at its target to `found` `[rows, 1]`. `tile` holds the logits from the entry `left` on.

    A row whose target is in another chunk gets the lowest fp32. trn1 has no `range_select`, so there the targets are
    compared with `columns`, and such a row gets 0.
    """
    spare = sbuf(tile.shape)
    if is_trn1():
        own = columns[0 : tile.shape[0], 0 : tile.shape[1]]
        moved = _targets_in_chunk(targets, left)
        nisa.scalar_tensor_tensor(dst=spare, data=own, op0=nl.equal, operand0=moved, op1=nl.multiply, operand1=tile)
        nisa.tensor_reduce(dst=found, op=nl.add, data=spare, axis=(1,))
        return
    nisa.range_select(
        dst=spare,
        on_true_tile=tile,
        comp_op0=nl.greater_equal,
        comp_op1=nl.less_equal,
        bound0=targets,
        bound1=targets,
        range_start=left,
        reduce_op=nl.maximum,
        reduce_res=found,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )


def _target_logits(found: Tile, targets: Tile, vocabulary: int) -> Tile:
    """Combine what `_pick_targets` found in each chunk into `[rows, 1]`, with 0 for a target outside the vocabulary."""
    picked = sbuf(targets.shape)
    from_start = sbuf(targets.shape)
    before_end = sbuf(targets.shape)
    nisa.tensor_reduce(dst=picked, op=nl.add if is_trn1() else nl.maximum, data=found, axis=(1,))
    nisa.tensor_scalar(dst=from_start, data=targets, op0=nl.greater_equal, operand0=0.0)
    nisa.tensor_scalar(dst=before_end, data=targets, op0=nl.less, operand0=float(vocabulary))
    nisa.tensor_scalar(
        dst=picked, data=picked, op0=nl.multiply, operand0=from_start, op1=nl.multiply, operand1=before_end
    )
    return picked


def _scale_and_add(dst: Tile, data: Tile, factor: Tile, addend: Tile) -> None:
    """`dst = data * factor + addend`, where `factor` is `[rows, 1]`."""
    nisa.scalar_tensor_tensor(dst=dst, data=data, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=addend)


def _column_indices(size: int) -> Tile:
    """Make a tile `[128, size]` that holds each column's index."""
    columns = sbuf((ROWS, size))
    nisa.iota(dst=columns, pattern=[[1, size]])
    return columns


def _targets_in_chunk(targets: Tile, left: int) -> Tile:
    """Return the targets as indices into the chunk that starts at `left`."""
    moved = sbuf(targets.shape)
    nisa.tensor_scalar(dst=moved, data=targets, op0=nl.subtract, operand0=float(left))
    return moved
