"""Mixture of experts: sending each token to the experts that it chose, and combining their outputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike

from maxtrn.kernels import compute
from maxtrn.kernels.loops import counted_loop
from maxtrn.kernels.matmul import gathered_as
from maxtrn.parallel.layout import Axes, per_device, shards

AXIS = "expert"
Weights = Sequence[jax.Array]
Expert = Callable[[jax.Array, Weights], jax.Array]  # Takes tokens `[count, width]` and one expert's weights.


@jax.named_scope("experts")
def apply_experts(
    expert: Expert,
    weights: Weights,
    weight_axes: Sequence[Axes],
    x: jax.Array,
    choices: jax.Array,
    gates: jax.Array,
    capacity: int | None,
) -> jax.Array:
    """For each token, sum the outputs of its chosen experts, each multiplied by its gate.

    Args:
        expert: the function that one expert computes.
        weights: the experts' weights, each `[experts, ...]`.
        weight_axes: the logical axes of each of `weights`.
        x: the tokens, `[batch, length, width]`. The result has the same shape.
        choices: `[batch, length, k]`, the experts that each token chose. -1 means no expert.
        gates: `[batch, length, k]`, the weight of each choice.
        capacity: the most tokens of a row that choose one expert, or None if there is no such bound.
    """
    devices = shards("experts")
    weights = [gathered_as(weight, axes, _weight_dtype()) for weight, axes in zip(weights, weight_axes, strict=True)]

    def on_one_device(x: jax.Array, choices: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
        rows, length = x.shape[:2]
        tokens, choices, gates = (array.reshape(rows * length, -1) for array in (x, choices, gates))
        if capacity is None:
            out = _dropless(expert, weights, devices, tokens, choices, gates)
        else:
            out = _with_capacity(expert, weights, devices, rows * min(capacity, length), tokens, choices, gates)
        return out.reshape(rows, length, 1, -1).astype(x.dtype)

    token_axes = ("batch", "seq", None)
    input_axes = (token_axes, token_axes, token_axes, *weight_axes)
    # Each shard of the `mlp` axis gives a partial sum.
    partial_sums = per_device(on_one_device, input_axes, ("batch", "seq", "mlp", None))(x, choices, gates, *weights)
    return partial_sums.sum(2, dtype=x.dtype)


def _weight_dtype() -> DTypeLike:
    """Return the dtype that the weights may be rounded to ahead of time. FP8 must be rounded once, from fp32."""
    return jnp.float32 if compute.current().precision == "fp8" else compute.operand_dtype()


def running_sum(x: jax.Array, axis: int) -> jax.Array:
    """Compute `x.cumsum(axis)`.

    Neuron would receive a cumulative sum as a window as wide as the axis, so there it is a few shifted sums.
    """
    if compute.device().platform != "neuron":
        return x.cumsum(axis)
    shift = 1
    while shift < x.shape[axis]:
        padding = [(shift, -shift, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
        x += jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
        shift *= 2
    return x


def _queue(choices: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Put the choices `[tokens, k]` in a queue for each expert.

    Returns:
        Whether each choice names one of the `experts`, its position in that expert's queue, and the queues' lengths.
    """
    # This is in fp32 because Neuron's cumulative sum of integers has given wrong results.
    one_hot = (choices.reshape(-1, 1) == jnp.arange(experts)).astype(jnp.float32)
    positions = ((running_sum(one_hot, 0) - 1) * one_hot).sum(-1).astype(jnp.int32).reshape(choices.shape)
    is_valid = (choices >= 0) & (choices < experts)
    return is_valid, positions, one_hot.sum(0).astype(jnp.int32)


