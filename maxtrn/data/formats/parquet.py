"""Reads Parquet files. Each row is a document."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.arrow import BATCH_ROWS, batch_documents, batch_rows
from maxtrn.data.formats.records import ColumnChoice, Piece, Row, require_column
from maxtrn.errors import InputError
from maxtrn.storage.text_files import open_bytes

if TYPE_CHECKING:
    import pyarrow.parquet


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    with _open(path) as file:
        column = require_column(file.schema_arrow.names, config.text_field, str(path))
        yield from batch_documents(file.iter_batches(BATCH_ROWS, columns=[column], use_threads=False), column, path)


def read_rows(path: Path, config: DataConfig, expected: ColumnChoice) -> Iterator[Row]:
    with _open(path) as file:
        yield from batch_rows(file.iter_batches(BATCH_ROWS, use_threads=False), path)


@contextlib.contextmanager
def _open(path: Path) -> Iterator["pyarrow.parquet.ParquetFile"]:
    import pyarrow.parquet

    with open_bytes(path) as stream, contextlib.ExitStack() as stack:
        seekable = stream
        if not stream.seekable():
            # Parquet is read from its end, which a compressed stream does not allow.
            seekable = stack.enter_context(tempfile.TemporaryFile())  # type: ignore[arg-type]
            shutil.copyfileobj(stream, seekable)
        try:
            yield pyarrow.parquet.ParquetFile(seekable, buffer_size=2**20, pre_buffer=False)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Write or copy it again.") from None
