"""Turns prompts into their continuations: it encodes them, samples them in batches, and finds where each stops."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Literal, NamedTuple

import numpy as np

from maxtrn.config.limits import MAX_NEW_TOKENS, MAX_ROWS
from maxtrn.errors import InputError
from maxtrn.inference import generation_config
from maxtrn.inference.placed import PlacedModel
from maxtrn.inference.sampler import Sampler, stop_ids
from maxtrn.logs import log
from maxtrn.tokenizers.chat_templates import chat_ids

# A text, a list of chat messages or a list of token ids, or else a list of those. It is checked when it is encoded.
Prompts = Any
# A text, or a list of token ids for a prompt of ids. Or else a `Continuation`. A list of prompts gives a list.
Continuations = Any

_LIST_TYPES = (list, tuple, np.ndarray)


class PromptTooLong(InputError):
    """A prompt has more tokens than the model's context."""


class Continuation(NamedTuple):
    """What a model wrote after one prompt.

    Attributes:
        text: The text, with any special tokens but the one that stopped it. It ends before a stop text.
        token_ids: The ids that were drawn, without the stop token.
        finish_reason: "stop" for a stop token or a stop text, and "length" if `max_tokens` or the context ran out.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]


class Prompt(NamedTuple):
    """A prompt's ids, and the most tokens that may follow them."""

    ids: list[int]
    limit: int


