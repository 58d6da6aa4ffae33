"""Index patterns, and choosing elements by a pattern, a range or a predicate."""

import math
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.constants import PSUM, SBUF, TRN2, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, INTEGERS, NUMPY, convert
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import accumulate
from maxtrn.kernels.interpreter.memory import compute, rows, write
from maxtrn.kernels.interpreter.operators import COMPARISONS, Token
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

FP32_MIN = np.finfo(np.float32).min
_EQUAL, _MAXIMUM = Token("equal"), Token("maximum")
_RANGE_TESTS = tuple(name for name in COMPARISONS if name != "not_equal")
_SELECTABLE = tuple(dtype for dtype in NUMPY if dtype not in ("tfloat32", "int32", "uint32"))
_COMMANDS = (ReduceCmd.idle, ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.reset)


def _affine(core: Core, dst: NkiTensor, pattern: Any, offset: int, multiplier: int) -> Any:
    """int32 [partitions, elements], or None in a dry run."""
    checks.within(core, "the number of axes in the pattern", len(pattern), 4)
    for value in (offset, multiplier, *[value for pair in pattern for value in pair]):
        checks.constant(core, "each term of the pattern", value, whole=True)
    if (count := math.prod([size for _, size in pattern])) != checks.free(dst):
        raise core.error(f"the pattern has {count} elements and dst is {dst}. Make it cover one partition of dst.")
    if core.dry:
        return None
    values = offset + multiplier * np.arange(dst.shape[0])
    for step, size in pattern:
        values = values[..., None] + step * np.arange(size)
    return values.reshape(dst.shape[0], -1).astype(np.int32)


@instruction()
def iota(core: Core, dst: NkiTensor, pattern: Any, offset: int = 0, channel_multiplier: int = 0) -> None:
    checks.tile(core, "dst", dst, (SBUF,))
    values = _affine(core, dst, pattern, offset, channel_multiplier)
    compute(core, dst, lambda: values.astype(NUMPY[dst.dtype]) if dst.dtype in INTEGERS else values)
    costs.charge(core, formulas.GPSIMD, dst)


@instruction()
def affine_select(
    core: Core,
    dst: NkiTensor,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Any = _EQUAL,
    offset: int = 0,
) -> None:
    checks.alike(core, dst, (SBUF,), on_true_tile=on_true_tile)
    checks.constant(core, "on_false_value", on_false_value)
    test = COMPARISONS[checks.operator(core, "cmp_op", cmp_op, COMPARISONS)]
    values = _affine(core, dst, pattern, offset, channel_multiplier)

    def select(x: np.ndarray) -> np.ndarray:
        return np.where(test(values, 0), convert(x, dst.dtype), convert(np.array([on_false_value], "f4"), dst.dtype))

    compute(core, dst, select, on_true_tile, raw=True)
    costs.charge(core, formulas.GPSIMD, dst)


def _running_maximum(core: Core, dst: NkiTensor, values: Any, op: Any, result: Any, command: ReduceCmd) -> None:
    checks.operator(core, "reduce_op", op, ("maximum",), reduction=True)
    checks.choice(core, "reduce_cmd", command, _COMMANDS)
    accumulate(core, Engine.vector, command, "maximum", dst.shape[0], values, result)
    if result is not None:
        checks.typed(core, "reduce_res", result, FLOATS)


@instruction(since=TRN2)
def range_select(
    core: Core,
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Any = _MAXIMUM,
    range_start: int = 0,
    on_false_value: Any = FP32_MIN,
) -> None:
    checks.alike(core, dst, on_true_tile=on_true_tile)
    checks.typed(core, "on_true_tile", on_true_tile, FLOATS)
    for role, bound in (("bound0", bound0), ("bound1", bound1)):
        checks.sized(core, role, bound, dst.shape[0], 1)
        checks.typed(core, role, bound, checks.FP32)
    first = COMPARISONS[checks.operator(core, "comp_op0", comp_op0, _RANGE_TESTS)]
    second = COMPARISONS[checks.operator(core, "comp_op1", comp_op1, _RANGE_TESTS)]
    checks.constant(core, "range_start", range_start, whole=True)
    checks.within(core, "the last index, which is compared in fp32,", range_start + checks.free(dst), 2**24, -(2**24))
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
    on_false: Any,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    reduce_op: Any = _MAXIMUM,
    reverse_pred: bool = False,
) -> None:
    checks.alike(core, dst, predicate=predicate, on_true=on_true)
    checks.typed(core, "predicate", predicate, ("int8", "uint8", "int16", "uint16"))
    checks.typed(core, "on_true", on_true, _SELECTABLE)
    checks.vector(core, "on_false", on_false, dst.shape[0], None)
    values = compute(core, dst, lambda p, x, y: np.where((p != 0) != reverse_pred, x, y), predicate, on_true, on_false)
    costs.charge(
        core, formulas.SELECT_PSUM if PSUM in (predicate.buffer, on_true.buffer) else formulas.SELECT_SBUF, dst
    )
    _running_maximum(core, dst, values, reduce_op, reduce_res, reduce_cmd)


@instruction()
def tensor_copy_predicated(
    core: Core, dst: NkiTensor, src: Any, predicate: NkiTensor, reverse_pred: bool = False
) -> None:
    if isinstance(src, checks.NUMBERS):
        checks.alike(core, dst, predicate=predicate)
    else:
        checks.alike(core, dst, src=src, predicate=predicate)
        checks.typed(core, "src", src, (dst.dtype,))
    checks.typed(core, "predicate", predicate, ("uint8", "uint16", "uint32"))
    values, mask = rows(core, src, raw=True), rows(core, predicate, raw=True)
    write(core, dst, values, where=None if core.dry else (mask != 0) != reverse_pred)
    if isinstance(src, NkiTensor):
        costs.charge(core, formulas.VECTOR if src.buffer is not predicate.buffer else formulas.VECTOR_TWO_INPUTS, dst)
    else:
        costs.charge(core, formulas.VECTOR_UNPUBLISHED, dst)
