"""The functions of `nki.language` that make and move tensors, or describe the launch."""

import os
from typing import Any

import ml_dtypes
import numpy as np
from maxtrn.kernels.interpreter.allocation import holding, ndarray
from maxtrn.kernels.interpreter.constants import HBM, ON_CHIP, PSUM, SBUF, MemoryRegion
from maxtrn.kernels.interpreter.core import Core, current, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, NUMPY
from maxtrn.kernels.interpreter.errors import broken
from maxtrn.kernels.interpreter.isa import checks, random_numbers
from maxtrn.kernels.interpreter.isa.dma import count_transfer, dma_copy
from maxtrn.kernels.interpreter.isa.elementwise import fill, memset, tensor_copy
from maxtrn.kernels.interpreter.isa.matmul import nc_matmul, nc_transpose, transposed_type
from maxtrn.kernels.interpreter.isa.search import nc_n_gather
from maxtrn.kernels.interpreter.memory import compute, read, write
from maxtrn.kernels.interpreter.objects import DynamicSlice
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas


def operands(what: str, spaces: tuple[MemoryRegion, ...], **tensors: Any) -> Core:
    """Check the arguments of a wrapper under its own name, before it reads their shapes."""
    core = current(what)
    core.instruction = what
    for role, tensor in tensors.items():
        checks.tensor(core, role, tensor, spaces)
    return core


