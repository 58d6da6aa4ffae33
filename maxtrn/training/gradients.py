"""Computes a batch's loss and gradients, however its rows are divided among replicas and micro-batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.sharding import NamedSharding

from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.kernels.loops import scan_as_it_is
from maxtrn.layers.auxiliary import Statistics, collecting_statistics
from maxtrn.layers.ngrams import Lookups, Tap
from maxtrn.models.definition import Arrays, ModelDef, ParameterInfo
from maxtrn.objectives.applying import apply_objective
from maxtrn.objectives.loss import Batch, Loss, Objective, Sums, first_pass_of, with_sums
from maxtrn.optim.rounding import widened
from maxtrn.optim.sparse import without
from maxtrn.parallel.layout import Layout, active_layout, constrain, split_microbatches
from maxtrn.training.state import PyTree, TrainState


class Totals(NamedTuple):
    """What a pass gives besides the gradients of whole parameters."""

    loss: Loss
    statistics: Statistics  # For the model's running state, such as a router's bias. Most models have none.
    lookups: dict[str, Lookups]  # The gradients of the summed loss for any tables that are updated sparsely, by name.


def merged(parts: PyTree) -> PyTree:
    """Returns the `Totals`, or other sums, of passes or replicas that lie along a leading axis, as those of one."""

    def merge(x: jax.Array | Lookups) -> jax.Array | Lookups:
        if isinstance(x, Lookups):
            return Lookups(*(array.reshape(-1, *array.shape[2:]) for array in x))
        return x.sum(0, dtype=x.dtype)

    return jax.tree.map(merge, parts, is_leaf=lambda x: isinstance(x, Lookups))


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """Finds a batch's gradients in `count` passes, one for each micro-batch.

    `run` does it all in one program. Its stages are `split`, `first_pass`, `zeros`, `one_pass` and `finish`,
    which `HostAccumulation` compiles separately. All must be traced under `running(layout, ...)`.

    The n-gram tables named in `sparse` have their gradients among the totals, and not among the others.
    """

    model: ModelDef
    objective: Objective
    layout: Layout
    count: int
    sparse: tuple[str, ...] = ()

    def run(self, state: TrainState, batch: Batch) -> tuple[Totals, Arrays]:
        """Returns the batch's totals, and the fp32 gradients of its mean loss, sharded as the optimizer's state is."""
        rows, keys = self.split(state, batch)
        if self.count == 1:
            return self.finish(*self.one_pass(state, None, with_sums(rows, self.first_pass(state, rows)), keys))

        scan = scan_as_it_is if self.layout.device.platform == "gpu" else jax.lax.scan
        sums: Sums = {}
        if first_pass_of(self.objective):
            _, by_pass = scan(lambda nothing, some_rows: (nothing, self.first_pass(state, some_rows)), None, rows)
            sums = jax.tree.map(jnp.sum, by_pass)

        def add_pass(summed: Arrays, micro_batch: tuple[Batch, jax.Array]) -> tuple[Arrays, Totals]:
            some_rows, key = micro_batch
            return self.one_pass(state, summed, with_sums(some_rows, sums), key)

        grads, totals = scan(add_pass, self.zeros(state), (rows, keys))
        return self.finish(grads, merged(totals))

    @property
    def is_by_replica(self) -> bool:
        """Whether each `data` replica keeps its own gradients and totals, on a leading axis, until `finish`.

        Left to itself XLA adds them up where they are made: inside the loops over micro-batches and pipeline ticks,
        and before they have been cut down to the shard that a device needs.
        """
        sizes = self.layout.mesh.shape
        return sizes["data"] > 1 and (self.layout.options.zero1 or max(self.count, sizes["stage"], sizes["fsdp"]) > 1)

    def split(self, state: TrainState, batch: Batch) -> tuple[Batch, jax.Array]:
        """Returns the rows and the random key of each pass, along a new leading axis unless there is only one pass."""
        function = getattr(self.objective, "func", self.objective)  # An objective with options is a partial.
        if hasattr(function, "before_splitting"):
            batch = function.before_splitting(batch)
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        if self.is_by_replica:
            key = jax.random.split(key, self.layout.shards("replica"))
        if self.count == 1:
            return batch, key
        split_key = functools.partial(jax.random.split, num=self.count)
        keys = jax.vmap(split_key, out_axes=1)(key) if self.is_by_replica else split_key(key)
        return jax.tree.map(self._micro_batches, batch), keys

    def first_pass(self, state: TrainState, rows: Batch) -> Sums:
        """Returns the share of `rows` in what the objective must know of the whole batch. Most need nothing."""
        function = first_pass_of(self.objective)
        return function(self.model.bind(state.params, state.frozen), rows) if function else {}

    def shardings_of_sums(self) -> dict[str, NamedSharding]:
        """Returns where the sums of the gradients lie between passes."""
        leading = [("data",)] if self.is_by_replica else []
        return {
            name: self.layout.sharding([*leading, *self.layout.place_parameter(name, info.shape, info.axes)])
            for name, info in self._dense.items()
        }

    def zeros(self, state: TrainState) -> Arrays:
        """Returns the fp32 sums of the gradients before the first pass."""
        leading = (self.layout.shards("replica"),) if self.is_by_replica else ()
        dense = without(state.params, self.sparse)
        return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), widened(dense))

    def one_pass(self, state: TrainState, summed: Arrays | None, rows: Batch, key: jax.Array) -> tuple[Arrays, Totals]:
        """Returns the gradients of the summed loss of `rows`, added to any `summed` so far, and the rows' totals."""
        layout = self.layout

        def run(summed: Arrays | None, rows: Batch, key: jax.Array) -> tuple[Arrays, Totals]:
            grads, totals = self._differentiate(state, rows, key)
            grads = self._constrained(grads, layout.parameter_sharding)
            if summed is not None:
                grads = self._constrained(optax.tree.add(summed, grads), layout.parameter_sharding)
            return grads, totals

        if not self.is_by_replica:
            return run(summed, rows, key)
        by_replica = jax.tree.map(lambda x: x.reshape(layout.shards("replica"), -1, *x.shape[1:]), rows)
        with active_layout(dataclasses.replace(layout, in_replica=True)):
            by_replica = jax.tree.map(lambda x: constrain(x, "replica", "batch"), by_replica)
            return jax.vmap(run, spmd_axis_name="data")(summed, by_replica, key)

    def finish(self, grads: Arrays, totals: Totals) -> tuple[Totals, Arrays]:
        """Turns the sums over the passes into what `run` returns."""
        layout = self.layout
        if self.is_by_replica:
            grads = {name: self._sum_over_replicas(name, by_replica) for name, by_replica in grads.items()}
            totals = merged(totals)
        grads = self._constrained(grads, layout.optimizer_sharding)
        if layout.device.platform == "gpu" and layout.mesh.size > 1:
            grads = jax.tree.map(_in_row_major_order, grads, self._shardings(layout.optimizer_sharding))
        # Dividing once makes every token count the same, however the rows were grouped.
        grads = optax.tree.scale(1 / totals.loss.divisor, widened(grads))
        # The norm and each array of the optimizer's state would otherwise transpose and stack them again.
        return totals, jax.tree.map(compute.once, grads)

    @property
    def _dense(self) -> dict[str, ParameterInfo]:
        return without(self.model.params, self.sparse)

    def _differentiate(self, state: TrainState, rows: Batch, key: jax.Array) -> tuple[Arrays, Totals]:
        def total(dense: Arrays, zeros: list[Arrays] | None) -> tuple[jax.Array, tuple[Loss, Statistics, list[Arrays]]]:
            module = self.model.bind(state.params | dense, state.frozen, key)
            tap = Tap(zeros)
            if self.sparse:
                module.ngrams.tap = tap
            with collecting_statistics() as statistics:
                minimised, loss = apply_objective(self.objective, module, rows)
            return minimised, (loss, statistics, tap.rows)

        dense = without(state.params, self.sparse)
        zeros = []
        if self.sparse:  # Only the objective knows how often it calls the model, and on what shapes.
            _, (*_, calls) = jax.eval_shape(total, dense, None)
            zeros = [
                {name: jnp.zeros((*x.shape, state.params[name].shape[1])) for name, x in call.items()} for call in calls
            ]
        (grads, tapped), (loss, statistics, calls) = jax.grad(total, (0, 1), has_aux=True)(dense, zeros)
        lookups = {}
        for name in self.sparse:
            looked_up = [call[name].astype(jnp.float32).ravel() for call in calls]
            gradients = [call[name].reshape(-1, call[name].shape[-1]) for call in tapped]
            lookups[name] = Lookups(jnp.concatenate(looked_up), jnp.concatenate(gradients))
        return grads, Totals(loss, statistics, lookups)

    def _micro_batches(self, x: jax.Array) -> jax.Array:
        """`[rows, ...] -> [count, rows / count, ...]`"""
        if len(x) % (self.count * self.layout.shards("batch")):
            raise InputError(f"Each replica's rows must divide into accumulation={self.count} micro-batches.")
        return constrain(split_microbatches(x, self.count), None, "batch")

    def _sum_over_replicas(self, name: str, grads: jax.Array) -> jax.Array:
        """Adds up the replicas' gradients of the parameter `name`: `[replicas, ...] -> [...]`."""
        layout = self.layout
        info = self.model.params[name]
        is_one_unrolled_pass = self.count == 1 and layout.shards("stage") == 1 and not compute.current().scan_layers
        if not (layout.device.platform == "gpu" and is_one_unrolled_pass and info.axes[:1] == ("layers",)):
            return grads.sum(0, dtype=grads.dtype)
        # Each layer is summed by itself, so that a GPU can send it while the earlier layers' backward passes run.
        sharding = layout.optimizer_sharding(name, info.shape, info.axes)
        layers = (part.sum(0, dtype=grads.dtype) for part in jnp.split(grads, grads.shape[1], axis=1))
        return jnp.concatenate([jax.lax.with_sharding_constraint(layer, sharding) for layer in layers])

    def _shardings(self, sharding: Callable[..., NamedSharding]) -> dict[str, NamedSharding]:
        return {name: sharding(name, info.shape, info.axes) for name, info in self._dense.items()}

    def _constrained(self, grads: Arrays, sharding: Callable[..., NamedSharding]) -> Arrays:
        return jax.lax.with_sharding_constraint(grads, self._shardings(sharding))


def loss_and_gradients(
    model: ModelDef, objective: Objective, state: TrainState, batch: Batch, accumulation: int = 1
) -> tuple[Loss, Arrays]:
    """Returns the batch's summed loss and the fp32 gradients of its mean. Trace it under `running(layout, ...)`."""
    totals, grads = Accumulation(model, objective, active_layout.value, accumulation).run(state, batch)
    return totals.loss, grads


def _in_row_major_order(gradient: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Returns `gradient`, pinned to row-major order in memory.

    A GPU's collective wants the axis that it cuts first in memory, and XLA would transpose the state to match.
    """

    def own_part(x: jax.Array) -> jax.Array:
        return with_layout_constraint(x, MemoryLayout(tuple(range(x.ndim))))

    # Without `shard_map`, XLA before JAX 0.11 would gather the whole gradient to constrain it.
    return jax.shard_map(own_part, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(gradient)
