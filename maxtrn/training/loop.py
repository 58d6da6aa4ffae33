"""The training loop: step, log, validate, save."""

import contextlib
import math
import signal
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from maxtrn.data.batching.packing import Batch
from maxtrn.errors import EXIT_STOPPED
from maxtrn.hardware import host, processes, tether, watchdog
from maxtrn.logs import log
from maxtrn.training.budget.clock import Clock
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.progress_bar import ProgressDisplay
from maxtrn.training.callbacks.recorders import Curves, Profile
from maxtrn.training.interrupts import Interrupts
from maxtrn.training.out_of_memory import explaining_memory
from maxtrn.training.run import summaries
from maxtrn.training.run.run_state import RunState

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer

Metrics = dict[str, Any]


class Loop:
    """One call of `Trainer.fit()` or `Trainer.steps()`."""

    def __init__(self, trainer: "Trainer", run: RunState, interrupts: Interrupts, startup: float = 0.0) -> None:
        """`startup` is the seconds that went before, and that no clock has booked."""
        self.startup = startup
        self._clock: Clock | None = None
        self._feed: Any = None
        self._fed_rows = 0
        self._trainer, self._run, self._interrupts = trainer, run, interrupts
        self._config = config = trainer.config
        self._hooks: list[Callback] = list(trainer.callbacks)
        if trainer.directory.writes:
            self._hooks += [ProgressDisplay(), Curves()] if config.train.tensorboard else [ProgressDisplay()]
        self._hooks += [Profile()] if config.train.profile_start else []
        self._unlogged: Metrics | None = None
        self._warm = self.stop_asked = self.active = False
        self.signal = 0  # The one that all the processes have agreed to stop for.

    def steps(self) -> Generator[Metrics, None, None]:
        trainer, run, interrupts = self._trainer, self._run, self._interrupts
        launch = time.monotonic() - self.startup
        with interrupts.deferred(), contextlib.ExitStack() as stack:
            with processes.together():
                stack.enter_context(trainer.directory.locked(trainer.close))
            stack.enter_context(explaining_memory(trainer.setup))
            run.refresh()
            if self._finished() and processes.first_says(trainer.directory.read_summary().get("steps") == trainer.step):
                log.info(summaries.already_finished(trainer, run.changes))
                return
            stack.enter_context(self._session())
            stack.callback(lambda: self._feed and self._feed.close())
            if self._config.train.budget_seconds and not self._finished():
                train = self._config.train
                with watchdog.phase("compile"):
                    validation = trainer.time_validation() if train.eval_every and trainer.corpus.valid else 0.0
                self._clock, self.startup = Clock(train, run.progress, launch, validation), 0.0
            try:
                self._do_what_is_due()  # A stop during validation leaves it undone.
                while True:
                    with watchdog.phase("step"):
                        if self._interrupted() or self._is_over():
                            break
                        metrics = self._take_step()
                        self._end_if_spent()
                        self._do_what_is_due()
                    with interrupts.released(trainer.close):
                        yield metrics
            except GeneratorExit:
                pass  # The caller left its loop, which is one more way to stop and save.
            except KeyboardInterrupt:
                if interrupts.received or run.torn:
                    raise
                interrupts.received = signal.SIGINT  # Raised by code, not by the signal.
            self._interrupted()
            self._do_what_is_due()
            self._conclude()
        if signal.SIGTERM in (self.signal, interrupts.received):
            raise SystemExit(EXIT_STOPPED)

    @watchdog.phase("save")
    def save(self) -> None:
        if self._run.save():
            self._call("on_save", self._run.saved_step)

    def _interrupted(self) -> bool:
        """Have the processes agree on whether any was signalled or told to stop. All then act at the same point."""
        signals, stops = processes.gather(self._interrupts.received or 0, self.stop_asked).T
        self.signal = int(signals.max())  # SIGTERM outranks SIGINT.
        self._run.progress.stopped |= bool(stops.any())
        return bool(self.signal)

    def _finished(self) -> bool:
        return self._run.progress.stopped or self._run.progress.is_at_end(self._config)

    def _is_over(self) -> bool:
        """`_finished`, after a look at the clock."""
        if self._clock:
            self._clock.read()
            self._end_if_spent()
        return self._finished()

    def _end_if_spent(self) -> None:
        """End a budget that had no time for another step when the clock was last read."""
        clock, progress = self._clock, self._run.progress
        if clock and not (self._finished() or clock.allows(progress.next_rows(self._config))):
            progress.spent_budget = self._config.train.budget_seconds or 0.0
        if clock and progress.is_at_end(self._config) and not self._run.saved_step:
            self._run.torn = True  # If it is refused, the next try starts afresh.
            clock.check_enough(progress.next_rows(self._config))
            self._run.torn = False

    def _has_time(self, chore: str | None = None) -> bool:
        """For any `chore`, and a step after it. What follows the last step is off the clock."""
        if not self._clock or self._finished():
            return True
        self._clock.read()
        return self._clock.allows(self._run.progress.next_rows(self._config), chore)

    def _timing(self, chore: str) -> contextlib.AbstractContextManager[None]:
        return self._clock.timing(chore) if self._clock else contextlib.nullcontext()

    def _next_batch(self, rows: int) -> Batch:
        if rows != self._fed_rows:
            if self._feed:
                self._feed.close()
            own_rows = self._trainer.layout.own_rows(rows)
            self._feed, self._fed_rows = self._trainer.data.batches(self._run.progress.rows, rows, own_rows), rows
        return next(self._feed)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        """Open the run's files and callbacks, and close them however the loop ends."""
        trainer, run, directory = self._trainer, self._run, self._trainer.directory
        with directory.logging(), contextlib.ExitStack() as stack:
            log.info(summaries.opening(trainer, run.changes))
            run.progress.changes += [f"after step {trainer.step}, {line}" for line in run.changes]
            run.changes = []
            directory.begin(self._config.to_dict(), trainer.step)
            if not self._finished():
                with watchdog.phase("compile"):
                    trainer.compile()
            stack.enter_context(run.store)
            stack.callback(setattr, self, "active", False)
            self.active = True
            try:
                for hooks in self._hooks:
                    hooks.on_fit_start(trainer)
                    stack.callback(hooks.on_fit_end, trainer)
                yield
            except BaseException as error:
                self._call("on_exception", error)
                raise

    def _take_step(self) -> Metrics:
        trainer, run, progress, data = self._trainer, self._run, self._run.progress, self._config.data
        started = time.perf_counter()
        rows, used = progress.next_rows(self._config), progress.used(self._config) if self._clock else None
        batch = self._next_batch(rows)
        for hooks in self._hooks:
            batch = hooks.on_step_start(trainer, batch) or batch
        # A smaller batch is noisier, by the square root.
        rate = trainer.setup.schedule(progress.step + 1, used) * math.sqrt(rows / data.batch_size)
        placed = trainer.layout.shard_batch(batch, rows)
        run.torn = True
        run.arrays, outputs = trainer.step_for(rows)(run.arrays, placed, learning_rate=np.float32(rate))
        values = {name: value.item() for name, value in jax.device_get(outputs).items()}
        seconds, tokens = time.perf_counter() - started, rows * data.seq_len
        progress.count(rows, tokens, seconds, values["loss"], values.pop("skipped"), steady=self._warm)
        if not self._warm:
            # The first step leaves small things in its temporaries' place, so the second takes another.
            host.release_freed_memory()
            tether.note("stepped")
        if self._clock:
            self._clock.end_step(rows)
            values |= {"budget_used": used, "train_seconds": progress.train_seconds}
        else:
            progress.train_seconds += seconds
        run.torn, self._warm = False, True

        self._unlogged = metrics = {
            **{"step": progress.step, "loss": progress.loss, "learning_rate": rate, **values},
            "tokens": progress.rows * data.seq_len,
            "tokens_per_second": tokens / seconds,
            "step_seconds": seconds,
            "mfu": trainer.setup.mfu(tokens / seconds),
            "skipped_steps": progress.skipped_steps,
        }
        if progress.skipped_in_a_row:
            log.warning(f"Skipped step {progress.step}: its loss or gradients were not finite.")
        self._call("on_step_end", metrics)
        per_epoch = trainer.data.rows_per_epoch
        for epoch in range((progress.rows - rows) // per_epoch, progress.rows // per_epoch):
            self._call("on_epoch_end", epoch + 1)
        return metrics

    def _do_what_is_due(self) -> None:
        """Whatever this step calls for and has not had. Rows come before the save that makes them final."""
        progress, train, keeping = self._run.progress, self._config.train, self._config.checkpoint
        if self._unlogged and (progress.step % train.log_every == 0 or self._finished()):
            row, self._unlogged = self._unlogged, None
            self._record(row)
        if progress.skipped_in_a_row >= train.max_nonfinite_steps:
            raise self._run.diverged(f"{progress.skipped_in_a_row} steps in a row were not finite")
        if self._clock and self._finished():
            self.save()  # Whatever becomes of the validation, a budget cannot be spent twice.
        on_time = progress.step and train.eval_every and progress.step % train.eval_every == 0
        is_best = (on_time or self._finished()) and self._validation_wanting() and self._validate()
        # Not a test of this very step, so that a skipped one only delays its checkpoint.
        overdue = keeping.every and progress.step // keeping.every > self._run.saved_step // keeping.every
        # A checkpoint that this step already has takes the score too.
        if self._run.saved_step == progress.step:
            self.save()
        elif (overdue or (is_best and keeping.keep_best)) and self._has_time("save"):
            with self._timing("save"):
                self.save()

    def _validation_wanting(self) -> bool:
        return bool(self._trainer.corpus.valid) and self._run.progress.validation.get("step") != self._trainer.step

    @watchdog.phase("validation")
    def _validate(self) -> bool:
        """Whether the score is the best so far. A signal abandons it, and so does the end of a budget."""
        progress = self._run.progress
        if self._interrupted() or not self._has_time("validation"):
            return False
        self._call("on_eval_start")
        with self._timing("validation"):
            row = self._trainer.evaluate(until=lambda: self._interrupted() or not self._has_time())
        if self.signal or not self._has_time("rest of the validation"):
            return False
        progress.validation, loss, best = dict(row), row["val_loss"], progress.best_val_loss
        if is_best := loss is not None and loss < (math.inf if best is None else best):
            progress.best_val_loss = loss
        try:
            self._call("on_eval_end", row)
        finally:
            self._record(row)
        return is_best

    @watchdog.phase("save")
    def _conclude(self) -> None:
        trainer, run, progress = self._trainer, self._run, self._run.progress
        if progress.skipped_in_a_row:
            # Skipped steps changed nothing, so weights that still give a finite loss are worth keeping.
            weights, rows = (run.arrays.params, run.arrays.frozen), progress.next_rows(self._config)
            loss = trainer.setup.evaluate(*weights, [trainer.next_batch()], rows)["loss"]
            if not math.isfinite(loss or 0):
                raise run.diverged("The last steps were not finite")
            progress.skipped_in_a_row = 0
        self.save()
        run.store.wait()
        if self._finished() and not self._validation_wanting():
            trainer.directory.finish(summaries.closing(trainer))
        elif progress.step:
            log.info(f"Stopped and saved at step {progress.step:,}. Start again to go on.")

    def _record(self, row: Metrics) -> None:
        try:
            self._call("on_log", row)
        finally:
            self._trainer.directory.append_metrics(row)

    def _call(self, hook: str, *arguments: Any) -> None:
        for hooks in self._hooks:
            getattr(hooks, hook)(self._trainer, *arguments)
