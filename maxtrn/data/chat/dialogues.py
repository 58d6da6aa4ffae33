"""Recognising a row of fine-tuning data by its fields."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtrn.data.chat.turns import BadRow, Message, holds_turns, parsed, plain, read_tools, read_turns, text_of
from maxtrn.data.formats.records import Row
from maxtrn.errors import InputError, listing
from maxtrn.registry import Rows
from maxtrn.tokenizers.chat_templates import render_prompt

Layout = dict[str, tuple[str, ...]]  # For some of `ROW_FIELDS`, their usual names in order of preference.
_MESSAGES: Layout = {"messages": ("messages", "conversations", "conversation")}
_PROMPT: Layout = {"prompt": ("prompt", "instruction", "question", "query")}
_COMPLETION: Layout = {"completion": ("completion", "response", "output", "answer")}
_PAIR: Layout = {"chosen": ("chosen",), "rejected": ("rejected",)}
_OPTIONAL: Layout = {
    "system": ("system", "system_prompt"),
    "context": ("context", "input"),
    "tools": ("tools", "functions"),
}
# A row has the first layout whose fields it fills.
_PLAIN: list[Layout] = [_PROMPT | _PAIR, _MESSAGES | _PAIR, _MESSAGES, _PROMPT | _COMPLETION]
# A row of those that had lost a field would pass for one of these, so they are taken only where a file begins so.
_LESSER: list[Layout] = [
    {"prompt": ("input",)} | _PAIR,
    _PAIR,
    {"prompt": ("input", "text")} | _COMPLETION,
    {"prompt": ("text",), "completion": ("label", "category", "intent", "sentiment")},
    {"prompt": ("text",)},
]
_FIX = "Correct the row, name its fields as in data.fields.completion=COLUMN"


def kind_of_dialogue(row: Row) -> Rows | None:
    """Whether the row is a pair or a chat, if it has the usual columns of one."""
    for layout in (_PAIR, *_PLAIN):
        if all(row.place(names, "data.fields") is not None for names in layout.values()):
            return Rows.PAIRS if "chosen" in layout else Rows.CHAT
    return None


class Dialogue(NamedTuple):
    """What comes before the replies, and the ways that it goes on: one, or the chosen and the rejected."""

    prompt: list[Message]
    endings: list[list[Message]]  # The assistant's turns among these are what is learned.
    form: str  # `chat`; `strings`, which need no template; or `raw`, which take none.
    tools: list[Any] | None
    where: str


class Reader:
    """Reads the rows of one input. `fields` maps some of `ROW_FIELDS` to its columns."""

    def __init__(self, fields: Mapping[str, str], pairs: bool, template: str | None = None) -> None:
        self._template = template
        self._pairs, named = pairs, {key: (column,) for key, column in fields.items()}
        self._optional: Layout = {key: named.get(key, names) for key, names in _OPTIONAL.items()}

        def suited(layouts: list[Layout]) -> list[Layout]:
            wanted = named.keys() - _OPTIONAL.keys() | ({"chosen"} if pairs else set())
            return [
                {key: named.get(key, names) for key, names in one.items()} for one in layouts if wanted <= one.keys()
            ]

        self._plain, self._lesser = suited(_PLAIN), suited(_LESSER)
        if not self._plain:
            raise InputError(f"data.fields has {listing(fields)}, which no {'pair' if pairs else 'row'} has together.")
        self._first: dict[str, Any] = {}  # The columns of the first row that was whole.
        self._unseen = {key: column for key, column in fields.items() if key in _OPTIONAL}

    @property
    def header(self) -> tuple[str, ...]:
        """Names, of which a table's header has one."""
        return tuple(
            dict.fromkeys(name for one in self._plain + self._lesser for names in one.values() for name in names)
        )

    @property
    def columns(self) -> str:
        """Those that were read, for people."""
        return ", ".join(str(name) for name in self._first.values())

    def check_fields(self, name: str) -> None:
        """Once all of the input `name` is read. Any one row may lack an optional field, but not all that are mapped."""
        for key, column in self._unseen.items() if self._first else ():
            raise InputError(f"{name}: no row has the {column!r} field of data.fields.{key}. Correct it, or unset it.")

    def read(self, row: Row) -> Dialogue | None:
        """None for a reply that is labelled as one not to give."""
        self._unseen = {key: name for key, name in self._unseen.items() if row.place(name, "data.fields") is None}
        columns = self._columns(row)
        cells = {key: plain(row.values[row.names.index(name)]) for key, name in columns.items()}
        prompt, form = self._prompt(row, cells, columns)
        # With no prompt of its own, even a chosen reply alone is found by where it parts from the rejected.
        sides = [key for key in ("chosen", "rejected", "completion") if key in columns]
        if sides := sides[: 1 + (self._pairs or not prompt)]:
            prompt, endings, form = _endings(prompt, {str(columns[key]): cells[key] for key in sides}, form, row.where)
            endings = endings[: 1 + self._pairs]
        elif "messages" in columns:
            prompt, endings = [], [prompt]
        else:
            prompt, endings, form = [], [[{"role": "assistant", "content": prompt[-1]["content"]}]], "raw"
        for turns in endings:
            _check_replies(turns, row.where)
        system = text_of(cells.get("system"), "'system'", row.where)
        if system.strip() and form != "raw" and (prompt or endings[0])[0]["role"] != "system":
            prompt, form = [{"role": "system", "content": system}, *prompt], "chat"
        self._first = self._first or columns
        tools = read_tools(cells.get("tools"), row.where)
        label = row.place("label", "data.fields")
        is_verdict = label is not None and "chosen" not in columns and row.names[label] not in columns.values()
        if is_verdict and str(_cell(row, "label")).strip().lower() == "false":
            return None
        return Dialogue(prompt, endings, "chat" if tools else form, tools, row.where)

    def _columns(self, row: Row) -> dict[str, Any]:
        """The column of each field that the row has."""
        # Joined data sets have nulls in each other's columns, which a CSV file has as blanks.
        cells = [(name, cell) for name, cell in zip(row.names, map(plain, row.values), strict=True) if cell is not None]
        filled, written = tuple(name for name, _ in cells), tuple(name for name, cell in cells if cell != "")
        begins: Layout = {key: (name,) for key, name in self._first.items() if key not in _OPTIONAL}
        if begins:
            lesser = [*(one for one in self._lesser if one.keys() > begins.keys()), begins]
        elif _found(_PROMPT, row.names, row.where):
            lesser = []
        else:
            lesser = [one for one in self._lesser if len(_found(one, row.names, row.where)) == len(one)][:1]
        tries = [*((one, written) for one in self._plain), *((one, filled) for one in self._plain + lesser)]
        for layout, names in tries:
            if len(_found(layout, names, row.where)) == len(layout):
                found = _found(layout, filled, row.where)  # No other column stands in for a blank one.
                others = tuple(name for name in filled if name not in found.values())
                optional = _found(self._optional, others, row.where)
                return found | {key: name for key, name in optional.items() if key != "context" or "prompt" in found}
        # With no row to go by, it is the layout that this one comes nearest.
        likely = lesser[-1:] or self._plain
        nearest = min(likely, key=lambda one: 2 * len(one) - 3 * len(_found(one, row.names, row.where)))
        key = next(key for key in nearest if key not in _found(nearest, filled, row.where))
        if empty := _found(nearest, row.names, row.where).get(key):
            raise BadRow(row.where, "an empty field", f"{empty!r} is empty")
        fault = f"there is no {nearest[key][0]!r} field. Found: {listing(row.names) or 'none'}"
        raise BadRow(row.where, "a missing field", fault, "Correct or remove the row" if begins else _FIX)

    def _prompt(self, row: Row, cells: dict[str, Any], columns: dict[str, Any]) -> tuple[list[Message], str]:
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
                    self._template, **parts, row=dict(zip(row.names, map(plain, row.values), strict=True))
                )
            except InputError as error:
                raise BadRow(
                    row.where, "fields that the template lacks", str(error), "Correct the row or the template"
                ) from None
            return [{"role": "user", "content": request}], "raw"
        history = _history(_cell(row, "history"), row.where)
        is_instruction = history or str(columns[key]).strip().lower() == "instruction"
        return [*history, {"role": "user", "content": request}], "chat" if is_instruction else "strings"


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that the two have in common."""
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        same, most = (middle, most) if first[same:middle] == second[same:middle] else (same, middle - 1)
    return same


def _found(layout: Layout, names: tuple[Any, ...], where: str) -> dict[str, Any]:
    """The one of `names` for each field of `layout` that has one."""
    places = {key: Row(names, (), where).place(wanted, f"data.fields.{key}") for key, wanted in layout.items()}
    return {key: names[place] for key, place in places.items() if place is not None}


def _cell(row: Row, name: str) -> Any:
    place = row.place(name, "data.fields")
    return None if place is None else plain(row.values[place])


def _history(value: Any, where: str) -> list[Message]:
    """Alpaca's earlier turns: a list of [request, reply]."""
    pairs = parsed(value, "'history'", where) if value else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return read_turns(pairs, "'history'", where)
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_turns(turns, "'history'", where)


