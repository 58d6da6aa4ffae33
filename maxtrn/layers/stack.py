"""A model's layers: stored stacked, and run scanned, unrolled or pipelined, with or without remat."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtrn.kernels import compute
from maxtrn.kernels.overlap import one_layer_ahead
from maxtrn.kernels.remat import policy
from maxtrn.layers import auxiliary, probes
from maxtrn.layers.grouping import BlockBuilder, Kind, Repetition, find_groups, find_kinds, find_runs
from maxtrn.layers.linear import axes_of
from maxtrn.parallel import pipeline
from maxtrn.parallel.layout import active_layout, constrain, shards
from maxtrn.parallel.pipeline import Stream, Tree

# Called as `x, output = apply(block, x, layer_input, *shared)`.
ApplyBlock = Callable[..., tuple[jax.Array, Tree]]
# Called as `result, output = run_layer(kind, stream, layer_slice)`, where `layer_slice` is one layer's part of stacked
# arrays. Of the carried values, `result` has only those that the layer has set.
_RunLayer = Callable[[Kind, Stream, Tree], tuple[Stream, Tree]]


class MixedStack(nnx.Module):
    """A list of layers, each built by `make_block(config, rngs)` from its own item of `configs`.

    Layers with like parameters form a group (see `grouping.py`), which is stored as one block whose arrays have a
    leading `layers` axis. That is so however the layers are run, so one checkpoint suits all hardware.

    Attributes:
        count: The number of layers.
        kinds: The kind of each layer.
        groups: The name and the layers of each group.
    """

    def __init__(self, make_block: BlockBuilder, configs: Sequence[Hashable], *, rngs: nnx.Rngs) -> None:
        self.count = len(configs)
        self.kinds = find_kinds(make_block, configs)
        self.groups = find_groups(self.kinds)
        keys = jax.random.split(rngs.params(), self.count)
        for group in self.groups:
            first_config = configs[group.layers[0]]
            setattr(self, group.name, _build_group(make_block, first_config, keys[np.array(group.layers)]))

    def __call__(self, x: jax.Array, *shared: Tree) -> jax.Array:
        """Passes `x` `[batch, length, width]` through `block(x, *shared)` for each layer in turn."""

        def apply(block: Any, x: jax.Array, _: None, *shared: Tree) -> tuple[jax.Array, None]:
            return block(x, *shared), None

        x, _ = self.scan(apply, x, None, *shared)
        return x

    def scan(
        self,
        apply: ApplyBlock,
        x: jax.Array,
        inputs: Sequence[Tree] | None,
        *shared: Tree,
        carried: Mapping[str, Tree] | None = None,
    ) -> tuple[jax.Array, list[Tree]]:
        """Runs `x, output = apply(block, x, layer_input, *shared)` for each layer in turn.

        Args:
            apply: Runs one layer.
            x: The residual stream, `[batch, length, width]`.
            inputs: For each group, a tree of `[layers, batch, ...]` arrays, such as the caches. With None, each
                `layer_input` is None.
            shared: Trees of `[batch, ...]` arrays that every layer needs. `apply` must not close over such arrays,
                because a pipeline splits them into micro-batches.
            carried: The shapes and types of the values that layers leave for later ones, as trees of `[batch, ...]`
                arrays, by name. If it is given, `apply` gets a mapping as its keyword `carried`, in which it reads and
                sets them. They start as zeros.

        Returns:
            The last layer's `x`, and for each group its outputs, stacked as `inputs` are.
        """

        def run_block(kind: Kind, block: nnx.Module, stream: Stream, layer_input: Tree, shared: Tree) -> Tree:
            kind.configure(block)
            changed: dict[str, Tree] = {}
            keywords = {} if carried is None else {"carried": collections.ChainMap(changed, stream.carried)}
            (x, output), captured = auxiliary.capture(lambda: apply(block, stream.x, layer_input, *shared, **keywords))
            return Stream(x, changed), (output, captured)

        def run_layer(kind: Kind, stream: Stream, layer_slice: Tree) -> tuple[Stream, Tree]:
            block, layer_input = layer_slice
            return run_block(kind, block, stream, layer_input, shared)

        blocks = [getattr(self, group.name) for group in self.groups]
        inputs = inputs or [None] * len(blocks)
        stream = Stream(x, jax.tree.map(jnp.zeros_like, dict(carried or {})))
        if shards("stage") > 1:
            x, results = _run_as_pipeline(run_block, stream, blocks, inputs, self.kinds, shared)
        else:
            (x, _), results = _run_layers(run_layer, stream, list(zip(blocks, inputs, strict=True)), self.kinds)
        auxiliary.release([captured for _, captured in results])
        return x, [output for output, _ in results]


class Stack(MixedStack):
    """`count` like layers, which get `train.remat`, `train.scan_layers` and the pipeline of `mesh.stage` from it.

    Their arrays are named `block.*`, and have a leading axis of the size `count`.

    Args:
        make_block: Builds one layer from an `nnx.Rngs`.
        count: The number of layers.
        rngs: The source of the initial weights.

    Example:
        >>> stack = Stack(lambda rngs: SwiGLU(64, 192, rngs=rngs, std=0.02, out_std=0.02), 4, rngs=nnx.Rngs(0))
        >>> stack(jnp.ones((2, 10, 64))).shape
        (2, 10, 64)
    """

    def __init__(self, make_block: Callable[[nnx.Rngs], nnx.Module], count: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(lambda _, rngs: make_block(rngs), [None] * count, rngs=rngs)


def _build_group(make_block: BlockBuilder, config: Hashable, keys: jax.Array) -> nnx.Module:
    """Returns the block of `config`, with the initial values of one layer for each of `keys` in its arrays."""
    block = jax.vmap(lambda key: make_block(config, nnx.Rngs(key)))(keys)
    for _, variable in nnx.iter_graph(block):
        if isinstance(variable, nnx.Variable):
            axes = axes_of(variable)
            # A variable that names no axes gets a None for each, the new leading one included.
            layer_axes = axes[1:] if len(axes) == variable.get_value().ndim else axes
            variable.set_metadata(logical_axes=("layers", *layer_axes))
    return block


def _run_as_pipeline(
    run_block: Callable[..., Tree],
    stream: Stream,
    blocks: Sequence[nnx.Module],
    inputs: Sequence[Tree],
    kinds: Sequence[Kind],
    shared: Tree,
) -> tuple[jax.Array, list[Tree]]:
    """Runs the layers on the stages of `mesh.stage`. Returns `x`, and each group's outputs `[layers, batch, ...]`."""
    layout = active_layout.value
    schedule = pipeline.make_schedule(layout, kinds, len(stream.x))
    slot_kinds = [kinds[layer] for layer in schedule.layer_in_each_slot]
    has_empty_slots = schedule.slots.min() < 0
    groups = find_groups(kinds)
    group_slots = [schedule.slots_of(group.layers) for group in groups]
    # For each group, the indexes of its slots among all the slots of a stage.
    group_columns = [np.array(group.layers) for group in find_groups(slot_kinds)]

    def run_stage(blocks: Tree, work: pipeline.Work, stream: Stream, shared: Tree) -> tuple[Stream, Tree]:
        def select_repeat(array: jax.Array) -> jax.Array:
            array = jax.lax.select_n(work.repeat, *(array[index] for index in range(schedule.repeats)))
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                return jax.random.fold_in(array, work.tick)  # Each micro-batch gets its own dropout masks.
            return array

        def run_layer(kind: Kind, stream: Stream, layer_slice: Tree) -> tuple[Stream, Tree]:
            block, layer_input, is_filled = layer_slice
            result, output = run_block(kind, jax.tree.map(select_repeat, block), stream, layer_input, shared)
            if has_empty_slots:
                before = Stream(stream.x, {name: stream.carried[name] for name in result.carried})
                result = jax.tree.map(functools.partial(jnp.where, is_filled), result, before)
            return result, output

        is_filled = [work.is_filled[columns] for columns in group_columns]
        stacked = list(zip(blocks, work.inputs, is_filled, strict=True))
        return _run_layers(run_layer, stream, stacked, slot_kinds, selects_weights=True)

    staged_blocks = [_block_to_stages(block, slots) for block, slots in zip(blocks, group_slots, strict=True)]
    staged_inputs = [pipeline.inputs_by_tick(layout, schedule, *pair) for pair in zip(group_slots, inputs, strict=True)]
    stream = stream._replace(x=constrain(stream.x, "batch", "residual", "embed"))
    x, by_tick = pipeline.run_pipeline(layout, schedule, run_stage, staged_blocks, stream, staged_inputs, shared)
    by_group = zip(by_tick, group_slots, strict=True)
    return x, [pipeline.outputs_by_layer(schedule, slots, outputs) for outputs, slots in by_group]


