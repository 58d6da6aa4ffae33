"""Plans as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxtrn.errors import counted
from maxtrn.hardware.chips import GIB
from maxtrn.layers.configs import AttentionSizes
from maxtrn.planning.attention_costs import AttentionKind
from maxtrn.planning.memory import STATE
from maxtrn.planning.plan import Plan
from maxtrn.planning.workload import Workload
from maxtrn.tables import format_table


def size_text(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB / 10 else f"{count / 2**20:,.2f} MiB"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows as text, with the first column aligned left and the others right."""
    return format_table(rows, align="lr", indent=2, gap=3)


def memory_table(memory: Mapping[str, int]) -> str:
    kinds = {**memory, "total": sum(memory.values())}
    return table([(kind.replace("_", " "), size_text(count)) for kind, count in kinds.items()])


def advice(work: Workload, memory: Mapping[str, int], *, only_state: bool = False) -> str:
    """Returns what to change, the most promising first. With `only_state`, `memory` has no activations."""
    config = work.config
    sizes = work.sizes
    is_on_cpu = work.platform == "cpu"  # Its devices share one memory, so more of them bring none.
    activations = 0 if only_state else memory["activations"] + memory["loss"]
    for_cache = {"lower rl.sample_batch_size": memory.get("cache", 0) > memory.get("activations", memory["gradients"])}
    for_activations = {
        f"lower data.micro_batch_size below {work.split.rows}": work.split.rows > 1,
        "set train.remat=full": work.remat != "full",
        "unset train.remat_layers": work.remat == "full" and work.recomputed < 1,
        "set mesh.sequence_parallel=true": sizes["tensor"] > 1 and not work.sequence_parallel,
        "lower mesh.microbatches": work.split.microbatches > sizes["stage"],
        "lower mesh.cpu_devices": is_on_cpu and sizes["data"] * sizes["fsdp"] > 1,
        "lower data.seq_len" if is_on_cpu else "raise mesh.context or mesh.tensor": True,
    }
    for_state = {
        "move devices from mesh.data to mesh.fsdp": sizes["data"] > 1,
        "set mesh.zero1=true": sizes["data"] > 1 and not work.layout.options.zero1,
        "train adapters, with lora.rank": bool(config.model.init_from and not config.lora.rank),
        "set train.precision=bf16_sr": work.precision != "bf16_sr" and not config.lora.rank,
        "take a smaller model" if is_on_cpu else "use more devices, for mesh.fsdp or mesh.tensor": True,
    }
    if only_state:
        changes = for_cache | for_state
    elif 2 * (activations + memory.get("cache", 0)) < sum(memory.values()):
        changes = for_state | for_cache | for_activations
    else:
        changes = for_cache | for_activations | for_state
    return "To need less: " + "; or ".join([change for change, helps in changes.items() if helps][:5]) + "."


def picks_text(plan: Plan) -> str:
    """Returns what a run picks to take the step of `plan`, which has some picks."""
    return f"a run picks {' '.join(plan.picks)}, since the step as configured does not fit"


def attention_lines(kinds: Sequence[AttentionKind]) -> list[str]:
    """Returns what each kind of attention gets, and what XLA's costs. There are no lines if all get a kernel."""
    if not any(kind.xla_reason for kind in kinds):
        return []
    lines = []
    for kind in kinds:
        layers = f"{counted(kind.layers, 'layer')} with {_sizes_text(kind.sizes)}"
        xla = kind.on_xla
        kernel = kind.on_kernel
        if not kind.xla_reason:
            lines.append(f"{layers}: a kernel, {kernel.step_seconds:.3g} s a step by estimate")
            continue
        lines += [
            f"{layers}: XLA's attention, because {kind.xla_reason}",
            f"  by estimate {xla.step_seconds:.3g} s a step and {size_text(xla.scratch_bytes)} of scratch memory, "
            f"where a kernel would take {kernel.step_seconds:.3g} s and {size_text(kernel.scratch_bytes)}",
        ]
    return lines


def _sizes_text(sizes: AttentionSizes) -> str:
    parts = [f"{counted(sizes.heads, 'head')} of {sizes.head_dim}"]
    if sizes.value_width != sizes.head_dim:
        parts.append(f"values of {sizes.value_width}")
    if sizes.window:
        parts.append(f"a window of {sizes.window:,}")
    if sizes.has_sinks:
        parts.append("sinks")
    return ", ".join(parts)


