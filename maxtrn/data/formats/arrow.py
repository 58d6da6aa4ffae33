"""Reads Arrow files, and the folders of them that Hugging Face's `save_to_disk` writes. Each row is a document."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.disk import DiskArray, File, SortedArray, damaged
from maxtrn.data.formats.records import (
    Cell,
    ColumnChoice,
    Piece,
    Row,
    WrittenNumber,
    as_row,
    mask_columns,
    require_column,
    row_document,
)
from maxtrn.data.streams import Chunk, Concatenation, Stream
from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage.files import read_optional_json, reading

if TYPE_CHECKING:
    from pyarrow import Buffer, DataType, RecordBatch, Schema

# How much is turned into Python values at a time.
BATCH_ROWS = 256
BATCH_BYTES = 2**21
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_MESSAGE_START = b"\xff" * 4
_END_OF_STREAM = _MESSAGE_START + bytes(4)


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    with _open(path) as (schema, batches):
        columns = document_columns(schema.names, config, path)
        yield from batch_documents(_small_batches(batch.select(columns) for batch in batches), config, path)


def read_rows(path: Path, config: DataConfig, expected: ColumnChoice) -> Iterator[Row]:
    with _open(path) as (_, batches):
        yield from batch_rows(_small_batches(batches), config, path)


def document_columns(names: list[str], config: DataConfig, path: Path) -> list[str]:
    """Returns the column that holds the documents, and any that mask their ids."""
    return [require_column(names, config.text_field, str(path)), *mask_columns(names, config)]


def batch_documents(batches: Iterable["RecordBatch"], config: DataConfig, path: Path) -> Iterator[Piece]:
    """Yields the document in each row of the record batches, which come from the file `path`."""
    records = (record for batch in batches for record in batch.to_pylist())
    for number, record in enumerate(records, 1):
        yield from row_document(record, config, f"{path}, row {number}")


def batch_rows(batches: Iterable["RecordBatch"], config: DataConfig, path: Path) -> Iterator[Row]:
    """Yields each row of the record batches, which come from the file `path`."""
    number = 0
    for batch in batches:
        with_json = [field for field in batch.schema if "arrow.json" in str(field.type) and config.version != 1]
        for record in batch.to_pylist():
            number += 1
            where = f"{path}, row {number}"
            for field in with_json:
                record[field.name] = _parse_json_parts(record[field.name], field.type, where)
            yield as_row(record, where)


def _parse_json_parts(value: Cell, arrow_type: "DataType", where: str) -> Cell:
    """Returns `value` with its parts of Arrow's JSON type parsed. `datasets` stores objects whose keys differ so."""
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        try:
            return json.loads(value, parse_float=WrittenNumber.parse)
        except (ValueError, RecursionError):
            raise InputError(f"{where}: a column of the type JSON holds {value!r:.60}. Correct the row.") from None
    if isinstance(value, dict):
        return {field.name: _parse_json_parts(value[field.name], field.type, where) for field in arrow_type}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_parse_json_parts(item, arrow_type.value_type, where) for item in value]
    return value


