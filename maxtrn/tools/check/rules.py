"""What Neuron cannot compile, from AWS's list of known issues and its compiler's error codes (NCC_...)."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn

from maxtrn.config.layouts import Sizes
from maxtrn.hardware.chips import Chip
from maxtrn.tools.check.report import Finding

LIBRARIES = tuple(f"{Path(str(module.__file__)).parent}/" for module in (jax, flax, optax))
_ELSEWHERE = "Do it on the host, in a callback between steps, or express it with matrix products."
_IN_FP32 = "Convert to float32 first, which is exact up to 2 ** 24."
# The problem and the remedy for each of JAX's primitives that Neuron lacks. A key may name several.
_UNSUPPORTED_GROUPS = {
    "cond": ("lax.cond and lax.switch are not supported", "Compute both sides, and pick with jnp.where."),
    "while": (
        "Only a while loop with a fixed count of turns is supported, and this one does not show its count",
        "Use lax.scan, or lax.fori_loop with bounds that are Python integers.",
    ),
    "pure_callback io_callback debug_callback debug_print check": (
        "Host callbacks, with jax.debug and checkify, are not supported",
        "Return the value as a metric, or mark it with maxtrn.layers.probe.",
    ),
    "reduce_precision": (
        "reduce_precision is not supported; jax.checkpoint adds it to each float that its policy keeps",
        "Keep nothing, or mark values with maxtrn.kernels.remat.save_for_backward and use train.remat=selective.",
    ),
    "argmax argmin": (
        "argmax and argmin are variadic reductions, which are not supported",
        "Compare with x.max(), or take the indices of lax.top_k(x, 1).",
    ),
    "triangular_solve cholesky lu qr geqrf eig eigh svd schur hessenberg tridiagonal_solve fft": (
        "Solvers, factorisations and FFTs are not supported (NCC_EUOC002)",
        _ELSEWHERE,
    ),
    "ragged_dot ragged_dot_general ragged_all_to_all": (
        "Ragged operations are not among those that Neuron documents",
        "Give every group a fixed size, as maxtrn.layers.MixtureOfExperts does.",
    ),
    "sort": ("Sorts are not supported (NCC_EVRF029)", "Use lax.top_k, or sort on the host between steps."),
    "pallas_call": ("Pallas kernels do not compile for Neuron", "Register an NKI kernel beside it."),
}
_UNSUPPORTED = {
    name: Finding(f"{what}.", remedy) for names, (what, remedy) in _UNSUPPORTED_GROUPS.items() for name in names.split()
}
SORT = _UNSUPPORTED["sort"]
INTEGER_ALL_REDUCE = Finding("An all-reduce of integers is not supported (NCC_EVRF061).", _IN_FP32)
INTEGER_REDUCE_SCATTER = Finding("A reduce-scatter of integers is not supported (NCC_EVRF063).", _IN_FP32)
_FLOATS_ONLY = {
    "dot_general": "A matrix product of integers is not supported (NCC_EVRF035).",
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), INTEGER_ALL_REDUCE.what),
    "reduce_scatter": INTEGER_REDUCE_SCATTER.what,
    "top_k": "top_k of integers is not supported (NCC_EVRF013).",
    **dict.fromkeys(
        ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        "A scatter that combines integers is not supported (NCC_EVRF016).",
    ),
}
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_WIDEST_WINDOW = 1024


def is_own_code(file: str) -> bool:
    """Returns whether a finding may point at `file`: the user's or maxtrn's, and not a library's."""
    return not file.startswith(LIBRARIES) and Path(file).name != "contextlib.py"


def faults(equation: JaxprEqn, chip: Chip, sizes: Sizes) -> Iterator[Finding]:
    """Yields what is wrong with one equation of a jaxpr, on a mesh of `sizes`."""
    name = equation.primitive.name
    params = equation.params
    dtype = getattr(equation.invars[0].aval, "dtype", None) if equation.invars else None  # Of the first operand.
    is_integer = dtype is not None and (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_)
    function = params.get("name") if name in ("jit", "pjit") else None
    if name in _UNSUPPORTED:
        yield _UNSUPPORTED[name]
    if name in _FLOATS_ONLY and is_integer:
        yield Finding(_FLOATS_ONLY[name], _IN_FP32)
    if name in ("reduce", "reduce_window") and len(equation.invars) > 2:
        yield Finding("A reduction of several arrays at once is not supported.", "Reduce each by itself.")
    if name == "random_bits" and "fry" in str(dtype):
        yield Finding(
            "Threefry random numbers are not fully supported.", 'Use the key that the model is given, or impl="rbg".'
        )
    if function == "_randint":
        yield Finding("jax.random.randint is wrongly distributed.", "Scale jax.random.uniform, and round it down.")
    if name == "shift_right_arithmetic" and dtype and dtype.itemsize != 4:
        yield Finding("An arithmetic shift needs 32 bits (NCC_EVRF022).", "Convert to int32 first.")
    if _is_dilated(name, params):
        yield Finding("This dilation is not supported (NCC_EVRF010, 011, 017, 018).", "Pad or slice the input instead.")
    if name == "cumsum" and is_integer:
        yield Finding("A running sum of integers has given wrong values.", _IN_FP32, is_caution=True)
    if (
        name in _CUMULATIVE
        and (width := getattr(equation.invars[0].aval, "shape", ())[params["axis"]]) > _WIDEST_WINDOW
    ):
        yield Finding(
            f"This {name} becomes a window of {width:,} values at each of {width:,} places, which may be very slow.",
            "Add copies shifted by 1, 2, 4 and so on, as maxtrn.kernels.experts.running_sum does.",
            is_caution=True,
        )
    if function == "take_along_axis" and sizes["tensor"] > 1:
        yield Finding(
            "take_along_axis has faulted at run time under tensor parallelism, on valid indices.",
            "Compare with jnp.arange, and sum with jnp.where.",
            is_caution=True,
        )
    for variable in equation.outvars:
        yield from _type_faults(str(getattr(variable.aval, "dtype", "")), chip)


def _is_dilated(name: str, params: Mapping[str, Any]) -> bool:
    def grows(key: str) -> bool:
        return any(step > 1 for step in params.get(key) or ())

    if name.startswith("reduce_window"):
        return grows("base_dilation") or grows("window_dilation")
    return (
        name == "conv_general_dilated" and grows("lhs_dilation") and (grows("rhs_dilation") or grows("window_strides"))
    )


def _type_faults(dtype: str, chip: Chip) -> Iterator[Finding]:
    narrow = {"float8_e4m3", "float8_e5m2", *(chip.fp8_types or ())}
    if dtype.startswith("complex"):
        yield Finding("Complex numbers are not supported (NCC_EVRF004).", "Keep the real and imaginary parts apart.")
    if dtype.startswith(("float8", "float4", "float64")) and dtype not in narrow:
        yield Finding(f"{chip.name} has no {dtype}.", f"Use float32, bfloat16, {' or '.join(sorted(narrow))}.")


def custom_call_fault(target: str) -> Finding | None:
    """Returns a finding, unless the call is Neuron's own, or a marker of JAX's that the compiler never sees."""
    if target.startswith(("AwsNeuron", "Neuron", "Resize", "Sharding", "SPMD", "xla.sdy.", "mhlo.", "stablehlo.")):
        return None
    return Finding(
        f"Neuron does not know the custom call {target} (NCC_EHCA005).", "Use JAX operations or an NKI kernel."
    )
