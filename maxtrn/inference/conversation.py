"""A chat that is kept from one turn to the next."""

from collections.abc import Callable
from typing import Any

from maxtrn.errors import InputError
from maxtrn.inference.generation import Generator, PromptTooLong
from maxtrn.inference.placed import PlacedModel
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.chat_templates import chat_template


class Conversation:
    """The turns so far, and the model that replies to them. No turn is ever dropped to make room.

    Args:
        model: A model with a chat template.
        system: The system turn, if any.
        **sampling: As for `Generator`.
    """

    def __init__(self, model: PlacedModel, system: str | None, **sampling: Any) -> None:
        self._generator = Generator(model, **sampling)
        if not chat_template(model.text_tokenizer()):
            raise InputError(
                "The model's tokenizer has no chat template. Continue a text with `maxtrn generate`, or tune the model "
                "on dialogues with configs/sft.py."
            )
        self._context = model.context
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[JsonObject] = []
        self._replies = 0  # It seeds the draws, so that a question that is asked again gets another reply.

    def clear(self) -> None:
        """Forgets every turn but the system's."""
        self._turns.clear()

    def undo(self) -> bool:
        """Forgets the last message and its reply, and returns whether there were any."""
        had_turns = bool(self._turns)
        del self._turns[-2:]
        return had_turns

    def say(self, text: str, write: Callable[[str], None]) -> str | None:
        """Adds a message and the model's reply, which `write` gets a piece at a time.

        Returns:
            A sentence on what cut the reply short, if anything did.

        Raises:
            InputError: if the context has no room for the message. The conversation is then as it was.
        """
        message = {"role": "user", "content": text}
        full = f"The model's context of {self._context:,} tokens is full"
        try:
            prompt = self._generator.encode([*self._opening, *self._turns, message])
        except PromptTooLong:
            prompt = None
        if prompt is None or len(prompt.ids) == self._context:
            raise InputError(f"{full}, so that message was not sent. Shorten it, or make room with /undo or /clear.")
        written = 0

        def show(so_far: str) -> None:
            nonlocal written
            if len(so_far) > written:
                write(so_far[written:])
                written = len(so_far)

        (reply,) = self._generator.continue_batch([prompt], [self._replies], show)
        show(reply.text)
        self._replies += 1
        self._turns += [message, {"role": "assistant", "content": reply.text}]
        if self._generator.has_filled_context(reply):
            return f"{full}, which cut the reply short. Make room with /undo or /clear."
        if reply.finish_reason == "length":
            return f"The reply was cut short at --max-tokens {self._generator.max_tokens:,}."
        return None
