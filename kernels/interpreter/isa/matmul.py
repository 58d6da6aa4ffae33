"""The tensor engine: matrix products, which accumulate in PSUM, and transposes."""

from collections.abc import Sequence

import numpy as np
from maxtrn.kernels.interpreter.chips import BANK_BYTES, PARTITIONS, PSUM_BYTES
from maxtrn.kernels.interpreter.constants import PSUM, SBUF, TRN1, TRN2, TRN3, Engine, MatmulPerfMode
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, FP8, ITEMSIZE, fp32
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import Values, compute, contents, has_mark, read, resolve_index, write
from maxtrn.kernels.interpreter.shapes import span
from maxtrn.kernels.interpreter.storage import SUMMED, WRITTEN, ZEROED
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_WIDE = ("float32", "tfloat32")


def transposed_type(core: Core, dtype: str) -> str:
    """Return the type that a transpose writes. trn1 has no transpose mode, and its ordinary matmul writes only fp32."""
    return "float32" if core.version is TRN1 else dtype


def _check_types(core: Core, dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, transposing: bool) -> None:
    checks.dtype(core, "stationary", stationary, FLOATS)
    checks.dtype(core, "moving", moving, FLOATS)
    pair = (stationary.dtype, moving.dtype)
    if (pair[0] in _WIDE) != (pair[1] in _WIDE) or ("float8_e4m3" in pair and "float8_e4m3fn" in pair):
        raise core.error(f"{pair[0]} cannot be multiplied with {pair[1]}. Cast one operand to the other's type.")
    if "float8_e4m3fn" in pair:
        core.require(TRN3, "float8_e4m3fn", "Use nl.float8_e4m3.")
    if transposing:
        checks.dtype(core, f"dst of a transpose on {core.chip.name}", dst, (transposed_type(core, pair[0]),))
    elif dst.dtype != "float32":
        allowed = ("float32", "bfloat16") if core.version is TRN3 else ("float32",)
        checks.dtype(core, f"dst on {core.chip.name}", dst, allowed)


def _check_bank(core: Core, dst: NkiTensor) -> None:
    if core.version is TRN3 or (dst.storage.row_bytes <= BANK_BYTES and not dst.storage.address):
        return
    base = (dst.storage.address or (0, 0))[1]
    itemsize = ITEMSIZE[dst.dtype]
    low, high = span(dst.offset % dst.strides[0], dst.shape[1:], dst.strides[1:])
    if (base + low * itemsize) // BANK_BYTES != (base + high * itemsize) // BANK_BYTES:
        raise core.error(f"dst crosses the edge of a PSUM bank. Keep it within one run of {BANK_BYTES} bytes.")


def array_tile(core: Core, position: Sequence[int] | None, size: Sequence[int] | None) -> tuple[int, int]:
    """Return the rows and columns of the systolic array that the product may use."""
    if not position and not size:
        return PARTITIONS, PARTITIONS
    sides = (64, 128) if core.version is TRN1 else (32, 64, 128)
    if not (position and size and len(position) == len(size) == 2) or any(
        side not in sides or start not in range(0, PARTITIONS, side) for start, side in zip(position, size, strict=True)
    ):
        raise core.error(
            f"tile_position {position} and tile_size {size} name no part of the array. "
            f"Give both, with sides from {sides} and starts that are multiples of them."
        )
    return size[0], size[1]


def accumulated_value(core: Core, dst: NkiTensor, accumulate: bool | None) -> Values:
    """Return what the product is added to: 0, or the sum that `dst` already holds."""
    if (accumulate is not None and not accumulate) or not core.executions:
        return 0
    dst = resolve_index(core, dst) or dst
    addable = has_mark(dst, WRITTEN if core.version is TRN3 else SUMMED)
    if addable is None:
        return 0
    if addable is not True and not np.all(addable):
        written = has_mark(dst, WRITTEN)
        if accumulate and not np.all(written):
            raise core.error("accumulate=True adds onto unwritten PSUM. Start the sum with accumulate=False.")
        # Left to itself the first matmul overwrites, which after a memset of zero gives the sum that was meant.
        if accumulate or np.any(written & ~np.asarray(addable | has_mark(dst, ZEROED))):
            raise core.error(
                f"{core.chip.name} cannot add onto PSUM that another engine wrote. Start the sum with accumulate=False."
            )
    if core.dry or addable is False:
        return 0
    return np.where(addable, fp32(contents(dst)), 0).reshape(dst.shape[0], -1)


