"""Opens a user's file as a stream of bytes or text, whatever its compression and encoding."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO

from xopen import xopen

from maxtrn.storage.files import FileError, reading

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


class EncodingError(FileError):
    """A file's bytes are not text in the encoding that it was read with."""


class _Decompressed(io.RawIOBase):
    """Reads from a decompressor, and raises damage as an `OSError`. Each decompressor has an error class of its own."""

    def __init__(self, decompressor: BinaryIO) -> None:
        self._decompressor = decompressor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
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
    # is given the file without its name.
    with (
        reading(path),
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as file,
        xopen(file, "rb", threads=0) as stream,
    ):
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
            raise EncodingError(
                f"{path}, line {_undecodable_line(path, encoding)}: the bytes are not {encoding.removesuffix('-sig')}. "
                "Convert this file to UTF-8, as `iconv -f cp1252 -t utf-8` does one from Windows."
            ) from None


def read_text(path: Path, limit: int, kind: str) -> str:
    """Returns all the text of `path`, which is a `kind` of file that has at most `limit` characters once unpacked."""
    parts = []
    length = 0
    with open_text(path) as file:
        while part := file.read(2**20):
            length += len(part)
            if length > limit:
                raise FileError(f"{path} holds over {limit:,} characters, the limit for {kind}. Check the path.")
            parts.append(part)
    return "".join(parts)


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