def copy(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    operands("nl.copy", ON_CHIP, x=x)
    tensor_copy(result := ndarray(x.shape, dtype or x.dtype), x)
    return result


def _cast(x: NkiTensor, dtype: str | None) -> NkiTensor:
    return x if dtype in (None, x.dtype) else copy(x, dtype)


@instruction(label="nl.full")
def _fill_hbm(core: Core, dst: NkiTensor, value: Any) -> None:
    fill(core, dst, value)
    core.hbm_bytes += dst.storage.nbytes * core.weight
    core.dma_bytes += dst.storage.nbytes * core.weight
    costs.dma_unpublished(core, dst, dst)


def full(shape: Any, fill_value: Any, dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    result = ndarray(shape, dtype, buffer, name)
    (memset if buffer in ON_CHIP else _fill_hbm)(result, fill_value)
    return result


def zeros(shape: Any, dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: NkiTensor, dtype: str | None = None, buffer: Any = None, name: str = "") -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or SBUF, name)


@instruction(label="nl.rand")
def _fill_uniform(core: Core, dst: NkiTensor) -> None:
    checks.typed(core, "the tile", dst, FLOATS)

    def draw() -> np.ndarray:
        # Rounding to a narrow type must not give 1.
        precision = {"tfloat32": NUMPY["float16"]}.get(dst.dtype, NUMPY[dst.dtype])
        return np.minimum(random_numbers.uniform(core, dst), 1 - np.float32(ml_dtypes.finfo(precision).epsneg))

    compute(core, dst, draw)
    costs.charge(core, formulas.VECTOR_WRAPPER, dst)


def rand(shape: Any, dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    if buffer in HBM:
        raise broken("nl.rand", "AWS does not say how it fills HBM. Make a tile in SBUF, and store that.")
    result = ndarray(shape, dtype, buffer, name)
    _fill_uniform(result)
    return result


def random_seed(seed: NkiTensor) -> None:
    random_numbers.set_rng_seed(seed)


def dropout(x: NkiTensor, rate: Any, dtype: str | None = None) -> NkiTensor:
    operands("nl.dropout", ON_CHIP, x=x)
    random_numbers.dropout(result := ndarray(x.shape, x.dtype), x, rate)
    return _cast(result, dtype)


def shared_constant(constant: Any) -> NkiTensor:
    array = np.load(constant) if isinstance(constant, (str, os.PathLike)) else np.asarray(constant)
    return NkiTensor.of(holding(array, "nl.shared_constant", "the constant", current("nl.shared_constant").dry))


def shared_identity_matrix(n: int, dtype: str = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    dst = dst or ndarray((n, n), dtype)
    dma_copy(dst, shared_constant(np.eye(n, dtype=NUMPY[dst.dtype])).view(dst.dtype))
    return dst


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    operands("nl.load", HBM, src=src)
    dma_copy(result := ndarray(src.shape if src.ndim > 1 else (src.size, 1), dtype or src.dtype), src)
    return result


def store(dst: NkiTensor, value: NkiTensor) -> None:
    operands("nl.store", HBM, dst=dst)
    operands("nl.store", (SBUF,), value=value)
    dma_copy(dst, value)


@instruction(label="nl.load_transpose2d")
def _load_transposed(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    write(core, dst, None if (values := read(core, src)) is None else values.T)
    count_transfer(core, dst, src)
    costs.dma_transpose(core, dst, src)


def load_transpose2d(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    checks.within(operands("nl.load_transpose2d", HBM, src=src), "the number of axes", src.ndim, 2, 2)
    _load_transposed(result := ndarray(src.shape[::-1], dtype or src.dtype), src)
    return result


def transpose(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    core = operands("nl.transpose", (SBUF,), x=x)
    checks.within(core, "the number of axes", x.ndim, 2, 2)
    nc_transpose(result := ndarray(x.shape[::-1], transposed_type(core, x.dtype), PSUM), x)
    return _cast(result, dtype or x.dtype)


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    core = operands("nl.matmul", (SBUF,), x=x, y=y)
    if not transpose_x:
        raise core.error("AWS's compiler needs transpose_x=True. Pass x as [K, M] and set it.")
    nc_matmul(result := ndarray((checks.free(x), checks.free(y)), "float32", PSUM), x, y, accumulate=False)
    return result


@instruction(label="nl.broadcast_to")
def _broadcast(core: Core, dst: NkiTensor, x: NkiTensor) -> None:
    compute(core, dst, lambda values: np.broadcast_to(values.reshape(x.shape), dst.shape), x, raw=True)
    costs.charge(core, formulas.VECTOR_WRAPPER, dst)


def broadcast_to(x: NkiTensor, shape: Any, dtype: str | None = None) -> NkiTensor:
    core = operands("nl.broadcast_to", ON_CHIP, x=x)
    if len(shape) != x.ndim or any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
        raise core.error(f"{x} cannot become {tuple(shape)}. Keep the rank, and grow only axes of size 1.")
    if tuple(shape) == x.shape:
        return _cast(x, dtype)
    _broadcast(result := ndarray(shape, dtype or x.dtype), x)
    return result


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    return x.expand_dim(axis)


def gather_flattened(data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: str | None = None) -> NkiTensor:
    core = operands("nl.gather_flattened", (SBUF,), data=data, indices=indices)
    if axis != 0:
        raise core.error("AWS does not say what another axis means. Leave it out.")
    nc_n_gather(result := ndarray(indices.shape, data.dtype), data, indices)
    return _cast(result, dtype)


@instruction(label="nl.device_print")
def device_print(core: Core, print_prefix: str, tensor: NkiTensor) -> None:
    checks.tensor(core, "tensor", tensor, (SBUF, *HBM))
    costs.charge(core, formulas.CONTROL)
    if (values := read(core, tensor)) is not None:
        print(print_prefix, values)


def ds(start: Any, size: int) -> DynamicSlice:
    return DynamicSlice(start, size)


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


def _launch_axis(what: str, axis: Any) -> Core:
    core = operands(what, ())
    if axis not in (0, None, (0,), [0]):
        raise core.error(f"launch grids are gone from NKI, so there is no axis {axis}. Use 0, and loop over the rest.")
    return core


def program_id(axis: int = 0) -> int:
    return _launch_axis("nl.program_id", axis).index


def num_programs(axes: Any = 0) -> int:
    return _launch_axis("nl.num_programs", axes).lnc or 1


def program_ndim() -> int:
    return int(current("nl.program_ndim").lnc is not None)
