"""Looking inside the model between steps. Nothing here changes the state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from maxtrn.kernels.compute import running
from maxtrn.layers import probes
from maxtrn.models.definition import Arrays
from maxtrn.training.gradients import Accumulation
from maxtrn.training.host_accumulation import with_gradients
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState


def gradients(setup: Setup, state: TrainState, batch: Any) -> Arrays:
    return _gradient_finder(setup, setup.passes(len(jax.tree.leaves(batch)[0])))(state, batch)


@functools.lru_cache(maxsize=4)
def _gradient_finder(setup: Setup, passes: int) -> Callable[[TrainState, Any], Arrays]:
    stages = Accumulation(setup.model, setup.objective, setup.layout, passes)
    return with_gradients(stages, setup.compute, lambda state, loss, grads: grads)


@functools.partial(jax.jit, static_argnums=0)
def _activations(setup: Setup, state: TrainState, batch: Any) -> Any:
    found: Arrays = {}
    # The layers run one by one on tokens in their own order, whatever the mesh.
    with (
        running(setup.layout.for_any_rows(), dataclasses.replace(setup.compute, remat="none", scan_layers=False)),
        probes.collecting(found),
    ):
        setup.objective(setup.model.bind(state.params, state.frozen), batch)
    # jit sorts a dictionary's keys, so each value brings its place in the forward pass.
    return {name: (place, value) for place, (name, value) in enumerate(found.items())}


def activations(setup: Setup, state: TrainState, batch: Any) -> Arrays:
    found = _activations(setup, state, batch)
    return {name: found[name][1] for name in sorted(found, key=lambda name: int(found[name][0]))}
