"""Reads chat turns, however a dataset spells them, as the messages that a chat template takes."""

import ast
import json
import math
import re
from collections.abc import Mapping

import numpy as np

from maxtrn.data.formats.records import Cell
from maxtrn.errors import InputError, listing
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.tokenizer import check_text

Message = JsonObject  # It has a `role` and a `content`, and may have `tool_calls`, a `weight` and the keys of `_KEPT`.
MAX_TURNS = 1024
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking")
# Turns in a table's cell, as JSON or as Python prints them.
_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|name|tool_calls|weight)["']\s*:""", re.I)
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w*)""", re.I)
_SAID = re.compile(r"""["'](content|value)["']\s*:""", re.I)


class BadRow(InputError):
    """A row that cannot be trained on. `kind` is the fault in a few words, by which such rows are counted."""

    def __init__(self, where: str, kind: str, fault: str, fix: str = "Correct or remove the row") -> None:
        super().__init__(f"{where}: {fault}. {fix}, or set data.skip_bad_rows=True.")
        self.kind = kind


def to_plain(value: Cell) -> JsonValue:
    """Returns a cell as JSON would hold it. Arrow gives arrays for lists, and nulls for keys that other rows have."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: found for key, item in value.items() if (found := to_plain(item)) is not None}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def parse_cell(value: JsonValue, what: str, where: str) -> JsonValue:
    """Returns `value`, or if it is text, the JSON or Python literal that it spells. `what` names it in messages."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(parse(value.strip())))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise BadRow(where, "invalid JSON", f"{what} is not valid JSON: {value!r:.60}")


def text_of(value: JsonValue, what: str, where: str) -> str:
    """Returns `value` as text. A null is empty, and a list is of parts such as `{"type": "text", "text": ...}`."""
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(text_of(part.get("text"), what, where) for part in value)
    if not isinstance(value, str | int | float | None):
        raise BadRow(where, "a field that is not text", f"{what} is not text, but {value!r:.60}")
    return check_text("" if value is None else str(value), where)


def holds_turns(value: JsonValue) -> bool:
    """Returns whether a cell holds turns. A reply that is itself JSON, as `{"from": "Oslo", "value": 3}`, does not."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not ((opening := _OPENING.match(value)) and (speaker := _SPEAKER.search(value))):
        return False
    return bool(_SAID.search(value) and (opening[1] or speaker[1].lower() in _ROLES)) or speaker[1] == "assistant"


def read_turns(value: JsonValue, what: str, where: str) -> list[Message]:
    """Returns the messages in `value`, which is a list of turns or a single one."""
    turns = to_plain(parse_cell(value, what, where))
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(where, "turns of another form", f"{what} is not a list of turns, but {value!r:.60}")
    if len(turns) > MAX_TURNS:
        raise BadRow(where, "too many turns", f"{what} has {len(turns):,} turns, over {MAX_TURNS:,}", "Split the row")
    return [_message(turn, f"turn {number} of {what}", where) for number, turn in enumerate(turns, 1)]


def _message(turn: JsonObject, what: str, where: str) -> Message:
    turn = {str(key).strip().lower(): value for key, value in turn.items()}
    if (given := turn.get("role", turn.get("from"))) is None:
        raise BadRow(where, "a missing field", f"{what} has no 'role' or 'from'. Found: {listing(turn) or 'nothing'}")
    if (name := str(given).strip().lower()) not in _ROLES:
        raise BadRow(
            where,
            "an unknown role",
            f"{what} has the unknown role {given!r:.40}",
            "Use system, user, assistant or tool",
        )
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if name == "function_call":  # ShareGPT gives a call a turn of its own.
        calls = content
        content = ""
    if content is None and not calls:
        raise BadRow(where, "a missing field", f"{what} has no 'content' or 'value'. Found: {listing(turn)}")
    if _ROLES[name] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": _ROLES[name], "content": text_of(content, what, where)}
    message |= {key: turn[key] for key in _KEPT if turn.get(key)}
    if calls:
        calls = parse_cell(calls, f"the tool call in {what}", where)
        message["tool_calls"] = [_call(call, what, where) for call in (calls if isinstance(calls, list) else [calls])]
    if turn.get("weight", 1) not in (0, 1):
        raise BadRow(where, "a weight of another kind", f"{what} has the weight {turn['weight']!r:.40}", "Use 0 or 1")
    if turn.get("weight") == 0:
        message["weight"] = 0  # A reply that is only context.
    return message


def _call(call: JsonValue, what: str, where: str) -> JsonObject:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(where, "a missing field", f"the tool call in {what} has no 'name'")
    arguments = parse_cell(function.get("arguments") or function.get("parameters") or {}, f"the call in {what}", where)
    found = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **found} if "id" in call else found


def read_tools(value: JsonValue, where: str) -> list[JsonObject] | None:
    """Returns the schemas of the tools on offer, in the form that chat APIs give them."""
    if not value or (isinstance(value, str) and not value.strip()):
        return None
    tools = parse_cell(value, "'tools'", where) or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(where, "tools of another form", f"'tools' is not a list of schemas, but {value!r:.60}")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
