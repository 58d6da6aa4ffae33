"""RMSNorm of `x` `[rows, width]` with the fp32 `scale` `[1, width]`. A tile is 128 whole rows."""

import nki
import nki.isa as nisa
import nki.language as nl

from maxtrn.kernels.nki.tiles import (
    ROWS,
    Tile,
    filled,
    load,
    load_to_all_rows,
    own_rows,
    result,
    sbuf,
    scale_and_add,
)

CHUNK = 2048  # Columns that are widened to fp32 at once.


@nki.jit
def forward(x: Tile, scale: Tile, eps: float) -> Tile:
    out, scales = result(x.shape, x.dtype), load_to_all_rows(scale)
    for top in own_rows(x.shape[0]):
        rows = min(ROWS, x.shape[0] - top)
        tile, done = load(x[top : top + rows, :]), sbuf((rows, x.shape[1]), x.dtype)
        _scale_both_ways(done, tile, _inverse_rms(tile, eps), scales[0:rows, :])
        nisa.dma_copy(dst=out[top : top + rows, :], src=done)
    return out


@nki.jit
def backward(x: Tile, scale: Tile, d_out: Tile, eps: float) -> tuple:
    """dx, and each core's part of the scale's gradient, fp32 `[cores, width]`."""
    width = x.shape[1]
    dx, d_scale = result(x.shape, x.dtype), result((nl.num_programs(0), width), nl.float32)
    scales, sums = load_to_all_rows(scale), filled((ROWS, width), 0.0)
    chunks = (width + CHUNK - 1) // CHUNK
    for top in own_rows(x.shape[0]):
        rows = min(ROWS, x.shape[0] - top)
        tile, d_tile = load(x[top : top + rows, :]), load(d_out[top : top + rows, :])
        inverse, dots = _inverse_rms(tile, eps), sbuf((rows, chunks))
        for at in range(chunks):
            left, size = at * CHUNK, min(CHUNK, width - at * CHUNK)
            # `d_out` times the normalised input is the scale's gradient, and with the scale, what dx loses.
            both, own_sums = sbuf((rows, size)), sums[0:rows, left : left + size]
            _scale_both_ways(both, tile[:, left : left + size], inverse, d_tile[:, left : left + size])
            nisa.tensor_tensor(dst=own_sums, data1=own_sums, data2=both, op=nl.add)
            nisa.tensor_tensor(dst=both, data1=both, data2=scales[0:rows, left : left + size], op=nl.multiply)
            nisa.tensor_reduce(dst=dots[:, at : at + 1], op=nl.add, data=both, axis=(1,))
        # dx = d_out * scale * inverse - x * inverse ** 2 * mean(dots)
        pull = sbuf((rows, 1))
        nisa.tensor_reduce(dst=pull, op=nl.add, data=dots, axis=(1,))
        nisa.tensor_scalar(
            dst=pull, data=pull, op0=nl.multiply, operand0=inverse, op1=nl.multiply, operand1=-1.0 / width
        )
        nisa.tensor_tensor(dst=pull, data1=pull, data2=inverse, op=nl.multiply)
        for left in range(0, width, CHUNK):
            size = min(CHUNK, width - left)
            direct, done = sbuf((rows, size)), sbuf((rows, size), x.dtype)
            _scale_both_ways(direct, d_tile[:, left : left + size], inverse, scales[0:rows, left : left + size])
            scale_and_add(done, tile[:, left : left + size], pull, direct)
            nisa.dma_copy(dst=dx[top : top + rows, left : left + size], src=done)
    total, core = sbuf((1, width)), nl.program_id(0)
    nisa.tensor_partition_reduce(dst=total, op=nl.add, data=sums)
    nisa.dma_copy(dst=d_scale[core : core + 1, :], src=total)
    return dx, d_scale


def _scale_both_ways(dst: Tile, data: Tile, by_row: Tile, by_element: Tile) -> None:
    nisa.scalar_tensor_tensor(
        dst=dst, data=data, op0=nl.multiply, operand0=by_row, op1=nl.multiply, operand1=by_element
    )


def _inverse_rms(tile: Tile, eps: float) -> Tile:
    """`[rows, 1]`."""
    rows, width = tile.shape
    chunks = (width + CHUNK - 1) // CHUNK
    squares, inverse = sbuf((rows, chunks)), sbuf((rows, 1))
    for at in range(chunks):
        left, size = at * CHUNK, min(CHUNK, width - at * CHUNK)
        nisa.activation(
            dst=sbuf((rows, size)),
            op=nl.square,
            data=tile[:, left : left + size],
            reduce_op=nl.add,
            reduce_res=squares[:, at : at + 1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
    nisa.tensor_reduce(dst=inverse, op=nl.add, data=squares, axis=(1,))
    nisa.tensor_scalar(dst=inverse, data=inverse, op0=nl.multiply, operand0=1.0 / width, op1=nl.add, operand1=eps)
    nisa.activation(dst=inverse, op=nl.rsqrt, data=inverse)
    return inverse
