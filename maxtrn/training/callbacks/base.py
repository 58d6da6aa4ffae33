"""Hooks into the training loop."""

import math
from typing import TYPE_CHECKING, Any

from maxtrn.errors import InputError, suggest
from maxtrn.logs import log

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer


class Callback:
    """Override the hooks you need. All run on the host, between steps, except `on_gradients`."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Training starts or resumes."""

    def on_step_start(self, trainer: "Trainer", batch: dict[str, Any]) -> dict[str, Any] | None:
        """`batch` has NumPy arrays `[batch_size, seq_len]`. Return another to train on that instead."""
        return None

    def on_gradients(self, grads: dict[str, Any]) -> dict[str, Any]:
        """Change the gradients before clipping. This is traced into the step, so it must be pure JAX."""
        return grads

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """A step is done. Numbers added to `metrics` are logged with it."""

    def on_epoch_end(self, trainer: "Trainer", epoch: int) -> None:
        """The rows consumed have reached `epoch` times the training data."""

    def on_eval_start(self, trainer: "Trainer") -> None:
        """Validation starts."""

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """`metrics` has `step`, `val_loss` and `val_bpb`. Numbers added to it are logged too."""

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """`row` goes to `metrics.jsonl`: the place to feed another tracker."""

    def on_save(self, trainer: "Trainer", step: int) -> None:
        """A checkpoint is being written in the background; `trainer.store.wait()` waits for it."""

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        """`error` is ending the run."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """Training has finished, been stopped or failed. Release resources here."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, on resuming."""


def check_callback(callback: Any) -> Callback:
    """A misspelt hook would never be called, and no one would know."""
    if not isinstance(callback, Callback):
        raise InputError(f"{callback!r:.80} is not a callback. Pass an instance of a subclass of maxtrn.Callback.")
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        if name.startswith("on_") and name not in hooks and callable(getattr(type(callback), name, None)):
            raise InputError(f"{type(callback).__name__}.{name} is not a hook. {suggest(name, hooks)}")
    return callback


class EarlyStopping(Callback):
    """Ends the run after `patience` validations in a row that fail to lower `monitor` by `min_delta`."""

    def __init__(self, patience: int = 3, min_delta: float = 0.0, monitor: str = "val_loss") -> None:
        self.patience, self.min_delta, self.monitor = patience, min_delta, monitor
        self.best: float | None = None
        self.waited = 0

    def on_fit_start(self, trainer: "Trainer") -> None:
        if not (trainer.config.train.eval_every and trainer.corpus.valid):
            raise InputError(
                "EarlyStopping needs validations to watch. Set train.eval_every, and give validation data."
            )

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if metrics.get(self.monitor) is None:
            known = [name for name, value in metrics.items() if value is not None]
            raise InputError(f"EarlyStopping cannot watch {self.monitor!r}. {suggest(self.monitor, known)}")
        if metrics[self.monitor] < (math.inf if self.best is None else self.best) - self.min_delta:
            self.best, self.waited = metrics[self.monitor], 0
            return
        self.waited += 1
        if self.waited >= self.patience:
            log.info(f"Stopping early: {self.monitor} has not improved in {self.waited} validations.")
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
