"""The memory and time of sampling a step's completions, for an objective that learns from them."""

import math
from typing import NamedTuple

import jax

from maxtrn.config.layouts import replicas
from maxtrn.hardware.chips import Machine
from maxtrn.layers import nf4
from maxtrn.layers.configs import LayerConfig
from maxtrn.planning.workload import Workload

_MEMORY_SHARE = 0.7  # Of the peak bandwidth. Decoding waits for memory, or for the links if it must gather weights.
ASSUMPTION = (
    f"Sampling takes all of rl.max_tokens. Each token reads the weights and the whole cache, at {_MEMORY_SHARE:.0%} of "
    "the peak. The time of the rewards, and the memory of a reward model, are not counted."
)


class Memory(NamedTuple):
    """The bytes that one device needs for sampling.

    Attributes:
        cache_bytes: The keys, values and states of the completions that it samples at once.
        weight_bytes: Its copy of the weights, gathered and rounded, or 0 if there is no room for one.
    """

    cache_bytes: int
    weight_bytes: int


def memory(work: Workload, usable_bytes: float, stored_bytes: float) -> Memory:
    """Returns what sampling takes of a device's `usable_bytes`, beside the parameters, which are `stored_bytes`."""
    rows = math.ceil(_rows_at_once(work) / replicas(work.sizes))
    cache = rows * sum(_row_bytes(work, layer) for layer in work.subject.layers)
    copy = _copy_bytes(work)
    # This is the sampler's own rule. Without the copy, it gathers the weights again for each token.
    has_copy = copy <= (usable_bytes - stored_bytes - cache) / 2
    return Memory(round(cache), round(copy * has_copy))


def seconds(work: Workload, machine: Machine, held: Memory, pass_seconds: float) -> float:
    """Returns the time of sampling, for each training step.

    Args:
        work: The training step.
        machine: Where it runs.
        held: What the sampler holds there.
        pass_seconds: The time of a forward pass over all the step's rows.
    """
    config = work.config
    rl = config.rl
    copy = _copy_bytes(work)
    token_seconds = (copy + held.cache_bytes) / ((machine.chip.memory_gbytes or math.inf) * 1e9)
    if not held.weight_bytes:
        token_seconds += copy * (1 - 1 / (work.sizes["fsdp"] * work.sizes["stage"])) / (machine.link_gbytes * 1e9)
    decoding = math.ceil(config.data.batch_size / _rows_at_once(work)) * rl.max_tokens * token_seconds / _MEMORY_SHARE
    prompts = pass_seconds * (1 - rl.max_tokens / config.data.seq_len) / rl.samples
    return (prompts + decoding) / rl.iterations


def _rows_at_once(work: Workload) -> int:
    rl = work.config.rl
    return rl.prompts_at_once(work.config.data.batch_size, rl.samples) * rl.samples


def _copy_bytes(work: Workload) -> float:
    weights = work.weights
    values = (weights.layer + weights.layer_experts) * len(work.subject.layers) + weights.outside_layers
    quantised = weights.quantised * len(work.subject.layers)
    operand_bytes = max(2, work.operand_bytes)  # Sampling is never in FP8.
    return (values - quantised) * operand_bytes + quantised * nf4.BYTES_PER_VALUE


def _row_bytes(work: Workload, layer: LayerConfig) -> float:
    """Returns the bytes that one device holds of a layer's cache for one completion."""
    cache = jax.eval_shape(lambda: layer.mixer.init_cache(1, work.config.data.seq_len))
    values = sum(array.size for array in jax.tree.leaves(cache))
    attention = layer.mixer.attention_sizes()
    tensor = work.sizes["tensor"]
    if attention is None:  # A recurrent state, which stays in fp32.
        return 4 * values / tensor
    is_divided = hasattr(cache, "head_axes") and attention.kv_heads % tensor == 0
    return values * work.activation_bytes / (tensor if is_divided else 1)
