"""The files of an NxD checkpoint, and of an NNM one. Both were saved through Lightning, plainly or with xser."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.pretrained.foreign import ranks
from maxtrn.pretrained.foreign.ranks import ForeignCheckpoint, Rank
from maxtrn.pretrained.foreign.torch_files import attributes, read_torch
from maxtrn.storage.files import JsonValue, read_optional_json

_SHARD = re.compile(
    r"(?:dp_rank_00_)?(?:ep_rank_(?P<expert>\d+)_)?tp_rank_(?P<tensor>\d+)_pp_rank_(?P<stage>\d\d)(?:_dp_rank_00)?(?:\.pt)?"
)
_NNM_FOLDER = re.compile(r"[mt]p_rank_(?P<tensor>\d+)(?:_pp_rank_(?P<stage>\d+))?")


def _ranked(folder: Path, pattern: re.Pattern[str]) -> dict[Rank, Path]:
    matches = ((pattern.fullmatch(path.name), path) for path in sorted(folder.glob("*_rank_*")))
    return {Rank(**{k: int(n) for k, n in found.groupdict("0").items()}): path for found, path in matches if found}


def _shards(folder: Path) -> dict[Rank, Path]:
    found = _ranked(folder / "model", _SHARD) or _ranked(folder, _SHARD)
    return {rank: path / "checkpoint.pt" if path.is_dir() else path for rank, path in found.items()}


def _is_unfinished(folder: Path) -> bool:
    return (folder / "checkpoint").is_file() and not (folder / "done").exists()


def find_nxd(path: Path) -> ForeignCheckpoint | None:
    """Returns the checkpoint `path`, or the newest whole one in the folder `path` or in its `checkpoints`."""
    path = path.parent if path.name == "model" and _shards(path.parent) else path
    if not _shards(path) and not (_is_unfinished(path) and (path / "optim").exists()):
        begun = [mark.parent for within in ("", "checkpoints/") for mark in path.glob(f"{within}*/checkpoint")]
        tags = sorted(
            (tag for tag in begun if (tag / "checkpoint").is_file()),
            key=lambda tag: (ranks.step_in(tag.name) or 0, (tag / "checkpoint").stat().st_mtime),
        )
        if not any(map(_shards, tags)):
            return None
        path = next((tag for tag in reversed(tags) if not _is_unfinished(tag)), tags[-1])
        if path != tags[-1]:
            log.warning(f"{tags[-1]} is unfinished, so {path.name} is used.")
    if _is_unfinished(path):
        raise InputError(f"{path} is unfinished: NxD began it, and never wrote its file `done`. Use an earlier one.")
    if not (shards := _shards(path)):
        raise InputError(f"{path} is missing the shards of its model. Copy its folder `model` there.")
    ranks.check_complete(path, shards)
    contents = {rank: attributes(read_torch(file)) for rank, file in shards.items()}
    states = {
        # Other ranks of expert parallelism list the tensors that they share with the first, and do not write them.
        rank: [ranks.read_state(shards[rank], _state(content), "expert_mlps" if rank.expert else "")]
        for rank, content in contents.items()
    }
    tensors = ranks.gather(path, states, local_layers=False)
    extra = path / "user_content.pt"
    job = ranks.lightning_job(read_torch(extra) if extra.exists() else None, path.resolve().name)
    lora = _lora_config(path, _state(contents[Rank()])) if any(".lora_" in name for name in tensors) else {}
    return ForeignCheckpoint(path, "NxD", tensors, ranks.with_tensor_files(shards.values()), job, lora=lora)


def _state(content: Mapping[str, JsonValue]) -> Any:
    return next((content[key] for key in ("model", "state_dict") if key in content), content)


def _lora_config(path: Path, state: Mapping[str, JsonValue]) -> Mapping[str, JsonValue]:
    places = (folder / within for folder in (path, path.resolve().parent) for within in ("", "lora_adapter"))
    files = (read_optional_json(place / "adapter_config.json") for place in places)
    return attributes(state.get("lora_config")) or next(filter(None, files), {})


def virtual_stages(content: Mapping[str, JsonValue], otherwise: str) -> list[Any]:
    """Returns the states in one rank's file."""
    keys = list(itertools.takewhile(content.__contains__, (f"model{turn}" for turn in itertools.count())))
    return [content.get(key) for key in keys or [otherwise]]


def find_nnm(path: Path) -> ForeignCheckpoint | None:
    """Returns the newest checkpoint in the folder `path`, or that of the file `path`, with or without its rank's
    folder.
    """
    name = path.name if path.suffix == ".ckpt" and not path.is_dir() else None
    folder = path.parent if name else path
    folder = folder.parent if name and _NNM_FOLDER.fullmatch(folder.name) else folder
    folders = _ranked(folder, _NNM_FOLDER) or {Rank(): folder}
    names = {file.name for each in folders.values() for file in each.glob("*.ckpt") if file.is_file()}
    if not names or (name and name not in names):
        return None
    if not name:
        name = max(sorted(names), key=lambda name: ranks.step_in(name) or 0)
        if len(names) > 1 and ranks.step_in(name) is None:
            raise InputError(f"{path} holds {listing(sorted(names), 4)}. Name one, as in {path / name}.")
    ranks.check_complete(folder, folders)
    files = {rank: each / name for rank, each in folders.items()}
    contents = {rank: attributes(read_torch(file)) for rank, file in files.items()}
    states = {
        rank: [ranks.read_state(files[rank], state) for state in virtual_stages(content, "state_dict")]
        for rank, content in contents.items()
    }
    job = ranks.lightning_job(contents[Rank()], f"{name} {folder.resolve().name}")
    tensors = ranks.gather(folder, states, local_layers=True)
    return ForeignCheckpoint(folder / name, "NNM", tensors, ranks.with_tensor_files(files.values()), job)
