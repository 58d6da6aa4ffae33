"""The files of a Megatron-LM checkpoint: one for each rank in the legacy format, or chunks in `torch_dist`."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path

from maxtrn.errors import InputError, listing
from maxtrn.pretrained.foreign import ranks, views
from maxtrn.pretrained.foreign.nxd import virtual_stages
from maxtrn.pretrained.foreign.ranks import ForeignCheckpoint, Rank, Tensors, whole_number
from maxtrn.pretrained.foreign.torch_files import (
    INERT,
    attributes,
    damaged,
    deferred,
    read_size,
    read_torch,
    reading,
    stamp,
)
from maxtrn.pretrained.source import MEGATRON_TRACKER, JobPosition
from maxtrn.storage.files import JsonValue, read_optional_json
from maxtrn.storage.pickles import read_pickle
from maxtrn.storage.text_files import open_text

LEGACY_FILE = "model_optim_rng.pt"
_COMMON = "common_state/shard_0_1"
_Place = tuple[Path, tuple[int, int]]  # A file, and where one archive in it starts and ends.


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


def _found(path: Path, tensors: Tensors, files: list[Path], common: Mapping[str, JsonValue]) -> ForeignCheckpoint:
    args = attributes(common.get("args"))
    version = common.get("checkpoint_version", 3)
    if type(version) not in (int, float) or version < 2:
        raise InputError(f"{path} has a checkpoint_version below 2. Load it with Megatron-LM and save it again.")
    step = whole_number(common.get("iteration"))
    samples = whole_number(args.get("consumed_train_samples"))
    job = JobPosition(0, 0) if path.name == "release" else None if step is None else JobPosition(step, samples)
    return ForeignCheckpoint(path, "Megatron-LM", tensors, files, job, args)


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
    return _found(path, ranks.gather(path, states, local_layers=True), sorted(shards.values()), common)


def _read_distributed(path: Path) -> ForeignCheckpoint:
    index = path / ".metadata"
    if lacking := [name for name in (index.name, "metadata.json") if not (path / name).exists()]:
        raise InputError(
            f"{path} is unfinished: it has no {lacking[0]}, which is written last. Copy that, or use an earlier one."
        )
    if (backend := read_optional_json(path / "metadata.json").get("sharded_backend")) != "torch_dist":
        raise InputError(f"{path} is in the format {listing([backend])}. Save it with --ckpt-format torch_dist.")
    with reading(index):
        tensors, ends, common_at = _read_index(index, stamp(index))
    for file, end in ends.items():
        with reading(file):
            if (size := file.stat().st_size) < end:
                raise damaged(file, f"it has {size:,} bytes of {end:,}")
    if common_at and not (path / "common.pt").exists():
        common = next(iter(saved), None) if isinstance(saved := read_torch(*common_at), list) else None
    else:
        common = read_torch(path / "common.pt")
    return _found(path, tensors, sorted(ends), attributes(common))


@functools.lru_cache(2)
def _read_index(path: Path, _: object) -> tuple[Tensors, dict[Path, int], _Place | None]:
    """Returns the weights; the least size of each file that holds any; and where the arguments are, if they are
    embedded.
    """
    metadata = attributes(read_pickle(path.read_bytes(), str(path), INERT))
    stored = {}
    for key, value in metadata["storage_data"].items():
        name = attributes(key)["fqn"]
        corner = attributes(key).get("offset")
        stored[name, None if corner is None else read_size(corner)] = attributes(value)
    if len({(info["relative_path"], info["offset"]) for info in stored.values()}) < len(stored):
        raise damaged(path, "two chunks are in one place")
    ends: dict[Path, int] = {}

    def place(name: str, corner: tuple[int, ...] | None) -> _Place:
        info = stored[name, corner]
        file = path.with_name(info["relative_path"])
        (start, length) = read_size((info["offset"], info["length"]))
        ends[file] = max(start + length, ends.get(file, 0))
        return file, (start, start + length)

    tensors: Tensors = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if re.search(rf"{ranks.NOT_WEIGHTS}|^(chained_\d+\.)?optimizer\.", name) or "chunks" not in attributes(entry):
            continue
        shape = read_size(attributes(entry)["size"])
        chunks = {
            read_size(one["offsets"]): read_size(one["sizes"]) for one in map(attributes, attributes(entry)["chunks"])
        }
        if len(shape) > 5 or not all(shape) or not views.is_tiled(shape, chunks):
            raise damaged(path, f"its chunks do not make up {name}")
        if any(math.prod(sizes) > stored[name, corner]["length"] for corner, sizes in chunks.items()):
            raise damaged(path, f"a chunk of {name} is larger than its data")
        pieces = [deferred(sizes, *place(name, corner)) for corner, sizes in chunks.items()]
        whole = {name: views.mosaic(shape, list(chunks), pieces)}
        for stacked in (r"\blayers\.(?!\d)", r"\.experts\.experts\.(?!\d)"):
            if re.search(stacked, name):
                if any(view.shape[0] > len(chunks) * 4096 for view in whole.values()):
                    raise damaged(path, f"{name} has too many layers")
                whole = {
                    re.sub(stacked, rf"\g<0>{at}.", outer, count=1): one
                    for outer, view in whole.items()
                    for at, one in enumerate(views.unstacked(view))
                }
        tensors |= {key.replace(".experts.experts.", ".experts."): [view] for key, view in whole.items()}
    return tensors, ends, place(_COMMON, None) if (_COMMON, None) in stored else None
