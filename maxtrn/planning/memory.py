"""The bytes that one device needs, by kind. The state is exact, and the rest assumes a block like Llama's."""

from maxtrn.kernels.loss import chunk_bytes
from maxtrn.planning import gpu_estimates
from maxtrn.planning.attention import gets_kernel, softmax_bytes
from maxtrn.planning.workload import Layer, Workload

STATE = ("parameters", "optimizer")  # The kinds that last from one step to the next.


def memory_by_kind(work: Workload) -> dict[str, int]:
    """Returns the bytes of the `STATE`, and of the gradients, weight copies, activations and loss."""
    weights = work.weights
    widening = 4 - work.state_bytes
    optimizer = weights.optimizer * work.state_bytes + weights.optimizer_in_fp32 * widening
    kinds = {
        "parameters": weights.stored * work.state_bytes + weights.stored_in_fp32 * widening + weights.frozen_bytes,
        "optimizer": optimizer + weights.optimizer_other_bytes,
        **(gpu_estimates.temporary_bytes(work) if work.platform == "gpu" else _temporary_bytes(work)),
    }
    # Matrices in NF4 are widened only for the products of one input, such as an expert's three matrices.
    kinds["weight_copies"] += 3 * weights.widened * max(2, work.operand_bytes)
    for kind, count in _teachers_bytes(work.teacher).items() if work.teacher else ():
        kinds[kind] += count
    return {kind: round(count) for kind, count in kinds.items()}


def _teachers_bytes(work: Workload) -> dict[str, float]:
    """Returns what a teacher's forward pass works in. It saves nothing, and its weights are among the parameters."""

    def one_layer(layer: Layer) -> float:
        _, attention_scratch = softmax_bytes(work, layer, gets_kernel(work, layer))
        hidden = work.dense_hidden_bytes(layer.mlp) + work.expert_slots(layer.mlp) * work.hidden_bytes(layer.mlp)
        return 2 * work.stream_bytes + max(work.attention_bytes(layer) + attention_scratch, 2 * hidden)

    weights = work.weights
    gathered = weights.layer + work.expert_weights + weights.outside_layers if work.sizes["fsdp"] > 1 else 0
    # The two models' logits share one chunk, so the teacher's add only what room the student's leave in it.
    limit = chunk_bytes(work.config.kernels, work.platform)
    logits = min(8 * work.logits, limit) - min(4 * work.logits, limit)
    return {
        "weight_copies": (gathered + weights.rearranged) * work.activation_bytes,
        "activations": work.largest(one_layer),
        "loss": 2 * logits + work.split.microbatches * work.stream_bytes,
    }


def _temporary_bytes(work: Workload) -> dict[str, float]:
    """Returns all but the state, as XLA's CPU compiler allots it. For want of better, it serves for Trainium too."""
    weights = work.weights
    gradients = weights.stored * work.state_bytes
    if work.split.accumulation > 1:
        gradients += 4 * weights.stored  # The sum over the passes, in fp32.

    with_empty_slots = work.schedule.slots.size / work.schedule.layers
    copies = 2 * weights.rearranged * with_empty_slots * work.state_bytes
    if work.sizes["fsdp"] > 1:
        # A layer's weights and their gradients are whole while it runs, and those outside the layers all along.
        gathered = weights.layer + work.expert_weights + weights.outside_layers
        copies += gathered * (work.operand_bytes + work.gradient_bytes)

    # The loss holds the logits, their exponentials and their gradient, and the head's input and its gradient.
    logits = min(4 * work.logits, chunk_bytes(work.config.kernels, work.platform))
    loss = 3 * logits + 2 * work.split.microbatches * work.stream_bytes
    return {"gradients": gradients, "weight_copies": copies, "activations": _activation_bytes(work), "loss": loss}


def _activation_bytes(work: Workload) -> float:
    """Returns what the forward pass saves for every run of a layer, plus what one layer's backward pass works in."""

    def saved_by(layer: Layer) -> float:
        return work.saved_bytes(layer, _bytes_without_remat(work, layer))

    def backward_pass(layer: Layer) -> float:
        _, attention_scratch = softmax_bytes(work, layer, gets_kernel(work, layer))
        in_use = _bytes_without_remat(work, layer) * (1.5 if work.recomputed else 0.5)
        return in_use + attention_scratch + layer.delta_rule.scratch_bytes + work.dropless_scratch_bytes(layer.mlp)

    saved = work.layer_runs * work.mean(saved_by)
    total = saved + work.largest(backward_pass) + 3 * work.table_row_bytes  # With a projection, and their gradient.
    if work.sizes["stage"] > 1:
        # A pipeline also holds each tick's input and output and their gradients, and a copy of the tick at work.
        ticks = work.schedule.ticks
        total += 3 * ticks * work.residual_bytes + saved / ticks
    return total


def _bytes_without_remat(work: Workload, layer: Layer) -> float:
    """Returns all that a layer's backward pass needs from its forward pass."""
    # Each of the two norms saves its input and its result in fp32, and the mixer and the MLP each save their input.
    norms = 4 * work.residual_bytes * 4 / work.activation_bytes
    attention_weights, _ = softmax_bytes(work, layer, gets_kernel(work, layer))
    mixer = work.stream_bytes + work.attention_bytes(layer) + attention_weights

    mlp = layer.mlp
    copies = 6 if mlp.is_gated else 4  # Of the hidden units: before and after the activation, with its by-products.
    total = norms + mixer + work.stream_bytes + copies * work.dense_hidden_bytes(mlp)
    if not mlp.experts:
        return total
    if mlp.is_dropless:
        return total + work.stream_bytes + work.dropless_saved_bytes(mlp)
    slot = 2 * work.shape.width * work.activation_bytes + copies * work.hidden_bytes(mlp)  # With its input and output.
    return total + 2 * work.stream_bytes + work.expert_slots(mlp) * slot
