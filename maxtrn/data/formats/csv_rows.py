"""Reads CSV and TSV as spreadsheets and people write them. Each row under the header is a document.

The header is the line that names the column that is wanted, so it may have a title above it. That line also gives the
delimiter. `csv.Sniffer` is not used, because it misreads ordinary files of text.
"""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.records import (
    MAX_CELLS,
    MAX_RECORD_CHARS,
    ColumnChoice,
    Piece,
    Row,
    check_no_zeros,
    find_column,
    mask_columns,
    no_column,
    row_document,
    too_large,
)
from maxtrn.errors import InputError, counted
from maxtrn.logs import log
from maxtrn.storage.text_files import open_text

if TYPE_CHECKING:
    from _csv import Reader

Opener = Callable[[], AbstractContextManager[TextIO]]  # The file is read more than once, each time from its start.

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a table of one column, in whose rows commas and semicolons are text.
_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 2**18


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    open_file = functools.partial(open_text, path, config.encoding)
    for cells, where in parse_documents(open_file, str(path), config):
        yield from row_document(cells, config, where)


def read_rows(path: Path, config: DataConfig, expected: ColumnChoice) -> Iterator[Row]:
    open_file = functools.partial(open_text, path, config.encoding)
    if header := _read_header(open_file, str(path), expected, config):
        yield from _rows(open_file, str(path), header)


def parse_documents(open_file: Opener, name: str, config: DataConfig) -> Iterator[tuple[dict[str, str], str]]:
    """Yields for each row its cell of text and any masks, by their columns' names, and where the row starts."""
    if header := _read_header(open_file, name, config.text_field, config):
        indexes = {
            column: header.cells.index(column) for column in (header.column, *mask_columns(header.cells, config))
        }
        for row in _rows(open_file, name, header):
            yield {column: row.values[index] for column, index in indexes.items()}, row.where


class _Dialect(NamedTuple):
    delimiter: str
    skips_spaces: bool  # Whether a space after a delimiter belongs to the delimiter.
    has_quotes: bool = True  # If not, a quote is text like any other character.

    def reader(self, lines: Iterable[str], strict: bool = False) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.skips_spaces,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            strict=strict,
        )


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int  # Counted from 1.
    cells: list[str]
    column: str  # The cell that names the column that was looked for.
    dialect: _Dialect
    version: int | None = None  # `data.version`.

    @functools.cached_property
    def named_width(self) -> int:
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @functools.cached_property
    def plain_names(self) -> list[str]:
        return [_plain_name(cell) for cell in self.cells]

    def fits(self, row: list[str]) -> bool:
        """Returns whether `row` is as wide as the header. Spreadsheets add or drop empty cells at a line's end."""
        return len(row) >= self.named_width and not "".join(row[len(self.cells) :]).strip()


def _read_header(open_file: Opener, name: str, choice: ColumnChoice, config: DataConfig) -> _Header | None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_file() as file:
        lines = list(itertools.islice(_lines(file, name), _HEADER_WITHIN_LINES))
    header = _find_header(lines, name, choice)
    header = header and dataclasses.replace(header, version=config.version)
    if header and header.dialect.delimiter == "\t":
        return _choose_quoting(open_file, name, header)
    return header


def _choose_quoting(open_file: Opener, name: str, quoted: _Header) -> _Header:
    """Returns the header with the quoting under which the whole file parses.

    Spreadsheets quote tab-separated cells, but most programs write them as they are.
    """

    def count_rows(header: _Header) -> int | None:
        try:
            return sum(1 for _ in _rows(open_file, name, header))
        except InputError:
            return None

    literal = dataclasses.replace(quoted, dialect=quoted.dialect._replace(has_quotes=False))
    literal_rows = count_rows(literal)
    if literal_rows is None:
        return quoted
    quoted_rows = count_rows(quoted)
    if quoted_rows is None:
        return literal
    if quoted_rows != literal_rows:
        log.warning(
            f"{name} has {quoted_rows:,} rows if its quotes enclose cells, as is assumed, and {literal_rows:,} if they "
            "are text. If they are text, save it as CSV or JSON Lines."
        )
    return quoted


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{name}, line {number}")
        yield line


def _find_header(lines: list[str], name: str, choice: ColumnChoice) -> _Header | None:
    """Returns the line that names the column `choice`, past any title, or None for a blank file."""
    candidates = _header_candidates(lines, name, choice)
    fitting = [header for header in candidates if _next_row_fits(header, lines)]
    if len(fitting) > 1:
        first, second = fitting[:2]
        is_adjacent = not "".join(lines[first.line : second.line - 1]).strip()
        # A lone "Text" is a title if a wider header comes straight after it.
        if is_adjacent and len(first.cells) == 1 < len(second.cells):
            return second
    return next(iter(fitting + candidates), None)


