"""The documents of a file, or of rows held in Python."""

import contextlib
import functools
import io
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from maxtrn.config.schema import DataConfig
from maxtrn.data.csv_rows import csv_cells
from maxtrn.data.json_rows import json_rows
from maxtrn.data.records import PIECE_CHARS, Piece, cut, from_row, from_value, pick_column
from maxtrn.data.streams import COMPRESSED_SUFFIXES, open_bytes, open_text
from maxtrn.errors import InputError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
}


def named_format(path: Path) -> str | None:
    """The format that a file's name gives."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return FORMATS.get(path.suffix.lower())


def format_of(path: Path, config: DataConfig) -> str:
    return config.format if config.format != "auto" else named_format(path) or "text"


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
        case _:
            for cell in csv_cells(open_file, str(path), config.text_field):
                yield from from_value(*cell)


def _read_parquet(path: Path, wanted: str | None) -> Iterator[Piece]:
    import pyarrow.parquet

    with open_bytes(path) as stream, contextlib.ExitStack() as stack:
        if not isinstance(getattr(stream, "raw", None), io.FileIO):
            # Parquet is read from its end, which a compressed stream cannot do.
            shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
            stream = copy
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            column = pick_column(file.schema_arrow.names, wanted, str(path))
            batches = file.iter_batches(256, columns=[column], use_threads=False)
            for number, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
                yield from from_value(value, column, f"{path}, row {number}")
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Write or copy it again.") from None


def read_rows(rows: Any, name: str, wanted: str | None) -> Iterator[Piece]:
    """The documents of a list, a DataFrame, a Hugging Face dataset, or any other iterable of rows."""
    names = rows if isinstance(rows, Mapping) else getattr(rows, "column_names", getattr(rows, "columns", None))
    if names is None or not hasattr(rows, "__len__"):
        for index, row in enumerate(_values(rows)):
            yield from from_row(row, wanted, f"{name}, row {index}")
        return
    if isinstance(names, Mapping) and "train" in names:
        raise InputError(f"{name} has several splits. Pass one, as in dataset['train'].")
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
