"""A batch's loss and gradients, however its rows are divided."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.sharding import NamedSharding

from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.kernels.loops import scan_as_it_is
from maxtrn.layers.auxiliary import collecting_reports
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.loss import Loss, Objective
from maxtrn.optim.rounding import widened
from maxtrn.parallel.layout import Layout, active_layout, constrain, split_microbatches
from maxtrn.training.state import TrainState


def run_objective(objective: Objective, module: Any, batch: Any) -> tuple[jax.Array, Loss]:
    """The sum to minimise, and the objective's `Loss` with the model's own reports among its metrics.

    A reported row counts for as much as it does in the loss, so the two are divided together.
    """
    with collecting_reports() as reports:
        loss = objective(module, batch)
    pairs = loss.ratios().values() if isinstance(loss, Loss) else ()
    if not pairs or jnp.ndim(loss.weight) or any(jnp.shape(total) != jnp.shape(count) for total, count in pairs):
        raise InputError("An objective must return maxtrn.Loss(total, weight), with every value summed to a scalar.")
    loss = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), loss)
    total, weights = loss.total, batch.get("weights") if isinstance(batch, dict) else None
    for name, (per_row, coefficient) in reports.items():
        by_token = weights is not None and len(weights) == len(per_row)
        shares = weights.reshape(len(per_row), -1).sum(1) if by_token else loss.weight / len(per_row)  # type: ignore[union-attr]
        loss.metrics[name] = (per_row * shares).sum()
        total += coefficient * loss.metrics[name]
    return total, loss


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """The stages of finding a batch's gradients in `count` passes. They are traced under `running(layout, ...)`."""

    model: ModelDef
    objective: Objective
    layout: Layout
    count: int

    @property
    def is_by_replica(self) -> bool:
        """Whether each `data` replica keeps its own gradients and loss, on a leading axis, until `finish`.

        Left to itself XLA adds them up where they are made: inside the loops over micro-batches and
        ticks, and before they have been cut down to the shard that a device needs.
        """
        sizes = self.layout.mesh.shape
        return sizes["data"] > 1 and (self.layout.options.zero1 or max(self.count, sizes["stage"], sizes["fsdp"]) > 1)

    def divide(self, state: TrainState, batch: Any) -> tuple[Any, jax.Array]:
        """The rows and the random key of each pass, along a new leading axis unless there is only one pass."""
        if prepare := getattr(getattr(self.objective, "func", self.objective), "before_splitting", None):
            batch = prepare(batch)
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        key = jax.random.split(key, self.layout.shards("replica")) if self.is_by_replica else key
        if self.count == 1:
            return batch, key
        split = functools.partial(jax.random.split, num=self.count)
        keys = jax.vmap(split, out_axes=1)(key) if self.is_by_replica else split(key)
        return jax.tree.map(lambda x: _micro_batches(x, self.count), batch), keys

    def shardings_of_sums(self) -> dict[str, NamedSharding]:
        """Where the sums of the gradients lie between passes."""
        layout, leading = self.layout, [("data",)] * self.is_by_replica
        return {
            name: layout.sharding([*leading, *layout.place_parameter(name, info.shape, info.axes)])
            for name, info in self.model.params.items()
        }

    def zeros(self, state: TrainState) -> Arrays:
        """The fp32 sums of the gradients before the first pass."""
        leading = (self.layout.shards("replica"),) * self.is_by_replica
        return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), widened(state.params))

    def one_pass(self, state: TrainState, summed: Arrays | None, rows: Any, key: jax.Array) -> tuple[Arrays, Loss]:
        """The gradients of the summed loss of `rows`, added to any that are `summed` so far, and that loss."""
        layout = self.layout

        def run(summed: Arrays | None, rows: Any, key: jax.Array) -> tuple[Arrays, Loss]:
            def total(params: Arrays) -> tuple[jax.Array, Loss]:
                return run_objective(self.objective, self.model.bind(params, state.frozen, key), rows)

            grads, loss = jax.grad(total, has_aux=True)(state.params)
            grads = self._placed(grads, layout.parameter_sharding)
            if summed is not None:
                grads = self._placed(optax.tree.add(summed, grads), layout.parameter_sharding)
            return grads, loss

        if not self.is_by_replica:
            return run(summed, rows, key)
        own_rows = jax.tree.map(lambda x: x.reshape(layout.shards("replica"), -1, *x.shape[1:]), rows)
        with active_layout(dataclasses.replace(layout, in_replica=True)):
            own_rows = jax.tree.map(lambda x: constrain(x, "replica", "batch"), own_rows)
            return jax.vmap(run, spmd_axis_name="data")(summed, own_rows, key)

    def finish(self, grads: Arrays, loss: Loss) -> tuple[Loss, Arrays]:
        """From the sums over the passes: the batch's loss, and the fp32 gradients of its mean."""
        layout = self.layout
        if self.is_by_replica:
            grads = {name: _sum_over_replicas(self.model, name, each, self.count) for name, each in grads.items()}
            loss = jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), loss)
        grads = self._placed(grads, layout.optimizer_sharding)
        if layout.device.platform == "gpu" and layout.mesh.size > 1:
            grads = jax.tree.map(_in_row_major_order, grads, self._shardings(layout.optimizer_sharding))
        # Dividing once makes every token count the same, however the rows were grouped.
        return loss, optax.tree.scale(1 / loss.divisor, widened(grads))

    def _shardings(self, sharding: Callable[..., NamedSharding]) -> dict[str, NamedSharding]:
        return {name: sharding(name, info.shape, info.axes) for name, info in self.model.params.items()}

    def _placed(self, grads: Arrays, sharding: Callable[..., NamedSharding]) -> Arrays:
        return jax.lax.with_sharding_constraint(grads, self._shardings(sharding))


