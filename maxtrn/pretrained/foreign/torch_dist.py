"""The index of a checkpoint in Megatron's `torch_dist` format, which says where each tensor's chunks lie."""

import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maxtrn.pretrained.foreign import ranks, views
from maxtrn.pretrained.foreign.ranks import Tensors
from maxtrn.pretrained.foreign.torch_files import INERT, attributes, damaged, deferred, read_size, read_torch, stamp
from maxtrn.pretrained.foreign.views import View
from maxtrn.storage.pickles import read_pickle

OPTIMIZER = r"(?:chained_(?P<optimizer>\d+)\.)?optimizer\."  # How the names of its entries start.


class ChunkIndex:
    """A checkpoint's `.metadata`. Its entries are tensors in chunks, and pickled objects.

    Attributes:
        names: The names of all the entries.
        weights: The model's tensors, with one for each layer and each expert.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        metadata = attributes(read_pickle(path.read_bytes(), str(path), INERT))
        self._entries = {name: attributes(entry) for name, entry in metadata["state_dict_metadata"].items()}
        self._stored = {}
        for key, value in metadata["storage_data"].items():
            corner = attributes(key).get("offset")
            self._stored[attributes(key)["fqn"], None if corner is None else read_size(corner)] = attributes(value)
        if len({(info["relative_path"], info["offset"]) for info in self._stored.values()}) < len(self._stored):
            raise damaged(path, "two chunks are in one place")
        self.names = self._entries.keys()
        self.weights: Tensors = {}
        self._weight_names = [
            name
            for name, entry in self._entries.items()
            if "chunks" in entry and not re.search(f"{ranks.NOT_WEIGHTS}|^{OPTIMIZER}", name)
        ]
        for name in self._weight_names:
            self.weights |= {key: [view] for key, view in self.unstacked(name, self.tensor(name)).items()}

    def ends(self, objects: Iterable[str]) -> dict[Path, int]:
        """Returns the least size of each file that holds any of the weights, or one of those `objects`."""
        wanted = {*self._weight_names, *objects}
        ends: dict[Path, int] = {}
        for name, corner in self._stored:
            if name in wanted:
                file, (_, end) = self._place(name, corner)
                ends[file] = max(end, ends.get(file, 0))
        return ends

    def _place(self, name: str, corner: tuple[int, ...] | None) -> tuple[Path, tuple[int, int]]:
        """Returns a file, and where one archive in it starts and ends."""
        info = self._stored[name, corner]
        start, length = read_size((info["offset"], info["length"]))
        return self._path.with_name(info["relative_path"]), (start, start + length)

    def _chunks(self, name: str) -> dict[tuple[int, ...], tuple[int, ...]]:
        chunks = map(attributes, self._entries[name]["chunks"])
        return {read_size(chunk["offsets"]): read_size(chunk["sizes"]) for chunk in chunks}

    def shape(self, name: str) -> tuple[int, ...]:
        return read_size(self._entries[name]["size"])

    def tensor(self, name: str) -> View:
        shape = self.shape(name)
        chunks = self._chunks(name)
        if len(shape) > 5 or not all(shape) or not views.is_tiled(shape, chunks):
            raise damaged(self._path, f"its chunks do not make up {name}")
        if any(math.prod(sizes) > self._stored[name, corner]["length"] for corner, sizes in chunks.items()):
            raise damaged(self._path, f"a chunk of {name} is larger than its data")
        pieces = [deferred(sizes, *self._place(name, corner)) for corner, sizes in chunks.items()]
        return views.mosaic(shape, list(chunks), pieces)

    def pickled(self, name: str) -> Any:
        """Returns the object `name`, which is stored as a list of one."""
        saved = read_torch(*self._place(name, None))
        return next(iter(saved), None) if isinstance(saved, list) else None

    def unstacked(self, name: str, view: View) -> dict[str, View]:
        """Returns each layer's and each expert's part of `view`, which has the shape of the weight `name`."""
        parts = {name: view}
        for stacked in (r"\blayers\.(?!\d)", r"\.experts\.experts\.(?!\d)"):
            if re.search(stacked, name):
                if any(part.shape[0] > len(self._entries[name]["chunks"]) * 4096 for part in parts.values()):
                    raise damaged(self._path, f"{name} has too many layers")
                parts = {
                    re.sub(stacked, rf"\g<0>{at}.", outer, count=1): one
                    for outer, part in parts.items()
                    for at, one in enumerate(views.unstacked(part))
                }
        return {key.replace(".experts.experts.", ".experts."): part for key, part in parts.items()}


def read_index(path: Path) -> ChunkIndex:
    """Returns the index in the file `path`. A checkpoint is opened several times, and parsed once."""
    return _read_index(path, stamp(path))


@functools.lru_cache(2)
def _read_index(path: Path, _: object) -> ChunkIndex:
    return ChunkIndex(path)