def _block_to_stages(block: nnx.Module, slots: np.ndarray) -> nnx.Module:
    """Returns a group's block with each of its arrays rearranged by `pipeline.to_stages`."""

    def rearrange(node: nnx.Variable | jax.Array) -> Tree:
        axes = axes_of(node) if isinstance(node, nnx.Variable) else ("layers", *[None] * (node.ndim - 1))
        return jax.tree.map(lambda array: pipeline.to_stages(active_layout.value, slots, array, axes), node)

    return jax.tree.map(rearrange, block, is_leaf=lambda node: isinstance(node, nnx.Variable))


class _Program(NamedTuple):
    """How one layer is run. Layers with equal programs can share the body of a scan."""

    kind: Kind
    remat: str


def _run_layers(
    run_layer: _RunLayer,
    stream: Stream,
    stacked: Sequence[Tree],
    kinds: Sequence[Kind],
    *,
    selects_weights: bool = False,
) -> tuple[Stream, list[Tree]]:
    """Runs one layer of each of `kinds` in turn, as `train.scan_layers`, `train.remat` and `train.remat_layers` say.

    Args:
        run_layer: Runs one layer.
        stream: What enters the first layer.
        stacked: For each group, a tree of `[layers, ...]` arrays. Each layer gets its own slice.
        kinds: The kind of each layer.
        selects_weights: Whether `run_layer` selects its weights from its slice. They would be saved for the backward
            pass as a copy, so even a layer without remat is then wrapped in a checkpoint that selects them again.

    Returns:
        What leaves the last layer, and for each group its layers' outputs, stacked.
    """
    settings = compute.current()
    recomputed = len(kinds) if settings.remat_layers is None else settings.remat_layers
    programs = [_Program(kind, settings.remat if index < recomputed else "none") for index, kind in enumerate(kinds)]
    runs = find_runs(programs) if settings.scan_layers else [Repetition((program,), 1) for program in programs]

    # JAX traces a checkpointed function once, however often it is called, so each is made only once.
    @functools.cache
    def layer_function(program: _Program, is_alone_in_scan: bool) -> Callable[..., Tree]:
        if program.remat == "none" and not selects_weights:
            return _passing_on(functools.partial(run_layer, program.kind))

        def recomputable(stream: Stream, layer_slice: Tree) -> tuple[Stream, Tree]:
            with compute.recomputing(program.remat != "none"):
                return run_layer(program.kind, stream, layer_slice)

        # A scan already keeps XLA from merging the recomputation with the forward pass, or from doing it too early.
        prevent_cse = program.remat != "none" and not is_alone_in_scan
        return _passing_on(jax.checkpoint(recomputable, policy=policy(program.remat), prevent_cse=prevent_cse))

    slices = _slices_for_runs(stacked, runs)
    outputs: list[list[Tree]] = [[] for _ in stacked]
    for index, run in enumerate(runs):
        is_alone_in_scan = settings.scan_layers and len(run.period) == 1
        functions = [layer_function(program, is_alone_in_scan) for program in run.period]
        groups = [program.kind.group for program in run.period]
        if settings.scan_layers:
            stream, run_outputs = _scan_over_periods(functions, groups, run.repeats, stream, slices[index])
        else:
            if index + 1 < len(runs):
                x, slices[index + 1] = one_layer_ahead(stream.x, slices[index + 1])
                stream = stream._replace(x=x)
            with probes.scope(f"layers.{index}"):
                stream, run_outputs = _run_unrolled(functions, groups, stream, slices[index])
                probes.probe("output", stream.x)
        for group, output in run_outputs.items():
            outputs[group].append(output)
    return stream, [_concatenate(pieces) for pieces in outputs]


