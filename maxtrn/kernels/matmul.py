"""Matrix products in the run's precision, in both the forward and the backward pass."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxtrn.kernels import compute
from maxtrn.parallel.layout import Axes, active_layout, constrain, gathered, shards, stored_gradient

_AxisPairs = tuple[tuple[int, ...], tuple[int, ...]]  # Axes of the first operand, and the matching ones of the second.


class _Operand(NamedTuple):
    """An array rounded for a product. FP8 values stand for `values * scale`, and other dtypes have no scale."""

    values: jax.Array
    scale: jax.Array | None


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute an einsum with an fp32 result, from operands in fp32 or bf16 as the run's precision says."""
    a = a.astype(compute.operand_dtype())
    b = b.astype(compute.operand_dtype())
    return jnp.einsum(subscripts, a, b, precision=_precision(a), preferred_element_type=jnp.float32)


def summed_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute `product("tm,tn->mn", a, b)`, the form of a weight's gradient, in the way that suits the device."""
    return _sum_over_tokens(_round(a, None), _round(b, None), jnp.float32)


def _precision(x: jax.Array) -> jax.lax.Precision | None:
    """Ask for full precision in fp32. A GPU would otherwise round the operands to TF32, and disagree with a CPU."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _round(x: jax.Array, fp8_dtype: DTypeLike | None) -> _Operand:
    """Round `x` to `fp8_dtype`, or without one to the run's usual operand dtype."""
    if fp8_dtype is None:
        return _Operand(x.astype(compute.operand_dtype()), None)
    # The scale comes from the array's own largest value. That needs no history, so there is no state to shard or save.
    largest = float(jnp.finfo(fp8_dtype).max)
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / largest
    return _Operand(jnp.clip(x.astype(jnp.float32) / scale, -largest, largest).astype(fp8_dtype), scale)


