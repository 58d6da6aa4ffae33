"""Reads a stored model's matrices as NF4 holds them, one layer's or one expert's matrix at a time."""

from collections.abc import Callable, Container

import numpy as np

from maxtrn.layers import nf4
from maxtrn.models.quantising import CODES, INPUTS_PER_ROW, SCALES, matrix_of

_Index = tuple[slice, ...]
_Reader = Callable[[str, _Index], np.ndarray]


def read_part(read: _Reader, name: str, index: _Index) -> np.ndarray:
    """Returns the part `index` of `name`, the codes or the scales of a matrix whose plain values `read` reads."""
    matrix = matrix_of(name)
    ending = name.removeprefix(matrix)
    quantise = nf4.codes_of if ending == CODES else nf4.scales_of
    return _by_whole_blocks(lambda blocks: quantise(read(matrix, blocks), np), index, INPUTS_PER_ROW[ending])


def read_rounded(read: _Reader, stored: Container[str], name: str, index: _Index) -> np.ndarray:
    """Returns the part `index` of the matrix `name` in fp32, with the values that it has in NF4.

    `read` reads the arrays `stored`. They have the plain matrix, or if a run made it at random, its two parts.
    """

    def rounded(blocks: _Index) -> np.ndarray:
        if name in stored:
            values = read(name, blocks)
            codes = nf4.codes_of(values, np)
            scales = nf4.scales_of(values, np)
        else:
            codes, scales = (read(name + end, _in_rows(blocks, INPUTS_PER_ROW[end])) for end in (CODES, SCALES))
        return nf4.levels_of(codes, np) * np.repeat(scales, nf4.BLOCK, -2)

    return _by_whole_blocks(rounded, index, 1)


def _in_rows(index: _Index, inputs_per_row: int) -> _Index:
    """Returns `index`, which is into a matrix, as an index into an array with a row for several of its inputs."""
    *leading, inputs, outputs = index
    return *leading, slice(inputs.start // inputs_per_row, inputs.stop // inputs_per_row), outputs


def _by_whole_blocks(compute: Callable[[_Index], np.ndarray], index: _Index, inputs_per_row: int) -> np.ndarray:
    """Returns the part `index` of an array that `compute` makes from whole blocks of a matrix, given their index.

    A shard may begin or end inside a block, whose scale depends on the rest of it too.
    """
    *leading, rows, outputs = index
    rows_per_block = nf4.BLOCK // inputs_per_row
    first_block, skipped = divmod(rows.start, rows_per_block)
    inputs = slice(first_block * nf4.BLOCK, -(-rows.stop // rows_per_block) * nf4.BLOCK)
    shape = [axis.stop - axis.start for axis in index]
    result = None
    for at in np.ndindex(*shape[:-2]):
        one = [slice(axis.start + place, axis.start + place + 1) for axis, place in zip(leading, at, strict=True)]
        values = compute((*one, inputs, outputs))
        if result is None:
            result = np.empty(shape, values.dtype)
        result[at] = values.reshape(-1, shape[-1])[skipped : skipped + shape[-2]]
    assert result is not None
    return result
