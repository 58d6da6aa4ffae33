"""Reads and writes arrays through TensorStore, in chunks, on a disk or in a bucket.

A chunk is a file or an object of its own, and lies inside one shard. So a process writes and reads just its own part,
straight from and into memory, and needs no disk that the others can see.
"""

import dataclasses
import itertools
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.outages import Outage
from maxtrn.storage.s3 import Place, Url, client

if TYPE_CHECKING:
    from tensorstore import Context, KvStore, TensorStore

T = TypeVar("T")
Index = tuple[slice, ...]  # A slice with a start and a stop on every axis.
Bounds = tuple[tuple[int, int], ...]  # The same as (start, stop) pairs, which can be hashed and sorted.

CHUNK_BYTES = 2**23
# In a bucket each chunk costs a request, and S3 limits their rate. The optimizer's state, which is most of a checkpoint
# and unlike the weights is never read a layer at a time, has chunks that are larger by this factor there.
_OPTIMIZER_CHUNK_FACTOR = 8
# TensorStore's statuses for a file that is missing, too short, or not what its checksum says.
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
_OUTAGE_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")


class CorruptError(Exception):
    """The files were read, and their contents are wrong. A failure to read them is another error."""


def concurrent_reads(place: Place) -> int:
    """Returns how many chunks to read at a time. Each costs a copy in memory, but a bucket's reads mostly wait."""
    return 16 if isinstance(place, Url) else max(3, min(16, os.cpu_count() or 1))


