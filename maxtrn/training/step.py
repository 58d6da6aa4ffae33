"""One training step: the gradients of a batch, and the update of the state."""

from collections.abc import Callable
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import optax

from maxtrn.hardware.programs import Program
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.loss import Batch, Objective, divide
from maxtrn.optim.rounding import rounded_like, widened
from maxtrn.optim.sparse import Optimizer, SparseState, WithSparseTables, without
from maxtrn.parallel.layout import Layout
from maxtrn.training.gradients import Accumulation, Totals
from maxtrn.training.host_accumulation import HostAccumulation, jit_with_gradients
from maxtrn.training.state import PyTree, TrainState, abstract_state, shardings_of


class TrainStep(Protocol):
    """What `make_train_step` returns."""

    def __call__(self, state: TrainState, batch: Batch, **extras: PyTree) -> tuple[TrainState, Arrays]: ...


def make_train_step(
    model: ModelDef,
    objective: Objective,
    optimizer: Optimizer,
    layout: Layout,
    *,
    compute: Compute | None = None,
    accumulation: int = 1,
    clip_norm: float = 0.0,
    on_gradients: Callable[[Arrays], Arrays] = lambda grads: grads,
) -> TrainStep:
    """Returns the jitted training step, `state, metrics = step(state, batch, **extras)`.

    The step consumes the state that it is given. `batch` is a tree of `[rows, ...]` arrays from `layout.shard_batch`,
    and `extras` go to the optimizer's `update`. `metrics` has these scalars:

    - `loss` and the objective's own metrics, each a sum over the whole batch that is divided once;
    - `grad_norm`, taken before clipping;
    - `skipped`, true if the loss or a gradient was not finite. Only `state.step` has then changed.

    On Neuron, a step that accumulates is called in the same way, but runs a program for each micro-batch.

    Args:
        model: The model's structure.
        objective: A function `(module, batch) -> maxtrn.Loss` of sums. It may be given any share of the rows.
        optimizer: Any optax transformation.
        layout: The mesh, and the rules that shard arrays on it.
        compute: The precision, rematerialisation and kernels. The default is `Compute()`.
        accumulation: How many micro-batches to divide each replica's rows into. More need less memory.
        clip_norm: The global norm that larger gradients are scaled down to. 0 turns clipping off.
        on_gradients: Changes the gradients, by name, before clipping. It is traced, so it must be pure JAX.

    Example:
        >>> state = maxtrn.init_state(model, optimizer, layout)
        >>> train_step = maxtrn.make_train_step(model, objective, optimizer, layout, clip_norm=1.0)
        >>> for batch in batches:
        ...     state, metrics = train_step(state, layout.shard_batch(batch))
    """
    compute = compute or Compute()
    sparse = optimizer if isinstance(optimizer, WithSparseTables) else None
    tables = sparse.names if sparse else ()
    optimizer_update = (sparse.others if sparse else optax.with_extra_args_support(optimizer)).update  # type: ignore[arg-type]
    # Under ZeRO-1 each replica updates its own share of the weights, which are gathered at the end.
    shares = {
        name: layout.optimizer_sharding(name, info.shape, info.axes)
        for name, info in without(model.params, tables).items()
    }

    @jax.named_scope("optimizer")
    def update(
        state: TrainState, totals: Totals, grads: Arrays, stop_requests: jax.Array | None = None, **extras: PyTree
    ) -> tuple[TrainState, Arrays]:
        loss = totals.loss
        grads = on_gradients(grads)
        norm = optax.tree.norm(grads)
        if clip_norm:
            grads = optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads)

        squares, dense_state = cast(SparseState, state.opt_state) if sparse else ({}, state.opt_state)
        old = (jax.lax.with_sharding_constraint(without(state.params, tables), shares), dense_state)
        params, opt_state = widened(old)
        with running(layout, compute):
            updates, opt_state = optimizer_update(grads, opt_state, params, **extras)
            rounding_key = jax.random.fold_in(jax.random.key(~state.seed), state.step)
        new = rounded_like((optax.apply_updates(params, updates), opt_state), old, rounding_key)

        lookups = jax.lax.with_sharding_constraint(totals.lookups, layout.replicated)
        is_finite = jnp.isfinite(loss.total) & jnp.isfinite(norm)
        for _, gradients in lookups.values():
            is_finite &= jnp.isfinite(jnp.square(gradients).sum())
        is_applied = is_finite & (loss.weight > 0)
        step = state.step + 1
        metrics = {name: divide(*pair) for name, pair in loss.ratios().items()}
        metrics |= {"loss": loss.total / loss.divisor, "grad_norm": norm, "skipped": ~is_finite}
        if stop_requests is not None:
            # Only a Trainer with several processes passes this. See `training.stopping.StopRequest`.
            metrics["stop_request"] = stop_requests.max(0)
            is_cancelled = metrics["stop_request"].max() > 0
            is_applied &= ~is_cancelled
            step = jnp.where(is_cancelled, state.step, step)

        def select(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(is_applied, new, old)  # Neuron's compiler has no conditional.

        params, opt_state = jax.tree.map(select, new, old)
        params = jax.lax.with_sharding_constraint(params, shares)
        if sparse:
            opt_state = SparseState({}, opt_state)
            for name in tables:
                params[name], opt_state.squares[name] = sparse.update_rows(
                    state.params[name], squares[name], lookups[name], is_applied
                )
        updated = model.updated_state(state.frozen, totals.statistics)
        frozen = state.frozen | {name: select(updated[name], state.frozen[name]) for name in totals.statistics}
        return TrainState(step, params, frozen, opt_state, state.seed), metrics

    shardings = (shardings_of(abstract_state(model, optimizer, layout)), layout.replicated)
    passes = Accumulation(model, objective, layout, accumulation, tables)
    return jit_with_gradients(passes, compute, update, donate_argnums=0, out_shardings=shardings)


def programs_of(step: TrainStep, state: TrainState, batch: Batch, **extras: PyTree) -> dict[str, Program]:
    """Returns the programs that `step` runs for these arguments, by name. The arguments may be only shapes."""
    if isinstance(step, HostAccumulation):
        return step.programs(state, batch, **extras)
    return {"train step": Program(cast(jax.stages.Wrapped, step), (state, batch), extras)}
