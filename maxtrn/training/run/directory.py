"""A run's folder: who may write to it, and its plain files."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from maxtrn.checkpoint import chunks
from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log, logging_to
from maxtrn.storage import s3
from maxtrn.storage.files import cache_home, make_folder, to_json, write_text
from maxtrn.storage.s3 import Place, Url, restarts
from maxtrn.storage.s3.lease import in_use
from maxtrn.storage.s3.working_copy import WorkingCopy

# How to make this process's own holder of a folder let go: a notebook leaves loops half run.
_holders: dict[Place, Callable[[], None]] = {}


def profile_folder(run_dir: str) -> Path:
    """Where Neuron's runtime is to write a profile. It must be told before JAX starts, and cannot write to a bucket."""
    place = s3.place(run_dir, "run.dir")
    return place.resolve() / "tensorboard" if isinstance(place, Path) else cache_home() / "profiles" / uuid.uuid4().hex


class RunDirectory:
    """Of a job's processes only one `writes`. In the others, whatever would change a file does nothing.

    `path` is a folder or an `s3://` URL. For a bucket, the processes of one job give the same `job`, and no others do.
    """

    def __init__(self, path: str, writes: bool = True, job: str = "") -> None:
        self.writes = writes
        place = s3.place(path, "run.dir")
        self.path = place.resolve() if isinstance(place, Path) else place
        self.checkpoints = self.path / "checkpoints"
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.log = self.path / "train.log"
        self._copy: WorkingCopy | None = None
        if isinstance(self.path, Url):
            self._copy = WorkingCopy(self.path, job, writes)
            self._folder = self._copy.folder
        else:
            self._folder = self.path
        self.tensorboard = self._folder / "tensorboard"  # Always local, for the libraries that write there.

    @contextlib.contextmanager
    def locked(self, let_go: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep other processes out. The operating system drops the lock if this one dies, or in a bucket it lapses."""
        with contextlib.ExitStack() as stack:
            if self.writes:
                if holder := _holders.get(self.path):
                    holder()
                stack.callback(self._lock().release)
                _holders[self.path] = let_go
                stack.callback(_holders.pop, self.path)
            if self._copy:
                names = [file.name for file in (self.config, self.metrics, self.summary, self.log)]
                stack.enter_context(self._copy.opened(names))
            yield

    def inspecting(self) -> contextlib.AbstractContextManager[None]:
        """`locked`, unless there is no folder yet. Locking a bucket also tries the right to write to it."""
        return self.locked() if self._copy or self.path.exists() else contextlib.nullcontext()

    def _lock(self) -> filelock.BaseFileLock:
        folder, setting = (self._copy.home, "MAXTRN_CACHE") if self._copy else (self._folder, "run.dir")
        lock = filelock.FileLock(make_folder(folder, setting) / ".lock", timeout=0, thread_local=False)
        try:
            try:
                lock.acquire()
            except filelock.Timeout:
                if not (seconds := restarts.lock_seconds()):
                    raise
                log.warning(
                    f"{self.path} is still locked. Waiting up to {seconds:g} s for the earlier job's lock to go."
                )
                lock.acquire(seconds, poll_interval=0.5)
        except filelock.Timeout:
            raise in_use(self.path) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Set {setting} to another folder.") from None
        return lock

    def check_access(self) -> None:
        """TensorStore finds its keys for itself, and the first save is too late to learn that it found none."""
        if isinstance(self.path, Url):
            chunks.Folder(self.path).touch(".lock")

    def check_held(self) -> None:
        """Raises if another job has taken over, as one can in a bucket while this one is cut off."""
        if self._copy:
            self._copy.lease.check()

    def check_unused(self) -> None:
        """With no checkpoint a run starts from nothing, which must cost no one's files."""
        taken = [path.name for path in (self.config, self.metrics, self.summary) if self._current(path).exists()]
        if taken and not {"run", "model", "optimizer", "mesh"} <= self._json(self.config).keys():
            raise InputError(f"{self.path} has a {taken[0]} that maxtrn did not write. Set run.dir to another folder.")
        if self.summary.name in taken:
            raise InputError(
                f"{self.path} holds a finished run whose checkpoints are gone. Set another run.dir, or delete this one."
            )

    def read_summary(self) -> dict[str, Any]:
        return self._json(self.summary)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, without one that a crash cut short."""
        rows, path = [], self._current(self.metrics)
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.writes:
                with self._writing(self.log) as path:
                    stack.enter_context(logging_to(path))
            yield

    def begin(self, config: dict[str, Any], step: int) -> None:
        """Go on from `step`: the run is no longer finished, and later steps are about to be logged again."""
        if self.writes:
            with self._writing(self.config) as path:
                write_text(path, to_json(config, indent=2) + "\n")
            with self._writing(self.summary) as path:
                path.unlink(missing_ok=True)
            with self._writing(self.metrics) as path:
                write_text(path, "".join(to_json(row) + "\n" for row in self.read_metrics() if row["step"] <= step))
            self.sync()

    def finish(self, summary: dict[str, Any]) -> None:
        if self.writes:
            with self._writing(self.summary) as path:
                write_text(path, to_json(summary, indent=2) + "\n")

    def append_metrics(self, row: dict[str, Any]) -> None:
        if self.writes:
            with self._writing(self.metrics) as path, path.open("a", encoding="utf-8") as file:
                file.write(to_json(row) + "\n")

    def sync(self) -> None:
        """Rows up to a checkpoint are never written again, so they must survive whatever it does."""
        if self._copy:
            self._copy.send()
        elif self.writes and self.metrics.exists():
            with self._writing(self.metrics) as path, path.open("a") as file:
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def _writing(self, file: Place) -> Iterator[Path]:
        try:
            yield self._folder / file.name
        except OSError as error:
            raise TrainingError(
                f"Could not write {self._folder / file.name}: {error.strerror}. The checkpoints are intact. "
                "Make room or restore access, and run the command again."
            ) from None

    def _current(self, file: Place) -> Place:
        """While this process writes a bucket's files, its own copies are ahead of them."""
        return self._folder / file.name if self._copy and self._copy.is_open and self.writes else file

    def _json(self, file: Place) -> dict[str, Any]:
        try:
            return {**json.loads(path.read_bytes())} if (path := self._current(file)).exists() else {}
        except (OSError, ValueError, TypeError):
            return {}
