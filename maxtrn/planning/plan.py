"""Estimates a config's step on a named machine, and searches for the best mesh."""

import itertools
import math
from collections.abc import Iterator

from maxtrn.config.checking import bpe_size
from maxtrn.config.layouts import (
    Sizes,
    check_layout,
    clashes,
    divisors,
    nearest_layouts,
    no_layout,
    replicas,
    working_layouts,
)
from maxtrn.config.schema import Config
from maxtrn.config.vendors import for_vendor
from maxtrn.errors import InputError
from maxtrn.hardware.chips import Machine
from maxtrn.hardware.wiring import Wiring
from maxtrn.logs import warn_once
from maxtrn.planning import sampling, timing
from maxtrn.planning.attention_costs import AttentionKind, attention_kinds
from maxtrn.planning.choices import REMATS, choices, open_keys, overrides_between
from maxtrn.planning.instructions import HIGHEST_LIMIT, instructions_per_core, size_risk
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.traffic import traffic_by_axis
from maxtrn.planning.workload import Subject, Workload
from maxtrn.registry import Rows
from maxtrn.storage.buckets import described_copy
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import ByteTokenizer

_UNKNOWN_VOCABULARY = 32_768
_LEAST_CONTEXT_TOKENS = 1024  # The search cuts a row no finer; small tiles waste an accelerator.


def with_vocabulary(config: Config) -> Config:
    """Returns `config` with `model.vocab_size` filled in, without reading any data. Unknown classes count as two."""
    if config.awaits_seq_len:
        warn_once(
            f"Rows are sized from the data when training starts. This assumes data.seq_len={config.data.seq_len}."
        )
    if config.train.needs.rows is Rows.LABELLED and not config.model.labels:
        config = config.replace("model", labels=("0", "1"))
    if config.model.vocab_size:
        return config
    name = config.data.tokenizer
    masks = config.train.needs.rows is Rows.MASKED
    if size := bpe_size(name):
        size += masks
    else:
        place = described_copy(name, "data.tokenizer")
        pattern = config.data.tokenizer_pattern
        tokenizer = ByteTokenizer() if name == "bytes" else read_tokenizer(place, pattern)
        size = (tokenizer.with_mask() if masks else tokenizer).size
    return config.replace("model", vocab_size=size + len(config.model.add_tokens))


