"""One entry of the token cache.

The file holds, in order: the tokens; zeros up to a multiple of 8 bytes; the index at which each document starts, as
int64; a JSON footer; and the footer's length, as uint64. Numbers are little-endian.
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
from typing import BinaryIO

import numpy as np

from maxtrn.data.disk import DiskArray, File, SortedArray
from maxtrn.data.streams import Chunk

FORMAT_VERSION = 1


@dataclasses.dataclass
class Footer:
    """What is known of an entry, apart from its tokens. The code that tokenises an input fills it in as it goes.

    Attributes:
        blank_rows: The count of documents that were skipped because they had no text.
        largest_id: The largest id, if the input gave its ids as numbers. It is 0 for text.
        largest_id_at: Where that id was, as in ", line 7".
        digest: A hash of the tokens and the starts. Equal text gives an equal digest, whatever file it came from.
        truncated: The count of examples that were cut to fit a row.
        labels: The classes that the examples' numbers stand for.
        read_as: Of dialogues, the columns and the template that were used, in words.
        templated: The count of dialogues that went through a chat template.
        dropped: For each reason that dialogues were left out, their count and the line of the first.
    """

    version: int = FORMAT_VERSION
    dtype: str = "<u2"
    tokens: int = 0
    documents: int = 0
    blank_rows: int = 0
    largest_id: int = 0
    largest_id_at: str = ""
    digest: str = ""
    truncated: int = 0
    labels: list[str] = dataclasses.field(default_factory=list)
    read_as: str = ""
    templated: int = 0
    dropped: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    @property
    def starts_offset(self) -> int:
        """The byte of the file at which the documents' starts begin."""
        token_bytes = self.tokens * np.dtype(self.dtype).itemsize
        return (token_bytes + 7) // 8 * 8


def write_tokens(file: BinaryIO, chunks: Iterable[Chunk], footer: Footer) -> None:
    """Writes `chunks`, which all have one dtype, and then `footer` with its sizes and digest filled in."""
    tokens_digest = hashlib.sha256()
    starts_digest = hashlib.sha256()
    # The starts wait on disk, so that memory does not grow with the number of documents.
    with tempfile.SpooledTemporaryFile(2**22) as all_starts:
        for chunk in chunks:
            starts = chunk.starts + footer.tokens
            file.write(chunk.tokens.tobytes())
            tokens_digest.update(chunk.tokens.data)
            all_starts.write(starts.tobytes())
            starts_digest.update(starts.data)
            footer.dtype = chunk.tokens.dtype.str
            footer.tokens += len(chunk.tokens)
            footer.documents += len(starts)
        file.write(bytes(footer.starts_offset - file.tell()))
        all_starts.seek(0)
        shutil.copyfileobj(all_starts, file)
    footer.digest = tokens_digest.hexdigest()[:16] + starts_digest.hexdigest()[:16]
    encoded = json.dumps(dataclasses.asdict(footer)).encode()
    file.write(encoded + len(encoded).to_bytes(8, "little"))


def read_footer(path: Path) -> Footer | None:
    """Returns the footer of the entry `path`, or None if the file is missing or not whole."""
    try:
        with path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(8), "little")
            file.seek(end - length)
            footer = Footer(**json.loads(file.read(length)))
    except (OSError, ValueError, TypeError):
        return None
    return footer if footer.starts_offset + 8 * footer.documents == end - length else None


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFile:
    """A `Stream` of the tokens in the entry `path`. `name` is that of the input that they came from."""

    path: Path
    footer: Footer
    name: str

    def __len__(self) -> int:
        return self.footer.tokens

    def read(self, start: int, stop: int) -> Chunk:
        tokens, starts = self._arrays
        return Chunk(tokens.read(start, stop), starts.between(start, stop)[1] - start)

    def document(self, index: int) -> np.ndarray:
        """Returns the tokens of one document."""
        tokens, starts = self._arrays
        bounds = [*starts.numbers.read(index, index + 2).tolist(), tokens.count]
        return tokens.read(bounds[0], bounds[1])

    def lengths(self) -> np.ndarray:
        """Returns the count of tokens in each document."""
        _, starts = self._arrays
        return np.diff(starts.numbers.read(0, self.footer.documents), append=self.footer.tokens)

    @functools.cached_property
    def _arrays(self) -> tuple[DiskArray, SortedArray]:
        footer = self.footer
        file = File(self.path)
        starts = DiskArray(file, np.dtype("<i8"), footer.starts_offset, footer.documents)
        return DiskArray(file, np.dtype(footer.dtype), 0, footer.tokens), SortedArray(starts)
