"""Finds by trial what a chat template cannot write, and the other forms in which it may take tool calls."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence

from maxtrn.data.chat.rendering import ANSWER, ASK
from maxtrn.data.chat.turns import Message
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.chat_templates import Renderer, TemplateFailure
from maxtrn.tokenizers.template_edits import Gaps, fill_gaps
from maxtrn.tokenizers.tokenizer import Tokenizer

_WORD = "trial_word"


def find_gaps(tokenizer: Tokenizer, template: str) -> Gaps:
    """Returns what `template` leaves out or refuses."""

    def writes(render: Renderer, *messages: Message, tools: list[JsonObject] | None = None) -> bool:
        for form in call_forms(list(messages)):
            try:
                if _WORD in render(form, tools=tools):
                    return True
            except TemplateFailure:
                continue
        return False

    def calling(name: str) -> Message:
        call = {"type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
        return {**ANSWER, "content": "", "tool_calls": [call]}

    def offering(name: str) -> list[JsonObject]:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}}
        return [{"type": "function", "function": {"name": name, "description": "-", "parameters": parameters}}]

    with_parts = Renderer(tokenizer, fill_gaps(template, Gaps(strings=True)))
    trial = ({**ASK, "content": _WORD}, ANSWER)
    needs_parts = not writes(Renderer(tokenizer, template), *trial) and writes(with_parts, *trial)
    takes = functools.partial(writes, with_parts if needs_parts else Renderer(tokenizer, template))
    takes_calls = takes(ASK, calling(_WORD))
    return Gaps(
        tools=not takes(ASK, ANSWER, tools=offering(_WORD)),
        calls=not takes_calls,
        results=not takes(ASK, calling("f") if takes_calls else ANSWER, {"role": "tool", "content": _WORD}, ANSWER),
        system=not takes({"role": "system", "content": _WORD}, ASK, ANSWER),
        strings=needs_parts,
    )


def falls_into(gaps: Gaps, messages: Sequence[Message], tools: list[JsonObject] | None) -> bool:
    """Returns whether a dialogue has anything that `gaps` names."""
    if gaps.strings or (gaps.tools and tools):
        return True
    roles = {turn["role"] for turn in messages}
    has_calls = any("tool_calls" in turn for turn in messages)
    return (gaps.calls and has_calls) or (gaps.results and "tool" in roles) or (gaps.system and "system" in roles)


def call_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields `messages`, and then the same dialogue in each other form in which chat APIs give calls and results."""
    yield messages
    if not any("tool_calls" in turn or turn["role"] == "tool" for turn in messages):
        return
    changes = (_results_as_text, _with_ids, _arguments_as_text)
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            form = messages
            for change in chosen:
                changed = change(form)
                if changed == form:
                    break
                form = changed
            else:
                yield form


def _results_as_text(messages: list[Message]) -> list[Message]:
    return [
        turn
        if isinstance(turn["content"], str)
        else {**turn, "content": json.dumps(turn["content"], ensure_ascii=False)}
        for turn in messages
    ]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: JsonObject) -> JsonObject:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [
        {**turn, "tool_calls": list(map(as_text, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]


def _with_ids(messages: list[Message]) -> list[Message]:
    """Gives each call an id of 9 letters and digits, as Mistral's templates demand, and each result its call's."""
    changed = []
    unanswered: list[tuple[object, JsonObject]] = []  # Each call, after the id that the row gave it.
    for number, turn in enumerate(messages):
        if "tool_calls" in turn:
            unanswered = []
            for index, call in enumerate(turn["tool_calls"]):
                given = call.get("id")
                is_usable = isinstance(given, str) and len(given) == 9
                made = hashlib.sha256(ascii((messages[0], number, index)).encode()).hexdigest()[:9]
                unanswered.append((given, {**call, "id": given if is_usable else made}))
            turn = {**turn, "tool_calls": [call for _, call in unanswered]}
        elif turn["role"] == "tool" and unanswered:
            given_ids = [given for given, _ in unanswered]
            index = given_ids.index(turn.get("tool_call_id")) if turn.get("tool_call_id") in given_ids else 0
            _, call = unanswered.pop(index)
            turn = {"name": call["function"]["name"], **turn, "tool_call_id": call["id"]}
        changed.append(turn)
    return changed
