"""Reads Parquet files. Each row is a document."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.arrow import BATCH_BYTES, BATCH_ROWS, batch_documents, batch_rows, document_columns
from maxtrn.data.formats.records import MAX_RECORD_CHARS, ColumnChoice, Piece, Row, too_large
from maxtrn.errors import InputError
from maxtrn.storage.text_files import open_bytes

if TYPE_CHECKING:
    import pyarrow.parquet


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    with _open(path) as file:
        columns = document_columns(file.schema_arrow.names, config, path)
        yield from batch_documents(_batches(file, columns, path), config, path)


def read_rows(path: Path, config: DataConfig, expected: ColumnChoice) -> Iterator[Row]:
    with _open(path) as file:
        yield from batch_rows(_batches(file, file.schema_arrow.names, path), config, path)


def _batches(file: "pyarrow.parquet.ParquetFile", columns: list[str], path: Path) -> Iterator["pyarrow.RecordBatch"]:
    """Yields the rows in batches of about `BATCH_BYTES`, however small they are in the file."""
    first_row = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        chunks = [group.column(number) for number in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns]
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        # A page is unpacked whole, so rows that are too large must be found before any is read.
        if unpacked > MAX_RECORD_CHARS * group.num_rows > 0:
            raise too_large(f"{path}, from row {first_row}")
        # A value that is repeated is stored once. So the sizes above say little, and batches grow only by trial.
        is_very_repetitive = unpacked > max(MAX_RECORD_CHARS, 50 * sum(one.total_compressed_size for one in chunks))
        for batch in file.iter_batches(1, row_groups=[index], columns=columns, use_threads=False):
            yield batch
            fitting = BATCH_BYTES * len(batch) // max(1, batch.nbytes)
            file.reader.set_batch_size(max(1, min(fitting, 2 * len(batch), 4 if is_very_repetitive else BATCH_ROWS)))
        first_row += group.num_rows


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
