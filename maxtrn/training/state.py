"""Everything on the devices that a run carries from step to step."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from maxtrn.hardware import runtime
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.optim.averaging import exchanged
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

    def averaged(self) -> "TrainState":
        """With `optimizer.average`, the mean and the live weights change places. A second call undoes it."""
        params, opt_state = exchanged(self.params, self.opt_state)
        return dataclasses.replace(self, params=params, opt_state=opt_state)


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
    model: ModelDef,
    optimizer: optax.GradientTransformation,
    layout: Layout,
    seed: int = 0,
    dtype: Any = None,
    given: Arrays | None = None,
) -> TrainState:
    """A new state, made straight into its shards. Its values do not depend on `layout`.

    With `dtype=jnp.bfloat16` the weights and the optimizer's state are bf16, and a step rounds them stochastically.
    `given` are weights to start from, sharded as `model.abstract` says. They are consumed.
    """
    like, given = abstract_state(model, optimizer, layout, dtype), given or {}
    missing = {name: leaf for name, leaf in (like.params | like.frozen).items() if name not in given}
    if layout.device.platform == "neuron":
        given, missing = given | _init_on_host(model, seed, missing), {}

    def init(seed: jax.Array, given: Arrays) -> TrainState:
        arrays = (operator.or_(*model.init(jax.random.key(seed))) if missing else {}) | given
        params, frozen = ({name: arrays[name] for name in group} for group in (model.params, model.frozen))
        state = TrainState(jnp.zeros((), jnp.int32), params, frozen, optimizer.init(params), seed)
        return jax.tree.map(lambda x, shape: x if x.dtype == shape.dtype else x.astype(shape.dtype), state, like)

    return jax.jit(init, out_shardings=shardings_of(like), donate_argnums=1)(np.uint32(seed), given)


def _init_on_host(model: ModelDef, seed: int, like: Arrays) -> Arrays:
    """Neuron compiles random numbers slowly, and has not those of other devices. The host holds one array at a time."""

    def make(name: str, leaf: Any) -> jax.Array:
        only = jax.jit(lambda seed: operator.or_(*model.init(jax.random.key(seed)))[name].astype(leaf.dtype))
        values = np.asarray(only(jax.device_put(np.uint32(seed), runtime.host_device())))
        return jax.block_until_ready(jax.make_array_from_callback(leaf.shape, leaf.sharding, values.__getitem__))

    return {name: make(name, leaf) for name, leaf in like.items()}
