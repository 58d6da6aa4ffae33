"""Renders a dialogue so that what is trained is what is served.

The text before each learned reply is exactly what the template gives a server for the turns before it. A template may
write earlier turns differently once the dialogue goes on, as Qwen3's drops their thoughts. Such a dialogue becomes
several texts, and each reply is learned in one of them.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from maxtrn.data.chat.dialogues import shared_length
from maxtrn.data.chat.pieces import DialoguePiece, Reply, first_missing, holds, split_reply, tool_pieces, turn_pieces
from maxtrn.data.chat.turns import THOUGHT_KEYS, Message
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.chat_templates import Renderer, TemplateFailure

STAND_IN = "\U0010fffd"  # A private character, in place of a text.
ASK = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "!"}
# The variables by which templates turn thinking on.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_CONTEXT_FIX = "Put {{ context }} in data.prompt_template, name its column in data.fields.ignore"
_EMPTY_THOUGHT = re.compile(r"^<think>\s*</think>\s*")

Render = Callable[..., str]  # A `Renderer` with one dialogue's tools and options.
Span = tuple[int, int]


class Text(NamedTuple):
    """A text to train on, and the characters of each reply that is learned in it, with what closes that reply."""

    text: str
    spans: list[Span]


class Rendered(NamedTuple):
    texts: list[Text]
    remarks: list[str]  # What became of the pieces that are neither learned nor context.


class LostPiece(Exception):
    """The template leaves a piece of the dialogue out. `fix` is a setting that would keep it, if there is one."""

    def __init__(self, piece: DialoguePiece, fix: str = "") -> None:
        super().__init__(f"leaves out {piece.name}, {piece.text.strip()!r:.40}")
        self.fix = fix


class DialogueRenderer:
    """Renders dialogues with one template.

    Args:
        render: The template.
        end_tokens: The texts of the tokens that may end a turn, as collections of which the first to match counts.
    """

    def __init__(self, render: Renderer, end_tokens: Sequence[Collection[str]]) -> None:
        self._render = render
        after = self.text_after(ASK, ANSWER)
        # What ends a reply is all that follows it up to such a token, or all of that if there is none.
        stops = [[after.find(token) + len(token) for token in tokens if token in after] for tokens in end_tokens]
        self.closing = after[: min(next(filter(None, stops), [len(after.rstrip())]))]
        self._trailer = after[len(self.closing) :]

    def text_after(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Returns what the template writes after the last of `messages`."""
        replaced = [*messages[:-1], {**messages[-1], "content": STAND_IN}]
        try:
            return self._render(replaced, add_generation_prompt=add_generation_prompt).partition(STAND_IN)[2]
        except TemplateFailure:
            return ""

    def __call__(self, messages: list[Message], tools: list[JsonObject] | None, options: JsonObject) -> Rendered:
        """Renders `messages`, whose replies are learned unless they have a `weight` of 0.

        Raises:
            LostPiece: A piece of the dialogue would be in none of the texts.
            TemplateFailure: The template refuses the dialogue.
        """
        render = functools.partial(self._render, **{**options, "tools": tools})
        learned = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0]
        if not learned:
            return Rendered([], [])
        prompts = {at: self._prompt(render, messages[:at]) for at in learned}
        remarks = _check_context(messages, tools, prompts)

        texts: list[Text] = []
        completed = functools.cache(lambda at: self._complete(render, messages[:at], messages[at], prompts[at]))
        waiting = learned
        while waiting:
            *earlier, last = waiting
            text, stop = completed(last)
            spans = [(len(prompts[last]), stop)]
            waiting = []
            for at in reversed(earlier):
                end = None
                if text.startswith(prompts[at]):
                    end = self._plain_end(text, len(prompts[at]), spans[0][0], messages[at])
                    end = end or _same_end(text, len(prompts[at]), *completed(at))
                if end is not None and end <= spans[0][0]:
                    spans.insert(0, (len(prompts[at]), end))
                else:
                    waiting.insert(0, at)
            texts.insert(0, Text(text, spans))

        if after := messages[learned[-1] + 1 :]:
            whole = _with_later_turns(render, messages, after, texts[-1])
            texts[-1] = whole or texts[-1]
            remarks += [] if whole else ["turns after the last reply, which teach nothing and were left out"]
        if len(texts) > 1:
            remarks.append("replies in separate examples, since the template rewrites earlier turns")
        return Rendered(texts, remarks)

    def _prompt(self, render: Render, history: list[Message]) -> str:
        """Returns the text after which a server asks for the next reply."""
        if history:
            return render(history, add_generation_prompt=True)
        return render([{**ANSWER, "content": STAND_IN}]).partition(STAND_IN)[0]  # No server asks with no turns.

    def _plain_end(self, text: str, start: int, limit: int, message: Message) -> int | None:
        """Returns where a reply with no calls ends, if `text[start:limit]` has it whole and closed as a last one is."""
        if "tool_calls" in message:
            return None
        end = start
        for piece in turn_pieces(message):
            found = text.find(piece.text, end, limit)
            if found < 0 or (self.closing and text.find(self.closing, end, found) >= 0):
                return None
            end = found + len(piece.text)
        content = message["content"]
        for trailing_space in (content[len(content.rstrip()) :], ""):
            if text.startswith(trailing_space + self.closing, end):
                return end + len(trailing_space + self.closing)
        return None

    def _complete(self, render: Render, history: list[Message], message: Message, prompt: str) -> tuple[str, int]:
        """Returns `prompt` followed by all of the reply `message`, and the character at which that reply stops."""
        pieces = turn_pieces(message)
        text = self._in_own_form(render, history, message, prompt, pieces)
        if text is None:
            reply = split_reply(message)
            if reply.thought:
                self._refuse_if_thinking_is_off(render, history, message, pieces)
            text = prompt + self._written_out(render, history, message, prompt, reply)
            if missing := first_missing(pieces, text[len(prompt) :]):
                raise LostPiece(missing)
        return text, len(text.removesuffix(self._trailer) if text.endswith(self._trailer) else text.rstrip())

    def _in_own_form(
        self, render: Render, history: list[Message], message: Message, prompt: str, pieces: list[DialoguePiece]
    ) -> str | None:
        """Returns the template's own text for the reply, if that follows `prompt` and loses nothing."""
        forms = [message]
        reply = split_reply(message)
        if reply.thought:  # The template may look for it under another key.
            forms += [
                {**_without_thought(message), "content": reply.answer, key: reply.thought} for key in THOUGHT_KEYS
            ]
        for form in forms:
            try:
                text = render([*history, form])
            except TemplateFailure:
                continue  # `_written_out` raises it again if the thought was not the cause.
            if text.startswith(prompt) and not first_missing(pieces, text[len(prompt) :]):
                return text
        return None

    def _refuse_if_thinking_is_off(
        self, render: Render, history: list[Message], message: Message, pieces: list[DialoguePiece]
    ) -> None:
        """Refuses a thought that the template would write, but for a prompt that tells the model not to think."""
        for switch in _THINKING_SWITCHES:
            switched = functools.partial(render, **{switch: True})
            prompt = self._prompt(switched, history)
            is_changed = prompt != self._prompt(render, history)
            if is_changed and (_opens_thought(prompt) or self._in_own_form(switched, history, message, prompt, pieces)):
                raise LostPiece(pieces[0], f"Its thinking is off: set data.template_options.{switch}=true")

    def _written_out(self, render: Render, history: list[Message], message: Message, prompt: str, reply: Reply) -> str:
        """Returns what to put after `prompt` for a reply of which the template would cut a part."""
        if _opens_thought(prompt):
            text = f"{reply.thought}\n</think>\n\n{reply.answer}"
        elif reply.thought and not reply.is_inline:
            text = f"<think>\n{reply.thought}\n</think>\n\n{reply.answer}"
        else:
            text = message["content"]
        with_stand_in = render([*history, {**ANSWER, "content": STAND_IN}])
        before, found, after = with_stand_in.partition(STAND_IN)
        if not found:
            raise LostPiece(DialoguePiece("the text of a reply", reply.answer))
        if "tool_calls" not in message:
            has_header = before.startswith(prompt) and "think>" not in before[len(prompt) :]
            return (before[len(prompt) :] if has_header else "") + text + after
        with_calls = render([*history, {**_without_thought(message), "content": ""}])
        if with_calls.startswith(prompt) and "think>" not in with_calls[len(prompt) :]:
            return text + with_calls[len(prompt) :]
        return text + with_calls[shared_length(with_calls, before) :]


