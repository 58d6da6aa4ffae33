"""Sending tokens to their experts, and gathering the results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from maxtrn.kernels import compute
from maxtrn.kernels.loops import counted_loop
from maxtrn.kernels.matmul import gathered_as
from maxtrn.parallel.layout import Axes, per_device, shards

AXIS = "expert"
Expert = Callable[[jax.Array, Sequence[jax.Array]], jax.Array]  # (tokens [count, width], one expert's weights)


@jax.named_scope("experts")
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
    weights = [gathered_as(weight, axes, _weight_dtype()) for weight, axes in zip(weights, weight_axes, strict=True)]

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


def _weight_dtype() -> Any:
    """What the weights may be rounded to ahead of their products. FP8 is rounded once, straight from fp32."""
    return jnp.float32 if compute.current().precision == "fp8" else compute.operand_dtype()


def running_sum(x: jax.Array, axis: int) -> jax.Array:
    """`x.cumsum(axis)`. Neuron would get that as a window as wide as the axis, so there it is a few shifted sums."""
    if compute.device().platform != "neuron":
        return x.cumsum(axis)
    for doubling in range((x.shape[axis] - 1).bit_length()):
        shifts = [(2**doubling, -(2**doubling), 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
        x += jax.lax.pad(x, jnp.zeros((), x.dtype), shifts)
    return x


def _queue(choices: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether each choice is of one of `experts`; its place in that one's queue; and the queues' lengths."""
    # In fp32, because Neuron's integer running sum has been wrong.
    chosen = (choices.reshape(-1, 1) == jnp.arange(experts)).astype(jnp.float32)
    places = ((running_sum(chosen, 0) - 1) * chosen).sum(-1).astype(jnp.int32).reshape(choices.shape)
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


class Blocks(NamedTuple):
    """The blocks of tokens that a device's experts take when none is dropped."""

    room: int  # How many hold any routing.
    size: int  # Tokens in each.
    usual: int  # How many are computed when tokens are spread evenly.


def dropless_blocks(tokens: int, k: int, experts: int, spread: int, platform: str) -> Blocks:
    """For `tokens` that each choose `k` experts, of which this device has `experts`, as do `spread - 1` others."""
    most = tokens * min(k, experts)
    if platform == "neuron":
        # It has no loop whose length depends on the data, so it computes every block. Rounding each queue up to whole
        # blocks then wastes a quarter at most.
        size = tokens if k >= experts else -(-most // (4 * experts))
        room = experts if k >= experts else (most + experts * (size - 1)) // size
        return Blocks(room, size, room)
    # An even queue is four blocks, and rounding it up wastes half a block on average.
    size = -(-tokens * k // (4 * experts * spread))
    room = (most + experts * (size - 1)) // size
    return Blocks(room, size, min(room, math.ceil(4.5 * experts)))


def _dropless(expert: Expert, weights: Any, spread: int, x: jax.Array, choices: jax.Array, gates: jax.Array) -> Any:
    """Queues lie end to end in blocks, each block one expert's. There is room for the worst case.

    `jax.lax.ragged_dot` is for this, but on GPUs and CPUs XLA turns it into every expert's product with every token.
    """
    experts, platform = len(weights[0]), compute.device().platform
    if spread > 1:
        # Any device's tokens may all choose this device's experts.
        x, choices, gates = jax.lax.all_gather((x, choices, gates), AXIS, tiled=True)
        choices -= jax.lax.axis_index(AXIS) * experts
    count, size, usual = dropless_blocks(len(choices), choices.shape[1], experts, spread, platform)
    real, places, lengths = _queue(choices, experts)
    blocks = (-(-lengths // size)).astype(jnp.float32)
    ends = blocks.cumsum()
    starts = (ends - blocks).astype(jnp.int32) * size
    owners = jnp.minimum((jnp.arange(count)[:, None] >= ends).sum(-1), experts - 1)
    used = None if platform == "neuron" else ends[-1].astype(jnp.int32)

    def run(filled: jax.Array) -> jax.Array:
        return _run_blocks(expert, usual, filled.reshape(count, size, -1), weights, owners, used).reshape(filled.shape)

    slots = jnp.where(real, starts[jnp.clip(choices, 0, experts - 1)] + places, count * size)
    mixed = _through_slots(run, x, slots, gates, count * size)
    return jax.lax.psum_scatter(mixed.astype(x.dtype), AXIS, tiled=True) if spread > 1 else mixed


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run_blocks(expert: Expert, usual: int, blocks: jax.Array, weights: Any, owners: jax.Array, used: Any) -> jax.Array:
    """Each of the first `used` of `blocks` `[count, size, width]` through the expert that `owners` `[count]` names.

    With `used=None` that is all of them. The others give zeros.
    """

    def run(blocks: jax.Array, weights: Any, owners: jax.Array, used: Any) -> jax.Array:
        weights_of = _weights_by_expert(weights)

        def one_block(index: jax.Array, results: jax.Array) -> jax.Array:
            return results.at[index].set(expert(blocks[index], weights_of(owners[index])).astype(blocks.dtype))

        return counted_loop(one_block, jnp.zeros_like(blocks), len(blocks) if used is None else used, usual)

    # Under a `vmap` over replicas or stages, such a loop would copy all of its state in every turn.
    return sequential_vmap(run)(blocks, weights, owners, used)


def _run_blocks_backward(expert: Expert, usual: int, saved: Any, d_results: jax.Array) -> Any:
    """Each block is run again, or the forward pass would have to keep its hidden units for the worst case."""

    def run(blocks: jax.Array, weights: Any, owners: jax.Array, used: Any, d_results: jax.Array) -> Any:
        weights_of = _weights_by_expert(weights)

        def one_block(index: jax.Array, gradients: Any) -> Any:
            d_blocks, d_weights = gradients
            result, backward = jax.vjp(expert, blocks[index], weights_of(owners[index]))
            d_block, d_own = backward(d_results[index].astype(result.dtype))
            added = [whole.at[owners[index]].add(part) for whole, part in zip(d_weights, d_own, strict=True)]
            return d_blocks.at[index].set(d_block), added

        zeros = jnp.zeros_like(blocks), [jnp.zeros(weight.shape, jnp.float32) for weight in weights]
        d_blocks, d_weights = counted_loop(one_block, zeros, len(blocks) if used is None else used, usual)
        return d_blocks, tuple(d.astype(weight.dtype) for d, weight in zip(d_weights, weights, strict=True))

    return *sequential_vmap(run)(*saved, d_results), None, None


_run_blocks.defvjp(lambda *arguments: (_run_blocks(*arguments), arguments[2:]), _run_blocks_backward)


def _weights_by_expert(weights: Any) -> Callable[[jax.Array], list[jax.Array]]:
    """They are narrowed once, outside the loop. Widening one expert's costs nothing, and keeps its gradient fp32."""
    narrow = [weight.astype(_weight_dtype()) for weight in weights]
    return lambda owner: [weight[owner].astype(jnp.float32) for weight in narrow]