def loss_and_gradients(
    model: ModelDef, objective: Objective, state: TrainState, batch: Any, accumulation: int = 1
) -> tuple[Loss, Arrays]:
    """The batch's summed loss, and the fp32 gradients of its mean, sharded as the optimizer's state is."""
    layout: Layout = active_layout.value
    stages = Accumulation(model, objective, layout, accumulation)
    passes = stages.divide(state, batch)
    if accumulation == 1:
        return stages.finish(*stages.one_pass(state, None, *passes))
    scan = scan_as_it_is if layout.device.platform == "gpu" else jax.lax.scan
    grads, losses = scan(lambda summed, one: stages.one_pass(state, summed, *one), stages.zeros(state), passes)
    return stages.finish(grads, jax.tree.map(lambda x: x.sum(0), losses))


def _in_row_major_order(gradient: jax.Array, sharding: NamedSharding) -> jax.Array:
    """A GPU's collective wants the axis that it cuts first in memory, and XLA would transpose the state to match."""

    def own_part(x: jax.Array) -> jax.Array:
        return with_layout_constraint(x, MemoryLayout(tuple(range(x.ndim))))

    # Before JAX 0.11, XLA would gather the whole gradient to constrain it.
    return jax.shard_map(own_part, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(gradient)


def _sum_over_replicas(model: ModelDef, name: str, each: jax.Array, accumulation: int) -> jax.Array:
    """The gradient of the parameter `name`, from each replica's: `[replicas, ...] -> [...]`."""
    layout: Layout = active_layout.value
    info = model.params[name]
    is_one_unrolled_pass = accumulation == 1 and layout.shards("stage") == 1 and not compute.current().scan_layers
    if not (layout.device.platform == "gpu" and is_one_unrolled_pass and info.axes[:1] == ("layers",)):
        return each.sum(0, dtype=each.dtype)
    # Each layer's part is summed by itself, so that a GPU can send it while the earlier layers' backward passes run.
    sharding = layout.optimizer_sharding(name, info.shape, info.axes)
    layers = (part.sum(0, dtype=each.dtype) for part in jnp.split(each, each.shape[1], axis=1))
    return jnp.concatenate([jax.lax.with_sharding_constraint(layer, sharding) for layer in layers])


def _micro_batches(x: jax.Array, count: int) -> jax.Array:
    if len(x) % (count * active_layout.value.shards("batch")):
        raise InputError(f"Each replica's rows must divide into accumulation={count} micro-batches.")
    return constrain(split_microbatches(x, count), None, "batch")