def _attention_text(kinds: Sequence[AttentionKind]) -> str:
    tiled = sum(kind.layers for kind in kinds if kind.xla_reason)
    total = sum(kind.layers for kind in kinds)
    if not total:
        return "no softmax attention"
    if tiled in (0, total):
        return f"{'tiled' if tiled else 'flash'} attention"
    return f"tiled attention in {counted(tiled, 'layer')} and flash in {total - tiled}"


def _mesh_text(plan: Plan) -> str:
    mesh = plan.config.mesh
    sizes = plan.work.sizes
    extras = {
        "sequence_parallel": plan.work.sequence_parallel,
        "zero1": mesh.zero1 and sizes["data"] > 1,
        f"stage_repeats={mesh.stage_repeats}": plan.work.schedule.repeats > 1,
    }
    axes = [f"{axis}={size}" for axis, size in sizes.items() if size > 1] or ["data=1"]
    return " ".join([*axes, *filter(extras.get, extras)])


def plan_text(plan: Plan) -> str:
    facts = plan.to_dict()
    work = plan.work
    data = plan.config.data
    split = work.split
    flops = facts["flops_per_token"]
    passes = f"{split.accumulation} x {split.microbatches}" if work.sizes["stage"] > 1 else str(split.accumulation)
    passes += " micro-batch" if passes == "1" else " micro-batches"
    verdict = "It fits" if plan.fits else "It does not fit"
    busy = [
        (axis, size_text(sent), f"at {sent / plan.seconds[axis] / 1e9:.3g} GB/s", f"{plan.seconds[axis]:.3f} s")
        for axis, sent in plan.traffic.items()
        if sent
    ]
    sampling = f", {plan.seconds['sampling']:.3g} s of sampling" if "sampling" in plan.seconds else ""
    kinds = plan.attention_kinds()
    attention = [f"  {line}" for line in attention_lines(kinds)]
    program = f"  program     at least {plan.instructions or 0:,} instructions a core in one pass, by estimate"
    lines = [
        f"{plan.config.model.name} on {plan.nodes} x {plan.machine.name} ({counted(facts['devices'], 'device')})",
        f"  parameters  {facts['parameters']:,}",
        f"  FLOPs       {flops:.4g} a token, {flops * facts['tokens_per_step']:.4g} a step",
        f"  mesh        {_mesh_text(plan)}",
        f"  batch       {data.batch_size:,} x {data.seq_len:,} tokens; for a replica, {passes} of {split.rows}",
        f"  compute     {work.precision}, remat {work.remat}, {_attention_text(kinds)}",
        *([f"  picked      {picks_text(plan)}"] if plan.picks else []),
        *([program] if plan.instructions else []),
        *(["\nAttention", *attention] if attention else []),
        "\nMemory on one device",
        memory_table(plan.memory),
        f"{verdict} in {size_text(plan.usable_bytes)}." + ("" if plan.fits else f" {advice(work, plan.memory)}"),
        "\nTraffic that one device sends in a step",
        table(busy) if busy else "  none",
        f"\nPipeline bubble: {facts['bubble']:.1%}",
        f"Estimated step: {plan.step_seconds:.3g} s ({plan.seconds['compute']:.3g} s of compute{sampling}), "
        f"{facts['tokens_per_second']:,.0f} tokens/s, MFU {facts['mfu']:.0%}",
        *(f"Warning: {warning}" for warning in facts["warnings"]),
        *([f"Caution: {facts['size_caution']}"] if facts["size_caution"] else []),
        "\nAssumptions",
        *(f"  {assumption}" for assumption in facts["assumptions"]),
    ]
    return "\n".join(lines)


def ranking_text(plans: Sequence[Plan]) -> str:
    rows = [("mesh", "remat", "micro-batch", "memory", "step")]
    for plan in plans:
        figures = str(plan.work.split.rows), size_text(sum(plan.memory.values())), f"{plan.step_seconds:.3g} s"
        rows.append((_mesh_text(plan), plan.work.remat, *figures))
    return table(rows)


def comparison_text(compiled: Mapping[str, Any]) -> str:
    estimate = compiled["estimate"]
    xla = compiled["xla"]
    rows = [("", "estimate", "XLA")]
    rows += [(label, size_text(estimate[key]), size_text(xla[key])) for key, label in _COMPARED.items()]
    for axis in {**estimate["traffic"], **xla["traffic"]}:
        if any(sent := [side["traffic"].get(axis, 0) for side in (estimate, xla)]):
            rows.append((f"traffic over {axis}", size_text(sent[0]), size_text(sent[1])))
    return f"Compiled for virtual CPU devices, in fp32 because a CPU widens bf16\n{table(rows)}"


_COMPARED = {"state_bytes": f"state ({' and '.join(STATE)})", "temporary_bytes": "temporaries"}
