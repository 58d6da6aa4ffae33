"""CSV and TSV as spreadsheets and people write them."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

from maxtrn.data.records import MAX_RECORD_CHARS, find_column, no_column, too_large
from maxtrn.errors import InputError

Opener = Callable[[], AbstractContextManager[TextIO]]
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # With one column, commas and semicolons in a row are text.
_HEADER_WITHIN = 50  # Lines.


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    column: str
    dialect: dict[str, Any]


def csv_cells(open_file: Opener, name: str, wanted: str | None) -> Iterator[tuple[str, str, str]]:
    """For each row: the text cell, its column's name, and where the row starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_file() as file:
        header = _find_header(list(itertools.islice(_lines(file, name), _HEADER_WITHIN)), name, wanted)
    if header is None:
        return
    if header.dialect["delimiter"] == "\t" and not _parses(open_file, name, header):
        # Spreadsheets quote tab-separated cells, but most programs write them as they are.
        literal = dataclasses.replace(header, dialect={**header.dialect, "quoting": csv.QUOTE_NONE})
        header = literal if _parses(open_file, name, literal) else header
    yield from _cells(open_file, name, header)


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{name}, line {number}")
        yield line


def _find_header(lines: list[str], name: str, wanted: str | None) -> _Header | None:
    """The first line that names the text column, past any title. None for a blank file."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None
    widest: list[str] = []
    found: _Header | None = None
    for number, line in enumerate(lines, 1):
        if (declared and number == 1) or line.startswith("# "):
            continue
        splits = [_split(line, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)]
        for cells, dialect in sorted(splits, key=lambda split: -len(split[0])):
            named = [cell for cell in cells if cell.strip()]
            widest = named if len(named) > len(widest) and not found else widest
            if (column := find_column(cells, wanted, f"{name}, line {number}")) is None:
                continue
            if len(cells) > 1:
                return _Header(number, cells, column, dialect)
            # A lone "Text" may be a title, if a wider header comes straight after it.
            found = found or _Header(number, cells, column, {**dialect, "delimiter": _ONE_COLUMN})
        if found and number > found.line and line.strip():
            break
    if found is None and widest:
        raise no_column(widest, wanted, name)
    return found


def _split(line: str, delimiter: str) -> tuple[list[str], dict[str, Any]]:
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
    try:
        return next(csv.reader([line], **dialect), []), dialect
    except (csv.Error, ValueError):
        return [], dialect


def _parses(open_file: Opener, name: str, header: _Header) -> bool:
    try:
        for _ in _cells(open_file, name, header):
            pass
    except InputError:
        return False
    return True


def _cells(open_file: Opener, name: str, header: _Header) -> Iterator[tuple[str, str, str]]:
    index = header.cells.index(header.column)
    named = max(place for place, cell in enumerate(header.cells, 1) if cell.strip())
    with open_file() as file:
        reader = csv.reader(itertools.islice(_lines(file, name), header.line, None), strict=True, **header.dialect)
        while True:
            where = f"{name}, line {header.line + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(where) from None
                raise InputError(
                    f"{where}: a quote in this row is unclosed or misplaced. "
                    "Put quotes around the whole cell, and double those inside it."
                ) from None
            # Joining files repeats the header.
            if not "".join(cells).strip(" \t\n\x1a") or [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells:
                continue
            if len(cells) < named or "".join(cells[len(header.cells) :]).strip():
                raise InputError(
                    f"{where}: the row has {len(cells)} cell{'s' * (len(cells) > 1)} but the header has "
                    f"{len(header.cells)}. Correct the row; a cell that holds {header.dialect['delimiter']!r} "
                    "or a line break needs quotes."
                )
            yield cells[index], header.column, where
