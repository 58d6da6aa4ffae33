"""Compiles a function of a batch's gradients: as one program, or on Neuron as a loop on the host over several.

Neuron's compiler limits the instructions in a program, and may unroll a loop. With one program for a micro-batch and
one for the update, their count does not grow with the batch.
"""

from collections.abc import Callable
from typing import Any, Concatenate

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from maxtrn.hardware.programs import Program
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Batch, Sums, first_pass_of, with_sums
from maxtrn.parallel.layout import Layout
from maxtrn.training.gradients import Accumulation, Totals, merged
from maxtrn.training.state import PyTree, TrainState

GradientUser = Callable[Concatenate[TrainState, Totals, Arrays, ...], PyTree]


def accumulates_from_host(layout: Layout, accumulation: int) -> bool:
    return layout.device.platform == "neuron" and accumulation > 1


def jit_with_gradients(
    accumulation: Accumulation, compute: Compute, use: GradientUser, **jit_options: Any
) -> "jax.stages.Wrapped | HostAccumulation":
    """Returns a function `(state, batch, **extras)` whose result is `use(state, totals, gradients, **extras)`.

    The totals and the gradients are those of `accumulation.run`. `jit_options` go to the `jax.jit` that holds `use`.
    """
    if accumulates_from_host(accumulation.layout, accumulation.count):
        return HostAccumulation(accumulation, compute, use, **jit_options)

    def step(state: TrainState, batch: Batch, **extras: PyTree) -> PyTree:
        with running(accumulation.layout, compute):
            totals, grads = accumulation.run(state, batch)
        return use(state, totals, grads, **extras)

    return jax.jit(step, **jit_options)


class HostAccumulation:
    """The function that `jit_with_gradients` returns where the host loops over the micro-batches."""

    def __init__(self, accumulation: Accumulation, compute: Compute, use: GradientUser, **jit_options: Any) -> None:
        layout = accumulation.layout

        def divide(state: TrainState, batch: Batch) -> tuple[Arrays, list[Batch], list[jax.Array]]:
            with running(layout, compute):
                rows, keys = accumulation.split(state, batch)
            micro_batches = [jax.tree.map(lambda x, index=index: x[index], rows) for index in range(accumulation.count)]
            return accumulation.zeros(state), micro_batches, list(keys)

        def first_pass(state: TrainState, rows: Batch) -> Sums:
            with running(layout, compute):
                return accumulation.first_pass(state, rows)

        def micro_batch(
            state: TrainState, summed: Arrays, rows: Batch, key: jax.Array, of_batch: Sums
        ) -> tuple[Arrays, Totals]:
            with running(layout, compute):
                return accumulation.one_pass(state, summed, with_sums(rows, of_batch), key)

        def add_totals(passes: list[PyTree]) -> PyTree:
            return merged(jax.tree.map(lambda *parts: jnp.stack(parts), *passes))

        def update(state: TrainState, summed: Arrays, totals: Totals, **extras: PyTree) -> PyTree:
            with running(layout, compute):
                totals, grads = accumulation.finish(summed, totals)
            return use(state, totals, grads, **extras)

        sums = accumulation.shardings_of_sums()
        rows = NamedSharding(layout.mesh, layout.spec("batch"))
        self._divide = jax.jit(divide, out_shardings=(sums, rows, layout.replicated))
        has_first_pass = first_pass_of(accumulation.objective) is not None
        self._first_pass = jax.jit(first_pass, out_shardings=layout.replicated) if has_first_pass else None
        self._micro_batch = jax.jit(micro_batch, donate_argnums=1, out_shardings=(sums, layout.replicated))
        self._add_totals = jax.jit(add_totals, out_shardings=layout.replicated)
        self._update = jax.jit(update, **jit_options)

    def __call__(self, state: TrainState, batch: Batch, **extras: PyTree) -> PyTree:
        summed, micro_batches, keys = self._divide(state, batch)
        of_batch = {}
        if self._first_pass:
            of_batch = self._add_totals([self._first_pass(state, rows) for rows in micro_batches])
        passes = []
        for rows, key in zip(micro_batches, keys, strict=True):
            summed, totals = self._micro_batch(state, summed, rows, key, of_batch)
            passes.append(totals)
        return self._update(state, summed, self._add_totals(passes), **extras)

    def programs(self, state: TrainState, batch: Batch, **extras: PyTree) -> dict[str, Program]:
        """Returns what a call runs, by name. Only dividing and adding grow with the batch, and only slightly."""
        summed, micro_batches, keys = self._divide.eval_shape(state, batch)
        of_batch = {}
        first_pass = {}
        if self._first_pass:
            of_batch = self._first_pass.eval_shape(state, micro_batches[0])
            first_pass["train step, first pass"] = Program(self._first_pass, (state, micro_batches[0]), {})
        one_pass = (state, summed, micro_batches[0], keys[0], of_batch)
        _, totals = self._micro_batch.eval_shape(*one_pass)
        return {
            "dividing the batch": Program(self._divide, (state, batch), {}),
            **first_pass,
            "train step, micro-batch": Program(self._micro_batch, one_pass, {}),
            "adding the losses": Program(self._add_totals, ([totals] * len(keys),), {}),
            "train step, update": Program(self._update, (state, summed, totals), extras),
        }
