"""Index patterns, and choosing elements by a pattern, a range or a predicate."""

import math
from collections.abc import Sequence

import numpy as np
from maxtrn.kernels.interpreter.constants import PSUM, SBUF, TRN2, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, INTEGERS, NUMPY, convert
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import accumulate
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import Values, compute, read_rows, write
from maxtrn.kernels.interpreter.operators import COMPARISONS, Operator
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

FP32_MIN = np.finfo(np.float32).min
_EQUAL = Operator("equal")
_MAXIMUM = Operator("maximum")
_RANGE_TESTS = tuple(name for name in COMPARISONS if name != "not_equal")
_SELECTABLE = tuple(dtype for dtype in NUMPY if dtype not in ("tfloat32", "int32", "uint32"))
_COMMANDS = (ReduceCmd.idle, ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.reset)


def _affine(core: Core, dst: NkiTensor, pattern: Sequence[Sequence[int]], offset: int, multiplier: int) -> Values:
    """Return the index that the pattern gives each element of `dst`, as int32 `[partitions, elements]`."""
    checks.in_range(core, "the number of axes in the pattern", len(pattern), 4)
    for value in (offset, multiplier, *[value for pair in pattern for value in pair]):
        checks.constant(core, "each term of the pattern", value, whole=True)
    if (count := math.prod([size for _, size in pattern])) != checks.free_size(dst):
        raise core.error(f"the pattern has {count} elements and dst is {dst}. Make it cover one partition of dst.")
    if core.dry:
        return None
    values = offset + multiplier * np.arange(dst.shape[0])
    for step, size in pattern:
        values = values[..., None] + step * np.arange(size)
    return values.reshape(dst.shape[0], -1).astype(np.int32)


@instruction()
def iota(
    core: Core, dst: NkiTensor, pattern: Sequence[Sequence[int]], offset: int = 0, channel_multiplier: int = 0
) -> None:
    checks.tile(core, "dst", dst, (SBUF,))
    values = _affine(core, dst, pattern, offset, channel_multiplier)
    compute(core, dst, lambda: values.astype(NUMPY[dst.dtype]) if dst.dtype in INTEGERS else values)
    costs.charge(core, formulas.GPSIMD, dst)


@instruction()
def affine_select(
    core: Core,
    dst: NkiTensor,
    pattern: Sequence[Sequence[int]],
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Operator = _EQUAL,
    offset: int = 0,
) -> None:
    checks.elementwise(core, dst, (SBUF,), on_true_tile=on_true_tile)
    checks.constant(core, "on_false_value", on_false_value)
    test = COMPARISONS[checks.operator(core, "cmp_op", cmp_op, COMPARISONS)]
    values = _affine(core, dst, pattern, offset, channel_multiplier)

    def select(x: np.ndarray) -> np.ndarray:
        return np.where(test(values, 0), convert(x, dst.dtype), convert(np.array([on_false_value], "f4"), dst.dtype))

    compute(core, dst, select, on_true_tile, raw=True)
    costs.charge(core, formulas.GPSIMD, dst)


def _running_maximum(
    core: Core, dst: NkiTensor, values: Values, op: Operator, result: NkiTensor | None, command: ReduceCmd
) -> None:
    checks.operator(core, "reduce_op", op, ("maximum",), reduction=True)
    checks.choice(core, "reduce_cmd", command, _COMMANDS)
    accumulate(core, Engine.vector, command, "maximum", dst.shape[0], values, result)
    if result is not None:
        checks.dtype(core, "reduce_res", result, FLOATS)


@instruction(since=TRN2)
def range_select(
    core: Core,
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Operator,
    comp_op1: Operator,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Operator = _MAXIMUM,
    range_start: int = 0,
    on_false_value: float | np.float32 = FP32_MIN,
) -> None:
    checks.elementwise(core, dst, on_true_tile=on_true_tile)
    checks.dtype(core, "on_true_tile", on_true_tile, FLOATS)
    for role, bound in (("bound0", bound0), ("bound1", bound1)):
        checks.tile_of_size(core, role, bound, dst.shape[0], 1)
        checks.dtype(core, role, bound, checks.FP32)
    first = COMPARISONS[checks.operator(core, "comp_op0", comp_op0, _RANGE_TESTS)]
    second = COMPARISONS[checks.operator(core, "comp_op1", comp_op1, _RANGE_TESTS)]
    checks.constant(core, "range_start", range_start, whole=True)
    checks.in_range(
        core, "the last index, which is compared in fp32,", range_start + checks.free_size(dst), 2**24, -(2**24)
    )
    if np.float32(on_false_value) != FP32_MIN:
        raise core.error(f"the chip fills only with the lowest fp32, not {on_false_value}. Leave on_false_value out.")

    def select(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        index = np.arange(range_start, range_start + x.shape[1]).astype(np.float32)
        return np.where(first(index, a) & second(index, b), x, FP32_MIN)

    values = compute(core, dst, select, on_true_tile, bound0, bound1)
    costs.charge(core, formulas.VECTOR, dst)
    _running_maximum(core, dst, values, reduce_op, reduce_res, reduce_cmd)


@instruction()
def select_reduce(
    core: Core,
    dst: NkiTensor,
    predicate: NkiTensor,
    on_true: NkiTensor,
    on_false: PerPartition,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    reduce_op: Operator = _MAXIMUM,
    reverse_pred: bool = False,
) -> None:
    checks.elementwise(core, dst, predicate=predicate, on_true=on_true)
    checks.dtype(core, "predicate", predicate, ("int8", "uint8", "int16", "uint16"))
    checks.dtype(core, "on_true", on_true, _SELECTABLE)
    checks.per_partition(core, "on_false", on_false, dst.shape[0], None)
    values = compute(core, dst, lambda p, x, y: np.where((p != 0) != reverse_pred, x, y), predicate, on_true, on_false)
    costs.charge(
        core, formulas.SELECT_PSUM if PSUM in (predicate.buffer, on_true.buffer) else formulas.SELECT_SBUF, dst
    )
    _running_maximum(core, dst, values, reduce_op, reduce_res, reduce_cmd)


@instruction()
def tensor_copy_predicated(
    core: Core, dst: NkiTensor, src: NkiTensor | float, predicate: NkiTensor, reverse_pred: bool = False
) -> None:
    if isinstance(src, checks.NUMBERS):
        checks.elementwise(core, dst, predicate=predicate)
    else:
        checks.elementwise(core, dst, src=src, predicate=predicate)
        checks.dtype(core, "src", src, (dst.dtype,))
    checks.dtype(core, "predicate", predicate, ("uint8", "uint16", "uint32"))
    values = read_rows(core, src, raw=True)
    mask = read_rows(core, predicate, raw=True)
    write(core, dst, values, where=None if core.dry else (mask != 0) != reverse_pred)
    if isinstance(src, NkiTensor):
        costs.charge(core, formulas.VECTOR if src.buffer is not predicate.buffer else formulas.VECTOR_TWO_INPUTS, dst)
    else:
        costs.charge(core, formulas.VECTOR_UNPUBLISHED, dst)
