"""Everything on the devices that a run carries from step to step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from maxtrn.hardware import runtime
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.optim.placement import optimizer_shapes, place_optimizer
from maxtrn.parallel.layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    step: jax.Array  # Steps taken, skipped ones too.
    params: Arrays
    frozen: Arrays
    opt_state: Any
    seed: jax.Array


def abstract_state(
    model: ModelDef, optimizer: optax.GradientTransformation, layout: Layout, dtype: Any = None
) -> TrainState:
    """The state's shapes, each with its sharding on `layout`."""
    params, frozen = model.abstract(layout, dtype)
    opt_state = place_optimizer(optimizer_shapes(model, optimizer), model, layout, dtype)
    step, seed = (jax.ShapeDtypeStruct((), kind, sharding=layout.replicated) for kind in (jnp.int32, jnp.uint32))
    return TrainState(step, params, frozen, opt_state, seed)  # type: ignore[arg-type]


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def init_state(
    model: ModelDef, optimizer: optax.GradientTransformation, layout: Layout, seed: int = 0, dtype: Any = None
) -> TrainState:
    """A new state, made straight into its shards. Its values do not depend on `layout`.

    With `dtype=jnp.bfloat16` the weights and the optimizer's state are bf16, and a step rounds them stochastically.
    """
    like = abstract_state(model, optimizer, layout, dtype)

    def init(seed: jax.Array, made: Any = None) -> TrainState:
        params, frozen = made or model.init(jax.random.key(seed))
        state = TrainState(jnp.zeros((), jnp.int32), params, frozen, optimizer.init(params), seed)
        return jax.tree.map(lambda x, shape: x if x.dtype == shape.dtype else x.astype(shape.dtype), state, like)

    made = _init_on_host(model, seed, (like.params, like.frozen)) if layout.device.platform == "neuron" else None
    return jax.jit(init, out_shardings=shardings_of(like), donate_argnums=1)(np.uint32(seed), made)


def _init_on_host(model: ModelDef, seed: int, like: Any) -> Any:
    """Neuron compiles random numbers slowly, and has not those of other devices. The host holds one array at a time."""
    leaves, structure = jax.tree.flatten(like)

    def make(index: int, leaf: Any) -> jax.Array:
        only = jax.jit(lambda seed: jax.tree.leaves(model.init(jax.random.key(seed)))[index].astype(leaf.dtype))
        values = np.asarray(only(jax.device_put(np.uint32(seed), runtime.host_device())))
        return jax.block_until_ready(jax.make_array_from_callback(leaf.shape, leaf.sharding, values.__getitem__))

    return jax.tree.unflatten(structure, [make(index, leaf) for index, leaf in enumerate(leaves)])
