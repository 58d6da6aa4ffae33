"""A folder of checkpoints: saved in the background, atomically, and thinned as they age."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from maxtrn.checkpoint import saved
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError, TrainingError
from maxtrn.files import finite
from maxtrn.version import __version__


class CheckpointStore:
    """Keeps the newest `keep` checkpoints and, with `keep_best`, the one with the lowest `val_loss`.

    One process may save to a folder at a time. Use it in a `with` block, or call `close()`.
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int = 2, keep_best: bool = True) -> None:
        if keep < 1:
            raise InputError(f"keep must be at least 1, not {keep}.")
        self.directory = Path(directory).expanduser().absolute()
        self._keep, self._keep_best = keep, keep_best
        self._manager: Any = None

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
        items = {item: ocp.args.StandardSave(group) for item, group in saved.by_item(arrays).items()}
        if tokenizer:
            kind = "bytes" if tokenizer.definition is None else "subword"
            record["tokenizer"] = {"kind": kind, "bos": tokenizer.bos, "eos": tokenizer.eos}
            if tokenizer.definition is not None:
                items["tokenizer"] = ocp.args.JsonSave(tokenizer.definition)
        items["metadata"] = ocp.args.JsonSave(finite(record))
        score = val_loss if val_loss is not None and math.isfinite(val_loss) else None
        with self._reporting():
            self._open().save(step, args=ocp.args.Composite(**items), metrics={"val_loss": score}, force=True)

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
            manager, self._manager = self._manager, None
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

            logging.getLogger("absl").addFilter(_is_error)
            options = ocp.CheckpointManagerOptions(
                preservation_policy=_NewestAndBest(self._keep, self._keep_best),
                best_fn=lambda metrics: 0,  # Orbax stores the metrics only when this is set.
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

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise TrainingError(
                f"Could not save a checkpoint in {self.directory}: {str(error)[:300]}. Earlier checkpoints are "
                "intact. Make room or restore access, and run the command again."
            ) from error


class _NewestAndBest:
    """An Orbax preservation policy. Orbax's own `BestN` cannot pass over checkpoints with no score."""

    def __init__(self, keep: int, keep_best: bool) -> None:
        self._keep, self._keep_best = keep, keep_best

    def should_preserve(self, checkpoints: Any, *, context: Any) -> list[bool]:
        kept = sorted(info.step for info in checkpoints)[-self._keep :]
        scores = [((info.metrics or {}).get("val_loss"), info.step) for info in checkpoints]
        if self._keep_best and (scores := [pair for pair in scores if pair[0] is not None]):
            kept.append(min(scores)[1])
        return [info.step in kept for info in checkpoints]


def _is_error(record: logging.LogRecord) -> bool:
    """Orbax warns of what is routine here, such as the remains of an interrupted save."""
    return "orbax" not in record.pathname or record.levelno >= logging.ERROR
