"""Local copies of objects, for readers that need files, and local folders on their way to a bucket.

An object is fetched once for each cache, and again when its ETag changes. Its copy is `s3/BUCKET/KEY` there.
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

_ANNOUNCED_BYTES = 2**24


def _root() -> Path:
    return cache_home().resolve() / "s3"


def local(url: Url) -> Path:
    """Where its copy is, or would be."""
    if url.key and {"", ".", ".."} & set(url.key.split("/")):
        raise InputError(f"{url} has '//', '.' or '..' in its key, as no file can. Rename it, or choose with a glob.")
    return _root() / url.bucket / url.key


def as_urls(text: str) -> str:
    """`text` with the URL in place of each copy's path."""
    return text.replace(f"{_root()}/", "s3://")


@contextlib.contextmanager
def naming_urls() -> Iterator[None]:
    """Have a reader's complaint about a copy name the object, which is what the user can correct."""
    try:
        yield
    except InputError as error:
        error.args = (as_urls(str(error)),)
        raise


def fetch(entries: Sequence[Entry], what: object) -> list[Path]:
    """The copies of `entries`, brought up to date. Processes that share a cache download each once."""
    paths = [local(entry.url) for entry in entries]
    if all(map(_is_fresh, entries)):
        return paths
    notes = make_folder(_root() / ".etags", "MAXTRN_CACHE")
    try:
        with filelock.FileLock(notes / ".lock"):
            stale = [entry for entry in entries if not _is_fresh(entry)]
            size, free = sum(entry.size for entry in stale), shutil.disk_usage(notes).free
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
    """The copy of `folder`, whose whole listing is `entries`: with those `wanted`, and none that is gone or old."""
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
    if not (entry := url.entry()):
        raise InputError(f"{setting}: {url} does not exist. Check the URL.")
    return fetch([entry], url)[0]


def _note(url: Url) -> Path:
    return _root() / ".etags" / fingerprint(str(url))


def _is_fresh(entry: Entry) -> bool:
    try:
        return local(entry.url).stat().st_size == entry.size and _note(entry.url).read_text() == entry.etag
    except OSError:
        return False


def _download(entry: Entry) -> None:
    path, note = local(entry.url), _note(entry.url)
    scratch = note.with_suffix(".partial")  # A fixed name, so that what a killed process left is reused.
    try:
        entry.url.download(scratch)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        note.unlink(missing_ok=True)
        scratch.replace(path)
        note.write_text(entry.etag)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """An empty folder in the cache, which is larger than /tmp on most machines."""
    with tempfile.TemporaryDirectory(dir=make_folder(cache_home() / "staging", "MAXTRN_CACHE")) as folder:
        yield Path(folder)


def upload_folder(folder: Path, url: Url, last: Sequence[str] = ()) -> None:
    """Send every file, ending with those of `last` in its order. If that fails, take back what was sent."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    try:
        for group in ([name for name in names if name not in last], *([name] for name in last if name in names)):
            for_each(lambda name: (url / name).upload(folder / name), group)
    except BaseException as error:
        with contextlib.suppress(MaxtrnError):
            for_each(lambda name: (url / name).unlink(), () if client.is_down() else names)
        if isinstance(error, OSError):
            raise TrainingError(f"Could not send {folder} to {url}: {error.strerror}. Try again.") from None
        raise
