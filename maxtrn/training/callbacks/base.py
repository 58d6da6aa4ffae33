"""`Callback`, the base class of hooks into the training loop, and `EarlyStopping`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from maxtrn.errors import InputError, suggest
from maxtrn.logs import log

if TYPE_CHECKING:  # Defining a callback does not load JAX.
    from maxtrn.data.batching.batch import Batch
    from maxtrn.models.definition import Arrays
    from maxtrn.storage.files import JsonObject
    from maxtrn.storage.metrics import Row
    from maxtrn.training.callbacks.view import TrainerView


class Callback:
    """Runs your own code at points of the training loop. Subclass it, and override the hooks that you need.

    Every hook but `on_gradients` runs on the host, between steps, in every process. Its `trainer` is the `Trainer`.

    Example:
        >>> class WeightNorm(maxtrn.Callback):
        ...     def on_step_end(self, trainer, metrics):
        ...         metrics["weight_norm"] = float(optax.tree.norm(trainer.state.params))
        >>> maxtrn.Trainer(config, callbacks=[WeightNorm()]).fit()
    """

    def on_fit_start(self, trainer: TrainerView) -> None:
        """Called when training starts or resumes."""

    def on_step_start(self, trainer: TrainerView, batch: Batch) -> Batch | None:
        """Called before each step. Return another batch to train on that one instead.

        `batch` has NumPy arrays `[rows, seq_len]`. With several processes it has this one's rows, and the last step
        before a stop may be cancelled after this call.
        """
        return None

    def on_gradients(self, grads: Arrays) -> Arrays:
        """Returns the gradients to use, by name, before clipping. It is traced into the step, so must be pure JAX."""
        return grads

    def on_step_end(self, trainer: TrainerView, metrics: Row) -> None:
        """Called after each step, with its `step`, `loss` and other metrics. Numbers that you add are logged too."""

    def on_epoch_end(self, trainer: TrainerView, epoch: int) -> None:
        """Called when the rows consumed have reached `epoch` times the training data."""

    def on_eval_start(self, trainer: TrainerView) -> None:
        """Called before each validation."""

    def on_eval_end(self, trainer: TrainerView, metrics: Row) -> None:
        """Called after each validation, with `step`, `val_loss` and `val_bpb`. Numbers that you add are logged too."""

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        """Called with each row of `metrics.jsonl`. This is the place to feed another tracker."""

    def on_save(self, trainer: TrainerView, step: int) -> None:
        """Called when a checkpoint starts to be written in the background. `trainer.store.wait()` waits for it."""

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        """Called when `error` is ending the run."""

    def on_fit_end(self, trainer: TrainerView) -> None:
        """Called when training has finished, been stopped or failed. Release resources here."""

    def state_dict(self) -> JsonObject:
        """Returns JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: JsonObject) -> None:
        """Takes back what `state_dict` returned, on resuming."""


def check_callback(callback: object) -> Callback:
    """Returns `callback` if it is one. A misspelt hook is refused, since it would silently never be called."""
    if not isinstance(callback, Callback):
        raise InputError(f"{callback!r:.80} is not a callback. Pass an instance of a subclass of maxtrn.Callback.")
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        is_method = callable(getattr(type(callback), name, None))
        if is_method and name.startswith("on_") and name not in hooks:
            raise InputError(f"{type(callback).__name__}.{name} is not a hook. {suggest(name, hooks)}")
    return callback


def _direction(metric: str) -> str:
    """Returns "min" or "max" for a metric whose name tells which is better."""
    words = set(metric.lower().split("_"))
    if words & {"loss", "bpb", "perplexity", "nll", "error"}:
        return "min"
    if words & {"accuracy", "f1", "margin", "reward", "precision", "recall"} and "rejected" not in words:
        return "max"
    raise InputError(f"EarlyStopping cannot tell whether a lower {metric!r} is better. Give it mode='min' or 'max'.")


class EarlyStopping(Callback):
    """Ends the run when validation has stopped improving. The run then stands for its best checkpoint.

    Args:
        patience: How many validations in a row may fail to improve.
        min_delta: By how much the metric must beat its best value to count as an improvement.
        monitor: The validation metric to watch. It also decides which checkpoint is the run's best.
        mode: `min` if lower is better, or `max`. The default goes by the name, as of a loss or an accuracy.

    Example:
        >>> maxtrn.Trainer(config, callbacks=[maxtrn.EarlyStopping(patience=2)]).fit()
    """

    def __init__(
        self, patience: int = 3, min_delta: float = 0.0, monitor: str = "val_loss", mode: str | None = None
    ) -> None:
        if mode not in (None, "min", "max"):
            raise InputError(f"EarlyStopping's mode is 'min' or 'max', not {mode!r}.")
        self.mode = mode or _direction(monitor)
        self.patience = patience
        self.min_delta = min_delta
        self.monitor = monitor
        self.best: float | None = None
        self.waited = 0  # Validations since the best one.

    def on_fit_start(self, trainer: TrainerView) -> None:
        if not (trainer.config.train.eval_every and trainer.corpus.valid):
            raise InputError(
                "Early stopping needs validations to watch. Set train.eval_every, and give validation data."
            )
        if self.waited >= self.patience and not trainer.progress.stopped_early:
            self.waited = 0  # The run was stopped, and has been extended.

    def on_eval_end(self, trainer: TrainerView, metrics: Row) -> None:
        score = metrics.get(self.monitor)
        if score is None:
            known = [name for name, value in metrics.items() if value is not None]
            raise InputError(f"EarlyStopping cannot watch {self.monitor!r}. {suggest(self.monitor, known)}")
        sign = -1 if self.mode == "max" else 1
        if sign * score < (math.inf if self.best is None else sign * self.best - self.min_delta):
            self.best = score
            self.waited = 0
            return
        self.waited += 1
        if self.waited >= self.patience:
            log.info(f"Stopping early: {self.monitor} has not improved in {self.waited} validations.")
            trainer.progress.stopped_early = True
            trainer.stop()

    def state_dict(self) -> JsonObject:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: JsonObject) -> None:
        self.best = state["best"]
        self.waited = state["waited"]
