"""An `s3://` URL, with the few methods of a `Path` that make sense for one."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from maxtrn.errors import InputError
from maxtrn.redaction import redact_urls
from maxtrn.storage.s3 import client

T = TypeVar("T")


class Entry(NamedTuple):
    url: "Url"
    size: int
    etag: str  # It changes with the content.


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class Url:
    """An object, or the folder of those whose keys go on from it with a slash. Each method waits out an outage."""

    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    __repr__ = __fspath__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> "Url":
        return Url(self.bucket, self._prefix + os.fspath(name))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.key.rpartition("/")[0])

    @property
    def connection(self) -> client.Bucket:
        return client.connect(self.bucket, self.key)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def entry(self) -> Entry | None:
        """This object, if there is one. A listing, unlike a HEAD, says why it is refused."""
        found = self._page(Prefix=self.key, MaxKeys=1).get("Contents", []) if self.key else []
        return next((self._entry(item) for item in found if item["Key"] == self.key), None)

    def is_file(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        return bool(self._page(Prefix=self._prefix, MaxKeys=1).get("Contents"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list["Url"]:
        pages = list(self._pages(Prefix=self._prefix, Delimiter="/"))
        keys = {item["Prefix"][:-1] for page in pages for item in page.get("CommonPrefixes", [])}
        keys |= {item["Key"] for page in pages for item in page.get("Contents", [])}
        return [Url(self.bucket, key) for key in sorted(keys) if len(key) > len(self._prefix)]

    def walk(self, start: str = "", *, deep: bool = True) -> list[Entry]:
        """The objects in this folder, or if `deep` anywhere under it, whose names begin with `start`."""
        pages = self._pages(Prefix=self._prefix + start, **({} if deep else {"Delimiter": "/"}))
        # A console makes a folder as an empty object that ends in a slash.
        return [self._entry(item) for page in pages for item in page.get("Contents", []) if item["Key"][-1] != "/"]

    def relative_to(self, folder: "Url") -> str:
        return self.key.removeprefix(folder._prefix)

    def read_bytes(self) -> bytes:
        """Raises `FileNotFoundError`, as a path does."""
        return self._do(lambda files: files.cat_file(self._path))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, content: bytes) -> None:
        """Readers see the old object or the whole new one."""
        self.connection.request("put_object", self.key, Key=self.key, Body=content)

    def download(self, path: Path) -> None:
        self._do(lambda files: files.get_file(self._path, str(path)))

    def upload(self, path: Path) -> None:
        """In parts, if it is large."""
        self._do(lambda files: files.put_file(str(path), self._path))

    def copy_to(self, other: "Url") -> None:
        """Inside the store."""
        source = {"Bucket": self.bucket, "Key": self.key}
        other.connection.request("copy_object", other.key, Key=other.key, CopySource=source)

    def unlink(self) -> None:
        self.connection.request("delete_object", self.key, Key=self.key)

    def rmtree(self) -> None:
        keys = [entry.url.key for entry in self.walk()]
        for start in range(0, len(keys), 1000):
            batch = keys[start : start + 1000]
            doomed = {"Objects": [{"Key": key} for key in batch], "Quiet": True}
            with contextlib.suppress(InputError):  # Some stores lack this request, or want an older checksum for it.
                answer = self.connection.request("delete_objects", self.key, Delete=doomed)
                batch = [failed["Key"] for failed in answer.get("Errors", [])]
            for_each(lambda key: Url(self.bucket, key).unlink(), batch)  # Alone, each is done or its error is named.

    @property
    def _path(self) -> str:
        return f"{self.bucket}/{self.key}"

    def _do(self, attempt: Callable[[Any], T]) -> T:
        bucket = self.connection
        return bucket.do(self.key, lambda: attempt(bucket.files))

    def _entry(self, item: dict[str, Any]) -> Entry:
        return Entry(Url(self.bucket, item["Key"]), item["Size"], item.get("ETag") or str(item["LastModified"]))

    def _page(self, **arguments: Any) -> dict[str, Any]:
        return client.connect(self.bucket, arguments["Prefix"]).request("list_objects_v2", self.key, **arguments)

    def _pages(self, **arguments: Any) -> Iterator[dict[str, Any]]:
        yield (page := self._page(**arguments))
        while page.get("IsTruncated"):
            yield (page := self._page(**arguments, ContinuationToken=page["NextContinuationToken"]))


Place = Path | Url


def is_url(name: object) -> bool:
    return isinstance(name, Url) or bool(re.match(r"\w{2,}://|s3:/", str(name), re.I))


def check_no_secret(name: str, setting: str) -> None:
    """A setting is written to `config.json`, to checkpoints and to logs."""
    if "://" in name and (shown := redact_urls(name)) != name:
        raise InputError(
            f"{setting}={shown} holds a key or a signature, which would be written to the run's files. "
            "Give s3://BUCKET/KEY, with the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def place(name: str | os.PathLike[str], setting: str = "path") -> Place:
    """What `name`, the value of `setting`, stands for. No request is made."""
    if isinstance(name, Url):
        return name
    if not is_url(text := os.fspath(name)):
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


def for_each(work: Callable[[Any], T], items: Iterable[Any], at_once: int = 16) -> list[T]:
    """Several at once, since each request mostly waits. The first failure drops those not yet begun."""
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))
