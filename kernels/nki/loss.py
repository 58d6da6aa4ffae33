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
    exponentiate,
    filled,
    load,
    log_sum_exp,
    own_rows,
    result,
    sbuf,
    scale_and_add,
    shift_to_max,
)

CHUNK = 4096


@nki.jit
def forward(logits: Tile, targets: Tile) -> tuple:
    """Each token's log-sum-exp, and the logit of its target or 0; fp32 `[tokens, 1]` both."""
    tokens, vocabulary = logits.shape
    log_sums, picked = result((tokens, 1), nl.float32), result((tokens, 1), nl.float32)
    places = _places(min(CHUNK, vocabulary))
    for top in own_rows(tokens):
        rows = min(ROWS, tokens - top)
        own_targets = load(targets[top : top + rows, :])
        shift, sums, found = filled((rows, 1), -MASKED / 2), filled((rows, 1), 0.0), filled((rows, 1), 0.0)
        for left in range(0, vocabulary, CHUNK):
            size = min(CHUNK, vocabulary - left)
            tile, spare, here = load(logits[top : top + rows, left : left + size]), sbuf((rows, size)), sbuf((rows, 1))
            exponentiate(spare, tile, shift, sums, shift_to_max(tile, shift))
            nisa.scalar_tensor_tensor(
                dst=spare,
                data=places[0:rows, 0:size],
                op0=nl.equal,
                operand0=_moved(own_targets, left),
                op1=nl.multiply,
                operand1=tile,
            )
            nisa.tensor_reduce(dst=here, op=nl.add, data=spare, axis=(1,))
            nisa.tensor_tensor(dst=found, data1=found, data2=here, op=nl.add)
        # A piece that is all padding has the sum 0, which is outside the log's range.
        nisa.tensor_scalar(dst=sums, data=sums, op0=nl.maximum, operand0=0.5)
        nisa.dma_copy(dst=log_sums[top : top + rows, :], src=log_sum_exp(sums, shift))
        nisa.dma_copy(dst=picked[top : top + rows, :], src=found)
    return log_sums, picked


@nki.jit
def backward(logits: Tile, targets: Tile, log_sums: Tile, weights: Tile) -> Tile:
    """The logits' gradient. `weights`, fp32 `[tokens, 2]`, are those of each token's log-sum-exp and picked logit."""
    tokens, vocabulary = logits.shape
    d_logits, places = result(logits.shape, logits.dtype), _places(min(CHUNK, vocabulary))
    for top in own_rows(tokens):
        rows = min(ROWS, tokens - top)
        own_targets, own_weights = load(targets[top : top + rows, :]), load(weights[top : top + rows, :])
        shift = load(log_sums[top : top + rows, :])
        nisa.tensor_scalar(dst=shift, data=shift, op0=nl.multiply, operand0=-1.0)
        for left in range(0, vocabulary, CHUNK):
            size = min(CHUNK, vocabulary - left)
            tile = load(logits[top : top + rows, left : left + size])
            softmax, at_target, done = sbuf((rows, size)), sbuf((rows, size)), sbuf((rows, size), logits.dtype)
            nisa.activation(dst=softmax, op=nl.exp, data=tile, bias=shift)
            nisa.tensor_scalar(
                dst=at_target,
                data=places[0:rows, 0:size],
                op0=nl.equal,
                operand0=_moved(own_targets, left),
                op1=nl.multiply,
                operand1=own_weights[:, 1:2],
            )
            scale_and_add(done, softmax, own_weights[:, 0:1], at_target)
            nisa.dma_copy(dst=d_logits[top : top + rows, left : left + size], src=done)
    return d_logits


def _places(size: int) -> Tile:
    """`[128, size]`: each column's index."""
    places = sbuf((ROWS, size))
    nisa.iota(dst=places, pattern=[[1, size]])
    return places


def _moved(targets: Tile, left: int) -> Tile:
    """The targets as indices into the chunk that starts at `left`."""
    moved = sbuf(targets.shape)
    nisa.tensor_scalar(dst=moved, data=targets, op0=nl.subtract, operand0=float(left))
    return moved