def chunk_shape(shape: Sequence[int], shard: Sequence[int], itemsize: int, factor: int = 1) -> list[int]:
    """Returns a chunk of about `factor * CHUNK_BYTES` for an array of `shape` whose shards have the shape `shard`.

    Leading axes are cut first, so that one layer can be read without the rest of its stack.
    """
    chunk = [max(1, size) for size in shard]
    for axis, size in enumerate(chunk):
        bytes_per_index = itemsize * math.prod(chunk) // size
        wanted = max(1, factor * CHUNK_BYTES // bytes_per_index)
        if wanted >= size:
            break
        if size == shape[axis]:
            chunk[axis] = math.ceil(size / math.ceil(size / wanted))
        else:
            # The axis is sharded. No chunk may lie in two shards, so its length must divide the shard's.
            smaller_then_larger = (*range(wanted, wanted // 4, -1), *range(wanted + 1, size + 1))
            chunk[axis] = next(length for length in smaller_then_larger if size % length == 0)
    return chunk


def bounds_of(index: Sequence[slice], shape: Sequence[int]) -> Bounds:
    """Returns where `index`, whose slices may be open-ended, starts and stops in an array of `shape`."""
    return tuple(axis.indices(size)[:2] for axis, size in zip(index, shape, strict=True))


def index_of(bounds: Bounds) -> Index:
    return tuple(slice(start, stop) for start, stop in bounds)


def split_into_chunks(index: Index, chunk: Sequence[int]) -> Iterator[tuple[Index, tuple[slice | EllipsisType, ...]]]:
    """Yields the part of `index` that lies in each chunk: its index in the whole array, and its index in `index`."""
    cuts_by_axis = []
    for axis, size in zip(index, chunk, strict=True):
        chunk_starts = range(axis.start // size * size, axis.stop, size)
        cuts_by_axis.append([slice(max(start, axis.start), min(start + size, axis.stop)) for start in chunk_starts])
    for part in itertools.product(*cuts_by_axis):
        yield part, relative_to(part, index)


def relative_to(part: Index, index: Index) -> tuple[slice | EllipsisType, ...]:
    """Returns where `part` of an array lies in `array[index]`."""
    relative = [slice(cut.start - axis.start, cut.stop - axis.start) for cut, axis in zip(part, index, strict=True)]
    return (*relative, ...)  # With the ellipsis, NumPy gives a view even of a scalar.


def _path_of(array: "TensorStore") -> str:
    assert array.kvstore is not None
    return array.kvstore.path


@dataclasses.dataclass
class _Connection:
    """An item's folder, opened with one set of keys, and the arrays that were opened through it."""

    context: "Context | None"
    files: "KvStore"
    arrays: dict[str, "TensorStore"] = dataclasses.field(default_factory=dict)


class ItemStore:
    """The arrays of one item of a checkpoint, such as `STEP/model`.

    Format 1 packed its chunks in OCDBT. Since format 2 each chunk is a Zarr 3 file with a CRC-32C. TensorStore is
    imported only when it is needed, because it is slow to load.

    Args:
        place: The item's folder.
        version: The checkpoint's format version.
        before_retry: Called before each new attempt on a bucket that was unreachable. It may raise to give up.
    """

    def __init__(self, place: Place, version: int = 2, before_retry: Callable[[], None] = lambda: None) -> None:
        self._place = place
        self._version = version
        self._before_retry = before_retry
        self._connection: _Connection | None = None
        self._connect_lock = threading.Lock()
        # After a failure to fetch keys, an array that a caller holds is opened again, by its name and its options.
        self._names: dict[str, str] = {}  # By the array's path in TensorStore.
        self._options: dict[str, tuple[dict[str, object], dict[str, Any]]] = {}

    def chunk_shape(self, shape: Sequence[int], shard: Sequence[int], itemsize: int) -> list[int]:
        """Returns the chunk to store an array of `shape` in, if its shards have the shape `shard`."""
        is_large = isinstance(self._place, Url) and self._place.name == "optimizer"
        return chunk_shape(shape, shard, itemsize, _OPTIMIZER_CHUNK_FACTOR if is_large else 1)

    def check_readable(self, name: str) -> None:
        """Reads the file `name`, to learn whether TensorStore has access to it."""
        self._run(lambda connection: connection.files.read(name).result())

    def open(self, name: str) -> "TensorStore":
        """Opens the array `name` for reading. A missing chunk is then an error, and not zeros."""
        self._options[name] = {"fill_missing_data_reads": False}, {"read": True}
        return self._run(lambda connection: self._array(connection, name))

    def read(self, array: "TensorStore", index: Index, buffer: np.ndarray) -> None:
        """Reads `array[index]` into `buffer`, converting it to the buffer's type."""
        import tensorstore

        def read(connection: _Connection) -> None:
            stored = self._array(connection, self._names[_path_of(array)])
            if buffer.dtype == stored.dtype.numpy_dtype:
                target = tensorstore.array(buffer, copy=False, write=True)
                target.write(stored[index].translate_to[0] if index else stored).result()
            else:
                buffer[...] = stored[index].read().result()

        self._run(read)

    def create(
        self, name: str, shape: Sequence[int], dtype: np.dtype, chunk: Sequence[int]
    ) -> tuple["TensorStore", str]:
        """Returns an array to write to, and its `zarr.json`, which one process must pass to `write_metadata`.

        It makes no request.
        """
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(shape),
            "data_type": dtype.name,
            "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            # Trained weights hardly compress, and trying takes longer than writing them.
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        # Zeros are stored too, so that a chunk which is missing is known to be lost.
        spec: dict[str, object] = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        self._options[name] = spec, {"assume_metadata": True}
        return self._attempt(lambda connection: self._array(connection, name)), json.dumps(metadata)

    def write_metadata(self, name: str, metadata: str) -> None:
        self._run(lambda connection: connection.files.write(f"{name}/zarr.json", metadata).result())

    def write(self, array: "TensorStore", index: Index, values: np.ndarray) -> None:
        def write(connection: _Connection) -> None:
            stored = self._array(connection, self._names[_path_of(array)])
            stored[index].write(values, can_reference_source_data_indefinitely=True).result()

        self._run(write)

    def _array(self, connection: _Connection, name: str) -> "TensorStore":
        import tensorstore

        if name not in connection.arrays:
            spec, options = self._options[name]
            spec = {"driver": "zarr" if self._version == 1 else "zarr3", **spec}
            array = tensorstore.open(spec, kvstore=connection.files / f"{name}/", open=True, **options).result()
            self._names[_path_of(array)] = name
            connection.arrays[name] = array
        return connection.arrays[name]

    def _connect(self, context: "Context | None") -> _Connection:
        """Returns the connection that has `context`. Making one costs no request."""
        import tensorstore

        with self._connect_lock:
            if self._connection is None or self._connection.context is not context:
                spec: dict[str, object]
                if isinstance(self._place, Url):
                    spec = self._place.connection.kvstore(self._place.key)
                else:
                    # The whole folder is renamed once it is written, so no file in it needs a lock or a rename.
                    spec = {"driver": "file", "path": f"{self._place}/", "file_io_locking": {"mode": "non_atomic"}}
                if self._version == 1:
                    spec = {"driver": "ocdbt", "base": spec, "cache_pool": {"total_bytes_limit": 2**26}}
                self._connection = _Connection(context, tensorstore.KvStore.open(spec, context=context).result())
            return self._connection

    def _run(self, request: Callable[[_Connection], T]) -> T:
        """Returns the result of `request`. In a bucket, it tries again during an outage."""
        if not isinstance(self._place, Url):
            return self._attempt(request)
        result = client.service.patiently(self._place, lambda: self._attempt(request), self._before_retry)
        self._place.connection.has_served_tensorstore = True
        return result

    def _attempt(self, work: Callable[[_Connection], T]) -> T:
        bucket = self._place.connection if isinstance(self._place, Url) else None
        context = bucket.context if bucket else None
        try:
            return work(self._connect(context))
        except (ValueError, IndexError) as error:
            translated = self._translate_error(str(error))
            if bucket and isinstance(translated, client.KeysOutage):
                bucket.discard_context(context)
            raise translated from None

    def _translate_error(self, text: str) -> Exception:
        """TensorStore has one exception class. Its text starts with a status, and ends with `[name='value']` notes."""
        status = text.partition(":")[0]
        notes = dict(re.findall(r"\[(\w+)='([^']*)'\]", text))
        if notes.get("os_error_code") and status != "NOT_FOUND":
            number = int(notes["os_error_code"])
            return OSError(number, os.strerror(number), str(self._place))
        if isinstance(self._place, Url):
            http = int(notes.get("http_response_code", 0))
            bucket = self._place.connection
            has_no_keys = "Failed to get credentials" in text or "ExpiredToken" in text
            if (has_no_keys and bucket.renews_keys) or (http in (401, 403) and bucket.may_fall_to_unsigned):
                return client.KeysOutage(f"HTTP {http}, as if with no keys" if http else "no keys could be fetched")
            if "curl_code" in notes or http >= 500 or status in _OUTAGE_STATUSES:
                return Outage(f"HTTP {http}" if http >= 400 else "no connection")
            if http >= 300 and http != 416:  # 416 is a range past the end of an object that was cut short.
                may_be_sso = bucket.renews_keys and not bucket.has_served_tensorstore
                advice = " For a profile that uses SSO, run `aws configure export-credentials`." if may_be_sso else ""
                return InputError(
                    f"S3 refuses TensorStore's request for {self._place} (HTTP {http}). Check the keys and the "
                    f"bucket's policy.{advice}"
                )
        without_notes = re.sub(r" \[(source locations|\w+)=.*", "", text, flags=re.S)
        reason = without_notes.replace(f"{self._place}/", "")[-400:]
        return CorruptError(reason) if status in _DAMAGE_STATUSES else OSError(None, reason, str(self._place))
