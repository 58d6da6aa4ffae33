"""Reads a row of fine-tuning data as a `Dialogue`. A row's schema is recognised by the names of its columns."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from maxtrn.data.chat.turns import BadRow, Message, holds_turns, parse_cell, read_tools, read_turns, text_of, to_plain
from maxtrn.data.formats.records import ColumnName, Row
from maxtrn.errors import InputError, listing
from maxtrn.registry import Rows
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.chat_templates import render_prompt

Schema = dict[str, tuple[str, ...]]  # For some of `ROW_FIELDS`, their usual names in order of preference.
Columns = dict[str, ColumnName]  # For some of `ROW_FIELDS`, the column that holds it in a row.
# A `chat` needs a template, `strings` use one only if the tokenizer has it, and `raw` text takes none.
Form = Literal["chat", "strings", "raw"]

_MESSAGES: Schema = {"messages": ("messages", "conversations", "conversation")}
_PROMPT: Schema = {"prompt": ("prompt", "instruction", "question", "query")}
_COMPLETION: Schema = {"completion": ("completion", "response", "output", "answer")}
_PAIR: Schema = {"chosen": ("chosen",), "rejected": ("rejected",)}
_OPTIONAL: Schema = {
    "system": ("system", "system_prompt"),
    "context": ("context", "input"),
    "tools": ("tools", "functions"),
}
# A row has the first schema whose fields it fills.
_USUAL: list[Schema] = [_PROMPT | _PAIR, _MESSAGES | _PAIR, _MESSAGES, _PROMPT | _COMPLETION]
# A row of those that had lost a field would pass for one of these, so they are taken only where a file begins so.
_FALLBACK: list[Schema] = [
    {"prompt": ("input",)} | _PAIR,
    _PAIR,
    {"prompt": ("input", "text")} | _COMPLETION,
    {"prompt": ("text",), "completion": ("label", "category", "intent", "sentiment")},
    {"prompt": ("text",)},
]
_FIX = "Correct the row, name its fields as in data.fields.completion=COLUMN"


def kind_of_dialogue(row: Row) -> Rows | None:
    """Returns whether the row is a pair or a chat, or None if it has the usual columns of neither."""
    for schema in (_PAIR, *_USUAL):
        if all(row.column_index(names, "data.fields") is not None for names in schema.values()):
            return Rows.PAIRS if "chosen" in schema else Rows.CHAT
    return None


class Dialogue(NamedTuple):
    """What comes before the replies, and the ways that it goes on: one, or the chosen and the rejected."""

    prompt: list[Message]
    endings: list[list[Message]]  # The assistant's turns among these are what is learned.
    form: Form
    tools: list[JsonObject] | None
    where: str


class DialogueReader:
    """Reads the rows of one input.

    Args:
        fields: `data.fields`, which maps some of `ROW_FIELDS` to the input's columns.
        pairs: Whether a row must have a chosen and a rejected reply.
        template: `data.prompt_template`.
    """

    def __init__(self, fields: Mapping[str, str], pairs: bool, template: str | None = None) -> None:
        self._template = template
        self._pairs = pairs
        named = {key: (column,) for key, column in fields.items()}
        self._optional: Schema = {key: named.get(key, names) for key, names in _OPTIONAL.items()}

        def suited(schemas: list[Schema]) -> list[Schema]:
            wanted = named.keys() - _OPTIONAL.keys() | ({"chosen"} if pairs else set())
            return [
                {key: named.get(key, names) for key, names in one.items()} for one in schemas if wanted <= one.keys()
            ]

        self._usual = suited(_USUAL)
        self._fallback = suited(_FALLBACK)
        if not self._usual:
            raise InputError(f"data.fields has {listing(fields)}, which no {'pair' if pairs else 'row'} has together.")
        self._first_columns: Columns = {}  # The columns of the first row that was whole.
        self._unseen = {key: column for key, column in fields.items() if key in _OPTIONAL}

    @property
    def header(self) -> tuple[str, ...]:
        """The names of columns, of which a table's header must have at least one."""
        return tuple(
            dict.fromkeys(name for one in self._usual + self._fallback for names in one.values() for name in names)
        )

    @property
    def columns(self) -> str:
        """The columns that were read, in words."""
        return ", ".join(str(name) for name in self._first_columns.values())

    def check_fields(self, name: str) -> None:
        """Refuses an optional field of `data.fields` that no row had. Call it once the input `name` is all read."""
        if self._first_columns and self._unseen:
            key, column = next(iter(self._unseen.items()))
            raise InputError(f"{name}: no row has the {column!r} field of data.fields.{key}. Correct it, or unset it.")

    def read(self, row: Row) -> Dialogue | None:
        """Returns the row's dialogue, or None if its reply is labelled as one not to give. Raises `BadRow`."""
        self._unseen = {
            key: name for key, name in self._unseen.items() if row.column_index(name, "data.fields") is None
        }
        columns = self._columns(row)
        cells = {key: to_plain(row.values[row.names.index(name)]) for key, name in columns.items()}
        prompt, form = self._prompt(row, cells, columns)
        # With no prompt of its own, even a chosen reply alone is found by where it parts from the rejected.
        sides = [key for key in ("chosen", "rejected", "completion") if key in columns]
        sides = sides[:2] if self._pairs or not prompt else sides[:1]
        if sides:
            prompt, endings, form = _endings(prompt, {str(columns[key]): cells[key] for key in sides}, form, row.where)
            endings = endings[:2] if self._pairs else endings[:1]
        elif "messages" in columns:
            endings = [prompt]
            prompt = []
        else:  # A lone text is learned whole.
            endings = [[{"role": "assistant", "content": prompt[-1]["content"]}]]
            prompt = []
            form = "raw"
        for turns in endings:
            _check_replies(turns, row.where)
        system = text_of(cells.get("system"), "'system'", row.where)
        if system.strip() and form != "raw" and (prompt or endings[0])[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
            form = "chat"
        self._first_columns = self._first_columns or columns
        tools = read_tools(cells.get("tools"), row.where)
        label = row.column_index("label", "data.fields")
        is_verdict = label is not None and "chosen" not in columns and row.names[label] not in columns.values()
        if is_verdict and str(_cell(row, "label")).strip().lower() == "false":
            return None
        return Dialogue(prompt, endings, "chat" if tools else form, tools, row.where)

    def _columns(self, row: Row) -> Columns:
        """Returns the column of each field that the row has."""
        # Joined data sets have nulls in each other's columns, which a CSV file has as blanks.
        cells = [
            (name, cell) for name, cell in zip(row.names, map(to_plain, row.values), strict=True) if cell is not None
        ]
        filled = tuple(name for name, _ in cells)
        written = tuple(name for name, cell in cells if cell != "")
        begins: Schema = {key: (name,) for key, name in self._first_columns.items() if key not in _OPTIONAL}
        if begins:
            fallback = [*(one for one in self._fallback if one.keys() > begins.keys()), begins]
        elif _find_columns(_PROMPT, row.names, row.where):
            fallback = []
        else:
            fallback = [one for one in self._fallback if len(_find_columns(one, row.names, row.where)) == len(one)][:1]
        tries = [*((one, written) for one in self._usual), *((one, filled) for one in self._usual + fallback)]
        for schema, names in tries:
            if len(_find_columns(schema, names, row.where)) == len(schema):
                found = _find_columns(schema, filled, row.where)  # No other column stands in for a blank one.
                others = tuple(name for name in filled if name not in found.values())
                optional = _find_columns(self._optional, others, row.where)
                return found | {key: name for key, name in optional.items() if key != "context" or "prompt" in found}
        # With no row to go by, it is the schema that this one comes nearest.
        likely = fallback[-1:] or self._usual
        nearest = min(likely, key=lambda one: 2 * len(one) - 3 * len(_find_columns(one, row.names, row.where)))
        key = next(key for key in nearest if key not in _find_columns(nearest, filled, row.where))
        if empty := _find_columns(nearest, row.names, row.where).get(key):
            raise BadRow(row.where, "an empty field", f"{empty!r} is empty")
        fault = f"there is no {nearest[key][0]!r} field. Found: {listing(row.names) or 'none'}"
        raise BadRow(row.where, "a missing field", fault, "Correct or remove the row" if begins else _FIX)

    def _prompt(self, row: Row, cells: JsonObject, columns: Columns) -> tuple[list[Message], Form]:
        """Returns the turns that the row's `messages` or `prompt` hold, given its `cells` by field."""
        key = "messages" if "messages" in columns else "prompt"
        if key not in columns:
            return [], "raw"
        if key == "messages" or holds_turns(cells[key]):
            return read_turns(cells[key], repr(columns[key]), row.where), "chat"
        texts = [text_of(cells.get(part), repr(columns.get(part)), row.where) for part in ("prompt", "context")]
        if not (request := "\n\n".join(text for text in texts if text.strip())):
            raise BadRow(row.where, "an empty field", f"{columns[key]!r} is empty")
        if self._template:
            parts = {
                "prompt": texts[0],
                "context": texts[1],
                "system": text_of(cells.get("system"), "'system'", row.where),
            }
            try:
                request = render_prompt(
                    self._template, **parts, row=dict(zip(row.names, map(to_plain, row.values), strict=True))
                )
            except InputError as error:
                raise BadRow(
                    row.where, "fields that the template lacks", str(error), "Correct the row or the template"
                ) from None
            return [{"role": "user", "content": request}], "raw"
        history = _history(_cell(row, "history"), row.where)
        is_instruction = history or str(columns[key]).strip().lower() == "instruction"
        return [*history, {"role": "user", "content": request}], "chat" if is_instruction else "strings"


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two sequences have in common. Slices compare quickly, so it bisects."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _find_columns(schema: Schema, names: tuple[ColumnName, ...], where: str) -> Columns:
    """Returns the one of `names` that holds each field of `schema`, for the fields that have one."""
    row = Row(names, (), where)
    indexes = {key: row.column_index(choice, f"data.fields.{key}") for key, choice in schema.items()}
    return {key: names[index] for key, index in indexes.items() if index is not None}


def _cell(row: Row, name: str) -> JsonValue:
    index = row.column_index(name, "data.fields")
    return None if index is None else to_plain(row.values[index])


def _history(value: JsonValue, where: str) -> list[Message]:
    """Returns the earlier turns of an Alpaca row, which has them as a list of [request, reply]."""
    pairs = parse_cell(value, "'history'", where) if value else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return read_turns(pairs, "'history'", where)
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_turns(turns, "'history'", where)


def _endings(
    prompt: list[Message], sides: JsonObject, form: Form, where: str
) -> tuple[list[Message], list[list[Message]], Form]:
    """Returns a dialogue's prompt, endings and form. `sides` has the cell of each reply, by its column's name."""
    if not any(map(holds_turns, sides.values())):
        texts = [text_of(value, repr(name), where) for name, value in sides.items()]
        if empty := [name for name, text in zip(sides, texts, strict=True) if not text.strip()]:
            raise BadRow(where, "an empty reply", f"the reply in {empty[0]!r} is empty")
        if not prompt and len(set(texts)) > 1:
            # The prompt is what the two share, up to the last whole word.
            shared = texts[0][: shared_length(*texts)]
            length = max(0, *map(shared.rfind, " \n"))
            prompt = [{"role": "user", "content": shared[:length]}]
            texts = [text[length:] for text in texts]
        return prompt, [[{"role": "assistant", "content": text}] for text in texts], form
    endings = [
        read_turns(value if holds_turns(value) else {"role": "assistant", "content": value}, repr(name), where)
        for name, value in sides.items()
    ]
    if all(turns and turns[0]["role"] in ("system", "user") for turns in endings):
        # Whole conversations: any separate prompt only repeats their start.
        length = shared_length(endings[0][:-1], endings[-1][:-1])
        prompt = endings[0][:length]
        endings = [turns[length:] for turns in endings]
    return prompt, endings, "chat"


def _check_replies(turns: list[Message], where: str) -> None:
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    if not replies:
        raise BadRow(where, "no reply", "there is no turn of the assistant's, and so nothing to learn")
    if any(not (turn["content"].strip() or "tool_calls" in turn) for turn in replies):
        raise BadRow(where, "an empty reply", "a reply of the assistant's is empty")
