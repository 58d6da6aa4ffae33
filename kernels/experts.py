"""Sending tokens to their experts, and gathering the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.parallel.layout import Axes, per_device, shards

AXIS = "expert"
Expert = Callable[[jax.Array, Sequence[jax.Array]], jax.Array]  # (tokens [count, width], one expert's weights)


def apply_experts(
    expert: Expert,
    weights: Sequence[jax.Array],
    weight_axes: Sequence[Axes],
    x: jax.Array,
    choices: jax.Array,
    gates: jax.Array,
    capacity: int | None,
) -> jax.Array:
    """For each token, the sum of its chosen experts' outputs times their gates.

    Args:
        weights: `[experts, ...]` each, with the logical axes `weight_axes`.
        x: `[batch, length, width]`, as is the result.
        choices, gates: `[batch, length, k]`. The choice -1 is none.
        capacity: the most tokens of a row that choose one expert, if that has a bound.
    """
    spread = shards("experts")

    def local(x: jax.Array, choices: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
        rows, length = x.shape[:2]
        flat = [array.reshape(rows * length, -1) for array in (x, choices, gates)]
        if capacity is None:
            mixed = _dropless(expert, weights, spread, *flat)
        else:
            mixed = _fixed(expert, weights, spread, rows * min(capacity, length), *flat)
        return mixed.reshape(rows, length, 1, -1).astype(x.dtype)

    tokens = ("batch", "seq", None)
    # Each piece of the `mlp` axis gives a partial sum.
    partial = per_device(local, (tokens, tokens, tokens, *weight_axes), ("batch", "seq", "mlp", None))
    return partial(x, choices, gates, *weights).sum(2, dtype=x.dtype)


def _queue(choices: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether each choice is of one of `experts`; its place in that one's queue; and the queues' lengths."""
    # In fp32, because Neuron's integer running sum has been wrong.
    chosen = (choices.reshape(-1, 1) == jnp.arange(experts)).astype(jnp.float32)
    places = ((chosen.cumsum(0) - 1) * chosen).sum(-1).astype(jnp.int32).reshape(choices.shape)
    return (choices >= 0) & (choices < experts), places, chosen.sum(0).astype(jnp.int32)


def _through_slots(
    run: Callable[[jax.Array], jax.Array], x: jax.Array, slots: jax.Array, gates: jax.Array, count: int
) -> Any:
    """Put each token in its `slots` of `count`, `run` those, and mix. The slot `count` is for no choice."""
    filled = jnp.zeros((count + 1, x.shape[-1]), x.dtype).at[slots].add(x[:, None])
    results = jnp.pad(run(filled[:count]), ((0, 1), (0, 0)))
    return (results[slots] * gates[..., None]).sum(1)


def _fixed(
    expert: Expert, weights: Any, spread: int, room: int, x: jax.Array, choices: jax.Array, gates: jax.Array
) -> Any:
    """Every expert gets `room` slots from every device, exchanged all to all."""
    experts = len(weights[0]) * spread
    real, places, _ = _queue(choices, experts)

    def run(filled: jax.Array) -> jax.Array:
        queues = filled.reshape(experts, room, -1)
        if spread > 1:
            queues = jax.lax.all_to_all(queues, AXIS, 0, 1, tiled=True)
        results = jax.vmap(expert)(queues, weights)
        if spread > 1:
            results = jax.lax.all_to_all(results, AXIS, 1, 0, tiled=True)
        return results.reshape(filled.shape)

    return _through_slots(run, x, jnp.where(real, choices * room + places, experts * room), gates, experts * room)


def dropless_blocks(tokens: int, k: int, experts: int) -> tuple[int, int]:
    """The count and the length of blocks that hold any routing of `tokens` to `k` of a device's `experts`."""
    if k >= experts:
        return experts, tokens
    # Rounding each queue up to whole blocks then wastes a quarter at most.
    size = -(-tokens * k // (4 * experts))
    return (tokens * k + experts * (size - 1)) // size, size


def _dropless(expert: Expert, weights: Any, spread: int, x: jax.Array, choices: jax.Array, gates: jax.Array) -> Any:
    """Queues lie end to end in blocks, each block one expert's. Shapes are static, so they allow for the worst case."""
    experts = len(weights[0])
    if spread > 1:
        # Any device's tokens may all choose this device's experts.
        x, choices, gates = jax.lax.all_gather((x, choices, gates), AXIS, tiled=True)
        choices -= jax.lax.axis_index(AXIS) * experts
    count, size = dropless_blocks(len(choices), choices.shape[1], experts)
    real, places, lengths = _queue(choices, experts)
    blocks = (-(-lengths // size)).astype(jnp.float32)
    ends = blocks.cumsum()
    starts = (ends - blocks).astype(jnp.int32) * size
    owners = jnp.minimum((jnp.arange(count)[:, None] >= ends).sum(-1), experts - 1)

    # Recomputed, or the backward pass would keep a copy of an expert's weights for every block.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(inputs: Any) -> jax.Array:
        return expert(inputs[0], [weight[inputs[1]] for weight in weights])

    def run(filled: jax.Array) -> jax.Array:
        return jax.lax.map(block, (filled.reshape(count, size, -1), owners)).reshape(filled.shape)

    slots = jnp.where(real, starts[jnp.clip(choices, 0, experts - 1)] + places, count * size)
    mixed = _through_slots(run, x, slots, gates, count * size)
    return jax.lax.psum_scatter(mixed.astype(x.dtype), AXIS, tiled=True) if spread > 1 else mixed
