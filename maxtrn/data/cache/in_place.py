"""Lets another tool's file of token ids stand in for an entry of the token cache. It is read where it lies."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from maxtrn.data.cache.token_file import Footer, TokenFile
from maxtrn.data.disk import sample_ranges
from maxtrn.data.formats.token_shards import Shard
from maxtrn.data.streams import Chunk, Stream
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer

# A file of more tokens is identified by its length and a sample, so that a file of any size opens at once.
_READ_ALL_UP_TO = 2**23


@dataclasses.dataclass(frozen=True, eq=False)
class InPlaceFile(TokenFile):
    """The ids of `stream`, checked as they are read.

    The footer's digest and largest id are those of a sample, and it has no count of documents.
    """

    stream: Stream
    vocab_size: int

    def read(self, start: int, stop: int) -> Chunk:
        tokens, starts = self.stream.read(start, min(stop, self.footer.tokens))
        _check_ids(tokens, self.name, start, self.vocab_size)
        return Chunk(tokens.astype("<i4"), starts)


def open_in_place(stream: Stream, name: str, tokenizer: Tokenizer, vocab_size: int) -> InPlaceFile:
    """Returns the ids of the input `name` as a token file, with a digest by which a resumed run will know them."""
    if not len(stream):
        raise InputError(f"{name} is empty: it holds no tokens. Replace it, or leave it out.")
    # `bytes` is the default tokenizer. Beside a vocabulary of another size, it means that there is none.
    has_tokenizer = tokenizer.definition is not None or vocab_size == tokenizer.size
    if isinstance(stream, Shard) and has_tokenizer:
        stream = dataclasses.replace(stream, bos=tokenizer.bos)
    # An id past the tokenizer's last marks the file's text as unknown, so that no bits per byte are reported.
    footer = Footer(tokens=len(stream), largest_id=0 if has_tokenizer else tokenizer.size)
    digest = hashlib.sha256(str(len(stream)).encode())
    file = InPlaceFile(Path(name), footer, name, stream, vocab_size)
    for start, stop in sample_ranges(len(stream), _READ_ALL_UP_TO):
        tokens, starts = file.read(start, stop)
        digest.update(tokens.tobytes() + starts.astype("<i8").tobytes())
        footer.largest_id = max(footer.largest_id, int(tokens.max()))
    footer.digest = digest.hexdigest()[:32]
    return file


def beyond_vocabulary(where: str, token: int, vocab_size: int) -> InputError:
    """Returns the error for a token id that the model has no embedding for."""
    return InputError(
        f"{where}: the token id {token} is beyond the vocabulary of {vocab_size}. "
        "Set data.tokenizer to the one that made the ids, or raise model.vocab_size."
    )


def _check_ids(tokens: np.ndarray, name: str, start: int, vocab_size: int) -> None:
    """Refuses ids that are not in the vocabulary, which an embedding would take without complaint.

    `tokens` are those of the input `name` from `start` on.
    """
    if not len(tokens):
        return
    kind = tokens.dtype.kind
    # Every row comes here. On short arrays, `argmax` is quicker than `max`.
    if kind != "f" and tokens.item(tokens.argmax()) < vocab_size and (kind == "u" or tokens.item(tokens.argmin()) >= 0):
        return
    with np.errstate(invalid="ignore"):
        is_wrong = (tokens < 0) | (tokens >= 2**31)
        if kind == "f":
            is_wrong |= tokens != np.rint(tokens)
    if is_wrong.any():
        index = int(is_wrong.argmax())
        raise InputError(f"{name}, token {start + index:,}: {tokens[index]} is no token id. Copy the file again.")
    largest = int(tokens.max())
    if largest >= vocab_size:
        raise beyond_vocabulary(f"{name}, token {start + int(tokens.argmax()):,}", largest, vocab_size)
