"""Another tool's token file, read where it lies, as if it were an entry of the token cache."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from maxtrn.data.cache.disk import spots
from maxtrn.data.cache.token_file import Footer, Run, TokenFile
from maxtrn.data.cache.token_stream import Stream
from maxtrn.data.formats.token_shards import Shard
from maxtrn.data.sources import Source
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer

_READ_WHOLE = 2**23  # Tokens. A longer file is known by its length and a sample, so that any size opens at once.


def beyond_vocabulary(where: str, token: object, vocab_size: int) -> InputError:
    return InputError(
        f"{where}: the token id {token} is beyond the vocabulary of {vocab_size}. "
        "Set data.tokenizer to the one that made the ids, or raise model.vocab_size."
    )


def _check_ids(tokens: np.ndarray, name: str, start: int, vocab_size: int) -> None:
    """`tokens` are those from `start` on. An embedding would take a bad one without complaint."""
    kind = tokens.dtype.kind
    if not len(tokens) or (
        kind != "f" and tokens.item(tokens.argmax()) < vocab_size and (kind == "u" or tokens.item(tokens.argmin()) >= 0)
    ):
        return
    with np.errstate(invalid="ignore"):
        wrong = (tokens < 0) | (tokens >= 2**31) | (tokens != np.rint(tokens) if kind == "f" else False)
    if wrong.any():
        at = int(wrong.argmax())
        raise InputError(f"{name}, token {start + at:,}: {tokens[at]} is no token id. Copy the file again.")
    if (largest := int(tokens.max())) >= vocab_size:
        raise beyond_vocabulary(f"{name}, token {start + int(tokens.argmax()):,}", largest, vocab_size)


@dataclasses.dataclass(frozen=True, eq=False)
class PlacedFile(TokenFile):
    """Its footer's digest and largest id are those of a sample, and it has no count of documents."""

    stored: Stream
    vocab_size: int

    def read(self, start: int, stop: int) -> Run:
        tokens, starts = self.stored.read(start, min(stop, self.footer.tokens))
        _check_ids(tokens, self.name, start, self.vocab_size)
        return Run(tokens.astype("<i4"), starts)


def in_place(stored: Stream, source: Source, tokenizer: Tokenizer, vocab_size: int) -> PlacedFile:
    if not len(stored):
        raise InputError(f"{source.name} is empty: it holds no tokens. Replace it, or leave it out.")
    # `bytes` is the default. Beside a vocabulary of another size it stands for no tokenizer at all.
    is_known = tokenizer.definition is not None or vocab_size == tokenizer.size
    if isinstance(stored, Shard) and is_known:
        stored = dataclasses.replace(stored, opener=tokenizer.bos)
    # An id past the tokenizer's last marks a file as no known text, which has no bits per byte.
    footer = Footer(tokens=len(stored), largest_id=0 if is_known else tokenizer.size)
    digest = hashlib.sha256(str(len(stored)).encode())
    file = PlacedFile(Path(source.name), footer, source.name, stored, vocab_size)
    for start, stop in spots(len(stored), _READ_WHOLE):
        tokens, starts = file.read(start, stop)
        digest.update(tokens.tobytes() + starts.astype("<i8").tobytes())
        footer.largest_id = max(footer.largest_id, int(tokens.max()))
    footer.digest = digest.hexdigest()[:32]
    return file
