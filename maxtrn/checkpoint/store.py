"""A folder of checkpoints: saved in the background, atomically, and thinned as they age."""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from maxtrn.checkpoint import chunks, saved, steps
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.hardware import processes
from maxtrn.logs import log
from maxtrn.storage import s3
from maxtrn.storage.files import fingerprint, finite, write_text
from maxtrn.tokenizers.tokenizer import Tokenizer
from maxtrn.version import __version__

if TYPE_CHECKING:
    from maxtrn.checkpoint.writing import Save


class CheckpointStore:
    """Keeps the newest `keep` checkpoints and, with `keep_best`, the one with the lowest `val_loss`.

    `directory` is a path or an `s3://` URL. One job may save to it at a time, with all its processes making the same
    calls. Use it in a `with` block, or call `close()`.

    From the background, `check` is called before writing and after an outage, and `before_commit` when a checkpoint is
    about to count. Either may raise to prevent that.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int = 2,
        keep_best: bool = True,
        check: Callable[[], None] = lambda: None,
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        if keep < 1:
            raise InputError(f"keep must be at least 1, not {keep}.")
        place = s3.place(directory, "directory")
        self.directory = place.absolute() if isinstance(place, Path) else place
        self._keep, self._keep_best, self._check, self._before_commit = keep, keep_best, check, before_commit
        self._saving: tuple[Save, Future[None]] | None = None
        self._newest: int | None = None  # Known from the first save on, so that later ones ask the store nothing.
        self._scores: dict[int, float | None] = {}

    def steps(self) -> list[int]:
        """The steps that are completely saved."""
        return steps.saved_steps(self.directory)

    def save(
        self,
        state: Any,
        *,
        val_loss: float | None = None,
        tokenizer: Tokenizer | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Start saving a `TrainState` under its step. It may be donated as soon as this returns."""
        from maxtrn.checkpoint.writing import Save  # Orbax is slow to import, and reading does without it.

        step, arrays = int(state.step), saved.named_arrays(state)
        self.wait()
        with self._reporting():
            newest = self._begin() if self._newest is None else self._newest
        if step <= newest:
            raise InputError(f"{self.directory} already has step {newest}. Restore it, or save to another folder.")
        record = {**(metadata or {}), "format_version": saved.FORMAT_VERSION, "maxtrn": __version__, "step": step}
        record |= {"id": uuid.uuid4().hex, "val_loss": finite(val_loss)}
        record["arrays"] = {name: saved.describe(array) for name, array in arrays.items()}
        files = {}
        if tokenizer:
            about = {"kind": "bytes", "bos": tokenizer.bos, "eos": tokenizer.eos}
            if (definition := tokenizer.definition) is not None:
                about |= {"kind": "subword", "digest": fingerprint(definition)}
                files[steps.TOKENIZER] = json.dumps(definition)
            record["tokenizer"] = {**about, "conventions": dataclasses.asdict(tokenizer.conventions)}
        files[steps.METADATA] = _as_text(record)
        save = Save(self.directory / str(step), files, self._check, self._before_commit)
        with self._reporting():
            save.start(saved.by_item(arrays))
        self._scores[step], self._newest = finite(val_loss), step
        finishing = ThreadPoolExecutor(1)
        self._saving = save, finishing.submit(self._finish, save)
        finishing.shutdown(wait=False)

    def amend(self, step: int, *, val_loss: float | None, metadata: Mapping[str, Any]) -> None:
        """Add to a checkpoint what was learnt after it was saved, such as its score."""
        self.wait()
        self._scores[step] = finite(val_loss)
        if processes.is_first():
            with self._reporting():
                found = Checkpoint(self.directory / str(step))
            text = _as_text({**found.metadata, **metadata, "val_loss": finite(val_loss)})
            with self._reporting():
                self._before_commit()
                self._check()
                if isinstance(path := found.path / steps.METADATA, Path):
                    write_text(path, text)
                else:
                    path.write_bytes(text.encode())

    def restore(self, like: Any, step: int | None = None) -> Any:
        """The state at `step`, by default the newest, sharded as `like` is."""
        self.wait()
        return Checkpoint.find(self.directory if step is None else self.directory / str(step)).restore(like)

    def wait(self) -> None:
        """Return once the last save is committed."""
        if self._saving:
            save, finished = self._saving
            try:
                finished.exception()
            except KeyboardInterrupt as interrupt:
                save.abandon(interrupt)
                raise
            finally:
                self._saving = None
            with self._reporting():
                finished.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._newest, self._scores = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _begin(self) -> int:
        """The newest step, or -1. Done on the first save, so that a store which only reads changes nothing."""
        if processes.is_first():
            self._check()
            steps.remove_remains(self.directory)
        return max(self.steps(), default=-1)

    def _finish(self, save: "Save") -> None:
        try:
            save.wait()
        except BaseException:
            if processes.is_first() and isinstance(self.directory, Path):
                steps.remove_remains(self.directory)  # Which leaves a full disk as it was.
            raise
        if processes.is_first():
            try:
                self._thin()
            except (OSError, MaxtrnError) as error:
                log.warning(f"Could not remove an old checkpoint from {self.directory}: {error}")

    def _thin(self) -> None:
        found = self.steps()
        for step in set(found) - self._scores.keys():
            with contextlib.suppress(saved.DamageError):
                self._scores[step] = Checkpoint(self.directory / str(step)).metadata.get("val_loss")
        scored = [(score, step) for step in found if (score := self._scores.get(step)) is not None]
        kept = found[-self._keep :] + ([min(scored)[1]] if scored and self._keep_best else [])
        for step in found:
            if step not in kept:
                steps.remove(self.directory / str(step))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """As a `TrainingError` whatever it was, since only one of the processes may have met it."""
        try:
            yield
        except (OSError, MaxtrnError, chunks.CorruptError) as error:
            self._newest = None
            reason = str(getattr(error, "strerror", None) or error).rstrip(".")
            fix = " Make room or restore access, and run the command again." * (not isinstance(error, MaxtrnError))
            raise TrainingError(
                f"Could not save a checkpoint in {self.directory}: {reason}. Earlier checkpoints are intact.{fix}"
            ) from error


def _as_text(record: dict[str, Any]) -> str:
    """With lists in place of arrays."""
    try:
        return json.dumps(saved.sealed(json.loads(json.dumps(record, default=lambda value: value.tolist()))))
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"A checkpoint's metadata and callbacks' state must be JSON values or arrays: {error}."
        ) from None
