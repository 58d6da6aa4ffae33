"""The token shards of llm.c and modded-nanogpt, and nanoGPT's, which are the same without a header.

The header is 256 int32, of which the first three are a magic number, a version and the count of tokens.
"""

import dataclasses
import struct
from pathlib import Path

import numpy as np

from maxtrn.data.cache.disk import File, Numbers, damaged
from maxtrn.data.cache.token_file import Run
from maxtrn.errors import InputError
from maxtrn.storage.files import reading

_HEADER_BYTES = 1024
# For each magic number: the version, the type of an id, and the id that opens a document (GPT-2's, Llama 3's).
_KINDS = {20240520: (1, "<u2", 50256), 20240801: (7, "<u4", 128000)}


@dataclasses.dataclass(frozen=True)
class Shard:
    """Nothing but the token `opener` marks a document, and one may go on from the shard before."""

    ids: Numbers
    opener: int

    def __len__(self) -> int:
        return self.ids.count

    def read(self, start: int, stop: int) -> Run:
        tokens = self.ids.read(start, stop)
        return Run(tokens, (tokens == self.opener).nonzero()[0])


def has_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in _KINDS


def open_shard(path: Path) -> Shard:
    file = File(path)
    if not has_header(path):
        if file.size % 2:
            raise damaged(path, "it has no llm.c header, and an odd number of bytes cannot be uint16 ids")
        return Shard(Numbers(file, np.dtype("<u2"), 0, file.size // 2), 50256)
    magic, version, count = struct.unpack_from("<3i", file.read(0, _HEADER_BYTES))
    known, dtype, opener = _KINDS[magic]
    if version != known:
        raise InputError(f"{path} is a token shard of version {version}, and only {known} is known. Make it anew.")
    ids = Numbers(file, np.dtype(dtype), _HEADER_BYTES, count)
    if ids.end != file.size:
        raise damaged(path, f"its header counts {count:,} tokens, which take {ids.end:,} bytes, not {file.size:,}")
    return Shard(ids, opener)
