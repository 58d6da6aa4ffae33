"""One entry of the token cache.

The file holds the tokens; zeros up to a multiple of 8 bytes; the index at which each document
starts, as int64; a JSON footer; and the footer's length, as uint64. Numbers are little-endian.
"""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from maxtrn.data.cache.disk import File, Numbers, Sorted

FORMAT_VERSION = 1


class Run(NamedTuple):
    """Consecutive tokens, and the indexes in them at which documents start."""

    tokens: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, documents: list[np.ndarray]) -> "Run":
        return cls(np.concatenate(documents), np.cumsum([0, *map(len, documents[:-1])], dtype="<i8"))


@dataclasses.dataclass
class Footer:
    version: int = FORMAT_VERSION
    dtype: str = "<u2"
    tokens: int = 0
    documents: int = 0
    blank_rows: int = 0
    largest_id: int = 0
    largest_id_at: str = ""  # As in ", line 7", where the ids were given as numbers.
    digest: str = ""  # Of the tokens and starts: equal text gives an equal digest, whatever its file.
    truncated: int = 0  # Examples that were cut to fit a row.
    labels: list[str] = dataclasses.field(default_factory=list)  # The classes that the examples' numbers stand for.
    # Of dialogues: the columns that were read; how many went through a chat template; and for each reason that
    # rows were left out, their count and the first one's line.
    read_as: str = ""
    templated: int = 0
    dropped: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def starts_at(self) -> int:
        return -(-self.tokens * np.dtype(self.dtype).itemsize // 8) * 8


def write_tokens(file: BinaryIO, runs: Iterable[Run], footer: Footer) -> None:
    """Write `runs`, which all have one dtype, and then `footer` with its sizes filled in."""
    digests = hashlib.sha256(), hashlib.sha256()
    # The starts wait on disk, so that memory does not grow with the number of documents.
    with tempfile.SpooledTemporaryFile(2**22) as waiting:
        for tokens, starts in runs:
            footer.dtype = tokens.dtype.str
            for target, digest, array in zip((file, waiting), digests, (tokens, starts + footer.tokens), strict=True):
                target.write(array.tobytes())
                digest.update(array.data)
            footer.tokens += len(tokens)
            footer.documents += len(starts)
        file.write(bytes(footer.starts_at - file.tell()))
        waiting.seek(0)
        shutil.copyfileobj(waiting, file)
    footer.digest = "".join(digest.hexdigest()[:16] for digest in digests)
    encoded = json.dumps(dataclasses.asdict(footer)).encode()
    file.write(encoded + len(encoded).to_bytes(8, "little"))


def read_footer(path: Path) -> Footer | None:
    """The footer, or None if the file is missing or not whole."""
    try:
        with path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(8), "little")
            file.seek(end - length)
            footer = Footer(**json.loads(file.read(length)))
    except (OSError, ValueError, TypeError):
        return None
    return footer if footer.starts_at + 8 * footer.documents == end - length else None


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFile:
    """A whole entry, and the name of the input that it came from."""

    path: Path
    footer: Footer
    name: str

    def __len__(self) -> int:
        return self.footer.tokens

    @functools.cached_property
    def _contents(self) -> tuple[Numbers, Sorted]:
        footer, file = self.footer, File(self.path)
        starts = Numbers(file, np.dtype("<i8"), footer.starts_at, footer.documents)
        return Numbers(file, np.dtype(footer.dtype), 0, footer.tokens), Sorted(starts)

    def read(self, start: int, stop: int) -> Run:
        tokens, starts = self._contents
        return Run(tokens.read(start, stop), starts.between(start, stop)[1] - start)

    def document(self, index: int) -> np.ndarray:
        tokens, starts = self._contents
        ends = [*starts.numbers.read(index, index + 2).tolist(), tokens.count]
        return tokens.read(ends[0], ends[1])

    def lengths(self) -> np.ndarray:
        """Of all the documents."""
        return np.diff(self._contents[1].numbers.read(0, self.footer.documents), append=self.footer.tokens)
