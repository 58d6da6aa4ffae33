"""The shapes of an optimizer's state, and how each of its arrays is sharded."""

import jax
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from maxtrn.models.definition import ModelDef
from maxtrn.optim.sparse import Optimizer
from maxtrn.parallel.layout import Layout


def optimizer_shapes(model: ModelDef, optimizer: Optimizer) -> optax.OptState:
    """Return the optimizer's state for `model`, with a `jax.ShapeDtypeStruct` in place of each array."""
    shapes = {name: jax.ShapeDtypeStruct(info.shape, info.dtype) for name, info in model.params.items()}
    return jax.eval_shape(optimizer.init, shapes)


def owner_of(path: KeyPath, leaf: jax.Array | jax.ShapeDtypeStruct, model: ModelDef) -> str | None:
    """Return the parameter that an array of optimizer state belongs to: one that is in its path and has its shape."""
    for key in path:
        name = getattr(key, "key", "")
        if name in model.params and model.params[name].shape == leaf.shape:
            return name
    return None


def place_optimizer(
    shapes: optax.OptState, model: ModelDef, layout: Layout, dtype: DTypeLike | None = None
) -> optax.OptState:
    """Add shardings to `optimizer_shapes`.

    An array that belongs to a parameter is sharded as `Layout.optimizer_sharding` says, and if it has that parameter's
    dtype, it takes `dtype` as the parameter does. Every other array is replicated.
    """

    def place(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = owner_of(path, leaf, model)
        if name is None:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout.replicated)
        info = model.params[name]
        stored_dtype = info.stored_as(dtype) if leaf.dtype == info.dtype else leaf.dtype
        sharding = layout.optimizer_sharding(name, info.shape, info.axes)
        return jax.ShapeDtypeStruct(leaf.shape, stored_dtype, sharding=sharding)

    return jax.tree.map_with_path(place, shapes)
