"""Reads JSON Lines, JSON arrays and pretty-printed records, one row at a time. Each row is a document.

`ijson` is not used, because it refuses the `NaN` that Python and pandas write.
"""

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.records import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    ColumnChoice,
    Piece,
    Row,
    WrittenNumber,
    as_row,
    row_document,
    too_large,
)
from maxtrn.errors import InputError
from maxtrn.storage.files import JsonValue
from maxtrn.storage.text_files import open_text

_READ_CHARS = 2**20
# What may stand between rows. Joining files leaves byte-order marks there, and DOS tools end a file with ^Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_LIST_OF_IDS = re.compile(r"\[\s*-?\d")


class _RepeatedKey(Exception):
    pass


def _each_key_once(pairs: list[tuple[str, JsonValue]]) -> JsonValue:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _RepeatedKey(collections.Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_each_key_once, parse_float=WrittenNumber.parse)
_VERSION_1_DECODER = json.JSONDecoder()


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    with open_text(path, config.encoding) as file:
        for row, where in parse_rows(file, str(path), config.version):
            yield from row_document(row, config, where)


def read_rows(path: Path, config: DataConfig, expected: ColumnChoice) -> Iterator[Row]:
    with open_text(path, config.encoding) as file:
        for row, where in parse_rows(file, str(path), config.version):
            yield as_row(row, where)


class _Cursor:
    """A position in a file, of which only a window is in memory.

    Attributes:
        text: The window.
        index: The position in `text`.
        line: The number of the line that the position is in, from 1.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.text = ""
        self.index = 0
        self.line = 1

    def read_more(self) -> bool:
        """Drops the text before the position and reads on. Returns False at the end of the file."""
        # A long row is parsed again after each read. Doubling the window keeps the total time linear.
        more = self._file.read(max(_READ_CHARS, len(self.text) - self.index))
        self.text = self.text[self.index :] + more
        self.index = 0
        return bool(more)

    def move_to(self, index: int) -> None:
        self.line += self.text.count("\n", self.index, index)
        self.index = index

    def is_at_ids(self) -> bool:
        """Returns whether a list of numbers starts here. That is one row, and not the array of all rows."""
        while len(self.text) - self.index < 64 and self.read_more():
            pass
        return bool(_LIST_OF_IDS.match(self.text, self.index))

    def next_character(self) -> str:
        """Moves to the next row or bracket, and returns its first character, or "" at the end of the file."""
        while True:
            self.move_to(_BETWEEN_ROWS.match(self.text, self.index).end())  # type: ignore[union-attr]
            if self.index < len(self.text) or not self.read_more():
                return self.text[self.index : self.index + 1]


def parse_rows(file: TextIO, name: str, version: int | None = None) -> Iterator[tuple[JsonValue, str]]:
    """Yields each row of `file`, with the `name` of the file and the line on which the row starts."""
    cursor = _Cursor(file)
    in_array = False
    while character := cursor.next_character():
        if character == ("]" if in_array else "[") and not cursor.is_at_ids():
            in_array = not in_array
            cursor.move_to(cursor.index + 1)
        else:
            where = f"{name}, line {cursor.line}"
            yield _parse_row(cursor, where, _VERSION_1_DECODER if version == 1 else _DECODER), where
    if in_array:
        raise InputError(f"{name}, line {cursor.line}: the file ends inside its array. It may have been cut short.")


def _parse_row(cursor: _Cursor, where: str, decoder: json.JSONDecoder) -> JsonValue:
    while True:
        try:
            row, end = decoder.raw_decode(cursor.text, cursor.index)
            break
        except _RepeatedKey as error:
            key = error.args[0]
            raise InputError(
                f"{where}: the row has the key {key!r:.200} twice, and one would be lost. Keep one."
            ) from None
        except RecursionError:
            raise _too_deep(where) from None
        except json.JSONDecodeError as error:
            # The row may only have run past the window. Outside a string, that fails within 12 characters of the edge:
            # the longest token that the edge can split is a pair of \u escapes.
            at_edge = error.msg.startswith("Unterminated") or error.pos >= len(cursor.text) - 12
            if at_edge and len(cursor.text) - cursor.index > MAX_RECORD_CHARS:
                raise too_large(where) from None
            before = cursor.text[cursor.index : error.pos]
            if not (at_edge and cursor.read_more()):
                fault = f"{error.msg.removesuffix(' at')} after {before.rstrip()[-30:]!r}" if before else error.msg
                raise InputError(f"{where}: the row is not valid JSON ({fault}). Correct or remove it.") from None
        except ValueError:
            raise InputError(f"{where}: the row has a number too long to read. Correct or remove it.") from None
    if end - cursor.index > MAX_RECORD_CHARS:
        raise too_large(where)
    # Counting brackets is much quicker than walking the row, and rules out nearly every row.
    brackets = sum(cursor.text.count(bracket, cursor.index, end) for bracket in "[{")
    if brackets > MAX_NESTING and _is_too_deep(row):
        raise _too_deep(where)
    cursor.move_to(end)
    return row


def _is_too_deep(row: JsonValue) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested more than {MAX_NESTING} levels deep. Flatten or remove it.")
