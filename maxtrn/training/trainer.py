"""A run, as a program or a notebook sees it."""

import contextlib
import itertools
import math
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.data.batching.packing import Batch
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, rows_of, validation_batches
from maxtrn.errors import InputError
from maxtrn.hardware import host, processes, watchdog
from maxtrn.inference.model import Model
from maxtrn.kernels.dispatch import recording_choices
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.pretrained import starting
from maxtrn.pretrained.resolving import resolve
from maxtrn.training import inspection
from maxtrn.training.budget import sizing
from maxtrn.training.callbacks import trackers
from maxtrn.training.callbacks.base import Callback, check_callback
from maxtrn.training.interrupts import Interrupts
from maxtrn.training.loop import Loop, Metrics
from maxtrn.training.out_of_memory import check_host_memory, explaining_memory
from maxtrn.training.run.directory import RunDirectory
from maxtrn.training.run.progress import Progress, Result
from maxtrn.training.run.resuming import check_one_disk, trained_bpe
from maxtrn.training.run.run_state import RunState
from maxtrn.training.setup import Setup, make_layout
from maxtrn.training.state import TrainState
from maxtrn.training.step import programs_of

_IN_PYTHON = "(given in Python)"


class Trainer:
    """One run. It resumes from `config.run.dir` if that holds a checkpoint.

    `data` and `valid` replace `data.train` and `data.valid` with a list, a DataFrame or a Hugging Face
    dataset. Nothing is written to the run directory before `fit()` or `steps()`.
    """

    def __init__(self, config: Any, callbacks: Iterable[Callback] = (), *, data: Any = None, valid: Any = None) -> None:
        started = time.monotonic()
        config = resolve(config)
        given = {key: _IN_PYTHON for key, rows in (("train", data), ("valid", valid)) if rows is not None}
        callbacks = callbacks if isinstance(callbacks, Iterable) else [callbacks]
        self.callbacks = [check_callback(callback) for callback in callbacks]
        self.callbacks += trackers.named(config.train.trackers)
        self.layout = make_layout(sizing.for_any_mesh(config))
        job = processes.gather(secrets.randbits(31), secrets.randbits(31))[0].tobytes().hex()
        with contextlib.ExitStack() as stack:
            with watchdog.phase("data"), processes.together():
                self.directory = directory = RunDirectory(config.run.dir, processes.is_first(), job)
                stack.enter_context(directory.inspecting())
                tokenizer = trained_bpe(directory.checkpoints, config) or starting.tokenizer(config)
                self.corpus = prepare(config, data, valid, tokenizer)
            self.tokenizer = self.corpus.tokenizer
            config = config.replace("model", vocab_size=self.corpus.vocab_size, labels=self.corpus.labels)
            self.picks = ""  # What `train.pick` came to, in words.
            if config.train.pick:
                with watchdog.phase("compile"):
                    config, self.picks = sizing.pick(config, self.corpus, self.layout, directory.checkpoints)
                self.layout = make_layout(config)
            own_rows = self.layout.own_rows(config.data.batch_size)
            with watchdog.phase("data"):
                self.data = TrainingData(self.corpus, config.data, config.run.seed, own_rows)
            if (config.train.epochs or not config.train.steps) and not config.train.budget_seconds:
                config = config.replace("train", steps=self.data.steps_for(config.train.epochs or 1))
            self.config = config = config.replace("data", **given)
            self.setup = Setup(config, self.layout)
            check_host_memory(self.setup)
            with watchdog.phase("restore"), explaining_memory(self.setup):
                self._run = RunState(config, self.corpus, self.setup, directory, self.callbacks)
        hooks, whole = [callback.on_gradients for callback in self.callbacks], config.data.batch_size
        self.train_step, stage = self.setup.make_step(hooks), whole // config.data.ramp_stages
        self._ramp = {rows: self.setup.make_step(hooks, rows) for rows in range(stage, whole, stage)}
        # Tracing is where a model's faults show, so it comes before any file is touched.
        with watchdog.phase("compile"), recording_choices() as self.kernels:
            self._traced = [
                program.trace()
                for rows in range(self.progress.next_rows(config), whole + 1, stage)
                for program in programs_of(
                    self.step_for(rows), self.state, self._placed(None, rows), learning_rate=np.float32(0)
                ).values()
            ]
        self._edited_at: int | None = None
        self._interrupts = Interrupts()
        self._loop: Loop | None = None
        self._iterator: Callable[[], Any] = lambda: None
        self.startup_seconds = time.monotonic() - started

    @property
    def step(self) -> int:
        """Steps taken so far."""
        return self._run.progress.step

    @property
    def state(self) -> TrainState:
        """The arrays on the devices. The next step consumes them; a callback may put others in their place."""
        return self._run.arrays

    @state.setter
    def state(self, state: TrainState) -> None:
        self._run.arrays, self._edited_at = state, self.step

    @property
    def progress(self) -> Progress:
        return self._run.progress

    @property
    def notices(self) -> list[str]:
        """What is unusual about where the state came from: another job, or a checkpoint that is not the newest."""
        return self._run.notices

    @property
    def store(self) -> CheckpointStore:
        return self._run.store

    def fit(self) -> Result:
        """Train to the run's end. Ctrl-C saves and returns early, and another call goes on from there."""
        steps = self.steps()
        with self._interrupts.deferred():
            check_one_disk(self.directory.path)
            for _ in steps:
                pass
        return self.result()

    def steps(self) -> Iterator[Metrics]:
        """Train a step at a time, giving each one's metrics. Leaving the loop early saves."""
        self.close()
        self._interrupts.received = None
        # Only the first loop to begin has the making of the Trainer on its clock.
        startup = self._loop.startup if self._loop else self.startup_seconds
        self._loop = Loop(self, self._run, self._interrupts, startup)
        iterator = self._loop.steps()
        # Held weakly, so that a `break` drops the last reference and ends the loop at once.
        self._iterator = weakref.ref(iterator)
        return iterator

    def stop(self) -> None:
        """End the run after this step, as if it were the last."""
        if not (self._loop and self._loop.active):
            raise InputError("stop() works during fit() or steps(). Call it from a callback or from the loop.")
        self._loop.stop_asked = True

    def save(self) -> None:
        """Save this step: in the background during training, and otherwise before returning."""
        run = self._run
        if self._edited_at == self.step == run.saved_step:
            raise InputError(f"Step {self.step:,} has a checkpoint already, or is the first. Take a step, then save.")
        if self._loop and self._loop.active:
            self._loop.save()
            return
        with self.directory.locked(), run.store:
            if run.is_stale():
                raise InputError("Not saved: a step was aborted, or the run directory has changed. fit() reloads it.")
            run.save()

    def close(self) -> None:
        """Save and end a `steps()` loop that was left half run."""
        if iterator := self._iterator():
            if iterator.gi_running:
                raise InputError(f"A Trainer is running in {self.directory.path}. Stop it, or set another run.dir.")
            iterator.close()

    def compile(self) -> None:
        """Compile the step now, if that is still to do, so that no step's time includes it."""
        if self._traced:
            started = time.monotonic()
            log.info("Compiling the step")
            for traced in self._traced:
                traced.lower().compile()
            self._traced = []
            host.release_freed_memory()  # What reading the weights and compiling took.
            self.startup_seconds += time.monotonic() - started

    def time_validation(self) -> float:
        """About how many seconds `evaluate()` takes, from one batch. It is compiled first."""
        for _ in range(2):
            started, answers = time.monotonic(), iter((False, True))
            self.evaluate(until=answers.__next__)
        data = self.config.data
        rows = sum(len(rows_of(part, self.tokenizer, data)) for part in self.corpus.valid)
        return (time.monotonic() - started) * math.ceil(rows * self.setup.accumulation / data.batch_size)

    def step_for(self, rows: int) -> Any:
        """`train_step`, or its like for a batch of the ramp."""
        return self._ramp.get(rows, self.train_step)

    def result(self) -> Result:
        """Where the run stands."""
        interrupted = bool(self._loop and self._loop.signal)
        return self.progress.result(self.directory.path, self.config.data.seq_len, interrupted)

    def history(self) -> list[Metrics]:
        """The rows of `metrics.jsonl`, ready for a DataFrame."""
        return self.directory.read_metrics()

    def evaluate(self, *, until: Callable[[], bool] = lambda: False) -> Metrics:
        """`val_loss`, `val_bpb` and the objective's own metrics, over all the validation data or `until()`."""
        if not self.corpus.valid:
            raise InputError("There is nothing to validate on. Set data.valid or data.holdout.")
        data, state = self.config.data, self.state.averaged()
        rows = data.batch_size // self.setup.accumulation
        batches = validation_batches(self.corpus.valid, self.tokenizer, data, rows, self.layout.own_rows(rows))
        scores = self.setup.evaluate(
            state.params, state.frozen, itertools.takewhile(lambda _: not until(), batches), rows
        )
        return {"step": self.step, **{f"val_{name}": value for name, value in scores.items()}}

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """`Model.generate`, from the present weights."""
        setup, weights = self.setup, (self.state.averaged().params, self.state.frozen)
        model = Model(self.config.to_dict(), self.tokenizer, setup.model, *weights, self.layout, setup.compute)
        return model.generate(*arguments, **options)

    def next_batch(self) -> Batch:
        """The batch that the next step will take; with several processes, this one's rows of it."""
        return self.data.batch(self.progress.rows, self.layout.own_rows(self.progress.next_rows(self.config)))

    def parameters(self) -> Arrays:
        """Copies of the weights, by name, with their shardings."""
        return jax.tree.map(jnp.copy, self.state.params)

    def gradients(self, batch: Batch | None = None) -> Arrays:
        """The gradients by name, before clipping, on `batch` or else the next one."""
        return inspection.gradients(self.setup, self.state, self._placed(batch))

    def activations(self, batch: Batch | None = None) -> Arrays:
        """Each layer's outputs `[batch, length, width]` by name, on `batch` or else the next one."""
        return inspection.activations(self.setup, self.state, self._placed(batch))

    def _placed(self, batch: Batch | None, rows: int | None = None) -> Any:
        if batch is None:
            rows = rows or self.progress.next_rows(self.config)
            return self.layout.shard_batch(self.data.batch(self.progress.rows, self.layout.own_rows(rows)), rows)
        if not isinstance(batch, dict):
            raise InputError(f"A batch is a dictionary of arrays, as next_batch() gives, not {type(batch).__name__}.")
        return self.layout.shard_batch(batch)
