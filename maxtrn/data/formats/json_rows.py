"""JSON Lines, JSON arrays and pretty-printed records, read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from maxtrn.data.formats.records import MAX_NESTING, MAX_RECORD_CHARS, too_large
from maxtrn.errors import InputError

_CHUNK = 2**20
# What may stand between rows. Joining files leaves byte-order marks there; DOS tools end with ^Z.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_IDS = re.compile(r"\[\s*-?\d")
_decode = json.JSONDecoder().raw_decode


class _Cursor:
    """A position in a file, of which only a window is in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def read_more(self) -> bool:
        # Doubling keeps the repeated parsing of one long row linear.
        more = self.file.read(max(_CHUNK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def move_to(self, index: int) -> None:
        self.line += self.text.count("\n", self.at, index)
        self.at = index

    def at_ids(self) -> bool:
        """Whether a list of numbers starts here, which is one row and not the file's array."""
        while len(self.text) - self.at < 64 and self.read_more():
            pass
        return bool(_IDS.match(self.text, self.at))

    def next_character(self) -> str:
        """Move to the next row or bracket, and return its first character; at the end, nothing."""
        while True:
            self.move_to(_BETWEEN.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]


def json_rows(file: TextIO, name: str) -> Iterator[tuple[Any, str]]:
    """Each row of `file`, and where it starts."""
    cursor, in_array = _Cursor(file), False
    while character := cursor.next_character():
        if character == ("]" if in_array else "[") and not cursor.at_ids():
            in_array = not in_array
            cursor.move_to(cursor.at + 1)
        else:
            where = f"{name}, line {cursor.line}"
            yield _read_row(cursor, where), where
    if in_array:
        raise InputError(f"{name}, line {cursor.line}: the file ends inside its array. It may have been cut short.")


def _read_row(cursor: _Cursor, where: str) -> Any:
    while True:
        try:
            row, end = _decode(cursor.text, cursor.at)
            break
        except RecursionError:
            raise _too_deep(where) from None
        except json.JSONDecodeError as error:
            # The longest token that the window's edge can split is a pair of \u escapes.
            at_edge = error.msg.startswith("Unterminated") or error.pos >= len(cursor.text) - 12
            if at_edge and len(cursor.text) - cursor.at > MAX_RECORD_CHARS:
                raise too_large(where) from None
            read = cursor.text[cursor.at : error.pos]
            if not (at_edge and cursor.read_more()):
                seen = f"{error.msg.removesuffix(' at')} after {read.rstrip()[-30:]!r}" if read else error.msg
                raise InputError(f"{where}: the row is not valid JSON ({seen}). Correct or remove it.") from None
        except ValueError:
            raise InputError(f"{where}: the row has a number too long to read. Correct or remove it.") from None
    if end - cursor.at > MAX_RECORD_CHARS:
        raise too_large(where)
    if sum(cursor.text.count(bracket, cursor.at, end) for bracket in "[{") > MAX_NESTING and _is_too_deep(row):
        raise _too_deep(where)
    cursor.move_to(end)
    return row


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested more than {MAX_NESTING} levels deep. Flatten or remove it.")
