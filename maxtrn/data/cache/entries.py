"""Finds an input's entry in the token cache, makes it, or makes it again when it turns out to be damaged.

Only one process or thread makes an entry, and the others wait.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock

from maxtrn.data.cache.blocks import BlockReader, Damaged
from maxtrn.data.cache.token_file import FORMAT_VERSION, Footer, TokenFile, Written, read_footer, write_tokens
from maxtrn.data.sources import Source
from maxtrn.data.streams import DataChangedError
from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import JsonValue, fingerprint, replacing

_Found = TypeVar("_Found")
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def find_or_build(path: Path, find: Callable[[], _Found | None], build: Callable[[BinaryIO], object]) -> _Found:
    """Returns what `find` makes of the cache's file `path`.

    If that is None, the file is missing or damaged. `build` then writes it anew, unless another process does so first.
    """
    if (found := find()) is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if (found := find()) is not None:
                return found
            with replacing(path, locked=True) as file:
                build(file)
            found = find()
    except OSError as error:
        problem = f"Cannot write to the token cache {path.parent}: {error.strerror}."
        if error.errno in _DISK_IS_FULL:
            raise TrainingError(f"{problem} Free some space, or set data.cache_dir to another disk.") from None
        raise InputError(f"{problem} Set data.cache_dir to another folder.") from None
    if found is None:
        raise TrainingError(f"{path} was damaged as soon as it was written. Set data.cache_dir to another disk.")
    return found


def cached(
    source: Source,
    key: Sequence[JsonValue],
    tokenise: Callable[[Footer], Iterator[Written]],
    folder: Path,
    announcement: str | None,
) -> TokenFile:
    """Returns the entry of `source` in the cache `folder`.

    Args:
        source: The input.
        key: Everything that the entry's content depends on.
        tokenise: Yields the tokens, and notes in the footer what it meets. It is called if there is no entry yet, and
            at any later time if the entry is found to be damaged.
        folder: The token cache.
        announcement: A line to log if the entry has to be made.
    """
    path = folder / f"{fingerprint(FORMAT_VERSION, *key)}.tokens"

    def build(file: BinaryIO) -> None:
        # Nothing vouches for the facts or the footer of version 1. It is left alone, as an older run may be reading it.
        unchecked = folder / f"{fingerprint(1, *key)}.tokens"
        if os.path.exists(path):
            log.warning(f"The token cache's entry for {source.name} is damaged, so it is made again.")
        if announcement and os.path.exists(unchecked):
            log.info(f"Making the entry for {source.name} again, with checksums. {unchecked} is no longer used.")
        elif announcement:
            log.info(announcement)
        footer = Footer()
        with source.unchanged():
            write_tokens(file, path, tokenise(footer), footer)

    entry = _Entry(path, source.name, build)
    if not entry.footer.tokens and not source.may_be_empty:
        raise InputError(f"{source.name} is empty: it holds no text. Replace it, or leave it out.")
    return TokenFile(path, entry.footer, source.name, content=entry)


class _Entry:
    """The content of the entry `path`, which `build` makes from the input `name`. A read that meets damage mends it."""

    def __init__(self, path: Path, name: str, build: Callable[[BinaryIO], None]) -> None:
        self.path = path
        self._name = name
        self._build = build
        self._blocks, self.footer = find_or_build(path, self._open, build)

    def read(self, offset: int, size: int) -> bytes:
        try:
            return self._blocks.read(offset, size)
        except Damaged:
            pass
        try:
            return find_or_build(self.path, lambda: self._read_anew(offset, size), self._build)
        except InputError as error:  # The input was sound when the work began.
            raise TrainingError(f"The token cache's entry for {self._name} is damaged or gone. {error}") from None

    def _open(self) -> tuple[BlockReader, Footer] | None:
        try:
            blocks = BlockReader(self.path)
            return blocks, read_footer(blocks)
        except Damaged:
            return None

    def _read_anew(self, offset: int, size: int) -> bytes | None:
        """Reads from the file that is at the path now, which another reader may have mended. None means damage."""
        if (opened := self._open()) is None:
            return None
        blocks, footer = opened
        if (footer.digest, footer.fact_bytes) != (self.footer.digest, self.footer.fact_bytes):
            raise DataChangedError(
                f"{self._name} gave other tokens when its entry in the token cache was made again. "
                "Restore the data and the tokenizer that the work began with."
            )
        try:
            content = blocks.read(offset, size)
        except Damaged:
            return None
        self._blocks = blocks
        return content
