"""Muon's orthogonalisation by Newton-Schulz iteration, with the matrices divided among the replicas."""

import collections
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels import compute
from maxtrn.kernels.matmul import product
from maxtrn.models.definition import Arrays, ParameterInfo
from maxtrn.parallel.layout import Layout, Placed, active_layout

# Each iteration is X <- pX + (qA + rA^2)X, where A = X X^T. The coefficients are Keller Jordan's.
_ITERATIONS = 5
_P = 3.4445
_Q = -4.7750
_R = 2.0315


def orthogonalised(matrices: Arrays, params: Mapping[str, ParameterInfo]) -> Arrays:
    """Move the singular values of each of `matrices` `[..., inputs, outputs]` to about 1. Their norms are at most 1.

    Data-parallel replicas would all do the same work. So matrices with the same shape and sharding are stacked, and
    each replica takes a part of the stack. The mesh's other axes keep sharding each matrix, so none is gathered whole.
    """
    layout: Layout | None = active_layout.value
    is_tall = {name: params[name].shape[-2] > params[name].shape[-1] for name in matrices}
    wide = {name: x.mT if is_tall[name] else x for name, x in matrices.items()}
    results = {}
    stackable = collections.defaultdict(list)
    for name, x in wide.items():
        placement = layout.place_parameter(name, params[name].shape, params[name].axes) if layout else [()] * x.ndim
        *leading, rows, columns = placement
        sides = (columns, rows) if is_tall[name] else (rows, columns)
        if layout and layout.mesh.shape["data"] > 1 and not any(leading):
            stackable[x.shape[-2:], sides].append(name)
        else:
            results[name] = _newton_schulz(x, layout, [*leading, *sides])
    for (_, sides), names in stackable.items():
        assert layout
        results |= _among_replicas({name: wide[name] for name in names}, layout, list(sides))
    return {name: results[name].mT if is_tall[name] else results[name] for name in matrices}


def _among_replicas(matrices: Arrays, layout: Layout, sides: Placed) -> Arrays:
    """Orthogonalise matrices of one shape as one stack that is sharded over `data`. `sides` shards each matrix."""
    stack = jnp.concatenate([x.reshape(-1, *x.shape[-2:]) for x in matrices.values()])
    stack = jnp.pad(stack, ((0, -len(stack) % layout.mesh.shape["data"]), (0, 0), (0, 0)))
    stack = _newton_schulz(stack, layout, [("data",), *sides])
    stack = jax.lax.with_sharding_constraint(stack, layout.sharding([(), *sides]))
    ends = np.cumsum([math.prod(x.shape[:-2]) for x in matrices.values()])
    parts = jnp.split(stack, ends)[:-1]  # The last part is the padding.
    return {name: part.reshape(x.shape) for (name, x), part in zip(matrices.items(), parts, strict=True)}


def _newton_schulz(x: jax.Array, layout: Layout | None, placement: Placed) -> jax.Array:
    """Orthogonalise `x` `[..., rows, columns]`, which has no more rows than columns and is sharded as `placement`.

    The second operand of each product is gathered along its rows. Left to itself, XLA would exchange blocks by
    permutes, which Neuron cannot route.
    """
    *leading, rows, columns = placement

    def shard(x: jax.Array, *sides: tuple[str, ...]) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, layout.sharding([*leading, *sides])) if layout else x

    def iteration(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        rounded = shard(x.astype(compute.operand_dtype()), rows, columns)
        all_rows = shard(rounded, (), columns)
        gram = shard(product("...ik,...jk->...ij", x, all_rows), rows, ())
        rounded_gram = shard(gram.astype(compute.operand_dtype()), rows, ())
        whole_gram = shard(rounded_gram, (), ())
        factor = shard(_Q * gram + _R * product("...ik,...kj->...ij", gram, whole_gram), rows, ())
        return shard(_P * x + product("...ik,...kj->...ij", factor, all_rows), rows, columns), None

    return jax.lax.scan(iteration, shard(x, rows, columns), length=_ITERATIONS)[0]
