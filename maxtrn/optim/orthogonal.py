"""Muon's orthogonalisation, with whole matrices dealt out among the replicas."""

import collections
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels.matmul import product
from maxtrn.models.definition import Arrays, ParameterInfo
from maxtrn.parallel.layout import Layout, active_layout

# Five turns of X <- pX + (qA + rA^2)X, where A = X X^T, with Keller Jordan's (p, q, r).
_TURNS, _P, _Q, _R = 5, 3.4445, -4.7750, 2.0315


def _iterate(x: jax.Array, place: Callable[[jax.Array], jax.Array] = lambda x: x) -> jax.Array:
    """`x` is `[..., short, long]`."""

    def turn(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        gram = product("...ik,...jk->...ij", x, x)
        factor = _Q * gram + _R * product("...ik,...kj->...ij", gram, gram)
        return place(_P * x + product("...ik,...kj->...ij", factor, x)), None

    return jax.lax.scan(turn, place(x), length=_TURNS)[0]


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
        placed = layout.place_parameter(name, params[name].shape, params[name].axes) if layout else []
        if not layout or layout.mesh.shape["data"] == 1 or any(placed[:-2]):
            done[name] = _iterate(x)
        else:
            alike[x.shape[-2:], tuple(placed[:-3:-1] if is_tall[name] else placed[-2:])].append(name)
    for (shape, cuts), names in alike.items():
        assert layout
        stack = jnp.concatenate([wide[name].reshape(-1, *shape) for name in names])
        stack = jnp.pad(stack, ((0, -len(stack) % layout.mesh.shape["data"]), (0, 0), (0, 0)))
        place = functools.partial(jax.lax.with_sharding_constraint, shardings=layout.sharding([("data",), *cuts]))
        stack = jax.lax.with_sharding_constraint(_iterate(stack, place), layout.sharding([(), *cuts]))
        ends = np.cumsum([math.prod(wide[name].shape[:-2]) for name in names])
        done |= {
            name: part.reshape(wide[name].shape) for name, part in zip(names, jnp.split(stack, ends), strict=False)
        }
    return {name: done[name].mT if is_tall[name] else done[name] for name in matrices}
