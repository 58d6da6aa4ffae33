"""A running average of the weights, which a run validates and saves in place of the latest weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from maxtrn.models.definition import Arrays
from maxtrn.optim.sparse import SparseState, without


class Average(NamedTuple):
    """The optimizer state of `averaging`: the number of steps taken, and the averaged weights."""

    steps: jax.Array
    weights: Arrays


def averaging(share: float) -> optax.GradientTransformation:
    """Return a transformation that leaves the updates unchanged, and keeps an average of the weights in its state.

    The average reaches back over about `share` of the steps taken so far, so it does not need the run's length.
    """

    def init(params: Arrays) -> Average:
        return Average(jnp.zeros((), jnp.int32), params)

    def update(updates: Arrays, state: Average, params: Arrays) -> tuple[Arrays, Average]:
        rate = 1 / (1 + share * state.steps)
        new_params = optax.apply_updates(params, updates)
        return updates, Average(state.steps + 1, optax.incremental_update(new_params, state.weights, rate))  # type: ignore[arg-type]

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def exchanged(params: Arrays, opt_state: optax.OptState) -> tuple[Arrays, optax.OptState]:
    """Swap `params` with the averaged weights in `opt_state`. Without averaging, return both unchanged."""
    if isinstance(opt_state, SparseState):  # Its tables have no average.
        dense, others = exchanged(without(params, opt_state.squares), opt_state.others)
        return params | dense, opt_state._replace(others=others)
    if not isinstance(opt_state, tuple) or not opt_state:
        return params, opt_state
    *others, average = opt_state
    if not isinstance(average, Average):
        return params, opt_state
    return average.weights, (*others, average._replace(weights=params))
