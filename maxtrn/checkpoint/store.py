"""A folder of checkpoints: saved in the background, atomically, and thinned as they age."""

import contextlib
import dataclasses
import json
import logging
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax

from maxtrn.checkpoint import saved
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError, TrainingError
from maxtrn.files import finite, write_text
from maxtrn.hardware import processes
from maxtrn.version import __version__

_CHUNK_BYTES = 2**23


class CheckpointStore:
    """Keeps the newest `keep` checkpoints and, with `keep_best`, the one with the lowest `val_loss`.

    One job may save to a folder at a time, with all its processes making the same calls.
    Use it in a `with` block, or call `close()`.
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int = 2, keep_best: bool = True) -> None:
        if keep < 1:
            raise InputError(f"keep must be at least 1, not {keep}.")
        self.directory = Path(directory).expanduser().absolute()
        self._keep, self._keep_best = keep, keep_best
        self._manager: Any = None
        self._scores: dict[int, float | None] = {}

    def steps(self) -> list[int]:
        """The steps that are completely saved."""
        return saved.saved_steps(self.directory)

    def save(
        self,
        state: Any,
        *,
        val_loss: float | None = None,
        tokenizer: Tokenizer | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Start saving a `TrainState` under its step. It may be donated as soon as this returns."""
        import orbax.checkpoint as ocp

        step, arrays = int(state.step), saved.named_arrays(state)
        self.wait()
        if (steps := self.steps()) and step <= steps[-1]:
            raise InputError(f"{self.directory} already has step {steps[-1]}. Restore it, or save to another folder.")
        record = {**(metadata or {}), "format_version": saved.FORMAT_VERSION, "maxtrn": __version__, "step": step}
        record["arrays"] = {name: saved.describe(array) for name, array in arrays.items()}
        items = {
            item: ocp.args.StandardSave(group, {name: _chunking(array) for name, array in group.items()})
            for item, group in saved.by_item(arrays).items()
        }
        if tokenizer:
            kind = "bytes" if tokenizer.definition is None else "subword"
            record["tokenizer"] = {"kind": kind, "bos": tokenizer.bos, "eos": tokenizer.eos}
            record["tokenizer"]["conventions"] = dataclasses.asdict(tokenizer.conventions)
            if tokenizer.definition is not None:
                items["tokenizer"] = ocp.args.JsonSave(tokenizer.definition)
        items["metadata"] = ocp.args.JsonSave(_plain({**record, "val_loss": finite(val_loss)}))
        self._scores[step] = finite(val_loss)
        with self._reporting():
            self._open().save(step, args=ocp.args.Composite(**items), force=True)

    def amend(self, step: int, *, val_loss: float | None, metadata: Mapping[str, Any]) -> None:
        """Add to a checkpoint what was learnt after it was saved, such as its score."""
        self.wait()
        self._scores[step] = finite(val_loss)
        if processes.is_first():
            found = Checkpoint(self.directory / str(step))
            record = _plain({**found.metadata, **metadata, "val_loss": finite(val_loss)})
            with self._reporting():
                write_text(found.path / saved.METADATA, json.dumps(record))

    def restore(self, like: Any, step: int | None = None) -> Any:
        """The state at `step`, by default the newest, sharded as `like` is."""
        self.wait()
        return Checkpoint.find(self.directory if step is None else self.directory / str(step)).restore(like)

    def wait(self) -> None:
        """Return once the last save is on disk."""
        if self._manager:
            with self._reporting():
                self._manager.wait_until_finished()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            manager, self._manager, self._scores = self._manager, None, {}
            if manager:
                with contextlib.suppress(Exception):  # It raises again what `wait` has just reported.
                    manager.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> Any:
        """Made on the first save, so that a store which only reads changes nothing on disk."""
        if self._manager is None:
            import orbax.checkpoint as ocp

            if jax.default_backend() == "neuron":
                # To share the writing among replicas, Orbax compiles a slice of each array for each of them.
                whole = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
                ocp.type_handlers.register_type_handler(jax.Array, whole, override=True)
            logging.getLogger("absl").addFilter(_is_error)
            options = ocp.CheckpointManagerOptions(
                preservation_policy=types.SimpleNamespace(should_preserve=self._should_preserve),
                cleanup_tmp_directories=True,
            )
            handlers = {
                **{item: ocp.StandardCheckpointHandler() for item in ("model", "optimizer")},
                **{
                    file.parent.name: ocp.JsonCheckpointHandler(file.name) for file in (saved.METADATA, saved.TOKENIZER)
                },
            }
            self._manager = ocp.CheckpointManager(self.directory, options=options, item_handlers=handlers)
        return self._manager

    def _should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        """An Orbax preservation policy. Its own `BestN` cannot take a score that comes after the save."""
        steps = [info.step for info in checkpoints]
        for step in set(steps) - self._scores.keys():
            with contextlib.suppress(InputError):  # A kill can leave an old checkpoint half deleted.
                self._scores[step] = Checkpoint(self.directory / str(step)).metadata.get("val_loss")
        scored = [(score, step) for step in steps if (score := self._scores.get(step)) is not None]
        kept = sorted(steps)[-self._keep :] + ([min(scored)[1]] if scored and self._keep_best else [])
        return [step in kept for step in steps]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise TrainingError(
                f"Could not save a checkpoint in {self.directory}: {str(error)[:300]}. Earlier checkpoints are "
                "intact. Make room or restore access, and run the command again."
            ) from error


def _chunking(array: Any) -> Any:
    """Small chunks, so that one layer can be read without the rest of its stack."""
    import orbax.checkpoint as ocp

    if array.nbytes <= _CHUNK_BYTES:
        return ocp.SaveArgs()
    # Orbax cuts an axis named here all the way down, which would give each row of a table its own chunk.
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if array.ndim > 2 else ())


def _plain(record: dict[str, Any]) -> dict[str, Any]:
    """`record` with lists in place of arrays."""
    try:
        return json.loads(json.dumps(record, default=lambda value: value.tolist()))
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"A checkpoint's metadata and callbacks' state must be JSON values or arrays: {error}."
        ) from None


def _is_error(record: logging.LogRecord) -> bool:
    """Orbax warns of what is routine here, such as the remains of an interrupted save."""
    return "orbax" not in record.pathname or record.levelno >= logging.ERROR
