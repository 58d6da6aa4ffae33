"""Renders a dialogue as one text, and writes what the template cannot take into other turns."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Callable
from itertools import dropwhile
from typing import NamedTuple

from maxtrn.config.schema import DataConfig
from maxtrn.data.chat.dialogues import Dialogue, shared_length
from maxtrn.data.chat.marking import Marked, Marker
from maxtrn.data.chat.rendering import ANSWER, ASK, STAND_IN
from maxtrn.data.chat.replies import read_template, stopping_at, with_named_ends
from maxtrn.data.chat.turns import BadRow, Message
from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.chat_templates import chat_template, render_chat
from maxtrn.tokenizers.template_edits import DEFAULT_TEMPLATE, fix_date
from maxtrn.tokenizers.tokenizer import MAX_TOKEN_CHARS, Tokenizer, check_text

Tools = list[JsonObject] | None


class _Support(NamedTuple):
    """Which kinds of content a template writes out."""

    system: bool
    tools: bool
    calls: bool
    text_with_calls: bool
    results: bool
    results_without_call: bool


class Version1Chat:
    """A tokenizer with the chat template that `data.chat_template` picks."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        setting = config.chat_template
        settings = dict(with_named_ends(tokenizer).conventions.config)
        if setting not in ("auto", "none"):
            settings["chat_template"] = read_template(setting)
        self.templates_strings = setting != "none" and bool(settings.get("chat_template"))
        self.template_name = setting if setting not in ("auto", "none") else "the tokenizer's template"
        if not settings.get("chat_template"):
            settings["chat_template"] = DEFAULT_TEMPLATE
            self.template_name = "the default template"
        if config.template_date and isinstance(settings["chat_template"], str):
            date = datetime.date.fromisoformat(config.template_date)
            settings["chat_template"] = fix_date(settings["chat_template"], date)
        self._tokenizer = tokenizer.under(dataclasses.replace(tokenizer.conventions, config=settings))
        self._mark = Marker(tokenizer)
        self._special = self._mark.special

    @property
    def identity(self) -> JsonValue:
        """Everything that the ids depend on, apart from the vocabulary."""
        config = self._tokenizer.conventions.config
        return (
            self.templates_strings,
            self._mark.opening,
            {key: config[key] for key in config if key.endswith(("_token", "_template"))},
        )

    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that a model tuned on chats keeps. It has the template, and stops as a turn ends."""
        [example], _ = self.encode(Dialogue([ASK], [[ANSWER]], "chat", None, "A trial chat"), 4096)
        return stopping_at(self._tokenizer, self._tokenizer.conventions.config, example)

    def encode(self, dialogue: Dialogue, max_tokens: int) -> tuple[list[Marked], bool]:
        """Returns each ending of `dialogue` after its prompt, and whether the template was used.

        Each is whole, or else has more than `max_tokens` tokens.
        """
        start = "".join(turn["content"] for turn in dialogue.prompt)
        is_raw = dialogue.form in ("raw", "text") or (
            dialogue.form == "strings" and (not self.templates_strings or self._is_templated(start.strip()))
        )
        found = []
        for ending in dialogue.endings:
            try:
                if is_raw:
                    text = start + ending[0]["content"]
                    spans = [(len(start), len(text))]
                else:
                    text, spans = self._render(
                        [*({**turn, "weight": 0} for turn in dialogue.prompt), *ending], dialogue.tools
                    )
            except InputError as error:
                fault = str(error).rstrip(".").replace("The", "the", 1)
                raise BadRow(
                    dialogue.where, "turns that the template refuses", fault, "Correct the row, set data.chat_template"
                ) from None
            found.append(self._mark(check_text(text, dialogue.where)[: max_tokens * MAX_TOKEN_CHARS], spans, is_raw))
        return found, not is_raw

    def _is_templated(self, prompt: str) -> bool:
        """Returns whether `prompt` has been through a template already. One that only mentions `</s>` has not."""
        special = tuple(self._special.values())
        return prompt.startswith(special) or prompt.endswith((*special, *filter(None, [self._generation_prompt])))

    def _after(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Returns what the template writes after the last of `messages`."""
        replaced = [*messages[:-1], {**messages[-1], "content": STAND_IN}]
        try:
            text = render_chat(self._tokenizer, replaced, add_generation_prompt=add_generation_prompt)
        except InputError:
            return ""
        return text.partition(STAND_IN)[2]

    @functools.cached_property
    def _generation_prompt(self) -> str:
        """What the template writes after a request, to ask for a reply."""
        return self._after(ASK, add_generation_prompt=True).strip()

    @functools.cached_property
    def _closing(self) -> str:
        """What ends a reply: all that follows it up to a special token, or all of that if there is none."""
        text = self._after(ASK, ANSWER).rstrip()
        stops = [at + len(token) for token in self._special.values() if (at := text.find(token)) >= 0]
        return text[: min(stops, default=None)]

    def _render(self, messages: list[Message], tools: Tools) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and the span of characters of each learned reply with what closes it."""
        messages, tools = self._adapt(messages, tools)
        render = functools.partial(render_chat, self._tokenizer, tools=tools)
        text = render(messages)
        spans = []
        replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0]
        for at in replies:
            start, stop = self._find_reply(render, text, messages, at)
            # A template may put more before a reply than it does when it asks for one, such as an empty thought.
            if (
                at
                and at == replies[-1]
                and text[:start].startswith(asked := render(messages[:at], add_generation_prompt=True))
            ):
                start = len(asked) if asked != render(messages[:at]) else start
            if text.startswith(self._closing, stop):
                stop += len(self._closing)
            spans.append((start, stop))
        return text, spans

    def _find_reply(self, render: Callable[..., str], text: str, messages: list[Message], at: int) -> tuple[int, int]:
        """Returns where in `text` the reply `messages[at]` is.

        It is what changes when it alone is replaced. That needs no markers in the template, and holds for
        templates that write earlier turns differently from the last.
        """
        replaced = [*messages[:at], {"role": "assistant", "content": STAND_IN}]
        later = messages[at + 1 :]
        try:
            other = render([*replaced, *later])
        except InputError:
            if not (later and later[0]["role"] == "tool" and self._closing):
                raise
            # It refuses a result that follows no call. So the call ends where a turn last closes before its result.
            start = shared_length(text, render([*replaced, *dropwhile(lambda turn: turn["role"] != "user", later)]))
            result = shared_length(text, render([*messages[: at + 1], {**later[0], "content": STAND_IN}, *later[1:]]))
            if (stop := text.rfind(self._closing, start, result)) < 0:
                raise InputError("The chat template does not close a tool call as it does a reply") from None
            return start, stop
        if STAND_IN not in other:
            raise InputError("The chat template leaves a reply out")
        start = shared_length(text, other)
        return start, len(text) - shared_length(text[start:][::-1], other[start:][::-1])

    def _adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Returns `messages` and `tools`, with what the template would drop or refuse written into other turns."""
        ids = [str(call.get("id", "")) for turn in messages for call in turn.get("tool_calls", ())]
        supports = self._support(tools is not None, min(map(len, ids), default=0))
        if tools and not supports.tools:
            offer = f"You can call these tools:\n<tools>\n{_json_lines(tools)}\n</tools>"
            if messages[0]["role"] == "system":
                offer = f"{messages[0]['content']}\n\n{offer}"
                messages = messages[1:]
            messages = [{"role": "system", "content": offer}, *messages]
            tools = None
        fitted: list[Message] = []
        is_called = False
        for turn in messages:
            if "tool_calls" in turn and not (
                supports.calls and (supports.text_with_calls or not turn["content"].strip())
            ):
                calls = [f"<tool_call>\n{_json_lines([call['function']])}\n</tool_call>" for call in turn["tool_calls"]]
                turn = {key: value for key, value in turn.items() if key != "tool_calls"}
                turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
            is_called = "tool_calls" in turn or (is_called and turn["role"] == "tool")
            if turn["role"] == "tool" and not (supports.results if is_called else supports.results_without_call):
                turn = {
                    "role": "user",
                    "content": f"<tool_response>\n{turn['content']}\n</tool_response>",
                    "joins": True,
                }
            if turn["role"] == "system" and not supports.system:
                turn = {"role": "user", "content": turn["content"], "joins": True}
            if fitted and fitted[-1].get("joins") and turn["role"] == "user":
                turn = {**turn, "content": f"{fitted.pop()['content']}\n\n{turn['content']}"}
            fitted.append(turn)
        return fitted, tools

    @functools.cache  # noqa: B019
    def _support(self, with_tools: bool, id_length: int) -> _Support:
        """Finds what the template writes out, by trying it. Some take only calls whose ids have one length."""
        word = "trial_word"
        template = chat_template(self._tokenizer, with_tools)
        schema = {"name": word, "description": "-", "parameters": {"type": "object", "properties": {}}}
        asks, answers = ({key: "a" * id_length} if id_length else {} for key in ("id", "tool_call_id"))
        result = {"role": "tool", "content": word, **answers}

        def calling(name: str, content: str = "") -> Message:
            call = {**asks, "type": "function", "function": {"name": name, "arguments": {}}}
            return {"role": "assistant", "content": content, "tool_calls": [call]}

        def writes(*messages: Message, tools: Tools = None) -> bool:
            try:
                return word in render_chat(self._tokenizer, messages, tools=tools, template=template)
            except InputError:
                return False

        return _Support(
            system=writes({"role": "system", "content": word}, ASK, ANSWER),
            tools=writes(ASK, ANSWER, tools=[{"type": "function", "function": schema}]),
            calls=writes(ASK, calling(word)),
            text_with_calls=writes(ASK, calling("f", word)),
            results=writes(ASK, calling("f"), result, ANSWER),
            results_without_call=writes(ASK, ANSWER, result, ANSWER),
        )


def _json_lines(values: list[JsonObject]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)
