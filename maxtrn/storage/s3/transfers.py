"""Moves a large file to or from a bucket in parts, so that a failure costs only the part that it hit."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from maxtrn.errors import MaxtrnError, TrainingError
from maxtrn.storage.s3 import client
from maxtrn.storage.s3.client import Bucket

Item = TypeVar("Item")
Result = TypeVar("Result")

PART_BYTES = 2**24
_MAX_PARTS = 10_000  # S3's limit for one upload.
_PARTS_AT_ONCE = 8


def for_each(work: Callable[[Item], Result], items: Iterable[Item], at_once: int = 16) -> list[Result]:
    """Returns `work(item)` for each item, from `at_once` threads, since a request spends most of its time waiting.

    The first failure is raised, and cancels the items that have not yet begun.
    """
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


class _Part(NamedTuple):
    """Some bytes of an object, with the size and the ETag of the whole."""

    content: bytes
    size: int
    etag: str | None


def download(bucket: Bucket, key: str, path: Path) -> None:
    """Copies the object `key` to the local file `path`."""
    try:
        first = _read_part(bucket, key, 0, None)
    except EOFError:  # An empty object has no range to give.
        first = _Part(b"", 0, None)
    path.write_bytes(first.content)

    def copy_part(start: int) -> None:
        content = _read_part(bucket, key, start, first.etag).content
        with path.open("r+b") as file:
            file.seek(start)
            file.write(content)

    try:
        for_each(copy_part, range(len(first.content), first.size, PART_BYTES), _PARTS_AT_ONCE)
    except (client.Conflict, EOFError):
        raise TrainingError(f"s3://{bucket.name}/{key} changed during its download. Run the command again.") from None


def _read_part(bucket: Bucket, key: str, start: int, etag: str | None) -> _Part:
    """Reads up to `PART_BYTES` from `start` on. With `etag`, the object must still be the one that has it."""
    from fsspec.asyn import sync

    options = {"Range": f"bytes={start}-{start + PART_BYTES - 1}", **({"IfMatch": etag} if etag else {})}

    async def read() -> _Part:
        response = await bucket.files._call_s3("get_object", Bucket=bucket.name, Key=key, **options)
        with contextlib.closing(response["Body"]) as body:
            content = await body.read()
        # The header reads "bytes 0-99/1234". A store that ignores ranges leaves it out, and sends everything.
        size = response.get("ContentRange", "").rpartition("/")[2] or len(content)
        return _Part(content, int(size), response.get("ETag"))

    return bucket.call(key, lambda: sync(bucket.files.loop, read))


def upload(bucket: Bucket, key: str, path: Path) -> None:
    """Replaces the object `key` with the local file `path`. Readers see either the old content or all of the new."""
    size = path.stat().st_size
    if size <= PART_BYTES:
        bucket.call(key, lambda: bucket.files.put_file(str(path), f"{bucket.name}/{key}"))
        return
    part_bytes = max(PART_BYTES, math.ceil(size / _MAX_PARTS))
    upload_id = bucket.request("create_multipart_upload", key, Key=key)["UploadId"]
    request = functools.partial(bucket.request, Key=key, UploadId=upload_id)

    def send_part(start: int) -> dict[str, object]:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(part_bytes)
        number = start // part_bytes + 1
        return {"PartNumber": number, "ETag": request("upload_part", key, PartNumber=number, Body=content)["ETag"]}

    try:
        parts = for_each(send_part, range(0, size, part_bytes), _PARTS_AT_ONCE)
        request("complete_multipart_upload", key, MultipartUpload={"Parts": parts})
    except BaseException:
        if not client.is_down():
            with contextlib.suppress(MaxtrnError):  # The first error is the one to report.
                request("abort_multipart_upload", key)
        raise