def _small_batches(batches: Iterable["RecordBatch"]) -> Iterator["RecordBatch"]:
    for batch in batches:
        batch.validate(full=True)  # Arrow itself trusts the offsets in a file.
        rows = max(1, min(BATCH_ROWS, BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


@contextlib.contextmanager
def _open(path: Path, mapped: "Buffer | None" = None) -> Iterator[tuple["Schema", Iterator["RecordBatch"]]]:
    """Yields the file's schema and its record batches.

    If the file is `mapped` into memory, the batches point into that unless they are compressed. Otherwise each is
    read, so that a file which is cut meanwhile raises an error and does not crash the process.
    """
    import pyarrow

    file = File(path)
    head = file.read(0, 8)
    # Arrow reads a stream that was cut between two batches without complaint.
    if head.startswith(_MESSAGE_START) and file.read(file.size - 8, 8) != _END_OF_STREAM:
        raise damaged(path, "its Arrow stream has no end")
    with reading(path), pyarrow.OSFile(str(path)) as stream:
        source = stream if mapped is None else mapped
        try:
            if head.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(source)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(source)
                yield reader.schema, iter(reader)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise damaged(path, f"it is not a whole Arrow file ({str(error)[:120]})") from None


@dataclasses.dataclass(frozen=True, slots=True)
class _BatchIds:
    """A `Stream` of the lists of ids in one record batch.

    Attributes:
        ids: The lists, end to end.
        rows: The index in `ids` at which each list starts, or the length if all have the same.
    """

    ids: DiskArray
    rows: SortedArray | int

    def __len__(self) -> int:
        return self.ids.count

    def read(self, start: int, stop: int) -> Chunk:
        if isinstance(self.rows, int):
            return Chunk(self.ids.read(start, stop), np.arange(-start % self.rows, stop - start, self.rows))
        starts = sorted(set(self.rows.between(start, stop)[1].tolist()))  # An empty row starts where the next does.
        if starts and not start <= starts[0] <= starts[-1] < stop:
            raise damaged(self.ids.file.path, "its rows are out of order")
        return Chunk(self.ids.read(start, stop), np.array(starts, np.int64) - start)


def open_ids(path: Path, config: DataConfig) -> Stream | None:
    """Returns the column of token ids as a stream. Returns None for text, compression, nulls or masked ids."""
    from pyarrow import memory_map, types

    streams: list[_BatchIds] = []
    file = File(path)
    # Mapping finds where each batch's ids lie without reading them. Rows are later read from `file`.
    with reading(path), memory_map(str(path)) as mapping:
        mapped = mapping.read_buffer()
    with _open(path, mapped) as (schema, batches):
        name = require_column(schema.names, config.text_field, str(path))
        list_type = schema.field(name).type
        is_fixed = types.is_fixed_size_list(list_type)
        is_list = is_fixed or types.is_list(list_type) or types.is_large_list(list_type)
        if not is_list or not types.is_integer(list_type.value_type):
            return None
        sign = "i" if types.is_signed_integer(list_type.value_type) else "u"
        id_dtype = np.dtype(f"<{sign}{list_type.value_type.byte_width}")
        start_dtype = np.dtype("<i8" if types.is_large_list(list_type) else "<i4")
        for batch in filter(len, batches):
            batch.validate()
            if any(_hides_ids(batch, name, mask) for mask in mask_columns(schema.names, config)):
                return None
            column = batch[name]
            values = column.values
            if not len(values):
                continue
            # A buffer's address tells where it is in the file. One that was decompressed lies outside the file.
            ids = DiskArray(file, id_dtype, values.buffers()[1].address - mapped.address, len(values))
            if not 0 <= ids.offset < mapped.size or column.null_count or values.null_count:
                return None
            if is_fixed:
                streams.append(_BatchIds(ids, list_type.list_size))
                continue
            starts = DiskArray(file, start_dtype, column.buffers()[1].address - mapped.address, len(column) + 1)
            if not 0 <= starts.offset < mapped.size or (starts.at(0), starts.at(len(column))) != (0, len(values)):
                return None
            if (np.diff(starts.read(0, starts.count)) < 0).any():
                raise damaged(path, "its rows are out of order")
            streams.append(_BatchIds(ids, SortedArray(starts)))
    return Concatenation(streams)


def _hides_ids(batch: "RecordBatch", name: str, mask_name: str) -> bool:
    """Returns whether the column `mask_name` may mark any of the ids in the column `name` as not to be learned."""
    ids = batch[name]
    mask = batch[mask_name]
    if not hasattr(mask, "values") or mask.null_count or mask.values.null_count or len(mask.values) != len(ids.values):
        return True  # Reading it row by row will tell.
    unmasked = ids.values.to_numpy(zero_copy_only=False) if mask_name.lower() == "labels" else 1
    return bool((mask.values.to_numpy(zero_copy_only=False) != unmasked).any())


def saved_files(folder: Path, setting: str) -> list[Path]:
    """Returns the shards of the dataset that is saved in `folder`, or no files if it is not a saved dataset.

    Of a `DatasetDict`, the split is taken that suits `setting`, which is `data.train` or a setting for validation.
    """
    if (folder / "dataset_dict.json").is_file():
        folder /= _choose_split(folder, _listed_names(folder / "dataset_dict.json", "splits"), setting)
    elif not ((folder / "dataset_info.json").is_file() and (folder / "state.json").is_file()):
        if any(folder.glob("data-*-of-*.arrow")):
            raise InputError(
                f"{folder} lacks state.json or dataset_info.json, which save_to_disk writes last. "
                f"Save or copy it again; or, if it is whole, name its files: '{folder / '*.arrow'}'."
            )
        return []
    files = [folder / name for name in _listed_names(folder / "state.json", "_data_files")]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{folder} lacks {listing(missing, 3)}, which its state.json lists. Copy it again.")
    return files


def _listed_names(path: Path, key: str) -> list[str]:
    """Returns the names that the JSON file `path` lists under `key`. They are files or folders beside it."""
    items = read_optional_json(path).get(key)
    if not isinstance(items, list):
        raise damaged(path, f"its {key} is not a list of plain names")
    names = []
    for item in items:
        name = item.get("filename") if isinstance(item, dict) else item
        # A name must not lead out of the folder.
        if not isinstance(name, str) or name != Path(name).name or not name.strip(".") or "\0" in name:
            raise damaged(path, f"its {key} is not a list of plain names")
        names.append(name)
    if not names:
        raise InputError(f"{path.parent} is an empty dataset. Replace it, or leave it out.")
    return names


def default_split(splits: list[str], setting: str) -> str | None:
    """Returns the one of a dataset's `splits` that `setting` takes when none is named, or None if none suits it."""
    usual = ("train",) if setting == "data.train" else _VALIDATION_SPLITS
    chosen = next((name for name in usual if name in splits), None)
    # A lone split is what was meant, unless validation would then score the training text.
    if chosen is None and len(splits) == 1 and (setting, splits[0]) != ("data.valid", "train"):
        return splits[0]
    return chosen


def _choose_split(folder: Path, splits: list[str], setting: str) -> str:
    chosen = default_split(splits, setting)
    if chosen is None:
        wanted = "train" if setting == "data.train" else "validation"
        raise InputError(
            f"{folder} has no split named {wanted}, only {listing(splits)}. "
            f"Set {setting} to the folder of one, as in {folder / splits[0]}."
        )
    if len(splits) > 1:
        log.info(f"{setting} takes the split {chosen!r} of {folder}, which has {listing(splits)}.")
    return chosen
