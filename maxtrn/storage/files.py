"""Reads and writes the small files that fit in memory: atomically, and for the most part as JSON.

Data and logs, which may be large or compressed, are opened by `maxtrn.storage.text_files`.
"""

import contextlib
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

from maxtrn.errors import InputError, TrainingError, is_disk_full

JsonValue = Any  # None, a bool, a number, a string, or a list or dict of those. Its reader checks which.
JsonObject = dict[str, JsonValue]

JSON_LIMIT = 64 * 2**20  # Bytes.


class _Status(Protocol):
    @property
    def st_size(self) -> int: ...


class Readable(Protocol):
    """The methods that reading needs, which both a `Path` and an S3 `Url` have."""

    def exists(self) -> bool: ...

    def is_symlink(self) -> bool: ...

    def stat(self) -> _Status: ...

    def open(self, mode: Literal["rb"], /) -> BinaryIO: ...


class FileError(InputError):
    """A file is missing, unreadable, too large or damaged."""


class JsonError(FileError):
    """A file was read, but does not hold one JSON object."""


def cache_home() -> Path:
    """Returns the folder of all caches: `$MAXTRN_CACHE`, or else `maxtrn` in the user's cache folder."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("MAXTRN_CACHE") or Path(base, "maxtrn")).expanduser().absolute()


def make_folder(path: Path, setting: str) -> Path:
    """Creates the folder `path` unless it exists, and returns it. On failure, the user is told to change `setting`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if is_disk_full(error):
            raise TrainingError(
                f"Could not create the folder {path}: {error.strerror}. Make room, or set {setting} to another."
            ) from None
        reason = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot create the folder {path}: {reason}. Set {setting} to another.") from None
    return path


@contextlib.contextmanager
def replacing(path: Path, *, locked: bool = False) -> Iterator[BinaryIO]:
    """Opens a scratch file that atomically replaces `path` when the block ends without an error.

    Args:
        path: The file to write. Readers see either its old content or all of the new.
        locked: Whether the caller holds a lock on `path`. The scratch file then has a fixed name, so that what a
            killed writer left behind is reused and does not pile up.
    """
    unique = "" if locked else uuid.uuid4().hex
    scratch = path.with_name(f".{path.name}.{unique}partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replaces `path` atomically with `text`, as UTF-8."""
    with replacing(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def reading(path: Readable) -> Iterator[None]:
    """Turns a failure to read or decompress `path` inside the block into a `FileError`."""
    try:
        yield
    except (OSError, EOFError) as error:
        if reason := getattr(error, "strerror", None):
            raise FileError(f"Cannot read {path}: {reason}. Check the file and its permissions.") from None
        raise FileError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None


def read_limited(path: Readable, limit: int = JSON_LIMIT) -> bytes:
    """Returns the bytes of a local file or an S3 object. Raises `FileError` if there are more than `limit`."""
    too_large = FileError(f"{path} is over {limit / 2**20:g} MiB, which is too large for its kind. Check the path.")
    with reading(path):
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            content = file.read(limit + 1)  # A pipe or a device gives its size as 0.
    if len(content) > limit:
        raise too_large
    return content


def read_json(
    path: Readable, *, limit: int = JSON_LIMIT, missing_ok: bool = False, allow_repeats: bool = False
) -> JsonObject:
    """Returns the JSON object in a local file or an S3 object, which may be in UTF-8, UTF-16 or UTF-32.

    Args:
        path: Where to read.
        limit: The largest size that is accepted, in bytes.
        missing_ok: Return an empty object if there is no such file. A broken link is still an error.
        allow_repeats: See `parse_json`.

    Raises:
        JsonError: The content is not one JSON object.
        FileError: The file is missing, unreadable or too large. `JsonError` is a subclass of this.
    """
    if missing_ok:
        with reading(path):
            if not (path.exists() or path.is_symlink()):
                return {}
    return parse_json(read_limited(path, limit), str(path), allow_repeats=allow_repeats)


def is_lfs_pointer(path: Path) -> bool:
    """Returns whether `path` is the few lines that Git LFS leaves in place of a file that it has not downloaded."""
    with reading(path):
        return path.stat().st_size < 1024 and b"version https://git-lfs" in path.read_bytes()[:64]


def read_optional_json(path: Readable) -> JsonObject:
    """Returns the object in a JSON file that another library owns, or an empty one if there is no such file."""
    return read_json(path, missing_ok=True, allow_repeats=True)


def parse_json(content: bytes | str, name: str, *, allow_repeats: bool = False) -> JsonObject:
    """Returns the JSON object in `content`, or raises a `JsonError` that calls it `name`.

    A key that occurs twice in one object is refused, because one of its values would be lost. Keys that start with an
    underscore are comments, and may repeat. Pass `allow_repeats` for files that other libraries own, such as Hugging
    Face's: the last value then wins, as it does in those libraries.
    """

    def refuse_repeats(pairs: list[tuple[str, JsonValue]]) -> JsonObject:
        found: JsonObject = {}
        for key, value in pairs:
            if key in found and not key.startswith("_"):
                raise JsonError(f"{name} has the key {key!r:.200} twice, and one would be lost. Keep one.")
            found[key] = value
        return found

    try:
        parsed = json.loads(content, object_pairs_hook=None if allow_repeats else refuse_repeats)
    except UnicodeError:
        raise JsonError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise JsonError(f"{name} is not valid JSON: {error}. Correct it, or copy it again.") from None
    if not isinstance(parsed, dict):
        raise JsonError(f"{name} is not a JSON object, which starts with a brace. Correct it, or check the path.")
    return parsed


def finite(value: object) -> JsonValue:
    """Returns nested values as plain Python ones, with None for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if hasattr(value, "tolist"):
        return finite(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(value: object, indent: int | None = None) -> str:
    """Returns `value` as strict JSON, in which arrays are lists and each NaN and infinity is null."""
    return json.dumps(finite(value), indent=indent)


def fingerprint(*values: JsonValue) -> str:
    """Returns a digest of JSON values, as 32 hex digits. Stored runs rely on it, so it must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
