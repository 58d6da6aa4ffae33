"""Tokenises running text for the token cache."""

from collections.abc import Iterator

import numpy as np

from maxtrn.config.schema import DATA_VERSION, DataConfig
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import PIECE_FACTS, Footer, TokenFile, Written, stable_hash
from maxtrn.data.formats.records import NOT_LEARNED, Piece, find_column, mask_columns
from maxtrn.data.sources import Source, cache_folder
from maxtrn.data.streams import Chunk
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer, check_text

# How much goes to the tokenizer at a time. It spreads a batch over the cores.
_BATCH_CHARS = 2**19
_BATCH_PIECES = 4096


def cached_documents(source: Source, tokenizer: Tokenizer, config: DataConfig, announcement: str | None) -> TokenFile:
    """Returns the tokens of `source` from the cache. If they must be made first, `announcement` is logged."""
    key: list[object] = [source.identify(), tokenizer.fingerprint]
    if config.version != 1:
        key += [DATA_VERSION, bool(config.special_tokens)]

    def tokenise(footer: Footer) -> Iterator[Written]:
        encoder = tokenizer.reading_special_tokens() if config.special_tokens else tokenizer
        yield from _tokenise(source, encoder, footer)
        footer.unread = _other_columns(source, config, footer.holds_ids) if source.is_stored else []

    return cached(source, key, tokenise, cache_folder(config), announcement)


def _other_columns(source: Source, config: DataConfig, holds_ids: bool) -> list[str]:
    """Returns the columns of a table's first row that are not read."""
    try:
        names = next(source.read_rows(config.text_field)).names
    except (InputError, StopIteration):  # Its documents are texts or lists of ids, with no columns.
        return []
    read = [find_column(names, config.text_field, source.name), *(mask_columns(names, config) if holds_ids else ())]
    return [str(name) for name in names if name not in read and str(name).strip()][:64]


def piece_facts(piece: Piece) -> tuple[int, int]:
    """Returns a piece's hash and size. A text's size allows for BOS and EOS, so that it never has more tokens."""
    if isinstance(piece.content, str):
        encoded = piece.content.encode(errors="surrogatepass")
        return stable_hash(encoded), len(encoded) + 2
    return stable_hash(piece.content.astype("<u4").tobytes()), len(piece.content)


def _tokenise(source: Source, tokenizer: Tokenizer, footer: Footer) -> Iterator[Written]:
    """Yields the tokens of `source`. Text gets the tokenizer's marks around each document, and ids stay as given."""
    bos = np.array([tokenizer.bos])
    eos = np.array([tokenizer.eos])
    next_is_first = True
    for batch in _batches(nonblank_pieces(source, footer)):
        are_first = [next_is_first, *(piece.last for piece in batch[:-1])]
        next_is_first = batch[-1].last
        is_text = isinstance(batch[0].content, str)
        encoded = _encode(batch, are_first, tokenizer) if is_text else [np.asarray(piece.content) for piece in batch]

        arrays = []
        starts = []
        facts = []
        length = 0
        for piece, ids, is_first in zip(batch, encoded, are_first, strict=True):
            parts = [ids]
            facts.append((*piece_facts(piece), footer.tokens + length))
            if is_first:
                starts.append(length)
            if is_text and is_first:
                parts.insert(0, bos)
            if is_text and piece.last and tokenizer.ends_documents:
                parts.append(eos)
            if not is_text:
                _note_ids(ids, piece.where.removeprefix(source.name), footer)
            arrays += parts
            length += sum(map(len, parts))
        dtype = "<u2" if is_text and tokenizer.size <= 2**16 else "<u4"
        chunk = Chunk(np.concatenate(arrays, dtype=dtype, casting="unsafe"), np.array(starts, "<i8"))
        yield Written(chunk, np.array(facts, PIECE_FACTS))


def _note_ids(ids: np.ndarray, line: str, footer: Footer) -> None:
    footer.holds_ids = True
    largest = int(ids.max())
    if largest >= NOT_LEARNED:
        footer.has_context = True
        largest = int((ids % NOT_LEARNED).max())
    if largest > footer.largest_id:
        footer.largest_id = largest
        footer.largest_id_at = line


def _encode(pieces: list[Piece], are_first: list[bool], tokenizer: Tokenizer) -> list[np.ndarray]:
    texts = []
    for piece, is_first in zip(pieces, are_first, strict=True):
        text = check_text(str(piece.content), piece.where)
        texts.append(text if is_first else tokenizer.continuation(text))
    return tokenizer.encode(texts)


def nonblank_pieces(source: Source, footer: Footer) -> Iterator[Piece]:
    """Yields the pieces of `source` without its blank documents, and checks that they are all text or all ids."""
    is_first = True
    was_text = None
    for piece in source.read_documents():
        content = piece.content
        is_text = isinstance(content, str)
        is_blank = not content.strip() if isinstance(content, str) else not len(content)
        if is_first and piece.last and is_blank:
            footer.blank_rows += 1
            continue
        if was_text not in (None, is_text):
            raise InputError(f"{piece.where}: text and token ids are mixed in one input. Keep them in separate ones.")
        is_first = piece.last
        was_text = is_text
        yield piece


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