class Generator:
    """Continues prompts with one model. No prompt's result depends on those that share its batch.

    Args:
        model: The model. Its generation config gives the defaults.
        max_tokens: The most tokens to add to a prompt.
        seed: With a prompt's index, it decides the random draws.
        stop: Texts, or special tokens, that end a continuation.
        ignore: Keys of the generation config that are not to be followed.
        **asked: Settings such as `temperature`, which replace the generation config's unless they are None.
    """

    def __init__(
        self,
        model: PlacedModel,
        max_tokens: int,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        ignore: str | Sequence[str] = (),
        **asked: float | None,
    ) -> None:
        model.check_predicts_text()
        _check_count("max_tokens", max_tokens, 0, MAX_NEW_TOKENS)
        if not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"seed must be a whole number of 0 or more, not {seed!r:.60}.")
        self.max_tokens = max_tokens
        self._seed = seed
        self._tokenizer = tokenizer = model.text_tokenizer()
        self._context = model.context
        self._vocab_size = min(tokenizer.size, model.shape.vocab_size)
        defaults = generation_config.without(tokenizer.conventions.generation, _as_list(ignore))
        self._stop_texts = _as_list(stop) + _as_list(defaults.get("stop_strings") or ())
        if not all(isinstance(text, str) and text for text in self._stop_texts):
            raise InputError("Each stop must be a text of one character or more.")

        ends = stop_ids(tokenizer, defaults)
        added = tokenizer.framing.get_added_tokens_decoder()
        self._stop_ids = ends | {index for index, token in added.items() if token.content in self._stop_texts}
        self._special_ids = {tokenizer.bos, tokenizer.eos} | {index for index, token in added.items() if token.special}

        allowed_ids = np.arange(self._vocab_size)
        if not tokenizer.conventions.published and tokenizer.bos not in self._stop_ids:
            # Documents that maxtrn packs never have BOS as a target, so its logit means nothing.
            allowed_ids = np.setdiff1d(allowed_ids, [tokenizer.bos])
        end_ids = [index for index in ends if index in range(model.shape.vocab_size)]
        drawing, rules = generation_config.choose(defaults, asked, end_ids, max_tokens, model.shape.vocab_size)
        self._sample = functools.partial(
            Sampler(model.definition, model.layout, model.compute, model.shape).sample,
            model.weights,
            drawing=drawing,
            rules=rules,
            stop_ids=self._stop_ids,
            allowed=allowed_ids,
            context=self._context,
        )

    def generate(self, given: Prompts, batch_size: int, details: bool) -> Continuations:
        """Does the work of `Model.generate`."""
        is_one_prompt = not isinstance(given, _LIST_TYPES) or _is_list_of(Mapping | numbers.Integral, given)
        prompts = [given] if is_one_prompt else list(given)
        found = self.continue_all([self.encode(prompt) for prompt in prompts], batch_size)
        results: Sequence[object] = found
        if not details:
            pairs = zip(prompts, found, strict=True)
            results = [one.token_ids if _is_list_of(numbers.Integral, prompt) else one.text for prompt, one in pairs]
        return results[0] if is_one_prompt else results

    def encode(self, prompt: Prompts, is_chat: bool = False) -> Prompt:
        """Returns a text, a list of messages or a list of ids as a `Prompt`. `is_chat` says that ids are a chat's.

        Free text may outgrow the context, and then loses its start. A chat would lose its system turn, so it may not.
        Special tokens after the first are the sign of a chat that the caller has put through its template.
        """
        ids = self._ids_of(prompt)
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            raise InputError(
                f"The prompt has ids beyond this model's vocabulary of {self._vocab_size}. Check its tokenizer."
            )
        if len(ids) > self._context:
            raise PromptTooLong(
                f"The prompt has {len(ids):,} tokens, and the model's context has room for {self._context:,}. "
                "Shorten the prompt."
            )
        is_chat = is_chat or _is_list_of(Mapping, prompt) or not self._special_ids.isdisjoint(ids[1:])
        return Prompt(ids, min(self.max_tokens, self._context - len(ids)) if is_chat else self.max_tokens)

    def continue_all(self, prompts: Sequence[Prompt], batch_size: int) -> list[Continuation]:
        """Returns the continuations of `prompts`, of which `batch_size` run at once."""
        _check_count("batch_size", batch_size, 1, MAX_ROWS)
        found = []
        for first in range(0, len(prompts), batch_size):
            found += self.continue_batch(prompts[first : first + batch_size], range(first, first + batch_size))
        if any(map(self.has_filled_context, found)):
            log.warning(f"A reply was cut short, as its chat filled the model's context of {self._context:,} tokens.")
        return found

    def continue_batch(
        self, prompts: Sequence[Prompt], indexes: Sequence[int], show: Callable[[str], None] | None = None
    ) -> list[Continuation]:
        """Returns the continuations of `prompts`, which run at once. A prompt's one of `indexes` seeds its draws.

        `show` is for a single prompt. After each token it is given the text so far, as far as that is certain to stay.
        """

        def watch(row: int, new_ids: list[int]) -> bool:
            text = self._decode(prompts[row].ids, new_ids)
            if show:
                show(self._settled(text))
            return self._find_stop(text) is not None

        completions = self._sample(
            [prompt.ids for prompt in prompts],
            seeds=[(self._seed, index) for index in indexes[: len(prompts)]],
            max_tokens=[prompt.limit for prompt in prompts],
            watch=watch if self._stop_texts or show else None,
        )
        found = []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = [token for token in completion.ids.tolist() if token not in self._stop_ids]
            text = self._decode(prompt.ids, ids)
            found.append(Continuation(text[: self._find_stop(text)], ids, completion.finish_reason))
        return found

    def has_filled_context(self, continuation: Continuation) -> bool:
        """Returns whether it was the model's context, and not `max_tokens`, that cut a chat's reply short."""
        return continuation.finish_reason == "length" and len(continuation.token_ids) < self.max_tokens

    def _ids_of(self, prompt: Prompts) -> list[int]:
        tokenizer = self._tokenizer
        if _is_list_of(numbers.Integral, prompt):
            return [int(token) for token in prompt]
        try:
            if isinstance(prompt, str):
                prompt.encode()  # This raises for a lone surrogate, which the tokenizer would report obscurely.
                return tokenizer.framing.encode(prompt).ids or [tokenizer.bos]
            if _is_list_of(Mapping, prompt):
                if not all("role" in message for message in prompt):
                    raise InputError('Each message needs a role, as in {"role": "user", "content": "Hello"}.')
                return chat_ids(tokenizer, prompt, add_generation_prompt=True) or [tokenizer.bos]
        except UnicodeError:
            raise InputError("The prompt is not valid Unicode. Check the terminal's encoding.") from None
        raise InputError(f"A prompt is a text, a list of messages or a list of token ids, not {prompt!r:.60}.")

    def _settled(self, text: str) -> str:
        """Returns `text` without any stop text, and without an end that may be part of one or of a character."""
        text = text[: self._find_stop(text)].rstrip("\N{REPLACEMENT CHARACTER}")
        starts = (stop[:length] for stop in self._stop_texts for length in range(1, len(stop)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))

    def _decode(self, prompt_ids: list[int], new_ids: list[int]) -> str:
        """Decodes `new_ids` after the prompt's text, since some tokenizers drop the space before a first word."""
        decode = functools.partial(self._tokenizer.framing.decode, skip_special_tokens=False)
        before = [token for token in prompt_ids if token not in self._special_ids]
        after = [token for token in new_ids if token not in self._stop_ids]
        return decode(before + after)[len(decode(before)) :]

    def _find_stop(self, text: str) -> int | None:
        """Returns where the first stop text begins, if there is one."""
        return min((text.find(stop) for stop in self._stop_texts if stop in text), default=None)


def _check_count(name: str, count: object, least: int, most: int) -> None:
    if not (isinstance(count, numbers.Integral) and least <= int(count) <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {count!r:.60}.")


def _is_list_of(kind: type | UnionType, items: object) -> bool:
    return isinstance(items, _LIST_TYPES) and len(items) > 0 and all(isinstance(item, kind) for item in items)


def _as_list(texts: str | Iterable[str]) -> list[str]:
    return list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
