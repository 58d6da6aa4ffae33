"""The functions of `nki.language` that make and move tensors, or describe the launch."""

import os
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from maxtrn.kernels.interpreter.allocation import ndarray, storage_from_array
from maxtrn.kernels.interpreter.constants import HBM, ON_CHIP, PSUM, SBUF, MemoryRegion
from maxtrn.kernels.interpreter.core import Core, current, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, NUMPY
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.isa import checks, random_numbers
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.isa.dma import count_transfer, dma_copy
from maxtrn.kernels.interpreter.isa.elementwise import fill, memset, tensor_copy
from maxtrn.kernels.interpreter.isa.matmul import nc_matmul, nc_transpose, transposed_type
from maxtrn.kernels.interpreter.isa.search import nc_n_gather
from maxtrn.kernels.interpreter.memory import compute, read, write
from maxtrn.kernels.interpreter.objects import DynamicSlice, Scalar
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas


def check_operands(what: str, spaces: tuple[MemoryRegion, ...], **tensors: object) -> Core:
    """Check the arguments of a wrapper under its own name, before it reads their shapes."""
    core = current(what)
    core.instruction = what
    for role, tensor in tensors.items():
        checks.tensor(core, role, tensor, spaces)
    return core


def copy(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    check_operands("nl.copy", ON_CHIP, x=x)
    result = ndarray(x.shape, dtype or x.dtype)
    tensor_copy(result, x)
    return result


def _cast(x: NkiTensor, dtype: str | None) -> NkiTensor:
    return x if dtype in (None, x.dtype) else copy(x, dtype)


@instruction(label="nl.full")
def _fill_hbm(core: Core, dst: NkiTensor, value: float) -> None:
    fill(core, dst, value)
    core.hbm_bytes += dst.storage.nbytes * core.executions
    core.dma_bytes += dst.storage.nbytes * core.executions
    costs.dma_unpublished(core, dst, dst)


def full(shape: Sequence[int], fill_value: float, dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    result = ndarray(shape, dtype, buffer, name)
    if buffer in ON_CHIP:
        memset(result, fill_value)
    else:
        _fill_hbm(result, fill_value)
    return result


def zeros(shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: NkiTensor, dtype: str | None = None, buffer: MemoryRegion | None = None, name: str = "") -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or SBUF, name)


@instruction(label="nl.rand")
def _fill_uniform(core: Core, dst: NkiTensor) -> None:
    checks.dtype(core, "the tile", dst, FLOATS)

    def draw() -> np.ndarray:
        # Rounding to a narrow type must not give 1.
        precision = NUMPY["float16" if dst.dtype == "tfloat32" else dst.dtype]
        return np.minimum(random_numbers.uniform(core, dst), 1 - np.float32(ml_dtypes.finfo(precision).epsneg))

    compute(core, dst, draw)
    costs.charge(core, formulas.VECTOR_WRAPPER, dst)


def rand(shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = "") -> NkiTensor:
    if buffer in HBM:
        raise kernel_error("nl.rand", "AWS does not say how it fills HBM. Make a tile in SBUF, and store that.")
    result = ndarray(shape, dtype, buffer, name)
    _fill_uniform(result)
    return result


def random_seed(seed: NkiTensor) -> None:
    random_numbers.set_rng_seed(seed)


def dropout(x: NkiTensor, rate: PerPartition, dtype: str | None = None) -> NkiTensor:
    check_operands("nl.dropout", ON_CHIP, x=x)
    result = ndarray(x.shape, x.dtype)
    random_numbers.dropout(result, x, rate)
    return _cast(result, dtype)


def shared_constant(constant: np.ndarray | str | os.PathLike) -> NkiTensor:
    array = np.load(constant) if isinstance(constant, (str, os.PathLike)) else np.asarray(constant)
    return NkiTensor.of(
        storage_from_array(array, "nl.shared_constant", "the constant", current("nl.shared_constant").dry)
    )


def shared_identity_matrix(n: int, dtype: str = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    dst = dst or ndarray((n, n), dtype)
    dma_copy(dst, shared_constant(np.eye(n, dtype=NUMPY[dst.dtype])).view(dst.dtype))
    return dst


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    check_operands("nl.load", HBM, src=src)
    result = ndarray(src.shape if src.ndim > 1 else (src.size, 1), dtype or src.dtype)
    dma_copy(result, src)
    return result


def store(dst: NkiTensor, value: NkiTensor) -> None:
    check_operands("nl.store", HBM, dst=dst)
    check_operands("nl.store", (SBUF,), value=value)
    dma_copy(dst, value)


@instruction(label="nl.load_transpose2d")
def _load_transposed(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    values = read(core, src)
    write(core, dst, None if core.dry else values.T)
    count_transfer(core, dst, src)
    costs.dma_transpose(core, dst, src)


def load_transpose2d(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    checks.in_range(check_operands("nl.load_transpose2d", HBM, src=src), "the number of axes", src.ndim, 2, 2)
    result = ndarray(src.shape[::-1], dtype or src.dtype)
    _load_transposed(result, src)
    return result


def transpose(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    core = check_operands("nl.transpose", (SBUF,), x=x)
    checks.in_range(core, "the number of axes", x.ndim, 2, 2)
    result = ndarray(x.shape[::-1], transposed_type(core, x.dtype), PSUM)
    nc_transpose(result, x)
    return _cast(result, dtype or x.dtype)


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    core = check_operands("nl.matmul", (SBUF,), x=x, y=y)
    if not transpose_x:
        raise core.error("AWS's compiler needs transpose_x=True. Pass x as [K, M] and set it.")
    result = ndarray((checks.free_size(x), checks.free_size(y)), "float32", PSUM)
    nc_matmul(result, x, y, accumulate=False)
    return result


@instruction(label="nl.broadcast_to")
def _broadcast(core: Core, dst: NkiTensor, x: NkiTensor) -> None:
    compute(core, dst, lambda values: np.broadcast_to(values.reshape(x.shape), dst.shape), x, raw=True)
    costs.charge(core, formulas.VECTOR_WRAPPER, dst)


def broadcast_to(x: NkiTensor, shape: Sequence[int], dtype: str | None = None) -> NkiTensor:
    core = check_operands("nl.broadcast_to", ON_CHIP, x=x)
    if len(shape) != x.ndim or any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
        raise core.error(f"{x} cannot become {tuple(shape)}. Keep the rank, and grow only axes of size 1.")
    if tuple(shape) == x.shape:
        return _cast(x, dtype)
    result = ndarray(shape, dtype or x.dtype)
    _broadcast(result, x)
    return result


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    return x.expand_dim(axis)


def gather_flattened(data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: str | None = None) -> NkiTensor:
    core = check_operands("nl.gather_flattened", (SBUF,), data=data, indices=indices)
    if axis != 0:
        raise core.error("AWS does not say what another axis means. Leave it out.")
    result = ndarray(indices.shape, data.dtype)
    nc_n_gather(result, data, indices)
    return _cast(result, dtype)


@instruction(label="nl.device_print")
def device_print(core: Core, print_prefix: str, tensor: NkiTensor) -> None:
    checks.tensor(core, "tensor", tensor, (SBUF, *HBM))
    costs.charge(core, formulas.CONTROL)
    if (values := read(core, tensor)) is not None:
        print(print_prefix, values)


def ds(start: Scalar | NkiTensor, size: int) -> DynamicSlice:
    return DynamicSlice(start, size)


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


def _launch_axis(what: str, axis: object) -> Core:
    core = check_operands(what, ())
    if axis not in (0, None, (0,), [0]):
        raise core.error(f"launch grids are gone from NKI, so there is no axis {axis}. Use 0, and loop over the rest.")
    return core


def program_id(axis: int = 0) -> int:
    return _launch_axis("nl.program_id", axis).index


def num_programs(axes: int | Sequence[int] | None = 0) -> int:
    return _launch_axis("nl.num_programs", axes).lnc or 1


def program_ndim() -> int:
    return int(current("nl.program_ndim").lnc is not None)
