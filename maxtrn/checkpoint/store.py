"""A folder of checkpoints, which are saved atomically in the background and removed as they age."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, SupportsInt, TypeVar

from maxtrn.checkpoint import chunks, steps
from maxtrn.checkpoint.arrays import by_item, describe, named_arrays
from maxtrn.checkpoint.metadata import FORMAT_VERSION, StoredTokenizer, digest_of
from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.hardware import processes
from maxtrn.hardware.error_reports import PeerError
from maxtrn.logs import log
from maxtrn.storage import s3
from maxtrn.storage.files import fingerprint, finite, write_text
from maxtrn.tokenizers.tokenizer import Tokenizer
from maxtrn.version import __version__

if TYPE_CHECKING:
    from maxtrn.checkpoint.writing import CheckpointWriter

Tree = TypeVar("Tree")


class HasStep(Protocol):
    """A tree of arrays that counts its steps, such as a `TrainState`."""

    @property
    def step(self) -> SupportsInt: ...


class CheckpointStore:
    """Saves training states to a folder in the background, and restores them on any mesh.

    One job may save to a folder at a time, and all its processes must make the same calls. Use the store in a `with`
    block, or call `close()`, so that the last save finishes.

    Args:
        directory: A path or an `s3://` URL. Each checkpoint is a folder in it, named by its step.
        keep: How many of the newest checkpoints to keep.
        keep_best: Whether also to keep the checkpoint with the lowest `val_loss`.
        check: Called from the background before writing, and after an outage. It may raise to abandon the save.
        before_commit: Called from the background when a checkpoint is about to count as complete. It may raise too.

    Example:
        >>> with maxtrn.CheckpointStore("checkpoints") as store:
        ...     if store.steps():
        ...         state = store.restore(state)
        ...     state, metrics = train_step(state, batch)
        ...     store.save(state)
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
        self._keep = keep
        self._keep_best = keep_best
        self._check = check
        self._before_commit = before_commit
        self._saving: tuple[CheckpointWriter, Future[None]] | None = None
        self._newest_step: int | None = None  # Remembered from the first save on, so later ones need no listing.
        self._scores: dict[int, float | None] = {}
        self._is_newest_proven = True

    def steps(self) -> list[int]:
        """Returns the steps that are completely saved, in rising order."""
        return steps.saved_steps(self.directory)

    def save(
        self,
        state: HasStep,
        *,
        val_loss: float | None = None,
        score: float | None = None,
        tokenizer: Tokenizer | None = None,
        metadata: Mapping[str, object] | None = None,
        proven: bool = True,
    ) -> None:
        """Starts to save `state` under its step, after waiting for the save before.

        It returns once the arrays are copied to the host, so `state` may then be given to the next step.

        Args:
            state: A `TrainState`.
            val_loss: The validation loss, by which `keep_best` chooses.
            score: Takes the place of `val_loss` in that choice. Lower is better.
            tokenizer: A tokenizer to store with the weights.
            metadata: JSON values to add to `metadata.json`.
            proven: Whether the weights are known to work. If not, the checkpoint before this one is kept until
                `confirm()` or the next save, whatever `keep` is.

        Raises:
            InputError: If the folder already has this step or a later one.
            TrainingError: If this save, or the one before, cannot be written.
        """
        from maxtrn.checkpoint.writing import CheckpointWriter  # Orbax is slow to import, and reading does without it.

        step = int(state.step)
        arrays = named_arrays(state)
        self.wait()
        with self._reporting_failure():
            newest = self._prepare_folder() if self._newest_step is None else self._newest_step
        if step <= newest:
            raise InputError(f"{self.directory} already has step {newest}. Restore it, or save to another folder.")
        record = {
            **(metadata or {}),
            "format_version": FORMAT_VERSION,
            "maxtrn": __version__,
            "step": step,
            "id": uuid.uuid4().hex,
            **_describe_scores(val_loss, score),
            "arrays": {name: describe(array) for name, array in arrays.items()},
        }
        files = {}
        if tokenizer:
            definition = tokenizer.definition
            record["tokenizer"] = _describe_tokenizer(tokenizer, definition)
            if definition is not None:
                files[steps.TOKENIZER] = json.dumps(definition)
        files[steps.METADATA] = _metadata_text(record)

        writer = CheckpointWriter(self.directory / str(step), files, self._check, self._before_commit)
        with self._reporting_failure():
            writer.start(by_item(arrays))
        self._scores[step] = _describe_scores(val_loss, score)["score"]
        self._newest_step = step
        self._is_newest_proven = proven
        self._saving = (writer, _in_background(lambda: self._finish(writer)))

    def confirm(self) -> None:
        """Marks the newest checkpoint as proven, so that the one before it may go. It does not wait for the save."""
        if self._is_newest_proven:
            return
        self._is_newest_proven = True
        if self._keep > 1:
            return
        if not self._saving:
            self._prune()
            return
        writer, saved = self._saving

        def prune_when_saved() -> None:
            saved.result()
            self._prune()

        self._saving = (writer, _in_background(prune_when_saved))

    def set_aside(self, step: int, fault: str) -> None:
        """Renames the checkpoint of `step` to `STEP.FAULT`, so that the one before it is the newest again."""
        self.close()
        if processes.is_first():
            with self._reporting_failure():
                self._check()
                steps.set_aside(self.directory / str(step), fault)
                self._link_best(self.steps())

    def amend(
        self, step: int, *, val_loss: float | None, metadata: Mapping[str, object], score: float | None = None
    ) -> None:
        """Adds to a checkpoint's metadata what became known after it was saved, such as its validation loss."""
        self.wait()
        self._scores[step] = _describe_scores(val_loss, score)["score"]
        if not processes.is_first():
            return
        with self._reporting_failure():
            found = Checkpoint(self.directory / str(step))
        text = _metadata_text({**found.raw_metadata, **metadata, **_describe_scores(val_loss, score)})
        path = found.path / steps.METADATA
        with self._reporting_failure():
            self._before_commit()
            self._check()
            if isinstance(path, Path):
                write_text(path, text)
            else:
                path.write_bytes(text.encode())
            self._link_best(self.steps())

    def restore(self, like: Tree, step: int | None = None) -> Tree:
        """Returns a saved state.

        Args:
            like: A state, or a tree of `jax.ShapeDtypeStruct`, with the shapes and shardings that the result will
                have. Its mesh need not be the one that saved.
            step: The checkpoint to read. The default is the newest.
        """
        self.wait()
        return Checkpoint.find(self.directory if step is None else self.directory / str(step)).restore(like)

    def wait(self) -> None:
        """Returns once the last save is complete. If that failed, it raises `TrainingError`."""
        if not self._saving:
            return
        writer, finished = self._saving
        try:
            finished.exception()  # Waits, and raises nothing of the save's.
        except KeyboardInterrupt as interrupt:
            writer.abandon(interrupt)
            raise
        finally:
            self._saving = None
        with self._reporting_failure():
            finished.result()

    def raise_if_failed(self) -> None:
        """Raises `TrainingError` if the last save has failed. It does not wait for one that is under way."""
        if self._saving and self._saving[1].done() and self._saving[1].exception():
            self.wait()

    def close(self) -> None:
        """Waits for the last save. The store can be used again afterwards."""
        try:
            self.wait()
        finally:
            self._newest_step = None
            self._scores = {}
            self._is_newest_proven = True  # It is no longer this store's to confirm.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _prepare_folder(self) -> int:
        """Clears unfinished saves, and returns the newest step or -1. A store that only reads never does this."""
        if processes.is_first():
            self._check()
            steps.remove_unfinished(self.directory)
        return max(self.steps(), default=-1)

    def _finish(self, writer: "CheckpointWriter") -> None:
        try:
            writer.wait()
        except BaseException:
            if processes.is_first() and isinstance(self.directory, Path):
                steps.remove_unfinished(self.directory)  # This gives a full disk its space back.
            raise
        self._prune()

    def _prune(self) -> None:
        if processes.is_first():
            try:
                self._remove_old()
            except (OSError, MaxtrnError) as error:
                log.warning(f"Could not remove an old checkpoint from {self.directory}: {error}")

    def _remove_old(self) -> None:
        saved = self.steps()
        kept = saved[-self._keep :]
        best_step = self._link_best(saved)
        fallback = [] if self._is_newest_proven else saved[-2:]
        for step in saved:
            path = self.directory / str(step)
            if step in (*kept, *fallback, best_step) or steps.is_protected(path):
                continue
            if self._keep_best and step not in self._scores:  # Its metadata is damaged, and it may be the best.
                log.warning(f"{path} is damaged, so it is set aside as {steps.set_aside(path).name}.")
            else:
                steps.remove(path)

    def _link_best(self, saved: list[int]) -> int | None:
        """Points `best` at the best of the steps `saved`, and returns that step. Without `keep_best` there is none."""
        best_step = self._best_of(saved) if self._keep_best else None
        steps.link_best(self.directory, best_step)
        return best_step

    def _best_of(self, saved: list[int]) -> int | None:
        for step in set(saved) - self._scores.keys():
            with contextlib.suppress(DamageError):
                self._scores[step] = Checkpoint(self.directory / str(step)).metadata["score"]
        scored = [(score, step) for step, score in self._scores.items() if step in saved and score is not None]
        return min(scored)[1] if scored else None

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Raises any failure as a `TrainingError`. An `InputError` would imply that all the processes had met it."""
        try:
            yield
        except (OSError, MaxtrnError, chunks.CorruptError) as error:
            self._newest_step = None
            reason = str(getattr(error, "strerror", None) or error).rstrip(".")
            message = f"Could not save a checkpoint in {self.directory}: {reason}. Earlier checkpoints are intact."
            if not isinstance(error, MaxtrnError):
                message += " Make room or restore access, and run the command again."
            error_class = PeerError if isinstance(error, PeerError) else TrainingError
            raise error_class(message) from error


def _in_background(work: Callable[[], None]) -> Future[None]:
    thread = ThreadPoolExecutor(1)
    done = thread.submit(work)
    thread.shutdown(wait=False)
    return done


def _describe_scores(val_loss: float | None, score: float | None) -> dict[str, float | None]:
    return {"val_loss": finite(val_loss), "score": finite(val_loss if score is None else score)}


def _describe_tokenizer(tokenizer: Tokenizer, definition: Mapping[str, object] | None) -> StoredTokenizer:
    conventions = tokenizer.conventions
    stored: StoredTokenizer = {
        "kind": "bytes" if definition is None else "subword",
        "bos": tokenizer.bos,
        "eos": tokenizer.eos,
        "conventions": {
            "config": conventions.config,
            "generation": conventions.generation,
            "published": conventions.published,
        },
    }
    if definition is not None:
        stored["digest"] = fingerprint(definition)
    return stored


def _metadata_text(record: Mapping[str, object]) -> str:
    """Returns `record` as JSON, with lists in place of arrays, and with its digest."""
    try:
        plain = json.loads(json.dumps(record, default=lambda value: value.tolist()))
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"A checkpoint's metadata and callbacks' state must be JSON values or arrays: {error}."
        ) from None
    return json.dumps({**plain, "digest": digest_of(plain)})
