"""The training loop: take a step, then log, validate and save as they fall due."""

import signal
from collections.abc import Generator

from maxtrn.hardware import watchdog
from maxtrn.storage.metrics import Row
from maxtrn.training.batches import BatchSource
from maxtrn.training.between_steps import BetweenSteps
from maxtrn.training.callbacks.dispatch import Callbacks
from maxtrn.training.pace import Pace
from maxtrn.training.repeats import start_epoch_if_due
from maxtrn.training.run.run import Run
from maxtrn.training.stepper import Stepper
from maxtrn.training.stopping import StopRequest


class Loop:
    """One call of `Trainer.fit()` or `Trainer.steps()`.

    Args:
        run: The state and the counts, and the folder that they are saved in. The caller holds its lock.
        batches: Gives each step its batch.
        pace: Says whether there is time for a step, a validation or a save.
        stop: Says whether any process was signalled or told to stop.
        stepper: Runs the compiled step on a batch, and counts it.
        callbacks: The user's hooks, and the built-in ones.
    """

    def __init__(
        self, run: Run, batches: BatchSource, pace: Pace, stop: StopRequest, stepper: Stepper, callbacks: Callbacks
    ) -> None:
        self._run = run
        self._batches = batches
        self._pace = pace
        self._stop = stop
        self._stepper = stepper
        self._callbacks = callbacks
        self.between_steps = BetweenSteps(run, batches, pace, stop, callbacks)
        self._first_step = run.progress.step

    def steps(self) -> Generator[Row, None, None]:
        """Yields each step's metrics until the run finishes, is stopped, or the caller leaves. Then it saves."""
        try:
            self.between_steps.do_what_is_due()  # An earlier loop may have been stopped during a validation.
            self._stop.exchange()
            while metrics := self._step():
                with self._stop.signals.released():
                    yield metrics
        except GeneratorExit:
            pass  # The caller has left its loop, which is one more way to stop and save.
        except KeyboardInterrupt:
            if self._stop.signals.received or self._run.must_reload:
                raise
            self._stop.signals.received = signal.SIGINT  # Code raised it, and no signal came.
        finally:
            self._batches.close()
        self._stop.exchange()
        self.between_steps.do_what_is_due()
        self.between_steps.save_last()
        self._stop.raise_any_failure()

    @watchdog.phase("step")
    def _step(self) -> Row | None:
        """Takes a step and does what is due after it. Returns its metrics, or None if it is time to stop."""
        if self._stop.poll():
            return None
        self._pace.before_step()
        if self._run.is_finished:
            return None

        progress = self._run.progress
        batches = self._batches
        epochs_before = progress.rows // batches.rows_per_epoch
        start_epoch_if_due(self._run, batches.rows_per_epoch)
        is_first = progress.step == self._first_step
        metrics = self._stepper.step(batches, self._pace, self._stop, self._callbacks, is_first=is_first)
        if metrics is None:  # Another process had asked to stop.
            return None

        self.between_steps.unlogged.append(metrics)
        self._callbacks.call("on_step_end", metrics)
        for epoch in range(epochs_before, progress.rows // batches.rows_per_epoch):
            self._callbacks.call("on_epoch_end", epoch + 1)
        self._pace.after_step()
        self.between_steps.do_what_is_due()
        return metrics
