"""One training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtrn.errors import InputError
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.loss import Loss, Objective
from maxtrn.parallel.layout import Layout, constrain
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
    """
    update = optax.with_extra_args_support(optimizer).update

    def step(state: TrainState, batch: Any, **extras: Any) -> tuple[TrainState, dict[str, jax.Array]]:
        with running(layout, compute or Compute()):
            loss, grads = loss_and_gradients(model, objective, state, batch, accumulation)
        grads = on_gradients(grads)
        norm = optax.tree.norm(grads)
        if clip_norm:
            grads = optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads)
        updates, opt_state = update(grads, state.opt_state, state.params, **extras)
        finite = jnp.isfinite(loss.total) & jnp.isfinite(norm)
        # A select, because Neuron's compiler has no conditional.
        params, opt_state = jax.tree.map(
            lambda new, old: jnp.where(finite & (loss.weight > 0), new, old),
            (optax.apply_updates(state.params, updates), opt_state),
            (state.params, state.opt_state),
        )
        metrics = {name: total / divisor for name, (total, divisor) in loss.ratios().items()}
        metrics |= {"loss": loss.total / _divisor(loss), "grad_norm": norm, "skipped": ~finite}
        return TrainState(state.step + 1, params, state.frozen, opt_state, state.seed), metrics

    shardings = shardings_of(abstract_state(model, optimizer, layout))
    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, layout.replicated))


def loss_and_gradients(
    model: ModelDef, objective: Objective, state: TrainState, batch: Any, accumulation: int = 1
) -> tuple[Loss, Arrays]:
    """The batch's summed loss, and the gradients of its mean, from `accumulation` micro-batches."""

    def total(params: Arrays, rows: Any, key: jax.Array) -> tuple[jax.Array, Loss]:
        loss = checked(objective(model.bind(params, state.frozen, key), rows))
        return loss.total, loss

    gradients = jax.grad(total, has_aux=True)
    key = jax.random.fold_in(jax.random.key(state.seed), state.step)
    if accumulation == 1:
        grads, loss = gradients(state.params, batch, key)
    else:

        def add(summed: Arrays, micro: Any) -> tuple[Arrays, Loss]:
            grads, loss = gradients(state.params, *micro)
            return optax.tree.add(summed, grads), loss

        micro_batches = (jax.tree.map(lambda x: _deal(x, accumulation), batch), jax.random.split(key, accumulation))
        grads, losses = jax.lax.scan(add, optax.tree.zeros_like(state.params), micro_batches)
        loss = jax.tree.map(lambda x: x.sum(0), losses)
    # Dividing once makes every token count the same, however the rows were grouped.
    return loss, optax.tree.scale(1 / _divisor(loss), grads)


def checked(loss: Any) -> Loss:
    """What an objective returned, as fp32 scalars."""
    if not isinstance(loss, Loss) or any(jnp.ndim(leaf) for leaf in jax.tree.leaves(loss)):
        raise InputError("An objective must return maxtrn.Loss(total, weight), with every value summed to a scalar.")
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), loss)


def _divisor(loss: Loss) -> jax.Array:
    return jnp.where(loss.weight > 0, loss.weight, 1)


def _deal(x: jax.Array, count: int) -> jax.Array:
    """`[rows, ...] -> [count, rows / count, ...]`, dealt like cards so that no row changes device."""
    if len(x) % count:
        raise InputError(f"A batch of {len(x)} rows does not divide into accumulation={count} micro-batches.")
    return constrain(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), None, "batch")
