"""Reads the token shards of llm.c and modded-nanogpt in place, and nanoGPT's, which are the same without a header.

The header is 256 int32, of which the first three are a magic number, a version and the count of tokens.
"""

import dataclasses
import struct
from pathlib import Path

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.disk import DiskArray, File, damaged
from maxtrn.data.streams import Chunk
from maxtrn.errors import InputError
from maxtrn.storage.files import reading

_HEADER_BYTES = 1024
_GPT2_BOS = 50256
_LLAMA3_BOS = 128000
# For each magic number: the version, the dtype of an id, and the id that starts a document.
_VARIANTS = {20240520: (1, "<u2", _GPT2_BOS), 20240801: (7, "<u4", _LLAMA3_BOS)}


@dataclasses.dataclass(frozen=True)
class Shard:
    """A `Stream` in which only the token `bos` marks a document's start. A document may go on into the next shard."""

    ids: DiskArray
    bos: int

    def __len__(self) -> int:
        return self.ids.count

    def read(self, start: int, stop: int) -> Chunk:
        tokens = self.ids.read(start, stop)
        return Chunk(tokens, (tokens == self.bos).nonzero()[0])


def has_header(path: Path) -> bool:
    """Returns whether `path` starts with one of llm.c's magic numbers."""
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in _VARIANTS


def open_ids(path: Path, config: DataConfig) -> Shard:
    file = File(path)
    if not has_header(path):
        if file.size % 2:
            raise damaged(path, "it has no llm.c header, and an odd number of bytes cannot be uint16 ids")
        return Shard(DiskArray(file, np.dtype("<u2"), 0, file.size // 2), _GPT2_BOS)
    magic, version, count = struct.unpack_from("<3i", file.read(0, _HEADER_BYTES))
    known, dtype, bos = _VARIANTS[magic]
    if version != known:
        raise InputError(f"{path} is a token shard of version {version}, and only {known} is known. Make it anew.")
    ids = DiskArray(file, np.dtype(dtype), _HEADER_BYTES, count)
    if ids.end != file.size:
        raise damaged(path, f"its header counts {count:,} tokens, which take {ids.end:,} bytes, not {file.size:,}")
    return Shard(ids, bos)