class Plan:
    """What one step of `config` needs on `nodes` of `machine`, with the mesh `sizes`.

    Attributes:
        picks: The overrides that `as_run` has applied to the config.
    """

    def __init__(self, config: Config, subject: Subject, sizes: Sizes, machine: Machine, nodes: int) -> None:
        self.config = config
        self.machine = machine = machine.with_usable_gib(config.mesh.memory_gib)
        self.nodes = nodes
        self.picks: list[str] = []
        self.usable_bytes = machine.usable_bytes
        precision = "bf16" if config.train.precision == "auto" else config.train.precision
        self.work = Workload(config, subject, sizes, precision, machine.chip)
        self.memory = memory_by_kind(self.work)
        self.traffic = traffic_by_axis(self.work)
        self.seconds = timing.seconds_by_kind(self.work, self.traffic, machine)
        if config.train.needs.rows is Rows.PROMPTS:
            self._add_sampling()
        self.step_seconds = timing.step_seconds(self.work, self.seconds)
        self.instructions = instructions_per_core(self.work) if machine.chip.target else None
        self.fits = sum(self.memory.values()) <= self.usable_bytes

    def _add_sampling(self) -> None:
        cost = sampling.memory(self.work, self.usable_bytes, self.memory["parameters"])
        # The sampler's copy of the weights is gone before the step starts, and so shares the step's own room.
        temporaries = sum(size for kind, size in self.memory.items() if kind not in STATE)
        self.memory["weight_copies"] += max(0, cost.weight_bytes - temporaries)
        self.memory["cache"] = cost.cache_bytes
        self.seconds["sampling"] = sampling.seconds(self.work, self.machine, cost, self.seconds["compute"] / 3)

    @classmethod
    def of(cls, config: Config, machine: Machine, nodes: int = 1) -> "Plan":
        config = with_vocabulary(for_vendor(config, machine.chip.vendor))
        sizes = check_layout(config, machine.devices * nodes, Wiring.of(machine).routes)
        return cls(config, Subject(config), sizes, machine, nodes)

    def as_run(self) -> "Plan":
        """Returns the plan of the step that a run would take: if this does not fit, with the picks that make it."""
        work = self.work
        for choice in () if self.fits else choices(work, self.machine, open_keys(self.config)):
            plan = Plan(choice.config, work.subject, work.sizes, self.machine, self.nodes)
            if plan.fits:
                plan.picks = overrides_between(self.config, choice.config)
                return plan
        return self

    def overrides(self) -> list[str]:
        """Returns what turns the config that was searched from into this plan's."""
        mesh = self.config.mesh
        train = self.config.train
        values: JsonObject = {f"mesh.{axis}": size for axis, size in self.work.sizes.items()}
        values |= {
            f"mesh.{key}": getattr(mesh, key) for key in ("sequence_parallel", "zero1", "stage_repeats", "microbatches")
        }
        values |= {
            "train.remat": train.remat,
            "train.remat_layers": None,
            "data.micro_batch_size": self.work.split.rows,
        }
        return [f"{key}={value}" for key, value in values.items()]

    def attention(self) -> str:
        """Returns `tiled` if any layer gets XLA's much slower attention, and `flash` if all get a kernel."""
        return "tiled" if any(kind.xla_reason for kind in self.attention_kinds()) else "flash"

    def attention_kinds(self) -> list[AttentionKind]:
        return attention_kinds(self.work, self.machine)

    def warnings(self) -> list[str]:
        """Returns a warning for each axis that would be slow."""
        sizes = self.work.sizes
        machine = self.machine
        return [
            f"mesh.{axis}={sizes[axis]} reaches across nodes, so each layer waits for the network."
            for axis in ("tensor", "context", "expert")
            if timing.within_node(axis, sizes, machine) < sizes[axis]
        ]

    def size_caution(self) -> tuple[str, str] | None:
        """Returns a caution and its fix if the program is near the limit of Trainium's compiler, or past it."""
        if not (self.instructions and (what := size_risk(self.instructions))):
            return None
        sizes = self.work.sizes
        split = self.work.split
        wiring = Wiring.of(self.machine)
        others = nearest_layouts(self.config, math.prod(sizes.values()))
        finer = (one for one in others if _row_pieces(one.sizes) > _row_pieces(sizes) and wiring.routes(one.sizes))
        changes = []
        if split.rows > 1:
            changes.append(f"lower data.micro_batch_size below {split.rows}")
        if split.microbatches > 1:
            changes.append(f"lower mesh.microbatches below {split.microbatches}")
        changes += [f"add {layout.overrides}" for layout in itertools.islice(finer, 1)]
        return what, f"If it does not, {', or '.join(changes) or 'use more nodes, with a larger mesh.context'}."

    def routing_problem(self) -> str | None:
        """Says why the machine's chips cannot run this mesh, with the nearest that they can."""
        wiring = Wiring.of(self.machine)
        sizes = self.work.sizes
        problem = wiring.layout_problem(sizes)
        return problem and f"{problem} {routing_advice(self.config, wiring, math.prod(sizes.values()))}"

    def to_dict(self) -> JsonObject:
        work = self.work
        data = self.config.data
        tokens = data.batch_size * data.seq_len
        devices = math.prod(work.sizes.values())
        flops = work.subject.flops_per_token
        routing_problem = self.routing_problem()
        return {
            "hardware": self.machine.name,
            "nodes": self.nodes,
            "devices": devices,
            "parameters": work.subject.model.parameter_count,
            "flops_per_token": flops,
            "tokens_per_step": tokens,
            "mesh": dict(work.sizes),
            "precision": work.precision,
            "remat": work.remat,
            "attention": self.attention(),
            "attention_layers": [kind.to_dict() for kind in self.attention_kinds()],
            "accumulation": work.split.accumulation,
            "microbatches": work.split.microbatches,
            "micro_batch_size": work.split.rows,
            "bytes_per_device": sum(self.memory.values()),
            "usable_bytes_per_device": self.usable_bytes,
            "fits": self.fits,
            "picks": self.picks,
            "routes": not routing_problem,
            "instructions": self.instructions,
            "size_caution": " ".join(self.size_caution() or ()) or None,
            "memory": self.memory,
            "traffic": self.traffic,
            "bubble": work.schedule.bubble,
            "seconds": self.seconds,
            "step_seconds": self.step_seconds,
            "tokens_per_second": tokens / self.step_seconds,
            "mfu": flops * tokens / self.step_seconds / (devices * self.machine.chip.bf16_tflops * 1e12),
            "warnings": [*filter(None, [routing_problem]), *self.warnings()],
            "assumptions": [sampling.ASSUMPTION] * ("cache" in self.memory) + timing.assumptions(self.machine),
        }


