"""Tokenising each input once."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from maxtrn.data.cache.token_file import FORMAT_VERSION, Footer, Run, TokenFile, read_footer, write_tokens
from maxtrn.data.formats.records import Piece, check_text
from maxtrn.data.sources import Source
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage.files import fingerprint, make_folder, replacing
from maxtrn.tokenizers.tokenizer import Tokenizer

_BATCH_CHARS, _BATCH_PIECES = 2**19, 4096


@contextlib.contextmanager
def building(path: Path, is_ready: Callable[[], object]) -> Iterator[BinaryIO | None]:
    """The file in which to build `path`, or None if it is ready, perhaps after a wait for another process."""
    if is_ready():
        yield None
        return
    make_folder(path.parent, "data.cache_dir")
    try:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
        with lock, contextlib.nullcontext() if is_ready() else replacing(path, locked=True) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot write to the token cache {path.parent}: {error.strerror}. Set data.cache_dir to another folder."
        ) from None


def cached_tokens(source: Source, tokenizer: Tokenizer, folder: Path, announce: str | None) -> TokenFile:
    """The tokens of `source`. If they must be made first, the line `announce` is logged."""
    key = source.identify(), tokenizer.fingerprint
    return cached(source, key, lambda notes: _tokenise(source, tokenizer, notes), folder, announce)


def cached(
    source: Source, key: tuple[Any, ...], make: Callable[[Footer], Iterator[Run]], folder: Path, announce: str | None
) -> TokenFile:
    """The entry that `make` gives for `source`, under a `key` of all that it depends on."""
    path = folder / f"{fingerprint(FORMAT_VERSION, *key)}.tokens"
    with building(path, lambda: read_footer(path)) as file:
        if file:
            if announce:
                log.info(announce)
            notes = Footer()
            write_tokens(file, make(notes), notes)
    footer = read_footer(path)
    assert footer is not None
    if not footer.tokens and not source.may_be_empty:
        raise InputError(f"{source.name} is empty: it holds no text. Replace it, or leave it out.")
    return TokenFile(path, footer, source.name)


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _documents(source: Source, notes: Footer) -> Iterator[Piece]:
    """The pieces of `source` without its blank documents, checked to be all text or all ids."""
    first, kind = True, None
    for piece in source.read():
        is_text = isinstance(piece.content, str)
        if first and piece.last and not len(str(piece.content).strip() if is_text else piece.content):
            notes.blank_rows += 1
            continue
        if kind not in (None, is_text):
            raise InputError(f"{piece.where}: text and token ids are mixed in one input. Keep them in separate ones.")
        first, kind = piece.last, is_text
        yield piece


def _tokenise(source: Source, tokenizer: Tokenizer, notes: Footer) -> Iterator[Run]:
    """Text is framed as the tokenizer frames it; ids are stored as given."""
    bos, eos = np.array([tokenizer.bos]), np.array([tokenizer.eos] * tokenizer.ends_documents, int)
    first = True
    for batch in filter(None, _batches(_documents(source, notes))):
        firsts = [first, *(piece.last for piece in batch[:-1])]
        first = batch[-1].last
        if is_text := isinstance(batch[0].content, str):
            texts = zip(map(check_text, batch), firsts, strict=True)
            encoded = tokenizer.encode([text if starts else tokenizer.continuing(text) for text, starts in texts])
        else:
            encoded = [np.asarray(piece.content) for piece in batch]
        arrays, starts, length = [], [], 0
        for piece, ids, is_first in zip(batch, encoded, firsts, strict=True):
            if is_first:
                starts.append(length)
            if not is_text and ids.max() > notes.largest_id:
                notes.largest_id, notes.largest_id_at = int(ids.max()), piece.where.removeprefix(source.name)
            framed = [bos] * (is_text and is_first) + [ids] + [eos] * (is_text and piece.last)
            arrays += framed
            length += sum(map(len, framed))
        dtype = "<u2" if is_text and tokenizer.size <= 2**16 else "<u4"
        yield Run(np.concatenate(arrays, dtype=dtype, casting="unsafe"), np.array(starts, "<i8"))
