"""Matrix products in the run's precision, forward and backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.kernels import compute


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of operands in the run's precision, with an fp32 result."""
    dtype = compute.operand_dtype()
    # A GPU would otherwise round fp32 operands to TF32, and disagree with the laptop.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`[..., inputs] @ [inputs, outputs]`, in the activations' type."""
    return _matmul(x.dtype, weight.dtype, x, weight)


# Autodiff would multiply the fp32 cotangent as it is, and so run the backward pass at fp32 speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(x_dtype: Any, weight_dtype: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _forward(x_dtype, weight_dtype, x, weight)[0]


def _forward(x_dtype: Any, weight_dtype: Any, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    x, weight = x.astype(compute.operand_dtype()), weight.astype(compute.operand_dtype())
    return product("...i,io->...o", x, weight).astype(compute.activation_dtype()), (x, weight)


def _backward(x_dtype: Any, weight_dtype: Any, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    return (product("...o,io->...i", dy, weight).astype(x_dtype), product("...i,...o->io", x, dy).astype(weight_dtype))


_matmul.defvjp(_forward, _backward)
