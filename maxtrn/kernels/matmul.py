"""Matrix products in the run's precision, forward and backward."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtrn.kernels import compute
from maxtrn.parallel.layout import Axes, active_layout, constrain, gathered, shards, stored_gradient

Operand = tuple[jax.Array, Any]  # Narrowed values, and what they are to be multiplied by.


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of fp32 or bf16 operands, as the run's precision says, with an fp32 result."""
    a, b = a.astype(compute.operand_dtype()), b.astype(compute.operand_dtype())
    return jnp.einsum(subscripts, a, b, precision=_precision(a), preferred_element_type=jnp.float32)


def _precision(x: jax.Array) -> Any:
    """A GPU would otherwise round fp32 operands to TF32, and disagree with the laptop."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _narrow(x: jax.Array, fp8: Any) -> Operand:
    if fp8 is None:
        return x.astype(compute.operand_dtype()), None
    # Scaled by its own largest value, which needs no history, and so no state to shard or save.
    largest = float(jnp.finfo(fp8).max)
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / largest
    return jnp.clip(x.astype(jnp.float32) / scale, -largest, largest).astype(fp8), scale


def _multiply(first: Operand, second: Operand, summed: Any, paired: Any = ((), ()), dtype: Any = None) -> jax.Array:
    """A `dot_general`, which unlike einsum takes two kinds of FP8 as they are."""
    (a, a_scale), (b, b_scale) = first, second
    if a_scale is not None and compute.device().platform == "cpu":
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)  # Exact, and a CPU has no FP8 product.
    # The hardware sums in fp32 whatever this is. It is the type in which partial sums cross devices.
    dtype = dtype or compute.activation_dtype()
    # By default cuBLAS sums FP8 products in a short accumulator, which suits the forward pass and not the gradients.
    is_fp8_gradient = a_scale is not None and a.dtype != b.dtype
    precision = jax.lax.Precision.HIGHEST if is_fp8_gradient else _precision(a)
    result = jax.lax.dot_general(a, b, (summed, paired), precision, preferred_element_type=dtype)
    return result if a_scale is None else (result * (a_scale * b_scale)).astype(dtype)


def _over_tokens(first: Operand, second: Operand, dtype: Any) -> jax.Array:
    """`[..., m]` and `[..., n]` to `[m, n]`, summed over the leading axes: the gradient of a matrix."""
    leading = tuple(range(first[0].ndim - 1))
    if compute.device().platform != "cpu":
        return _multiply(first, second, (leading, leading), dtype=dtype)
    # A CPU's fast product wants the summed axes last on its left, so the narrower operand is turned and goes there.
    # Without the barriers XLA would fold the transposes back in.
    if second[0].shape[-1] < first[0].shape[-1]:
        return jax.lax.optimization_barrier(_over_tokens(second, first, dtype)).T
    turned = jax.lax.optimization_barrier(jnp.moveaxis(first[0], -1, 0))
    return _multiply((turned, first[1]), second, (tuple(axis + 1 for axis in leading), leading), dtype=dtype)


def gathered_as(weight: jax.Array, axes: Axes, dtype: Any) -> jax.Array:
    """`gathered(weight, axes)` for a use that rounds it to `dtype` anyway, so that FSDP can move it in that type.

    The result and its gradient keep the weight's own type. XLA drops the conversions there and back.
    """
    layout = active_layout.value
    if not layout or layout.size(["fsdp"]) == 1 or jnp.dtype(dtype).itemsize >= weight.dtype.itemsize:
        return gathered(weight, axes)
    return _gathered_narrow(weight, tuple(axes), dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gathered_narrow(weight: jax.Array, axes: Axes, dtype: Any) -> jax.Array:
    return gathered(weight.astype(dtype), axes).astype(weight.dtype)


_gathered_narrow.defvjp(
    lambda weight, axes, dtype: (_gathered_narrow(weight, axes, dtype), None),
    lambda axes, dtype, _, gradient: (stored_gradient(gradient, axes),),
)


def summed_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """`product("tm,tn->mn", a, b)`."""
    return _over_tokens(_narrow(a, None), _narrow(b, None), jnp.float32)


@jax.named_scope("linear")
def matmuls(
    x: jax.Array, weights: Sequence[jax.Array], axes: Axes | None = None, *, fp8: bool = True
) -> list[jax.Array]:
    """`x` `[..., inputs]` times each of `weights` `[inputs, outputs]`, in the activations' type.

    `axes` are the weights' logical axes; inside `per_device` there are none. Products of one input
    belong in one call: their gradients for it are then added before they cross devices.
    """
    forward, backward = compute.fp8_dtypes() if fp8 else (None, None)
    return _matmuls(_How(axes and tuple(axes), forward, backward, compute.recomputing.value), x, list(weights))


class _How(NamedTuple):
    axes: Axes | None
    fp8: Any
    gradient_fp8: Any
    # Else the backward pass gathers each weight again: keeping them all would undo FSDP. A block that
    # is recomputed has just gathered its own.
    keeps_gathered: bool

    def ready(self, weight: jax.Array) -> Operand:
        """Narrowed first, so that FSDP moves fewer bytes."""
        values, scale = _narrow(weight, self.fp8)
        return gathered(values, self.axes) if self.axes else values, scale


# Autodiff would multiply the fp32 cotangent as it is, and so run the backward pass at fp32 speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(how: _How, x: jax.Array, weights: list[jax.Array]) -> list[jax.Array]:
    return _forward(how, x, weights)[0]


def _forward(how: _How, x: jax.Array, weights: list[jax.Array]) -> tuple[list[jax.Array], Any]:
    narrow, ready = _narrow(x, how.fp8), [how.ready(weight) for weight in weights]
    outputs = [_multiply(narrow, weight, ((x.ndim - 1,), (0,))) for weight in ready]
    # An empty array carries the input's type to the backward pass.
    return outputs, (narrow, jnp.zeros(0, x.dtype), weights, ready if how.keeps_gathered else None)


def _backward(how: _How, saved: Any, cotangents: list[jax.Array]) -> Any:
    x, like_x, weights, kept = saved
    axes, last = how.axes, x[0].ndim - 1
    pieces = shards(axes[1]) if axes and axes[1] in ("heads", "mlp") and len(weights) > 1 else 1
    partials, d_weights = [], []
    for weight, ready, cotangent in zip(weights, kept or map(how.ready, weights), cotangents, strict=True):
        if axes and axes[1] == "embed" and cotangent.ndim == 3:
            # Under sequence parallelism, each of the two products below would gather it for itself.
            cotangent = constrain(cotangent, "batch", "seq", "embed")
        dy = _narrow(cotangent, how.gradient_fp8)
        if pieces == 1:
            partials.append(_multiply(dy, ready, ((last,), (1,))))
        else:
            # Each device's partial sum is kept as an axis; XLA would all-reduce each product by itself.
            split = [(values.reshape(*values.shape[:-1], pieces, -1), scale) for values, scale in (dy, ready)]
            partials.append(_multiply(split[0], split[1], ((last + 1,), (2,)), ((last,), (1,))))
        wide = jnp.promote_types(weight.dtype, compute.activation_dtype())
        d_weight = _over_tokens(x, dy, wide).astype(weight.dtype)
        d_weights.append(stored_gradient(d_weight, axes) if axes else d_weight)
    dx = functools.reduce(jnp.add, partials).astype(like_x.dtype)
    return dx if pieces == 1 else dx.sum(0, dtype=dx.dtype), d_weights


_matmuls.defvjp(_forward, _backward)
