"""The built-in callbacks that write TensorBoard's curves and a profile."""

import math
import numbers
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from maxtrn.data.batching.batch import Batch
from maxtrn.hardware.environment import PROFILE_FOLDER
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, finite
from maxtrn.storage.metrics import Row
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.view import TrainerView

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter


class TensorBoard(Callback):
    """Writes every number of `metrics.jsonl` as a TensorBoard curve."""

    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None
        self._first_step = 0

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._first_step = trainer.step + 1

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        if self._writer is None:
            self._writer = _import_summary_writer()(
                str(trainer.directory.tensorboard),
                purge_step=self._first_step,  # The points after the checkpoint are being written again.
                flush_secs=10,
                filename_suffix=f".{time.time_ns()}",  # Two starts in one second would otherwise share a file.
            )
        for name, value in finite(row).items():
            if name != "step" and isinstance(value, numbers.Real):
                self._writer.add_scalar(name, value, row["step"])

    def on_fit_end(self, trainer: TrainerView) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


def _import_summary_writer() -> "type[SummaryWriter]":
    """Imports tensorboardX without torch, which it would load if it could: that takes seconds, and hundreds of MiB."""
    is_torch_hidden = "torch" not in sys.modules
    try:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from tensorboardX import SummaryWriter
    finally:
        if is_torch_hidden:
            del sys.modules["torch"]
    return SummaryWriter


class Profile(Callback):
    """Runs JAX's profiler for `train.profile_steps` steps, from the step `train.profile_start`."""

    def __init__(self) -> None:
        self._is_tracing = False

    def on_fit_start(self, trainer: TrainerView) -> None:
        last = math.inf if trainer.config.train.budget_seconds else trainer.config.steps
        if not any(trainer.step < step <= last for step in _profiled_steps(trainer)):
            log.warning("The steps still to run are outside the profiler's window. Change train.profile_start.")

    def on_step_start(self, trainer: TrainerView, batch: Batch) -> None:
        if not self._is_tracing and trainer.step + 1 in _profiled_steps(trainer):
            jax.profiler.start_trace(_trace_folder(trainer))
            self._is_tracing = True

    def on_step_end(self, trainer: TrainerView, metrics: Row) -> None:
        if trainer.step + 1 not in _profiled_steps(trainer):
            self._stop_tracing(trainer)

    def on_fit_end(self, trainer: TrainerView) -> None:
        self._stop_tracing(trainer)

    def _stop_tracing(self, trainer: TrainerView) -> None:
        if not self._is_tracing:
            return
        self._is_tracing = False
        jax.profiler.stop_trace()
        folder = _trace_folder(trainer)
        directory = trainer.directory
        if folder.is_relative_to(cache_home() / "profiles"):  # The run is in a bucket, where Neuron cannot write.
            shutil.copytree(folder, directory.tensorboard, dirs_exist_ok=True)
            shutil.rmtree(folder)
            folder = directory.tensorboard
        shown = directory.path / "tensorboard" if folder == directory.tensorboard else folder
        log.info(f"Wrote a profile to {shown / 'plugins/profile'}")


def _profiled_steps(trainer: TrainerView) -> range:
    train = trainer.config.train
    return range(train.profile_start, train.profile_start + train.profile_steps)


def _trace_folder(trainer: TrainerView) -> Path:
    """Neuron records its devices only if the trace goes to the folder that its runtime was started with."""
    if trainer.layout.device.platform == "neuron" and os.environ.get(PROFILE_FOLDER):
        return Path(os.environ[PROFILE_FOLDER])
    return trainer.directory.tensorboard
