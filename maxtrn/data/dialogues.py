"""Recognising a row of fine-tuning data by its fields."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtrn.config.schema import ROW_FIELDS
from maxtrn.data.records import Row
from maxtrn.data.turns import BadRow, Message, holds_turns, parsed, plain, read_tools, read_turns, text_of
from maxtrn.errors import InputError, listing

# For each of `ROW_FIELDS`, its usual names in order of preference.
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt", "instruction", "question", "query", "input", "text"),
    "context": ("context", "input"),
    "completion": ("completion", "response", "output", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "tools": ("tools", "functions"),
}
_CLASSES = ("label", "category", "intent", "sentiment")  # Beside a `text` and no reply, the reply is its class.
_FIX = "Correct the row, name its fields as in data.fields.completion=COLUMN"


class Dialogue(NamedTuple):
    """What comes before the replies, and the ways that it goes on: one, or the chosen and the rejected."""

    prompt: list[Message]
    endings: list[list[Message]]  # The assistant's turns among these are what is learned.
    form: str  # `chat`; `strings`, which need no template; or `raw`, which take none.
    tools: list[Any] | None
    where: str


class Reader:
    """Reads the rows of one input. `fields` maps some of `ROW_FIELDS` to its columns."""

    def __init__(self, fields: Mapping[str, str], pairs: bool) -> None:
        self._fields, self._pairs = fields, pairs
        self._first: dict[str, Any] = {}  # The columns of the first row that was whole.

    @property
    def header(self) -> tuple[str, ...]:
        """Names, of which a table's header has one."""
        usual = (name for key in ("messages", "chosen", "completion", "prompt") for name in _USUAL[key])
        return (*self._fields.values(), *usual)

    @property
    def columns(self) -> str:
        """Those that were read, for people."""
        return ", ".join(str(name) for name in self._first.values())

    def read(self, row: Row) -> Dialogue | None:
        """None for a reply that is labelled as one not to give."""
        columns = self._columns(row)
        cells = {key: plain(row.values[row.names.index(name)]) for key, name in columns.items()}
        prompt, form = self._prompt(row, cells, columns)
        sides = [key for key in ("chosen", "rejected", "completion") if key in columns][: 1 + self._pairs]
        if sides:
            prompt, endings, form = _endings(prompt, {str(columns[key]): cells[key] for key in sides}, form, row.where)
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
        is_bad = columns.get("completion") in _USUAL["completion"] and str(_cell(row, "label")).lower() == "false"
        return None if is_bad else Dialogue(prompt, endings, "chat" if tools else form, tools, row.where)

    def _columns(self, row: Row) -> dict[str, Any]:
        """The column of each field that the row's layout has."""
        found: dict[str, Any] = {}
        # Joined data sets have nulls in each other's columns.
        filled = Row(
            tuple(name for name, value in zip(row.names, row.values, strict=True) if plain(value) is not None),
            (),
            row.where,
        )
        for key in sorted(ROW_FIELDS, key=lambda key: key not in self._fields):
            usual = tuple(name for name in _USUAL[key] if not _among(name, found.values(), row.where))
            wanted = self._fields.get(key) or usual
            if wanted and (place := filled.place(wanted, f"data.fields.{key}")) is not None:
                found[key] = filled.names[place]
            elif (
                key in self._fields
                and row.place(wanted, f"data.fields.{key}") is None
                and key not in ("system", "context", "tools")
            ):
                raise self._missing(row, self._fields[key])
        is_text = _among("text", [found.get("prompt")], row.where) and "prompt" not in self._fields
        if "messages" in found and not (found.keys() & {"chosen", "rejected"}):
            found = {key: name for key, name in found.items() if key in ("messages", "system", "tools")}
        elif "messages" in found or found.keys() & {"chosen", "rejected"}:
            unused = {"completion", *(("prompt", "context") if "messages" in found or is_text else ())}
            found = {key: name for key, name in found.items() if key not in unused}
        elif (
            is_text
            and "completion" not in found
            and (place := row.place(_CLASSES, "data.fields.completion")) is not None
        ):
            found["completion"] = row.names[place]
        self._check_whole(row, found, is_text)
        return found

    def _check_whole(self, row: Row, found: dict[str, Any], is_text: bool) -> None:
        if self._pairs or found.keys() & {"chosen", "rejected"}:
            needed = ["chosen", "rejected"][: 1 + self._pairs]
        elif "messages" in found:
            needed = []
        elif not found.keys() & {"prompt", "completion"}:
            needed = ["messages" if "messages" in self._first or not self._first else "prompt"]
        else:
            needed = (
                ["prompt"]
                if is_text and not self._first.keys() & {"completion", "messages"}
                else ["prompt", "completion"]
            )
        for key in needed:
            if key not in found:
                raise self._missing(row, self._first.get(key, key))
        # Without its prompt an Alpaca row would pass for one of input and output, and a pair for one of whole texts.
        first = self._first.get("prompt")
        if first is not None and "messages" not in found and found.get("prompt") != first:
            is_stand_in = _among("input", [found.get("prompt")], row.where) and found.get(
                "completion"
            ) == self._first.get("completion")
            if (
                is_stand_in
                or (is_text and "prompt" in found)
                or ("prompt" not in found and not holds_turns(_cell(row, found["chosen"])))
            ):
                raise self._missing(row, first)

    def _missing(self, row: Row, name: Any) -> InputError:
        if row.place(str(name), "data.fields") is not None:
            return BadRow(row.where, "an empty field", f"{name!r} is empty")
        fix = "Correct or remove the row" if self._first else _FIX
        return BadRow(
            row.where, "a missing field", f"there is no {name!r} field. Found: {listing(row.names) or 'none'}", fix
        )

    def _prompt(self, row: Row, cells: dict[str, Any], columns: dict[str, Any]) -> tuple[list[Message], str]:
        key = "messages" if "messages" in columns else "prompt"
        if key not in columns:
            return [], "raw"
        if key == "messages" or holds_turns(cells[key]):
            return read_turns(cells[key], repr(columns[key]), row.where), "chat"
        texts = [text_of(cells.get(part), repr(columns.get(part)), row.where) for part in ("prompt", "context")]
        if not (request := "\n\n".join(text for text in texts if text.strip())):
            raise BadRow(row.where, "an empty field", f"{columns[key]!r} is empty")
        history = _history(_cell(row, "history"), row.where)
        is_instruction = history or _among("instruction", [columns[key]], row.where)
        return [*history, {"role": "user", "content": request}], "chat" if is_instruction else "strings"


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that the two have in common."""
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        same, most = (middle, most) if first[same:middle] == second[same:middle] else (same, middle - 1)
    return same


def _among(name: str, columns: Any, where: str) -> bool:
    return Row(tuple(columns), (), where).place(name, "data.fields") is not None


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
