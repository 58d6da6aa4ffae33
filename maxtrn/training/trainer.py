"""`Trainer`: a training run, as a program or a notebook uses it."""

import contextlib
import dataclasses
import itertools
import math
import secrets
import signal
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from types import GeneratorType
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.checking import check_validation_data
from maxtrn.config.job_defaults import with_batches_for, with_length_known
from maxtrn.config.schema import Config
from maxtrn.data.batching.batch import Batch
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, rows_of
from maxtrn.errors import EXIT_STOPPED, InputError
from maxtrn.hardware import processes, watchdog
from maxtrn.inference.generation import Continuations
from maxtrn.kernels.dispatch import recording_choices
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import Rows
from maxtrn.storage.metrics import Row
from maxtrn.training import inspection
from maxtrn.training.batches import BatchSource, DatasetBatches
from maxtrn.training.budget import sizing
from maxtrn.training.budget.clock import ClockPace
from maxtrn.training.callbacks.base import Callback, EarlyStopping, check_callback
from maxtrn.training.callbacks.dispatch import Callbacks, built_in_callbacks, by_saved_name
from maxtrn.training.callbacks.trackers import make_trackers
from maxtrn.training.fitting import check_state_early, fit_to_memory
from maxtrn.training.loop import Loop
from maxtrn.training.out_of_memory import explaining_memory
from maxtrn.training.pace import Pace, StepPace
from maxtrn.training.rl.rewards import Rewards
from maxtrn.training.rl.rollouts import Rollouts
from maxtrn.training.run import ending, summaries
from maxtrn.training.run.directory import RunDirectory
from maxtrn.training.run.progress import Progress, Ranking, Result
from maxtrn.training.run.resuming import as_it_began, check_shared_disk, stored_memory_settings
from maxtrn.training.run.run import Run
from maxtrn.training.setup import for_this_machine, make_layout
from maxtrn.training.state import TrainState
from maxtrn.training.step import TrainStep
from maxtrn.training.stepper import Stepper
from maxtrn.training.stopping import DeferredSignals, StopRequest

_IN_PYTHON = "(given in Python)"  # Stands for `data.train` or `data.valid` in the config.


