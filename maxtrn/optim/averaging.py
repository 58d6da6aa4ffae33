"""A running mean of the weights, which is what a run validates and saves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from maxtrn.models.definition import Arrays


class Average(NamedTuple):
    steps: jax.Array
    weights: Arrays


def averaging(share: float) -> optax.GradientTransformation:
    """Changes no update. Its mean reaches back over about `share` of the steps so far, so it needs no run's length."""

    def update(updates: Any, state: Average, params: Any = None) -> tuple[Any, Average]:
        rate = 1 / (1 + share * state.steps)
        new = optax.apply_updates(params, updates)
        return updates, Average(state.steps + 1, optax.incremental_update(new, state.weights, rate))  # type: ignore[arg-type]

    return optax.GradientTransformation(lambda params: Average(jnp.zeros((), jnp.int32), params), update)  # type: ignore[arg-type]


def exchanged(params: Arrays, opt_state: Any) -> tuple[Arrays, Any]:
    """The mean in the place of `params`, and `params` in its. With no mean, the two as they are."""
    if not (isinstance(opt_state, tuple) and opt_state and isinstance(mean := opt_state[-1], Average)):
        return params, opt_state
    return mean.weights, (*opt_state[:-1], mean._replace(weights=params))
