"""Makes a model's initial weights on the devices. Their values depend on the seed alone, not on the mesh."""

import operator
from collections.abc import Mapping

import jax
import numpy as np

from maxtrn.hardware import runtime
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout


def init_arrays(model: ModelDef, seed: jax.Array) -> Arrays:
    """Returns the model's parameters and frozen variables in one dictionary. Call it under `jax.jit`."""
    params, frozen = model.init(jax.random.key(seed))
    return params | frozen


def init_on_host(model: ModelDef, seed: int, like: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Makes the arrays that `like` names on the host, one at a time, and moves each to its devices.

    This is for Neuron, which compiles random numbers slowly, and whose numbers differ from those of other devices.
    """

    def make(name: str, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        only_this = jax.jit(lambda seed: init_arrays(model, seed)[name].astype(wanted.dtype))
        values = np.asarray(only_this(jax.device_put(np.uint32(seed), runtime.host_device())))
        return jax.block_until_ready(jax.make_array_from_callback(wanted.shape, wanted.sharding, values.__getitem__))

    return {name: make(name, wanted) for name, wanted in like.items()}


def initial_weights(model: ModelDef, layout: Layout, seed: int) -> Arrays:
    """Returns the parameters and frozen variables that a run with `seed` starts from, sharded on `layout`."""
    like = operator.or_(*model.abstract(layout))
    if layout.device.platform == "neuron":
        return init_on_host(model, seed, like)
    shardings = {name: wanted.sharding for name, wanted in like.items()}
    return jax.jit(lambda seed: init_arrays(model, seed), out_shardings=shardings)(np.uint32(seed))
