"""RMSNorm of `x` `[rows, width]` with the fp32 `scale` `[1, width]`. A tile is 128 whole rows."""

import nki
import nki.isa as nisa
import nki.language as nl
from maxtrn.kernels.nki.tiles import (
    BANK,
    ROWS,
    Operator,
    Tile,
    ceil_div,
    filled,
    hbm_output,
    load,
    psum,
    rows_of_this_core,
    sbuf,
)

CHUNK = 2048  # Columns that are widened to fp32 at once.


@nki.jit
def forward(x: Tile, scale: Tile, eps: float) -> Tile:
    out = hbm_output(x.shape, x.dtype)
    scales = load(scale.broadcast(0, ROWS))
    for top in rows_of_this_core(x.shape[0]):
        rows = min(ROWS, x.shape[0] - top)
        tile = load(x[top : top + rows, :])
        out_tile = sbuf((rows, x.shape[1]), x.dtype)
        inverse = _inverse_rms(tile, eps)
        nisa.scalar_tensor_tensor(
            dst=out_tile, data=tile, op0=nl.multiply, operand0=inverse, op1=nl.multiply, operand1=scales[0:rows, :]
        )
        nisa.dma_copy(dst=out[top : top + rows, :], src=out_tile)
    return out


@nki.jit
def backward(x: Tile, scale: Tile, d_out: Tile, eps: float) -> tuple:
    """Return dx, and each core's part of the scale's gradient as fp32 `[cores, width]`.

    With `inverse` the reciprocal of a row's root mean square:

        d_scale = the sum over rows of d_out * x * inverse
        dx = d_out * inverse * scale - x * inverse ** 3 * mean(d_out * x * scale)

    The terms of the sum and of the mean are rounded to x's type, as a matrix product's operands are, and added in fp32.
    """
    width = x.shape[1]
    dx = hbm_output(x.shape, x.dtype)
    d_scale = hbm_output((nl.num_programs(0), width), nl.float32)
    scales = load(scale.broadcast(0, ROWS))
    narrow_scales = scales
    if x.dtype != nl.float32:
        narrow_scales = sbuf(scales.shape, x.dtype)
        nisa.tensor_copy(dst=narrow_scales, src=scales)
    sums = filled((ceil_div(width, BANK), min(BANK, width)), 0.0)
    for top in rows_of_this_core(x.shape[0]):
        rows = min(ROWS, x.shape[0] - top)
        tile = load(x[top : top + rows, :])
        d_tile = load(d_out[top : top + rows, :])
        inverse = _inverse_rms(tile, eps)
        terms = sbuf((rows, width), x.dtype)
        nisa.tensor_tensor(dst=terms, data1=d_tile, data2=tile, op=nl.multiply)
        _add_weighted_rows(sums, terms, inverse)
        nisa.tensor_tensor(dst=terms, data1=terms, data2=narrow_scales[0:rows, :], op=nl.multiply)
        correction = _row_sums(terms, nl.copy)
        nisa.tensor_scalar(
            dst=correction, data=correction, op0=nl.multiply, operand0=inverse, op1=nl.multiply, operand1=inverse
        )
        nisa.tensor_scalar(
            dst=correction, data=correction, op0=nl.multiply, operand0=inverse, op1=nl.multiply, operand1=-1 / width
        )
        out_tile = sbuf((rows, width), x.dtype)
        for left in range(0, width, BANK):
            right = min(left + BANK, width)
            direct = sbuf((rows, right - left))
            scaled = _scaled_in_psum(d_tile[:, left:right], inverse)
            nisa.tensor_tensor(dst=direct, data1=scaled, data2=scales[0:rows, left:right], op=nl.multiply)
            corrected = _scaled_in_psum(tile[:, left:right], correction)
            nisa.tensor_tensor(dst=out_tile[:, left:right], data1=corrected, data2=direct, op=nl.add)
        nisa.dma_copy(dst=dx[top : top + rows, :], src=out_tile)
    core = nl.program_id(0)
    for index in range(sums.shape[0]):
        size = min(BANK, width - index * BANK)
        nisa.dma_copy(
            dst=d_scale[core : core + 1, index * BANK : index * BANK + size], src=sums[index : index + 1, 0:size]
        )
    return dx, d_scale


def _scaled_in_psum(data: Tile, by_row: Tile) -> Tile:
    """Compute `data * by_row` in PSUM, on the scalar engine.

    The vector engine reads two inputs twice as fast if one is in PSUM.
    """
    found = psum(data.shape)
    nisa.activation(dst=found, op=nl.copy, data=data, scale=by_row)
    return found


def _add_weighted_rows(sums: Tile, tile: Tile, weights: Tile) -> None:
    """Add the rows of `tile`, each times its entry in `weights` `[rows, 1]`, to `sums`, which has 512 columns a row.

    The tensor engine does it. Each piece of `tile` is multiplied by a matrix that has the weights in one column and
    zeros in the others, which puts every piece's sum in its own row of a single PSUM bank.
    """
    rows, width = tile.shape
    count = sums.shape[0]
    band = filled((rows, 2 * count - 1), 0.0, tile.dtype)
    found = psum(sums.shape)
    nisa.tensor_copy(dst=band[:, count - 1 : count], src=weights)
    for index in range(count):
        size = min(BANK, width - index * BANK)
        nisa.nc_matmul(
            dst=found[:, 0:size],
            stationary=band[:, count - 1 - index : 2 * count - 1 - index],
            moving=tile[:, index * BANK : index * BANK + size],
            accumulate=index > 0,
        )
    nisa.tensor_tensor(dst=sums, data1=sums, data2=found, op=nl.add)


def _row_sums(tile: Tile, function: Operator) -> Tile:
    """Sum the activation `function` of each row on the scalar engine, giving fp32 `[rows, 1]`."""
    rows, width = tile.shape
    parts = sbuf((rows, ceil_div(width, CHUNK)))
    total = sbuf((rows, 1))
    for index in range(ceil_div(width, CHUNK)):
        left = index * CHUNK
        size = min(CHUNK, width - index * CHUNK)
        nisa.activation(
            dst=sbuf((rows, size)),
            op=function,
            data=tile[:, left : left + size],
            reduce_op=nl.add,
            reduce_res=parts[:, index : index + 1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
    nisa.tensor_reduce(dst=total, op=nl.add, data=parts, axis=(1,))
    return total


def _inverse_rms(tile: Tile, eps: float) -> Tile:
    """Return the reciprocal of each row's root mean square, as fp32 `[rows, 1]`."""
    inverse = _row_sums(tile, nl.square)
    share = 1.0 / tile.shape[1]
    nisa.tensor_scalar(dst=inverse, data=inverse, op0=nl.multiply, operand0=share, op1=nl.add, operand1=eps)
    nisa.activation(dst=inverse, op=nl.rsqrt, data=inverse)
    return inverse
