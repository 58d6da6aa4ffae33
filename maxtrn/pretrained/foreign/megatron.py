"""The files of a Megatron-LM checkpoint: one for each rank in the legacy format, or chunks in `torch_dist`."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from maxtrn.errors import InputError, listing
from maxtrn.pretrained.foreign import megatron_adam, ranks
from maxtrn.pretrained.foreign.nxd import virtual_stages
from maxtrn.pretrained.foreign.ranks import AdamState, ForeignCheckpoint, Rank, Tensors, whole_number
from maxtrn.pretrained.foreign.torch_dist import read_index
from maxtrn.pretrained.foreign.torch_files import attributes, damaged, read_torch, reading
from maxtrn.pretrained.source import MEGATRON_TRACKER, JobPosition
from maxtrn.storage.files import JsonValue, read_optional_json
from maxtrn.storage.text_files import open_text

LEGACY_FILE = "model_optim_rng.pt"
_COMMON = "common_state/shard_0_1"


def find_megatron(path: Path) -> ForeignCheckpoint | None:
    """Returns the checkpoint `path`, or the one that its tracker file names."""
    if (tracker := path / MEGATRON_TRACKER).exists():
        with open_text(tracker, "utf-8") as file:
            latest = file.read(100).strip()
        if not re.fullmatch(r"[0-9]+|release", latest):
            raise InputError(f"{tracker} holds {latest!r}, not an iteration or `release`. Correct it.")
        path = path / (latest if latest == "release" else f"iter_{int(latest):07}")
    elif iterations := sorted(path.glob("iter_[0-9]*")):
        raise InputError(
            f"{path} has no {MEGATRON_TRACKER}, so its checkpoint may be unfinished. "
            f"If not, name it, as in {iterations[-1]}."
        )
    if any(path.glob("*.distcp")) or (path / ".metadata").exists():
        return _read_distributed(path)
    if any(path.glob(f"mp_rank_*/{LEGACY_FILE}")):
        return _read_legacy(path)
    if tracker.exists():
        raise InputError(f"{tracker} names {path.name}, whose files are missing. Copy them, or name another iteration.")
    return None


def _found(
    path: Path, tensors: Tensors, files: list[Path], common: Mapping[str, JsonValue], read_adam: Callable[[], AdamState]
) -> ForeignCheckpoint:
    args = attributes(common.get("args"))
    version = common.get("checkpoint_version", 3)
    if type(version) not in (int, float) or version < 2:
        raise InputError(f"{path} has a checkpoint_version below 2. Load it with Megatron-LM and save it again.")
    step = whole_number(common.get("iteration"))
    samples = whole_number(args.get("consumed_train_samples"))
    job = JobPosition(0, 0) if path.name == "release" else None if step is None else JobPosition(step, samples)
    adam = functools.partial(megatron_adam.read_or_explain, args, read_adam)
    return ForeignCheckpoint(path, "Megatron-LM", tensors, files, job, args, read_adam=adam)


def _read_legacy(path: Path) -> ForeignCheckpoint:
    named = ((re.fullmatch(r"mp_rank_(\d+(?:_\d+){0,2})", folder.name), folder) for folder in path.glob("mp_rank_*"))
    files = {tuple(map(int, found[1].split("_"))): folder / LEGACY_FILE for found, folder in named if found}
    if not files:
        raise InputError(f"{path} has no folder named as mp_rank_00 is. Give the folders their names back.")
    common = attributes(read_torch(files[min(files)]))
    args = attributes(common.get("args"))
    sizes = [whole_number(args.get(f"{kind}_model_parallel_size")) or 1 for kind in ("tensor", "pipeline", "expert")]
    # A folder's name leaves out the stage if there is only one.
    skips = sizes[1] == 1 and sizes[2] > 1
    shards = {Rank(at[0], 0, at[-1]) if skips and len(at) == 2 else Rank(*at): file for at, file in files.items()}
    ranks.check_complete(path, shards, sizes)
    contents = {rank: attributes(read_torch(file)) for rank, file in shards.items()}
    if len({whole_number(content.get("iteration")) for content in contents.values()}) > 1:
        raise InputError(f"The shards of {path} are of different iterations. Check that they belong together.")
    states = {
        rank: [ranks.read_state(shards[rank], state) for state in virtual_stages(content, "model")]
        for rank, content in contents.items()
    }
    optimizers = {rank: content.get("optimizer") for rank, content in contents.items()}
    read_adam = functools.partial(megatron_adam.read_legacy, path, shards, optimizers, states)
    return _found(path, ranks.gather(path, states, local_layers=True), sorted(shards.values()), common, read_adam)


def _read_distributed(path: Path) -> ForeignCheckpoint:
    index = path / ".metadata"
    if lacking := [name for name in (index.name, "metadata.json") if not (path / name).exists()]:
        raise InputError(
            f"{path} is unfinished: it has no {lacking[0]}, which is written last. Copy that, or use an earlier one."
        )
    if (backend := read_optional_json(path / "metadata.json").get("sharded_backend")) != "torch_dist":
        raise InputError(f"{path} is in the format {listing([backend])}. Save it with --ckpt-format torch_dist.")
    with reading(index):
        chunks = read_index(index)
        ends = chunks.ends([_COMMON])
    for file, end in ends.items():
        with reading(file):
            if (size := file.stat().st_size) < end:
                raise damaged(file, f"it has {size:,} bytes of {end:,}")
    if _COMMON in chunks.names and not (path / "common.pt").exists():
        with reading(index):
            common = attributes(chunks.pickled(_COMMON))
    else:
        common = attributes(read_torch(path / "common.pt"))
    return _found(path, chunks.weights, sorted(ends), common, lambda: megatron_adam.read_distributed(chunks, common))
