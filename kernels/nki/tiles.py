"""Making and moving tiles."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

Tile = Any  # `nl.NkiTensor`, a name that not every release has.

ROWS = 128  # Partitions.
BANK = 512  # The fp32 values of one partition in one PSUM bank, and so the most columns of a product.
MASKED = -1e30  # Finite, so that no subtraction can give NaN.


def is_trn1() -> bool:
    return nisa.get_nc_version() < nisa.nc_version.gen3


def sbuf(shape: tuple, dtype: Any = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def psum(shape: tuple, dtype: Any = nl.float32) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.psum)


def result(shape: tuple, dtype: Any) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def filled(shape: tuple, value: float, dtype: Any = nl.float32) -> Tile:
    tile = sbuf(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def load(source: Tile) -> Tile:
    tile = sbuf(source.shape, source.dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def pieces(size: int, piece: int) -> int:
    """How many of `piece` it takes to cover `size`."""
    return (size + piece - 1) // piece


def every(start: int, stop: int, step: int) -> list:
    """A range as a list. AWS documents ranges only at the head of a loop."""
    found = []
    for value in range(start, stop, step):
        found.append(value)
    return found


def own_rows(rows: int, step: int = ROWS) -> list:
    """The first row of each of this core's runs of `step` rows. Cores take turns."""
    return every(nl.program_id(0) * step, rows, nl.num_programs(0) * step)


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


def transposed(tile: Tile, eye: Tile, on_tensor_engine: bool = False) -> Tile:
    """`[rows, blocks, columns] -> [columns, blocks, rows]`, both at most 128. `eye` is `identity(tile.dtype)`.

    The DMA engines do it unless told otherwise, which leaves the tensor engine to the products. trn1's cannot.
    """
    rows, blocks, columns = tile.shape
    found = sbuf((columns, blocks, rows), tile.dtype)
    if not (on_tensor_engine or is_trn1()):
        nisa.dma_transpose(dst=found, src=tile)
        return found
    # Spelt out as the product that it is: AWS's documentation and its library differ on the type that
    # `nc_transpose` writes to PSUM on trn1.
    for first in range(0, blocks, BANK // ROWS):
        count = min(BANK // ROWS, blocks - first)
        staged = psum((columns, count, rows), nl.float32 if is_trn1() else tile.dtype)
        for at in range(count):
            nisa.nc_matmul(
                dst=staged[:, at, :],
                stationary=tile[:, first + at, :],
                moving=eye[0:rows, 0:rows],
                is_moving_onezero=True,
                is_transpose=True,
                accumulate=False,
            )
        # A copy on the scalar engine, since the vector engine is the busier.
        nisa.activation(dst=found[:, first : first + count, :], op=nl.copy, data=staged)
    return found
