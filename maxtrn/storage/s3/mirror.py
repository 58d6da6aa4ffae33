"""Keeps local copies of objects in the cache, for readers that need files, and uploads local folders.

The copy of `s3://BUCKET/KEY` is `s3/BUCKET/KEY` in the cache. It is downloaded once, and again when its ETag changes.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, fingerprint, make_folder
from maxtrn.storage.s3 import client
from maxtrn.storage.s3.urls import Entry, Url, for_each

_ANNOUNCED_BYTES = 2**24  # A smaller download is not worth a line in the log.


def _root() -> Path:
    return cache_home().resolve() / "s3"


def local(url: Url) -> Path:
    """Returns the path that the copy of `url` has, or would have."""
    if url.key and {"", ".", ".."} & set(url.key.split("/")):
        raise InputError(f"{url} has '//', '.' or '..' in its key, as no file can. Rename it, or choose with a glob.")
    return _root() / url.bucket / url.key


def as_urls(text: str) -> str:
    """Returns `text` with each copy's path replaced by its URL."""
    return text.replace(f"{_root()}/", "s3://")


@contextlib.contextmanager
def naming_urls() -> Iterator[None]:
    """Makes an `InputError` from the block name the URL in place of its copy, since the object is what to correct."""
    try:
        yield
    except InputError as error:
        error.args = (as_urls(str(error)),)
        raise


def fetch(entries: Sequence[Entry], what: object) -> list[Path]:
    """Brings the copies of `entries` up to date, and returns their paths. `what` names them all in messages.

    Processes that share a cache download each object once.
    """
    paths = [local(entry.url) for entry in entries]
    if all(map(_is_fresh, entries)):
        return paths
    etags = make_folder(_root() / ".etags", "MAXTRN_CACHE")
    try:
        with filelock.FileLock(etags / ".lock"):
            stale = [entry for entry in entries if not _is_fresh(entry)]
            size = sum(entry.size for entry in stale)
            free = shutil.disk_usage(etags).free
            if size > free:
                raise InputError(
                    f"{what} takes {size / 1e9:,.1f} GB, and {_root().parent} has {free / 1e9:,.1f} GB free. "
                    "Set MAXTRN_CACHE to a larger disk, or mount the bucket and give its path."
                )
            if size >= _ANNOUNCED_BYTES:
                log.info(f"Downloading {what} ({size / 1e9:,.2f} GB)")
            for_each(_download, stale)
    except OSError as error:
        raise InputError(
            f"Cannot copy {what} to {_root().parent}: {error.strerror}. Try again, or set MAXTRN_CACHE elsewhere."
        ) from None
    return paths


def fetch_folder(folder: Url, entries: Sequence[Entry], wanted: Callable[[Entry], object], deep: bool = True) -> Path:
    """Brings the copy of `folder` up to date, and returns its path. Copies of deleted or changed objects are removed.

    Args:
        folder: The folder on S3.
        entries: Its whole listing, from `folder.walk(deep=deep)`.
        wanted: Whether to download an entry.
        deep: Whether the listing includes subfolders.
    """
    copy = local(folder)
    current = {entry.url.relative_to(folder): entry for entry in entries}
    if copy.is_file():
        copy.unlink(missing_ok=True)
    for path in [path for path in (copy.rglob("*") if deep else copy.glob("*")) if path.is_file()]:
        entry = current.get(path.relative_to(copy).as_posix())
        if entry is None or not (wanted(entry) or _is_fresh(entry)):
            path.unlink(missing_ok=True)
    fetch([entry for entry in entries if wanted(entry)], folder)
    return make_folder(copy, "MAXTRN_CACHE")


def fetch_file(url: Url, setting: str) -> Path:
    """Returns the path of an up-to-date copy of `url`, which is the value of `setting`."""
    entry = url.entry()
    if entry is None:
        raise InputError(f"{setting}: {url} does not exist. Check the URL.")
    return fetch([entry], url)[0]


def _etag_file(url: Url) -> Path:
    return _root() / ".etags" / fingerprint(str(url))


def _is_fresh(entry: Entry) -> bool:
    try:
        return local(entry.url).stat().st_size == entry.size and _etag_file(entry.url).read_text() == entry.etag
    except OSError:
        return False


def _download(entry: Entry) -> None:
    path = local(entry.url)
    etag_file = _etag_file(entry.url)
    scratch = etag_file.with_suffix(".partial")  # A fixed name, so that what a killed process left is reused.
    try:
        entry.url.download(scratch)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        etag_file.unlink(missing_ok=True)
        scratch.replace(path)
        etag_file.write_text(entry.etag)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """Yields a temporary folder in the cache, which has more room than /tmp on most machines."""
    with tempfile.TemporaryDirectory(dir=make_folder(cache_home() / "staging", "MAXTRN_CACHE")) as folder:
        yield Path(folder)


def upload_folder(folder: Path, url: Url, last: Sequence[str] = ()) -> None:
    """Uploads every file in `folder` to the folder `url`. If that fails, what was uploaded is deleted.

    The files named in `last` go after all the others, one at a time and in that order, so they can mark the upload as
    complete.
    """
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    try:
        for_each(lambda name: (url / name).upload(folder / name), [name for name in names if name not in last])
        for name in last:
            if name in names:
                (url / name).upload(folder / name)
    except BaseException as error:
        if not client.is_down():
            with contextlib.suppress(MaxtrnError):
                for_each(lambda name: (url / name).unlink(), names)
        if isinstance(error, OSError):
            raise TrainingError(f"Could not send {folder} to {url}: {error.strerror}. Try again.") from None
        raise
