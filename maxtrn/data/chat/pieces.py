"""The pieces of a dialogue, each of which must reach the text that is trained on."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maxtrn.data.chat.turns import THOUGHT_KEYS, Message
from maxtrn.storage.files import JsonObject, JsonValue

_INLINE_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)
_SWITCHES = re.compile(r"/(no_)?think\b")  # Some templates obey these in a turn, and then remove them.


class DialoguePiece(NamedTuple):
    name: str  # As in "the system turn", for messages.
    text: str


class Reply(NamedTuple):
    """A reply's text in its two parts, whether the thought has a key of its own or is inside `<think>` tags."""

    thought: str
    answer: str
    is_inline: bool


def split_reply(message: Message) -> Reply:
    content = message["content"]
    thought = "\n".join(dict.fromkeys(message[key] for key in THOUGHT_KEYS if message.get(key)))
    if not thought and "</think>" in content and (inline := _INLINE_THOUGHT.fullmatch(content)):
        return Reply(inline[1].strip(), inline[2].strip(), is_inline=True)
    return Reply(thought.strip(), content.strip(), is_inline=False)


def turn_pieces(message: Message, with_thought: bool = True) -> list[DialoguePiece]:
    """Returns the texts of a turn, in the order in which templates write them."""
    role = message["role"]
    if role == "tool":
        return [DialoguePiece("a tool's result", text) for text in _leaves(message["content"])]
    if role != "assistant":
        pieces = [DialoguePiece(f"a turn of the role {role}", message["content"])]
        return [*pieces, DialoguePiece("the context", message["context"])] if "row" in message else pieces
    reply = split_reply(message)
    pieces = [DialoguePiece("a thought", reply.thought)] if reply.thought and with_thought else []
    if reply.answer:
        pieces.append(DialoguePiece("the text of a reply", reply.answer))
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = function["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) and arguments[:1] == "{" else arguments
        pieces += [DialoguePiece("a tool call", text) for text in (function["name"], *_leaves(arguments))]
    return pieces


def tool_pieces(tools: Sequence[JsonObject] | None) -> list[DialoguePiece]:
    """Returns each tool's name and description, and the names of its parameters."""
    texts = []
    for tool in tools or ():
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        texts += [
            function.get("name"),
            function.get("description"),
            *(properties if isinstance(properties, dict) else ()),
        ]
    return [DialoguePiece("a tool's schema", text) for text in texts if isinstance(text, str)]


def first_missing(pieces: Sequence[DialoguePiece], text: str) -> DialoguePiece | None:
    """Returns the first of `pieces` that `text` does not hold."""
    for piece in pieces:
        if not holds(text, piece.text):
            return piece
    return None


def holds(text: str, piece: str) -> bool:
    """Returns whether `text` has `piece`: as it is, escaped as in JSON or Python, or with other white space."""
    piece = piece.strip()
    if piece in text:
        return True
    quoted = (json.dumps(piece, ensure_ascii=False), json.dumps(piece), repr(piece))
    escaped = [form[1:-1] for form in quoted]
    if any(
        form in text for form in (*escaped, json.dumps(escaped[0], ensure_ascii=False)[1:-1], piece.replace("'", "\\'"))
    ):
        return True
    return "".join(_SWITCHES.sub("", piece).split()) in "".join(text.split())


def _leaves(value: JsonValue) -> Iterator[str]:
    """Yields the keys, the strings and the whole numbers in a value. Templates spell its other leaves in many ways."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield str(key)
            yield from _leaves(item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)
