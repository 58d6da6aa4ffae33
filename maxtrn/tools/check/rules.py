"""What Neuron cannot compile, from AWS's list of known issues and its compiler's error codes (NCC_...)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax

from maxtrn.config.layouts import Sizes
from maxtrn.hardware.chips import Chip
from maxtrn.tools.check.report import Finding

LIBRARIES = tuple(f"{Path(str(module.__file__)).parent}/" for module in (jax, flax, optax))
_ELSEWHERE = "Do it on the host, in a callback between steps, or express it with matrix products."
_IN_FP32 = "Convert to float32 first, which is exact up to 2 ** 24."
# By the names of JAX's primitives.
_ABSENT = {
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
ABSENT = {name: Finding(f"{what}.", remedy) for names, (what, remedy) in _ABSENT.items() for name in names.split()}
SORT = ABSENT["sort"]
INTEGER_ALL_REDUCE = Finding("An all-reduce of integers is not supported (NCC_EVRF061).", _IN_FP32)
INTEGER_REDUCE_SCATTER = Finding("A reduce-scatter of integers is not supported (NCC_EVRF063).", _IN_FP32)
_INTEGER_SUMS = {
    "dot_general": "A matrix product of integers is not supported (NCC_EVRF035).",
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), INTEGER_ALL_REDUCE.what),
    "reduce_scatter": INTEGER_REDUCE_SCATTER.what,
    "top_k": "top_k of integers is not supported (NCC_EVRF013).",
    **dict.fromkeys(
        ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        "A scatter that combines integers is not supported (NCC_EVRF016).",
    ),
}
_RUNNING, _WIDEST_WINDOW = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), 1024


def is_own_code(file: str) -> bool:
    """Whether a finding may point at `file`: the user's or maxtrn's, and not a library's."""
    return not file.startswith(LIBRARIES) and Path(file).name != "contextlib.py"


def faults(equation: Any, chip: Chip, sizes: Sizes) -> Iterator[Finding]:
    """What is wrong with one equation of a jaxpr. `sizes` are the mesh's."""
    name, params = equation.primitive.name, equation.params
    kinds = [getattr(variable.aval, "dtype", None) for variable in equation.invars]
    first = kinds[0] if kinds else None
    is_integer = first is not None and (jnp.issubdtype(first, jnp.integer) or first == jnp.bool_)
    function = params.get("name") if name in ("jit", "pjit") else None
    if name in ABSENT:
        yield ABSENT[name]
    if name in _INTEGER_SUMS and is_integer:
        yield Finding(_INTEGER_SUMS[name], _IN_FP32)
    if name in ("reduce", "reduce_window") and len(kinds) > 2:
        yield Finding("A reduction of several arrays at once is not supported.", "Reduce each by itself.")
    if name == "random_bits" and "fry" in str(first):
        yield Finding(
            "Threefry random numbers are not fully supported.", 'Use the key that the model is given, or impl="rbg".'
        )
    if function == "_randint":
        yield Finding("jax.random.randint is wrongly distributed.", "Scale jax.random.uniform, and round it down.")
    if name == "shift_right_arithmetic" and first and first.itemsize != 4:
        yield Finding("An arithmetic shift needs 32 bits (NCC_EVRF022).", "Convert to int32 first.")
    if _is_dilated(name, params):
        yield Finding("This dilation is not supported (NCC_EVRF010, 011, 017, 018).", "Pad or slice the input instead.")
    if name == "cumsum" and is_integer:
        yield Finding("A running sum of integers has given wrong values.", _IN_FP32, is_caution=True)
    if name in _RUNNING and (width := equation.invars[0].aval.shape[params["axis"]]) > _WIDEST_WINDOW:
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


def _is_dilated(name: str, params: Any) -> bool:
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
    """JAX's own markers are gone before Neuron's compiler sees the program."""
    if target.startswith(("AwsNeuron", "Neuron", "Resize", "Sharding", "SPMD", "xla.sdy.", "mhlo.", "stablehlo.")):
        return None
    return Finding(
        f"Neuron does not know the custom call {target} (NCC_EHCA005).", "Use JAX operations or an NKI kernel."
    )
