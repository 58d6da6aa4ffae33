"""Turns a dialogue into token ids with a chat template, and marks the tokens of its replies."""

import dataclasses
import functools
import json
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxtrn.data.chat.dialogues import Dialogue, shared_length
from maxtrn.data.chat.turns import BadRow, Message
from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.storage.text_files import open_text
from maxtrn.tokenizers.chat_templates import chat_template, render_chat
from maxtrn.tokenizers.tokenizer import MAX_TOKEN_CHARS, Tokenizer, check_text

# It needs no token that a base model lacks.
DEFAULT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_STAND_IN = "\U0010fffd"  # A private character, in place of a reply.
_ASK = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}

Tools = list[JsonObject] | None


class Marked(NamedTuple):
    """Token ids, and a mark for each, which is 1 if the token is learned."""

    ids: np.ndarray
    marks: np.ndarray


class _Support(NamedTuple):
    """Which kinds of content a template writes out."""

    system: bool
    tools: bool
    calls: bool
    text_with_calls: bool
    results: bool
    results_without_call: bool


class Chat:
    """A tokenizer with the chat template that `setting`, the value of `data.chat_template`, picks."""

    def __init__(self, tokenizer: Tokenizer, setting: str) -> None:
        config = dict(tokenizer.conventions.config)
        if setting not in ("auto", "none"):
            with open_text(_template_file(setting), "utf-8") as file:
                config["chat_template"] = file.read()
        self.templates_strings = setting != "none" and bool(config.get("chat_template"))
        self.template_name = setting if setting not in ("auto", "none") else "the tokenizer's template"
        if not config.get("chat_template"):
            config["chat_template"] = DEFAULT_TEMPLATE
            self.template_name = "the default template"
        for key, index in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            if not config.get(key) and (key == "eos_token" or not tokenizer.conventions.published):
                config[key] = tokenizer.framing.id_to_token(index)
        self._tokenizer = tokenizer.under(dataclasses.replace(tokenizer.conventions, config=config))
        self._backend = tokenizer.framing
        added = self._backend.get_added_tokens_decoder()
        self._special = {
            index: token.content for index, token in added.items() if token.special or index == tokenizer.eos
        }
        self._start = [tokenizer.bos] if self._backend.encode("").ids[:1] == [tokenizer.bos] else []

    @property
    def identity(self) -> JsonValue:
        """Everything that the ids depend on, apart from the vocabulary."""
        config = self._tokenizer.conventions.config
        return (
            self.templates_strings,
            self._start,
            {key: config[key] for key in config if key.endswith(("_token", "_template"))},
        )

    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that a model tuned on chats keeps. It has the template, and stops as a turn ends."""
        tokenizer = self._tokenizer
        [example], _ = self.encode(Dialogue([_ASK], [[_ANSWER]], "chat", None, "A trial chat"), 4096)
        last = int(example.ids[example.marks > 0][-1])
        generation = dict(tokenizer.conventions.generation)
        given = generation.get("eos_token_id")
        # Transformers stops at these alone, even if the tokenizer has another EOS.
        if last not in (ends := [] if given is None else np.ravel(given).tolist()):
            generation["eos_token_id"] = list(dict.fromkeys([*(ends or [tokenizer.eos]), last]))
        return tokenizer.under(dataclasses.replace(tokenizer.conventions, generation=generation))

    def encode(self, dialogue: Dialogue, max_tokens: int) -> tuple[list[Marked], bool]:
        """Returns each ending of `dialogue` after its prompt, and whether the template was used.

        Each is whole, or else has more than `max_tokens` tokens.
        """
        start = "".join(turn["content"] for turn in dialogue.prompt)
        is_raw = dialogue.form == "raw" or (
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
        replaced = [*messages[:-1], {**messages[-1], "content": _STAND_IN}]
        try:
            text = render_chat(self._tokenizer, replaced, add_generation_prompt=add_generation_prompt)
        except InputError:
            return ""
        return text.partition(_STAND_IN)[2]

    @functools.cached_property
    def _generation_prompt(self) -> str:
        """What the template writes after a request, to ask for a reply."""
        return self._after(_ASK, add_generation_prompt=True).strip()

    @functools.cached_property
    def _closing(self) -> str:
        """What ends a reply: all that follows it up to a special token, or all of that if there is none."""
        text = self._after(_ASK, _ANSWER).rstrip()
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
        replaced = [*messages[:at], {"role": "assistant", "content": _STAND_IN}]
        later = messages[at + 1 :]
        try:
            other = render([*replaced, *later])
        except InputError:
            if not (later and later[0]["role"] == "tool" and self._closing):
                raise
            # It refuses a result that follows no call. So the call ends where a turn last closes before its result.
            start = shared_length(text, render([*replaced, *dropwhile(lambda turn: turn["role"] != "user", later)]))
            result = shared_length(text, render([*messages[: at + 1], {**later[0], "content": _STAND_IN}, *later[1:]]))
            if (stop := text.rfind(self._closing, start, result)) < 0:
                raise InputError("The chat template does not close a tool call as it does a reply") from None
            return start, stop
        if _STAND_IN not in other:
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
            system=writes({"role": "system", "content": word}, _ASK, _ANSWER),
            tools=writes(_ASK, _ANSWER, tools=[{"type": "function", "function": schema}]),
            calls=writes(_ASK, calling(word)),
            text_with_calls=writes(_ASK, calling("f", word)),
            results=writes(_ASK, calling("f"), result, _ANSWER),
            results_without_call=writes(_ASK, _ANSWER, result, _ANSWER),
        )

    def _mark(self, text: str, spans: list[tuple[int, int]], is_raw: bool) -> Marked:
        """Tokenises `text`, and marks the tokens in `spans` of its characters, with the token that ends each turn."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = encoding.ids
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        marks = np.zeros(len(ids), np.int64)
        is_ended = True
        for start, stop in spans:
            first = np.searchsorted(stops, start, "right")
            after = np.searchsorted(starts, stop)
            # The turn ends with the special token at the reply's end, but for any white space.
            end = after - 1
            while end > first and not text[starts[end] : stops[end]].strip():
                end -= 1
            if end < first or ids[end] not in self._special:
                end = after
                while end < len(ids) and not text[starts[end] : stops[end]].strip():
                    end += 1
            is_ended = bool(end < len(ids)) and ids[end] in self._special
            marks[first : end + 1 if is_ended else after] = 1
        # A model that has no end of turn to learn would never stop.
        ending = [] if is_ended or text[spans[-1][1] :].strip() else [self._tokenizer.eos]
        if ending:
            marks[after:] = 1
        # A template writes its own BOS, if the model is to have one.
        opening = self._start if is_raw and ids[:1] != self._start else []
        marks = np.concatenate([np.zeros(len(opening), np.int64), marks, np.ones(len(ending), np.int64)])
        marks[:1] = 0  # Nothing comes before it to predict it from.
        return Marked(np.array(opening + ids + ending, np.int64), marks)


def _template_file(setting: str) -> Path:
    if not (path := Path(setting).expanduser()).is_file():
        raise InputError(f"data.chat_template: {path} does not exist. Give auto, none, or a Jinja file.")
    return path


def _json_lines(values: list[JsonObject]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)
