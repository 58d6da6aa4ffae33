"""The arrays that a run carries from step to step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.random_weights import init_arrays, init_on_host
from maxtrn.optim.averaging import exchanged
from maxtrn.optim.placement import optimizer_shapes, place_optimizer
from maxtrn.optim.sparse import Optimizer
from maxtrn.parallel.layout import Layout

PyTree = Any  # Arrays, or their shapes or shardings, in any nesting of containers.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything on the devices that one training step takes and the next one needs.

    It is a JAX pytree. Make one with `init_state`, and change one with `dataclasses.replace`. A step consumes the
    state that it is given, so copy any array that you want to keep.

    Attributes:
        step: The number of steps taken, including skipped ones, as an int32 scalar.
        params: The trained parameters by dotted name, such as "layers.block.mlp.up.kernel". The layers of a stack
            share one array, of shape `[layers, ...]`.
        frozen: The variables that get no gradient, by dotted name: a LoRA base, a reference model, or running state
            such as a router's bias, which the step updates by the layer's own rule.
        opt_state: The optax optimizer's state.
        seed: A uint32 scalar. Each step's dropout and rounding are drawn from it and from `step`.

    Example:
        >>> state = maxtrn.init_state(model, optimizer, layout)
        >>> halved = {name: array / 2 for name, array in state.params.items()}
        >>> state = dataclasses.replace(state, params=halved)
    """

    step: jax.Array
    params: Arrays
    frozen: Arrays
    opt_state: optax.OptState
    seed: jax.Array

    def averaged(self) -> "TrainState":
        """Returns the state with the running mean of the weights as `params`, if `optimizer.average` keeps one.

        The live weights take the mean's place in `opt_state`, so a second call undoes the first.
        """
        params, opt_state = exchanged(self.params, self.opt_state)
        return dataclasses.replace(self, params=params, opt_state=opt_state)


def abstract_state(model: ModelDef, optimizer: Optimizer, layout: Layout, dtype: DTypeLike | None = None) -> TrainState:
    """Returns a state of `jax.ShapeDtypeStruct`s, each with its sharding on `layout`. Nothing is allocated."""
    params, frozen = model.abstract(layout, dtype)
    opt_state = place_optimizer(optimizer_shapes(model, optimizer), model, layout, dtype)
    step = jax.ShapeDtypeStruct((), jnp.int32, sharding=layout.replicated)
    seed = jax.ShapeDtypeStruct((), jnp.uint32, sharding=layout.replicated)
    return TrainState(step, params, frozen, opt_state, seed)  # type: ignore[arg-type]


def shardings_of(tree: PyTree) -> PyTree:
    """Returns `tree` with each array's sharding in its place."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def init_state(
    model: ModelDef,
    optimizer: Optimizer,
    layout: Layout,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    given: Arrays | None = None,
) -> TrainState:
    """Returns a new `TrainState`. Each device makes only its own shards, so the model need not fit on one.

    Args:
        model: The model's structure.
        optimizer: Any optax transformation.
        layout: The mesh, and the rules that shard arrays on it. The values do not depend on it.
        seed: Decides the initial weights, and later the dropout of each step.
        dtype: The type of the weights and the optimizer's state. With `jnp.bfloat16`, a step rounds them
            stochastically. The default is the model's own.
        given: Weights to start from in place of random ones, by name, sharded as `model.abstract(layout)` says. They
            are consumed.

    Example:
        >>> model = maxtrn.ModelDef(lambda rngs: MyModel(rngs=rngs))
        >>> state = maxtrn.init_state(model, optax.adamw(1e-3), maxtrn.Layout.create(fsdp=2))
    """
    like = abstract_state(model, optimizer, layout, dtype)
    given = given or {}
    missing = {name: leaf for name, leaf in (like.params | like.frozen).items() if name not in given}
    if layout.device.platform == "neuron":
        given = given | init_on_host(model, seed, missing)  # type: ignore[arg-type]
        missing = {}

    def init(seed: jax.Array, given: Arrays) -> TrainState:
        arrays = init_arrays(model, seed) | given if missing else given
        params = {name: arrays[name] for name in model.params}
        frozen = {name: arrays[name] for name in model.frozen}
        state = TrainState(jnp.zeros((), jnp.int32), params, frozen, optimizer.init(params), seed)
        return jax.tree.map(lambda x, shape: x if x.dtype == shape.dtype else x.astype(shape.dtype), state, like)

    return jax.jit(init, out_shardings=shardings_of(like), donate_argnums=1)(np.uint32(seed), given)
