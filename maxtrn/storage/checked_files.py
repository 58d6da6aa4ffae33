"""Small files of a cache, which carry a checksum so that a damaged one is never used.

The first line is the SHA-256 of the file's name and of the rest, in hex.
"""

import contextlib
import hashlib
from pathlib import Path

from maxtrn.storage.files import replacing


def with_checksum(path: Path, content: bytes) -> bytes:
    """Returns what to write to `path`, for `read_checked` to give back `content`."""
    return _checksum(path, content) + b"\n" + content


def read_checked(path: Path) -> bytes | None:
    """Returns the content of `path`, or None if the file is missing, unreadable or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == _checksum(path, content) else None


def _checksum(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.hexdigest().encode()


def write_if_possible(path: Path, content: bytes) -> None:
    """Stores `content` for `read_checked`. It only saves later work, so a full or read-only cache is no failure."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(with_checksum(path, content))
