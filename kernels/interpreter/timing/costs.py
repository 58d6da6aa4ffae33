"""Choosing the formula for an instruction from its operands, and adding its cost to the running core.

Where a kernel leaves the engine to the compiler, the vector engine is charged.
"""

import math

from maxtrn.kernels.interpreter.constants import PSUM, SBUF, TRN1, TRN3, Engine
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE
from maxtrn.kernels.interpreter.errors import call_site
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import formulas
from maxtrn.kernels.interpreter.timing.formulas import Formula

_SIXTEEN_BITS = ("bfloat16", "float16")


def charge(core: Core, formula: Formula, size: NkiTensor | float = 0) -> None:
    """Add the current instruction's cost. `size` is the formula's N, or the tile whose free size that is."""
    elements = size.size // size.shape[0] if isinstance(size, NkiTensor) else size
    cycles = math.ceil(max(formula.least, formula.per_element * elements)) + formula.extra
    totals = core.costs[call_site(), core.instruction, formula]
    totals[0] += core.executions
    totals[1] += core.executions * cycles


def _are_16_bit(*tiles: NkiTensor) -> bool:
    return all(tile.dtype in _SIXTEEN_BITS for tile in tiles)


def _are_bf16(*tiles: NkiTensor) -> bool:
    return all(tile.dtype == "bfloat16" for tile in tiles)


def _are_contiguous(*tiles: NkiTensor) -> bool:
    """Returns whether the innermost axis of each has the stride 1."""
    return all(tile.strides[-1] == 1 for tile in tiles)


def _in_psum(*tiles: NkiTensor) -> int:
    return sum(tile.buffer is PSUM for tile in tiles)


def matmul(core: Core, dtype: str, stationary: int, moving: int, is_transpose: bool, is_tiled: bool = False) -> None:
    """`stationary` and `moving` are the operands' free sizes."""
    formula = formulas.MATMUL
    if dtype == "float32":
        formula = formulas.TRANSPOSE_FP32 if is_transpose and core.version is not TRN1 else formulas.MATMUL_FP32
    elif dtype.endswith("_x4"):
        formula = formulas.MATMUL_MX
    if is_tiled:
        formula = formula.assumed("though products on separate parts of the array can overlap")
    charge(core, formula, max(min(formulas.MIN_INTERVAL, stationary), moving))


def tensor_scalar(core: Core, dst: NkiTensor, src: NkiTensor, engine: Engine) -> None:
    speedup = 1
    if core.version is not TRN1 and _are_16_bit(dst, src):
        # Each of a strided operand and one in PSUM halves the 4x mode.
        speedup = max(1, 4 >> (_in_psum(dst, src) + (not _are_contiguous(dst, src))))
    if engine is Engine.scalar:
        charge(core, formulas.SCALAR_2X if speedup > 1 and core.version is TRN3 else formulas.SCALAR, dst)
    else:
        charge(core, {1: formulas.VECTOR, 2: formulas.VECTOR_2X, 4: formulas.VECTOR_4X}[speedup], dst)


def tensor_copy(core: Core, dst: NkiTensor, src: NkiTensor, engine: Engine) -> None:
    if engine is Engine.gpsimd:
        charge(core, formulas.GPSIMD_COPY, dst)
    elif dst.indirection or src.indirection:
        charge(core, formulas.SCALAR_DYNAMIC if engine is Engine.scalar else formulas.VECTOR_DYNAMIC, dst)
    else:
        tensor_scalar(core, dst, src, engine)


def memset(core: Core, dst: NkiTensor, value: float, engine: Engine) -> None:
    if engine is Engine.gpsimd:
        charge(core, formulas.GPSIMD_UNPUBLISHED, dst)
    else:
        charge(core, formulas.VECTOR_BF16 if value == 0 and _are_16_bit(dst) else formulas.VECTOR, dst)


