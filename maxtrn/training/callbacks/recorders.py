"""The built-in callbacks that write TensorBoard's curves and a profile."""

import functools
import importlib
import math
import numbers
import os
import shutil
import socket
import struct
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from maxtrn.data.batching.batch import Batch
from maxtrn.errors import TrainingError
from maxtrn.hardware.environment import PROFILE_FOLDER
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, finite
from maxtrn.storage.metrics import Row
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.view import TrainerView
from maxtrn.training.run.directory import writing


class TensorBoard(Callback):
    """Writes every number of `metrics.jsonl` as a TensorBoard curve.

    It appends each row itself. tensorboardX's writer has a thread, and blocks for good once a failure has ended that.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._first_step = 0

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._path = None
        self._first_step = trainer.step + 1

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        library = _import_tensorboardx()
        folder = trainer.directory.tensorboard
        with writing(folder):
            if self._path is None:
                folder.mkdir(exist_ok=True)
                # TensorBoard reads the files in the order of their names, and two starts may fall in one second.
                self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
                # This makes it drop the points after the checkpoint, which are being written again.
                restart = library.proto.event_pb2.SessionLog(status="START")
                _append_event(self._path, step=self._first_step, file_version="brain.Event:2")
                _append_event(self._path, step=self._first_step, session_log=restart)
            summary = library.proto.summary_pb2.Summary()
            for name, value in finite(row).items():
                if name != "step" and isinstance(value, numbers.Real):
                    summary.MergeFrom(library.summary.scalar(name, float(value)))
            _append_event(self._path, step=row["step"], summary=summary)


def _append_event(path: Path, **fields: Any) -> None:
    """Appends an `Event` as a TFRecord: its length and then its bytes, each followed by a checksum."""
    library = _import_tensorboardx()
    event = library.proto.event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    with path.open("ab") as file:
        for part in (struct.pack("<Q", len(event)), event):
            file.write(part + struct.pack("<I", library.record_writer.masked_crc32c(part)))


@functools.cache
def _import_tensorboardx() -> ModuleType:
    """Imports tensorboardX without torch, which it would load if it could: that takes seconds, and hundreds of MiB."""
    is_torch_hidden = "torch" not in sys.modules
    try:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        return importlib.import_module("tensorboardX")
    finally:
        if is_torch_hidden:
            del sys.modules["torch"]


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
        folder = _trace_folder(trainer)
        try:
            jax.profiler.stop_trace()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise TrainingError(
                f"Could not write a profile to {folder} ({reason}). Make room or restore access, and run the command "
                "again."
            ) from None
        directory = trainer.directory
        if folder.is_relative_to(cache_home() / "profiles"):  # The run is in a bucket, where Neuron cannot write.
            with writing(directory.tensorboard):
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
