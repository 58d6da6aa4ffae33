"""Arrow files, and the folders of them that Hugging Face's `save_to_disk` writes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.data.cache.disk import File, Numbers, Sorted, damaged
from maxtrn.data.cache.token_file import Run
from maxtrn.data.cache.token_stream import FileStream, Stream
from maxtrn.data.formats.records import pick_column
from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage.files import reading
from maxtrn.tokenizers.loading import read_object

_VALIDATION_NAMES = ("validation", "valid", "val", "dev", "eval", "test")
_MESSAGE, _END_OF_STREAM = b"\xff" * 4, b"\xff" * 4 + bytes(4)


def saved_files(folder: Path, setting: str) -> list[Path]:
    """The shards of the dataset saved in `folder`, if there is one. Of several splits, those of `setting`'s."""
    if (folder / "dataset_dict.json").is_file():
        folder /= _split(folder, _names(folder / "dataset_dict.json", "splits"), setting)
    elif not ((folder / "dataset_info.json").is_file() and (folder / "state.json").is_file()):
        if any(folder.glob("data-*-of-*.arrow")):
            raise InputError(
                f"{folder} lacks state.json or dataset_info.json, which save_to_disk writes last. "
                f"Save or copy it again; or, if it is whole, name its files: '{folder / '*.arrow'}'."
            )
        return []
    files = [folder / name for name in _names(folder / "state.json", "_data_files")]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{folder} lacks {listing(missing, 3)}, which its state.json lists. Copy it again.")
    return files


def _names(path: Path, key: str) -> list[str]:
    """The files or folders beside `path` that it lists."""
    try:
        names = [item["filename"] if isinstance(item, dict) else item for item in read_object(path)[key]]
        if not all(name == Path(name).name and name.strip(".") and "\0" not in name for name in names):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise damaged(path, f"its {key} is not a list of plain names") from None
    if not names:
        raise InputError(f"{path.parent} is an empty dataset. Replace it, or leave it out.")
    return names


def _split(folder: Path, splits: list[str], setting: str) -> str:
    wanted = ("train",) if setting == "data.train" else _VALIDATION_NAMES
    # A lone split is what was meant, unless validation would then score the training text.
    alone = splits[0] if len(splits) == 1 and (setting, splits[0]) != ("data.valid", "train") else None
    if not (chosen := next((name for name in wanted if name in splits), alone)):
        raise InputError(
            f"{folder} has no split named {wanted[0]}, only {listing(splits)}. "
            f"Set {setting} to the folder of one, as in {folder / splits[0]}."
        )
    if len(splits) > 1:
        log.info(f"{setting} takes the split {chosen!r} of {folder}, which has {listing(splits)}.")
    return chosen


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any, Iterator[Any]]]:
    """The mapped file, its schema, and its record batches, which point into it unless they are compressed."""
    import pyarrow

    file = File(path)
    head = file.read(0, 8)
    # A stream that is cut between two batches reads without complaint.
    if head.startswith(_MESSAGE) and file.read(file.size - 8, 8) != _END_OF_STREAM:
        raise damaged(path, "its Arrow stream has no end")
    with reading(path), pyarrow.memory_map(str(path)) as mapped:
        try:
            whole = mapped.read_buffer()
            if head.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(whole)
                yield whole, reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(whole)
                yield whole, reader.schema, iter(reader)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise damaged(path, f"it is not a whole Arrow file ({str(error)[:120]})") from None


@contextlib.contextmanager
def arrow_batches(path: Path) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """The names of the columns, and the rows a few at a time."""

    def pieces(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            batch.validate(full=True)  # Arrow itself trusts the offsets in a file.
            yield from (batch.slice(start, 256) for start in range(0, len(batch), 256))

    with _opened(path) as (_, schema, batches):
        yield schema.names, pieces(batches)


@dataclasses.dataclass(frozen=True, slots=True)
class _Batch:
    """The lists of ids in one record batch. `rows` is where each starts in `ids`, or the length that all have."""

    ids: Numbers
    rows: Sorted | int

    def __len__(self) -> int:
        return self.ids.count

    def read(self, start: int, stop: int) -> Run:
        if isinstance(self.rows, int):
            return Run(self.ids.read(start, stop), np.arange(-start % self.rows, stop - start, self.rows))
        starts = sorted(set(self.rows.between(start, stop)[1].tolist()))  # An empty row starts where the next does.
        if starts and not start <= starts[0] <= starts[-1] < stop:
            raise damaged(self.ids.file.path, "its rows are out of order")
        return Run(self.ids.read(start, stop), np.array(starts, np.int64) - start)


def open_ids(path: Path, wanted: str | None) -> Stream | None:
    """The column `wanted` in place, a row a document. None if it is text, or is compressed or has gaps."""
    from pyarrow import types

    found: list[_Batch] = []
    with _opened(path) as (whole, schema, batches):
        name, file = pick_column(schema.names, wanted, str(path)), File(path)
        kind = schema.field(name).type
        is_fixed = types.is_fixed_size_list(kind)
        if not (is_fixed or types.is_list(kind) or types.is_large_list(kind)) or not types.is_integer(kind.value_type):
            return None
        sign = "i" if types.is_signed_integer(kind.value_type) else "u"
        dtype = np.dtype(f"<{sign}{kind.value_type.byte_width}")
        for batch in filter(len, batches):
            batch.validate()
            column = batch[name]
            if not found:
                _check_plain(batch, name, path)
            if not len(values := column.values):
                continue
            offset, rows = values.buffers()[1].address - whole.address, column.buffers()[1]
            if not 0 <= offset < whole.size or column.null_count or values.null_count:
                return None
            ids = Numbers(file, dtype, offset, len(values))
            if is_fixed:
                found.append(_Batch(ids, kind.list_size))
                continue
            width = np.dtype("<i8" if types.is_large_list(kind) else "<i4")
            starts = Numbers(file, width, rows.address - whole.address, len(column) + 1)
            if not 0 <= starts.offset < whole.size or (starts.at(0), starts.at(len(column))) != (0, len(values)):
                return None
            if (np.diff(starts.read(0, starts.count)) < 0).any():
                raise damaged(path, "its rows are out of order")
            found.append(_Batch(ids, Sorted(starts)))
    return FileStream(found)


def _check_plain(batch: Any, name: str, path: Path) -> None:
    """Say so if the first rows have padding or labels of their own, since the ids alone are read."""
    first = batch.slice(0, 64)
    first.validate(full=True)
    others = {key: first[key].to_pylist() for key in ("attention_mask", "labels") if first.schema.names.count(key) == 1}
    for key, mark in (("attention_mask", 0), ("labels", -100)):
        if any(isinstance(row, list) and mark in row for row in others.get(key, ())):
            log.warning(f"{path} masks some tokens in {key}, which is not read: all of {name} is trained on.")