def _endings(
    prompt: list[Message], sides: dict[str, Any], form: str, where: str
) -> tuple[list[Message], list[list[Message]], str]:
    if not any(map(holds_turns, sides.values())):
        texts = [text_of(value, repr(name), where) for name, value in sides.items()]
        if empty := [name for name, text in zip(sides, texts, strict=True) if not text.strip()]:
            raise BadRow(where, "an empty reply", f"the reply in {empty[0]!r} is empty")
        if not prompt and len(set(texts)) > 1:
            # The prompt is what the two share, up to the last whole word.
            shared = texts[0][: shared_length(*texts)]
            length = max(0, *map(shared.rfind, " \n"))
            prompt, texts = [{"role": "user", "content": shared[:length]}], [text[length:] for text in texts]
        return prompt, [[{"role": "assistant", "content": text}] for text in texts], form
    endings = [
        read_turns(value if holds_turns(value) else {"role": "assistant", "content": value}, repr(name), where)
        for name, value in sides.items()
    ]
    if all(turns and turns[0]["role"] in ("system", "user") for turns in endings):
        # Whole conversations: any separate prompt only repeats their start.
        length = shared_length(endings[0][:-1], endings[-1][:-1])
        prompt, endings = endings[0][:length], [turns[length:] for turns in endings]
    return prompt, endings, "chat"


def _check_replies(turns: list[Message], where: str) -> None:
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    if not replies:
        raise BadRow(where, "no reply", "there is no turn of the assistant's, and so nothing to learn")
    if any(not (turn["content"].strip() or "tool_calls" in turn) for turn in replies):
        raise BadRow(where, "an empty reply", "a reply of the assistant's is empty")
