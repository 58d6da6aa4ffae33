"""Bytes on one device, by kind. The state is exact; the rest follows the shape of a Llama block."""

from maxtrn.kernels.attention import KEEPS_WEIGHTS_UP_TO
from maxtrn.kernels.blockwise import tile_length
from maxtrn.kernels.loss import chunk_bytes
from maxtrn.planning import gpu_estimates
from maxtrn.planning.workload import Workload

STATE = ("parameters", "optimizer")


def memory_by_kind(work: Workload) -> dict[str, int]:
    weights = work.weights
    kinds = {
        "parameters": weights.stored * work.state_bytes + weights.frozen_bytes,
        "optimizer": weights.optimizer * work.state_bytes + weights.optimizer_other_bytes,
        **(gpu_estimates.temporary_bytes(work) if work.platform == "gpu" else _temporary_bytes(work)),
    }
    return {kind: round(count) for kind, count in kinds.items()}


def _temporary_bytes(work: Workload) -> dict[str, float]:
    """On a CPU, whose compiler these were compared with, and for want of better on a Trainium."""
    weights, split, sizes, platform = work.weights, work.split, work.sizes, work.platform
    stored = weights.stored * work.state_bytes
    one_layer = weights.layer + weights.layer_experts
    # A layer's weights and its gradient are whole while it runs, and those at the model's ends all along.
    gathered = (one_layer + weights.ends) * (work.operand_bytes + work.gradient_bytes) * (sizes["fsdp"] > 1)
    padding = work.schedule.slots.size / work.shape.layers
    tokens = split.microbatches * work.tokens
    logits = 4 * tokens * work.shape.vocab_size / (sizes["tensor"] * sizes["stage"])
    return {
        # One pass's, and when there are several, their fp32 sum.
        "gradients": stored + 4 * weights.stored * (split.accumulation > 1),
        "weight_copies": gathered + 2 * weights.rearranged * padding * work.state_bytes,
        "activations": _activations(work, platform),
        # The logits, their exponentials and their gradient; the head's input and its gradient.
        "loss": 3 * min(logits, chunk_bytes(work.config.kernels, platform)) + 2 * split.microbatches * work.stream,
    }


def _activations(work: Workload, platform: str) -> float:
    """What the forward pass keeps for every layer of every tick, and what one layer's backward pass works in."""
    shape, size = work.shape, work.activation_bytes
    attention = work.tokens * 2 * (work.heads + work.kv_heads) * shape.head_dim * size  # q, k, v and the output.
    if shape.attention_dropout:
        # The scores, the weights and what is left of them, whole. Long rows keep one layer's at a time.
        whole, is_short = (
            3 * 4 * work.tokens * work.heads * work.config.data.seq_len,
            work.length <= KEEPS_WEIGHTS_UP_TO,
        )
        weights, scratch = whole * is_short, float(whole)
    elif work.config.data.seq_len <= KEEPS_WEIGHTS_UP_TO and work.sizes["context"] == 1:
        weights, scratch = work.tokens * work.heads * work.length * size, 0.0
    else:
        tile = min(work.length, tile_length(platform))
        weights, scratch = 0, 3 * 4 * work.split.rows * work.heads * tile**2 + 2 * attention * 4 / size
        if work.config.mesh.context_method == "all_gather" and work.sizes["context"] > 1:
            scratch += work.sizes["context"] * work.tokens * 2 * work.kv_heads * shape.head_dim * (size + 8)
    # A token's gate, up, and their by-products.
    hidden = (6 if shape.activation == "swiglu" else 4) * shape.mlp_width / work.sizes["tensor"] * size
    if not shape.experts:
        mlp = work.tokens * hidden
    else:
        slots = work.expert_slots()
        mlp = slots * (2 * shape.width * size + (hidden if shape.capacity_factor else 0)) + 2 * work.stream
        scratch += 0 if shape.capacity_factor else slots * hidden / (shape.experts / work.sizes["expert"])
    # Each norm keeps its input and its result in fp32; each group of products keeps its input.
    everything = 4 * work.residual * 4 / size + 2 * work.stream + attention + weights + mlp
    selective = 2 * work.residual + attention
    light = selective + (0 if shape.experts else mlp / (3 if shape.activation == "swiglu" else 4))
    kept = {"none": everything, "light": light, "selective": selective, "full": work.residual}[work.remat]
    saved = work.layer_runs * (work.recomputed * kept + (1 - work.recomputed) * everything)
    # A pipeline also holds each tick's input and output and their gradients, and a copy of the tick at work.
    ticks = work.schedule.ticks
    streams = (3 * ticks * work.residual + saved / ticks) * (work.sizes["stage"] > 1)
    return saved + streams + everything * (1.5 if work.recomputed else 0.5) + scratch