def _dispatch_and_combine(
    run: Callable[[jax.Array], jax.Array], x: jax.Array, slots: jax.Array, gates: jax.Array, slot_count: int
) -> jax.Array:
    """Copy each token to its `slots` `[tokens, k]`, `run` the experts on all slots, and sum each token's results.

    The extra slot `slot_count` takes the choices of no expert, and its result is 0.
    """
    inputs = jnp.zeros((slot_count + 1, x.shape[-1]), x.dtype).at[slots].add(x[:, None])
    results = jnp.pad(run(inputs[:slot_count]), ((0, 1), (0, 0)))
    return (results[slots] * gates[..., None]).sum(1)


def _with_capacity(
    expert: Expert, weights: Weights, devices: int, capacity: int, x: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """Give every expert `capacity` slots from every device, and exchange those with an all-to-all."""
    experts = len(weights[0]) * devices
    slot_count = experts * capacity
    is_valid, positions, _ = _queue(choices, experts)

    def run(inputs: jax.Array) -> jax.Array:
        queues = inputs.reshape(experts, capacity, -1)
        if devices > 1:
            queues = jax.lax.all_to_all(queues, AXIS, 0, 1, tiled=True)
        results = jax.vmap(expert)(queues, weights)
        if devices > 1:
            results = jax.lax.all_to_all(results, AXIS, 1, 0, tiled=True)
        return results.reshape(inputs.shape)

    slots = jnp.where(is_valid, choices * capacity + positions, slot_count)
    return _dispatch_and_combine(run, x, slots, gates, slot_count)


class Blocks(NamedTuple):
    """The blocks of tokens that one device's experts process when no token is dropped.

    Attributes:
        room: how many blocks it takes to hold any routing.
        size: the tokens in each block.
        usual: how many blocks are computed when the tokens are spread evenly over the experts.
    """

    room: int
    size: int
    usual: int


def dropless_blocks(tokens: int, k: int, experts: int, devices: int, platform: str) -> Blocks:
    """Size the blocks for `tokens` that each choose `k` experts, where each of `devices` holds `experts` of them."""
    most_choices = tokens * min(k, experts)

    def worst_case(size: int) -> int:
        return (most_choices + experts * (size - 1)) // size

    if platform == "neuron":
        # Neuron has no loop whose length depends on the data, so it computes every block.
        if k >= experts:
            return Blocks(experts, tokens, experts)
        # At this size, rounding each queue up to whole blocks wastes a quarter at most.
        size = math.ceil(most_choices / (4 * experts))
        return Blocks(worst_case(size), size, worst_case(size))
    # With even routing a queue is four blocks, and rounding it up wastes half a block on average.
    size = math.ceil(tokens * k / (4 * experts * devices))
    return Blocks(worst_case(size), size, min(worst_case(size), math.ceil(4.5 * experts)))


def _dropless(
    expert: Expert, weights: Weights, devices: int, x: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """Lay the experts' queues end to end in blocks, with room for the worst case, and run each block's expert on it.

    `jax.lax.ragged_dot` is meant for this, but on GPUs and CPUs XLA turns it into a product of every expert with
    every token.
    """
    experts = len(weights[0])
    platform = compute.device().platform
    if devices > 1:
        # All the tokens of any device may choose this device's experts.
        x, choices, gates = jax.lax.all_gather((x, choices, gates), AXIS, tiled=True)
        choices -= jax.lax.axis_index(AXIS) * experts
    count, size, usual = dropless_blocks(len(choices), choices.shape[1], experts, devices, platform)
    is_valid, positions, queue_lengths = _queue(choices, experts)
    blocks_per_expert = (-(-queue_lengths // size)).astype(jnp.float32)  # Rounded up.
    end_blocks = blocks_per_expert.cumsum()
    first_slots = (end_blocks - blocks_per_expert).astype(jnp.int32) * size
    owners = jnp.minimum((jnp.arange(count)[:, None] >= end_blocks).sum(-1), experts - 1)
    used = None if platform == "neuron" else end_blocks[-1].astype(jnp.int32)

    def run(inputs: jax.Array) -> jax.Array:
        return _run_blocks(expert, usual, inputs.reshape(count, size, -1), weights, owners, used).reshape(inputs.shape)

    slots = jnp.where(is_valid, first_slots[jnp.clip(choices, 0, experts - 1)] + positions, count * size)
    out = _dispatch_and_combine(run, x, slots, gates, count * size)
    if devices > 1:
        out = jax.lax.psum_scatter(out.astype(x.dtype), AXIS, tiled=True)
    return out


_BlockInputs = tuple[jax.Array, Weights, jax.Array, jax.Array | None]  # The arrays that `_run_blocks` takes.
_BlockGradients = tuple[jax.Array, Weights]  # Of the blocks and of the weights.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run_blocks(
    expert: Expert, usual: int, blocks: jax.Array, weights: Weights, owners: jax.Array, used: jax.Array | None
) -> jax.Array:
    """Run each of `blocks` `[count, size, width]` through the expert that `owners` `[count]` names.

    Only the first `used` blocks are run, and the others give zeros. With `used=None`, all are run.
    """

    def run(blocks: jax.Array, weights: Weights, owners: jax.Array, used: jax.Array | None) -> jax.Array:
        weights_of = _weights_by_expert(weights)

        def one_block(index: jax.Array, results: jax.Array) -> jax.Array:
            result = expert(blocks[index], weights_of(owners[index]))
            return results.at[index].set(result.astype(blocks.dtype))

        return counted_loop(one_block, jnp.zeros_like(blocks), len(blocks) if used is None else used, usual)

    # Under a plain `vmap` over replicas or stages, such a loop would copy all of its state in every iteration.
    return sequential_vmap(run)(blocks, weights, owners, used)


def _run_blocks_forward(
    expert: Expert, usual: int, blocks: jax.Array, weights: Weights, owners: jax.Array, used: jax.Array | None
) -> tuple[jax.Array, _BlockInputs]:
    return _run_blocks(expert, usual, blocks, weights, owners, used), (blocks, weights, owners, used)


def _run_blocks_backward(
    expert: Expert, usual: int, saved: _BlockInputs, d_results: jax.Array
) -> tuple[jax.Array, Weights, None, None]:
    """Recompute each block. Otherwise the forward pass would have to save hidden units for the worst case."""

    def run(
        blocks: jax.Array, weights: Weights, owners: jax.Array, used: jax.Array | None, d_results: jax.Array
    ) -> _BlockGradients:
        weights_of = _weights_by_expert(weights)

        def one_block(index: jax.Array, gradients: _BlockGradients) -> _BlockGradients:
            d_blocks, d_weights = gradients
            result, backward = jax.vjp(expert, blocks[index], weights_of(owners[index]))
            d_block, d_expert = backward(d_results[index].astype(result.dtype))
            d_weights = [total.at[owners[index]].add(part) for total, part in zip(d_weights, d_expert, strict=True)]
            return d_blocks.at[index].set(d_block), d_weights

        zeros: _BlockGradients = jnp.zeros_like(blocks), [jnp.zeros(weight.shape, jnp.float32) for weight in weights]
        d_blocks, d_weights = counted_loop(one_block, zeros, len(blocks) if used is None else used, usual)
        return d_blocks, tuple(d.astype(weight.dtype) for d, weight in zip(d_weights, weights, strict=True))

    d_blocks, d_weights = sequential_vmap(run)(*saved, d_results)
    return d_blocks, d_weights, None, None


_run_blocks.defvjp(_run_blocks_forward, _run_blocks_backward)


def _weights_by_expert(weights: Weights) -> Callable[[jax.Array], list[jax.Array]]:
    """Return a function from an expert's index to its weights.

    The weights are rounded once, outside the loop. Converting one expert's back to fp32 costs nothing, and keeps its
    gradient in fp32.
    """
    rounded = [weight.astype(_weight_dtype()) for weight in weights]
    return lambda index: [weight[index].astype(jnp.float32) for weight in rounded]
