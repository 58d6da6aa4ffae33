"""The planner's memory and compute time on a GPU. Their shape follows what `check --compile` shows of real steps."""

import math

from maxtrn.hardware.chips import Machine
from maxtrn.kernels import compute
from maxtrn.kernels.backends import cudnn
from maxtrn.kernels.blockwise import tile_length
from maxtrn.kernels.loss import chunk_bytes
from maxtrn.planning.gpu_speeds import GpuSpeeds
from maxtrn.planning.workload import Workload
from maxtrn.registry import Rows

# Bytes that XLA's tiled attention moves for each score, forward and backward. Flash attention moves none.
_BYTES_PER_SCORE = 49
# How often the kernels between a layer's products read or write a token's hidden units, and its part of the stream.
_MLP_PASSES, _STREAM_PASSES = 8, 50


def uses_flash_attention(work: Workload) -> bool:
    """Whether attention gets cuDNN, or a kernel of the user's that is taken to be as good. If not, XLA tiles it."""
    asked = work.config.kernels.attention
    if asked == "xla" or work.shape.attention_dropout:
        return False
    is_bf16, is_packed = work.precision != "fp32", compute.packs_documents(work.config)
    is_refused = cudnn.refusal(_queries(work), _capability(work), is_bf16, is_packed, _needs_whole_mask(work))
    return asked not in ("auto", "cudnn") or not is_refused


def _queries(work: Workload) -> tuple[int, ...]:
    return work.split.rows, work.length, work.heads, work.shape.head_dim


def _capability(work: Workload) -> tuple[int, int]:
    return work.chip.cuda.compute_capability if work.chip and work.chip.cuda else (0, 0)


def _needs_whole_mask(work: Workload) -> bool:
    is_windowed = 0 < work.shape.sliding_window < work.config.data.seq_len
    return not work.subject.model.module_type.causal or (is_windowed and work.sizes["context"] > 1)


def _cudnn_blocks(work: Workload) -> int:
    """Into how many blocks cuDNN's packed calls cut a row. 0: it needs no mask. 1: it reads a whole one."""
    if _needs_whole_mask(work):
        return 1
    blocks = math.ceil(work.length / cudnn.block_length(_queries(work), _capability(work)))
    return blocks if compute.packs_documents(work.config) else 0


def temporary_bytes(work: Workload) -> dict[str, float]:
    """All but the state, at the step's peak. That is as the backward pass starts, or else as it ends."""
    weights, sizes = work.weights, work.sizes
    is_scanned = compute.scans_layers(work.config, "gpu")
    saved, layer_work = _activation_bytes(work, is_scanned)
    gradients = weights.stored * work.state_bytes
    copies = 0.0
    if work.operand_bytes < work.state_bytes and not is_scanned and sizes["fsdp"] == 1:
        copies += weights.stored * work.operand_bytes  # Narrowed once, for both passes.
    if sizes["fsdp"] > 1:
        # The layer at work and the next are whole, as are their gradients until they have been scattered.
        copies += 2 * (weights.layer + weights.layer_experts) * (work.operand_bytes + work.gradient_bytes)
    # The head is narrowed, and its gradient summed whole. To be scattered, that is transposed.
    table = work.shape.vocab_size * work.shape.width / (sizes["tensor"] * sizes["stage"])
    head = table * (work.activation_bytes + 4 * work.subject.trained * (2 if sizes["fsdp"] > 1 else 1))
    logits = 4 * work.split.microbatches * work.tokens * work.shape.vocab_size / (sizes["tensor"] * sizes["stage"])
    loss = head + 1.5 * min(logits, chunk_bytes(work.config.kernels, "gpu"))
    # A scan's stack of gradients exists from the start. Unrolled, gradients take the place of what was saved.
    held_gradients = gradients if is_scanned or sizes["stage"] > 1 else max(0, gradients - saved)
    return {
        "gradients": held_gradients + 4 * weights.stored * (work.split.accumulation > 1),
        "weight_copies": copies + 2 * weights.rearranged * work.state_bytes,
        "activations": saved + max(0, layer_work - loss / 2),
        "loss": loss,
    }


