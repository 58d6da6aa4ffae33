"""The training loop."""

import contextlib
import dataclasses
import functools
import itertools
import signal
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.checking import bpe_size, resolve
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, validation_batches
from maxtrn.data.packing import Batch
from maxtrn.errors import EXIT_STOPPED, InputError, TrainingError
from maxtrn.files import to_json, write_text
from maxtrn.kernels.dispatch import recording_choices
from maxtrn.logs import log, logging_to
from maxtrn.models.definition import Arrays
from maxtrn.training import inspection, summaries
from maxtrn.training.callbacks import Callback, check_callback
from maxtrn.training.evaluation import make_evaluator
from maxtrn.training.inference import Model
from maxtrn.training.interrupts import Interrupts
from maxtrn.training.progress import Progress, Result
from maxtrn.training.progress_bar import ProgressDisplay
from maxtrn.training.recorders import Curves, Profile
from maxtrn.training.resuming import check_resumable
from maxtrn.training.run_directory import RunDirectory
from maxtrn.training.setup import Setup, make_layout
from maxtrn.training.state import TrainState, abstract_state, init_state
from maxtrn.training.step import make_train_step

Metrics = dict[str, Any]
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
        self.directory = RunDirectory(config.run.dir)
        self.layout = make_layout(config)
        with self.directory.locked() if self.directory.path.exists() else contextlib.nullcontext():
            # A resumed run keeps its own BPE, whatever training one again would give.
            found = Checkpoint.newest(self.directory.checkpoints)
            saved = found.metadata.get("config", {}).get("data", {}).get("tokenizer") if found else None
            own = found.tokenizer() if found and saved == config.data.tokenizer and bpe_size(saved) else None
            self.corpus = prepare(config, data, valid, own)
            self.tokenizer = self.corpus.tokenizer
            self.config = config = config.replace("model", vocab_size=self.corpus.vocab_size).replace("data", **given)
            self.setup = setup = Setup.create(config, self.layout)
            self.data = TrainingData(self.corpus, config.data, config.run.seed)
            self._load()
        keeping = config.checkpoint
        self.store = CheckpointStore(self.directory.checkpoints, keep=keeping.keep, keep_best=keeping.keep_best)
        self.train_step = make_train_step(
            setup.model,
            setup.objective,
            setup.optimizer,
            self.layout,
            compute=setup.compute,
            accumulation=setup.accumulation,
            clip_norm=config.optimizer.clip_norm,
            on_gradients=functools.partial(
                functools.reduce, lambda grads, hooks: hooks.on_gradients(grads), self.callbacks
            ),
        )
        self._evaluate = make_evaluator(setup.model, setup.objective, self.layout, setup.compute)
        train = config.train
        self._hooks = [*self.callbacks, ProgressDisplay()]
        self._hooks += [Curves()] * train.tensorboard + [Profile()] * bool(train.profile_start)
        self._interrupts = Interrupts()
        self._loop: weakref.ref[Generator[Metrics, None, None]] | None = None
        self._stopping = self._in_session = self._compiled = self._warm = False
        self.startup_seconds = time.monotonic() - started

    @property
    def step(self) -> int:
        """Steps taken so far."""
        return self.progress.step

    def fit(self) -> Result:
        """Train to `train.steps`. Ctrl-C saves and returns early, and another call goes on from there."""
        self.close()
        with self._interrupts.deferred():
            for _ in self.steps():
                pass
        return self.result()

    def steps(self) -> Iterator[Metrics]:
        """Train a step at a time, giving each one's metrics. Leaving the loop early saves."""
        self.close()
        loop = self._run()
        self._loop = weakref.ref(loop)
        return loop

    def stop(self) -> None:
        """End the run after this step, as if it were the last."""
        self._stopping = True

    def close(self) -> None:
        """Save and end a `steps()` loop that was left half run."""
        if self._loop and (loop := self._loop()):
            if loop.gi_running:  # type: ignore[attr-defined]
                raise InputError(f"A Trainer is running in {self.directory.path}. Stop it, or set another run.dir.")
            loop.close()

    def result(self) -> Result:
        """Where the run stands."""
        now = self.progress
        validation = now.validation if now.validation.get("step") == now.step else {}
        tokens, seconds = (
            now.steady_tokens or now.rows * self.config.data.seq_len,
            now.steady_seconds or now.train_seconds,
        )
        return Result(
            self.directory.path,
            now.step,
            now.loss,
            validation.get("val_loss"),
            validation.get("val_bpb"),
            tokens / seconds if seconds else None,
            now.train_seconds,
            self._interrupts.received is not None,
        )

    def history(self) -> list[Metrics]:
        """The rows of `metrics.jsonl`, ready for a DataFrame."""
        return self.directory.read_metrics()

    def evaluate(self) -> Metrics:
        """`val_loss`, `val_bpb` and the objective's own metrics, for the present weights."""
        if not self.corpus.valid:
            raise InputError("There is nothing to validate on. Set data.valid or data.holdout.")
        return self._validate(lambda: False)

    def generate(self, prompt: str = "", max_tokens: int = 128, temperature: float = 0.8, seed: int = 0) -> str:
        """A continuation of `prompt` from the present weights."""
        setup, state = self.setup, self.state
        model = Model(
            self.config.to_dict(), self.tokenizer, setup.model, state.params, state.frozen, self.layout, setup.compute
        )
        return model.generate(prompt, max_tokens, temperature, seed)

    def parameters(self) -> Arrays:
        """Copies of the weights, by name, with their shardings. A step consumes those in `state`."""
        return jax.tree.map(jnp.copy, self.state.params)

    def next_batch(self) -> Batch:
        """The batch that the next step will take."""
        return self.data.batch(self.progress.rows)

    def gradients(self, batch: Batch | None = None) -> Arrays:
        """The gradients by name, before clipping, on `batch` or else the next one."""
        return inspection.gradients(
            self.setup, self.layout, self.state, self.layout.shard_batch(batch or self.next_batch())
        )

    def activations(self, batch: Batch | None = None) -> Arrays:
        """Each layer's outputs `[batch, length, width]` by name, on `batch` or else the next one."""
        return inspection.activations(
            self.setup, self.layout, self.state, self.layout.shard_batch(batch or self.next_batch())
        )

    def save(self) -> None:
        """Start a checkpoint of the present step, unless there is one or the weights are in doubt."""
        progress = self.progress
        if not (self._in_session or self._saved_step == progress.step):
            raise InputError(
                "save() works during fit() or steps(), from a callback or the loop. Both save when they end."
            )
        if self._saved_step == progress.step or progress.skipped_in_a_row:
            return
        if not inspection.all_finite(self.state.params):
            raise self._diverged("The weights are no longer finite")
        self.directory.sync_metrics()
        metadata = {
            "config": self.config.to_dict(),
            "data": self.corpus.identity(),
            "progress": dataclasses.asdict(progress),
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks()},
        }
        self.store.save(self.state, val_loss=progress.val_loss, tokenizer=self.tokenizer, metadata=metadata)
        self._saved_step = progress.step
        self._call("on_save", progress.step)

    def _run(self) -> Generator[Metrics, None, None]:
        self._interrupts.received, self._stopping = None, False
        with self._interrupts.deferred(), self.directory.locked(self.close):
            if self._torn or self.store.steps()[-1:] not in ([], [self._saved_step]):
                self._load()
            if self.step >= self.config.train.steps and self.directory.read_summary().get("steps") == self.step:
                log.info(f"{self.directory.path} has finished its {self.step:,} steps. Raise train.steps to extend it.")
                return
            with self._session(), contextlib.closing(self.data.batches(self.progress.rows)) as batches:
                self._validate_and_save()  # What a stop during validation left undone.
                while not (self._finished() or self._interrupts.received):
                    metrics = self._take_step(batches)
                    self._validate_and_save()
                    with contextlib.suppress(GeneratorExit), self._interrupts.released(self.close):
                        yield metrics
                        continue
                    break
                self._validate_and_save()  # After a `stop()` in the caller's loop.
                self._conclude()
        if self._interrupts.received == signal.SIGTERM:
            raise SystemExit(EXIT_STOPPED)

    def _finished(self) -> bool:
        return self._stopping or self.step >= self.config.train.steps

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        """Open the run's files and callbacks, and close them however the loop ends."""
        started, directory = time.monotonic(), self.directory
        arguments = self.state, self.layout.shard_batch(self.next_batch())
        with recording_choices() as kernels:
            # Before any file is touched, since tracing is where a model's faults show.
            lowered = None if self._compiled else self.train_step.lower(*arguments, learning_rate=np.float32(0))
        with contextlib.ExitStack() as stack:
            stack.enter_context(logging_to(directory.log))
            if lowered:
                log.info(summaries.opening(self, kernels))
            if self.step:
                changes = "".join(f"\n  {line}" for line in self._changes)
                log.info(
                    f"Resuming from step {self.step:,}" + (f", with changed settings:{changes}" if changes else ".")
                )
            self.progress.changes += [f"after step {self.step}, {line}" for line in self._changes]
            self._changes = []
            directory.summary.unlink(missing_ok=True)
            write_text(directory.config, to_json(self.config.to_dict(), indent=2) + "\n")
            directory.rewind(self.step)
            if lowered and not self._finished():
                log.info("Compiling the step")
                lowered.compile()
                self._compiled = True
                self.startup_seconds += time.monotonic() - started
            self._in_session = True
            stack.callback(setattr, self, "_in_session", False)
            stack.enter_context(self.store)
            try:
                for hooks in self._hooks:
                    hooks.on_fit_start(self)
                    stack.callback(hooks.on_fit_end, self)
                yield
            except BaseException as error:
                self._call("on_exception", error)
                raise

    def _take_step(self, batches: Iterator[Batch]) -> Metrics:
        started, progress, data = time.perf_counter(), self.progress, self.config.data
        batch = next(batches)
        for hooks in self._hooks:
            batch = hooks.on_step_start(self, batch) or batch
        rate = self.setup.schedule(progress.step + 1)
        # Until the counts below agree with the new state, an abort can only go back to a checkpoint.
        self._torn = True
        self.state, outputs = self.train_step(
            self.state, self.layout.shard_batch(batch), learning_rate=np.float32(rate)
        )
        values = {name: value.item() for name, value in jax.device_get(outputs).items()}
        seconds, tokens, skipped = (
            time.perf_counter() - started,
            data.batch_size * data.seq_len,
            values.pop("skipped"),
        )
        progress.step += 1
        progress.rows += data.batch_size
        progress.loss = values["loss"]
        progress.train_seconds += seconds
        progress.steady_seconds += seconds * self._warm
        progress.steady_tokens += tokens * self._warm
        progress.skipped_steps += skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        self._torn, self._warm = False, True

        peak = self.setup.peak_flops
        metrics = {"step": progress.step, "loss": progress.loss, "learning_rate": rate, **values}
        metrics |= {
            "tokens": progress.rows * data.seq_len,
            "tokens_per_second": tokens / seconds,
            "step_seconds": seconds,
        }
        metrics["mfu"] = self.setup.flops_per_token * tokens / seconds / peak if peak else None
        metrics["skipped_steps"] = progress.skipped_steps
        self._call("on_step_end", metrics)
        per_epoch = self.data.rows_per_epoch
        for epoch in range((progress.rows - data.batch_size) // per_epoch, progress.rows // per_epoch):
            self._call("on_epoch_end", epoch + 1)
        if progress.step % self.config.train.log_every == 0 or self._finished():
            self._record(metrics)
        if skipped:
            log.warning(f"Skipped step {progress.step}: its loss or gradients were not finite.")
            if progress.skipped_in_a_row >= self.config.train.max_nonfinite_steps:
                raise self._diverged(f"{progress.skipped_in_a_row} steps in a row were not finite")
        return metrics

    def _validate_and_save(self) -> None:
        """Do what is due at this step and not yet done."""
        progress, config = self.progress, self.config

        def due(every: int) -> bool:
            return progress.step > 0 and every > 0 and progress.step % every == 0

        is_best = False
        wanted = self.corpus.valid and (due(config.train.eval_every) or self._finished())
        if wanted and progress.validation.get("step") != progress.step and not self._interrupts.received:
            self._call("on_eval_start")
            row = self._validate(lambda: self._interrupts.received is not None)
            if not self._interrupts.received:
                progress.validation, loss, best = dict(row), row["val_loss"], progress.best_val_loss
                if is_best := loss is not None and loss < (np.inf if best is None else best):
                    progress.best_val_loss = loss
                self._call("on_eval_end", row)
                self._record(row)
        if due(config.checkpoint.every) or (is_best and config.checkpoint.keep_best):
            self.save()

    def _validate(self, abandon: Any) -> Metrics:
        data = self.config.data
        batches = validation_batches(
            self.corpus.valid, self.tokenizer, data, data.batch_size // self.setup.accumulation
        )
        scores = self._evaluate(
            self.state.params, self.state.frozen, itertools.takewhile(lambda _: not abandon(), batches)
        )
        return {"step": self.step, **{f"val_{name}": value for name, value in scores.items()}}

    def _conclude(self) -> None:
        progress = self.progress
        if progress.skipped_in_a_row:
            # Skipped steps changed nothing, so weights that still give a finite loss are worth keeping.
            if not np.isfinite(self._evaluate(self.state.params, self.state.frozen, [self.next_batch()])["loss"] or 0):
                raise self._diverged("The run ended on steps that were not finite")
            progress.skipped_in_a_row = 0
        if progress.step:
            self.save()
        self.store.wait()
        if self._finished() and (progress.validation.get("step") == progress.step or not self.corpus.valid):
            write_text(self.directory.summary, to_json(summaries.closing(self, self.startup_seconds), indent=2) + "\n")
        elif progress.step:
            log.info(f"Stopped and saved at step {progress.step:,}. Start again to go on.")

    def _load(self) -> None:
        """Take the state of the newest checkpoint, or a new one if there is none."""
        setup, found = self.setup, Checkpoint.newest(self.directory.checkpoints)
        self.state: TrainState
        self._changes = check_resumable(found, self.config, self.corpus.identity()) if found else []
        if found:
            self.state = found.restore(abstract_state(setup.model, setup.optimizer, self.layout))
            for name, callback in self._named_callbacks():
                if state := found.metadata["callbacks"].get(name):
                    callback.load_state_dict(state)
        else:
            self.directory.check_unused()
            self.state = init_state(setup.model, setup.optimizer, self.layout, self.config.run.seed)
        self.progress = Progress(**found.metadata["progress"]) if found else Progress()
        self._saved_step, self._torn = self.progress.step, False

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        kinds = [type(callback).__name__ for callback in self.callbacks]
        for index, (kind, callback) in enumerate(zip(kinds, self.callbacks, strict=True)):
            yield f"{kind}.{kinds[:index].count(kind)}", callback

    def _record(self, row: Metrics) -> None:
        self._call("on_log", row)
        self.directory.append_metrics(row)

    def _call(self, hook: str, *arguments: Any) -> None:
        for hooks in self._hooks:
            getattr(hooks, hook)(self, *arguments)

    def _diverged(self, what: str) -> TrainingError:
        self._torn = True
        kept = (
            f"The checkpoint of step {self._saved_step:,} is intact" if self._saved_step else "No checkpoint was saved"
        )
        return TrainingError(
            f"{what}, so the run stopped at step {self.step:,}. {kept}. "
            "Lower optimizer.lr, raise optimizer.warmup_steps, or try train.precision=fp32."
        )
