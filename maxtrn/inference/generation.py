"""Turns prompts into their continuations: it encodes them, samples them in batches, and finds where each stops."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any

import numpy as np

from maxtrn.errors import InputError, listing
from maxtrn.inference.sampler import Sampler, power_of_two
from maxtrn.logs import log
from maxtrn.tokenizers.chat_templates import chat_ids
from maxtrn.tokenizers.tokenizer import Tokenizer

# A text, a list of chat messages or a list of token ids, or else a list of those. It is checked when it is encoded.
Prompts = Any
# A text, or a list of token ids for a prompt of ids. A list of prompts gives a list of those.
Continuations = Any

_MIN_CACHE_TOKENS = 128
_LIST_TYPES = (list, tuple, np.ndarray)
# What a generation config may ask for that is not done here, each with the value that asks for nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_p", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"), None),
    **dict.fromkeys(("forced_eos_token_id", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
}


class Generator:
    """Continues prompts with one model.

    Args:
        sample: `sampler.sample`, with the model, its weights and its layout already given.
        tokenizer: The model's tokenizer, whose generation config gives the defaults.
        vocab_size: The size of the model's vocabulary, which may be padded beyond the tokenizer's.
        context: The most tokens that the model sees.
        stop: Texts, or special tokens, that end a continuation.
    """

    def __init__(
        self,
        sample: Callable[..., Iterator[list[int]]],
        tokenizer: Tokenizer,
        vocab_size: int,
        context: int,
        stop: str | Sequence[str] = (),
    ) -> None:
        self._sample = sample
        self._tokenizer = tokenizer
        self._context = context
        self._vocab_size = min(tokenizer.size, vocab_size)
        self._defaults = tokenizer.conventions.generation
        self._stop_texts = _as_list(stop) + _as_list(self._defaults.get("stop_strings") or ())
        if not all(isinstance(text, str) and text for text in self._stop_texts):
            raise InputError("Each stop must be a text of one character or more.")

        self._stop_ids = {tokenizer.eos}
        if self._defaults.get("eos_token_id") is not None:
            self._stop_ids.update(np.ravel(self._defaults["eos_token_id"]).tolist())
        # A special token is left out of the decoded text, so it is recognised by its id.
        special = {token.content: index for index, token in tokenizer.framing.get_added_tokens_decoder().items()}
        self._stop_ids.update(special[text] for text in self._stop_texts if text in special)

        self._allowed_ids = np.arange(self._vocab_size)
        if not tokenizer.conventions.published and tokenizer.bos not in self._stop_ids:
            # Documents that maxtrn packs never have BOS as a target, so its logit means nothing.
            self._allowed_ids = np.setdiff1d(self._allowed_ids, [tokenizer.bos])

    def sampler(self, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampler:
        """Returns a sampler with these settings, and with the generation config's for those that are None."""
        defaults = self._defaults
        ignored = [key for key, neutral in _NOT_APPLIED.items() if defaults.get(key) not in (None, neutral)]
        if ignored:
            log.warning(f"The model's generation config has {listing(ignored)}, which maxtrn does not apply.")
        asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        if defaults.get("do_sample") is False and all(value is None for value in asked.values()):
            return Sampler(temperature=0)

        settings: dict[str, Any] = {}
        for key, given in asked.items():
            value = defaults.get(key) if given is None else given
            if value is None:
                continue
            if not isinstance(value, numbers.Integral if key == "top_k" else numbers.Real):
                raise InputError(f"{key} cannot be {value!r:.40}. Give a number.")
            settings[key] = value
        return Sampler(**settings)

    def generate(self, given: Prompts, max_tokens: int, sampler: Sampler, seed: int, batch_size: int) -> Continuations:
        """Does the work of `Model.generate`. No prompt's result depends on those that share its batch."""
        if max_tokens < 0 or seed < 0 or batch_size < 1:
            raise InputError(
                f"max_tokens and seed must be 0 or more, and batch_size 1 or more, not {max_tokens}, {seed} and "
                f"{batch_size}."
            )
        is_one_prompt = not isinstance(given, _LIST_TYPES) or _is_list_of(Mapping | numbers.Integral, given)
        prompts = [given] if is_one_prompt else list(given)
        encoded = [self._encode(prompt) for prompt in prompts]
        sampled = []
        for first in range(0, len(prompts), batch_size):
            batch = encoded[first : first + batch_size]
            seeds = [(seed, first + row) for row in range(len(batch))]
            sampled += self._continue(batch, max_tokens, sampler, seeds)

        continuations: list[str | list[int]] = []
        for prompt, prompt_ids, new_ids in zip(prompts, encoded, sampled, strict=True):
            if _is_list_of(numbers.Integral, prompt):
                continuations.append(new_ids)
            else:
                text = self._decode(prompt_ids, new_ids)
                continuations.append(text[: self._find_stop(text)])
        return continuations[0] if is_one_prompt else continuations

    def _encode(self, prompt: Prompts) -> list[int]:
        tokenizer = self._tokenizer
        try:
            if isinstance(prompt, str):
                prompt.encode()  # This raises for a lone surrogate, which the tokenizer would report obscurely.
                ids = tokenizer.framing.encode(prompt).ids or [tokenizer.bos]
            elif _is_list_of(Mapping, prompt):
                if not all("role" in message for message in prompt):
                    raise InputError('Each message needs a role, as in {"role": "user", "content": "Hello"}.')
                ids = chat_ids(tokenizer, prompt, add_generation_prompt=True) or [tokenizer.bos]
            elif _is_list_of(numbers.Integral, prompt):
                ids = [int(token) for token in prompt]
            else:
                raise InputError(f"A prompt is a text, a list of messages or a list of token ids, not {prompt!r:.60}.")
        except UnicodeError:
            raise InputError("The prompt is not valid Unicode. Check the terminal's encoding.") from None
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            raise InputError(
                f"The prompt has ids beyond this model's vocabulary of {self._vocab_size}. Check its tokenizer."
            )
        if len(ids) > self._context:
            log.warning(f"The prompt has {len(ids):,} tokens, and the model sees the last {self._context:,}.")
        return ids

    def _continue(
        self, prompts: list[list[int]], max_tokens: int, sampler: Sampler, seeds: Sequence[tuple[int, int]]
    ) -> list[list[int]]:
        """Returns the new token ids for one batch of prompts, without any stop token."""
        longest = max(map(len, prompts)) + max_tokens
        capacity = min(self._context, max(_MIN_CACHE_TOKENS, power_of_two(longest)))
        steps = self._sample(prompts, capacity=capacity, allowed=self._allowed_ids, sampler=sampler, seeds=seeds)
        new_ids: list[list[int]] = [[] for _ in prompts]
        unfinished = set(range(len(prompts)))
        for tokens in itertools.islice(steps, max_tokens):
            for row in list(unfinished):
                if tokens[row] in self._stop_ids:
                    unfinished.remove(row)
                    continue
                new_ids[row].append(tokens[row])
                if self._stop_texts and self._find_stop(self._decode(prompts[row], new_ids[row])) is not None:
                    unfinished.remove(row)
            if not unfinished:
                break
        return new_ids

    def _decode(self, prompt_ids: list[int], new_ids: list[int]) -> str:
        """Decodes `new_ids` after the prompt, since some tokenizers drop the space before a first word."""
        return self._tokenizer.decode(prompt_ids + new_ids)[len(self._tokenizer.decode(prompt_ids)) :]

    def _find_stop(self, text: str) -> int | None:
        """Returns where the first stop text begins, if there is one."""
        return min((text.find(stop) for stop in self._stop_texts if stop in text), default=None)


def _is_list_of(kind: type | UnionType, items: object) -> bool:
    return isinstance(items, _LIST_TYPES) and len(items) > 0 and all(isinstance(item, kind) for item in items)


def _as_list(texts: str | Iterable[str]) -> list[str]:
    return list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