def _same_end(text: str, start: int, alone: str, stop: int) -> int | None:
    """Returns where the reply `alone[start:stop]` ends in `text`, if that has it at `start` too.

    An empty thought is no part of a reply. Some templates write one only in the last.
    """
    reply = alone[start:stop]
    forms = (reply, _EMPTY_THOUGHT.sub("", reply))
    return next((start + len(form) for form in forms if text.startswith(form, start)), None)


def _opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _without_thought(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def _check_context(messages: list[Message], tools: list[JsonObject] | None, prompts: dict[int, str]) -> list[str]:
    """Checks that each turn that is not learned is in the prompt of the next reply that is, and the tools in all."""
    remarks = []
    offered = tool_pieces(tools)
    first = 0
    earlier_prompt = ""
    for at, prompt in prompts.items():
        context = messages[first:at]
        pieces = [piece for turn in context for piece in turn_pieces(turn, with_thought=False)]
        # A short text may also occur earlier by chance, so only what is new is searched, where that can be told.
        if missing := first_missing(offered, prompt) or first_missing(pieces, prompt.removeprefix(earlier_prompt)):
            raise LostPiece(missing, _CONTEXT_FIX if missing.name == "the context" else "")
        if any(not holds(prompt, split_reply(turn).thought) for turn in context if turn["role"] == "assistant"):
            remarks = ["thoughts in replies that are only context, which the template leaves out as a server would"]
        first = at + 1
        earlier_prompt = prompt
    return remarks


def _with_later_turns(render: Render, messages: list[Message], later: list[Message], last: Text) -> Text | None:
    """Returns `last` with the turns after its last reply, if the template leaves all before them as it is."""
    try:
        whole = render(messages)
    except TemplateFailure:
        return None
    stop = last.spans[-1][1]
    pieces = [piece for turn in later for piece in turn_pieces(turn)]
    is_kept = whole.startswith(last.text[:stop]) and not first_missing(pieces, whole[stop:])
    return Text(whole, last.spans) if is_kept else None
