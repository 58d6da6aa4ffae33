"""From prompts to their continuations: framing, batching and stopping."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from maxtrn.errors import InputError, listing
from maxtrn.inference.sampler import Sampler, power_of_two
from maxtrn.logs import log
from maxtrn.tokenizers.chat_templates import chat_ids
from maxtrn.tokenizers.tokenizer import Tokenizer

# What a generation config may ask for that is not done here, each with the value that asks for nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_p", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"), None),
    **dict.fromkeys(("forced_eos_token_id", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
}


def _all_of(kind: Any, items: Any) -> bool:
    return isinstance(items, list | tuple | np.ndarray) and len(items) > 0 and all(isinstance(x, kind) for x in items)


def _texts(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


class Generator:
    """Continues prompts through `run`, which is `sample` for one model. That sees `context` tokens at most."""

    def __init__(
        self,
        run: Callable[..., Iterator[list[int]]],
        tokenizer: Tokenizer,
        vocab_size: int,
        context: int,
        stop: str | Sequence[str] = (),
    ) -> None:
        self._run, self._tokenizer, self._context = run, tokenizer, context
        self._size, self._settings = min(tokenizer.size, vocab_size), tokenizer.conventions.generation
        stop = [*_texts(stop), *_texts(self._settings.get("stop_strings") or ())]
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError("Each stop must be a text of one character or more.")
        # A special token is not in the decoded text, so it is known by its id.
        special = {token.content: index for index, token in tokenizer.framing.get_added_tokens_decoder().items()}
        ends = self._settings.get("eos_token_id")
        self._ends = {tokenizer.eos, *np.ravel([] if ends is None else ends).tolist()}
        self._ends |= {special[text] for text in stop if text in special}
        self._stop = stop
        # Documents packed here never have BOS as a target, so its logit means nothing.
        unlearned = [] if tokenizer.conventions.published or tokenizer.bos in self._ends else [tokenizer.bos]
        self._allowed = np.setdiff1d(np.arange(self._size), unlearned)

    def sampler(self, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampler:
        """With the generation config's values for those that are None."""
        settings = self._settings
        if unmet := [key for key, idle in _NOT_APPLIED.items() if settings.get(key) not in (None, idle)]:
            log.warning(f"The model's generation config has {listing(unmet)}, which maxtrn does not apply.")
        asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        values: dict[str, Any] = {key: settings.get(key) if value is None else value for key, value in asked.items()}
        values = {key: value for key, value in values.items() if value is not None}
        if settings.get("do_sample") is False and all(value is None for value in asked.values()):
            values = {"temperature": 0}
        if odd := [
            key for key in values if not isinstance(values[key], numbers.Integral if key == "top_k" else numbers.Real)
        ]:
            raise InputError(f"{odd[0]} cannot be {values[odd[0]]!r:.40}. Give a number.")
        return Sampler(**values)

    def write(self, prompt: Any, max_tokens: int, sampler: Sampler, seed: int, batch_size: int) -> Any:
        """As `Model.generate`. No prompt's result depends on those that share its batch."""
        if max_tokens < 0 or seed < 0 or batch_size < 1:
            raise InputError(
                f"max_tokens and seed must be 0 or more, and batch_size 1 or more, not {max_tokens}, {seed} and "
                f"{batch_size}."
            )
        is_one = not isinstance(prompt, list | tuple | np.ndarray) or _all_of(Mapping | numbers.Integral, prompt)
        prompts = [prompt] if is_one else list(prompt)
        encoded, results = [self._encode(one) for one in prompts], []
        for first in range(0, len(prompts), batch_size):
            batch = encoded[first : first + batch_size]
            seeds = [(seed, first + row) for row in range(len(batch))]
            results += self._continue(batch, max_tokens, sampler, seeds)
        answers = [
            new if _all_of(numbers.Integral, one) else self._text(ids, new)[0]
            for one, ids, new in zip(prompts, encoded, results, strict=True)
        ]
        return answers[0] if is_one else answers

    def _encode(self, prompt: Any) -> list[int]:
        tokenizer = self._tokenizer
        try:
            if isinstance(prompt, str):
                ids = tokenizer.framing.encode(prompt.encode().decode()).ids or [tokenizer.bos]
            elif _all_of(Mapping, prompt):
                if not all("role" in message for message in prompt):
                    raise InputError('Each message needs a role, as in {"role": "user", "content": "Hello"}.')
                ids = chat_ids(tokenizer, prompt, add_generation_prompt=True) or [tokenizer.bos]
            elif _all_of(numbers.Integral, prompt):
                ids = [int(token) for token in prompt]
            else:
                raise InputError(f"A prompt is a text, a list of messages or a list of token ids, not {prompt!r:.60}.")
        except UnicodeError:
            raise InputError("The prompt is not valid Unicode. Check the terminal's encoding.") from None
        if not 0 <= min(ids) <= max(ids) < self._size:
            raise InputError(f"The prompt has ids beyond this model's vocabulary of {self._size}. Check its tokenizer.")
        if len(ids) > self._context:
            log.warning(f"The prompt has {len(ids):,} tokens, and the model sees the last {self._context:,}.")
        return ids

    def _continue(self, prompts: list[list[int]], max_tokens: int, sampler: Sampler, seeds: Any) -> list[list[int]]:
        capacity = min(self._context, max(128, power_of_two(max(map(len, prompts)) + max_tokens)))
        steps = self._run(prompts, capacity=capacity, allowed=self._allowed, sampler=sampler, seeds=seeds)
        results: list[list[int]] = [[] for _ in prompts]
        going = set(range(len(prompts)))
        for tokens in itertools.islice(steps, max_tokens):
            going -= {row for row in going if tokens[row] in self._ends}
            for row in going:
                results[row].append(tokens[row])
            going -= {row for row in going if self._stop and self._text(prompts[row], results[row])[1]}
            if not going:
                break
        return results

    def _text(self, prompt: list[int], new: list[int]) -> tuple[str, bool]:
        """The text of `new` up to any stop, and whether there was one."""
        # Decoded after the prompt, since some tokenizers drop the space before a first word.
        text = self._tokenizer.decode(prompt + new)[len(self._tokenizer.decode(prompt)) :]
        places = [place for stop in self._stop if (place := text.find(stop)) >= 0]
        return text[: min(places, default=None)], bool(places)
