"""The host's side of a training step: it fetches a batch, runs the compiled step, and counts the result."""

import math
import time
from collections.abc import Sequence

import jax
import numpy as np

from maxtrn.data.batching.batch import Batch, batch_shapes
from maxtrn.hardware import heap, tether, watchdog
from maxtrn.logs import log
from maxtrn.registry import Rows
from maxtrn.storage.metrics import Row
from maxtrn.training.batches import BatchSource
from maxtrn.training.callbacks.dispatch import Callbacks
from maxtrn.training.fitting import Fit
from maxtrn.training.out_of_memory import check_compiled, temporary_bytes
from maxtrn.training.pace import Pace
from maxtrn.training.rl.rollout import with_logged
from maxtrn.training.run.run import Run
from maxtrn.training.setup import GradientHook
from maxtrn.training.step import programs_of
from maxtrn.training.stopping import StopRequest


class Stepper:
    """Advances a run by one step at a time.

    Args:
        run: The run.
        hooks: Each may change the gradients.
        fit: How the run fits in memory. If it has compiled the step, that is used.

    Attributes:
        train_steps: The jitted step for each size of batch. There are several only under a batch ramp.
    """

    def __init__(self, run: Run, hooks: Sequence[GradientHook], fit: Fit) -> None:
        self._run = run
        self._state_bytes = fit.needs.state_bytes
        data = run.config.data
        smallest = data.batch_size // data.ramp_stages
        sizes = range(smallest, data.batch_size + 1, smallest)
        self.train_steps = {rows: run.setup.make_step(hooks, rows) for rows in sizes}
        if fit.step:
            self.train_steps[data.batch_size] = fit.step
        self._traced: list[tuple[int, jax.stages.Traced]] = []  # Each with its rows.
        self._workspace = heap.Workspace()
        self._temporary_bytes: dict[int, int] = {}  # On one CPU device, by the rows.

    def trace(self, batches: BatchSource, stop: StopRequest) -> None:
        """Traces the step for each size of batch that is still to come."""
        run = self._run
        extras = {"learning_rate": np.float32(0), **stop.step_arguments()}
        for rows, train_step in self.train_steps.items():
            if rows >= run.next_rows:
                batch = run.setup.layout.shard_batch(batches.trial(run.progress.rows, rows), rows)
                programs = programs_of(train_step, run.state, batch, **extras)
                self._traced += [(rows, program.trace()) for program in programs.values()]

    def compile(self) -> None:
        """Compiles what `trace` has traced, unless that is done, and refuses a step that would not fit."""
        if not self._traced:
            return
        log.info("Compiling the step")
        compiled = [(rows, traced.lower().compile()) for rows, traced in self._traced]
        heap.release_freed_memory()  # Reading the weights and compiling leave much behind.
        check_compiled(self._run.setup, self._state_bytes, [program for _, program in compiled])
        if self._run.setup.layout.device.platform == "cpu":
            self._temporary_bytes = {rows: temporary_bytes([program], self._state_bytes) for rows, program in compiled}
        self._traced = []

    def prepare_memory(self, rows: int) -> None:
        """On a CPU, releases the last step's temporaries if they would pile up. Call it just before a step."""
        if rows in self._temporary_bytes:
            self._workspace.prepare(self._temporary_bytes[rows], len(self._run.setup.layout.mesh.local_devices))

    def step(
        self, batches: BatchSource, pace: Pace, stop: StopRequest, callbacks: Callbacks, *, is_first: bool
    ) -> Row | None:
        """Takes the next step, and returns its metrics, or None if a stop request or a failure has cancelled it.

        `callbacks` may replace the batch, and `pace` is charged for the time. `is_first` marks a loop's first step,
        which is slower than the rest.
        """
        started = time.perf_counter()
        run = self._run
        progress = run.progress
        data = run.config.data
        rows = run.next_rows
        budget_used = pace.budget_used()
        batch = None
        with stop.deferring_failure():
            batch = batches.take(progress.rows, rows)
        if batch is None and jax.process_count() == 1:
            return None
        # Taken before the callbacks run: a request that one of them makes now means "after this step".
        stop_arguments = stop.step_arguments()
        batch = self._blank_batch(rows) if batch is None else callbacks.on_step_start(batch)
        # A smaller batch of a ramp is noisier, by the square root of its size.
        learning_rate = run.setup.schedule(progress.step + 1, budget_used) * math.sqrt(rows / data.batch_size)
        learning_rate *= progress.rewarming
        placed = run.setup.layout.shard_batch(batch, rows)
        self.prepare_memory(rows)

        run.must_reload = True  # If anything raises now, the arrays and the counts may disagree.
        with watchdog.waiting_for_others(jax.process_count() > 1):
            train_step = self.train_steps[rows]
            run.state, outputs = train_step(
                run.state, placed, learning_rate=np.float32(learning_rate), **stop_arguments
            )
            results = jax.device_get(jax.block_until_ready(outputs))  # Every device, and not only the first.
        stop_request = results.pop("stop_request", np.zeros(2))
        if stop_request.any():
            stop.accept(stop_request)
            run.must_reload = False
            return None
        values = {name: value.item() for name, value in results.items()}
        seconds = time.perf_counter() - started
        tokens = rows * data.seq_len
        progress.count(rows, tokens, seconds, values["loss"], values.pop("skipped"), steady=not is_first)
        if is_first:
            tether.note("stepped")
        pace.charge_step(rows, seconds)
        run.must_reload = False

        if budget_used is not None:
            values |= {"budget_used": budget_used, "train_seconds": progress.train_seconds}
        if progress.skipped_in_a_row:
            log.warning(f"Skipped step {progress.step}: its loss or gradients were not finite.")
        row = {
            "step": progress.step,
            "loss": progress.loss,
            "learning_rate": learning_rate,
            **values,
            "tokens": progress.trained_rows * data.seq_len,
            "tokens_per_second": tokens / seconds,
            "step_seconds": seconds,
            # The work of a step that samples is not that of its rows.
            "mfu": None if run.config.train.needs.rows is Rows.PROMPTS else run.setup.mfu(tokens / seconds),
            "skipped_steps": progress.skipped_steps,
        }
        return with_logged(row, batches.metrics())

    def _blank_batch(self, rows: int) -> Batch:
        """Returns zeros for a process that has no batch. The others wait for it in the step, which it will cancel."""
        config = self._run.config
        own_rows = len(self._run.setup.layout.own_rows(rows))
        shapes = batch_shapes(config.train.needs.rows, own_rows, config.data.seq_len)
        return {name: np.zeros(shape, dtype) for name, (shape, dtype) in shapes.items()}
