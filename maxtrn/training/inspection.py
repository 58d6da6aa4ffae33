"""Shows a model's gradients and activations between steps. Nothing here changes the state."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from maxtrn.kernels.compute import running
from maxtrn.layers import probes
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Batch
from maxtrn.training.gradients import Accumulation, Totals
from maxtrn.training.host_accumulation import jit_with_gradients
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState


def gradients(setup: Setup, state: TrainState, batch: Batch) -> Arrays:
    """Returns the gradients that a step on `batch` would find, by name, before any hook or clipping."""
    rows = len(jax.tree.leaves(batch)[0])
    return _gradient_function(setup, setup.passes(rows))(state, batch)


def activations(setup: Setup, state: TrainState, batch: Batch) -> Arrays:
    """Returns every probed value of a forward pass on `batch`, by name, in the order that the pass makes them."""
    numbered = _numbered_activations(setup, state, batch)
    return {name: numbered[name][1] for name in sorted(numbered, key=lambda name: int(numbered[name][0]))}


@functools.lru_cache(maxsize=4)
def _gradient_function(setup: Setup, passes: int) -> Callable[[TrainState, Batch], Arrays]:
    accumulation = Accumulation(setup.model, setup.objective, setup.layout, passes)

    def only_gradients(state: TrainState, totals: Totals, grads: Arrays) -> Arrays:
        return grads

    return jit_with_gradients(accumulation, setup.compute, only_gradients)


@functools.partial(jax.jit, static_argnums=0)
def _numbered_activations(setup: Setup, state: TrainState, batch: Batch) -> dict[str, tuple[int, jax.Array]]:
    """`jit` sorts a dictionary's keys, so each value comes with its place in the forward pass."""
    found: Arrays = {}
    # The layers run one by one, on tokens in their own order, whatever the mesh.
    unrolled = dataclasses.replace(setup.compute, remat="none", scan_layers=False)
    with running(setup.layout.for_any_rows(), unrolled), probes.collecting(found):
        setup.objective(setup.model.bind(state.params, state.frozen), batch)
    return {name: (place, value) for place, (name, value) in enumerate(found.items())}
