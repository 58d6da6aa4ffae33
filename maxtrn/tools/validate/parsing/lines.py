"""Reads a log as clean lines, whatever a terminal, a launcher or a crash has done to it."""

import re
from collections.abc import Iterator
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.text_files import open_text
from maxtrn.tools.report.text import ANSI

_PIECE_CHARACTERS = 2**16
_MAX_LINE_CHARACTERS = 2**26
_RANK_TAG = re.compile(
    r"\[(rank[ -]?\d+[^\]]{0,80}|(?:default)?\d{1,5}|\d+,\d+|[\w.-]+[:/ ]\d{1,5})\](?:<std...>)?:? ?"  # Launchers'.
    r"| *(\d{1,5}): "  # srun's.
    r"|\[[\d :]+\]\[(rank-\d+)/\d+\]"  # Primus's, which follows a time.
)


def read_lines(path: Path) -> Iterator[tuple[str, bool]]:
    """Yields each line without its colours, and whether it is complete. Only a file's last line can be incomplete.

    The file may be compressed. A long line comes in pieces, and one of over 64 Mi characters is refused.
    """
    # A network file system leaves runs of NULs after a crash, which must not be taken for a sign of UTF-16 or UTF-32.
    # So an encoding is named that only a byte-order mark overrules. Without its NULs, unmarked UTF-16 reads as ASCII.
    with open_text(path, "utf-8-sig", errors="replace") as file:
        number = 1
        length = 0
        pieces = []  # They wait for the line's end, so that a line over the limit is refused before it is searched.
        while piece := file.readline(_PIECE_CHARACTERS):
            length += len(piece)
            if length > _MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number:,}, is over {_MAX_LINE_CHARACTERS:,} characters, which is the limit. Check "
                    "that this is a log, or take that line out."
                )
            pieces.append(piece.replace("\0", ""))
            if piece.endswith("\n"):
                yield from _split("".join(pieces))
                number += 1
                length = 0
                pieces.clear()
        yield from _split("".join(pieces))


def _split(line: str) -> Iterator[tuple[str, bool]]:
    for start in range(0, len(line), _PIECE_CHARACTERS):
        piece = line[start : start + _PIECE_CHARACTERS]
        yield _clean(piece), piece.endswith("\n") or len(piece) == _PIECE_CHARACTERS


def _clean(line: str) -> str:
    line = line.rstrip()
    return ANSI.sub("", line) if "\x1b" in line else line


def split_rank(line: str) -> tuple[str, str]:
    """Splits a line into the rank that it is tagged with, if any, and what the rank itself wrote.

    It knows the tags of `maxtrn launch`, torchrun, mpirun, srun and Primus.
    """
    match = _RANK_TAG.match(line)
    if not match:
        return "", line
    tag = match[match.lastindex or 0]
    rank = f"rank {tag}" if tag.isdigit() else tag
    return rank, line[match.end() :]
