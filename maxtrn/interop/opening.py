"""What a MODEL argument stands for."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import LoraConfig
from maxtrn.data import hub
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError
from maxtrn.interop import peft
from maxtrn.interop.adapted import AdaptedModel
from maxtrn.interop.foreign import model as foreign
from maxtrn.interop.foreign.described import Described, of_file
from maxtrn.interop.foreign.ranks import Found
from maxtrn.interop.hugging_face import HuggingFaceModel
from maxtrn.interop.shards import INDEX, SINGLE
from maxtrn.interop.source import Index, Job, ModelSource
from maxtrn.models.tuned import REFERENCE

Name = str | os.PathLike[str]
_FORMS = (
    "Give a run directory, one of its checkpoints/STEP folders, a Hugging Face folder or a hub name, "
    "or a checkpoint of NxD, NNM or Megatron-LM."
)


class SavedRun(ModelSource):
    """One of maxtrn's own checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if "config" not in checkpoint.metadata:
            raise InputError(f"{checkpoint.path} was not saved by a Trainer. Read it with CheckpointStore.restore.")
        self._checkpoint, self.name = checkpoint, str(checkpoint.path)
        self.location, self.origins = self.name, checkpoint.metadata.get("origins", {})
        self.run = run = checkpoint.metadata["config"]
        self.job = Job(checkpoint.step, checkpoint.metadata.get("progress", {}).get("rows"))
        longest = max(run["model"].get("max_positions") or 0, run["data"]["seq_len"])
        self.settings = {**run["model"], "init_from": None, "max_positions": longest}
        saved = checkpoint.metadata["arrays"]
        stored = {name.partition(".")[2]: name for name in saved if name.startswith(("params.", "frozen."))}
        self._stored = {name: key for name, key in stored.items() if not name.startswith(REFERENCE)}

    @functools.cached_property
    def files(self) -> list[Path]:  # type: ignore[override]
        return [path for path in (self._checkpoint.path / "model").rglob("d/*") if path.is_file()]

    def tokenizer(self) -> Tokenizer:
        return self._checkpoint.tokenizer()

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        saved = self._checkpoint.metadata["arrays"]
        return {name: tuple(json.loads("[" + saved[key].rpartition("[")[2])) for name, key in self._stored.items()}

    def read(self, name: str, index: Index) -> np.ndarray:
        return self._checkpoint.read(self._stored[name], index)


def of_checkpoint(checkpoint: Checkpoint, base: Name | None = None) -> ModelSource:
    run = SavedRun(checkpoint)
    if not (lora := LoraConfig(**checkpoint.metadata["config"].get("lora", {}))).rank:
        return run
    pin = run.origins.get("base")
    adapted = AdaptedModel(
        run, dataclasses.replace(lora, targets=tuple(lora.targets)), lambda: pin and reopen(pin, base, run.name)
    )
    adapted.job = run.job
    return adapted


def reopen(pin: Mapping[str, Any], instead: Name | None, user: str) -> ModelSource:
    """The model that the run `user` was trained with, which is now at `instead` if that is given."""
    name, fix = (
        instead or pin["name"],
        "Restore it, or say where it is now: lora.base=MODEL to train, else --base MODEL.",
    )
    try:
        shape = Described(user, pin["shape"], is_recipe=True) if "shape" in pin else None
        source = open_model(name, model_config=shape)
        is_same = source.pin()["digest"] == pin["digest"]
    except InputError as error:
        raise InputError(
            f"{user} needs its base model, which cannot be read: {str(error).removesuffix(_FORMS)} {fix}"
        ) from None
    if not is_same:
        raise InputError(
            f"The base model {name} has changed: its weights are not those that {user} was trained with. {fix}"
        )
    return source


def open_model(model: Name, base: Name | None = None, model_config: Name | Described | None = None) -> ModelSource:
    """A run or one of its checkpoints, a Hugging Face or PEFT folder, a hub name, or another program's checkpoint.

    `base` replaces the model that an adapter names as its own. `model_config` describes a checkpoint that holds no
    shape: it is a Hugging Face `config.json`, or a CONFIG.
    """
    found = _locate(model)
    described = model_config if model_config is None or isinstance(model_config, Described) else of_file(model_config)

    def open_base(named: Any = None) -> ModelSource:
        try:
            if not (base or (named and isinstance(named, str))):
                raise InputError("it names none.")
            place = _locate(base or named)
            if isinstance(place, Found):
                source = foreign.open_foreign(place, described, _no_base)
            else:
                source = of_checkpoint(place) if isinstance(place, Checkpoint) else HuggingFaceModel(*place)
            if isinstance(source, AdaptedModel):
                raise InputError(f"{source.name} is an adapter too.")
        except InputError as error:
            fix = "Say where it is: lora.base=MODEL to train, else --base MODEL."
            raise InputError(
                f"The base of the adapter {model}: {str(error).removesuffix(_FORMS).strip()} {fix}"
            ) from None
        return source

    if isinstance(found, Found):
        return foreign.open_foreign(found, described, open_base)
    if not isinstance(found, Checkpoint) and _is_adapter(found[0]):
        return peft.read_adapter(*found, open_base)
    if described and not described.is_recipe:
        raise InputError(f"{model} holds its own shape. Leave out --model-config.")
    return of_checkpoint(found, base) if isinstance(found, Checkpoint) else HuggingFaceModel(*found)


def _no_base() -> ModelSource:
    raise InputError("it is an adapter too.")


def _is_adapter(folder: Path) -> bool:
    """Some carry their base's config as well."""
    return (folder / peft.CONFIG).exists() and not any((folder / name).exists() for name in (SINGLE, INDEX))


def _locate(model: Name) -> Checkpoint | Found | tuple[Path, str | None]:
    """A checkpoint, or a folder with its name on the Hub if it is from there."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if isinstance(model, str) and hub.is_name(name):
        return hub.description(name), name
    is_ours = path.is_dir() and (any(path.glob("*.safetensors")) or (path / "metrics.jsonl").exists())
    if not is_ours and (found := foreign.find(path)):
        return found
    if not path.is_dir():
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. {_FORMS}")
    if not any(path.glob("*.safetensors")) and (checkpoint := Checkpoint.at(path)):
        return checkpoint
    is_run = (path / "metrics.jsonl").exists() or (path / "checkpoints").exists()
    if (is_run and not any(path.glob("*.safetensors"))) or not any(path.glob("*config.json")):
        raise InputError(f"{path} holds no checkpoint, and no model's config.json. {_FORMS}")
    return path, None
