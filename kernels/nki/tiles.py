"""Making and moving tiles."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

# Not every release of NKI has names for these types.
Tile = Any  # A tensor, on chip or in HBM.
DType = Any  # An element type, such as `nl.float32`.
Operator = Any  # What an instruction computes, such as `nl.square`.

ROWS = 128  # The partitions, and so the most rows of a tile.
BANK = 512  # The fp32 values of one partition in one PSUM bank, and so the most columns of a product.
MASKED = -1e30  # Finite, so that no subtraction can give NaN.


def is_trn1() -> bool:
    return nisa.get_nc_version() < nisa.nc_version.gen3


def sbuf(shape: tuple, dtype: DType = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def psum(shape: tuple, dtype: DType = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.psum)


def hbm_output(shape: tuple, dtype: DType) -> Tile:
    """Allocate a tensor that the kernel can return."""
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def filled(shape: tuple, value: float, dtype: DType = nl.float32) -> Tile:
    tile = sbuf(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def load(source: Tile) -> Tile:
    """Copy a view of HBM to a new tile in SBUF."""
    tile = sbuf(source.shape, source.dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def ceil_div(size: int, piece: int) -> int:
    return (size + piece - 1) // piece


def range_list(start: int, stop: int, step: int) -> list:
    """Return a range as a list. AWS documents ranges only at the head of a loop."""
    out = []
    for value in range(start, stop, step):
        out.append(value)
    return out


def rows_of_this_core(rows: int, step: int = ROWS) -> list:
    """Return the first row of each block of `step` rows that this core handles. The cores take the blocks in turn."""
    return range_list(nl.program_id(0) * step, rows, nl.num_programs(0) * step)


def log_sum_exp(sums: Tile, shift: Tile) -> Tile:
    """Return the log-sum-exp of some `x`, given the `sums` of `exp(x + shift)`."""
    out = sbuf(sums.shape)
    nisa.activation(dst=out, op=nl.log, data=sums)
    nisa.tensor_tensor(dst=out, data1=out, data2=shift, op=nl.subtract)
    return out


def identity(dtype: DType) -> Tile:
    """Make the 128 x 128 identity matrix, by which the tensor engine multiplies to transpose."""
    tile = sbuf((ROWS, ROWS), dtype)
    nisa.affine_select(
        dst=tile,
        pattern=[[-1, ROWS]],
        channel_multiplier=1,
        on_true_tile=filled((ROWS, ROWS), 1.0),
        on_false_value=0.0,
        cmp_op=nl.equal,
    )
    return tile


def transposed(tile: Tile, eye: Tile, on_tensor_engine: bool = False) -> Tile:
    """Transpose `[rows, blocks, columns]` to `[columns, blocks, rows]`. Rows and columns are at most 128.

    `eye` is `identity(tile.dtype)`. By default the DMA engines transpose, which leaves the tensor engine free for
    products. On a trn1 they cannot.
    """
    rows, blocks, columns = tile.shape
    out = sbuf((columns, blocks, rows), tile.dtype)
    if not (on_tensor_engine or is_trn1()):
        nisa.dma_transpose(dst=out, src=tile)
        return out
    # Spelt out as the product that it is: AWS's documentation and its library differ on the type that
    # `nc_transpose` writes to PSUM on trn1.
    for first in range(0, blocks, BANK // ROWS):
        count = min(BANK // ROWS, blocks - first)
        staged = psum((columns, count, rows), nl.float32 if is_trn1() else tile.dtype)
        for index in range(count):
            nisa.nc_matmul(
                dst=staged[:, index, :],
                stationary=tile[:, first + index, :],
                moving=eye[0:rows, 0:rows],
                is_moving_onezero=True,
                is_transpose=True,
                accumulate=False,
            )
        # A copy on the scalar engine, since the vector engine is the busier.
        nisa.activation(dst=out[:, first : first + count, :], op=nl.copy, data=staged)
    return out
