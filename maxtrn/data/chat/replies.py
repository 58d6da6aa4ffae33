"""A dialogue as token ids, with its replies marked."""

import dataclasses
import functools
import json
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.data.chat.dialogues import Dialogue, shared_length
from maxtrn.data.chat.turns import BadRow, Message
from maxtrn.data.formats.records import Piece, check_text
from maxtrn.errors import InputError
from maxtrn.storage.files import open_text
from maxtrn.tokenizers.chat_templates import chat_template, render_chat
from maxtrn.tokenizers.tokenizer import CHARS_A_TOKEN, Tokenizer

# It needs no token that a base model lacks.
DEFAULT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_STAND_IN = "\U0010fffd"  # A private character, in place of a reply.
_ASK, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}

Marked = tuple[np.ndarray, np.ndarray]  # Token ids, and 1 for each that is learned.


class Chat:
    """A tokenizer with the template that `data.chat_template`, here `setting`, picks."""

    def __init__(self, tokenizer: Tokenizer, setting: str) -> None:
        config = dict(tokenizer.conventions.config)
        if setting not in ("auto", "none"):
            with open_text(_template_file(setting), "utf-8") as file:
                config["chat_template"] = file.read()
        self.templates_strings = setting != "none" and bool(config.get("chat_template"))
        self.template_name = setting if setting not in ("auto", "none") else "the tokenizer's template"
        if not config.get("chat_template"):
            config["chat_template"], self.template_name = DEFAULT_TEMPLATE, "the default template"
        for key, index in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            if not config.get(key) and (key == "eos_token" or not tokenizer.conventions.published):
                config[key] = tokenizer.framing.id_to_token(index)
        self._tokenizer = tokenizer.under(dataclasses.replace(tokenizer.conventions, config=config))
        self._inner = tokenizer.framing
        added = self._inner.get_added_tokens_decoder()
        self._special = {
            index: token.content for index, token in added.items() if token.special or index == tokenizer.eos
        }
        self._start = [tokenizer.bos] if self._inner.encode("").ids[:1] == [tokenizer.bos] else []

    @property
    def identity(self) -> Any:
        """All but the vocabulary that the ids depend on."""
        config = self._tokenizer.conventions.config
        return (
            self.templates_strings,
            self._start,
            {key: config[key] for key in config if key.endswith(("_token", "_template"))},
        )

    def tokenizer(self) -> Tokenizer:
        """The tokenizer that a model tuned on chats keeps: it has the template, and stops at the end of a turn."""
        tokenizer = self._tokenizer
        ids, marks = self.encode(Dialogue([_ASK], [[_ANSWER]], "chat", None, "A trial chat"), 4096)[0][0]
        generation, last = dict(tokenizer.conventions.generation), int(ids[marks > 0][-1])
        given = generation.get("eos_token_id")
        # Transformers stops at these alone, even if the tokenizer has another EOS.
        if last not in (ends := [] if given is None else np.ravel(given).tolist()):
            generation["eos_token_id"] = list(dict.fromkeys([*(ends or [tokenizer.eos]), last]))
        return tokenizer.under(dataclasses.replace(tokenizer.conventions, generation=generation))

    def encode(self, dialogue: Dialogue, most: int) -> tuple[list[Marked], bool]:
        """Each way that `dialogue` ends, with its prompt, whole or over `most` tokens; and whether it was templated."""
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
            found.append(self._mark(check_text(Piece(text, dialogue.where))[: most * CHARS_A_TOKEN], spans, is_raw))
        return found, not is_raw

    def _is_templated(self, prompt: str) -> bool:
        """Whether `prompt` has been through a template already. One that only mentions `</s>` has not."""
        special = tuple(self._special.values())
        return prompt.startswith(special) or prompt.endswith((*special, *filter(None, [self._asking])))

    def _after(self, *messages: Message, **options: Any) -> str:
        """What the template writes after the last of `messages`."""
        try:
            text = render_chat(self._tokenizer, [*messages[:-1], {**messages[-1], "content": _STAND_IN}], **options)
        except InputError:
            return ""
        return text.partition(_STAND_IN)[2]

    @functools.cached_property
    def _asking(self) -> str:
        return self._after(_ASK, add_generation_prompt=True).strip()

    @functools.cached_property
    def _closing(self) -> str:
        """What ends a reply: all that follows it up to a special token, or all of that if there is none."""
        text = self._after(_ASK, _ANSWER).rstrip()
        stops = [at + len(token) for token in self._special.values() if (at := text.find(token)) >= 0]
        return text[: min(stops, default=None)]

    def _render(self, messages: list[Message], tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters of each reply with what closes it."""
        messages, tools = self._fitted(messages, tools)
        render = functools.partial(render_chat, self._tokenizer, tools=tools)
        text, spans = render(messages), []
        replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0]
        for at in replies:
            start, stop = self._reply(render, text, messages, at)
            # A template may put more before a reply than it does when it asks for one, such as an empty thought.
            if (
                at
                and at == replies[-1]
                and text[:start].startswith(asked := render(messages[:at], add_generation_prompt=True))
            ):
                start = len(asked) if asked != render(messages[:at]) else start
            spans.append((start, stop + len(self._closing) * text.startswith(self._closing, stop)))
        return text, spans

    def _reply(self, render: Callable[..., str], text: str, messages: list[Message], at: int) -> tuple[int, int]:
        """Where in `text` the reply `messages[at]` is.

        It is what changes when it alone is replaced. That needs no markers in the template, and holds for
        templates that write earlier turns differently from the last.
        """
        replaced, later = [*messages[:at], {"role": "assistant", "content": _STAND_IN}], messages[at + 1 :]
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

    def _fitted(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """`messages` and `tools`, with what the template would drop or refuse written into the turns that it takes."""
        ids = [str(call.get("id", "")) for turn in messages for call in turn.get("tool_calls", ())]
        takes, fitted = self._takes(tools is not None, min(map(len, ids), default=0)), list[Message]()
        if tools and not takes["tools"]:
            offer = f"You can call these tools:\n<tools>\n{_lines(tools)}\n</tools>"
            first = messages[0]["content"] + "\n\n" if messages[0]["role"] == "system" else None
            messages, tools = (
                [{"role": "system", "content": (first or "") + offer}, *messages[first is not None :]],
                None,
            )
        is_called = False
        for turn in messages:
            if "tool_calls" in turn and not (
                takes["calls"] and (takes["text with calls"] or not turn["content"].strip())
            ):
                calls = [f"<tool_call>\n{_lines([call['function']])}\n</tool_call>" for call in turn["tool_calls"]]
                turn = {key: value for key, value in turn.items() if key != "tool_calls"}
                turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
            is_called = "tool_calls" in turn or (is_called and turn["role"] == "tool")
            if turn["role"] == "tool" and not takes["results" if is_called else "results with no call"]:
                turn = {
                    "role": "user",
                    "content": f"<tool_response>\n{turn['content']}\n</tool_response>",
                    "joins": True,
                }
            if turn["role"] == "system" and not takes["system"]:
                turn = {"role": "user", "content": turn["content"], "joins": True}
            if fitted and fitted[-1].get("joins") and turn["role"] == "user":
                turn = {**turn, "content": f"{fitted.pop()['content']}\n\n{turn['content']}"}
            fitted.append(turn)
        return fitted, tools

    @functools.cache  # noqa: B019
    def _takes(self, with_tools: bool, id_length: int) -> dict[str, bool]:
        """Which kinds of content the template writes out, by trial. Some take only calls whose ids have one length."""
        word, template = "trial_word", chat_template(self._tokenizer, with_tools)
        schema = {"name": word, "description": "-", "parameters": {"type": "object", "properties": {}}}
        asks, answers = ({key: "a" * id_length} if id_length else {} for key in ("id", "tool_call_id"))
        result = {"role": "tool", "content": word, **answers}

        def calling(name: str, content: str = "") -> Message:
            call = {**asks, "type": "function", "function": {"name": name, "arguments": {}}}
            return {"role": "assistant", "content": content, "tool_calls": [call]}

        def writes(*messages: Message, tools: Any = None) -> bool:
            try:
                return word in render_chat(self._tokenizer, messages, tools=tools, template=template)
            except InputError:
                return False

        return {
            "system": writes({"role": "system", "content": word}, _ASK, _ANSWER),
            "tools": writes(_ASK, _ANSWER, tools=[{"type": "function", "function": schema}]),
            "calls": writes(_ASK, calling(word)),
            "text with calls": writes(_ASK, calling("f", word)),
            "results": writes(_ASK, calling("f"), result, _ANSWER),
            "results with no call": writes(_ASK, _ANSWER, result, _ANSWER),
        }

    def _mark(self, text: str, spans: list[tuple[int, int]], is_raw: bool) -> Marked:
        encoding = self._inner.encode(text, add_special_tokens=False)
        ids, (starts, stops) = encoding.ids, np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        marks, is_ended = np.zeros(len(ids), np.int64), True
        for start, stop in spans:
            first, after = np.searchsorted(stops, start, "right"), np.searchsorted(starts, stop)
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
        ending = [self._tokenizer.eos] * (not is_ended and not text[spans[-1][1] :].strip())
        if ending:
            marks[after:] = 1
        # A template writes its own BOS, if the model is to have one.
        opening = self._start if is_raw and ids[:1] != self._start else []
        marks = np.concatenate([np.zeros(len(opening), np.int64), marks, np.ones(len(ending), np.int64)])
        marks[:1] = 0  # Nothing comes before it to predict it from.
        return np.array(opening + ids + ending, np.int64), marks


def _template_file(setting: str) -> Path:
    if not (path := Path(setting).expanduser()).is_file():
        raise InputError(f"data.chat_template: {path} does not exist. Give auto, none, or a Jinja file.")
    return path


def _lines(values: list[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)
