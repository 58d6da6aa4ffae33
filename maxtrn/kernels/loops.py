"""Loops whose count of turns the compiler does not know. Neuron has none, and they have no gradient."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

State = TypeVar("State")


def counted_loop(body: Callable[[jax.Array, State], State], state: State, count: jax.Array | int, usual: int) -> State:
    """`state = body(index, state)`, `count` times. The `usual` count is for `planning/roofline.py` to price it by."""
    with jax.named_scope(f"expected_trips={usual}"):
        return jax.lax.fori_loop(0, count, body, state)


def scan_as_it_is(body: Callable[[State, Any], tuple[State, Any]], state: State, inputs: Any) -> tuple[State, Any]:
    """`jax.lax.scan`, with its length hidden from XLA.

    On a GPU, XLA overlaps a loop's collectives by running parts of two turns at once. That suits a loop over layers.
    For one over micro-batches it holds a second set of activations, and the next turn's weights gathered whole.
    """
    length = len(jax.tree.leaves(inputs)[0])
    body = jax.jit(body)  # So that it is traced once, for its shapes and for the loop.

    def turn(index: jax.Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, output = body(carry[0], jax.tree.map(lambda x: x[index], inputs))
        return state, jax.tree.map(lambda whole, part: whole.at[index].set(part), carry[1], output)

    output = jax.eval_shape(body, state, jax.tree.map(lambda x: x[0], inputs))[1]
    outputs = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), output)
    return counted_loop(turn, (state, outputs), jax.lax.optimization_barrier(length), length)
