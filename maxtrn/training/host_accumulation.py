"""Accumulating gradients by a loop on the host, with one program for a micro-batch and one for the update.

Neuron's compiler limits the instructions in a program, and may unroll a loop. This way their count does not grow with
the batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Loss
from maxtrn.parallel.layout import Layout
from maxtrn.training.gradients import Accumulation, loss_and_gradients
from maxtrn.training.state import TrainState


class Program(NamedTuple):
    """A jitted function with its arguments, which may be only shapes with their shardings."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def trace(self) -> Any:
        return self.function.trace(*self.arguments, **self.keywords)


def accumulates_from_host(layout: Layout, accumulation: int) -> bool:
    return layout.device.platform == "neuron" and accumulation > 1


def with_gradients(stages: Accumulation, compute: Compute, use: Callable[..., Any], **jit_options: Any) -> Any:
    """A function `(state, batch, **extras)` that returns `use(state, loss, gradients, **extras)`.

    The loss and the gradients are those of `loss_and_gradients`. It is one program, compiled with `jit_options`,
    except where the host accumulates.
    """
    if accumulates_from_host(stages.layout, stages.count):
        return HostAccumulation(stages, compute, use, **jit_options)

    def step(state: TrainState, batch: Any, **extras: Any) -> Any:
        with running(stages.layout, compute):
            loss, grads = loss_and_gradients(stages.model, stages.objective, state, batch, stages.count)
        return use(state, loss, grads, **extras)

    return jax.jit(step, **jit_options)


class HostAccumulation:
    """What `with_gradients` gives where the host accumulates."""

    def __init__(self, stages: Accumulation, compute: Compute, use: Callable[..., Any], **jit_options: Any) -> None:
        layout = stages.layout

        def divide(state: TrainState, batch: Any) -> tuple[Arrays, list[Any], list[jax.Array]]:
            with running(layout, compute):
                rows, keys = stages.divide(state, batch)
            micro_batches = [jax.tree.map(lambda x, index=index: x[index], rows) for index in range(stages.count)]
            return stages.zeros(state), micro_batches, list(keys)

        def micro_batch(state: TrainState, summed: Arrays, rows: Any, key: jax.Array) -> tuple[Arrays, Loss]:
            with running(layout, compute):
                return stages.one_pass(state, summed, rows, key)

        def add_losses(losses: list[Loss]) -> Loss:
            return jax.tree.map(lambda *parts: jnp.stack(parts).sum(0), *losses)

        def update(state: TrainState, summed: Arrays, loss: Loss, **extras: Any) -> Any:
            with running(layout, compute):
                loss, grads = stages.finish(summed, loss)
            return use(state, loss, grads, **extras)

        sums, replicated = stages.shardings_of_sums(), layout.replicated
        rows = NamedSharding(layout.mesh, layout.spec("batch"))
        self._divide = jax.jit(divide, out_shardings=(sums, rows, replicated))
        self._micro_batch = jax.jit(micro_batch, donate_argnums=1, out_shardings=(sums, replicated))
        self._add_losses = jax.jit(add_losses, out_shardings=replicated)
        self._update = jax.jit(update, **jit_options)

    def __call__(self, state: TrainState, batch: Any, **extras: Any) -> Any:
        summed, micro_batches, keys = self._divide(state, batch)
        losses = []
        for rows, key in zip(micro_batches, keys, strict=True):
            summed, loss = self._micro_batch(state, summed, rows, key)
            losses.append(loss)
        return self._update(state, summed, self._add_losses(losses), **extras)

    def programs(self, state: TrainState, batch: Any, **extras: Any) -> dict[str, Program]:
        """What a call runs, by name. Only the first and the third grow with the batch, by a few operations a pass."""
        summed, micro_batches, keys = self._divide.eval_shape(state, batch)
        one_pass = state, summed, micro_batches[0], keys[0]
        loss = self._micro_batch.eval_shape(*one_pass)[1]
        return {
            "dividing the batch": Program(self._divide, (state, batch), {}),
            "train step, micro-batch": Program(self._micro_batch, one_pass, {}),
            "adding the losses": Program(self._add_losses, ([loss] * len(keys),), {}),
            "train step, update": Program(self._update, (state, summed, loss), extras),
        }
