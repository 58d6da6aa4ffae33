"""From a row of any format to the document that it holds."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtrn.errors import InputError, listing

MAX_RECORD_CHARS = 2**25
MAX_NESTING = 64
# A tokenizer needs a hundred times the memory of its input, so long texts go to it in pieces.
PIECE_CHARS = 2**16
_DEFAULT_COLUMNS = ("text", "input_ids")
# The last single space between two letters or digits: no tokenizer merges across it.
_LAST_GAP = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)


class NoTextColumn(InputError):
    """A table has no column of text to train on.

    Attributes:
        source: The `name` of the `Source` that was being read.
    """

    source: str = ""


class Piece(NamedTuple):
    """All of a document, or a part of a long one."""

    content: str | np.ndarray  # Text, or token ids.
    where: str  # File and line, for messages.
    last: bool = True


Wanted = str | tuple[str, ...] | None  # A column's name, or its usual names in order of preference.


class Row(NamedTuple):
    """All the cells of a row."""

    names: tuple[Any, ...]
    values: Sequence[Any]
    where: str

    def place(self, wanted: Wanted, setting: str) -> int | None:
        """Which cell is in the column `wanted`, the value of `setting`."""
        try:
            return _place(self.names, wanted, setting)
        except InputError as error:
            raise InputError(f"{self.where}{error}") from None


@functools.lru_cache(maxsize=256)
def _place(names: tuple[Any, ...], wanted: Wanted, setting: str) -> int | None:
    column = find_column(names, wanted, "", setting)
    return None if column is None else names.index(column)


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the record is over the limit of {MAX_RECORD_CHARS:,} characters. Look for an unclosed quote, "
        "or split it. A plain text file may have any size."
    )


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().casefold())


def _choices(wanted: Wanted) -> tuple[str, ...]:
    return (wanted,) if wanted and isinstance(wanted, str) else tuple(wanted or _DEFAULT_COLUMNS)


def find_column(names: Iterable[Any], wanted: Wanted, where: str, setting: str = "data.text_field") -> Any:
    """The one of `names` to train on, or None. An exact name wins; else case and spacing are ignored."""
    names = list(names)
    for target in _choices(wanted):
        matches = [name for name in names if name == target]
        matches = matches or [name for name in names if _plain(name) == _plain(target)]
        if len(matches) > 1:
            raise InputError(
                f"{where}: the columns {listing(matches)} could each be the {_content(setting)}. "
                f"Give them different names, and set {setting} to one."
            )
        if matches:
            return matches[0]
    return None


def _content(setting: str) -> str:
    return setting.removeprefix("data.").removesuffix("_field")


def no_column(names: Iterable[Any], wanted: Wanted, where: str, setting: str = "data.text_field") -> InputError:
    error_class = NoTextColumn if setting == "data.text_field" else InputError
    return error_class(
        f"{where}: there is no {_choices(wanted)[0]!r} column. Found: {listing(names) or 'none'}. "
        f"Set {setting} to the one that holds the {_content(setting)}."
    )


def pick_column(names: Iterable[Any], wanted: str | None, where: str) -> Any:
    names = list(names)
    if (column := find_column(names, wanted, where)) is None:
        raise no_column(names, wanted, where)
    return column


def from_row(row: Any, wanted: str | None, where: str) -> Iterator[Piece]:
    """The document in `row`, which is a mapping of columns or the value itself."""
    if not isinstance(row, Mapping):
        return from_value(row, None, where)
    column = wanted or "text"
    if column not in row:
        column = pick_column(row, wanted, where)
    return from_value(row[column], column, where)


def from_value(value: Any, column: Any, where: str) -> Iterator[Piece]:
    """One cell as a document. A null or blank one gives an empty piece, for the cache to count."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            raise InputError(f"{where}: the bytes are not UTF-8. Store the column as text.") from None
    if isinstance(value, str) and len(value) > MAX_RECORD_CHARS:
        raise too_large(where)
    if (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    ):
        yield Piece("", where)
    elif isinstance(value, str) and _plain(column) != "input_ids":
        yield from cut([value], where)
    else:
        yield Piece(_token_ids(value, where), where)


def _token_ids(value: Any, where: str) -> np.ndarray:
    try:
        # A CSV cell holds its list as text.
        items = list(map(int, re.findall(r"[^\s,\[\]]+", value))) if isinstance(value, str) else value
        ids = np.asarray(items)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"{where}: expected text or a list of token ids, not {value!r:.60}. "
            "Correct the row, or set data.text_field to another column."
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**31:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(f"{where}: the token id {bad} is outside any vocabulary. Correct the row.")
    return ids


def cut(chunks: Iterable[str], where: str) -> Iterator[Piece]:
    """One document, arriving in `chunks` of any size, as pieces that do not depend on those sizes."""
    held = ""
    for chunk in chunks:
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARS:
            limit = start + PIECE_CHARS
            gap = _LAST_GAP.match(held, limit - PIECE_CHARS // 2, limit)
            stop = gap.end() if gap else held.rfind("\n", limit - PIECE_CHARS // 2, limit) + 1 or limit
            yield Piece(held[start:stop], where, last=False)
            start = stop
        held = held[start:]
    yield Piece(held, where)


def check_text(piece: Piece) -> str:
    """The text of `piece`, if UTF-8 can hold it."""
    text = str(piece.content)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{piece.where}: the text has {text[error.start]!a}, half of a character that was cut in two. Remove it."
        ) from None
    return text
