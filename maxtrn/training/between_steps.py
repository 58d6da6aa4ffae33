"""What a run does between its steps, when each is due: logging, validating and saving."""

import itertools
import math

from maxtrn.hardware import watchdog
from maxtrn.storage.metrics import Row
from maxtrn.training.batches import BatchSource
from maxtrn.training.callbacks.dispatch import Callbacks
from maxtrn.training.pace import Pace
from maxtrn.training.run.run import Run
from maxtrn.training.stopping import StopRequest


class BetweenSteps:
    """Logs, validates and saves for one loop.

    Attributes:
        unlogged: The metrics of the last step, until they are written. The loop sets them.
    """

    def __init__(self, run: Run, batches: BatchSource, pace: Pace, stop: StopRequest, callbacks: Callbacks) -> None:
        self.unlogged: Row | None = None
        self._run = run
        self._batches = batches
        self._pace = pace
        self._stop = stop
        self._callbacks = callbacks

    def do_what_is_due(self) -> None:
        """Does whatever the present step calls for and has not had. A second call does nothing more.

        Rows are logged before the save, because a resumed run never writes those up to its checkpoint again.
        """
        run = self._run
        progress = run.progress
        train = run.config.train
        if self.unlogged and (progress.step % train.log_every == 0 or run.is_finished):
            row = self.unlogged
            self.unlogged = None
            self._log(row)
        if progress.skipped_in_a_row >= train.max_nonfinite_steps:
            raise run.diverged(f"{progress.skipped_in_a_row} steps in a row were not finite")
        if train.budget_seconds and run.is_finished:
            self.save()  # A budget cannot be spent twice, so the weights must survive whatever the validation does.

        is_validation_step = progress.step and train.eval_every and progress.step % train.eval_every == 0
        is_start_of_tuning = run.config.model.init_from and not progress.has_trained
        validates = (is_validation_step or is_start_of_tuning or run.is_finished) and run.lacks_validation
        is_best = self._validate() if validates else False
        self._save_if_due(is_best)
        if validates:
            self._stop.exchange()  # Early stopping asks at a validation, and need not waste a step.

    @watchdog.phase("save")
    def save(self) -> None:
        """Starts a checkpoint of the present step, or updates the metadata of the one that it has."""
        if self._run.save():
            self._callbacks.call("on_save", self._run.saved_step)

    @watchdog.phase("save")
    def save_last(self) -> None:
        """Saves the step at which the loop ends, and waits for the checkpoint."""
        run = self._run
        if run.progress.skipped_in_a_row:
            # Skipped steps changed nothing, so weights that still give a finite loss are worth keeping.
            batch = self._batches.peek(run.progress.rows, run.next_rows)
            loss = run.setup.evaluate(run.state.params, run.state.frozen, [batch], run.next_rows)["loss"]
            if not math.isfinite(loss or 0):
                raise run.diverged("The last steps were not finite")
            run.progress.skipped_in_a_row = 0
        self.save()
        run.store.wait()

    def _save_if_due(self, is_best: bool) -> None:
        run = self._run
        step = run.progress.step
        settings = run.config.checkpoint
        if run.saved_step == step:
            self.save()  # The step's checkpoint gets its validation loss too.
            return
        # This does not test for a multiple of `every`, so that a skipped step only delays its checkpoint.
        is_overdue = settings.every and step // settings.every > run.saved_step // settings.every
        if (is_overdue or (is_best and settings.keep_best)) and self._pace.has_time("save"):
            with self._pace.timing("save"):
                self.save()

    @watchdog.phase("validation")
    def _validate(self) -> bool:
        """Validates, and returns whether this step is the best so far. A signal or a budget's end abandons it."""
        run = self._run
        progress = run.progress
        if self._stop.exchange() or not self._pace.has_time("validation"):
            return False
        self._callbacks.call("on_eval_start")
        with self._pace.timing("validation"):
            row = run.evaluate(itertools.takewhile(lambda _: self._may_go_on(), run.validation_batches()))
        if self._stop.signal or not self._pace.has_time("rest of the validation"):
            return False

        progress.validation = dict(row)
        if not progress.has_trained:  # These weights are the starting model's, and so cannot be this run's best.
            progress.first_validation = dict(row)
        elif _is_lower(row["val_loss"], progress.best_val_loss):
            progress.best_val_loss = row["val_loss"]
        try:
            self._callbacks.call("on_eval_end", row)
        finally:
            self._log(row)

        if row.get(run.ranking.metric) is not None:  # A callback may have added it.
            progress.validation[run.ranking.metric] = float(row[run.ranking.metric])
        score = run.ranking.score(progress.validation)
        if not (progress.has_trained and _is_lower(score, progress.best_score)):
            return False
        progress.best_score = score
        progress.best_step = progress.step
        return True

    def _may_go_on(self) -> bool:
        return not self._stop.exchange() and self._pace.has_time()

    def _log(self, row: Row) -> None:
        try:
            self._callbacks.call("on_log", row)
        finally:
            self._run.directory.append_metrics(row)


def _is_lower(value: float | None, best: float | None) -> bool:
    return value is not None and value < (math.inf if best is None else best)
