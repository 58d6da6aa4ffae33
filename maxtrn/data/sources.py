"""A `Source` is one input, such as a file. It is read in place, or becomes one entry of the token cache."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from maxtrn.config.schema import DataConfig
from maxtrn.data.discovery import find_files
from maxtrn.data.formats import memory
from maxtrn.data.formats.memory import Dataset
from maxtrn.data.formats.records import ColumnChoice, NoTextColumn, Piece, Row
from maxtrn.data.formats.table import FORMATS, format_of
from maxtrn.data.streams import Stream
from maxtrn.errors import InputError
from maxtrn.registry import SOURCES
from maxtrn.storage import s3
from maxtrn.storage.files import cache_home, fingerprint, reading, write_text
from maxtrn.storage.s3 import mirror

_Item = TypeVar("_Item", Piece, Row)
_REMEMBER_DIGEST_FROM_BYTES = 2**24  # A smaller file is quicker to hash than to keep track of.


@dataclasses.dataclass(frozen=True)
class Source:
    """An input that can be read more than once.

    Attributes:
        name: Its path or URL, or whatever else stands for it in messages.
        read_documents: Yields its documents.
        read_rows: Yields its rows with all their columns. Its argument names a column by which to find a header.
        identify: Returns a digest that changes whenever the documents may have.
        path: Its local file, if it is one.
        may_be_empty: Whether it is no error for it to hold no text.
        open_ids: Returns its token ids, if they can be read where they lie.
    """

    name: str
    read_documents: Callable[[], Iterator[Piece]]
    read_rows: Callable[[ColumnChoice], Iterator[Row]]
    identify: Callable[[], str]
    path: Path | None = None
    may_be_empty: bool = False
    open_ids: Callable[[], Stream | None] = lambda: None


def cache_folder(config: DataConfig) -> Path:
    """Returns the folder of the token cache."""
    if s3.is_url(config.cache_dir):
        raise InputError(f"data.cache_dir={config.cache_dir} is a URL. Give a folder on a local or mounted disk.")
    return Path(config.cache_dir).expanduser() if config.cache_dir else cache_home() / "tokens"


def find_sources(name: str, setting: str, config: DataConfig) -> list[Source]:
    """Returns the inputs that one name in `setting` stands for: a registered source, or files."""
    if name in SOURCES:
        make_dataset = SOURCES.bind(name, {} if name == "stdlib" else config.options, "data.options")
        return [_dataset_source(make_dataset, name, config)]
    files = find_files(name, setting, config)
    return [_file_source(path, config, is_one_of_many=len(files) > 1) for path in files]


def memory_source(dataset: Dataset, name: str, config: DataConfig) -> Source:
    """Returns the source of rows that are held in Python. `name` stands for them in messages."""
    if isinstance(dataset, str | bytes) or not (isinstance(dataset, Iterable) or hasattr(dataset, "columns")):
        raise InputError(
            f"{name} must be a list, a DataFrame or a dataset, not {dataset!r:.60}. "
            "Put a single text in a list, and a path in the config."
        )
    rereadable = list(dataset) if isinstance(dataset, Iterator) else dataset
    return _dataset_source(lambda: rereadable, name, config)


def _file_source(path: Path, config: DataConfig, is_one_of_many: bool) -> Source:
    name = mirror.as_urls(str(path))
    format_name = format_of(path, config)
    file_format = FORMATS[format_name]

    def under_name(items: Iterator[_Item]) -> Iterator[_Item]:
        """Has messages name the object in the bucket, and not its local copy."""
        if name == str(path):
            return items
        return (item._replace(where=item.where.replace(str(path), name, 1)) for item in items)

    def read_documents() -> Iterator[Piece]:
        assert file_format.read_documents is not None, "A format without it is read in place."
        return _blaming(name, under_name(file_format.read_documents(path, config)))

    def read_rows(expected: ColumnChoice) -> Iterator[Row]:
        if file_format.read_rows is not None:
            return under_name(file_format.read_rows(path, config, expected))
        if file_format.read_documents is None:
            raise InputError(f"{name} holds token ids alone, with no columns. Use it with train.objective=lm or mlm.")
        raise InputError(f"{name} is read as plain text, which has no columns. Set data.format if it is a table.")

    @functools.cache
    def identify() -> str:
        # By content, so that a copy on another machine finds the same entry of the cache.
        return fingerprint(file_digest(path, cache_folder(config)), format_name, config.encoding, config.text_field)

    @functools.cache
    def open_ids() -> Stream | None:
        return file_format.open_ids(path, config) if file_format.open_ids else None

    # Folders of notes or code have blank files, but a blank shard is a failed download.
    may_be_empty = is_one_of_many and format_name == "text"
    return Source(name, read_documents, read_rows, identify, path.resolve(), may_be_empty, open_ids)


def _dataset_source(make_dataset: Callable[[], Dataset], name: str, config: DataConfig) -> Source:
    def read_documents() -> Iterator[Piece]:
        return _blaming(name, memory.read_documents(make_dataset(), name, config.text_field))

    @functools.cache
    def identify() -> str:
        digest = hashlib.sha256()
        for content, _, last in read_documents():
            text = content if isinstance(content, str) else str(content.tolist())
            digest.update(f"{type(content).__name__} {last} {len(text)} {text}".encode(errors="surrogatepass"))
        return digest.hexdigest()

    return Source(name, read_documents, lambda _: memory.read_rows(make_dataset(), name), identify)


def _blaming(name: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Yields `pieces`, and notes the source's `name` in a `NoTextColumn`, so that a caller can give better advice."""
    try:
        yield from pieces
    except NoTextColumn as error:
        error.source = name
        raise


def file_digest(path: Path, memos: Path) -> str:
    """Returns a file's SHA-256. That of a large file is kept in the folder `memos` until the file is touched."""
    with reading(path):
        stat = path.stat()
        is_large = stat.st_size >= _REMEMBER_DIGEST_FROM_BYTES
        version = fingerprint(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        memo = memos / f"{version}.sha256"
        if is_large and memo.exists() and len(digest := memo.read_text()) == 64:
            return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_large:
        with contextlib.suppress(OSError):  # A prepared cache may be read-only.
            memos.mkdir(parents=True, exist_ok=True)
            write_text(memo, digest)
    return digest