def _passing_on(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Returns a layer's `function` with the carried values that it has not set added to its result.

    They go round its checkpoint, so that a scan sees that they do not change, and saves no copy for each layer.
    """

    def run(stream: Stream, layer_slice: Tree) -> tuple[Stream, Tree]:
        (x, changed), output = function(stream, layer_slice)
        return Stream(x, stream.carried | changed), output

    return run


def _slices_for_runs(stacked: Sequence[Tree], runs: Sequence[Repetition[_Program]]) -> list[dict[int, Tree]]:
    """Returns, for each run, its part of each group's stacked arrays, by the index of the group."""
    slices: list[dict[int, Tree]] = [{} for _ in runs]
    for group, tree in enumerate(stacked):
        sizes = {}  # By the index of a run: how many of this group's layers it has.
        for index, run in enumerate(runs):
            in_period = sum(program.kind.group == group for program in run.period)
            if in_period:
                sizes[index] = in_period * run.repeats
        for index, part in zip(sizes, _split_tree(tree, list(sizes.values()), _split_layers), strict=True):
            slices[index][group] = part
    return slices


def _scan_over_periods(
    functions: Sequence[Callable[..., Tree]],
    groups: Sequence[int],
    repeats: int,
    stream: Stream,
    slices: dict[int, Tree],
) -> tuple[Stream, dict[int, Tree]]:
    """Does what `_run_unrolled` does, `repeats` times over, as one scan."""
    if len(functions) == 1:
        stream, outputs = jax.lax.scan(functions[0], stream, slices[groups[0]], length=repeats)
        return stream, {groups[0]: outputs}
    by_period = jax.tree.map(lambda array: array.reshape(repeats, len(array) // repeats, *array.shape[1:]), slices)
    stream, outputs = jax.lax.scan(
        functools.partial(_run_unrolled, functions, groups), stream, by_period, length=repeats
    )
    return stream, jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), outputs)


def _run_unrolled(
    functions: Sequence[Callable[..., Tree]], groups: Sequence[int], stream: Stream, slices: dict[int, Tree]
) -> tuple[Stream, dict[int, Tree]]:
    """Calls each of `functions` on the next layer of its group. `slices` and the outputs are stacked, by group."""
    waiting = {}
    for group, count in collections.Counter(groups).items():
        waiting[group] = collections.deque(_split_tree(slices[group], [1] * count, jax.lax.split))
    outputs = collections.defaultdict(list)
    for function, group in zip(functions, groups, strict=True):
        layer_slice = jax.tree.map(lambda array: array.squeeze(0), waiting[group].popleft())
        stream, output = function(stream, layer_slice)
        outputs[group].append(jax.tree.map(lambda array: array[None], output))
    return stream, {group: _concatenate(pieces) for group, pieces in outputs.items()}


def _concatenate(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *trees)


def _split_tree(
    tree: Tree, sizes: list[int], split: Callable[[jax.Array, list[int]], Sequence[jax.Array]]
) -> list[Tree]:
    """Splits a tree of `[layers, ...]` arrays into new trees, of `sizes` layers each."""
    leaves, structure = jax.tree.flatten(tree)
    # Each array is split once. Indexing it part by part would pad each part's gradient to the size of the whole.
    parts = [split(leaf, sizes) if len(sizes) > 1 else [leaf] for leaf in leaves]
    return [jax.tree.unflatten(structure, [part[index] for part in parts]) for index in range(len(sizes))]


def _split_layers(array: jax.Array, sizes: list[int]) -> Sequence[jax.Array]:
    """Splits a whole stacked `array` `[layers, ...]`, which may be divided among the stages, along its first axis."""
    layout = active_layout.value
    is_unpipelined_on_neuron = layout is not None and layout.any_rows and layout.device.platform == "neuron"
    stages = layout.size(["stage"]) if is_unpipelined_on_neuron else 1
    is_weight = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype == jnp.uint8
    is_divided = stages > 1 and len(array) % stages == 0 and is_weight
    if not is_divided or max(sizes) > 1:
        return jax.lax.split(array, sizes)
    if array.dtype == jnp.uint8:  # NF4's codes. Neuron has no all-reduce of integers, and bf16 holds a byte exactly.
        return [layer.astype(array.dtype) for layer in _split_layers(array.astype(jnp.bfloat16), sizes)]
    # With no pipeline, as when sampling, every stage runs every layer. XLA would fetch a layer from its stage by
    # permutes, which Neuron cannot route. So that stage adds it to the other stages' zeros instead.
    by_stage = array.reshape(stages, -1, *array.shape[1:])
    stage_indexes = jnp.arange(stages).reshape(-1, *[1] * (array.ndim - 1))
    return [
        jnp.where(stage_indexes == stage, by_stage[:, slot], 0).sum(0, keepdims=True, dtype=array.dtype)
        for stage, slot in np.ndindex(by_stage.shape[:2])
    ]