def tensor_tensor(core: Core, dst: NkiTensor, first: NkiTensor, second: NkiTensor, op: str, on_gpsimd: bool) -> None:
    if on_gpsimd:
        charge(core, formulas.GPSIMD_UNPUBLISHED, 2 * dst.size // dst.shape[0])
        return
    tiles = (dst, first, second)
    is_packed = op in ("add", "subtract", "multiply") and _are_bf16(*tiles) and _are_contiguous(first, second)
    if _in_psum(first, second):
        formula = formulas.VECTOR
    elif core.version is not TRN1 and _are_16_bit(*tiles):
        formula = formulas.VECTOR_2X if is_packed else formulas.VECTOR_TWO_INPUTS_2X
    else:
        formula = formulas.VECTOR if is_packed else formulas.VECTOR_TWO_INPUTS
    charge(core, formula, dst)


def scalar_tensor_tensor(core: Core, data: NkiTensor, other: NkiTensor, ops: tuple[str, str]) -> None:
    if ops == ("subtract", "multiply") and _are_bf16(data, other) and data.size // data.shape[0] % 2 == 0:
        charge(core, formulas.VECTOR, data)
    else:
        charge(core, formulas.SCALAR_TENSOR_TENSOR_PSUM if _in_psum(data, other) else formulas.VECTOR_TWO_INPUTS, data)


def tensor_reduce(core: Core, dst: NkiTensor, data: NkiTensor, op: str) -> None:
    charge(core, formulas.VECTOR_BF16 if op in ("add", "maximum") and _are_bf16(dst, data) else formulas.VECTOR, data)


def local_gather(core: Core, dtype: str, indices: int, elements_each: int) -> None:
    divisor = (28 + 4 * elements_each) / (4 * elements_each) / min(4 / ITEMSIZE[dtype], elements_each)  # AWS's C.
    charge(core, formulas.LOCAL_GATHER, indices * elements_each / divisor)


def _contiguous_bytes(view: NkiTensor) -> int:
    """Returns the length of the unbroken runs in memory that `view` is made of. None crosses a partition."""
    run = 1
    for size, stride in reversed(list(zip(view.shape, view.strides, strict=True))[view.storage.first_free_axis :]):
        if size > 1 and stride != run:
            break
        run *= size
    return run * ITEMSIZE[view.dtype]


def _busiest_engine_bytes(*views: NkiTensor) -> float:
    """Returns the bytes that the busiest DMA engine moves. Each serves 8 partitions, so a small tile idles some."""
    total = max(view.size * ITEMSIZE[view.dtype] for view in views)
    partitions = min((view.shape[0] for view in views if view.buffer is SBUF), default=0)
    if not partitions:
        return total / formulas.DMA_ENGINES
    return total * min(partitions, formulas.PARTITIONS_PER_DMA_ENGINE) / partitions


def dma_copy(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    if dst.indirection or src.indirection:
        formula = formulas.DMA_UNPUBLISHED
    elif min(_contiguous_bytes(dst), _contiguous_bytes(src)) < formulas.FULL_RATE_BYTES:
        formula = formulas.DMA_SHORT_COPY
    else:
        formula = formulas.DMA_COPY
    charge(core, formula, _busiest_engine_bytes(dst, src))


def dma_unpublished(core: Core, dst: NkiTensor, *sources: NkiTensor) -> None:
    """A sum in the DMA engines, or a transfer between cores: one plain copy for each source."""
    charge(core, formulas.DMA_UNPUBLISHED, sum(_busiest_engine_bytes(dst, source) for source in sources))


def dma_transpose(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    formula = formulas.DMA_TRANSPOSE_SBUF if src.buffer is SBUF else formulas.DMA_TRANSPOSE_HBM
    if dst.shape[0] % 128 or dst.shape[-1] % 16 or src.indirection or core.version is TRN1:
        formula = formula.assumed("which AWS gives only for direct transposes of whole 128 x 16 tiles, from trn2")
    charge(core, formula, _busiest_engine_bytes(dst))
