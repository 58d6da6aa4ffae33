"""One device's share of a training step: the counts from which the planner estimates memory, traffic and time."""

import collections
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from maxtrn.config.layouts import Sizes, split_batch
from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config, MeshConfig
from maxtrn.hardware.chips import Chip
from maxtrn.kernels.experts.dropless import Blocks, dropless_blocks, gathers_weights
from maxtrn.layers.configs import AttentionSizes, LayerConfig, MLPSizes
from maxtrn.layers.moe import expert_capacity
from maxtrn.models.definition import ModelDef, count
from maxtrn.models.quantising import CODES, SCALES
from maxtrn.models.teacher import TEACHER, WithTeacher
from maxtrn.models.tuned import REFERENCE, WithReference, model_to_train
from maxtrn.optim.optimizers import group_of, make_optimizer
from maxtrn.optim.placement import optimizer_shapes, owner_of
from maxtrn.parallel.layout import Layout, Placed
from maxtrn.parallel.pipeline import Schedule
from maxtrn.planning.delta_nets import DeltaRuleCost, delta_rule_cost
from maxtrn.registry import Rows

# For each precision, the bytes of a stored weight, of a weight in a product, and of an activation.
_BYTES = {"fp32": (4, 4, 4), "bf16": (4, 2, 2), "bf16_sr": (2, 2, 2), "fp8": (4, 1, 2)}


class Weights(NamedTuple):
    """How much of the model and its optimizer one device holds. Each is a number of values, unless it says bytes.

    Attributes:
        stored: The device's shards of the trained parameters.
        frozen_bytes: Its shards of the arrays that are not trained.
        optimizer: Its shards of the optimizer's state for the parameters.
        optimizer_other_bytes: The rest of that state, such as counts of steps, whose type no precision changes.
        stored_in_fp32: The part of `stored` that no precision narrows, such as the routers.
        optimizer_in_fp32: The same part of `optimizer`.
        layer: One layer's weights, without its experts, when they are gathered for use. It is a mean over the layers.
        layer_experts: The same for the experts. A dense layer counts as 0 in the mean.
        outside_layers: The embeddings, the head and the other weights outside the layers, when they are gathered.
        table_columns: The width of the tables that are never gathered, since only their rows travel.
        rearranged: The stored weights that each pass must send to their pipeline stages anew.
        quantised: The part of `layer` and `layer_experts` that is stored in NF4.
        widened: Its shard of the largest matrix in NF4, of one layer.
    """

    stored: float = 0
    frozen_bytes: float = 0
    optimizer: float = 0
    optimizer_other_bytes: float = 0
    stored_in_fp32: float = 0
    optimizer_in_fp32: float = 0
    layer: float = 0
    layer_experts: float = 0
    outside_layers: float = 0
    table_columns: float = 0
    rearranged: float = 0
    quantised: float = 0
    widened: float = 0


class Flops(NamedTuple):
    """The FLOPs that one device does in a step, apart from softmax attention's."""

    linear: float  # The layers' arithmetic, which is mostly their products with weights.
    head: float


class Layer(NamedTuple):
    """One kind of layer, as one device runs it.

    Attributes:
        attention: Its softmax attention, if it has any, with the numbers of heads that the device has.
        mlp: The sizes of its whole MLP.
        delta_rule: The cost of its gated delta rule.
        other_mixer_flops: For a mixer with neither, one token's forward FLOPs beyond the products with weights.
    """

    attention: AttentionSizes | None
    mlp: MLPSizes
    delta_rule: DeltaRuleCost = DeltaRuleCost()
    other_mixer_flops: float = 0.0


