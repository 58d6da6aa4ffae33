"""trn3's microscaling (MX) formats. A group of 8 partitions by 4 packed values shares one power-of-two scale."""

from collections.abc import Collection, Sequence

import ml_dtypes
import numpy as np
from maxtrn.kernels.interpreter.chips import PARTITIONS, PSUM_BYTES
from maxtrn.kernels.interpreter.constants import PSUM, SBUF, TRN3
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE, NUMPY, PACKED, fp32
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.matmul import accumulated_value, array_tile
from maxtrn.kernels.interpreter.memory import Values, read, read_rows, write
from maxtrn.kernels.interpreter.storage import SUMMED
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_QUADRANT = 32
_GROUP_ROWS = 8
_LANES = 4
_SCALE_ROWS = _QUADRANT // _GROUP_ROWS  # In each quadrant.
_BIAS = 127  # A scale's byte is its exponent plus this.
_LARGEST_EXPONENTS = {"float8_e4m3fn_x4": 8, "float8_e5m2_x4": 15}


def _check_data(core: Core, role: str, tile: NkiTensor, dtypes: Collection[str]) -> None:
    checks.tile(core, role, tile, (SBUF,), takes_packed=True)
    checks.dtype(core, role, tile, dtypes)
    if tile.shape[0] % _QUADRANT:
        raise core.error(f"{role} is {tile}, but must have a multiple of {_QUADRANT} partitions. Pad it with zeros.")


def _scale_rows(core: Core, role: str, scale: NkiTensor, data: NkiTensor) -> list[NkiTensor]:
    """Returns the four partitions of `scale` that serve each quadrant of the packed tile `data`."""
    checks.tensor(core, role, scale, (SBUF,))
    checks.dtype(core, role, scale, ("float8_e8m0fnu", "uint8"))
    least = data.shape[0] - _QUADRANT + _SCALE_ROWS
    columns = checks.free_size(data)
    if scale.shape[0] < least or checks.free_size(scale) != columns:
        raise core.error(
            f"{role} is {scale}, but each quadrant of {data} has its scales in {_SCALE_ROWS} of its own partitions. "
            f"Give it at least {least} partitions of {columns} elements."
        )
    if (offset := checks.first_partition(scale) - checks.first_partition(data)) not in (0, 4, 8, 12):
        raise core.error(f"{role} starts {offset} partitions after its data. Start it 0, 4, 8 or 12 after.")
    return [scale[top : top + _SCALE_ROWS].view("uint8") for top in range(0, data.shape[0], _QUADRANT)]


def _element_type(dtype: str) -> type:
    return getattr(ml_dtypes, dtype.removesuffix("_x4"))


@instruction(since=TRN3)
def quantize_mx(core: Core, dst: NkiTensor, src: NkiTensor, dst_scale: NkiTensor) -> None:
    _check_data(core, "src", src, ("bfloat16", "float16"))
    _check_data(core, "dst", dst, _LARGEST_EXPONENTS)
    if dst.shape[0] != src.shape[0] or _LANES * dst.size != src.size:
        raise core.error(f"dst is {dst} and src is {src}. Give dst the same partitions and a quarter of the elements.")
    quadrants = _scale_rows(core, "dst_scale", dst_scale, dst)
    values = read_rows(core, src)
    packed: Values = None
    scales: Values = [None] * len(quadrants)
    if not core.dry:
        if not np.isfinite(values).all():
            raise core.error("src holds NaN or Inf, for which AWS documents no scale. Clamp it first.")
        groups = values.reshape(-1, _GROUP_ROWS, checks.free_size(dst), _LANES)
        peaks = np.abs(groups).max((1, 3), keepdims=True)
        # AWS's scale is twice that of the OCP's sample algorithm, so that rounding never saturates.
        exponents = np.frexp(peaks)[1] - _LARGEST_EXPONENTS[dst.dtype]
        exponents = np.where(peaks > 0, np.maximum(exponents, -_BIAS), -_BIAS)
        packed = np.ldexp(groups, -exponents).astype(_element_type(dst.dtype)).view(NUMPY[dst.dtype])
        scales = (exponents + _BIAS).astype(np.uint8).reshape(len(quadrants), _SCALE_ROWS, -1)
    write(core, dst, packed)
    for quadrant, own_scales in zip(quadrants, scales, strict=True):
        write(core, quadrant, own_scales)
    costs.charge(core, formulas.VECTOR_FOUR_A_CYCLE, src)


def _dequantized(core: Core, role: str, data: NkiTensor, scale: NkiTensor) -> Values:
    """fp32 `[4 * partitions, elements]`, or None in a dry run."""
    scales = [read(core, quadrant) for quadrant in _scale_rows(core, f"{role}_scale", scale, data)]
    packed = read(core, data)
    if core.dry:
        return None
    codes = np.ascontiguousarray(packed).view(np.uint8)
    if data.dtype == "float4_e2m1fn_x4":
        codes = np.stack([codes & 0xF, codes >> 4], -1)
    values = fp32(codes.view(_element_type(data.dtype))).reshape(data.shape[0], -1, _LANES)
    factors = fp32(np.concatenate(scales).view(ml_dtypes.float8_e8m0fnu)).reshape(-1, values.shape[1], 1)
    return (values * factors.repeat(_GROUP_ROWS, 0)).swapaxes(1, 2).reshape(-1, values.shape[1])


@instruction(since=TRN3)
def nc_matmul_mx(
    core: Core,
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    stationary_scale: NkiTensor,
    moving_scale: NkiTensor,
    tile_position: Sequence[int] | None = None,
    tile_size: Sequence[int] | None = None,
    accumulate: bool | None = None,
) -> None:
    """dst [M, N] = stationary [K, M].T @ moving [K, N], which also sums over the four values in each element."""
    _check_data(core, "stationary", stationary, PACKED)
    _check_data(core, "moving", moving, PACKED)
    k = stationary.shape[0]
    m = checks.free_size(stationary)
    n = checks.free_size(moving)
    if moving.shape[0] != k or m % 2:
        raise core.error(
            f"stationary is {stationary} and moving is {moving}. "
            "Give both the same partitions, and stationary an even free size."
        )
    height, width = array_tile(core, tile_position, tile_size)
    if width != PARTITIONS:
        raise core.error(f"an MX product takes all the array's columns, not {width}. Make tile_size (rows, 128).")
    checks.in_range(core, "the number of partitions", k, height)
    checks.in_range(core, "the free size of stationary", m, width)
    checks.tile_of_size(core, "dst", dst, m, n, (PSUM,))
    checks.dtype(core, "dst", dst, ("float32", "bfloat16"))
    checks.in_range(core, "the free size of moving", n, PSUM_BYTES // ITEMSIZE[dst.dtype])
    left = _dequantized(core, "stationary", stationary, stationary_scale)
    right = _dequantized(core, "moving", moving, moving_scale)
    total = accumulated_value(core, dst, accumulate)
    write(core, dst, None if core.dry else total + left.T @ right, SUMMED)
    core.matmul_flops += 2 * _LANES * k * m * n * core.executions
    costs.matmul(core, stationary.dtype, m, n, is_transpose=False, is_tiled=height < PARTITIONS)
