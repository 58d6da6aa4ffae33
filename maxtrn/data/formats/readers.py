"""The documents of a file, or of rows held in Python."""

import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.arrow import arrow_batches
from maxtrn.data.formats.csv_rows import csv_cells, csv_rows
from maxtrn.data.formats.json_rows import json_rows
from maxtrn.data.formats.megatron import has_index
from maxtrn.data.formats.records import PIECE_CHARS, Piece, Row, Wanted, cut, from_row, from_value, pick_column
from maxtrn.data.formats.token_shards import has_header
from maxtrn.errors import InputError
from maxtrn.storage.files import COMPRESSED_SUFFIXES, open_bytes, open_text

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".arrow": "arrow",
}
ID_FORMATS = ("megatron", "tokens")  # They hold ids alone, and have no rows.


def named_format(path: Path) -> str | None:
    """The format that a file's name gives. Many kinds of file end in .bin, so those are looked at."""
    if path.suffix in (".bin", ".idx") and has_index(path):
        return "megatron"
    if path.suffix.lower() == ".bin" and has_header(path):
        return "tokens"
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return FORMATS.get(path.suffix.lower())


def format_of(path: Path, config: DataConfig) -> str:
    if config.format != "auto":
        return config.format
    if not (found := named_format(path)) and path.suffix.lower() == ".bin":
        with open_bytes(path) as stream:
            if b"\0" in stream.read(2**20):
                raise InputError(
                    f"{path} is not a text file, has no {path.stem}.idx beside it, and has no llm.c header. Copy the "
                    "index there, or set data.format=tokens if the file is bare uint16 ids, as nanoGPT's are."
                )
    return found or "text"


def read_file(path: Path, config: DataConfig) -> Iterator[Piece]:
    """A text file is one document; in the other formats each row is."""
    open_file = functools.partial(open_text, path, config.encoding)
    match format_of(path, config):
        case "text":
            with open_file() as file:
                yield from cut(iter(lambda: file.read(PIECE_CHARS), ""), str(path))
        case "json":
            with open_file() as file:
                for row, where in json_rows(file, str(path)):
                    yield from from_row(row, config.text_field, where)
        case "parquet":
            yield from _read_parquet(path, config.text_field)
        case "arrow":
            with arrow_batches(path) as (names, batches):
                column = pick_column(names, config.text_field, str(path))
                yield from _column(batches, column, path)
        case _:
            for cell in csv_cells(open_file, str(path), config.text_field):
                yield from from_value(*cell)


def file_rows(path: Path, config: DataConfig, wanted: Wanted) -> Iterator[Row]:
    """Every cell of every row. A table's header is known by the column `wanted`."""
    open_file = functools.partial(open_text, path, config.encoding)
    match format_of(path, config):
        case "text":
            raise InputError(f"{path} is read as plain text, which has no columns. Set data.format if it is a table.")
        case "json":
            with open_file() as file:
                yield from itertools.starmap(_as_row, json_rows(file, str(path)))
        case "parquet":
            with _open_parquet(path) as table:
                yield from _batch_rows(table.iter_batches(256, use_threads=False), path)
        case "arrow":
            with arrow_batches(path) as (_, batches):
                yield from _batch_rows(batches, path)
        case "megatron" | "tokens":
            raise InputError(f"{path} holds token ids alone, with no columns. Use it with train.objective=lm or mlm.")
        case _:
            yield from csv_rows(open_file, str(path), wanted)


def _batch_rows(batches: Iterator[Any], path: Path) -> Iterator[Row]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (_as_row(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))


def _column(batches: Iterator[Any], column: str, path: Path) -> Iterator[Piece]:
    for number, value in enumerate((value for batch in batches for value in batch[column].to_pylist()), 1):
        yield from from_value(value, column, f"{path}, row {number}")


def memory_rows(rows: Any, name: str) -> Iterator[Row]:
    """As `file_rows`, for what `read_rows` takes."""
    if (names := _column_names(rows, name)) is None:
        return (_as_row(row, f"{name}, row {index}") for index, row in enumerate(_values(rows)))
    if len({len(rows[column]) for column in names}) > 1 or any(isinstance(rows[column], str) for column in names):
        raise InputError(f"{name} is a single row, or its columns differ in length. Pass a list of rows.")
    cells = zip(*(_values(rows[column]) for column in names), strict=True)
    return (Row(tuple(names), values, f"{name}, row {index}") for index, values in enumerate(cells))


def _as_row(row: Any, where: str) -> Row:
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: expected a row with named fields, not {row!r:.60}. Correct or remove it.")
    return Row(tuple(row), list(row.values()), where)


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with open_bytes(path) as stream, contextlib.ExitStack() as stack:
        if not stream.seekable():
            # Parquet is read from its end, which a compressed stream cannot do.
            shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
            stream = copy  # type: ignore[assignment]
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Write or copy it again.") from None


def _read_parquet(path: Path, wanted: str | None) -> Iterator[Piece]:
    with _open_parquet(path) as file:
        column = pick_column(file.schema_arrow.names, wanted, str(path))
        yield from _column(file.iter_batches(256, columns=[column], use_threads=False), column, path)


def _column_names(rows: Any, name: str) -> Any:
    """Those of a table, or None for what is read a row at a time."""
    names = rows if isinstance(rows, Mapping) else getattr(rows, "column_names", getattr(rows, "columns", None))
    if names is None or not hasattr(rows, "__len__"):
        return None
    if isinstance(names, Mapping) and "train" in names:
        raise InputError(f"{name} has several splits. Pass one, as in dataset['train'].")
    return names


def read_rows(rows: Any, name: str, wanted: str | None) -> Iterator[Piece]:
    """The documents of a list, a DataFrame, a Hugging Face dataset, or any other iterable of rows."""
    if (names := _column_names(rows, name)) is None:
        for index, row in enumerate(_values(rows)):
            yield from from_row(row, wanted, f"{name}, row {index}")
        return
    column = pick_column(names, wanted, name)
    if isinstance(rows[column], str):
        raise InputError(f"{name} is a single row. Pass a list of rows.")
    for index, value in enumerate(_values(rows[column])):
        yield from from_value(value, column, f"{name}, row {index}")


def _values(column: Any) -> Iterator[Any]:
    """Plain values, with None for pandas's several kinds of missing."""
    if hasattr(column, "isna"):
        return (None if missing else value for value, missing in zip(column, column.isna(), strict=True))
    return (value.as_py() if hasattr(value, "as_py") else value for value in column)
