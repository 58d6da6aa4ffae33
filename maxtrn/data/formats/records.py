"""What every format's reader yields, `Piece` and `Row`, and how a row's document is found."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtrn.errors import InputError, listing

Cell = Any  # Whatever a user's table holds. Its reader checks the type.
ColumnName = Any  # A string, except that pandas allows any hashable value.
ColumnChoice = str | tuple[str, ...] | None  # A column's name, or its usual names, best first. None is the text column.

MAX_RECORD_CHARS = 2**25
MAX_NESTING = 64
# A tokenizer needs a hundred times the memory of its input, so long texts go to it in pieces.
PIECE_CHARS = 2**16
_TEXT_COLUMNS = ("text", "input_ids")
# Matches up to the last single space between two letters or digits. No tokenizer merges across such a space.
_LAST_WORD_END = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)


class NoTextColumn(InputError):
    """A table has no column of text to train on.

    Attributes:
        source: The `name` of the `Source` that was being read.
    """

    source: str = ""


class Piece(NamedTuple):
    """A whole document, or a part of a long one.

    Attributes:
        content: Text, or token ids.
        where: The file and line, for messages.
        last: Whether the document ends with this piece.
    """

    content: str | np.ndarray
    where: str
    last: bool = True


class Row(NamedTuple):
    """One row of a table: the names of its columns, the value in each, and its file and line for messages."""

    names: tuple[ColumnName, ...]
    values: Sequence[Cell]
    where: str

    def column_index(self, choice: ColumnChoice, setting: str) -> int | None:
        """Returns the index of the column that `find_column` finds, or None."""
        try:
            return _column_index(self.names, choice, setting)
        except InputError as error:  # It has no `where`, so that all rows can share the cached result.
            raise InputError(f"{self.where}{error}") from None


@functools.lru_cache(maxsize=256)
def _column_index(names: tuple[ColumnName, ...], choice: ColumnChoice, setting: str) -> int | None:
    column = find_column(names, choice, "", setting)
    return None if column is None else names.index(column)


def as_row(record: Cell, where: str) -> Row:
    """Returns a mapping as a `Row`, and refuses any other value."""
    if not isinstance(record, Mapping):
        raise InputError(f"{where}: expected a row with named fields, not {record!r:.60}. Correct or remove it.")
    return Row(tuple(record), list(record.values()), where)


def too_large(where: str) -> InputError:
    """Returns the error for a record of more than `MAX_RECORD_CHARS`."""
    return InputError(
        f"{where}: the record is over the limit of {MAX_RECORD_CHARS:,} characters. Look for an unclosed quote, "
        "or split it. A plain text file may have any size."
    )


def _normalise(name: ColumnName) -> str:
    # A byte-order mark is left in the name by programs that read a marked file as plain UTF-8 and saved it again.
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().casefold())


def _candidates(choice: ColumnChoice) -> tuple[str, ...]:
    if not choice:
        return _TEXT_COLUMNS
    return (choice,) if isinstance(choice, str) else choice


def _purpose(setting: str) -> str:
    """Returns what a column holds, for messages: `label` for `data.label_field`."""
    return setting.removeprefix("data.").removesuffix("_field")


def find_column(
    names: Iterable[ColumnName], choice: ColumnChoice, where: str, setting: str = "data.text_field"
) -> ColumnName | None:
    """Returns the one of `names` that `choice` asks for, or None.

    An exact name wins. Otherwise case and spacing are ignored, and if several names then match, the user is told to
    choose with `setting`.
    """
    names = list(names)
    for candidate in _candidates(choice):
        matches = [name for name in names if name == candidate]
        matches = matches or [name for name in names if _normalise(name) == _normalise(candidate)]
        if len(matches) > 1:
            raise InputError(
                f"{where}: the columns {listing(matches)} could each be the {_purpose(setting)}. "
                f"Give them different names, and set {setting} to one."
            )
        if matches:
            return matches[0]
    return None


def no_column(
    names: Iterable[ColumnName], choice: ColumnChoice, where: str, setting: str = "data.text_field"
) -> InputError:
    """Returns the error for a table whose columns, `names`, do not include `choice`."""
    error_class = NoTextColumn if setting == "data.text_field" else InputError
    return error_class(
        f"{where}: there is no {_candidates(choice)[0]!r} column. Found: {listing(names) or 'none'}. "
        f"Set {setting} to the one that holds the {_purpose(setting)}."
    )


def require_column(names: Iterable[ColumnName], text_field: str | None, where: str) -> ColumnName:
    """Returns the one of `names` that holds the text, or raises `NoTextColumn`."""
    names = list(names)
    column = find_column(names, text_field, where)
    if column is None:
        raise no_column(names, text_field, where)
    return column


def row_document(row: Cell, text_field: str | None, where: str) -> Iterator[Piece]:
    """Returns the pieces of the document in `row`, which is a mapping of columns or else the document itself."""
    if not isinstance(row, Mapping):
        return cell_document(row, None, where)
    column = text_field or "text"
    if column not in row:
        column = require_column(row, text_field, where)
    return cell_document(row[column], column, where)


def cell_document(value: Cell, column: ColumnName, where: str) -> Iterator[Piece]:
    """Yields the text or the ids in one cell as a document. A null or blank gives an empty piece, to be counted."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            raise InputError(f"{where}: the bytes are not UTF-8. Store the column as text.") from None
    is_text = isinstance(value, str)
    if is_text and len(value) > MAX_RECORD_CHARS:
        raise too_large(where)
    is_null = value is None or (isinstance(value, float) and math.isnan(value))
    if is_null or (is_text and not value.strip()):
        yield Piece("", where)
    elif is_text and _normalise(column) != "input_ids":
        yield from split_text([value], where)
    else:
        yield Piece(_token_ids(value, where), where)


def _token_ids(value: Cell, where: str) -> np.ndarray:
    try:
        # A CSV cell holds its list as text.
        items = list(map(int, re.findall(r"[^\s,\[\]]+", value))) if isinstance(value, str) else value
        ids = np.asarray(items)
    except ValueError:
        ids = None
    if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"{where}: expected text or a list of token ids, not {value!r:.60}. "
            "Correct the row, or set data.text_field to another column."
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(f"{where}: the token id {bad} is outside any vocabulary. Correct the row.")
    return ids


def split_text(parts: Iterable[str], where: str) -> Iterator[Piece]:
    """Yields one document as pieces of at most `PIECE_CHARS`.

    A piece ends after a word if its second half has one, else after a line, else at its limit. The document may arrive
    in `parts` of any size, and the pieces do not depend on those sizes.
    """
    pending = ""
    for part in parts:
        pending += part
        start = 0
        while len(pending) - start > PIECE_CHARS:
            limit = start + PIECE_CHARS
            middle = limit - PIECE_CHARS // 2
            if word_end := _LAST_WORD_END.match(pending, middle, limit):
                stop = word_end.end()
            else:
                newline = pending.rfind("\n", middle, limit)
                stop = newline + 1 if newline >= 0 else limit
            yield Piece(pending[start:stop], where, last=False)
            start = stop
        pending = pending[start:]
    yield Piece(pending, where)
