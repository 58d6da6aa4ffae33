"""A file whose every read is checked, at a cost that does not depend on the file's size.

The content is stored in blocks of 2,044 bytes, of which the last may be shorter. After each comes its CRC-32, as a
little-endian uint32. So one read brings both the content and the checksums.

A block's CRC starts from the CRC of the file's name plus the block's number. A sound block in the wrong place, or in
the wrong file, therefore fails too.
"""

import zlib
from pathlib import Path
from typing import BinaryIO

from maxtrn.data.disk import File
from maxtrn.data.streams import DataChangedError
from maxtrn.errors import InputError

_STORED = 2048  # The bytes of a block with its checksum.
_CONTENT = _STORED - 4
_SOUND = 0x2144DF1C  # The CRC-32 of any bytes that end with their own CRC-32.


class Damaged(Exception):
    """Some of the file is missing, unreadable or not as it was written."""


def _first_seed(path: Path) -> int:
    return zlib.crc32(path.name.encode())


class BlockWriter:
    """Writes content to `file`, which will become `path`. Call `finish` at the end."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._seed = _first_seed(path)
        self._waiting = b""

    def write(self, content: bytes) -> None:
        content = self._waiting + content
        whole = len(content) - len(content) % _CONTENT
        self._file.writelines(self._stored(content[at : at + _CONTENT]) for at in range(0, whole, _CONTENT))
        self._waiting = content[whole:]

    def finish(self) -> None:
        if self._waiting:
            self._file.write(self._stored(self._waiting))

    def _stored(self, block: bytes) -> bytes:
        checksum = zlib.crc32(block, self._seed)  # zlib takes the seed modulo 2 ** 32.
        self._seed += 1
        return block + checksum.to_bytes(4, "little")


class BlockReader:
    """Reads what a `BlockWriter` wrote, from any thread. Every failure is raised as `Damaged`.

    Attributes:
        size: The bytes of content.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = File(path)
        except InputError:
            raise Damaged from None
        self._seed = _first_seed(path)
        self.size = self._file.size - 4 * -(-self._file.size // _STORED)

    def read(self, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes of the content, from `offset` on."""
        if not size:
            return b""
        if offset < 0 or offset + size > self.size:
            raise Damaged
        first, skipped = divmod(offset, _CONTENT)
        start = first * _STORED
        stop = ((offset + size - 1) // _CONTENT + 1) * _STORED
        file = self._file
        try:
            stored = file.read(start, (stop if stop < file.size else file.size) - start, refuse_change=False)
        except (InputError, DataChangedError):
            raise Damaged from None
        seed = self._seed + first
        if len(stored) <= _STORED:  # Most short rows lie in one block.
            if zlib.crc32(stored, seed) != _SOUND:
                raise Damaged
            return stored[skipped : skipped + size]
        blocks = []
        for at in range(0, len(stored), _STORED):
            block = stored[at : at + _STORED]
            if zlib.crc32(block, seed) != _SOUND:
                raise Damaged
            blocks.append(block[:_CONTENT])
            seed += 1
        return b"".join(blocks)[skipped : skipped + size]
