"""One training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.loss import Loss, Objective, divide
from maxtrn.optim.rounding import rounded_like, widened
from maxtrn.parallel.layout import Layout
from maxtrn.training.gradients import Accumulation
from maxtrn.training.host_accumulation import HostAccumulation, Program, with_gradients
from maxtrn.training.state import TrainState, abstract_state, shardings_of


def make_train_step(
    model: ModelDef,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    layout: Layout,
    *,
    compute: Compute | None = None,
    accumulation: int = 1,
    clip_norm: float = 0.0,
    on_gradients: Callable[[Arrays], Arrays] = lambda grads: grads,
) -> Any:
    """The jitted `state, metrics = step(state, batch, **extras)`, which consumes the state it is given.

    `batch` is a tree of `[rows, ...]` arrays from `layout.shard_batch`, and `extras` go to the optimizer's
    `update`. `metrics` has `loss`, the objective's own, `grad_norm` before clipping, and `skipped`: true
    when the loss or a gradient was not finite, and so the weights and optimizer were left as they were.

    On Neuron, a step that accumulates is called in the same way, but runs a program for each micro-batch.
    """
    compute = compute or Compute()
    optimizer_update = optax.with_extra_args_support(optimizer).update
    # Under ZeRO-1 each replica updates its own share of the weights, which are gathered at the end.
    shares = {name: layout.optimizer_sharding(name, info.shape, info.axes) for name, info in model.params.items()}

    @jax.named_scope("optimizer")
    def update(state: TrainState, loss: Loss, grads: Arrays, **extras: Any) -> tuple[TrainState, Arrays]:
        grads = on_gradients(grads)
        norm = optax.tree.norm(grads)
        if clip_norm:
            grads = optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads)
        old = jax.lax.with_sharding_constraint(state.params, shares), state.opt_state
        params, opt_state = widened(old)
        with running(layout, compute):
            updates, opt_state = optimizer_update(grads, opt_state, params, **extras)
            key = jax.random.fold_in(jax.random.key(~state.seed), state.step)
        new = rounded_like((optax.apply_updates(params, updates), opt_state), old, key)
        finite = jnp.isfinite(loss.total) & jnp.isfinite(norm)
        # A select, because Neuron's compiler has no conditional.
        params, opt_state = jax.tree.map(lambda a, b: jnp.where(finite & (loss.weight > 0), a, b), new, old)
        params = jax.lax.with_sharding_constraint(params, shares)
        metrics = {name: divide(*pair) for name, pair in loss.ratios().items()}
        metrics |= {"loss": loss.total / loss.divisor, "grad_norm": norm, "skipped": ~finite}
        return TrainState(state.step + 1, params, state.frozen, opt_state, state.seed), metrics

    shardings = shardings_of(abstract_state(model, optimizer, layout)), layout.replicated
    stages = Accumulation(model, objective, layout, accumulation)
    return with_gradients(stages, compute, update, donate_argnums=0, out_shardings=shardings)


def programs_of(step: Any, state: TrainState, batch: Any, **extras: Any) -> dict[str, Program]:
    """The programs that `step`, from `make_train_step`, runs for such arguments, by name."""
    if isinstance(step, HostAccumulation):
        return step.programs(state, batch, **extras)
    return {"train step": Program(step, (state, batch), extras)}
