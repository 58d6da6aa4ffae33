"""Bytes that one device sends in a step, by mesh axis, with ring collectives."""

import math
from collections.abc import Iterator

from maxtrn.config.layouts import AXES
from maxtrn.planning.workload import Workload

_TURNS = 5  # Of Muon's orthogonalisation.


def gather_share(devices: int) -> float:
    """The share of an array that each device sends to gather or to scatter it. An all-reduce does both."""
    return (devices - 1) / devices


def traffic_by_axis(work: Workload) -> dict[str, int]:
    shape, sizes, split, weights = work.shape, work.sizes, work.split, work.weights
    share = {axis: gather_share(size) for axis, size in sizes.items()}
    runs, passes, size = split.accumulation * work.layer_runs, split.accumulation, work.activation_bytes
    micro_batches, again = passes * split.microbatches, work.recomputed
    sent, extra = dict.fromkeys(AXES, 0.0), work.subject.has_reference

    # In halves of an all-reduce: four all-reduces a layer, two at the model's ends, and what remat repeats.
    repeated = 2 * (work.remat == "full") + work.sequence_parallel * (1 + (work.remat != "full"))
    ends = 4 + 2 * work.sequence_parallel
    sent["tensor"] = share["tensor"] * work.stream * (runs * (8 + 4 * extra + again * repeated) + micro_batches * ends)

    # Each use gathers a layer's weights, forward and backward, and scatters their gradient.
    layer = weights.layer + weights.layer_experts
    sent["fsdp"] = share["fsdp"] * runs * layer * ((2 + extra) * work.operand_bytes + work.gradient_bytes)
    sent["fsdp"] += share["fsdp"] * passes * weights.ends * ((1 + extra) * work.activation_bytes + work.gradient_bytes)
    sent["data"] = 2 * share["data"] * weights.stored * (4 if passes > 1 else work.state_bytes)
    # The axes that cut tokens but not these weights add up their gradients at each use.
    dense = (runs * weights.layer + passes * weights.ends) * work.gradient_bytes / sizes["fsdp"]
    sent["expert"] = 2 * share["expert"] * dense
    sent["context"] = (
        2 * share["context"] * (dense + runs * weights.layer_experts * work.gradient_bytes / sizes["fsdp"])
    )

    # Keys and values go round forward and backward, and their fp32 gradients once.
    keys = work.tokens * 2 * work.kv_heads * shape.head_dim * (sizes["context"] - 1)
    sent["context"] += runs * keys * (size * (2 + extra + again * (work.remat == "full")) + 4)
    if shape.experts:
        slots = work.expert_slots() if shape.capacity_factor else work.tokens * sizes["expert"]
        sent["expert"] += runs * (4 + 2 * again) * share["expert"] * slots * shape.width * size
    if sizes["stage"] > 1:
        sent["stage"] = passes * 2 * work.schedule.ticks * work.residual
        sent["stage"] += micro_batches * 8 * share["stage"] * work.residual
        sent["stage"] += passes * 2 * share["stage"] * weights.rearranged * work.state_bytes
    for axis, count in _orthogonalising(work):
        sent[axis] += share[axis] * count
    return {axis: round(count) for axis, count in sent.items()}


def _orthogonalising(work: Workload) -> Iterator[tuple[str, float]]:
    """Muon's part, once a step: mesh axes, each with the bytes of arrays that are gathered or scattered over it."""
    layout, size = work.layout, work.activation_bytes
    for name in work.subject.orthogonalised:
        info = work.subject.model.params[name]
        placed = layout.place_parameter(name, info.shape, info.axes)
        sides = sorted(zip(info.shape[-2:], placed[-2:], strict=True), key=lambda side: side[0])
        (short, over_short), (long, over_long) = sides
        matrices = math.prod(info.shape[:-2]) / math.prod(map(layout.size, placed[:-2]))
        if not any(placed[:-2]):  # Each replica takes some of the matrices, and they gather the results.
            yield "data", 4 * matrices * short * long / layout.size((*over_short, *over_long))
            matrices /= work.sizes["data"]
        # Each turn sums a Gram matrix over the long side's cuts. Over the short side's, it gathers that and the
        # matrix.
        for axis in over_long:
            yield axis, _TURNS * matrices * 2 * 4 * short * short / layout.size(over_short)
        for axis in over_short:
            yield axis, _TURNS * matrices * size * short * (short + long / layout.size(over_long))