def _row_pieces(sizes: Sizes) -> int:
    """Returns how many devices share the work of one row in each layer."""
    return sizes["tensor"] * sizes["context"]


def routing_advice(config: Config, wiring: Wiring, devices: int) -> str:
    """Returns the nearest mesh to `config`'s that can be routed, and if there is one, that also fits in memory.

    No mesh changes the batch or what is learned. The tokenizer is not read: a small vocabulary stands in for it.
    """
    config = with_vocabulary(config.replace("model", vocab_size=config.model.vocab_size or _UNKNOWN_VOCABULARY))
    subject = Subject(config)
    nodes = devices // wiring.devices_per_node
    nearest = None
    for layout in nearest_layouts(config, devices):
        if not wiring.routes(layout.sizes):
            continue
        if Plan(config.replace("mesh", **layout.changes), subject, layout.sizes, wiring.machine, nodes).fits:
            return f"The nearest layout that routes and fits, with the same batch: {layout.overrides}"
        nearest = nearest or layout
    if nearest is None:
        return f"No layout of {devices} devices routes with this model and batch. Change data.batch_size or the nodes."
    return (
        "None that routes fits in memory as it is, and `maxtrn plan --search` also tries other remat and "
        f"micro-batches. The nearest layout that routes, with the same batch: {nearest.overrides}"
    )


def search(config: Config, machine: Machine, nodes: int) -> list[Plan]:
    """Returns plans with other meshes, remat and micro-batches: those that fit by speed, then the rest by size."""
    config = with_vocabulary(config).replace("mesh", sequence_parallel=False, microbatches=None, stage_repeats=1)
    config, subject = config.replace("train", remat_layers=None), Subject(config)
    plans = []
    for sizes, candidate in _meshes(config, machine, nodes):
        rows = divisors(config.data.batch_size // replicas(sizes))
        for remat in REMATS:
            tried: list[Plan] = []
            # Memory grows with the micro-batch, so the first that does not fit is the last to try.
            while len(tried) < len(rows) and (not tried or tried[-1].fits):
                settings = candidate.replace("train", remat=remat).replace("data", micro_batch_size=rows[len(tried)])
                tried.append(Plan(settings, subject, sizes, machine, nodes))
            plans.append(min(tried, key=_rank))
    if not plans:
        raise InputError(no_layout(machine.devices * nodes))
    return sorted(plans, key=_rank)


def _rank(plan: Plan) -> tuple[float, ...]:
    """Returns a key to sort plans by. Of two equally fast, the one with larger micro-batches uses the chip better.

    Those that a Trainium's compiler is least likely to take come last.
    """
    size = sum(plan.memory.values())
    is_too_long = (plan.instructions or 0) > HIGHEST_LIMIT
    return (0, is_too_long, round(plan.step_seconds, 9), -plan.work.split.rows, size) if plan.fits else (1, size)


def _meshes(config: Config, machine: Machine, nodes: int) -> Iterator[tuple[Sizes, Config]]:
    def sensible(sizes: Sizes) -> bool:
        short = sizes["context"] > 1 and config.data.seq_len // sizes["context"] < _LEAST_CONTEXT_TOKENS
        is_useful = not short and (sizes["expert"] == 1 or bool(config.model.experts))
        return is_useful and machine.devices % sizes["tensor"] == 0 and Wiring.of(machine).routes(sizes)

    for sizes, repeats in itertools.product(
        filter(sensible, working_layouts(config, machine.devices * nodes)), (1, 2, 4)
    ):
        if repeats > 1 and sizes["stage"] == 1:
            continue
        # Neither costs more traffic than doing without, and both save memory.
        even = config.data.seq_len % (sizes["context"] * sizes["tensor"]) == 0
        extras = {
            "sequence_parallel": sizes["tensor"] > 1 and even,
            "zero1": sizes["data"] > 1,
            "stage_repeats": repeats,
        }
        candidate = config.replace("mesh", **sizes, **extras)
        if not any(clashes(candidate, sizes)):
            yield sizes, candidate
