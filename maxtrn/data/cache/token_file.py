"""One entry of the token cache.

Its content is, in order: the tokens; zeros up to a multiple of 8 bytes; the index at which each document starts, as
int64; any facts; a JSON footer; and the footer's length, as uint64. Numbers are little-endian. The file holds that
content with the checksums that `blocks.py` describes.

The facts are what the draw of validation data needs to know. They do not depend on the tokenizer, except for `start`.
"""

import dataclasses
import functools
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from maxtrn.data.cache.blocks import BlockReader, BlockWriter, Damaged
from maxtrn.data.disk import Bytes, DiskArray, SortedArray
from maxtrn.data.streams import Chunk

FORMAT_VERSION = 2
_STARTS_AT_ONCE = 128  # So few mostly lie under one checksum.
_STARTS_IN_MEMORY = 512  # Of running text. A corpus may have very many files.
_CHECKED_AT_ONCE = 2**20  # Bytes.
# For each piece of running text: a hash of it, its size in bytes or else in ids, and the token at which it starts.
PIECE_FACTS = np.dtype([("hash", "<u8"), ("size", "<u8"), ("start", "<u8")])
# For each example: a hash of its prompt, and one of its whole row.
EXAMPLE_FACTS = np.dtype([("prompt", "<u8"), ("hash", "<u8")])


class Written(NamedTuple):
    """Tokens on their way into an entry, with the facts about them."""

    chunk: Chunk
    facts: np.ndarray = np.zeros(0, np.uint8)


def stable_hash(content: bytes) -> int:
    """Returns 64 bits that are the same on every machine. The draw of stored runs relies on them."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


@dataclasses.dataclass
class Footer:
    """What is known of an entry, apart from its tokens. The code that tokenises an input fills it in as it goes.

    Attributes:
        blank_rows: The count of documents that were skipped because they had no text.
        largest_id: The largest id, if the input gave its ids as numbers. It is 0 for text.
        largest_id_at: Where that id was, as in ", line 7".
        digest: A hash of the tokens and the starts. Equal text gives an equal digest, whatever file it came from.
        holds_ids: Whether the input gave its ids as numbers.
        has_context: Whether any of those ids has `NOT_LEARNED` added.
        fact_bytes: The size of the facts.
        rows: The count of rows that gave examples. A dialogue may give several.
        truncated: The count of examples that were cut to fit a row.
        longest: The tokens in the longest example, before any cut.
        overlong: The count of examples that do not fit in a row, and the line of the first.
        labels: The classes that the examples' numbers stand for.
        read_as: Of dialogues, the columns and the template that were used, in words.
        templated: The count of dialogues that went through a chat template.
        extended: The count of those that need the template with its gaps filled.
        joined: The count of plain prompts that were joined to their replies with no template.
        dropped: For each reason that dialogues were left out, their count and the line of the first.
        remarks: The same for each thing that was done to a part of a dialogue, or each label such as N/A.
        unread: The columns and keys that were left unread, as metadata or because `data.fields` says so.
        columns: Of prompts, the columns that are kept for the rewards.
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
    holds_ids: bool = False
    has_context: bool = False
    fact_bytes: int = 0
    rows: int = 0
    longest: int = 0
    overlong: tuple[int, str] = (0, "")
    extended: int = 0
    joined: int = 0
    remarks: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    unread: list[str] = dataclasses.field(default_factory=list)
    columns: list[str] = dataclasses.field(default_factory=list)

    def note_length(self, tokens: int, seq_len: int, line: str) -> bool:
        """Records an example of `tokens` tokens, and returns whether it is too long for a row of `seq_len`."""
        self.longest = max(self.longest, tokens)
        if tokens > seq_len:
            self.overlong = (self.overlong[0] + 1, self.overlong[1] or line)
        return tokens > seq_len

    @property
    def facts_offset(self) -> int:
        return self.starts_offset + 8 * self.documents

    @property
    def starts_offset(self) -> int:
        """The byte of the file at which the documents' starts begin."""
        token_bytes = self.tokens * np.dtype(self.dtype).itemsize
        return (token_bytes + 7) // 8 * 8


