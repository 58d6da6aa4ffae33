"""A step's time, from peak figures and a few stated assumptions."""

import math
from collections.abc import Mapping

from maxtrn.config.layouts import AXES, Sizes
from maxtrn.hardware.chips import Machine
from maxtrn.planning.workload import Workload

_LINK_EFFICIENCY = 0.7
_OVERLAPPED = ("data", "fsdp")


def _efficiency(machine: Machine) -> float:
    """Published Llama runs reach 23 to 32% MFU on Trainium and 40 to 50% on GPUs, with all their overheads."""
    return 0.4 if machine.name.startswith("trn") else 0.6


def _flops(work: Workload) -> tuple[float, float]:
    """FLOPs that one device really does in a step: in the layers' linear products, and in all else."""
    shape, sizes, weights = work.shape, work.sizes, work.weights
    runs = work.split.accumulation * work.layer_runs
    linear = 2 * work.tokens * weights.layer
    experts = 0.0
    if shape.experts:
        experts = 2 * work.expert_slots() * weights.layer_experts * sizes["expert"] / shape.experts
    # Causal, so half of the square. Its backward pass works the scores out again.
    attention = 2 * work.tokens * work.config.data.seq_len * work.heads * shape.head_dim
    again, full = work.recomputed, work.remat == "full"
    mlp = 0 if shape.experts else 4 * work.tokens * shape.width * shape.mlp_width / sizes["tensor"]  # Gate and up.
    # A dropless block is recomputed whatever the setting.
    passes = 2 + work.subject.trained + work.subject.has_reference
    products = linear * passes + experts * (passes + again + (not shape.capacity_factor) * 2 / 3)
    products += again * (linear - mlp / 2 if full else mlp * (work.remat != "light"))
    head = 2 * (passes + 1) * work.tokens * shape.vocab_size * shape.width / (sizes["tensor"] * sizes["stage"])
    micro_batches = work.split.accumulation * work.split.microbatches
    return runs * products, runs * attention * (3.5 + work.subject.has_reference + again * full) + micro_batches * head


def within_node(axis: str, sizes: Sizes, machine: Machine) -> int:
    """How many of the devices along `axis` share a node."""
    inner = math.prod(sizes[other] for other in AXES[AXES.index(axis) + 1 :])
    return math.gcd(sizes[axis], machine.devices // inner) if machine.devices % inner == 0 else 1


def seconds_by_kind(work: Workload, traffic: Mapping[str, int], machine: Machine) -> dict[str, float]:
    chip = machine.chip
    other_peak = chip.fp32_tflops if work.precision == "fp32" else chip.bf16_tflops
    products, other = _flops(work)
    compute = products / (chip.fp8_tflops if work.precision == "fp8" else other_peak) + other / other_peak
    seconds = {"compute": compute / 1e12 / _efficiency(machine)}
    for axis, sent in traffic.items():
        inside = within_node(axis, work.sizes, machine)
        # A ring leaves a node at one place; an all-to-all leaves it from every device.
        outside = 0 if inside == work.sizes[axis] else sent / (1 if axis in ("expert", "stage") else inside)
        seconds[axis] = max(sent / machine.link_gbytes, outside / machine.network_gbytes) / 1e9 / _LINK_EFFICIENCY
    return seconds


def step_seconds(seconds: Mapping[str, float]) -> float:
    hidden = sum(seconds[axis] for axis in _OVERLAPPED)
    # Overlap is never perfect, which also ranks the lighter of two hidden loads first.
    return sum(seconds.values()) - 0.9 * min(hidden, seconds["compute"])


def assumptions(machine: Machine) -> list[str]:
    return [
        f"Products run at {_efficiency(machine):.0%} of the peak, and links at {_LINK_EFFICIENCY:.0%} of "
        f"{machine.link_gbytes:g} GB/s within a node and {machine.network_gbytes:.3g} GB/s between nodes, a device.",
        "Nine tenths of the data and fsdp traffic hides behind compute. No other traffic does.",
        f"{machine.usable_memory:.0%} of a device's {machine.chip.memory_gib:g} GiB can be used.",
        "MFU is against the bf16 peak and counts attention's masked half, so FP8 and long rows raise it.",
        *filter(None, [machine.caveat]),
        "These are estimates from published figures. None has been checked on this hardware.",
    ]
