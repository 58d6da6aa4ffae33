"""Everything on the devices that a run carries from step to step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    step: jax.Array  # Steps taken, skipped ones too.
    params: Arrays
    frozen: Arrays
    opt_state: Any
    seed: jax.Array


def abstract_state(model: ModelDef, optimizer: optax.GradientTransformation, layout: Layout) -> TrainState:
    """The state's shapes, each with its sharding on `layout`."""
    params, frozen = model.abstract(layout)

    def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        # Optimizer state lies where its parameter does, if it has that parameter's name and shape.
        owners = (params.get(getattr(key, "key", None)) for key in path)  # type: ignore[arg-type]
        owner = next((param for param in owners if param is not None and param.shape == leaf.shape), None)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=owner.sharding if owner else layout.replicated)

    opt_state = jax.tree.map_with_path(placed, jax.eval_shape(optimizer.init, params))
    step, seed = (jax.ShapeDtypeStruct((), dtype, sharding=layout.replicated) for dtype in (jnp.int32, jnp.uint32))
    return TrainState(step, params, frozen, opt_state, seed)  # type: ignore[arg-type]


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def init_state(model: ModelDef, optimizer: optax.GradientTransformation, layout: Layout, seed: int = 0) -> TrainState:
    """A new state, made straight into its shards. Its values do not depend on `layout`."""

    def init(seed: jax.Array) -> TrainState:
        params, frozen = model.init(jax.random.key(seed))
        return TrainState(jnp.zeros((), jnp.int32), params, frozen, optimizer.init(params), seed)

    return jax.jit(init, out_shardings=shardings_of(abstract_state(model, optimizer, layout)))(np.uint32(seed))
