"""Calls the hooks of all a run's callbacks, in order."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

from maxtrn.data.batching.batch import Batch
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.progress_bar import ProgressDisplay
from maxtrn.training.callbacks.recorders import Profile, TensorBoard
from maxtrn.training.callbacks.view import TrainerView

Hook = Literal["on_step_end", "on_epoch_end", "on_eval_start", "on_eval_end", "on_log", "on_save", "on_exception"]


class Callbacks:
    """The callbacks of one loop, with the trainer that each hook is given."""

    def __init__(self, trainer: TrainerView, callbacks: Sequence[Callback]) -> None:
        self._trainer = trainer
        self._callbacks = callbacks

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Calls `on_fit_start` now. When the block ends it calls `on_fit_end`, after `on_exception` if it raised."""
        with contextlib.ExitStack() as stack:
            try:
                for callback in self._callbacks:
                    callback.on_fit_start(self._trainer)
                    stack.callback(callback.on_fit_end, self._trainer)
                yield
            except BaseException as error:
                self.call("on_exception", error)
                raise

    def on_step_start(self, batch: Batch) -> Batch:
        """Returns the batch to train on. Each callback is given what the one before it returned."""
        for callback in self._callbacks:
            batch = callback.on_step_start(self._trainer, batch) or batch
        return batch

    def call(self, hook: Hook, *arguments: object) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self._trainer, *arguments)


def built_in_callbacks(trainer: TrainerView) -> list[Callback]:
    """Returns the callbacks that show the progress, write the curves and profile, as far as the config asks."""
    train = trainer.config.train
    callbacks: list[Callback] = []
    if trainer.directory.writes:
        callbacks.append(ProgressDisplay())
        if train.tensorboard:
            callbacks.append(TensorBoard())
    if train.profile_start:
        callbacks.append(Profile())
    return callbacks


def by_saved_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Returns the callbacks by the names that checkpoints store their states under, such as "EarlyStopping.0"."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return named
