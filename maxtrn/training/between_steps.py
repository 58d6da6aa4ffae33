"""What a run does between its steps, when each is due: logging, validating and saving."""

import collections
import math
from collections.abc import Iterator

from maxtrn.data.batching.batch import Batch
from maxtrn.hardware import watchdog
from maxtrn.logs import log
from maxtrn.storage.metrics import Row
from maxtrn.training.batches import BatchSource, ValidationBatch
from maxtrn.training.callbacks.dispatch import Callbacks
from maxtrn.training.pace import Pace
from maxtrn.training.run.progress import Ranking
from maxtrn.training.run.run import Run
from maxtrn.training.stopping import StopRequest

_STEPS_BEFORE_DIVERGENCE = 100


class BetweenSteps:
    """Logs, validates and saves for one loop.

    Attributes:
        unlogged: The metrics of the latest steps since a step was logged. The loop appends them.
    """

    def __init__(self, run: Run, batches: BatchSource, pace: Pace, stop: StopRequest, callbacks: Callbacks) -> None:
        self.unlogged = collections.deque[Row](maxlen=_STEPS_BEFORE_DIVERGENCE)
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
            row = self.unlogged.pop()
            self.unlogged.clear()
            run.directory.append_completions([{"step": row["step"], **text} for text in self._batches.texts()])
            self._log(row)
        if progress.skipped_in_a_row >= train.max_nonfinite_steps:
            self._log_steps_before_divergence()
            problem = f"{progress.skipped_in_a_row} steps in a row were not finite"
            raise run.diverged(problem, are_weights_ruined=self._try_weights() is False)
        run.store.raise_if_failed()
        if progress.step > run.saved_step and not progress.skipped_in_a_row:
            run.store.confirm()  # A step from the saved weights was finite.
        if train.budget_seconds and run.is_finished:
            self.save()  # A budget cannot be spent twice, so the weights must survive whatever the validation does.

        is_validation_step = progress.step and train.eval_every and progress.step % train.eval_every == 0
        is_start_of_tuning = (run.config.model.init_from or train.needs.rewards) and not progress.has_trained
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
        """Saves the step at which the loop ends, and waits for the checkpoint.

        No step will try the weights of a finished run, so unless a validation has, they are tried here.
        """
        run = self._run
        progress = run.progress
        are_good = None
        score = Ranking.usual(run.config).score(progress.present_validation)
        if score is not None and math.isfinite(score):
            are_good = True
        elif progress.skipped_in_a_row or (run.is_finished and not run.lacks_validation):
            are_good = self._try_weights()
        if are_good is False:
            problem = "The last steps were not finite" if progress.skipped_in_a_row else "The loss is no longer finite"
            raise run.diverged(problem, are_weights_ruined=True)
        if are_good:
            progress.skipped_in_a_row = 0  # Skipped steps changed nothing, so these weights are worth keeping.
        self.save()
        if are_good:
            run.store.confirm()
        run.store.wait()

    @watchdog.phase("validation")
    def _try_weights(self) -> bool | None:
        """Returns whether the weights give a finite loss on the next rows, or None if those cannot be read."""
        run = self._run
        batch: Batch = {}
        with self._stop.deferring_failure():
            batch = self._batches.trial(run.progress.rows, run.setup.rows_per_pass)
        self._stop.exchange()
        return None if self._stop.has_failed else run.gives_finite_loss(batch)

    def _save_if_due(self, is_best: bool) -> None:
        run = self._run
        step = run.progress.step
        settings = run.config.checkpoint
        if run.saved_step == step:
            self.save()  # The step's checkpoint gets its validation loss too.
            return
        # This does not test for a multiple of `every`, so that a skipped step only delays its checkpoint.
        is_overdue = settings.every and step // settings.every > run.saved_step // settings.every
        if (is_best and settings.keep_best) or (is_overdue and self._pace.has_time("save")):
            with self._pace.timing("save"):
                self.save()

    @watchdog.phase("validation")
    def _validate(self) -> bool:
        """Validates, and returns whether this step is the best so far. A signal or a budget's end abandons it."""
        run = self._run
        progress = run.progress
        if self._stop.exchange() or not self._pace.has_time("validation"):
            return False
        if not progress.has_trained:  # Nothing has been shown yet, and this may take minutes.
            log.info("Validating the model that the run starts from")
        self._callbacks.call("on_eval_start")
        with self._pace.timing("validation"):
            row = run.evaluate(self._validation_batches())
        if self._stop.signal or not self._pace.has_time("rest of the validation"):
            return False
        if run.tasks:
            with self._pace.off_the_clock():
                row |= run.tasks(self._stop.exchange)
            if self._stop.signal:
                return False

        progress.validation = dict(row)
        if not progress.has_trained:  # These weights are the starting model's, and so cannot be this run's best.
            progress.first_validation = dict(row)
        lowest_before = progress.best_val_loss
        if progress.has_trained and _is_lower(row["val_loss"], lowest_before):
            progress.best_val_loss = row["val_loss"]
        try:
            self._callbacks.call("on_eval_end", row)
        finally:
            self._log(row)

        if row.get(run.ranking.metric) is not None:  # A callback may have added it.
            progress.validation[run.ranking.metric] = float(row[run.ranking.metric])
        score = run.ranking.score(progress.validation)
        keeps_best = run.config.checkpoint.keep_best
        if not (progress.has_trained and _is_lower(score, progress.best_score)):
            is_budget_spent = bool(run.config.train.budget_seconds) and progress.is_at_end(run.config)
            progress.ended_on_best = is_budget_spent and keeps_best and progress.best_step is not None
            return False
        if keeps_best and not self._pace.has_time("save"):
            log.info(f"Step {progress.step:,} is the best so far, but the budget has no time left to save it.")
            progress.best_val_loss = lowest_before  # The best step is always one that has a checkpoint.
            return False
        progress.best_score = score
        progress.best_step = progress.step
        progress.best_validation = dict(progress.validation)
        return True

    def _validation_batches(self) -> Iterator[ValidationBatch]:
        """Yields the validation's batches until there is a signal, a failure to read one, or no more time."""
        with self._stop.deferring_failure():
            for batch in self._run.validation_batches():
                if self._stop.exchange() or not self._pace.has_time():
                    break
                yield batch
            return
        self._stop.exchange()  # This is the one that the other processes make for the batch that failed here.

    def _log_steps_before_divergence(self) -> None:
        """Writes the steps that `train.log_every` passed over to `metrics.jsonl`, to show how the run went wrong.

        It writes only those after the last checkpoint and validation, so the file stays in order and a resumed run
        drops them all. No callback gets them, since `on_log` is for the present step.
        """
        last_step = max(self._run.saved_step, self._run.progress.validation.get("step") or 0)
        while self.unlogged:
            row = self.unlogged.popleft()
            if row["step"] > last_step:
                self._run.directory.append_metrics(row)

    def _log(self, row: Row) -> None:
        try:
            self._callbacks.call("on_log", row)
        finally:
            self._run.directory.append_metrics(row)


def _is_lower(value: float | None, best: float | None) -> bool:
    return value is not None and value < (math.inf if best is None else best)
