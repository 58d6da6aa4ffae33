"""Inputs, each of which is read in place or becomes one entry of the token cache."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from maxtrn.config.schema import DataConfig
from maxtrn.data.cache.token_stream import Stream
from maxtrn.data.discovery import find_files
from maxtrn.data.formats.arrow import open_ids
from maxtrn.data.formats.megatron import IndexedTokens
from maxtrn.data.formats.readers import file_rows, format_of, memory_rows, read_file, read_rows
from maxtrn.data.formats.records import NoTextColumn, Piece, Row, Wanted
from maxtrn.data.formats.token_shards import open_shard
from maxtrn.errors import InputError
from maxtrn.registry import SOURCES
from maxtrn.storage import s3
from maxtrn.storage.files import cache_home, fingerprint, reading, write_text
from maxtrn.storage.s3 import mirror

_REMEMBER_FROM = 2**24  # Bytes. Smaller files are quicker to hash than to keep track of.


@dataclasses.dataclass(frozen=True)
class Source:
    """Documents that can be read more than once."""

    name: str
    read: Callable[[], Iterator[Piece]]
    rows: Callable[[Wanted], Iterator[Row]]  # The same input with all its columns.
    identify: Callable[[], str]  # A digest that changes whenever the documents may have.
    path: Path | None = None
    may_be_empty: bool = False
    stored: Callable[[], Stream | None] = lambda: None  # Its token ids, if they can be read where they lie.


def cache_folder(config: DataConfig) -> Path:
    if s3.is_url(config.cache_dir):
        raise InputError(f"data.cache_dir={config.cache_dir} is a URL. Give a folder on a local or mounted disk.")
    return Path(config.cache_dir).expanduser() if config.cache_dir else cache_home() / "tokens"


def find_sources(name: str, setting: str, config: DataConfig) -> list[Source]:
    """What one name in `data.train` or `data.valid` stands for."""
    if name in SOURCES:
        make = SOURCES.bind(name, {} if name == "stdlib" else config.options, "data.options")
        return [_of_rows(make, name, config)]
    files = find_files(name, setting, config)
    named: Callable[[Any], Any] = _naming_urls if s3.is_url(name) else lambda reader: reader
    return [
        Source(
            mirror.as_urls(str(path)),
            functools.partial(_read_as, mirror.as_urls(str(path)), named(read_file), path, config),
            functools.partial(named(file_rows), path, config),
            functools.cache(functools.partial(_identify_file, path, config)),
            path.resolve(),
            # Folders of notes or code have blank files, but a blank shard is a failed download.
            may_be_empty=len(files) > 1 and format_of(path, config) == "text",
            stored=functools.cache(functools.partial(_stored, path, config)),
        )
        for path in files
    ]


def _read_as(name: str, read: Callable[..., Iterator[Piece]], *arguments: Any) -> Iterator[Piece]:
    try:
        yield from read(*arguments)
    except NoTextColumn as error:
        error.source = name
        raise


def _naming_urls(read: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    def renamed(path: Path, *arguments: Any) -> Iterator[Any]:
        copy, url = str(path), mirror.as_urls(str(path))
        return (item._replace(where=item.where.replace(copy, url, 1)) for item in read(path, *arguments))

    return renamed


def _stored(path: Path, config: DataConfig) -> Stream | None:
    match format_of(path, config):
        case "megatron":
            return IndexedTokens(path)
        case "tokens":
            return open_shard(path)
        case "arrow":
            return open_ids(path, config.text_field)
    return None


def memory_source(rows: Any, name: str, config: DataConfig) -> Source:
    if isinstance(rows, str | bytes) or (not isinstance(rows, Iterable | list) and not hasattr(rows, "columns")):
        raise InputError(
            f"{name} must be a list, a DataFrame or a dataset, not {rows!r:.60}. "
            "Put a single text in a list, and a path in the config."
        )
    held = list(rows) if isinstance(rows, Iterator) else rows
    return _of_rows(lambda: held, name, config)


def _of_rows(make: Callable[[], Any], name: str, config: DataConfig) -> Source:
    def read() -> Iterator[Piece]:
        return _read_as(name, read_rows, make(), name, config.text_field)

    @functools.cache
    def identify() -> str:
        digest = hashlib.sha256()
        for content, _, last in read():
            text = content if isinstance(content, str) else str(content.tolist())
            digest.update(f"{type(content).__name__} {last} {len(text)} {text}".encode(errors="surrogatepass"))
        return digest.hexdigest()

    return Source(name, read, lambda _: memory_rows(make(), name), identify)


def _identify_file(path: Path, config: DataConfig) -> str:
    """By content, so that a copy on another machine finds the same cache entry."""
    digest = file_digest(path, cache_folder(config))
    return fingerprint(digest, format_of(path, config), config.encoding, config.text_field)


def file_digest(path: Path, memos: Path) -> str:
    """Its SHA-256. That of a large file is kept in the folder `memos` for as long as the file is not touched."""
    with reading(path):
        stat = path.stat()
        seen = fingerprint(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        memo = memos / f"{seen}.sha256"
        digest = memo.read_text() if stat.st_size >= _REMEMBER_FROM and memo.exists() else ""
        if len(digest) != 64:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if stat.st_size >= _REMEMBER_FROM:
                with contextlib.suppress(OSError):  # A prepared cache may be read-only.
                    memos.mkdir(parents=True, exist_ok=True)
                    write_text(memo, digest)
    return digest
