"""Arrays as TensorStore keeps them: in chunks, on a disk or in a bucket.

A chunk is a file or an object of its own, and lies inside one shard. So a process writes and reads just its own part,
straight from and into memory, and needs no disk that the others can see.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from maxtrn.errors import InputError
from maxtrn.storage.s3 import Place, Url, client

Index = tuple[slice, ...]  # A start and a stop on every axis.

CHUNK_BYTES = 2**23
# What TensorStore says of a file that is missing, too short, or not what its checksum says.
_DAMAGE = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")


class CorruptError(Exception):
    """The files were read, and are wrong. Whatever keeps them from being read is another error."""


def at_once(place: Place) -> int:
    """How many chunks to read at a time. Each is in memory once more meanwhile, and a bucket mostly makes one wait."""
    return 16 if isinstance(place, Url) else max(3, min(16, os.cpu_count() or 1))


def chunk_shape(shape: Sequence[int], shard: Sequence[int], itemsize: int) -> list[int]:
    """About `CHUNK_BYTES`. Leading axes are cut first, so that one layer can be read without the rest of its stack."""
    chunk = [max(1, size) for size in shard]
    for axis, size in enumerate(chunk):
        wanted = max(1, CHUNK_BYTES // (itemsize * math.prod(chunk) // size))
        if wanted >= size:
            break
        if size == shape[axis]:  # Only the array's own edge may fall inside a chunk.
            chunk[axis] = math.ceil(size / math.ceil(size / wanted))
        else:
            chunk[axis] = next(
                part for part in (*range(wanted, wanted // 4, -1), *range(wanted + 1, size + 1)) if size % part == 0
            )
    return chunk


def bounded(index: Sequence[slice], shape: Sequence[int]) -> Index:
    return tuple(slice(*cut.indices(size)[:2]) for cut, size in zip(index, shape, strict=True))


def key_of(index: Index) -> tuple[tuple[int, int], ...]:
    return tuple((cut.start, cut.stop) for cut in index)


def pieces(index: Index, chunk: Sequence[int]) -> Iterator[tuple[Index, Any]]:
    """The part of `index` in each chunk: where it is in the array, and where in `index`."""
    axes = [
        [slice(max(at, cut.start), min(at + size, cut.stop)) for at in range(cut.start // size * size, cut.stop, size)]
        for cut, size in zip(index, chunk, strict=True)
    ]
    for piece in itertools.product(*axes):
        # With the ellipsis, NumPy gives a view even of a scalar.
        yield piece, (*(slice(a.start - b.start, a.stop - b.start) for a, b in zip(piece, index, strict=True)), ...)


class Folder:
    """One item of a checkpoint. Format 1 packed its chunks in OCDBT; since then each has a CRC-32C."""

    def __init__(self, place: Place, version: int = 2, before_retry: Callable[[], None] = lambda: None) -> None:
        import tensorstore

        self._place, self._before_retry = place, before_retry
        self._driver = "zarr" if version == 1 else "zarr3"
        spec: dict[str, Any]
        context = None
        if isinstance(place, Url):
            spec, context = place.connection.kvstore(place.key), place.connection.context
        else:  # The whole folder is renamed once it is written, so no file in it needs a lock or a rename.
            spec = {"driver": "file", "path": f"{place}/", "file_io_locking": {"mode": "non_atomic"}}
        if version == 1:
            spec = {"driver": "ocdbt", "base": spec, "cache_pool": {"total_bytes_limit": 2**26}}
        self._files = self._do(lambda: tensorstore.KvStore.open(spec, context=context))

    def touch(self, name: str) -> None:
        """Read a file, to learn whether TensorStore can."""
        self._do(lambda: self._files.read(name))

    def open(self, name: str) -> Any:
        return self._open(name, {"fill_missing_data_reads": False}, read=True)

    def read(self, array: Any, piece: Index, into: np.ndarray) -> None:
        import tensorstore

        if into.dtype == array.dtype.numpy_dtype:
            target = tensorstore.array(into, copy=False, write=True)
            self._do(lambda: target.write(array[piece].translate_to[0] if piece else array))
        else:
            into[...] = self._do(array[piece].read)

    def create(self, name: str, shape: Sequence[int], dtype: np.dtype, chunk: Sequence[int]) -> tuple[Any, str]:
        """An array to write to, and the `zarr.json` that one process must `describe` it with. No request is made."""
        metadata = {
            **{"zarr_format": 3, "node_type": "array", "shape": list(shape), "data_type": dtype.name},
            "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            # Trained weights hardly compress, and trying takes longer than writing them.
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        # Zeros are stored too, so that a chunk which is missing is known to be lost.
        spec = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        return self._open(name, spec, assume_metadata=True), json.dumps(metadata)

    def describe(self, name: str, metadata: str) -> None:
        self._do(lambda: self._files.write(f"{name}/zarr.json", metadata))

    def write(self, array: Any, piece: Index, values: np.ndarray) -> None:
        self._do(lambda: array[piece].write(values, can_reference_source_data_indefinitely=True))

    def _open(self, name: str, spec: dict[str, Any], **options: Any) -> Any:
        import tensorstore

        spec = {"driver": self._driver, **spec}
        return self._do(lambda: tensorstore.open(spec, kvstore=self._files / f"{name}/", open=True, **options))

    def _do(self, start: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            try:
                return start().result()
            except (ValueError, IndexError) as error:
                raise self._explained(str(error)) from None

        return client.patiently(self._place, attempt, self._before_retry) if isinstance(self._place, Url) else attempt()

    def _explained(self, text: str) -> Exception:
        """TensorStore has one exception, whose text starts with a status and ends with `[name='value']` notes."""
        notes, status = dict(re.findall(r"\[(\w+)='([^']*)'\]", text)), text.partition(":")[0]
        if (number := notes.get("os_error_code")) and status != "NOT_FOUND":
            return OSError(int(number), os.strerror(int(number)), str(self._place))
        if isinstance(self._place, Url):
            http = int(notes.get("http_response_code", 0))
            if "curl_code" in notes or http >= 500 or status in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED"):
                return client.Outage(f"HTTP {http}" if http >= 400 else "no connection")
            if http >= 300 and http != 416:
                return InputError(
                    f"S3 refuses TensorStore's request for {self._place} (HTTP {http}). Check the keys and the "
                    "bucket's policy. For a profile that uses SSO, run `aws configure export-credentials`."
                )
        reason = re.sub(r" \[(source locations|\w+)=.*", "", text, flags=re.S).replace(f"{self._place}/", "")[-400:]
        return CorruptError(reason) if status in _DAMAGE else OSError(None, reason, str(self._place))
