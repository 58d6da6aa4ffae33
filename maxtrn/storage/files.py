"""Reads and writes files: atomic writes, compressed text in any encoding, and JSON."""

import codecs
import contextlib
import hashlib
import io
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from xopen import xopen

from maxtrn import redaction
from maxtrn.errors import InputError
from maxtrn.storage.s3.urls import Place, Url

JsonObject = dict[str, Any]

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON_LIMIT = 64 * 2**20  # Bytes.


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
def reading(path: Place) -> Iterator[None]:
    """Turns a failure to read or decompress `path` inside the block into a `FileError`."""
    try:
        yield
    except (OSError, EOFError) as error:
        if reason := getattr(error, "strerror", None):
            raise FileError(f"Cannot read {path}: {reason}. Check the file and its permissions.") from None
        raise FileError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None


class _Decompressed(io.RawIOBase):
    """Reads from a decompressor, and raises damage as an `OSError`. Each decompressor has an error class of its own."""

    def __init__(self, decompressor: BinaryIO) -> None:
        self._decompressor = decompressor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._decompressor.readinto(buffer)  # type: ignore[attr-defined]
        except (OSError, EOFError, MemoryError):
            raise
        except Exception as error:
            raise OSError(str(error)) from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens `path` to read its bytes, decompressed if it is gzip, Zstandard, bzip2 or xz.

    The stream is seekable only if the file is not compressed. A failure to read it raises `FileError`.
    """
    # Names are often wrong, as when a browser unpacks a download, and xopen believes a name before the content. So it
    # is given the file without one. By content it would miss pzstd's files, which start with a skippable frame.
    with reading(path), path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        is_skippable_frame = file.peek(4)[1:4] == b"\x2a\x4d\x18"
        with xopen(file, "rb", threads=0, format="zst" if is_skippable_frame else None) as stream:  # type: ignore[call-overload]
            yield file if stream is file else io.BufferedReader(_Decompressed(stream), 2**16)


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """Returns the encoding of a text that starts with the bytes `head`.

    A byte-order mark decides, and the encoding that is returned drops it. Without a mark, UTF-16 and UTF-32 are
    recognised by the zeros in a first character that is ASCII. Any other text is taken to be in `default`.
    """
    detected = json.detect_encoding(head)
    has_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
    return detected if has_mark or codecs.lookup(default).name == "utf-8" else default


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "utf-8", errors: str = "strict") -> Iterator[TextIO]:
    """Opens `path` to read its text, decompressed, with every kind of line end as `\\n`.

    Args:
        path: A local file.
        encoding: The file's encoding, unless `detect_encoding` finds another.
        errors: With "strict", bytes that cannot be decoded raise a `FileError` that names their line, and so does a
            binary file. With "replace", which suits logs, they become U+FFFD and nothing is refused.
    """
    with open_bytes(path) as stream:
        head = stream.peek(4096)[:4096]
        encoding = detect_encoding(head, encoding)
        # Scraped text has a stray NUL now and then.
        if errors == "strict" and head.decode(encoding, "replace").count("\0") > 3:
            raise FileError(
                f"{path} is not a text file: it has NUL bytes. Unpack it if it is an archive, export it as CSV if it "
                "is a spreadsheet, or set data.format=parquet if it is Parquet."
            )
        try:
            with io.TextIOWrapper(stream, encoding, errors) as text:
                yield text
        except UnicodeError:
            raise FileError(
                f"{path}, line {_undecodable_line(path, encoding)}: the bytes are not "
                f"{encoding.removesuffix('-sig')}. Save the file as UTF-8, or name its encoding, "
                "as in data.encoding=cp1252."
            ) from None


def _undecodable_line(path: Path, encoding: str) -> int:
    """Returns the number, from 1, of the first line of `path` that is not valid in `encoding`.

    The file is read again, because a decoder works ahead of the line that its reader has reached.
    """
    marker = "\ud800"  # A lone surrogate, which no valid text contains.
    codecs.register_error("maxtrn.mark", lambda error: (marker, error.end))  # type: ignore[attr-defined]
    line = 1
    with open_bytes(path) as stream, contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(stream, encoding, errors="maxtrn.mark")
        while chunk := text.read(2**20):
            before, found, _ = chunk.partition(marker)
            line += before.count("\n")
            if found:
                break
    return line


def read_limited(path: Place, limit: int = JSON_LIMIT) -> bytes:
    """Returns the bytes of a local file or an S3 object. Raises `FileError` if there are more than `limit`."""
    too_large = FileError(f"{path} is over {limit / 2**20:g} MiB, which is too large for its kind. Check the path.")
    if isinstance(path, Url):
        entry = path.entry()
        if entry is None:
            raise FileError(f"Cannot read {path}: No such file or directory. Check the URL.")
        if entry.size > limit:
            raise too_large
        with reading(path):
            return path.read_bytes()
    # A pipe or a device has no size to ask for.
    with reading(path), path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise too_large
    return content


def read_json(
    path: Place, *, limit: int = JSON_LIMIT, missing_ok: bool = False, allow_repeats: bool = False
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
        is_there = path.is_file() if isinstance(path, Url) else os.path.lexists(path)
        if not is_there:
            return {}
    return parse_json(read_limited(path, limit), str(path), allow_repeats=allow_repeats)


def parse_json(content: bytes | str, name: str, *, allow_repeats: bool = False) -> JsonObject:
    """Returns the JSON object in `content`, or raises a `JsonError` that calls it `name`.

    A key that occurs twice in one object is refused, because one of its values would be lost. Keys that start with an
    underscore are comments, and may repeat. Pass `allow_repeats` for files that other libraries own, such as Hugging
    Face's: the last value then wins, as it does in those libraries.
    """

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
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


def finite(value: Any) -> Any:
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


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns `value` as strict JSON, in which arrays are lists and each NaN and infinity is null."""
    return json.dumps(finite(value), indent=indent)


def fingerprint(*values: Any) -> str:
    """Returns a digest of JSON values, as 32 hex digits. Stored runs rely on it, so it must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


# Superseded by `maxtrn.redaction` and `parse_json`. All that follows goes when its last caller has moved.
HIDDEN = redaction.HIDDEN
SHORTEST_KEY = redaction.SHORTEST_KEY
without_secrets = redaction.redact
has_key_in_url = redaction.has_secret_in_url
hide_keys = redaction.redact_settings


def each_key_once(complaint: Callable[[str], str]) -> Callable[[list[tuple[str, Any]]], dict[str, Any]]:
    """An `object_pairs_hook` that refuses a repeated key, of which JSON would keep the last. `_comments` may repeat."""

    def collect(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and not key.startswith("_"):
                raise InputError(complaint(key))
            found[key] = value
        return found

    return collect