class Trainer:
    """Trains the model that a config describes. If `config.run.dir` holds a checkpoint, it resumes from that.

    Making a Trainer tokenises the data, fits the step to memory, makes or restores the weights, and traces the step, so
    most mistakes show at once. Nothing is written to the run directory before `fit()` or `steps()`.

    Args:
        config: From `maxtrn.load_config`. It is read once, so make a new Trainer after changing it.
        callbacks: Instances of subclasses of `maxtrn.Callback`, which are called in this order.
        data: Replaces `data.train` with a list of texts or rows, a DataFrame or a Hugging Face dataset.
        valid: Replaces `data.valid` in the same way.

    Attributes:
        config: The resolved config, with every default and size filled in.
        layout: The mesh, and the rules that shard arrays on it.
        tokenizer: The run's tokenizer.

    Example:
        >>> trainer = maxtrn.Trainer(maxtrn.load_config("configs/base.py", ["train.steps=200"]))
        >>> result = trainer.fit()  # Or a step at a time: `for metrics in trainer.steps(): ...`
        >>> print(result.val_loss, trainer.generate("def main("))
    """

    def __init__(
        self,
        config: ConfigDict | Config,
        callbacks: Iterable[Callback] | Callback = (),
        *,
        data: Iterable[object] | None = None,
        valid: Iterable[object] | None = None,
    ) -> None:
        started = time.perf_counter()
        self.config = for_this_machine(resolve(config))
        if valid is None:
            check_validation_data(self.config)
        set_by_user = self.config.given
        given = callbacks if isinstance(callbacks, Iterable) else [callbacks]
        self.callbacks = [check_callback(callback) for callback in given] + make_trackers(self.config.train.trackers)
        if self.config.train.early_stopping:
            metric = Ranking.usual(self.config).metric
            self.callbacks.append(EarlyStopping(self.config.train.early_stopping, monitor=metric))
        self.layout = make_layout(sizing.for_any_mesh(self.config))
        hooks = [callback.on_gradients for callback in self.callbacks]
        job_id = processes.gather(secrets.randbits(31), secrets.randbits(31))[0].tobytes().hex()
        with contextlib.ExitStack() as lock:
            with watchdog.phase("data"), processes.together():
                self.directory = RunDirectory(self.config.run.dir, processes.is_first(), job_id)
                lock.enter_context(self.directory.locked_if_present())
                self.config, tokenizer = as_it_began(self.directory.checkpoints, self.config)
            check_state_early(self.config, self.layout)
            with watchdog.phase("data"), processes.together():
                self.corpus = prepare(self.config, data, valid, tokenizer)
            self.tokenizer = self.corpus.tokenizer
            self._complete_config()
            in_python = {key: _IN_PYTHON for key, rows in (("train", data), ("valid", valid)) if rows is not None}
            self.config = dataclasses.replace(self.config.replace("data", **in_python), given=set_by_user)
            samples = self.config.train.needs.rows is Rows.PROMPTS
            # A reward model is placed first, so that the step is fitted to the memory that it leaves.
            rewards = Rewards(self.config, self.layout) if samples and self.config.rl.rewards else None
            with watchdog.phase("compile"):
                before = stored_memory_settings(self.directory.checkpoints)
                self._fit = fit = fit_to_memory(self.config, self.layout, hooks, before)
            self.setup = fit.setup
            self.config = fit.setup.config
            self.layout = fit.setup.layout
            self._batches = self._batch_source(rewards)
            saved = by_saved_name(self.callbacks)
            stopper = self._stopper
            ranking = Ranking(stopper.monitor, stopper.mode == "max") if stopper else Ranking.usual(self.config)
            with watchdog.phase("restore"), explaining_memory(self.setup):
                self._run = Run(
                    self.setup, self.corpus, self.directory, self._batches, saved, ranking, fit.saves_in_background
                )

        self._stop = StopRequest(self._run, DeferredSignals(save=self.close))
        self._stepper = Stepper(self._run, hooks, fit)
        # Tracing is where a model's faults show, so it comes before any file is touched.
        with watchdog.phase("compile"), recording_choices() as kernels:
            self._stepper.trace(self._batches, self._stop)
        self.kernels = fit.kernels or kernels  # A step that was traced before chooses nothing again.
        self._loop: Loop | None = None  # Set while one is running.
        self._last_iterator: Callable[[], GeneratorType | None] = lambda: None
        self._state_replaced_at: int | None = None
        self._is_startup_charged = False
        self.startup_seconds = time.perf_counter() - started

    def _complete_config(self) -> None:
        """Fills in the settings that depend on the data or on the machine's speed, and orders the training rows."""
        config = dataclasses.replace(self.config, data=self.corpus.config, awaits_seq_len=False)
        labels = self.corpus.labels or config.model.labels
        config = config.replace("model", vocab_size=self.corpus.vocab_size, labels=labels)
        config = config.replace("train", distill_on=self.corpus.distill_on)
        if self.config.awaits_seq_len:
            self.layout = make_layout(sizing.for_any_mesh(config))
        self.picks = ""  # What `train.pick` chose, in words.
        if config.train.pick:
            with watchdog.phase("compile"):
                config, self.picks = sizing.pick(config, self.corpus, self.layout, self.directory.checkpoints)
            self.layout = make_layout(config)
        own_rows = self.layout.own_rows(config.data.batch_size)
        config = with_batches_for(config, examples=sum(len(part.content) for part in self.corpus.train))
        with watchdog.phase("data"):
            self.data = TrainingData(self.corpus, config.data, config.run.seed, own_rows)
            self._validation_rows = sum(len(rows_of(part, self.tokenizer, config.data)) for part in self.corpus.valid)
        if config.train.needs.rows is Rows.PROMPTS:
            self._validation_rows *= config.rl.eval_samples or config.rl.samples
        if config.train.counts_epochs:
            config = config.replace(
                "train", steps=self.data.steps_for(config.train.epochs or 1, config.rows_per_example)
            )
        self.config = with_length_known(config, self._validation_rows, stops_early=bool(self._stopper))

    def _batch_source(self, rewards: Rewards | None) -> BatchSource:
        if self.config.train.needs.rows is Rows.PROMPTS:
            return Rollouts(self.setup, self.corpus, self.data, rewards, lambda: (self.state, self.step))
        return DatasetBatches(self.setup, self.corpus, self.data)

    @property
    def _stopper(self) -> EarlyStopping | None:
        return next((callback for callback in self.callbacks if isinstance(callback, EarlyStopping)), None)

    @property
    def step(self) -> int:
        """The number of steps taken so far."""
        return self._run.progress.step

    @property
    def state(self) -> TrainState:
        """The arrays on the devices. The next step consumes them. A callback may assign others in their place."""
        return self._run.state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._run.state = state
        self._state_replaced_at = self.step

    @property
    def progress(self) -> Progress:
        """The run's counts of steps, rows and seconds."""
        return self._run.progress

    @property
    def store(self) -> CheckpointStore:
        """The run's checkpoints."""
        return self._run.store

    @property
    def train_step(self) -> TrainStep:
        """The jitted step for a whole batch, from `make_train_step`. It takes `learning_rate=` as well."""
        return self._stepper.train_steps[self.config.data.batch_size]

    @train_step.setter
    def train_step(self, step: TrainStep) -> None:
        self._stepper.train_steps[self.config.data.batch_size] = step

    def fit(self) -> Result:
        """Trains to the end of the run, and returns its results.

        Ctrl-C saves and returns early, with `interrupted` set, and another call goes on from there. SIGTERM saves and
        raises `SystemExit(75)`.
        """
        steps = self.steps()
        with self._stop.signals.deferred():
            check_shared_disk(self.directory.path)
            for _ in steps:
                pass
        return self.result()

    def steps(self) -> Iterator[Row]:
        """Trains a step at a time, and yields each one's metrics, such as `step` and `loss`. Leaving the loop saves."""
        self.close()
        self._stop.reset()
        iterator: Any = self._train()
        # The reference is weak, so that a `break` drops the last one and ends the loop at once.
        self._last_iterator = weakref.ref(iterator)
        return iterator

    def stop(self) -> None:
        """Ends the run after this step, as if it were the last. That holds until the run's length is changed."""
        if not self._loop:
            raise InputError("stop() works during fit() or steps(). Call it from a callback or from the loop.")
        self._stop.ask()

    def save(self) -> None:
        """Saves a checkpoint of this step: in the background during training, and otherwise before returning."""
        if self._state_replaced_at == self.step == self._run.saved_step:
            raise InputError(f"Step {self.step:,} has a checkpoint already, or is the first. Take a step, then save.")
        if self._loop:
            self._loop.between_steps.save()
            return
        with self.directory.locked(), self.store:
            if self._run.is_stale():
                raise InputError("Not saved: a step was aborted, or the run directory has changed. fit() reloads it.")
            self._run.save()

    def close(self) -> None:
        """Saves and ends a `steps()` loop that was left half run."""
        iterator = self._last_iterator()
        if iterator is None:
            return
        if iterator.gi_running:
            raise InputError(f"A Trainer is running in {self.directory.path}. Stop it, or set another run.dir.")
        iterator.close()

    def compile(self) -> None:
        """Compiles the step now, unless that is done. Training does so too, before it times any step."""
        started = time.perf_counter()
        self._stepper.compile()
        self.startup_seconds += time.perf_counter() - started

    def result(self) -> Result:
        """Returns where the run stands, as `fit()` does."""
        return self.progress.result(self.directory.path, self.config.data.seq_len, bool(self._stop.signal))

    def history(self) -> list[Row]:
        """Returns the rows of `metrics.jsonl`, ready for a DataFrame."""
        return self.directory.read_metrics()

    def evaluate(self, *, max_batches: int | None = None) -> Row:
        """Returns `step`, `val_loss`, `val_bpb` and the objective's own metrics, for the present weights.

        Args:
            max_batches: Score only so many batches. The default is all the validation data, and `train.eval_tasks`.
        """
        if not self.corpus.valid:
            raise InputError("There is nothing to validate on. Set data.valid or data.holdout.")
        if max_batches is not None and max_batches < 1:
            raise InputError(f"max_batches must be at least 1, not {max_batches}. Leave it out to score all the data.")
        row = self._run.evaluate(itertools.islice(self._run.validation_batches(), max_batches))
        return row | self._run.tasks() if self._run.tasks and max_batches is None else row

    def time_validation(self) -> float:
        """Returns about how many seconds `evaluate()` takes, from the time of one batch."""
        self.evaluate(max_batches=1)  # This compiles it.
        started = time.perf_counter()
        self.evaluate(max_batches=1)
        seconds = time.perf_counter() - started
        return seconds * math.ceil(self._validation_rows / self.setup.rows_per_pass)

    def generate(self, *arguments: Any, **options: Any) -> Continuations:
        """Continues a prompt with the present weights. It takes the arguments of a loaded model's `generate`."""
        return dataclasses.replace(self._run.model(), compute=self.setup.compute).generate(*arguments, **options)

    def next_batch(self) -> Batch:
        """Returns the batch that the next step will take. With several processes, it has this one's rows."""
        return self._batches.peek(self.progress.rows, self._run.next_rows)

    def parameters(self) -> Arrays:
        """Returns copies of the weights by name, with their shardings. A stack's layers are on the first axis."""
        return jax.tree.map(jnp.copy, self.state.params)

    def gradients(self, batch: Batch | None = None) -> Arrays:
        """Returns the gradients by name, before clipping, on `batch` or else on the next one."""
        return inspection.gradients(self.setup, self.state, self._on_devices(batch))

    def activations(self, batch: Batch | None = None) -> Arrays:
        """Returns each layer's outputs `[batch, length, width]` by name, on `batch` or else on the next one."""
        return inspection.activations(self.setup, self.state, self._on_devices(batch))

    def _on_devices(self, batch: Batch | None) -> Arrays:
        if batch is None:
            return self.layout.shard_batch(self.next_batch(), self._run.next_rows)
        if not isinstance(batch, dict):
            raise InputError(f"A batch is a dictionary of arrays, as next_batch() gives, not {type(batch).__name__}.")
        return self.layout.shard_batch(batch)

    def _train(self) -> Generator[Row, None, None]:
        """Locks the run's folder, runs one `Loop`, and releases everything however that ends."""
        run = self._run
        # A budget charges the making of the Trainer to its first loop alone.
        launched_at = time.monotonic() - (0.0 if self._is_startup_charged else self.startup_seconds)
        with self._stop.signals.deferred(), contextlib.ExitStack() as stack:
            with processes.together():
                stack.enter_context(self.directory.locked(release=self.close))
            with explaining_memory(self.setup):
                run.reload_if_stale()
            if run.is_finished and processes.first_says(self.directory.read_summary().get("steps") == self.step):
                self._leave_finished()
                return

            stack.enter_context(self.directory.logging())
            with ending.recording_errors(run), explaining_memory(self.setup):
                # `yield from` raises GeneratorExit again at each level, after the loop has dealt with it.
                with contextlib.suppress(GeneratorExit):
                    yield from self._run_loop(launched_at)
                self._record_ending()
        if signal.SIGTERM in (self._stop.signal, self._stop.signals.received):
            raise SystemExit(EXIT_STOPPED)

    def _run_loop(self, launched_at: float) -> Generator[Row, None, None]:
        run = self._run
        log.info(summaries.introduction(run, self.data, str(self.kernels), self.picks, self._fit.summary))
        if self._fit.warning:
            log.warning(self._fit.warning)
        run.begin()
        with watchdog.phase("save"):
            run.origins.hold()
        if not run.is_finished:
            with watchdog.phase("compile"):
                self.compile()
        with run.store, contextlib.ExitStack() as stack:
            clock = ClockPace(run, launched_at) if self.config.train.budget_seconds and not run.is_finished else None
            pace: Pace = clock or StepPace(run)
            callbacks = Callbacks(self, self.callbacks + built_in_callbacks(self))
            self._loop = Loop(run, self._batches, pace, self._stop, self._stepper, callbacks)
            stack.callback(setattr, self, "_loop", None)
            stack.enter_context(callbacks.started())
            if clock:
                self._start_clock(clock)
            with contextlib.suppress(GeneratorExit):
                yield from self._loop.steps()
            if run.is_finished and not run.lacks_validation:
                self.directory.finish(summaries.summary(run, self.startup_seconds))
                summaries.warn_of_harm(run)
            elif self.step:
                log.info(f"Stopped and saved at step {self.step:,}. Start again to go on.")

    def _record_ending(self) -> None:
        run = self._run
        is_complete = run.is_finished and not run.lacks_validation
        self.directory.record(ending.finished(run) if is_complete else ending.stopped(run, self._stop.signal))

    def _leave_finished(self) -> None:
        """Says that no step is left. Only what an earlier release or a kill has left undone is written."""
        run = self._run
        log.info(summaries.already_finished(run))
        with watchdog.phase("save"):
            run.origins.hold()
        if self.directory.status.exists() and self.directory.read_status() != ending.finished(run):
            self.directory.record(ending.finished(run))

    def _start_clock(self, clock: ClockPace) -> None:
        with watchdog.phase("compile"):
            validates = self.config.train.eval_every and self.corpus.valid
            validation_seconds = self.time_validation() if validates else 0.0
        clock.start(validation_seconds)
        self._is_startup_charged = True
