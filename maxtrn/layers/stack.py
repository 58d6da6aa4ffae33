"""A sequence of like blocks, stored as one with a leading `layers` axis."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.kernels.overlap import one_layer_ahead
from maxtrn.kernels.remat import policy
from maxtrn.layers import auxiliary, probes
from maxtrn.layers.linear import axes_of
from maxtrn.parallel import pipeline
from maxtrn.parallel.layout import active_layout, constrain, shards

Layer = Callable[..., tuple[jax.Array, Any]]  # (x, what is this layer's own, **its kind) -> (x, output)
Kinds = Sequence[Mapping[str, Any]]


class Stack(nnx.Module):
    """`count` blocks made by `make_block(rngs)`.

    They are stored stacked whether they run scanned, unrolled or pipelined, so one checkpoint suits all.
    """

    def __init__(self, make_block: Callable[[nnx.Rngs], nnx.Module], count: int, *, rngs: nnx.Rngs) -> None:
        self.count = count
        self.block = jax.vmap(lambda key: make_block(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
        for _, variable in nnx.iter_graph(self.block):
            if isinstance(variable, nnx.Variable):
                axes = axes_of(variable)
                own = axes[1:] if len(axes) == variable.get_value().ndim else axes
                variable.set_metadata(logical_axes=("layers", *own))

    def __call__(self, x: jax.Array, *shared: Any) -> jax.Array:
        """Pass `x` through `block(x, *shared)` for each block in turn."""
        return self.scan(lambda block, x, _, *shared: (block(x, *shared), None), x, None, *shared)[0]

    def scan(
        self, apply: Callable[..., Any], x: jax.Array, inputs: Any, *shared: Any, kinds: Kinds = ()
    ) -> tuple[jax.Array, Any]:
        """Run `x, output = apply(block, x, input, *shared)` for each block, over `x` `[batch, length, width]`.

        `inputs` and the outputs returned are trees of `[layers, batch, ...]` arrays, or None. What else a
        block needs for each row goes in `shared`, as `[batch, ...]` arrays: a pipeline deals them out.
        `kinds` has keyword arguments for each layer's `apply`, which are not arrays. Only like neighbours share a scan.
        """
        kinds = kinds or [{}] * self.count

        def capturing(*arguments: Any, **kind: Any) -> Any:
            (y, output), captured = auxiliary.capture(lambda: apply(*arguments, **kind))
            return y, (output, captured)

        def layer(x: jax.Array, own: Any, **kind: Any) -> Any:
            return capturing(own[0], x, own[1], *shared, **kind)

        if shards("stage") > 1 and inputs is None:
            x, (outputs, captured) = self._pipelined(capturing, x, shared, kinds)
        else:
            x, (outputs, captured) = _run(layer, x, (self.block, inputs), kinds)
        auxiliary.release([captured])
        return x, outputs

    def _pipelined(self, apply: Callable[..., Any], x: jax.Array, shared: Any, kinds: Kinds) -> tuple[jax.Array, Any]:
        layout = active_layout.value
        schedule = pipeline.make_schedule(layout, self.count, len(x))
        for places in schedule.slots.reshape(-1, schedule.slots.shape[-1]):
            if any(kinds[index] != kinds[place] for place, index in enumerate(places) if index >= 0):
                raise InputError(
                    "The stages of a pipeline run one program, so each needs the same kinds of layer in one order. "
                    "Give each whole turns of model.window_pattern and of model.value_embeddings."
                )

        def place(node: Any) -> Any:
            axes = axes_of(node) if isinstance(node, nnx.Variable) else ("layers", *[None] * (node.ndim - 1))
            return jax.tree.map(lambda array: pipeline.to_stages(layout, schedule, array, axes), node)

        def run_chunk(
            block: Any, repeat: jax.Array, real: jax.Array, tick: jax.Array, x: jax.Array, shared: Any
        ) -> Any:
            def for_now(array: jax.Array) -> jax.Array:
                array = jax.lax.select_n(repeat, *(array[index] for index in range(schedule.repeats)))
                # Each micro-batch gets its own dropout.
                return jax.random.fold_in(array, tick) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array

            def layer(x: jax.Array, own: Any, **kind: Any) -> Any:
                y, output = apply(jax.tree.map(for_now, own[0]), x, None, *shared, **kind)
                return y if schedule.slots.min() >= 0 else jnp.where(own[1], y, x), output

            return _run(layer, x, (block, real), kinds[: schedule.slots.shape[-1]], picks_weights=True)

        blocks = jax.tree.map(place, self.block, is_leaf=lambda node: isinstance(node, nnx.Variable))
        x = constrain(x, "batch", "residual", "embed")
        return pipeline.run_pipeline(layout, schedule, run_chunk, blocks, x, shared)


def _run(layer: Layer, x: jax.Array, stacked: Any, kinds: Kinds, *, picks_weights: bool = False) -> Any:
    """A layer of each of `kinds` in turn, the first `train.remat_layers` of them recomputed as `train.remat` says."""
    settings = compute.current()
    first = len(kinds) if settings.remat_layers is None else settings.remat_layers

    def under(remat: str, kind: Mapping[str, Any]) -> Layer:
        if remat == "none" and not picks_weights:
            return functools.partial(layer, **kind)

        def marked(x: jax.Array, own: Any) -> Any:
            with compute.recomputing(remat != "none"):
                return layer(x, own, **kind)

        return jax.checkpoint(marked, policy=policy(remat), prevent_cse=not settings.scan_layers and remat != "none")

    plan = [(settings.remat if index < first else "none", kind) for index, kind in enumerate(kinds)]
    groups = [(under(*way), len(list(alike))) for way, alike in itertools.groupby(plan)]
    leaves, structure = jax.tree.flatten(stacked)
    if not settings.scan_layers:
        groups = [(function, 1) for function, size in groups for _ in range(size)]
    parts = [_split(leaf, [size for _, size in groups]) for leaf in leaves]
    owns = [jax.tree.unflatten(structure, [part[index] for part in parts]) for index in range(len(groups))]
    outputs = []
    for index, (function, size) in enumerate(groups):
        if not settings.scan_layers and index + 1 < len(groups):
            x, owns[index + 1] = one_layer_ahead(x, owns[index + 1])
        own = owns[index]
        if settings.scan_layers:
            x, output = jax.lax.scan(function, x, own, length=size)
        else:
            with probes.scope(f"layers.{index}"):
                x, output = function(x, jax.tree.map(lambda leaf: leaf.squeeze(0), own))
                probes.probe("output", x)
            output = jax.tree.map(lambda leaf: leaf[None], output)
        outputs.append(output)
    return x, jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *outputs)


def _split(stacked: jax.Array, sizes: list[int]) -> Sequence[jax.Array]:
    """`stacked` `[layers, ...]` in groups of layers."""
    if len(sizes) == 1:
        return [stacked]
    layout = active_layout.value
    stages = layout.size(["stage"]) if layout and layout.any_rows and layout.device.platform == "neuron" else 1
    if stages == 1 or len(stacked) % stages or max(sizes) > 1 or not jnp.issubdtype(stacked.dtype, jnp.floating):
        # Split once: indexing layer by layer would pad each gradient to the whole stack's size.
        return jax.lax.split(stacked, sizes)
    # With no pipeline, every stage runs every layer. XLA would fetch one by permutes, which Neuron cannot route, so
    # its owner adds it to the others' zeros.
    by_stage = stacked.reshape(stages, -1, *stacked.shape[1:])
    stage_of = jnp.arange(stages).reshape(-1, *[1] * (stacked.ndim - 1))
    return [
        jnp.where(stage_of == stage, by_stage[:, place], 0).sum(0, keepdims=True, dtype=stacked.dtype)
        for stage, place in np.ndindex(by_stage.shape[:2])
    ]
