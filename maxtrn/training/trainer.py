"""A run, as a program or a notebook sees it."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.checking import resolve
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, validation_batches
from maxtrn.data.packing import Batch
from maxtrn.errors import InputError
from maxtrn.kernels.dispatch import recording_choices
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.training import inspection
from maxtrn.training.callbacks import Callback, check_callback
from maxtrn.training.inference import Model
from maxtrn.training.interrupts import Interrupts
from maxtrn.training.loop import Loop, Metrics
from maxtrn.training.progress import Progress, Result
from maxtrn.training.resuming import trained_bpe
from maxtrn.training.run_directory import RunDirectory
from maxtrn.training.run_state import RunState
from maxtrn.training.setup import Setup, make_layout
from maxtrn.training.state import TrainState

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
        self.callbacks = [check_callback(callback) for callback in callbacks]
        self.directory = directory = RunDirectory(config.run.dir)
        self.layout = make_layout(config)
        with directory.locked() if directory.path.exists() else contextlib.nullcontext():
            self.corpus = prepare(config, data, valid, trained_bpe(directory.checkpoints, config))
            self.tokenizer = self.corpus.tokenizer
            self.config = config = config.replace("model", vocab_size=self.corpus.vocab_size).replace("data", **given)
            self.setup = Setup(config, self.layout)
            self.data = TrainingData(self.corpus, config.data, config.run.seed)
            self._run = RunState(config, self.corpus, self.setup, directory, self.callbacks)
        self.train_step = self.setup.make_step([callback.on_gradients for callback in self.callbacks])
        # Tracing is where a model's faults show, so it comes before any file is touched.
        with recording_choices() as self.kernels:
            self._traced = self.train_step.trace(self.state, self._placed(None), learning_rate=np.float32(0))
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
        self._run.arrays = state

    @property
    def progress(self) -> Progress:
        return self._run.progress

    @property
    def store(self) -> CheckpointStore:
        return self._run.store

    def fit(self) -> Result:
        """Train to `train.steps`. Ctrl-C saves and returns early, and another call goes on from there."""
        steps = self.steps()
        with self._interrupts.deferred():
            for _ in steps:
                pass
        return self.result()

    def steps(self) -> Iterator[Metrics]:
        """Train a step at a time, giving each one's metrics. Leaving the loop early saves."""
        self.close()
        self._interrupts.received = None
        self._loop = Loop(self, self._run, self._interrupts)
        iterator = self._loop.steps()
        # Held weakly, so that a `break` drops the last reference and ends the loop at once.
        self._iterator = weakref.ref(iterator)
        return iterator

    def stop(self) -> None:
        """End the run after this step, as if it were the last."""
        self._active("stop").stopping = True

    def save(self) -> None:
        """Start a checkpoint of this step."""
        if self._run.saved_step != self.step:
            self._active("save").save()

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
            self._traced.lower().compile()
            self._traced = None
            self.startup_seconds += time.monotonic() - started

    def result(self) -> Result:
        """Where the run stands."""
        return self.progress.result(self.directory.path, self.config.data.seq_len, bool(self._interrupts.received))

    def history(self) -> list[Metrics]:
        """The rows of `metrics.jsonl`, ready for a DataFrame."""
        return self.directory.read_metrics()

    def evaluate(self, *, until: Callable[[], bool] = lambda: False) -> Metrics:
        """`val_loss`, `val_bpb` and the objective's own metrics, over all the validation data or `until()`."""
        if not self.corpus.valid:
            raise InputError("There is nothing to validate on. Set data.valid or data.holdout.")
        data, state = self.config.data, self.state
        batches = validation_batches(
            self.corpus.valid, self.tokenizer, data, data.batch_size // self.setup.accumulation
        )
        scores = self.setup.evaluate(state.params, state.frozen, itertools.takewhile(lambda _: not until(), batches))
        return {"step": self.step, **{f"val_{name}": value for name, value in scores.items()}}

    def generate(self, prompt: str = "", max_tokens: int = 128, temperature: float = 0.8, seed: int = 0) -> str:
        """A continuation of `prompt` from the present weights."""
        setup, weights = self.setup, (self.state.params, self.state.frozen)
        model = Model(self.config.to_dict(), self.tokenizer, setup.model, *weights, self.layout, setup.compute)
        return model.generate(prompt, max_tokens, temperature, seed)

    def next_batch(self) -> Batch:
        """The batch that the next step will take."""
        return self.data.batch(self.progress.rows)

    def parameters(self) -> Arrays:
        """Copies of the weights, by name, with their shardings."""
        return jax.tree.map(jnp.copy, self.state.params)

    def gradients(self, batch: Batch | None = None) -> Arrays:
        """The gradients by name, before clipping, on `batch` or else the next one."""
        return inspection.gradients(self.setup, self.state, self._placed(batch))

    def activations(self, batch: Batch | None = None) -> Arrays:
        """Each layer's outputs `[batch, length, width]` by name, on `batch` or else the next one."""
        return inspection.activations(self.setup, self.state, self._placed(batch))

    def _placed(self, batch: Batch | None) -> Any:
        return self.layout.shard_batch(batch or self.next_batch())

    def _active(self, method: str) -> Loop:
        if not (self._loop and self._loop.active):
            raise InputError(f"{method}() works during fit() or steps(). Call it from a callback or from the loop.")
        return self._loop
