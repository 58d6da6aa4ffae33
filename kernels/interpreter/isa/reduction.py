"""Reductions, scans and batch statistics."""

import math
from collections.abc import Callable

import numpy as np
from maxtrn.kernels.interpreter.constants import SBUF, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import INTEGERS, NUMPY
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import begin
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import compute
from maxtrn.kernels.interpreter.operators import ARITHMETIC, BITVEC, Operator, apply, fold
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

Axes = int | tuple[int, ...] | list[int]

_RUNNING = ("add", "subtract", "multiply", "maximum", "minimum")
_REDUCTIONS = (*_RUNNING, "logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor")
_NARROW = tuple(dtype for dtype in NUMPY if dtype not in ("int32", "uint32"))


def kept_axes(what: str, data: NkiTensor, axis: Axes) -> int:
    """Return how many leading axes a reduction over `axis` leaves."""
    rank = data.ndim
    axes = sorted(n + rank if n < 0 else n for n in (axis if isinstance(axis, (tuple, list)) else (axis,)))
    if not axes or axes[0] < 1 or axes != list(range(axes[0], rank)):
        raise kernel_error(
            what,
            f"only the last free axes of {data} can be reduced, not {axis}. "
            "Permute the free axes, or sum over partitions by a matmul with ones.",
        )
    return axes[0]


def _reduce(
    core: Core, dst: NkiTensor, name: str, data: NkiTensor, function: Callable[[np.ndarray], np.ndarray]
) -> None:
    if name in BITVEC:
        checks.dtype(core, "data of a bitvec operator", data, INTEGERS)
        checks.dtype(core, "dst of a bitvec operator", dst, INTEGERS)
        compute(core, dst, lambda x: function(x).astype(NUMPY[dst.dtype]), data, raw=True)
    else:
        compute(core, dst, function, data)


@instruction()
def tensor_reduce(
    core: Core, dst: NkiTensor, op: Operator, data: NkiTensor, axis: Axes, negate: bool = False, keepdims: bool = False
) -> None:
    checks.tile(core, "data", data)
    name = checks.operator(core, "op", op, _REDUCTIONS, reduction=True)
    partitions = data.shape[0]
    kept = math.prod(data.shape[1 : kept_axes(core.instruction, data, axis)])
    checks.tile_of_size(core, "dst", dst, partitions, kept)
    if negate and name in BITVEC:
        raise core.error("a bitvec reduction cannot be negated. Drop negate.")

    def reduce(x: np.ndarray) -> np.ndarray:
        result = fold(name, x.reshape(partitions, kept, -1))
        return -result.astype(np.float32) if negate else result

    _reduce(core, dst, name, data, reduce)
    costs.tensor_reduce(core, dst, data, name)


@instruction()
def tensor_partition_reduce(core: Core, dst: NkiTensor, op: Operator, data: NkiTensor) -> None:
    checks.tile(core, "data", data, (SBUF,))
    checks.tile_of_size(core, "dst", dst, 1, checks.free_size(data), (SBUF,))
    name = checks.operator(core, "op", op, ("add", "average", "maximum", "bitwise_or", "bitwise_and"), reduction=True)
    _reduce(core, dst, name, data, lambda x: x.mean(0) if name == "average" else fold(name, x, 0))
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED, data)


@instruction()
def tensor_tensor_scan(
    core: Core,
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: PerPartition,
    op0: Operator,
    op1: Operator,
    reverse0: bool = False,
    reverse1: bool = False,
) -> None:
    checks.elementwise(core, dst, data0=data0, data1=data1)
    checks.per_partition(core, "initial", initial, dst.shape[0], None)
    first = checks.operator(core, "op0", op0, ARITHMETIC)
    second = checks.operator(core, "op1", op1, ARITHMETIC)

    def scan(xs: np.ndarray, ys: np.ndarray, state: np.ndarray) -> np.ndarray:
        result = np.empty(xs.shape, np.float32)
        state = np.ravel(state)
        for n in range(xs.shape[1]):
            result[:, n] = state = apply(second, apply(first, xs[:, n], state, reverse0), ys[:, n], reverse1)
        return result

    compute(core, dst, scan, data0, data1, initial)
    costs.charge(core, formulas.VECTOR_TWO_INPUTS, dst)


@instruction()
def tensor_scalar_cumulative(
    core: Core,
    dst: NkiTensor,
    src: NkiTensor,
    op0: Operator,
    op1: Operator,
    imm0: PerPartition,
    imm1: PerPartition | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
) -> None:
    checks.elementwise(core, dst, src=src)
    checks.dtype(core, "src", src, _NARROW)
    checks.dtype(core, "dst", dst, _NARROW)
    checks.per_partition(core, "imm0", imm0, dst.shape[0])
    checks.choice(core, "reduce_cmd", reduce_cmd, (ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.load_reduce))
    first = checks.operator(core, "op0", op0, ARITHMETIC)
    second = checks.operator(core, "op1", op1, _RUNNING, reduction=True)
    state = begin(core, Engine.vector, reduce_cmd, second, dst.shape[0], imm1)[:, 0]

    def scan(x: np.ndarray, operand: np.ndarray) -> np.ndarray:
        result = apply(first, x, operand)
        for column in result.T:
            column[:] = state[:] = apply(second, column, state)
        return result

    compute(core, dst, scan, src, imm0)
    costs.charge(core, formulas.VECTOR_UNPUBLISHED, dst)


@instruction()
def bn_stats(core: Core, dst: NkiTensor, data: NkiTensor) -> None:
    """Write to `dst` `[P, 6]` the count, mean and sum of squared deviations of the even elements, then of the odd."""
    checks.tile(core, "data", data)
    checks.in_range(core, "the free size of data", checks.free_size(data), 512)
    checks.tile_of_size(core, "dst", dst, data.shape[0], 6)

    def moments(x: np.ndarray) -> list[np.ndarray]:
        mean = x.sum(1) / max(x.shape[1], 1)
        return [np.full_like(mean, x.shape[1]), mean, np.square(x - mean[:, None]).sum(1)]

    compute(core, dst, lambda x: np.stack(moments(x[:, ::2]) + moments(x[:, 1::2]), 1), data)
    costs.charge(core, formulas.VECTOR, data)


@instruction()
def bn_aggr(core: Core, dst: NkiTensor, data: NkiTensor) -> None:
    """Combine the results of `bn_stats` into `dst` `[P, 2]`, the mean and the variance."""
    checks.tile(core, "data", data)
    checks.tile_of_size(core, "dst", dst, data.shape[0], 2)
    if checks.free_size(data) % 3:
        raise core.error(f"data is {data}, which is no whole number of triples. Pass what nisa.bn_stats wrote.")

    def pooled(x: np.ndarray) -> np.ndarray:
        counts = x[:, ::3]
        means = x[:, 1::3]
        squares = x[:, 2::3]
        mean = (counts * means).sum(1) / counts.sum(1)
        return np.stack([mean, (squares + counts * np.square(means - mean[:, None])).sum(1) / counts.sum(1)], 1)

    compute(core, dst, pooled, data)
    costs.charge(core, formulas.BN_AGGR, data)