class Subject:
    """The model and the optimizer that plans are made for. It depends on no mesh, and allocates nothing.

    Args:
        config: The config, with `model.vocab_size` filled in.
        model: Its model, if that has been defined already.

    Attributes:
        layers: The config of each layer.
        kinds: For each layer, the index of the first that has the same config.
        trained_share: The share of the weights that have gradients.
        has_reference: Whether a reference model adds one more forward pass.
        teacher: Any teacher, as if it were the model that is trained.
        muon_matrices: The names of the parameters whose updates Muon orthogonalises.
        weights: Returns the `Weights` of one device of a `Layout`.
    """

    def __init__(self, config: Config, model: ModelDef | None = None) -> None:
        model = model or model_to_train(config, config.train.precision)
        self.model = model
        self.shape = Shape(**vars(config.model))
        self.layers: list[LayerConfig] = model.module_type.layer_configs(self.shape)
        first_of_kind: dict[LayerConfig, int] = {}
        self.kinds = tuple(first_of_kind.setdefault(layer, index) for index, layer in enumerate(self.layers))
        self.flops_per_token = model.flops_per_token(self.shape, config.data.seq_len)
        self.trained_share = count(model.params) / model.parameter_count
        self.has_reference = isinstance(model, WithReference)
        self._scores_mismatched = config.train.needs.rows is Rows.FEEDBACK
        self.teacher: Subject | None = None
        if isinstance(model, WithTeacher):
            self.teacher = Subject(config.replace("model", **vars(model.teacher_shape)), model.teacher)
        state = optimizer_shapes(model, make_optimizer(config.optimizer, model.params))
        self._optimizer_arrays = [
            (owner_of(path, leaf, model), leaf) for path, leaf in jax.tree.leaves_with_path(state)
        ]
        matrices = [name for name, info in model.params.items() if group_of(name, info) == "matrix"]
        self.muon_matrices = matrices if config.optimizer.name == "muon" else []
        self.weights = functools.cache(self._weights)

    @property
    def extra_passes(self) -> int:
        """The forward passes without a gradient: a reference's, and each model's over any mismatched texts."""
        return self.has_reference + self._scores_mismatched * (1 + self.has_reference)

    def _weights(self, layout: Layout) -> Weights:
        totals: dict[str, float] = collections.defaultdict(int)
        for field, amount in self._amounts(layout):
            totals[field] = max(totals[field], amount) if field == "widened" else totals[field] + amount
        return Weights(**totals)

    def _amounts(self, layout: Layout) -> Iterator[tuple[str, float]]:
        """Yields what each array adds to the fields of `Weights`."""

        def shard_size(shape: tuple[int, ...], placed: Placed) -> int:
            return math.prod(shape) // math.prod(map(layout.size, placed))

        for name, info in (self.model.params | self.model.frozen).items():
            placed = layout.place_parameter(name, info.shape, info.axes)
            stored = shard_size(info.shape, placed)
            if name in self.model.params:
                yield "stored", stored
                yield "stored_in_fp32", stored * info.stays_fp32
            else:
                yield "frozen_bytes", stored * np.dtype(info.dtype).itemsize
            if name.startswith((REFERENCE, TEACHER)) or name.endswith(SCALES):
                continue
            if "columns" in info.axes:
                yield "table_columns", info.shape[-1]
                continue

            shape = info.shape[1:] if info.is_stacked else info.shape
            axes = info.axes[1:] if info.is_stacked else info.axes
            gathered: float = shard_size(shape, layout.place_in_use(shape, axes))
            if info.is_stacked:
                gathered *= info.shape[0] / len(self.layers)  # Only that share of the layers has this array.
            if name.endswith(CODES):
                gathered *= 2  # A byte holds two values, and they are widened before they are gathered.
                yield "quantised", gathered * info.is_stacked
                yield "widened", 2 * shard_size(shape, layout.place_parameter(name, shape, axes))
            if "experts" in axes:
                yield "layer_experts", gathered
            else:
                yield "layer" if info.is_stacked else "outside_layers", gathered
            if info.is_stacked and layout.shards("stage") > 1 and not placed[0]:
                yield "rearranged", stored / 4 if name.endswith(CODES) else stored  # Bytes are counted as fp32 values.

        for owner, leaf in self._optimizer_arrays:
            if owner:
                placed = layout.place_optimizer(owner, leaf.shape, self.model.params[owner].axes)
                yield "optimizer", shard_size(leaf.shape, placed)
                yield "optimizer_in_fp32", shard_size(leaf.shape, placed) * self.model.params[owner].stays_fp32
            else:
                yield "optimizer_other_bytes", leaf.size * leaf.dtype.itemsize


