"""The shapes of an optimizer's state, and where each array of it is kept."""

from typing import Any

import jax
import optax

from maxtrn.models.definition import ModelDef
from maxtrn.parallel.layout import Layout


def optimizer_shapes(model: ModelDef, optimizer: optax.GradientTransformation) -> Any:
    shapes = {name: jax.ShapeDtypeStruct(info.shape, info.dtype) for name, info in model.params.items()}
    return jax.eval_shape(optimizer.init, shapes)


def owner_of(path: Any, leaf: Any, model: ModelDef) -> str | None:
    """The parameter whose name and shape an array of optimizer state has."""
    names = (getattr(key, "key", "") for key in path)
    return next((name for name in names if name in model.params and model.params[name].shape == leaf.shape), None)


def place_optimizer(shapes: Any, model: ModelDef, layout: Layout, dtype: Any = None) -> Any:
    """`shapes` with shardings. An array that has an owner follows it, and takes `dtype` as it does."""

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if not (name := owner_of(path, leaf, model)):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout.replicated)
        info = model.params[name]
        kind = dtype if dtype and leaf.dtype == info.dtype else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape, kind, sharding=layout.optimizer_sharding(name, info.shape, info.axes))

    return jax.tree.map_with_path(place, shapes)
