"""What a MODEL argument stands for."""

import functools
import json
import os
from pathlib import Path

import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.data import hub
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError
from maxtrn.interop.hugging_face import HuggingFaceModel
from maxtrn.interop.source import Index, ModelSource

_FORMS = "Give a run directory, one of its checkpoints/STEP folders, a Hugging Face folder or a hub name."


class SavedRun(ModelSource):
    """One of maxtrn's own checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if "config" not in checkpoint.metadata:
            raise InputError(f"{checkpoint.path} was not saved by a Trainer. Read it with CheckpointStore.restore.")
        self._checkpoint, self.name = checkpoint, str(checkpoint.path)
        self.run = run = checkpoint.metadata["config"]
        longest = max(run["model"].get("max_positions") or 0, run["data"]["seq_len"])
        self.settings = {**run["model"], "init_from": None, "max_positions": longest}
        saved = checkpoint.metadata["arrays"]
        self._stored = {name.partition(".")[2]: name for name in saved if name.startswith(("params.", "frozen."))}

    def tokenizer(self) -> Tokenizer:
        return self._checkpoint.tokenizer()

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        saved = self._checkpoint.metadata["arrays"]
        return {name: tuple(json.loads("[" + saved[key].rpartition("[")[2])) for name, key in self._stored.items()}

    def read(self, name: str, index: Index) -> np.ndarray:
        return self._checkpoint.read(self._stored[name], index)


def open_model(model: str | os.PathLike[str]) -> ModelSource:
    """A run directory's newest checkpoint, one checkpoint, a Hugging Face folder, or a hub name."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if isinstance(model, str) and hub.is_name(name):
        return HuggingFaceModel(hub.description(name), name)
    if not path.is_dir():
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. {_FORMS}")
    if not any(path.glob("*.safetensors")) and (checkpoint := Checkpoint.at(path)):
        return SavedRun(checkpoint)
    is_run = (path / "metrics.jsonl").exists() or (path / "checkpoints").exists()
    if (is_run and not any(path.glob("*.safetensors"))) or not any(path.glob("*config.json")):
        raise InputError(f"{path} holds no checkpoint, and no model's config.json. {_FORMS}")
    return HuggingFaceModel(path)
