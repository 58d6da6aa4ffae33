"""`Url`, the path class for S3, and `place`, which decides whether a setting names a local path or a URL."""

import contextlib
import dataclasses
import errno
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from maxtrn.errors import InputError
from maxtrn.redaction import redact_urls
from maxtrn.storage.s3 import transfers
from maxtrn.storage.s3.client import Bucket, Response, connect
from maxtrn.storage.s3.transfers import for_each as for_each

_MAX_KEYS_TO_DELETE = 1000  # S3's limit for one request.


class Entry(NamedTuple):
    """One object in a listing."""

    url: "Url"
    size: int  # In bytes.
    etag: str  # It changes whenever the content does.

    @property
    def st_size(self) -> int:
        """The size, under the name that it has in the result of `Path.stat()`."""
        return self.size


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class Url:
    """An `s3://BUCKET/KEY` URL, with those methods of a `Path` that make sense for one.

    It names an object, or the folder of all objects whose keys start with `KEY/`. Every request is retried through an
    outage, and nothing is cached.

    Example:
        run = place("s3://my-bucket/runs/first")
        config = read_json(run / "config.json")
        steps = [folder.name for folder in (run / "checkpoints").iterdir()]
    """

    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    __repr__ = __str__
    __fspath__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> "Url":
        return Url(self.bucket, self._prefix + os.fspath(name))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.key.rpartition("/")[0])

    @property
    def connection(self) -> Bucket:
        return connect(self.bucket, self.key)

    def relative_to(self, folder: "Url") -> str:
        return self.key.removeprefix(folder._prefix)

    def entry(self) -> Entry | None:
        """Returns this object's size and ETag, or None if there is no such object."""
        if not self.key:
            return None
        # Unlike a HEAD request, a listing says why it is refused.
        item = self._first(self.key)
        return self._entry(item) if item and item["Key"] == self.key else None

    def stat(self) -> Entry:
        """Returns `entry()`, or raises `FileNotFoundError`."""
        entry = self.entry()
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return entry

    def is_file(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        return self._first(self._prefix) is not None

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list["Url"]:
        """Returns the objects and folders directly in this folder, in order."""
        keys = set()
        for page in self._pages(self._prefix, Delimiter="/"):
            keys |= {item["Prefix"][:-1] for item in page.get("CommonPrefixes", [])}
            keys |= {item["Key"] for item in page.get("Contents", [])}
        return [Url(self.bucket, key) for key in sorted(keys) if len(key) > len(self._prefix)]

    def walk(self, start: str = "", *, deep: bool = True) -> list[Entry]:
        """Returns the objects in this folder whose names begin with `start`. If `deep`, subfolders are included."""
        options = {} if deep else {"Delimiter": "/"}
        items = (item for page in self._pages(self._prefix + start, **options) for item in page.get("Contents", []))
        # A web console makes a folder as an empty object whose key ends in a slash.
        return [self._entry(item) for item in items if not item["Key"].endswith("/")]

    def read_bytes(self) -> bytes:
        """Returns the object's content, or raises `FileNotFoundError`."""
        bucket = self.connection
        return bucket.call(self.key, lambda: bucket.files.cat_file(self._s3fs_path))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def open(self, mode: Literal["rb"], /) -> BinaryIO:
        """Reads the whole object into memory, and returns it as a file."""
        return io.BytesIO(self.read_bytes())

    def write_bytes(self, content: bytes) -> None:
        """Replaces the object atomically: readers see either the old content or all of the new."""
        self.connection.request("put_object", self.key, Key=self.key, Body=content)

    def download(self, path: Path) -> None:
        transfers.download(self.connection, self.key, path)

    def upload(self, path: Path) -> None:
        """Replaces the object with the local file `path`, which is sent in parts if it is large."""
        transfers.upload(self.connection, self.key, path)

    def copy_to(self, other: "Url") -> None:
        """Copies the object inside the store, without downloading it."""
        source = {"Bucket": self.bucket, "Key": self.key}
        other.connection.request("copy_object", other.key, Key=other.key, CopySource=source)

    def unlink(self) -> None:
        self.connection.request("delete_object", self.key, Key=self.key)

    def rmtree(self) -> None:
        """Deletes every object under this folder."""
        keys = [entry.url.key for entry in self.walk()]
        for start in range(0, len(keys), _MAX_KEYS_TO_DELETE):
            remaining = keys[start : start + _MAX_KEYS_TO_DELETE]
            request = {"Objects": [{"Key": key} for key in remaining], "Quiet": True}
            with contextlib.suppress(InputError):  # Some stores lack this request, or want an older checksum for it.
                response = self.connection.request("delete_objects", self.key, Delete=request)
                remaining = [failed["Key"] for failed in response.get("Errors", [])]
            # One at a time, each is either deleted or raises an error that says why not.
            for_each(lambda key: Url(self.bucket, key).unlink(), remaining)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    @property
    def _s3fs_path(self) -> str:
        return f"{self.bucket}/{self.key}"

    def _entry(self, item: Response) -> Entry:
        return Entry(Url(self.bucket, item["Key"]), item["Size"], item.get("ETag") or str(item["LastModified"]))

    def _first(self, prefix: str) -> Response | None:
        """Returns the first object whose key starts with `prefix`. Pages before it may be empty."""
        return next((item for page in self._pages(prefix, MaxKeys=1) for item in page.get("Contents", [])), None)

    def _list(self, prefix: str, **options: object) -> Response:
        return connect(self.bucket, prefix).request("list_objects_v2", self.key, Prefix=prefix, **options)

    def _pages(self, prefix: str, **options: object) -> Iterator[Response]:
        page = self._list(prefix, **options)
        yield page
        while page.get("IsTruncated"):
            page = self._list(prefix, **options, ContinuationToken=page["NextContinuationToken"])
            yield page


Place = Path | Url


def is_url(name: object) -> bool:
    """Returns whether `name` is a URL of any scheme, or an S3 URL that has lost a slash by being made a `Path`."""
    return bool(re.match(r"\w{2,}://|s3:/", str(name), re.IGNORECASE))


def check_no_secret(name: str, setting: str) -> None:
    """Refuses a URL with a password or a signature, because settings are written to a run's files and its log."""
    shown = redact_urls(name) if "://" in name else name
    if shown != name:
        raise InputError(
            f"{setting}={shown} holds a key or a signature, which would be written to the run's files. "
            "Give s3://BUCKET/KEY, with the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def place(name: str | os.PathLike[str], setting: str = "path") -> Place:
    """Returns the local path or the S3 URL that `name`, the value of `setting`, stands for. No request is made."""
    if isinstance(name, Url):
        return name
    text = os.fspath(name)
    if not is_url(text):
        return Path(text).expanduser()
    check_no_secret(text, setting)
    scheme, _, rest = text.partition(":/")
    if scheme.lower() not in ("s3", "s3a"):
        raise InputError(
            f"{setting}={text} is a URL, and not one of S3. Give s3://BUCKET/KEY, or a path on a local or mounted "
            "file system."
        )
    if not rest.startswith("/"):
        raise InputError(f"{setting}={text} has lost a slash, as a URL does in a Path. Give s3://{rest} as text.")
    bucket, *parts = rest[1:].split("/")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]", bucket, re.A) or ".." in parts:
        raise InputError(f"{setting}={text} is not of the form s3://BUCKET/KEY, with a bucket's name and no '..'.")
    return Url(bucket, "/".join(part for part in parts if part not in ("", ".")))
