"""The arithmetic behind operators such as `nl.add` and `nl.exp`, grouped by the kind of instruction that takes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.errors import kernel_error

Functions = dict[str, Callable[..., Any]]


class Operator:
    """A value such as `nl.add`, which tells an instruction what to compute. Most can also be called on tiles."""

    def __init__(self, name: str, call: Callable[..., Any] | None = None) -> None:
        self.__name__ = name
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call is None:
            raise kernel_error(repr(self), "this only names an operator. Pass it to an nki.isa instruction.")
        return self._call(*args, **kwargs)

    def __repr__(self) -> str:
        return f"nl.{self.__name__}"


def _numpy(*names: str) -> Functions:
    return {name: getattr(np, name) for name in names}


def _erf(x: np.ndarray) -> np.ndarray:
    return np.frompyfunc(math.erf, 1, 1)(x).astype(np.float32)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return (1 + _erf(x * math.sqrt(0.5))) / 2


COMPARISONS = _numpy("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
ARITHMETIC: Functions = {
    **_numpy("add", "subtract", "multiply", "maximum", "minimum", "logical_and", "logical_or", "logical_xor"),
    **COMPARISONS,
    "abs_max": lambda x, y: np.where(np.abs(x) > np.abs(y), x, y),
    "abs_min": lambda x, y: np.where(np.abs(x) < np.abs(y), x, y),
}
BITVEC = _numpy("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
UNARY: Functions = {
    **_numpy("abs", "square", "reciprocal"),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
ACTIVATIONS: Functions = {
    **UNARY,
    **_numpy("exp", "log", "log1p", "sqrt", "tanh", "sin", "arctan", "sign"),
    "copy": lambda x: x,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "silu_dx": _silu_dx,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_dx": lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "gelu_apprx_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu_apprx_sigmoid": lambda x: x * _sigmoid(1.702 * x),
    "gelu_apprx_sigmoid_dx": lambda x: _silu_dx(1.702 * x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "erf": _erf,
    "erf_dx": lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
}
FUNCTIONS: Functions = {**ARITHMETIC, **BITVEC, **ACTIVATIONS, **_numpy("power", "invert")}

# The scalar engine fits polynomials, which hold only here. For the reciprocal the bounds are on the magnitude.
DOMAINS = {
    "log": (2.0**-64, 2.0**64),
    "sqrt": (2.0**-116, 2.0**118),
    "rsqrt": (2.0**-87, 2.0**97),
    "reciprocal": (2.0**-42, 2.0**42),
    "sin": (-math.pi, math.pi),
    "arctan": (-math.pi / 2, math.pi / 2),
}
# What an engine's accumulator holds after a reset.
IDENTITIES = {
    "add": 0.0,
    "subtract": 0.0,
    "multiply": 1.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "abs_max": 0.0,
    "abs_min": math.inf,
}


def apply(name: str, x: np.ndarray, y: np.ndarray, reverse: bool = False) -> np.ndarray:
    """Compute the operator `name` in fp32. A unary one ignores `y`, and `reverse` swaps a binary one's operands."""
    if name in UNARY:
        result = FUNCTIONS[name](x)
    elif reverse:
        result = FUNCTIONS[name](y, x)
    else:
        result = FUNCTIONS[name](x, y)
    return result.astype(np.float32, copy=False)


def apply_bits(name: str, x: np.ndarray, y: np.ndarray, reverse: bool = False) -> np.ndarray:
    """Compute the bitwise ("bitvec") operator `name`. The values are unsigned, so a right shift brings in zeros."""
    x = x.view(f"u{x.itemsize}")
    if name == "invert":
        return ~x
    y = np.asarray(y).astype(x.dtype)
    return FUNCTIONS[name](*((y, x) if reverse else (x, y)))


def fold(name: str, values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Reduce by the operator `name` along `axis`, which is kept with size 1."""
    if name in ("abs_max", "abs_min"):
        pick = np.argmax if name == "abs_max" else np.argmin
        return np.take_along_axis(values, pick(np.abs(values), axis, keepdims=True), axis)
    function: Any = FUNCTIONS[name]
    return function.reduce(values, axis, keepdims=True)
