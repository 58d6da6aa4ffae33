"""Muon's orthogonalisation, with whole matrices dealt out among the replicas."""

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

# Five turns of X <- pX + (qA + rA^2)X, where A = X X^T, with Keller Jordan's (p, q, r).
_TURNS, _P, _Q, _R = 5, 3.4445, -4.7750, 2.0315


def _iterate(x: jax.Array, layout: Layout | None, placed: Placed) -> jax.Array:
    """`x` is `[..., short, long]`, and `placed` has the mesh axes that cut each of its axes.

    Each product's second operand is gathered along the short side. Left to itself XLA would exchange blocks by
    permutes, which Neuron cannot route.
    """

    def cut(x: jax.Array, *sides: tuple[str, ...]) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, layout.sharding([*placed[:-2], *sides])) if layout else x

    over_short, over_long = placed[-2:]

    def turn(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        all_rows = cut(cut(x.astype(compute.operand_dtype()), over_short, over_long), (), over_long)
        gram = cut(product("...ik,...jk->...ij", x, all_rows), over_short, ())
        whole_gram = cut(cut(gram.astype(compute.operand_dtype()), over_short, ()), (), ())
        factor = cut(_Q * gram + _R * product("...ik,...kj->...ij", gram, whole_gram), over_short, ())
        return cut(_P * x + product("...ik,...kj->...ij", factor, all_rows), over_short, over_long), None

    return jax.lax.scan(turn, cut(x, over_short, over_long), length=_TURNS)[0]


def orthogonalised(matrices: Arrays, params: Mapping[str, ParameterInfo]) -> Arrays:
    """Each of `matrices` `[..., inputs, outputs]`, of norm 1 at most, with its singular values moved to about 1.

    Replicas would all do the same work. So matrices that have one shape and are cut alike are stacked, and each
    replica takes some. The other axes of the mesh keep cutting each matrix, so none is ever gathered.
    """
    layout: Layout | None = active_layout.value
    is_tall = {name: params[name].shape[-2] > params[name].shape[-1] for name in matrices}
    wide = {name: x.mT if is_tall[name] else x for name, x in matrices.items()}
    done, alike = {}, collections.defaultdict(list)
    for name, x in wide.items():
        placed = layout.place_parameter(name, params[name].shape, params[name].axes) if layout else [()] * x.ndim
        sides = placed[:-3:-1] if is_tall[name] else placed[-2:]
        if not layout or layout.mesh.shape["data"] == 1 or any(placed[:-2]):
            done[name] = _iterate(x, layout, [*placed[:-2], *sides])
        else:
            alike[x.shape[-2:], tuple(sides)].append(name)
    for (shape, cuts), names in alike.items():
        assert layout
        stack = jnp.concatenate([wide[name].reshape(-1, *shape) for name in names])
        stack = jnp.pad(stack, ((0, -len(stack) % layout.mesh.shape["data"]), (0, 0), (0, 0)))
        stack = _iterate(stack, layout, [("data",), *cuts])
        stack = jax.lax.with_sharding_constraint(stack, layout.sharding([(), *cuts]))
        ends = np.cumsum([math.prod(wide[name].shape[:-2]) for name in names])
        done |= {
            name: part.reshape(wide[name].shape) for name, part in zip(names, jnp.split(stack, ends), strict=False)
        }
    return {name: done[name].mT if is_tall[name] else done[name] for name in matrices}