def _transposed(core: Core, values: np.ndarray) -> np.ndarray:
    if core.version is TRN1 and not np.isfinite(fp32(values)).all():
        raise core.error("trn1 transposes by multiplying, which spreads NaN and Inf. Use finite values in their place.")
    return values.reshape(len(values), -1).T


@instruction()
def nc_matmul(
    core: Core,
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Sequence[int] = (),
    tile_size: Sequence[int] = (),
    perf_mode: MatmulPerfMode = MatmulPerfMode.none,
) -> None:
    """Compute `dst [M, N] = stationary [K, M].T @ moving [K, N]`."""
    checks.tile(core, "stationary", stationary, (SBUF,))
    checks.tile(core, "moving", moving, (SBUF,))
    checks.tile(core, "dst", dst, (PSUM,))
    _check_types(core, dst, stationary, moving, is_transpose)
    height, width = array_tile(core, tile_position, tile_size)
    k = stationary.shape[0]
    if moving.shape[0] != k:
        raise core.error(f"stationary is {stationary} and moving is {moving}. Put the shared axis first in both.")
    checks.in_range(core, "the contraction size", k, height)
    if perf_mode is not MatmulPerfMode.none:
        checks.choice(core, "matmul_perf_mode", perf_mode, list(MatmulPerfMode))
        core.require(TRN2, "double_row")
        for operand in (stationary, moving):
            checks.dtype(core, "each operand of double_row", operand, FP8)
            if operand.shape[1] != 2 or width != PARTITIONS:
                raise core.error(f"double_row cannot take {operand}. Use [K, 2, n] tiles and no column tiling.")
        k *= 2
    m = stationary.size // k
    n = moving.size // k
    checks.in_range(core, "the free size of stationary", m, width)
    checks.in_range(
        core, "the free size of moving", n, PSUM_BYTES // ITEMSIZE[dst.dtype] if core.version is TRN3 else 512
    )
    checks.tile_of_size(core, "dst", dst, m, n)
    _check_bank(core, dst)
    left = read(core, stationary)
    right = read(core, moving)
    total = accumulated_value(core, dst, False if is_transpose and accumulate is None else accumulate)
    if not core.dry:
        left = fp32(left).reshape(k, m)
        right = fp32(right).reshape(k, n)
        for hinted, values in ((is_stationary_onezero, left), (is_moving_onezero, right)):
            if hinted and not np.isin(values, (0, 1)).all():
                raise core.error("an operand declared onezero holds other values. Drop the hint.")
        exact = is_transpose and np.array_equal(right, np.eye(k))
        total = total + (_transposed(core, left) if exact else left.T @ right)
    write(core, dst, total, SUMMED)
    dtype = "float32" if moving.dtype == "float32" else stationary.dtype
    costs.matmul(core, dtype, m, n, is_transpose, is_tiled=min(height, width) < PARTITIONS)
    if is_transpose:
        core.transpose_flops += 2 * k * m * n * core.executions
    else:
        core.matmul_flops += 2 * k * m * n * core.executions


@instruction()
def nc_transpose(core: Core, dst: NkiTensor, data: NkiTensor, engine: Engine = Engine.unknown) -> None:
    checks.tile(core, "data", data)
    height = data.shape[0]
    width = checks.free_size(data)
    checks.in_range(core, "the free size of data", width, PARTITIONS)
    checks.tile_of_size(core, "dst", dst, width, height)
    checks.engine(core, engine, (Engine.tensor, Engine.vector))
    if engine is Engine.vector or (engine is Engine.unknown and dst.buffer is SBUF):
        if max(height, width) > 32:
            raise core.error(f"the vector engine transposes 32 by 32 at most, not {data}. Go from SBUF to a PSUM dst.")
        checks.dtype(core, "dst", dst, (data.dtype,))
        compute(core, dst, np.transpose, data, raw=True)
        costs.charge(core, formulas.VECTOR, data)
        return
    checks.tile(core, "data of a transpose on the tensor engine", data, (SBUF,))
    checks.tile(core, "dst of a transpose on the tensor engine", dst, (PSUM,))
    checks.dtype(core, f"dst on {core.chip.name}", dst, (transposed_type(core, data.dtype),))
    _check_bank(core, dst)
    values = read(core, data)
    write(core, dst, None if core.dry else _transposed(core, values), SUMMED)
    costs.matmul(core, data.dtype, width, height, is_transpose=True)
    core.transpose_flops += 2 * height * width * height * core.executions
