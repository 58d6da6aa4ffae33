"""A batch's loss and gradients, however its rows are divided."""

import dataclasses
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
from maxtrn.parallel.layout import Layout, active_layout, constrain, deal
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


def sums_once(layout: Layout, accumulation: int) -> bool:
    """Whether each `data` replica keeps its own gradients until the end of the step.

    Left to itself XLA adds them up where they are made: inside the loops over micro-batches and
    ticks, and before they have been cut down to the shard that a device needs.
    """
    sizes = layout.mesh.shape
    return sizes["data"] > 1 and (layout.options.zero1 or max(accumulation, sizes["stage"], sizes["fsdp"]) > 1)


def loss_and_gradients(
    model: ModelDef, objective: Objective, state: TrainState, batch: Any, accumulation: int = 1
) -> tuple[Loss, Arrays]:
    """The batch's summed loss, and the fp32 gradients of its mean, sharded as the optimizer's state is."""
    layout: Layout = active_layout.value

    def placed(grads: Arrays, sharding: Any) -> Arrays:
        shardings = {name: sharding(name, info.shape, info.axes) for name, info in model.params.items()}
        return jax.lax.with_sharding_constraint(grads, shardings)

    def one_pass(rows: Any, key: jax.Array) -> tuple[Arrays, Loss]:
        def total(params: Arrays) -> tuple[jax.Array, Loss]:
            return run_objective(objective, model.bind(params, state.frozen, key), rows)

        grads, loss = jax.grad(total, has_aux=True)(state.params)
        return placed(grads, layout.parameter_sharding), loss

    def all_passes(rows: Any, key: jax.Array) -> tuple[Arrays, Loss]:
        if accumulation == 1:
            return one_pass(rows, key)

        def add(summed: Arrays, micro: Any) -> tuple[Arrays, Loss]:
            grads, loss = one_pass(*micro)
            return placed(optax.tree.add(summed, grads), layout.parameter_sharding), loss

        micro_batches = (
            jax.tree.map(lambda x: _micro_batches(x, accumulation), rows),
            jax.random.split(key, accumulation),
        )
        scan = scan_as_it_is if layout.device.platform == "gpu" else jax.lax.scan
        grads, losses = scan(add, widened(optax.tree.zeros_like(state.params)), micro_batches)
        return grads, jax.tree.map(lambda x: x.sum(0), losses)

    if prepare := getattr(getattr(objective, "func", objective), "before_splitting", None):
        batch = prepare(batch)
    key = jax.random.fold_in(jax.random.key(state.seed), state.step)
    if sums_once(layout, accumulation):
        count = layout.shards("replica")
        own_rows = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        with active_layout(dataclasses.replace(layout, in_replica=True)):
            own_rows = jax.tree.map(lambda x: constrain(x, "replica", "batch"), own_rows)
            each = jax.vmap(all_passes, spmd_axis_name="data")(own_rows, jax.random.split(key, count))
        grads = {name: _sum_over_replicas(model, name, gradient, accumulation) for name, gradient in each[0].items()}
        loss = jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), each[1])
    else:
        grads, loss = all_passes(batch, key)
    grads = placed(grads, layout.optimizer_sharding)
    if layout.device.platform == "gpu" and layout.mesh.size > 1:
        shares = {name: layout.optimizer_sharding(name, info.shape, info.axes) for name, info in model.params.items()}
        grads = jax.tree.map(_in_row_major_order, grads, shares)
    # Dividing once makes every token count the same, however the rows were grouped.
    return loss, optax.tree.scale(1 / loss.divisor, widened(grads))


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
    return constrain(deal(x, count), None, "batch")
