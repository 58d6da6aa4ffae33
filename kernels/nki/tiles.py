"""Making and moving tiles."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

Tile = Any  # `nl.NkiTensor`, a name that not every release has.

ROWS = 128  # Partitions.
BANK = 512  # The fp32 values of one partition in one PSUM bank, and so the most columns of a product.
QUADRANT = 32  # Partitions that the vector engine can shuffle among.
MASKED = -1e30  # Finite, so that no subtraction can give NaN.


def sbuf(shape: tuple, dtype: Any = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def psum(shape: tuple, dtype: Any = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.psum)


def result(shape: tuple, dtype: Any) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def filled(shape: tuple, value: float) -> Tile:
    tile = sbuf(shape)
    nisa.memset(dst=tile, value=value)
    return tile


def load(source: Tile) -> Tile:
    tile = sbuf(source.shape, source.dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def load_to_all_rows(source: Tile) -> Tile:
    """`[1, width]` in HBM as `[128, width]`. It is read once, and spread on the chip."""
    row = load(source)
    tile = sbuf((ROWS, source.shape[1]), source.dtype)
    for top in range(0, ROWS, QUADRANT):
        nisa.nc_stream_shuffle(dst=tile[top : top + QUADRANT, :], src=row, shuffle_mask=[0] * QUADRANT)
    return tile


def every(start: int, stop: int, step: int) -> list:
    """A range as a list. AWS documents ranges only at the head of a loop."""
    found = []
    for value in range(start, stop, step):
        found.append(value)
    return found


def own_rows(rows: int) -> list:
    """The first row of each of this core's tiles. Cores take turns."""
    return every(nl.program_id(0) * ROWS, rows, nl.num_programs(0) * ROWS)


def shift_to_max(scores: Tile, shift: Tile) -> Tile:
    """One step of a running softmax. `shift` `[rows, 1]` is minus the largest score so far, and takes in `scores`.

    Returns the factor `[rows, 1]` by which the sums made under the old shift must shrink.
    """
    found, factor = sbuf(shift.shape), sbuf(shift.shape)
    nisa.tensor_reduce(dst=found, op=nl.maximum, data=scores, axis=(1,), negate=True)
    nisa.tensor_tensor(dst=found, data1=found, data2=shift, op=nl.minimum)
    nisa.activation(dst=factor, op=nl.exp, data=shift, scale=-1.0, bias=found)
    nisa.tensor_copy(dst=shift, src=found)
    return factor


def exponentiate(weights: Tile, scores: Tile, shift: Tile, sums: Tile, factor: Tile) -> None:
    """`weights = exp(scores + shift)`, and `sums = sums * factor +` their sum along each row."""
    found = sbuf(shift.shape)
    nisa.activation(
        dst=weights,
        op=nl.exp,
        data=scores,
        bias=shift,
        reduce_op=nl.add,
        reduce_res=found,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    scale_and_add(sums, sums, factor, found)


def scale_and_add(dst: Tile, data: Tile, factor: Any, addend: Tile) -> None:
    """`dst = data * factor + addend`, where `factor` is a number or `[rows, 1]`."""
    nisa.scalar_tensor_tensor(dst=dst, data=data, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=addend)


def log_sum_exp(sums: Tile, shift: Tile) -> Tile:
    found = sbuf(sums.shape)
    nisa.activation(dst=found, op=nl.log, data=sums)
    nisa.tensor_tensor(dst=found, data1=found, data2=shift, op=nl.subtract)
    return found


def identity(dtype: Any) -> Tile:
    """What `transposed` needs."""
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


def transposed(tile: Tile, eye: Tile) -> Tile:
    """`[rows, blocks, columns] -> [columns, blocks, rows]`, both at most 128. `eye` is `identity(tile.dtype)`."""
    rows, blocks, columns = tile.shape
    found = sbuf((columns, blocks, rows), tile.dtype)
    if nisa.get_nc_version() >= nisa.nc_version.gen3:
        # The DMA engines can do it there, which leaves the tensor engine to the products.
        nisa.dma_transpose(dst=found, src=tile)
        return found
    # Spelt out as the product that it is: AWS's documentation and its library differ on the type that
    # `nc_transpose` writes to PSUM on trn1.
    for first in range(0, blocks, BANK // ROWS):
        count = min(BANK // ROWS, blocks - first)
        staged = psum((columns, count, rows))
        for at in range(count):
            nisa.nc_matmul(
                dst=staged[:, at, :],
                stationary=tile[:, first + at, :],
                moving=eye[0:rows, 0:rows],
                is_moving_onezero=True,
                is_transpose=True,
                accumulate=False,
            )
        nisa.tensor_copy(dst=found[:, first : first + count, :], src=staged)
    return found