def _header_candidates(lines: list[str], name: str, choice: ColumnChoice) -> list[_Header]:
    """Returns each line that has a cell named `choice`. If there is none and the file is not blank, it is refused."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None  # Excel's way to give the delimiter.
    delimiters = declared[1] if declared else _DELIMITERS
    candidates: list[_Header] = []
    widest: list[str] = []
    header_shape: tuple[int, str] | None = None  # The last line's width and delimiter, if it looked like a header.
    for number, line in enumerate(lines, 1):
        if (declared and number == 1) or line.startswith("# "):
            continue
        if len(line) > _LONGEST_HEADER:  # It is a row, or too wide a header. Splitting it in every way would be slow.
            if not candidates:
                raise InputError(
                    f"{name}, line {number}: a header may have {_LONGEST_HEADER:,} characters and {MAX_CELLS:,} cells. "
                    "Check that the file is a table, with the names of its columns on top."
                )
            break
        splits = sorted((_split(line, delimiter) for delimiter in delimiters), key=lambda split: -len(split[0]))
        # The rows have begun, and in them a cell that says "text" is data.
        if any((len(cells), dialect.delimiter) == header_shape for cells, dialect in splits):
            break
        for cells, dialect in splits:
            column = find_column(cells, choice, f"{name}, line {number}")
            if column is not None:
                if len(cells) == 1:
                    dialect = dialect._replace(delimiter=_NO_DELIMITER)
                candidates.append(_Header(number, cells, column, dialect))
                break
        cells, dialect = splits[0]
        widest = max(widest, [cell for cell in cells if cell.strip()], key=len)
        are_names = len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w .-]*", cell.strip()) for cell in cells)
        header_shape = (len(cells), dialect.delimiter) if are_names else None
    if widest and not candidates:
        raise no_column(widest, choice, name)
    return candidates


def _next_row_fits(header: _Header, lines: list[str]) -> bool:
    rows = (
        cells
        for cells in header.dialect.reader(lines[header.line :])
        if len(cells) <= MAX_CELLS and "".join(cells).strip()
    )
    return header.fits(next(rows, header.cells))


def _split(line: str, delimiter: str) -> tuple[list[str], _Dialect]:
    dialect = _Dialect(delimiter, skips_spaces=f"{delimiter} " in line)
    try:
        return next(dialect.reader([line]), []), dialect
    except (csv.Error, ValueError):
        return [], dialect


def _rows(open_file: Opener, name: str, header: _Header) -> Iterator[Row]:
    names = tuple(header.cells)
    widths = _Widths(header)
    with open_file() as file:
        reader = header.dialect.reader(itertools.islice(_lines(file, name), header.line, None), strict=True)
        while True:
            where = f"{name}, line {header.line + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):  # The csv module has one class for all its errors.
                    raise too_large(where) from None
                raise InputError(
                    f"{where}: a quote in this row is unclosed or misplaced. "
                    "Put quotes around the whole cell, and double those inside it."
                ) from None
            if len(cells) > MAX_CELLS:
                raise InputError(f"{where}: the row is over the limit of {MAX_CELLS:,} cells. Correct or remove it.")
            text = "".join(cells)
            if not text.strip(" \t\n\x1a") or _repeats_header(cells, header, where):
                continue
            if not header.fits(cells):
                raise _misfit(header, len(cells), where)
            if header.version != 1:
                check_no_zeros(text, where)
                widths.check(cells, where)
            yield Row(names, cells, where)


def _repeats_header(cells: list[str], header: _Header, where: str) -> bool:
    """Returns whether a row is the header again, as where two files were joined. One in another order is refused."""
    if header.version == 1:
        return [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells
    names = header.plain_names
    if len(cells[0]) > 256 or _plain_name(cells[0]) not in names:  # That rules out nearly every row, quickly.
        return False
    found = [_plain_name(cell) for cell in cells]
    if len(names) == 1:  # Such a row may as well be a text. Only a byte-order mark shows that a file begins there.
        return cells[0].startswith("\ufeff")
    if found[: header.named_width] == names[: header.named_width] and not any(found[header.named_width :]):
        return True
    if set(found) - {""} == set(names) - {""}:
        raise InputError(
            f"{where}: a second header has the columns in another order, as if two tables were joined. "
            "Save them as separate files."
        )
    return False


def _plain_name(cell: str) -> str:
    # After a byte-order mark, the quotes around a cell are not taken for quotes.
    return re.sub(r"[\s_-]+", "_", cell.strip('\ufeff" \t').casefold())


class _Widths:
    """Finds a delimiter that was not quoted, where empty cells at the ends of lines would hide it."""

    def __init__(self, header: _Header) -> None:
        self._header = header
        self._longer: tuple[int, str] | None = None  # The width and the place of the first row wider than the header.
        self._ends_empty = False  # Whether a row of the header's own width has left its last cell empty.

    def check(self, cells: list[str], where: str) -> None:
        header = self._header
        if len(cells) > header.named_width and "".join(cells[header.named_width :]).strip():
            raise InputError(
                f"{where}: the row has text under no column's name. Name the column, or if a cell holds "
                f"{header.dialect.delimiter!r}, put quotes around it."
            )
        if len(cells) > len(header.cells):
            self._longer = self._longer or (len(cells), where)
        elif not cells[header.named_width - 1]:
            self._ends_empty = True
        # If the last column may be empty, a row that is one cell wider looks just like one that has been shifted.
        if self._longer and self._ends_empty:
            raise _misfit(header, *self._longer)


def _misfit(header: _Header, width: int, where: str) -> InputError:
    return InputError(
        f"{where}: the row has {counted(width, 'cell')} but the header has {len(header.cells)}. "
        f"Correct the row; a cell that holds {header.dialect.delimiter!r} or a line break needs quotes."
    )
