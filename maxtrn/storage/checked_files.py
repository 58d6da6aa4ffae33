"""Small files of a cache, which carry a checksum so that a damaged one is never used.

The first line is the SHA-256 of the file's name and of the rest, in hex.
"""

import hashlib
from pathlib import Path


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
