"""A run's folder: who may write to it, and its plain files."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from maxtrn.errors import InputError
from maxtrn.files import make_folder, to_json, write_text
from maxtrn.logs import logging_to

# How to make this process's own holder of a folder let go: a notebook leaves loops half run.
_holders: dict[Path, Callable[[], None]] = {}


class RunDirectory:
    """Of a job's processes only one `writes`. In the others, whatever would change a file does nothing."""

    def __init__(self, path: str, writes: bool = True) -> None:
        self.writes = writes
        if "://" in path:
            raise InputError(f"run.dir={path} is a URL. Give a folder on a local or mounted file system.")
        self.path = Path(path).expanduser().resolve()
        self.checkpoints = self.path / "checkpoints"
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.log = self.path / "train.log"
        self.tensorboard = self.path / "tensorboard"

    @contextlib.contextmanager
    def locked(self, let_go: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep other processes out. The operating system drops the lock if this one dies."""
        if not self.writes:
            yield
            return
        if holder := _holders.get(self.path):
            holder()
        make_folder(self.path, "run.dir")
        lock = filelock.FileLock(self.path / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is using the run directory {self.path}. Wait for it, stop it, or set another run.dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Set run.dir to another folder.") from None
        _holders[self.path] = let_go
        try:
            yield
        finally:
            del _holders[self.path]
            lock.release()

    def check_unused(self) -> None:
        """With no checkpoint a run starts from nothing, which must cost no one's files."""
        taken = [path.name for path in (self.config, self.metrics, self.summary) if path.exists()]
        if taken and not {"run", "model", "optimizer", "mesh"} <= self._json(self.config).keys():
            raise InputError(f"{self.path} has a {taken[0]} that maxtrn did not write. Set run.dir to another folder.")
        if self.summary.exists():
            raise InputError(
                f"{self.path} holds a finished run whose checkpoints are gone. Set another run.dir, or delete this one."
            )

    def read_summary(self) -> dict[str, Any]:
        return self._json(self.summary)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, without one that a crash cut short."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    def logging(self) -> contextlib.AbstractContextManager[None]:
        return logging_to(self.log) if self.writes else contextlib.nullcontext()

    def begin(self, config: dict[str, Any], step: int) -> None:
        """Go on from `step`: the run is no longer finished, and later steps are about to be logged again."""
        if self.writes:
            self.summary.unlink(missing_ok=True)
            write_text(self.config, to_json(config, indent=2) + "\n")
            write_text(self.metrics, "".join(to_json(row) + "\n" for row in self.read_metrics() if row["step"] <= step))

    def finish(self, summary: dict[str, Any]) -> None:
        if self.writes:
            write_text(self.summary, to_json(summary, indent=2) + "\n")

    def append_metrics(self, row: dict[str, Any]) -> None:
        if self.writes:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(to_json(row) + "\n")

    def sync_metrics(self) -> None:
        """Rows up to a checkpoint are never written again, so they must survive whatever it does."""
        if self.writes and self.metrics.exists():
            with self.metrics.open("a") as file:
                os.fsync(file.fileno())

    @staticmethod
    def _json(path: Path) -> dict[str, Any]:
        try:
            return {**json.loads(path.read_bytes())}
        except (OSError, ValueError, TypeError):
            return {}
