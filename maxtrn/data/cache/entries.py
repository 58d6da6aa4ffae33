"""Finds an input's entry in the token cache, or makes it. Only one process makes it, and the others wait."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import filelock

from maxtrn.data.cache.token_file import FORMAT_VERSION, Footer, TokenFile, Written, read_footer, write_tokens
from maxtrn.data.sources import Source
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage.files import JsonValue, fingerprint, make_folder, replacing


@contextlib.contextmanager
def building(path: Path, is_ready: Callable[[], object]) -> Iterator[BinaryIO | None]:
    """Yields the file in which to build `path`, or None if it is ready, perhaps after a wait for another process."""
    if is_ready():
        yield None
        return
    make_folder(path.parent, "data.cache_dir")
    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if is_ready():
                yield None
                return
            with replacing(path, locked=True) as file:
                yield file
    except OSError as error:
        raise InputError(
            f"Cannot write to the token cache {path.parent}: {error.strerror}. Set data.cache_dir to another folder."
        ) from None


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
        tokenise: Yields the tokens, and notes in the footer what it meets. It is called only if there is no entry yet.
        folder: The token cache.
        announcement: A line to log if the entry has to be made.
    """
    path = folder / f"{fingerprint(FORMAT_VERSION, *key)}.tokens"
    with building(path, lambda: read_footer(path)) as file:
        if file:
            if announcement:
                log.info(announcement)
            new_footer = Footer()
            write_tokens(file, tokenise(new_footer), new_footer)
    footer = read_footer(path)
    assert footer is not None
    if not footer.tokens and not source.may_be_empty:
        raise InputError(f"{source.name} is empty: it holds no text. Replace it, or leave it out.")
    return TokenFile(path, footer, source.name)
