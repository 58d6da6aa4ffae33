"""The arithmetic of `nki.language`: each function allocates its result and issues instructions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.allocation import ndarray
from maxtrn.kernels.interpreter.constants import ON_CHIP, Engine
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, ITEMSIZE
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.activations import activation
from maxtrn.kernels.interpreter.isa.checks import Unchecked
from maxtrn.kernels.interpreter.isa.elementwise import reciprocal, tensor_scalar, tensor_tensor
from maxtrn.kernels.interpreter.isa.reduction import Axes, kept_axes, tensor_reduce
from maxtrn.kernels.interpreter.language.tensors import check_operands
from maxtrn.kernels.interpreter.memory import compute
from maxtrn.kernels.interpreter.operators import ACTIVATIONS, ARITHMETIC, BITVEC, Operator
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

# AWS builds these from several instructions and does not say which. Here each counts as one, under its own name.
_COMPOSITE = ("sin", "cos", "tan", "ceil", "floor", "trunc", "negative", "logical_not")
_DIVISIONS = ("divide", "fmod", "mod")
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


@functools.cache
def _composite(name: str) -> Callable[..., Any]:
    @instruction(label=f"nl.{name}")
    def issue(core: Core, dst: NkiTensor, function: Callable[..., np.ndarray], *inputs: NkiTensor | float) -> None:
        for value in inputs:
            if not isinstance(value, checks.NUMBERS):
                checks.tile(core, "each operand", value)
        compute(core, dst, function, *inputs)
        tiles = [value for value in inputs if isinstance(value, NkiTensor)]
        costs.charge(core, formulas.VECTOR_WRAPPER, sum(map(checks.free_size, tiles)))

    return issue


def _result(name: str, dtype: str | None, *inputs: Unchecked) -> NkiTensor:
    """Returns a tile for the elementwise result of `inputs`: of the widest type among them, unless `dtype` is given."""
    tiles = [value for value in inputs if not isinstance(value, checks.NUMBERS)] or list(inputs)
    for tile in tiles:
        core = check_operands(f"nl.{name}", ON_CHIP, **{"each operand": tile})
        checks.tile_of_size(core, "each operand", tile, tiles[0].shape[0], checks.free_size(tiles[0]))
    widest = max((tile.dtype for tile in tiles), key=lambda dtype: (dtype in FLOATS, ITEMSIZE[dtype]))
    return ndarray(tiles[0].shape, dtype or widest)


def _unary(name: str, x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = _result(name, dtype, x)
    if name in _COMPOSITE:
        _composite(name)(result, getattr(np, name), x)
    elif name == "reciprocal":
        reciprocal(result, x)
    elif name in ("rsqrt", "invert"):
        tensor_scalar(result, x, Operator(name), None)
    else:
        activation(result, Operator(name), x, engine=Engine.gpsimd if name == "log1p" else Engine.scalar)
    return result


def _binary(name: str, x: NkiTensor | float, y: NkiTensor | float, dtype: str | None = None) -> NkiTensor:
    # Only these two are documented to take one value for each partition.
    by_row = name in ("abs_max", "abs_min") and isinstance(x, NkiTensor) and getattr(y, "size", 0) == x.shape[0]
    result = _result(name, dtype, x, 0 if by_row else y)
    if name in _DIVISIONS:
        raise kernel_error(
            f"nl.{name}", "the chip has no instruction for it. Multiply by nl.reciprocal of the divisor."
        )
    if name == "power" and not (isinstance(x, NkiTensor) and isinstance(y, NkiTensor)):
        raise kernel_error("nl.power", "AWS's compiler takes no constant here. Fill a tile with nl.full.")
    if isinstance(x, checks.NUMBERS):
        tensor_scalar(result, y, Operator(name), x, reverse0=True)
    elif by_row or isinstance(y, checks.NUMBERS):
        tensor_scalar(result, x, Operator(name), y)
    else:
        tensor_tensor(result, x, y, Operator(name))
    return result


def _groups(name: str, x: NkiTensor, axis: Axes) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
    """Returns the number of axes that a reduction keeps, and a function that gives each reduced group a row."""
    check_operands(f"nl.{name}", ON_CHIP, x=x)
    kept = kept_axes(f"nl.{name}", x, axis)
    return kept, lambda values: values.reshape(math.prod(x.shape[:kept]), -1)


def _reduction(name: str, x: NkiTensor, axis: Axes, dtype: str | None = None, keepdims: bool = False) -> NkiTensor:
    kept, grouped = _groups(name, x, axis)
    ones = x.ndim - kept if keepdims or name == "var" else int(kept == 1)
    result = ndarray(x.shape[:kept] + (1,) * ones, dtype or x.dtype)
    if name in _REDUCTIONS:
        tensor_reduce(result, Operator(_REDUCTIONS[name]), x, axis)
    else:
        _composite(name)(result, lambda values: getattr(np, name)(grouped(values), 1), x)
    return result


def softmax(x: NkiTensor, axis: Axes = -1, dtype: str | None = None) -> NkiTensor:
    _, grouped = _groups("softmax", x, axis)

    def normalized(values: np.ndarray) -> np.ndarray:
        weights = np.exp(grouped(values) - grouped(values).max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    result = _result("softmax", dtype, x)
    _composite("softmax")(result, normalized, x)
    return result


def rms_norm(
    x: NkiTensor,
    w: NkiTensor,
    axis: Axes,
    n: int,
    epsilon: float = 1e-6,
    dtype: str | None = None,
    compute_dtype: str | None = None,
) -> NkiTensor:
    _, grouped = _groups("rms_norm", x, axis)
    if compute_dtype not in (None, "float32"):
        raise kernel_error("nl.rms_norm", "the interpreter computes this only in fp32. Drop compute_dtype.")

    def normalized(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        squares = np.square(grouped(values)).sum(1, keepdims=True)
        return grouped(values) / np.sqrt(squares / n + epsilon) * grouped(weights)

    result = _result("rms_norm", dtype or x.dtype, x, w)
    _composite("rms_norm")(result, normalized, x, w)
    return result


def where(condition: NkiTensor, x: NkiTensor | float, y: NkiTensor | float, dtype: str | None = None) -> NkiTensor:
    dtype = dtype or getattr(x, "dtype", None) or getattr(y, "dtype", None)
    result = _result("where", dtype, condition, x, y)
    _composite("where")(result, np.where, condition, x, y)
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_unary, name) for name in (*ACTIVATIONS, *_COMPOSITE, "invert")},
    **{name: functools.partial(_binary, name) for name in (*ARITHMETIC, *BITVEC, *_DIVISIONS, "power")},
    **{name: functools.partial(_reduction, name) for name in (*_REDUCTIONS, "mean", "var", "all")},
    "softmax": softmax,
    "rms_norm": rms_norm,
    "where": where,
}