class Workload:
    """What one device does in a step. Where a size depends on the batch, it is for one micro-batch.

    Args:
        config: The config.
        subject: Its model and optimizer.
        sizes: The size of each mesh axis.
        precision: The precision, which may not be `auto`.
        chip: The accelerator, or None for a CPU.
        layout: The run's own layout, if there is one. The default is the one that `config` and `sizes` describe.

    Attributes:
        gradient_bytes: The bytes of gradient for each weight that is used, on average.
        length: The tokens of one row that the device has.
        tokens: The tokens of one micro-batch that it has.
        stream_bytes: The residual stream, as a layer's products take it.
        residual_bytes: The residual stream, as it is kept between layers. Sequence parallelism makes it smaller.
        vocabulary: The rows of the head that the device has.
        logits: The number of logits that the device computes in one pass.
        layer_runs: How many times it runs a layer in one pass. A pipeline's bubbles and empty slots count too,
            because every stage computes in every tick.
        layers: Each kind of layer, with its share of those runs.
        recomputed: The share of the runs that have remat.
    """

    def __init__(
        self,
        config: Config,
        subject: Subject,
        sizes: Sizes,
        precision: str,
        chip: Chip | None,
        layout: Layout | None = None,
    ) -> None:
        self.config = config
        self.subject = subject
        self.shape = subject.shape
        self.sizes = sizes
        self.precision = precision
        self.chip = chip
        self.platform = chip.platform if chip else "cpu"
        self.layout = layout or _abstract_layout(tuple(sizes.items()), config.mesh)
        self.weights = subject.weights(self.layout)
        self.state_bytes, self.operand_bytes, self.activation_bytes = _BYTES[precision]
        if not chip:
            self.activation_bytes = 4  # A CPU rounds only the operands of its products.
        self.gradient_bytes = self.state_bytes * subject.trained_share

        self.split = split_batch(config, sizes)
        self.length = config.data.seq_len // sizes["context"]
        self.tokens = self.split.rows * self.length
        self.sequence_parallel = config.mesh.sequence_parallel and sizes["tensor"] > 1
        self.stream_bytes = self.tokens * self.shape.width * self.activation_bytes
        self.residual_bytes = self.stream_bytes / (sizes["tensor"] if self.sequence_parallel else 1)
        self.vocabulary = self.shape.vocab_size / (sizes["tensor"] * sizes["stage"])
        self.logits = self.split.microbatches * self.tokens * self.vocabulary
        if self.shape.labels:  # A classifier has a few for each text, and none for each token.
            self.logits = 0

        repeats = config.mesh.stage_repeats if sizes["stage"] > 1 else 1
        self.schedule = _schedule(len(subject.layers), sizes["stage"], repeats, self.split.microbatches, subject.kinds)
        depth = self.schedule.slots.shape[-1]
        self.layer_runs = self.schedule.ticks * depth
        slots_by_kind = collections.Counter(subject.kinds[layer] for layer in self.schedule.layer_in_each_slot)
        self.layers = [(self.on_device(subject.layers[kind]), slots / depth) for kind, slots in slots_by_kind.items()]

        self.remat = config.train.remat
        remat_layers = depth if config.train.remat_layers is None else min(depth, config.train.remat_layers)
        self.recomputed = 0.0 if self.remat == "none" else remat_layers / depth

    def with_config(self, config: Config) -> "Workload":
        """Returns the work of `config`, which may differ only in its micro-batch and its remat."""
        return Workload(config, self.subject, self.sizes, self.precision, self.chip, self.layout)

    @functools.cached_property
    def teacher(self) -> "Workload | None":
        """The work of training any teacher on the same mesh and batch. Only its forward pass is really done."""
        if not self.subject.teacher:
            return None
        precision = "bf16" if self.precision == "fp8" else self.precision
        return Workload(self.config, self.subject.teacher, self.sizes, precision, self.chip, self.layout)

    def with_teacher(self, figure: Callable[["Workload"], float]) -> float:
        """Returns `figure` of this work, plus that of any teacher's forward pass."""
        if not self.teacher:
            return figure(self)
        # A forward pass is what a reference model would add to the teacher's own training.
        with_reference = copy.copy(self.teacher)
        with_reference.subject = copy.copy(self.teacher.subject)
        with_reference.subject.has_reference = True
        return figure(self) + figure(with_reference) - figure(self.teacher)

    def on_device(self, config: LayerConfig) -> Layer:
        """Returns the part of a layer that one device runs."""
        tensor = self.sizes["tensor"]
        if rule := config.mixer.delta_rule_sizes():
            rule = rule._replace(key_heads=rule.key_heads // tensor, value_heads=rule.value_heads // tensor)
            is_row_divided = self.sizes["context"] > 1
            cost = delta_rule_cost(
                rule, self.split.rows, self.length, self.activation_bytes, self.platform, is_row_divided
            )
            return Layer(None, config.mlp.sizes(), cost)
        attention = config.mixer.attention_sizes()
        if attention is None:
            other_flops = config.mixer.flops(self.config.data.seq_len) - 2 * config.mixer.parameter_count
            return Layer(None, config.mlp.sizes(), other_mixer_flops=other_flops / tensor)
        # Key and value heads are repeated until every device has a whole number of them.
        kv_heads = math.lcm(attention.kv_heads, tensor) // tensor
        return Layer(attention._replace(heads=attention.heads // tensor, kv_heads=kv_heads), config.mlp.sizes())

    def mean(self, figure: Callable[[Layer], float]) -> float:
        """Returns the mean of `figure(layer)` over the layers that the device runs."""
        return sum(share * figure(layer) for layer, share in self.layers)

    def largest(self, figure: Callable[[Layer], float]) -> float:
        """Returns the largest `figure(layer)` of any layer."""
        return max(figure(layer) for layer, _ in self.layers)

    @functools.cached_property
    def expert_weights(self) -> float:
        """The weights of the device's experts in one layer that has experts, when they are gathered for use."""
        with_experts = sum(layer.mlp.sizes().experts > 0 for layer in self.subject.layers)
        return self.weights.layer_experts * (len(self.subject.layers) / with_experts if with_experts else 1)

    @property
    def has_dropless_experts(self) -> bool:
        return any(layer.mlp.is_dropless for layer, _ in self.layers)

    def hidden_bytes(self, mlp: MLPSizes) -> float:
        """Returns the bytes of one token's hidden units in `mlp`, or in one of its experts."""
        return mlp.hidden / self.sizes["tensor"] * self.activation_bytes

    def dense_hidden_bytes(self, mlp: MLPSizes) -> float:
        """Returns the bytes of all the tokens' hidden units in a dense `mlp`, or in the shared expert of another."""
        return self.tokens * mlp.dense_hidden / self.sizes["tensor"] * self.activation_bytes

    def attention_bytes(self, layer: Layer) -> float:
        """Returns the bytes of a layer's queries, keys, values and attention output, or the like of a delta net."""
        attention = layer.attention
        if attention is None:
            return layer.delta_rule.saved_bytes
        widths = attention.head_dim + attention.value_width
        return self.tokens * (attention.heads + attention.kv_heads) * widths * self.activation_bytes

    def saved_bytes(self, layer: Layer, everything: float) -> float:
        """Returns what `layer` saves for the backward pass, given that without remat it saves `everything`.

        It is a mean over the runs with and without remat.
        """
        selective = 2 * self.residual_bytes + self.attention_bytes(layer)
        light = selective + self.dense_hidden_bytes(layer.mlp) * layer.mlp.first_products
        light += self.saved_product_bytes(layer.mlp)
        with_remat = {"none": everything, "light": light, "selective": selective, "full": self.residual_bytes}
        return self.recomputed * with_remat[self.remat] + (1 - self.recomputed) * everything

    @property
    def table_row_bytes(self) -> float:
        """The bytes of the rows that one pass looks up in the tables that are never gathered."""
        return self.split.microbatches * self.tokens * self.weights.table_columns * self.activation_bytes

    def expert_slots(self, mlp: MLPSizes) -> int:
        """Returns how many tokens the device's experts usually compute in one layer, with those that are padding."""
        if mlp.is_dropless:
            blocks = self.blocks(mlp)
            return blocks.size * blocks.usual
        if not mlp.capacity_factor:
            return 0
        capacity = expert_capacity(self.config.data.seq_len, mlp.experts, mlp.experts_per_token, mlp.capacity_factor)
        return mlp.experts * self.split.rows * min(capacity, self.length)

    def blocks(self, mlp: MLPSizes) -> Blocks:
        """Returns the blocks in which the device runs the dropless experts `mlp`."""
        devices = self.token_sources
        return dropless_blocks(self.tokens * devices, mlp.experts_per_token, mlp.experts, devices, self.platform)

    @property
    def token_sources(self) -> int:
        """How many devices' tokens a device's dropless experts see. It is 1 if it gathers their weights instead."""
        return 1 if gathers_weights(self.platform) else self.sizes["expert"]

    @property
    def dropless_weights(self) -> float:
        """The weights of all the experts that the device runs in one dropless layer."""
        return self.expert_weights * self.sizes["expert"] / self.token_sources

    def saved_product_bytes(self, mlp: MLPSizes) -> float:
        """Returns the bytes in which dropless experts save their first products. For another `mlp` it is 0."""
        if not mlp.is_dropless:
            return 0
        blocks = self.blocks(mlp)
        return blocks.saved * blocks.size * mlp.first_products * self.hidden_bytes(mlp)

    def dropless_saved_bytes(self, mlp: MLPSizes) -> float:
        """Returns what dropless experts save without remat: their input, their products and the router's scores."""
        scores = 3 * 4 * self.tokens * mlp.experts
        return self.token_sources * self.stream_bytes + self.saved_product_bytes(mlp) + scores

    def dropless_scratch_bytes(self, mlp: MLPSizes) -> float:
        """Returns what the backward pass of dropless experts works in. For another `mlp` it is 0."""
        if not mlp.is_dropless:
            return 0
        # The gradients of the output and, in fp32, of the input. The weights are rounded, and their gradients summed.
        tokens = self.token_sources * self.stream_bytes * (1 + 4 / self.activation_bytes)
        other_devices_weights = self.dropless_weights - self.expert_weights
        return tokens + other_devices_weights * (self.operand_bytes + 4 * self.subject.trained_share)

    def block_weights(self, mlp: MLPSizes) -> float:
        """Returns the weights that the blocks of dropless experts read in one pass. For another `mlp` it is 0."""
        if not mlp.is_dropless:
            return 0
        return self.blocks(mlp).usual * self.expert_weights * self.sizes["expert"] / mlp.experts

    def flops(self) -> Flops:
        """Returns the FLOPs that the device really does in a step, with all that is recomputed or wasted."""
        runs = self.split.accumulation * self.layer_runs
        # A pair's gradient is not known until both replies have been scored, so its logits are computed twice.
        head_passes = self._product_passes + (1 if self.config.train.needs.rows in (Rows.PAIRS, Rows.FEEDBACK) else 0)
        return Flops(
            linear=runs * (self._dense_flops() + self.mean(self._expert_flops)),
            head=self.split.accumulation * head_passes * 2 * self.logits * self.shape.width,
        )

    @property
    def _product_passes(self) -> float:
        """How often a product with a weight is done: forward, for each of its two gradients, and by a reference."""
        return 2 + self.subject.trained_share + self.subject.extra_passes

    @property
    def attention_passes(self) -> float:
        """The work of attention in a step, in forward passes. Its backward pass has five products to their two."""
        passes = 3.5 + self.subject.extra_passes
        return passes + self.recomputed if self.remat == "full" else passes

    def _dense_flops(self) -> float:
        """Returns the FLOPs of a mean layer's run, forward and backward, without its attention and its experts."""
        forward = self.tokens * (2 * self.weights.layer + self.mean(lambda layer: layer.other_mixer_flops))
        hidden = self.mean(lambda layer: layer.mlp.dense_hidden)
        mlp_product = 2 * self.tokens * self.shape.width * hidden / self.sizes["tensor"]
        # No gradient needs the result of the MLP's last product. `selective` repeats its first two.
        repeated = {"none": 0, "light": 0, "selective": 2 * mlp_product, "full": forward - mlp_product}[self.remat]
        # The delta rule's backward pass always repeats its forward pass.
        rule_passes = 4 + self.subject.extra_passes + (self.recomputed if self.remat == "full" else 0)
        delta_rule = rule_passes * self.mean(lambda layer: layer.delta_rule.flops)
        return forward * self._product_passes + self.recomputed * repeated + delta_rule

    def _expert_flops(self, layer: Layer) -> float:
        mlp = layer.mlp
        if not mlp.experts:
            return 0
        one_expert = self.expert_weights * self.sizes["expert"] / mlp.experts
        # Dropless routing needs only two of an expert's three products again, and `light` saves them.
        repeated = 1 if mlp.capacity_factor else 0 if self.remat == "light" else 2 / 3
        return 2 * self.expert_slots(mlp) * one_expert * (self._product_passes + self.recomputed * repeated)


# A search makes thousands of workloads, which share a few schedules and layouts.
_schedule = functools.cache(Schedule)


@functools.lru_cache(maxsize=64)
def _abstract_layout(sizes: tuple[tuple[str, int], ...], options: MeshConfig) -> Layout:
    names, counts = zip(*sizes, strict=True)
    return Layout(AbstractMesh(counts, names), options)
