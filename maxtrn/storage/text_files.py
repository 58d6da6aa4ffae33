"""Opening a file as text, however it was compressed and encoded."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from maxtrn.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def _decompressing(file: io.BufferedReader) -> Any:
    """`file` behind the decompressor that its first bytes call for; names are often wrong."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
        import pyarrow

        # Unlike the zstandard package, Arrow notices a stream that ends too soon.
        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    return file


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read or decompress `path` in this block as bad input."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}. Check the file and its permissions.") from None
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The decompressed bytes of `path`."""
    with reading(path), path.open("rb") as file:
        yield _decompressing(file)


def _detect(head: bytes, encoding: str) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if codecs.lookup(encoding).name == "utf-8":
        # UTF-16 with no mark: Latin text has a zero in every other byte, and hardly any between.
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 50:
            return "utf-16-be" if even > odd else "utf-16-le"
    return encoding


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text of `path` with `\\n` line ends. A byte-order mark overrules `encoding`."""
    with open_bytes(path) as stream:
        head = stream.read(4096)
    encoding = _detect(head, encoding)
    if head.decode(encoding, "replace").count("\0") > 3:  # Scraped text has a stray one now and then.
        raise InputError(
            f"{path} is not a text file: it has NUL bytes. Unpack it if it is an archive, export it as CSV if it is a "
            "spreadsheet, or set data.format=parquet if it is Parquet."
        )
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise InputError(
                f"{path}, line {_undecodable_line(path, encoding)}: the bytes are not "
                f"{encoding.removesuffix('-sig')}. Save the file as UTF-8, or name its encoding, "
                "as in data.encoding=cp1252."
            ) from None


def _undecodable_line(path: Path, encoding: str) -> int:
    """Reads again, because a decoder works ahead of the line that its reader has reached."""
    line = 1
    with open_bytes(path) as stream, contextlib.suppress(UnicodeError):
        codecs.register_error("maxtrn.mark", lambda error: ("\ud800", error.end))  # type: ignore[attr-defined]
        text = io.TextIOWrapper(stream, encoding, errors="maxtrn.mark")
        while chunk := text.read(2**20):
            before, mark, _ = chunk.partition("\ud800")
            line += before.count("\n")
            if mark:
                break
    return line
