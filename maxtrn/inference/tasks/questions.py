"""Reads a file in one of CORE's three forms, and checks every row."""

from typing import NamedTuple

from maxtrn.config.schema import DataConfig
from maxtrn.data.chat.turns import BadRow, parse_cell, to_plain
from maxtrn.data.formats.records import NoTextColumn, Row, as_written
from maxtrn.data.formats.table import FORMATS, detect_format
from maxtrn.data.sources import Source, find_sources
from maxtrn.errors import InputError, listing
from maxtrn.storage.files import JsonValue
from maxtrn.tokenizers.tokenizer import check_text

MULTIPLE_CHOICE = "multiple_choice"
SCHEMA = "schema"
LANGUAGE_MODELING = "language_modeling"
FIELDS = {
    MULTIPLE_CHOICE: ("query", "choices", "gold"),
    SCHEMA: ("context_options", "continuation", "gold"),
    LANGUAGE_MODELING: ("context", "continuation"),
}
_FORMS_IN_WORDS = "; ".join(", ".join(fields) for fields in FIELDS.values())
_FIX = "Correct or remove the row."


class Question(NamedTuple):
    """One row of a task.

    Attributes:
        options: Each way to answer, as a context and its continuation. A row to complete has only the right one.
        gold: The index of the right option.
        where: The file and line.
    """

    options: list[tuple[str, str]]
    gold: int
    where: str


class Questions(NamedTuple):
    """A file's rows, their form, which is a key of `FIELDS`, and the columns that the form has no use for."""

    rows: list[Question]
    form: str
    unread: list[str]


def read_questions(name: str, setting: str, form: str | None = None) -> Questions:
    """Returns the rows of the one file `name`. Unless `form` is given, the first row's fields tell it."""
    source, *others = find_sources(name, setting, DataConfig())
    if others:
        raise InputError(
            f"{name} stands for {len(others) + 1} files, and a task is one. Name each, with commas between."
        )
    questions = []
    unread: dict[str, None] = {}
    for row in _rows_of(source):
        form = form or _form_of(row)
        indexes = {field: row.column_index(field, "the task's fields") for field in FIELDS[form]}
        cells = {field: None if index is None else to_plain(row.values[index]) for field, index in indexes.items()}
        if missing := [field for field, cell in cells.items() if cell is None]:
            raise InputError(
                f"{row.where}: a {form} row needs {listing(missing)}, and its columns are {listing(row.names)}. "
                "Fill in the cells, or rename the columns."
            )
        questions.append(_question(form, cells, row.where))
        unread |= {str(column): None for index, column in enumerate(row.names) if index not in indexes.values()}
    if not (questions and form):
        raise InputError(f"{source.name} has no rows. Check the path.")
    return Questions(questions, form, list(unread))


def _rows_of(source: Source) -> list[Row]:
    file_format = source.path and detect_format(source.path)
    if source.path and not (file_format and FORMATS[file_format].read_rows):
        raise InputError(f"{source.name} is not a table of questions. Save them as JSON Lines, in a .jsonl file.")
    try:
        rows = list(source.read_rows(("gold", "continuation")))
    except NoTextColumn as error:
        raise InputError(f"{error.fault} A task has one of these sets of fields: {_FORMS_IN_WORDS}.") from None
    return [row for row in rows if any(to_plain(cell) not in (None, "") for cell in row.values)]


def _form_of(row: Row) -> str:
    def has(field: str) -> bool:
        return row.column_index(field, "the task's fields") is not None

    # A row that has lost one field is still told by another, so that the message names the one that is lost.
    if has("choices") or has("query"):
        return MULTIPLE_CHOICE
    if has("context_options"):
        return SCHEMA
    if has("context") or has("continuation"):
        return LANGUAGE_MODELING
    raise InputError(
        f"{row.where}: the row is in none of CORE's forms. It has {listing(row.names)}, and needs one of these sets of "
        f"fields: {_FORMS_IN_WORDS}. For any other task, write a YAML file for lm-evaluation-harness."
    )


def _question(form: str, cells: dict[str, JsonValue], where: str) -> Question:
    def text(value: JsonValue, field: str) -> str:
        if not isinstance(value, str | int | float):
            raise InputError(f"{where}: {field!r} must be text, not {value!r:.60}. {_FIX}")
        return check_text(as_written(value), where)

    def texts(field: str) -> list[str]:
        try:
            items = parse_cell(cells[field], repr(field), where)  # A CSV cell holds its list as text.
        except BadRow:
            items = None
        if not isinstance(items, list) or len(items) < 2:
            raise InputError(
                f"{where}: {field!r} must be a list of two texts or more, not {cells[field]!r:.60}. {_FIX}"
            )
        return [text(item, field) for item in items]

    first = FIELDS[form][0]
    if isinstance(cells[first], str) and not cells[first].strip():
        raise InputError(f"{where}: {first!r} is empty, so the row asks nothing. {_FIX}")
    if form == MULTIPLE_CHOICE:
        options = [(text(cells["query"], "query"), choice) for choice in texts("choices")]
    else:
        continuation = text(cells["continuation"], "continuation")
        if not continuation:
            raise InputError(f"{where}: 'continuation' is empty, so there is nothing to score. {_FIX}")
        if form == LANGUAGE_MODELING:
            return Question([(text(cells["context"], "context").strip(), continuation)], 0, where)
        options = [(context, continuation) for context in texts("context_options")]

    gold = cells["gold"]
    indexes = {spelling: index for index in range(len(options)) for spelling in (str(index), f"{index}.0")}
    if isinstance(gold, bool) or str(gold).strip() not in indexes:
        raise InputError(
            f"{where}: 'gold' must be the index of the right option, from 0 to {len(options) - 1}, "
            f"not {gold!r:.60}. {_FIX}"
        )
    return Question(options, indexes[str(gold).strip()], where)
