"""Loops whose length the compiler does not know. They have no gradient, and Neuron cannot compile them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

State = TypeVar("State")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def counted_loop(body: Callable[[jax.Array, State], State], state: State, count: jax.Array | int, usual: int) -> State:
    """Run `state = body(index, state)` `count` times.

    The `usual` count is recorded in the program, where `planning/roofline.py` reads it to estimate the loop's time.
    """
    with jax.named_scope(f"expected_trips={usual}"):
        return jax.lax.fori_loop(0, count, body, state)


def scan_as_it_is(
    body: Callable[[State, Inputs], tuple[State, Outputs]], state: State, inputs: Inputs
) -> tuple[State, Outputs]:
    """Compute `jax.lax.scan`, with the length hidden from XLA so that it cannot overlap the iterations.

    On a GPU, XLA hides a loop's collectives by running parts of two iterations at once. That suits a loop over layers.
    In a loop over micro-batches it would hold a second set of activations, and all the next iteration's gathered
    weights.
    """
    length = len(jax.tree.leaves(inputs)[0])
    body = jax.jit(body)  # It is then traced only once, for its shapes and for the loop.

    def iteration(index: jax.Array, carry: tuple[State, Outputs]) -> tuple[State, Outputs]:
        state, outputs = carry
        state, output = body(state, jax.tree.map(lambda x: x[index], inputs))
        return state, jax.tree.map(lambda stacked, one: stacked.at[index].set(one), outputs, output)

    _, output_shapes = jax.eval_shape(body, state, jax.tree.map(lambda x: x[0], inputs))
    outputs = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), output_shapes)
    return counted_loop(iteration, (state, outputs), jax.lax.optimization_barrier(length), length)
