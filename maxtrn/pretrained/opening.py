"""What a MODEL argument stands for."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import LoraConfig
from maxtrn.errors import InputError
from maxtrn.models.tuned import REFERENCE
from maxtrn.pretrained import peft
from maxtrn.pretrained.adapted import AdaptedModel
from maxtrn.pretrained.foreign import model as foreign
from maxtrn.pretrained.foreign.described import Described, of_file
from maxtrn.pretrained.foreign.megatron import TRACKER
from maxtrn.pretrained.foreign.ranks import Found
from maxtrn.pretrained.hugging_face import HuggingFaceModel
from maxtrn.pretrained.shards import INDEX, SINGLE
from maxtrn.pretrained.source import Index, Job, ModelSource
from maxtrn.storage import buckets, hub, s3
from maxtrn.storage.s3 import Url, mirror
from maxtrn.tokenizers.tokenizer import Tokenizer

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

    def digests(self) -> list[str]:
        """A save has a random id, which its copies share. One of format 1 is known by its files."""
        if known := self._checkpoint.metadata.get("id"):
            return [known]
        folder = self._checkpoint.path / "model"
        folder = folder if isinstance(folder, Path) else mirror.fetch_folder(folder, folder.walk(), bool)
        self.files = [path for path in folder.rglob("d/*") if path.is_file()]
        return super().digests()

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


@mirror.naming_urls()
def open_model(model: Name, base: Name | None = None, model_config: Name | Described | None = None) -> ModelSource:
    """A run or one of its checkpoints, a Hugging Face or PEFT folder, a hub name, or another program's checkpoint.

    `base` replaces the model that an adapter names as its own. `model_config` describes a checkpoint that holds no
    shape: it is a Hugging Face `config.json`, or a CONFIG.
    """
    found = _locate(model)
    described = model_config
    if described is not None and not isinstance(described, Described):
        described = of_file(buckets.described_copy(os.fspath(described), "--model-config"))

    def open_base(named: Any = None) -> ModelSource:
        try:
            if not (base or (named and isinstance(named, str))):
                raise InputError("it names none.")
            place = _locate(base or named)
            if isinstance(place, Found):
                source = _open_foreign(place, described, _no_base)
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
        return _open_foreign(found, described, open_base)
    if not isinstance(found, Checkpoint) and _is_adapter(found[0]):
        return peft.read_adapter(*found, open_base)
    if described and not described.is_recipe:
        raise InputError(f"{model} holds its own shape. Leave out --model-config.")
    return of_checkpoint(found, base) if isinstance(found, Checkpoint) else HuggingFaceModel(*found)


def _open_foreign(found: Found, described: Described | None, open_base: Callable[[], ModelSource]) -> ModelSource:
    source = foreign.open_foreign(found, described, open_base)
    source.name, source.location = mirror.as_urls(source.name), mirror.as_urls(source.location)
    return source


def _no_base() -> ModelSource:
    raise InputError("it is an adapter too.")


def _is_adapter(folder: Path) -> bool:
    """Some carry their base's config as well."""
    return (folder / peft.CONFIG).exists() and not any((folder / name).exists() for name in (SINGLE, INDEX))


def _locate(model: Name) -> Checkpoint | Found | tuple[Path, str | None]:
    """A checkpoint, or a folder with its name on the Hub if it is from there."""
    name = os.fspath(model)
    if isinstance(path := s3.place(name, "MODEL"), Url):
        return _locate_in_bucket(path)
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


def _locate_in_bucket(url: Url) -> Checkpoint | Found | tuple[Path, str | None]:
    """Our checkpoints are read where they lie. Other programs' files are mapped into memory, and so are copied."""
    names = [entry.url.name for entry in url.walk(deep=False)]
    if any(name.endswith(".safetensors") for name in names):
        return buckets.description(url), str(url)
    if checkpoint := Checkpoint.at(url):
        return checkpoint
    if url.is_file():
        return _locate(mirror.fetch_file(url, "MODEL"))
    entries = url.walk()
    paths = {entry: entry.url.relative_to(url) for entry in entries}
    if "metrics.jsonl" in names or not any(path.endswith((".pt", ".ckpt", ".distcp")) for path in paths.values()):
        problem = "holds no checkpoint, and no safetensors files" if entries else "does not exist"
        raise InputError(f"{url} {problem}. {_FORMS}")
    # Of a Megatron job's iterations, only the one that its tracker names is read.
    latest = (url / TRACKER).read_text(errors="replace").strip() if TRACKER in names else ""
    read = f"iter_{latest:0>7}/" if latest else "iter_"
    wanted = {entry for entry, path in paths.items() if path.startswith(read) or not path.startswith("iter_")}
    return _locate(mirror.fetch_folder(url, entries, wanted.__contains__))
