"""Reads chat turns, however a dataset spells them, as the messages that a chat template takes."""

import ast
import json
import math
import re
from collections.abc import Mapping

import numpy as np

from maxtrn.data.formats.records import Cell, as_written
from maxtrn.errors import InputError, listing
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.chat_templates import with_thought_keys
from maxtrn.tokenizers.tokenizer import check_text

# It has a `role` and a `content`, and may have `tool_calls`, a `weight` of 0, and any other keys of the row's turn.
Message = JsonObject
MAX_TURNS = 1024
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_THOUGHT_PARTS = ("thinking", "reasoning")
# How OpenAI, ms-swift, axolotl and LLaMA-Factory mark a reply as only context.
_LEARNING_FLAGS = ("weight", "loss", "train", "loss_weight")
_FLAGS = {**dict.fromkeys(("1", "1.0", "true"), True), **dict.fromkeys(("0", "0.0", "false"), False)}
# Turns in a table's cell, as JSON or as Python prints them.
_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|name|tool_calls|weight)["']\s*:""", re.I)
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w*)""", re.I)
_SAID = re.compile(r"""["'](content|value)["']\s*:""", re.I)


class BadRow(InputError):
    """A row that cannot be trained on. `kind` is the fault in a few words, by which such rows are counted."""

    def __init__(self, where: str, kind: str, fault: str, fix: str = "Correct or remove the row") -> None:
        super().__init__(f"{where}: {fault}. {fix}, or set data.skip_bad_rows=True.")
        self.kind = kind
        self.without_skipping = f"{where}: {fault}. {fix}."  # For a command that must answer every row.


def to_plain(value: Cell) -> JsonValue:
    """Returns a cell as JSON would hold it. Arrow gives arrays for lists, and nulls for keys that other rows have."""
    if type(value) is str:  # Most values are, and the tests below are slow.
        return value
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


def holds_turns(value: JsonValue) -> bool:
    """Returns whether a cell holds turns. A reply that is itself JSON, as `{"from": "Oslo", "value": 3}`, does not."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not ((opening := _OPENING.match(value)) and (speaker := _SPEAKER.search(value))):
        return False
    return bool(_SAID.search(value) and (opening[1] or speaker[1].lower() in _ROLES)) or speaker[1] == "assistant"


class TurnReader:
    """Reads the texts and the turns in a row's cells. In each method, `what` and `where` name the cell in messages."""

    def text(self, value: JsonValue, what: str, where: str) -> str:
        """Returns `value` as text. A null is empty, and a list is of parts such as `{"type": "text", "text": ...}`."""
        if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
            return "".join(self._part(part, ("text",), what, where) for part in value)
        if not isinstance(value, str | int | float | None):
            raise BadRow(where, "a field that is not text", f"{what} is not text, but {value!r:.60}")
        return check_text(as_written(value), where)

    def turns(self, value: JsonValue, what: str, where: str) -> list[Message]:
        """Returns the messages in `value`, which is a list of turns or a single one."""
        turns = to_plain(parse_cell(value, what, where)) if isinstance(value, str) else value
        turns = [turns] if isinstance(turns, dict) else turns
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise BadRow(where, "turns of another form", f"{what} is not a list of turns, but {value!r:.60}")
        if len(turns) > MAX_TURNS:
            raise BadRow(
                where, "too many turns", f"{what} has {len(turns):,} turns, over {MAX_TURNS:,}", "Split the row"
            )
        return [self._message(turn, f"turn {number} of {what}", where) for number, turn in enumerate(turns, 1)]

    def _message(self, turn: JsonObject, what: str, where: str) -> Message:
        keys = {str(key).strip().lower(): value for key, value in turn.items()}
        given = keys.pop("role" if "role" in keys else "from", None)
        if given is None:
            raise BadRow(
                where, "a missing field", f"{what} has no 'role' or 'from'. Found: {listing(turn) or 'nothing'}"
            )
        speaker = str(given).strip().lower()
        if speaker not in _ROLES:
            fix = "Use system, user, assistant or tool"
            raise BadRow(where, "an unknown role", f"{what} has the unknown role {given!r:.40}", fix)
        content = keys.pop("content" if "content" in keys else "value", None)
        calls = keys.pop("tool_calls", None) or keys.pop("function_call", None)
        if speaker == "function_call":  # ShareGPT gives a call a turn of its own.
            calls = content
            content = ""
        if content is None and not calls:
            raise BadRow(
                where, "a missing field", f"{what} has no 'content' or 'value'. Found: {listing(turn) or 'nothing'}"
            )
        message = self.finish({"role": _ROLES[speaker], "content": content}, keys, what, where)
        if calls:
            calls = parse_cell(calls, f"the tool call in {what}", where)
            message["tool_calls"] = [
                _call(call, what, where) for call in (calls if isinstance(calls, list) else [calls])
            ]
        return message

    def finish(self, message: Message, others: JsonObject, what: str, where: str) -> Message:
        """Makes text of the content of `message`, and adds the turn's `others` keys, which the template may read."""
        content = message["content"]
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        if is_parts and message["role"] == "assistant":
            thoughts = [
                self._part(part, _THOUGHT_PARTS, what, where) for part in content if part["type"] in _THOUGHT_PARTS
            ]
            content = [part for part in content if part["type"] not in _THOUGHT_PARTS]
            others = {THOUGHT_KEYS[0]: "".join(thoughts), **others} if thoughts else others
        # A tool's result stays an object or a list, since some templates write it as JSON themselves.
        if (
            message["role"] != "tool"
            or not isinstance(content, dict | list)
            or (is_parts and content[0]["type"] == "text")
        ):
            message["content"] = self.text(content, what, where)
        for key, value in others.items():
            if key in _LEARNING_FLAGS:
                if not _is_learned(message, key, value, what, where):
                    message["weight"] = 0
            elif key in THOUGHT_KEYS:
                message[key] = self.text(value, f"the {key} of {what}", where)
            else:
                message[key] = value
        return with_thought_keys(message) if others else message

    def _part(self, part: JsonObject, kinds: tuple[str, ...], what: str, where: str) -> str:
        if part["type"] not in kinds:
            raise BadRow(
                where, "a field that is not text", f"{what} is not text: it has a part of the type {part['type']!r:.40}"
            )
        keys = [key for key in ("text", "value", "content", *_THOUGHT_PARTS) if key in part]
        if len(keys) != 1:
            raise BadRow(where, "a missing field", f"a part of {what} must have one 'text'. Found: {listing(part)}")
        return self.text(part[keys[0]], what, where)


def _is_part(value: JsonValue) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_learned(message: Message, key: str, value: JsonValue, what: str, where: str) -> bool:
    flag = truth_value(value)
    if flag is None:
        raise BadRow(where, "a weight of another kind", f"{what} has the {key} {value!r:.40}", "Use 0 or 1")
    if flag and key == "train" and message["role"] != "assistant":
        raise BadRow(where, "a weight of another kind", f"{what} has train set, and only replies can be learned")
    return flag


def truth_value(value: JsonValue) -> bool | None:
    """Returns what a flag says, however a table spells it, or None if it is no flag."""
    return _FLAGS.get(str(value).strip().lower())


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
