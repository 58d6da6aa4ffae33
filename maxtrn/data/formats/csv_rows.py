"""CSV and TSV as spreadsheets and people write them."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

from maxtrn.data.formats.records import MAX_RECORD_CHARS, Row, Wanted, find_column, no_column, too_large
from maxtrn.errors import InputError
from maxtrn.logs import log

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

    @functools.cached_property
    def _named(self) -> int:
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())

    def fits(self, row: list[str]) -> bool:
        """Spreadsheets add empty cells at the end of a line, or leave them off."""
        return len(row) >= self._named and not "".join(row[len(self.cells) :]).strip()


def csv_cells(open_file: Opener, name: str, wanted: str | None) -> Iterator[tuple[str, str, str]]:
    """For each row: the text cell, its column's name, and where the row starts."""
    if header := _header(open_file, name, wanted):
        index = header.cells.index(header.column)
        yield from ((row.values[index], header.column, row.where) for row in _rows(open_file, name, header))


def csv_rows(open_file: Opener, name: str, wanted: Wanted) -> Iterator[Row]:
    """The rows under the header, which is the line that names the column `wanted`."""
    if header := _header(open_file, name, wanted):
        yield from _rows(open_file, name, header)


def _header(open_file: Opener, name: str, wanted: Wanted) -> _Header | None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_file() as file:
        header = _find_header(list(itertools.islice(_lines(file, name), _HEADER_WITHIN)), name, wanted)
    return _quoted_or_not(open_file, name, header) if header and header.dialect["delimiter"] == "\t" else header


def _quoted_or_not(open_file: Opener, name: str, quoted: _Header) -> _Header:
    """Spreadsheets quote tab-separated cells, but most programs write them as they are."""

    def count(header: _Header) -> int | None:
        try:
            return sum(1 for _ in _rows(open_file, name, header))
        except InputError:
            return None

    literal = dataclasses.replace(quoted, dialect={**quoted.dialect, "quoting": csv.QUOTE_NONE})
    if (as_literal := count(literal)) is None:
        return quoted
    if (as_quoted := count(quoted)) is None:
        return literal
    if as_quoted != as_literal:
        log.warning(
            f"{name} has {as_quoted:,} rows if its quotes enclose cells, as is assumed, and {as_literal:,} if they "
            "are text. If they are text, save it as CSV or JSON Lines."
        )
    return quoted


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{name}, line {number}")
        yield line


def _find_header(lines: list[str], name: str, wanted: Wanted) -> _Header | None:
    """The line that names the text column, past any title. None for a blank file."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None
    candidates: list[_Header] = []
    widest: list[str] = []
    table: tuple[int, str] | None = None  # Width and delimiter, once a line has looked like a header.
    for number, line in enumerate(lines, 1):
        if (declared and number == 1) or line.startswith("# "):
            continue
        splits = [_split(line, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)]
        splits.sort(key=lambda split: -len(split[0]))
        # Under a header, a cell that says "text" is data.
        if any((len(cells), dialect["delimiter"]) == table for cells, dialect in splits):
            break
        for cells, dialect in splits:
            if (column := find_column(cells, wanted, f"{name}, line {number}")) is not None:
                own = dialect if len(cells) > 1 else {**dialect, "delimiter": _ONE_COLUMN}
                candidates.append(_Header(number, cells, column, own))
                break
        cells, dialect = splits[0]
        widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
        are_names = len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w .-]*", cell.strip()) for cell in cells)
        table = (len(cells), dialect["delimiter"]) if are_names else None
    if not candidates and widest:
        raise no_column(widest, wanted, name)
    fitting = [header for header in candidates if _next_row_fits(header, lines)]
    # A lone "Text" is a title if a wider header comes straight after it.
    if len(fitting) > 1 and len(fitting[0].cells) == 1 < len(fitting[1].cells):
        return fitting[not "".join(lines[fitting[0].line : fitting[1].line - 1]).strip()]
    return next(iter(fitting + candidates), None)


def _next_row_fits(header: _Header, lines: list[str]) -> bool:
    rows = (cells for cells in csv.reader(lines[header.line :], **header.dialect) if "".join(cells).strip())
    return header.fits(next(rows, header.cells))


def _split(line: str, delimiter: str) -> tuple[list[str], dict[str, Any]]:
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
    try:
        return next(csv.reader([line], **dialect), []), dialect
    except (csv.Error, ValueError):
        return [], dialect


def _rows(open_file: Opener, name: str, header: _Header) -> Iterator[Row]:
    names = tuple(header.cells)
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
            if not header.fits(cells):
                raise InputError(
                    f"{where}: the row has {len(cells)} cell{'s' * (len(cells) > 1)} but the header has "
                    f"{len(header.cells)}. Correct the row; a cell that holds {header.dialect['delimiter']!r} "
                    "or a line break needs quotes."
                )
            yield Row(names, cells, where)