def _dot(
    first: _Operand,
    second: _Operand,
    contracting: _AxisPairs,
    batch: _AxisPairs = ((), ()),
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Multiply two operands with `dot_general`, which unlike einsum takes two different FP8 dtypes as they are.

    `dtype` is that of the result, by default the activations'. The hardware accumulates in fp32 whatever it is, but
    partial sums cross devices in it.
    """
    a, a_scale = first
    b, b_scale = second
    is_fp8 = a_scale is not None
    if is_fp8 and compute.device().platform == "cpu":
        # A CPU has no FP8 product, and bf16 holds every FP8 value exactly.
        a = a.astype(jnp.bfloat16)
        b = b.astype(jnp.bfloat16)
    dtype = dtype or compute.activation_dtype()
    # By default cuBLAS sums FP8 products in a short accumulator, which suits the forward pass but not the gradients.
    is_fp8_gradient = is_fp8 and a.dtype != b.dtype
    precision = jax.lax.Precision.HIGHEST if is_fp8_gradient else _precision(a)
    result = jax.lax.dot_general(a, b, (contracting, batch), precision, preferred_element_type=dtype)
    if a_scale is None or b_scale is None:
        return result
    return (result * (a_scale * b_scale)).astype(dtype)


def _sum_over_tokens(first: _Operand, second: _Operand, dtype: DTypeLike) -> jax.Array:
    """Multiply `[..., m]` by `[..., n]` and sum over the leading axes, which gives a weight's gradient `[m, n]`."""
    leading = tuple(range(first.values.ndim - 1))
    if compute.device().platform != "cpu":
        return _dot(first, second, (leading, leading), dtype=dtype)
    # A CPU's fast product wants the summed axes last in its left operand. So the narrower operand is transposed and
    # goes on the left. Without the barriers, XLA would fold the transposes back into the product.
    if second.values.shape[-1] < first.values.shape[-1]:
        return jax.lax.optimization_barrier(_sum_over_tokens(second, first, dtype)).T
    transposed = jax.lax.optimization_barrier(jnp.moveaxis(first.values, -1, 0))
    trailing = tuple(axis + 1 for axis in leading)
    return _dot(_Operand(transposed, first.scale), second, (trailing, leading), dtype=dtype)


def gathered_as(weight: jax.Array, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """Gather a weight that its user will round to `dtype` anyway, so that FSDP can send it in that smaller dtype.

    The result and its gradient keep the weight's own dtype. XLA removes the conversions there and back.
    """
    layout = active_layout.value
    if not layout or layout.size(["fsdp"]) == 1 or jnp.dtype(dtype).itemsize >= weight.dtype.itemsize:
        return gathered(weight, axes)
    return _gather_rounded(weight, tuple(axes), dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather_rounded(weight: jax.Array, axes: Axes, dtype: DTypeLike) -> jax.Array:
    return gathered(weight.astype(dtype), axes).astype(weight.dtype)


_gather_rounded.defvjp(
    lambda weight, axes, dtype: (_gather_rounded(weight, axes, dtype), None),
    lambda axes, dtype, _, gradient: (stored_gradient(gradient, axes),),
)


@jax.named_scope("linear")
def matmuls(
    x: jax.Array, weights: Sequence[jax.Array], axes: Axes | None = None, *, fp8: bool = True
) -> list[jax.Array]:
    """Multiply one input by each of several weights.

    Products that share an input belong in one call, because their gradients for it are then added before they cross
    devices.

    Args:
        x: `[..., inputs]`.
        weights: each `[inputs, outputs]`.
        axes: the weights' logical axes. Leave it out inside `per_device`.
        fp8: whether `train.precision=fp8` applies to these products.

    Returns:
        For each weight, `[..., outputs]` in the activations' dtype.
    """
    forward_dtype, gradient_dtype = compute.fp8_dtypes() if fp8 else (None, None)
    settings = _Settings(tuple(axes) if axes else None, forward_dtype, gradient_dtype, compute.recomputing.value)
    return _matmuls(settings, x, list(weights))


class _Settings(NamedTuple):
    """The static arguments of `_matmuls`."""

    axes: Axes | None
    fp8_dtype: DTypeLike | None
    fp8_gradient_dtype: DTypeLike | None
    # Usually the backward pass gathers each weight again, because keeping them all would undo FSDP's saving. A block
    # that is being recomputed has only just gathered its own, so it keeps them.
    keeps_gathered: bool

    def round_and_gather(self, weight: jax.Array) -> _Operand:
        """Prepare a weight for a product. It is rounded first, so that FSDP sends fewer bytes."""
        values, scale = _round(weight, self.fp8_dtype)
        return _Operand(gathered(values, self.axes) if self.axes else values, scale)


class _Saved(NamedTuple):
    """What `_matmuls` saves for its backward pass."""

    x: _Operand
    x_dtype: jax.Array  # An empty array of the input's dtype, since only arrays can be saved.
    weights: list[jax.Array]
    gathered_weights: list[_Operand] | None


# Autodiff would multiply by the fp32 cotangent as it is, and so run the backward pass at fp32 speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(settings: _Settings, x: jax.Array, weights: list[jax.Array]) -> list[jax.Array]:
    return _forward(settings, x, weights)[0]


def _forward(settings: _Settings, x: jax.Array, weights: list[jax.Array]) -> tuple[list[jax.Array], _Saved]:
    rounded = _round(x, settings.fp8_dtype)
    operands = [settings.round_and_gather(weight) for weight in weights]
    outputs = [_dot(rounded, operand, ((x.ndim - 1,), (0,))) for operand in operands]
    return outputs, _Saved(rounded, jnp.zeros(0, x.dtype), weights, operands if settings.keeps_gathered else None)


def _backward(settings: _Settings, saved: _Saved, d_outputs: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
    axes = settings.axes
    output_axis = axes[1] if axes else None
    last = saved.x.values.ndim - 1
    # With sharded outputs, XLA would all-reduce each product's gradient for the input separately. So each device's
    # partial sum is kept along a new axis, and that axis is summed once all the products have been added.
    output_shards = 1
    if output_axis in ("heads", "mlp") and len(saved.weights) > 1:
        output_shards = shards(output_axis)

    def by_shard(operand: _Operand) -> _Operand:
        return operand._replace(values=operand.values.reshape(*operand.values.shape[:-1], output_shards, -1))

    dx_terms = []
    d_weights = []
    operands = saved.gathered_weights or map(settings.round_and_gather, saved.weights)
    for weight, operand, d_output in zip(saved.weights, operands, d_outputs, strict=True):
        if output_axis == "embed" and d_output.ndim == 3:
            # Under sequence parallelism, each of the two products below would otherwise gather it separately.
            d_output = constrain(d_output, "batch", "seq", "embed")
        dy = _round(d_output, settings.fp8_gradient_dtype)
        if output_shards == 1:
            dx_terms.append(_dot(dy, operand, ((last,), (1,))))
        else:
            dx_terms.append(_dot(by_shard(dy), by_shard(operand), ((last + 1,), (2,)), batch=((last,), (1,))))
        sum_dtype = jnp.promote_types(weight.dtype, compute.activation_dtype())
        d_weight = _sum_over_tokens(saved.x, dy, sum_dtype).astype(weight.dtype)
        d_weights.append(stored_gradient(d_weight, axes) if axes else d_weight)
    dx = functools.reduce(jnp.add, dx_terms).astype(saved.x_dtype.dtype)
    if output_shards > 1:
        dx = dx.sum(0, dtype=dx.dtype)
    return dx, d_weights


_matmuls.defvjp(_forward, _backward)