def _activation_bytes(work: Workload, is_scanned: bool) -> tuple[float, float]:
    """What the forward pass saves in all, and what one layer's backward pass works in."""
    shape, size = work.shape, work.activation_bytes
    attention = work.tokens * 2 * (work.heads + work.kv_heads) * shape.head_dim * size  # q, k, v and the output.
    hidden = shape.mlp_width / work.sizes["tensor"] * size  # One token's units.
    first_products = 2 if shape.activation == "swiglu" else 1
    if not shape.experts:
        mlp = work.tokens * hidden * (first_products + 1)
    else:
        slots = work.expert_slots()
        mlp = slots * (2 * shape.width * size + (3 * hidden if shape.capacity_factor else 0))
    everything = 2 * work.residual + 2 * work.stream + attention + mlp
    if is_scanned or work.sizes["stage"] > 1:
        # In a loop XLA cannot fuse across the two passes, so by-products of the norms and the activation are kept too.
        everything += mlp + 4 * work.residual * 4 / size
    selective = 2 * work.residual + attention
    light = selective + (0 if shape.experts else work.tokens * hidden * first_products)
    kept = {"none": everything, "light": light, "selective": selective, "full": work.residual}[work.remat]
    saved = work.layer_runs * (work.recomputed * kept + (1 - work.recomputed) * everything)
    saved += 3 * work.schedule.ticks * work.residual * (work.sizes["stage"] > 1)
    scratch: float
    if uses_flash_attention(work):
        scratch = cudnn.WORKSPACE_BYTES_PER_VALUE * math.prod(_queries(work)) * max(1, _cudnn_blocks(work))
    else:
        keys = work.config.data.seq_len if shape.attention_dropout else min(work.length, tile_length("gpu"))
        queries = work.length if shape.attention_dropout else keys
        scratch = 3 * 4 * work.split.rows * work.heads * queries * keys + 2 * attention * 4 / size
    return saved, everything * work.recomputed + scratch


def compute_seconds(work: Workload, machine: Machine) -> float:
    """The time in which one device's kernels run in a step."""
    speeds, flops = GpuSpeeds(machine), work.flops()
    products = flops.linear / speeds.product(work.operand_bytes) + flops.head / speeds.product(work.activation_bytes)
    return products + _attention_seconds(work, speeds) + _other_bytes(work) / speeds.memory


def _attention_seconds(work: Workload, speeds: GpuSpeeds) -> float:
    shape, length = work.shape, work.config.data.seq_len
    is_flash, is_causal = uses_flash_attention(work), work.subject.model.module_type.causal
    reads_mask = is_flash and _cudnn_blocks(work) == 1

    def keys_seen(letter: str) -> float:
        if not is_causal or shape.attention_dropout:
            return length
        skips = letter == "S" and shape.sliding_window and not reads_mask and work.sizes["context"] == 1
        window = min(shape.sliding_window, length) if skips else length
        # XLA also computes the hidden half of the tiles on the diagonal.
        return window * (1 - window / length / 2) + (0 if is_flash else min(work.length, tile_length("gpu")) / 2)

    keys = sum(map(keys_seen, shape.window_pattern)) / len(shape.window_pattern)
    # In forward passes. The backward pass is five products to their two.
    passes = 3.5 + work.subject.has_reference + work.recomputed * (work.remat == "full")
    scores = work.split.accumulation * work.layer_runs * work.tokens * work.heads * keys * passes
    if is_flash:
        return 4 * scores * shape.head_dim / speeds.flash_attention(reads_mask)
    arithmetic = 4 * shape.head_dim / speeds.product(work.activation_bytes)
    return scores * max(_BYTES_PER_SCORE / 3.5 / speeds.memory, arithmetic)


def _other_bytes(work: Workload) -> float:
    """What the norms, activations, softmax and optimizer move. They wait for memory, and not for arithmetic."""
    shape, sizes, split = work.shape, work.sizes, work.split
    tokens = work.expert_slots(computed=True) if shape.experts else work.tokens
    hidden = tokens * shape.mlp_width / sizes["tensor"] * work.activation_bytes
    layer = _MLP_PASSES * hidden + _STREAM_PASSES * (work.stream + work.residual) / 2
    # FP8 finds each tensor's largest value, and writes it both ways round.
    layer *= (1 + work.recomputed / 8) * (2 if work.precision == "fp8" else 1)
    logits = split.microbatches * work.tokens * shape.vocab_size / (sizes["tensor"] * sizes["stage"])
    loss = logits * (18 if work.config.train.needs.rows is Rows.PAIRS else 10)
    weights = work.weights.stored * (6 + 12 * (split.accumulation > 1))  # Narrowing them, and adding to their gradient.
    update = work.weights.optimizer * 4 * work.state_bytes
    return split.accumulation * (work.layer_runs * layer + loss + weights) + update
