"""The planner's memory and compute time on a GPU. The formulas follow what `check --compile` shows of real steps."""

from maxtrn.hardware.chips import Machine
from maxtrn.kernels import compute
from maxtrn.kernels.loss import chunk_bytes
from maxtrn.planning import attention
from maxtrn.planning.gpu_speeds import GpuSpeeds
from maxtrn.planning.workload import Layer, Workload
from maxtrn.registry import Rows

# How often the kernels between a layer's products read or write a token's hidden units, and its part of the stream.
_MLP_PASSES = 8
_STREAM_PASSES = 50
# The bytes that a block of dropless experts moves for each weight of its expert, and for each value of its tokens.
_BLOCK_WEIGHT_BYTES = 20
_BLOCK_TOKEN_BYTES = 36


def temporary_bytes(work: Workload) -> dict[str, float]:
    """Returns the bytes of all but the state, at the step's peak. That is as the backward pass starts, or ends."""
    weights = work.weights
    is_scanned = compute.scans_layers(work.config, "gpu")
    is_pipelined = work.sizes["stage"] > 1
    has_fsdp = work.sizes["fsdp"] > 1
    saved, backward_pass = _activation_bytes(work, is_in_loop=is_scanned or is_pipelined)

    # In a loop, the stack of gradients exists from the start. Unrolled, they take the place of what was saved.
    gradients = weights.stored * work.state_bytes
    if not (is_scanned or is_pipelined):
        gradients = max(0, gradients - saved)
    if work.split.accumulation > 1:
        gradients += 4 * weights.stored  # The sum over the passes, in fp32.
    if has_fsdp and work.has_dropless_experts:
        # Their stack of gradients is scattered along an inner axis, for which XLA holds a transposed copy of it.
        shards = work.sizes["stage"] * work.sizes["fsdp"]
        gradients += len(work.subject.layers) * weights.layer_experts / shards * work.gradient_bytes

    copies = 2 * weights.rearranged * work.state_bytes
    if has_fsdp:
        # The layer at work and the next are whole, as are their gradients until they have been scattered.
        copies += 2 * (weights.layer + work.expert_weights) * (work.operand_bytes + work.gradient_bytes)
    elif work.operand_bytes < work.state_bytes and not is_scanned:
        copies += weights.stored * work.operand_bytes  # They are cast once, for both passes.

    # The head is cast, and its gradient is summed whole in fp32. To be scattered, the gradient is also transposed.
    head_gradient_bytes = 4 * work.subject.trained_share * (2 if has_fsdp else 1)
    head = work.vocabulary * work.shape.width * (work.activation_bytes + head_gradient_bytes)
    loss = head + 1.5 * min(4 * work.logits, chunk_bytes(work.config.kernels, "gpu"))
    # The layers' backward pass reuses the loss's memory, but for the head's gradient if FSDP does not scatter that.
    activations = saved + max(0, backward_pass - (loss if has_fsdp else loss / 2))
    return {"gradients": gradients, "weight_copies": copies, "activations": activations, "loss": loss}


def _activation_bytes(work: Workload, is_in_loop: bool) -> tuple[float, float]:
    """Returns what the forward pass saves in all, and what one layer's backward pass works in."""

    def without_remat(layer: Layer) -> float:
        mlp = _mlp_bytes(work, layer)
        total = 2 * work.residual_bytes + 2 * work.stream_bytes + work.attention_bytes(layer) + mlp
        if is_in_loop:
            # XLA cannot fuse across the two passes there, so by-products of the norms and the activation are saved too.
            total += mlp + 4 * work.residual_bytes * 4 / work.activation_bytes
        return total

    def backward_pass(layer: Layer) -> float:
        _, attention_scratch = attention.softmax_bytes(work, layer, attention.gets_kernel(work, layer))
        scratch = max(attention_scratch, layer.delta_rule.scratch_bytes, work.dropless_scratch_bytes(layer.mlp))
        return without_remat(layer) * work.recomputed + scratch

    saved = work.layer_runs * work.mean(lambda layer: work.saved_bytes(layer, without_remat(layer)))
    saved += 3 * work.table_row_bytes  # With a projection, and their gradient.
    if work.sizes["stage"] > 1:
        saved += 3 * work.schedule.ticks * work.residual_bytes
    return saved, work.largest(backward_pass)


def _mlp_bytes(work: Workload, layer: Layer) -> float:
    """Returns what a layer's MLP saves without remat."""
    mlp = layer.mlp
    copies = mlp.first_products + 1  # Of the hidden units.
    dense = copies * work.dense_hidden_bytes(mlp)
    if mlp.is_dropless:
        return dense + work.dropless_saved_bytes(mlp)
    input_and_output = 2 * work.shape.width * work.activation_bytes
    return dense + work.expert_slots(mlp) * (input_and_output + copies * work.hidden_bytes(mlp))


def compute_seconds(work: Workload, machine: Machine) -> float:
    """Returns the time for which one device's kernels run in a step."""
    speeds = GpuSpeeds(machine)
    flops = work.flops()
    products = flops.linear / speeds.product(work.operand_bytes) + flops.head / speeds.product(work.activation_bytes)
    return products + attention.step_seconds(work, machine) + _memory_bound_bytes(work) / speeds.memory


def _memory_bound_bytes(work: Workload) -> float:
    """Returns what the norms, activations, softmax and optimizer move in a step. They wait for memory alone."""

    def hidden_bytes(layer: Layer) -> float:
        return work.dense_hidden_bytes(layer.mlp) + work.expert_slots(layer.mlp) * work.hidden_bytes(layer.mlp)

    def block_bytes(layer: Layer) -> float:
        if not layer.mlp.is_dropless:
            return 0
        block_tokens = work.expert_slots(layer.mlp) * work.shape.width
        return _BLOCK_WEIGHT_BYTES * work.block_weights(layer.mlp) + _BLOCK_TOKEN_BYTES * block_tokens

    one_layer = _MLP_PASSES * work.mean(hidden_bytes) + _STREAM_PASSES * (work.stream_bytes + work.residual_bytes) / 2
    one_layer = (one_layer + work.mean(block_bytes)) * (1 + work.recomputed / 8)
    if work.precision == "fp8":
        one_layer *= 2  # FP8 finds each tensor's largest value, and writes the tensor both ways round.
    one_layer += work.mean(lambda layer: layer.delta_rule.moved_bytes)
    loss = work.logits * (18 if work.config.train.needs.rows in (Rows.PAIRS, Rows.FEEDBACK) else 10)
    # Each pass casts the weights. If there are several passes, each also adds to the sum of the gradients.
    weights = work.weights.stored * (18 if work.split.accumulation > 1 else 6)
    update = work.weights.optimizer * 4 * work.state_bytes
    return work.split.accumulation * (work.layer_runs * one_layer + loss + weights) + update
