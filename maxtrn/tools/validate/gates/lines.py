"""A log as clean lines, whatever a terminal, a launcher or a crash has done to it."""

import re
from collections.abc import Iterator
from pathlib import Path

from maxtrn.storage.text_files import open_bytes
from maxtrn.tools.report.text import ANSI

_LONGEST = 2**16
# The tags of `maxtrn launch`, torchrun, mpirun and srun, and Primus's, which follows a time.
_TAG = re.compile(
    r"\[(rank[ -]?\d+[^\]]{0,80}|(?:default)?\d{1,5}|\d+,\d+|[\w.-]+[:/ ]\d{1,5})\](?:<std...>)?:? ?"
    r"| *(\d{1,5}): "
    r"|\[[\d :]+\]\[(rank-\d+)/\d+\]"
)


def _clean(piece: bytes) -> str:
    line = piece.decode(errors="replace").lstrip("\ufeff\ufffd").rstrip()
    return ANSI.sub("", line) if "\x1b" in line else line


def read_lines(path: Path) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it was ended. The file may be compressed, and a very long line comes in pieces."""
    rest = b""
    with open_bytes(path) as stream:
        while block := stream.read(_LONGEST):
            # A network file system leaves runs of NULs after a crash. Without them UTF-16 reads as ASCII, too.
            pieces = (rest + block.replace(b"\0", b"")).splitlines(keepends=True)
            is_open = pieces and not pieces[-1].endswith(b"\n") and len(pieces[-1]) < _LONGEST
            rest = pieces.pop() if is_open else b""
            for piece in pieces:
                yield _clean(piece), True
    if rest:
        yield _clean(rest), rest.endswith(b"\r")


def split_rank(line: str) -> tuple[str, str]:
    """The rank that a launcher has tagged `line` with, if any, and what the rank itself wrote."""
    if not (found := _TAG.match(line)):
        return "", line
    tag = found[found.lastindex or 0]
    return f"rank {tag}" if tag.isdigit() else tag, line[found.end() :]
