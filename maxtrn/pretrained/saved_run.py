"""One of maxtrn's own checkpoints, as a model to read."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from maxtrn.checkpoint import steps
from maxtrn.checkpoint.held import find_held, original_or_held
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import LoraConfig
from maxtrn.data.row_length import longest_row
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.models.tuned import REFERENCE
from maxtrn.pretrained.records import LONGEST_EXAMPLE, SCORING_KEYS, scoring_settings, with_scoring
from maxtrn.pretrained.source import Index, JobPosition, ModelSource, Pin
from maxtrn.storage import s3
from maxtrn.storage.s3 import mirror
from maxtrn.tokenizers.tokenizer import Tokenizer


class SavedRun(ModelSource):
    """The model in a checkpoint that a `Trainer` saved. A reference model's copy of the weights is left out.

    Attributes:
        lora: The run's `lora.*` settings.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        metadata = checkpoint.metadata
        if "config" not in metadata:
            raise InputError(f"{checkpoint.path} was not saved by a Trainer. Read it with CheckpointStore.restore.")
        config = metadata["config"]
        self._checkpoint = checkpoint
        self.name = str(checkpoint.path)
        self.location = self.name
        self.origins = {role: _as_it_is_now(pin, checkpoint) for role, pin in metadata.get("origins", {}).items()}
        self.run = config
        self.job = JobPosition(checkpoint.step, metadata["progress"]["rows"] if "progress" in metadata else None)
        lora = LoraConfig(**config["lora"])
        self.lora = dataclasses.replace(lora, targets=tuple(lora.targets))
        longest = max(config["model"]["max_positions"] or 0, config["data"]["seq_len"])
        self.settings = {**config["model"], "init_from": None, "add_tokens": (), "max_positions": longest}
        keys = {key.partition(".")[2]: key for key in metadata["arrays"] if key.startswith(("params.", "frozen."))}
        self._keys = {name: key for name, key in keys.items() if not name.startswith(REFERENCE)}

    def digests(self) -> list[str]:
        """Returns the checkpoint's random id, which its copies share. One of format 1 is known by its files."""
        if checkpoint_id := self._checkpoint.metadata["id"]:
            return [checkpoint_id]
        folder = self._checkpoint.path / "model"
        folder = folder if isinstance(folder, Path) else mirror.fetch_folder(folder, folder.walk(), lambda entry: True)
        self.files = [path for path in folder.rglob("d/*") if path.is_file()]
        return super().digests()

    def tokenizer(self) -> Tokenizer:
        """Returns the run's tokenizer, with the scoring settings of the model that it began with, or else its own."""
        tokenizer = self._checkpoint.tokenizer()
        config = self._checkpoint.metadata["config"]
        if config["model"]["init_from"]:
            return with_scoring(tokenizer, scoring_settings(tokenizer, config["model"]["max_positions"]))
        own = {key: config["data"][key] for key in SCORING_KEYS}
        return with_scoring(tokenizer, own | {LONGEST_EXAMPLE: longest_row(self.shape, tokenizer, is_from_run=True)})

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        described = self._checkpoint.metadata["arrays"]  # As in "float32[2, 4]".
        return {name: tuple(json.loads("[" + described[key].rpartition("[")[2])) for name, key in self._keys.items()}

    def read(self, name: str, index: Index) -> np.ndarray:
        return self._checkpoint.read(self._keys[name], index)


def _as_it_is_now(pin: Pin, checkpoint: Checkpoint) -> Pin:
    """Returns `pin`, which names the run's own copy of the model if the original is gone."""
    held = find_held(checkpoint.path, pin["digest"])
    return {**pin, "name": original_or_held(pin["name"], held)} if held else pin


def protected(source: ModelSource | None) -> contextlib.AbstractContextManager[None]:
    """Keeps `source` from being pruned during the block, if it is a checkpoint and its storage has locks."""
    return steps.protected(s3.place(source.location)) if source and source.run else contextlib.nullcontext()


def log_step(source: ModelSource) -> None:
    """Logs the step at which `source` was saved, if it is a checkpoint. A run directory holds several."""
    if source.job:
        log.info(f"Opened step {source.job.step}: {source.name}")
