"""One device's share of a step: the counts that the estimates are made from."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from maxtrn.config.layouts import BatchSplit, Sizes, split_batch
from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config
from maxtrn.hardware.chips import Chip
from maxtrn.kernels.experts import dropless_blocks
from maxtrn.layers.moe import expert_capacity
from maxtrn.models.definition import ModelDef, count
from maxtrn.models.tuned import REFERENCE, WithReference, model_to_train
from maxtrn.optim.optimizers import group_of, make_optimizer
from maxtrn.optim.placement import optimizer_shapes, owner_of
from maxtrn.parallel.layout import Layout, Placed
from maxtrn.parallel.pipeline import Schedule
from maxtrn.registry import Rows

# Bytes of: a stored weight, a weight in a product, an activation.
_BYTES = {"fp32": (4, 4, 4), "bf16": (4, 2, 2), "bf16_sr": (2, 2, 2), "fp8": (4, 1, 2)}


@dataclasses.dataclass(frozen=True)
class Weights:
    """Elements on one device."""

    stored: int = 0
    frozen_bytes: int = 0
    optimizer: int = 0
    optimizer_other_bytes: int = 0  # Counts, whose type no precision changes.
    layer: float = 0  # Of one layer, gathered for use; without its experts.
    layer_experts: float = 0
    ends: float = 0  # Outside the layers, gathered for use.
    rearranged: float = 0  # Stored layers that each pass deals out to the stages anew.


class Flops(NamedTuple):
    linear: float  # In the layers' products with their weights.
    attention: float
    head: float


class Subject:
    """The model and optimizer of a config, whose `model.vocab_size` is filled in. Nothing is allocated."""

    def __init__(self, config: Config, model: ModelDef | None = None) -> None:
        self.model = model = model or model_to_train(config, config.train.precision)
        self.shape = Shape(**vars(config.model))
        self.flops_per_token = model.flops_per_token(self.shape, config.data.seq_len)
        self.trained = count(model.params) / model.parameter_count  # The share of the weights that have gradients.
        self.has_reference = isinstance(model, WithReference)  # Then each pass is run forward once more.
        shapes = optimizer_shapes(model, make_optimizer(config.optimizer, model.params))
        self._slots = [(owner_of(path, leaf, model), leaf) for path, leaf in jax.tree.leaves_with_path(shapes)]
        matrices = [name for name, info in model.params.items() if group_of(name, info) == "matrix"]
        self.orthogonalised = matrices if config.optimizer.name == "muon" else []
        self.weights = functools.cache(self._weights)

    def _weights(self, layout: Layout) -> Weights:
        counts: dict[str, Any] = dataclasses.asdict(Weights())
        for kind, elements in self._count(layout):
            counts[kind] += elements
        return Weights(**counts)

    def _count(self, layout: Layout) -> Iterator[tuple[str, float]]:
        def share(shape: tuple[int, ...], placed: Placed) -> int:
            return math.prod(shape) // math.prod(map(layout.size, placed))

        for name, info in (self.model.params | self.model.frozen).items():
            placed = layout.place_parameter(name, info.shape, info.axes)
            if name in self.model.params:
                yield "stored", share(info.shape, placed)
            else:
                yield "frozen_bytes", share(info.shape, placed) * np.dtype(info.dtype).itemsize
            if name.startswith(REFERENCE):
                continue
            layered = info.axes[:1] == ("layers",)
            shape, axes = info.shape[layered:], info.axes[layered:]
            kind = "layer_experts" if "experts" in axes else "layer" if layered else "ends"
            yield kind, share(shape, layout.place_in_use(shape, axes))
            if layered and layout.shards("stage") > 1 and not placed[0]:
                yield "rearranged", share(info.shape, placed)
        for owner, leaf in self._slots:
            if owner:
                placed = layout.place_optimizer(owner, leaf.shape, self.model.params[owner].axes)
                yield "optimizer", share(leaf.shape, placed)
            else:
                yield "optimizer_other_bytes", leaf.size * leaf.dtype.itemsize


class Workload:
    """Sizes are for one device, and for one micro-batch where they depend on the batch."""

    def __init__(self, config: Config, subject: Subject, sizes: Sizes, precision: str, chip: Chip | None) -> None:
        """With no `chip`, it is for a CPU."""
        self.chip, self.platform = chip, chip.platform if chip else "cpu"
        self.config, self.subject, self.sizes, self.precision = config, subject, sizes, precision
        self.shape = shape = subject.shape
        mesh, tensor = config.mesh, sizes["tensor"]
        self.layout = _layout(tuple(sizes.items()), mesh)
        self.weights = subject.weights(self.layout)
        self.state_bytes, self.operand_bytes, self.activation_bytes = _BYTES[precision]
        self.gradient_bytes = self.state_bytes * subject.trained  # For each weight that is used.
        self.split: BatchSplit = split_batch(config, sizes)
        self.length = config.data.seq_len // sizes["context"]
        self.tokens = self.split.rows * self.length
        self.sequence_parallel = mesh.sequence_parallel and tensor > 1
        # Bytes of the residual stream: as a block's products take it, and as it is kept between blocks.
        self.stream = self.tokens * shape.width * self.activation_bytes
        self.residual = self.stream / tensor if self.sequence_parallel else self.stream
        self.heads, self.kv_heads = shape.heads // tensor, math.lcm(shape.kv_heads, tensor) // tensor

        repeats = mesh.stage_repeats if sizes["stage"] > 1 else 1
        self.schedule = schedule = _schedule(shape.layers, sizes["stage"], repeats, self.split.microbatches)
        depth = schedule.slots.shape[-1]
        # Every stage computes in every tick: a bubble is work on nothing.
        self.layer_runs = schedule.ticks * depth
        first = config.train.remat_layers
        self.remat = config.train.remat
        self.recomputed = 0.0 if self.remat == "none" else min(depth, depth if first is None else first) / depth

    def expert_slots(self, computed: bool = False) -> int:
        """The tokens that this device's experts have room for, or the `computed` ones, empty slots included."""
        shape, spread = self.shape, self.sizes["expert"]
        if factor := shape.capacity_factor:
            room = expert_capacity(self.config.data.seq_len, shape.experts, shape.experts_per_token, factor)
            return shape.experts * self.split.rows * min(room, self.length)
        own_experts = shape.experts // spread
        blocks = dropless_blocks(self.tokens * spread, shape.experts_per_token, own_experts, spread, self.platform)
        return blocks.size * (blocks.usual if computed else blocks.room)

    def flops(self) -> Flops:
        """Those that one device really does in a step."""
        shape, sizes, weights = self.shape, self.sizes, self.weights
        runs = self.split.accumulation * self.layer_runs
        linear = 2 * self.tokens * weights.layer
        experts = 0.0
        if shape.experts:
            experts = 2 * self.expert_slots(computed=True) * weights.layer_experts * sizes["expert"] / shape.experts
        # Causal, so half of the square. Its backward pass works the scores out again.
        attention = 2 * self.tokens * self.config.data.seq_len * self.heads * shape.head_dim
        again, full = self.recomputed, self.remat == "full"
        mlp = 0 if shape.experts else 4 * self.tokens * shape.width * shape.mlp_width / sizes["tensor"]  # Gate and up.
        # A dropless block is recomputed whatever the setting.
        passes = 2 + self.subject.trained + self.subject.has_reference
        products = linear * passes + experts * (passes + again + (not shape.capacity_factor) * 2 / 3)
        products += again * (linear - mlp / 2 if full else mlp * (self.remat != "light"))
        # A pair's gradient is not known until both replies are scored, so its logits are made twice.
        head_passes = passes + (self.config.train.needs.rows is Rows.PAIRS)
        head = 2 * head_passes * self.tokens * shape.vocab_size * shape.width / (sizes["tensor"] * sizes["stage"])
        return Flops(
            linear=runs * products,
            attention=runs * attention * (3.5 + self.subject.has_reference + again * full),
            head=self.split.accumulation * self.split.microbatches * head,
        )


_schedule = functools.cache(Schedule)


@functools.lru_cache(maxsize=64)
def _layout(sizes: tuple[tuple[str, int], ...], options: Any) -> Layout:
    names, counts = zip(*sizes, strict=True)
    return Layout(AbstractMesh(counts, names), options)
