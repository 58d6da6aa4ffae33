"""Pipeline parallelism: all stages run as one `vmap`, and each tick passes activations to the next.

Autodiff gives the backward schedule. The layers form `stages x repeats` chunks, dealt round the stages,
so a micro-batch goes round `repeats` times.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from maxtrn.config.layouts import pipeline_microbatches
from maxtrn.errors import InputError
from maxtrn.parallel.layout import Axes, Layout, constrain, per_device, split_microbatches

_STREAM = ("stage", "batch", "residual", "embed")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What each stage does at each tick."""

    layers: int
    stages: int
    repeats: int
    microbatches: int

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """`[repeats, stages, depth]`: the layer in each place, or -1. Earlier chunks take the odd layers."""
        chunks = np.array_split(np.arange(self.layers), self.stages * self.repeats)
        padded = [np.pad(chunk, (0, len(chunks[0]) - len(chunk)), constant_values=-1) for chunk in chunks]
        return np.reshape(padded, (self.repeats, self.stages, -1))

    @functools.cached_property
    def when(self) -> np.ndarray:
        """`[microbatches, repeats, stages]`: the tick of each piece of work.

        Micro-batches enter in groups of `stages`. One then comes back to the first stage just as that
        is free, so nothing has to wait in a buffer.
        """
        micro, repeat, stage = np.indices((self.microbatches, self.repeats, self.stages))
        return (micro // self.stages * self.repeats + repeat) * self.stages + micro % self.stages + stage

    @property
    def ticks(self) -> int:
        return int(self.when.max()) + 1

    @property
    def bubble(self) -> float:
        """The share of the stages' time not spent on real layers.

        When `stages` divides the micro-batches and the chunks divide the layers, it is
        `(stages - 1) / (microbatches x repeats + stages - 1)`.
        """
        return 1 - self.microbatches * self.layers / (self.ticks * self.slots[0].size)

    def table(self, axis: int) -> np.ndarray:
        """`[ticks, stages]`: the micro-batch (axis 0) or repeat (axis 1) at work; 0 in a bubble."""
        indices, table = np.indices(self.when.shape), np.zeros((self.ticks, self.stages), np.int32)
        table[self.when, indices[2]] = indices[axis]
        return table


def make_schedule(layout: Layout, layers: int, rows: int) -> Schedule:
    """For a pass over `rows` rows, in all."""
    stages, options = layout.shards("stage"), layout.options
    if stages * options.stage_repeats > layers:
        raise InputError(f"mesh.stage x mesh.stage_repeats is more than the {layers} layers. Lower one of them.")
    microbatches = pipeline_microbatches(rows // layout.shards("batch"), stages, options.microbatches)
    return Schedule(layers, stages, options.stage_repeats, microbatches)


def to_stages(layout: Layout, schedule: Schedule, array: jax.Array, axes: Axes) -> jax.Array:
    """A stacked parameter `[layers, ...]` as `[stages, depth, repeats, ...]`, each stage with its own."""
    slots = schedule.slots.transpose(1, 2, 0)
    own = layout.place_parameter("a parameter", array.shape[1:], axes[1:])
    if slots.size == len(array) and schedule.repeats == 1:
        array = array.reshape(*slots.shape, *array.shape[1:])
    else:
        # An empty place borrows layer 0, whose result is then thrown away.
        kept = layout.place_parameter("a parameter", array.shape, axes)[1:]
        array = jax.lax.with_sharding_constraint(array, layout.sharding([(), *kept]))
        array = jax.lax.with_sharding_constraint(array[np.maximum(slots, 0)], layout.sharding([(), (), (), *kept]))
    return jax.lax.with_sharding_constraint(array, layout.sharding([("stage",), (), (), *own]))


def _shift(x: jax.Array, by: int) -> jax.Array:
    def local(x: jax.Array) -> jax.Array:
        stages = jax.lax.axis_size("stage")
        return jax.lax.ppermute(x, "stage", [(stage, (stage + by) % stages) for stage in range(stages)])

    return per_device(local, (_STREAM,), _STREAM)(x)


# Autodiff of the `shard_map` would add an all-reduce over each mesh axis that the stream is not cut by.
@jax.custom_vjp
def _to_next_stage(x: jax.Array) -> jax.Array:
    return _shift(x, 1)


_to_next_stage.defvjp(lambda x: (_shift(x, 1), None), lambda _, cotangent: (_shift(cotangent, -1),))


def run_pipeline(
    layout: Layout, schedule: Schedule, run_chunk: Callable[..., Any], weights: Any, x: jax.Array, shared: Any
) -> tuple[jax.Array, Any]:
    """Pass `x` `[batch, length, width]` through every layer.

    `x, outputs = run_chunk(weights, repeat, real, tick, x, shared)` is one stage's work in one tick. It
    gets that stage's `weights`, and `real` `[depth]`, false for its empty places. The arrays of `shared`
    are `[batch, ...]`. Those of `outputs` are `[depth, batch, ...]`, and are returned `[layers, batch, ...]`.
    """
    count, stages, when = schedule.microbatches, schedule.stages, schedule.when

    def for_each_tick(array: jax.Array) -> jax.Array:
        spec = PartitionSpec(*layout.spec(None, "stage", "batch"), *[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1))
        return jax.lax.with_sharding_constraint(
            split_microbatches(array, count)[schedule.table(0)], NamedSharding(layout.mesh, spec)
        )

    entering = np.zeros((schedule.ticks, stages), bool)
    entering[when[:, 0, 0], 0] = True
    dealt = split_microbatches(x, count)
    # Given a stage axis before the loop, so that its gradient is summed over the stages once, after it.
    fed = constrain(jnp.broadcast_to(dealt[:, None], (count, stages, *dealt.shape[1:])), None, *_STREAM)
    repeats = schedule.table(1)
    real = schedule.slots[repeats, np.arange(stages)] >= 0

    def tick(previous: jax.Array, now: Any) -> Any:
        fed, entering, repeat, real, index, shared = now
        x = constrain(jnp.where(entering[:, None, None, None], fed, _to_next_stage(previous)), *_STREAM)
        each = jax.vmap(run_chunk, (0, 0, 0, None, 0, 0), spmd_axis_name="stage")
        x, outputs = each(weights, repeat, real, index, x, shared)
        return constrain(x, *_STREAM), (x, outputs)

    fed_by_tick = constrain(fed[schedule.table(0)[:, 0]], None, *_STREAM)
    inputs = fed_by_tick, entering, repeats, real, np.arange(schedule.ticks), jax.tree.map(for_each_tick, shared)
    streams, outputs = jax.lax.scan(tick, jnp.zeros_like(fed[0]), inputs)[1]
    finished = constrain(constrain(streams, None, *_STREAM)[when[:, -1, -1]], None, *_STREAM)
    last = jnp.where((np.arange(stages) == stages - 1)[:, None, None, None], finished, 0).sum(1, dtype=x.dtype)
    repeat, stage, place = np.argwhere(schedule.slots >= 0).T

    def by_layer(array: jax.Array) -> jax.Array:
        picked = array[when[:, repeat, stage].T, stage[:, None], place[:, None]]
        return picked.swapaxes(1, 2).reshape(schedule.layers, -1, *array.shape[4:])

    x = constrain(last, None, *_STREAM[1:]).swapaxes(0, 1).reshape(x.shape)
    return constrain(x, *_STREAM[1:]), jax.tree.map(by_layer, outputs)
