"""The built-in callbacks that write TensorBoard's curves and the profile."""

import math
import numbers
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from maxtrn.hardware.environment import PROFILE_FOLDER
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, finite
from maxtrn.training.callbacks.base import Callback

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer


def _writer_type() -> Any:
    """tensorboardX would import any torch that is installed, which takes seconds and some hundreds of MiB."""
    hidden = "torch" not in sys.modules
    try:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from tensorboardX import SummaryWriter
    finally:
        if hidden:
            del sys.modules["torch"]
    return SummaryWriter


class Curves(Callback):
    """Every number of `metrics.jsonl`, for TensorBoard."""

    def __init__(self) -> None:
        self._writer: Any = None
        self._first_step = 0

    def on_fit_start(self, trainer: "Trainer") -> None:
        self._first_step = trainer.step + 1

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if self._writer is None:
            # Points after the checkpoint are being written again. Files are otherwise named by the second.
            folder, suffix = str(trainer.directory.tensorboard), f".{time.time_ns()}"
            self._writer = _writer_type()(folder, purge_step=self._first_step, flush_secs=10, filename_suffix=suffix)
        for name, value in finite(row).items():
            if name != "step" and isinstance(value, numbers.Real):
                self._writer.add_scalar(name, value, row["step"])

    def on_fit_end(self, trainer: "Trainer") -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


class Profile(Callback):
    """Traces the steps of `train.profile_start` and `train.profile_steps`."""

    def __init__(self) -> None:
        self._tracing = False

    def on_fit_start(self, trainer: "Trainer") -> None:
        last = math.inf if trainer.config.train.budget_seconds else trainer.config.steps
        if not any(trainer.step < step <= last for step in self._window(trainer)):
            log.warning("The steps still to run are outside the profiler's window. Change train.profile_start.")

    def on_step_start(self, trainer: "Trainer", batch: dict[str, Any]) -> None:
        if not self._tracing and trainer.step + 1 in self._window(trainer):
            jax.profiler.start_trace(self._folder(trainer))
            self._tracing = True

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if trainer.step + 1 not in self._window(trainer):
            self.on_fit_end(trainer)

    def on_fit_end(self, trainer: "Trainer") -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            folder, directory = self._folder(trainer), trainer.directory
            if folder.is_relative_to(cache_home() / "profiles"):
                shutil.copytree(folder, directory.tensorboard, dirs_exist_ok=True)
                shutil.rmtree(folder)
                folder = directory.tensorboard
            place = directory.path / "tensorboard" if folder == directory.tensorboard else folder
            log.info(f"Wrote a profile to {place / 'plugins/profile'}")

    @staticmethod
    def _folder(trainer: "Trainer") -> Path:
        """Neuron records its devices only if the trace goes to the folder that its runtime was started with."""
        of_runtime = trainer.layout.device.platform == "neuron" and os.environ.get(PROFILE_FOLDER)
        return Path(of_runtime) if of_runtime else trainer.directory.tensorboard

    @staticmethod
    def _window(trainer: "Trainer") -> range:
        train = trainer.config.train
        return range(train.profile_start, train.profile_start + train.profile_steps)