def write_tokens(file: BinaryIO, path: Path, chunks: Iterable[Written], footer: Footer) -> None:
    """Writes `chunks`, which all have one dtype, and then `footer` with its sizes and digest filled in.

    `file` is to become the entry `path`.
    """
    blocks = BlockWriter(file, path)
    tokens_digest = hashlib.sha256()
    starts_digest = hashlib.sha256()
    # The starts and the facts wait on disk, so that memory does not grow with the number of documents.
    spooled = functools.partial(tempfile.SpooledTemporaryFile, 2**22, dir=str(path.parent))
    with spooled() as all_starts, spooled() as all_facts:
        for chunk, facts in chunks:
            footer.fact_bytes += all_facts.write(facts.tobytes())
            starts = chunk.starts + footer.tokens
            blocks.write(chunk.tokens.tobytes())
            tokens_digest.update(chunk.tokens.data)
            all_starts.write(starts.tobytes())
            starts_digest.update(starts.data)
            footer.dtype = chunk.tokens.dtype.str
            footer.tokens += len(chunk.tokens)
            footer.documents += len(starts)
        blocks.write(bytes(footer.starts_offset - footer.tokens * np.dtype(footer.dtype).itemsize))
        for waiting in (all_starts, all_facts):
            waiting.seek(0)
            shutil.copyfileobj(waiting, blocks)
    footer.digest = tokens_digest.hexdigest()[:16] + starts_digest.hexdigest()[:16]
    encoded = json.dumps(dataclasses.asdict(footer)).encode()
    blocks.write(encoded + len(encoded).to_bytes(8, "little"))
    blocks.finish()


def read_footer(blocks: BlockReader) -> Footer:
    """Returns the footer of an entry. Raises `Damaged` if the entry is not whole."""
    end = blocks.size - 8
    length = int.from_bytes(blocks.read(end, 8), "little")
    # In an entry that was cut between two blocks, the last 8 bytes are any number. So look before reading so much.
    if blocks.read(end - length, 11) != b'{"version":':
        raise Damaged
    try:
        footer = Footer(**json.loads(blocks.read(end - length, length)))
    except (ValueError, TypeError):
        raise Damaged from None
    if footer.facts_offset + footer.fact_bytes != end - length:
        raise Damaged
    return footer


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFile:
    """A `Stream` of the tokens in the entry `path`. `name` is that of the input that they came from.

    `content` reads the entry, and gives only bytes that have passed their checksums.
    """

    path: Path
    footer: Footer
    name: str
    content: Bytes | None = dataclasses.field(default=None, kw_only=True)

    def __len__(self) -> int:
        return self.footer.tokens

    def read(self, start: int, stop: int) -> Chunk:
        tokens, starts = self._arrays
        if self.footer.documents > _STARTS_IN_MEMORY:
            return Chunk(tokens.read(start, stop), starts.between(start, stop)[1] - start)
        first, last = self._bounds[:-1].searchsorted((start, stop)).tolist()
        return Chunk(tokens.read(start, stop), self._bounds[first:last] - start)

    def document_bytes(self, index: int) -> bytes:
        """Returns the tokens of one document, as they are stored."""
        tokens = self._arrays[0]
        width = tokens.dtype.itemsize
        start = self._bounds.item(index)
        return tokens.file.read(start * width, (self._bounds.item(index + 1) - start) * width)

    def lengths(self) -> np.ndarray:
        """Returns the count of tokens in each document."""
        return np.diff(self._bounds)

    def facts(self, dtype: np.dtype) -> DiskArray:
        """Returns the facts, which are `PIECE_FACTS` or `EXAMPLE_FACTS`."""
        file = self._arrays[0].file
        return DiskArray(file, dtype, self.footer.facts_offset, self.footer.fact_bytes // dtype.itemsize)

    def verify(self) -> None:
        """Reads the whole entry, so that any damage is mended now and not during a run."""
        if self.content is None:
            return
        size = self.footer.facts_offset + self.footer.fact_bytes
        for offset in range(0, size, _CHECKED_AT_ONCE):
            self.content.read(offset, min(_CHECKED_AT_ONCE, size - offset))

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        """The start of each document, and then the end of the last."""
        return np.append(self._arrays[1].numbers.read(0, self.footer.documents), self.footer.tokens)

    @functools.cached_property
    def _arrays(self) -> tuple[DiskArray, SortedArray]:
        footer = self.footer
        file = self.content
        assert file is not None, "A file that is read in place has only `read`."
        starts = DiskArray(file, np.dtype("<i8"), footer.starts_offset, footer.documents)
        return DiskArray(file, np.dtype(footer.dtype), 0, footer.tokens), SortedArray(starts, _STARTS_AT_ONCE)
