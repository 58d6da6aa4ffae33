"""The model class through which lm-evaluation-harness puts its requests."""

import collections
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from maxtrn.errors import InputError, listing
from maxtrn.inference.generation import Generator
from maxtrn.inference.likelihoods.packing import Text
from maxtrn.inference.tasks.candidate import QUESTIONS_AT_ONCE, Advance, Candidate
from maxtrn.logs import warn_once
from maxtrn.storage.files import JsonObject, fingerprint
from maxtrn.tokenizers import chat_templates
from maxtrn.tokenizers.tokenizer import check_text

_Pair = tuple[Sequence[int], Sequence[int]]  # The ids of a context, and of its continuation.
_DRAWING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SEED = 1234


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request as its own Transformers model does.

    Every process must be given the same requests, and gets all the answers.

    Args:
        candidate: The model.
        label: What the progress bar is called.
        batch_size: How many texts to generate at once. Likelihoods are packed into rows, and need none.
    """

    def __init__(self, candidate: Candidate, label: str = "lm-eval", batch_size: int = 16) -> None:
        super().__init__()
        self._candidate = candidate
        self._label = label
        self._tokenizer = candidate.model.text_tokenizer()
        self.batch_size = batch_size
        self.max_length = candidate.model.context

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.bos

    @property
    def tokenizer_name(self) -> str:
        return fingerprint(self._tokenizer.fingerprint, chat_templates.chat_template(self._tokenizer))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InputError(f"maxtrn uses the model's default chat template. Leave out the name {chat_template!r}.")
        return chat_templates.chat_template(self._tokenizer) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = chat_templates.render_chat(self._tokenizer, chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        # The last turn is the start of the reply, and the model is to go on from it.
        start = chat_history[-1]["content"]
        start = start if start in text else start.strip()
        return text[: text.rindex(start) + len(start)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        backend = self._tokenizer.framing
        if add_special_tokens is None:  # A chat template may have written BOS already.
            add_special_tokens = not string.startswith(str(backend.id_to_token(self.prefix_token_id)))
        return backend.encode(check_text(string, self._label), add_special_tokens=add_special_tokens).ids

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)  # Its bar is for the encoding alone.

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        results = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = []
        for request in requests:
            windows = get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
            documents.append(list(map(make_disjoint_window, windows)))
        results = iter(self._score([window for windows in documents for window in windows]))
        return [sum(next(results)[0] for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        by_options: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for index, request in enumerate(requests):
            context, options = request.args
            by_options[json.dumps(options, sort_keys=True)][index] = context
        texts: dict[int, str] = {}
        with self._candidate.working_on(self._label, len(requests)) as advance:
            for options, contexts in by_options.items():
                texts |= self._generate(contexts, json.loads(options), advance)
        for index, request in enumerate(requests):
            self.cache_hook.add_partial("generate_until", request.args, texts[index])
        return [texts[index] for index in range(len(requests))]

    def _score(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        by_context = collections.defaultdict(list)
        for index, (context, continuation) in enumerate(pairs):
            if len(continuation) > self.max_length:
                raise InputError(
                    f"{self._label}: a continuation has {len(continuation):,} tokens, and the model's context has room "
                    f"for {self.max_length:,}. Use a model with a longer context."
                )
            by_context[tuple(context)].append(index)
        self._warn_of_cuts(sum(len(context) + len(rest) > self.max_length + 1 for context, rest in pairs))

        def text_of(index: int) -> Text:
            context, continuation = pairs[index]
            ids = [*(context or [self.prefix_token_id]), *continuation]
            return Text(np.array(ids[-self.max_length - 1 :], np.int32), len(continuation))

        groups = list(by_context.values())
        results: dict[int, tuple[float, bool]] = {}
        with self._candidate.working_on(self._label, len(groups)) as advance:
            for first in range(0, len(groups), QUESTIONS_AT_ONCE):
                some = groups[first : first + QUESTIONS_AT_ONCE]
                found = self._candidate.likelihoods([list(map(text_of, group)) for group in some], advance)
                for group, likelihoods in zip(some, found, strict=True):
                    results |= {index: (*one,) for index, one in zip(group, likelihoods, strict=True)}
        return [results[index] for index in range(len(pairs))]

    def _generate(self, contexts: dict[int, str], given: JsonObject, advance: Advance) -> dict[int, str]:
        """Returns the text after each of `contexts`, which are by their requests' indexes and share their options."""
        options = dict(normalize_gen_kwargs(given))
        stops = [text for text in options.pop("until") if text]
        max_tokens = options.pop("max_gen_toks")
        asked = {key: options.pop(key, None) for key in _DRAWING_KEYS}
        if not options.pop("do_sample"):
            asked["temperature"] = 0.0
        if unknown := [key for key, value in options.items() if (key, value) != ("num_beams", 1)]:
            raise InputError(
                f"{self._label}: generation_kwargs has {listing(unknown)}, which maxtrn does not implement. "
                "Give a YAML file that includes the task, and replaces its generation_kwargs."
            )
        room = self.max_length - max_tokens
        if room < 1:
            raise InputError(
                f"{self._label} generates up to {max_tokens:,} tokens, which leaves no room for a prompt in the "
                f"model's context of {self.max_length:,}. Give a YAML file that includes the task, with a lower "
                "max_gen_toks."
            )
        generator = Generator(self._candidate.model, max_tokens, _SEED, stops, **asked)
        encoded = {index: self.tok_encode(text) or [self.prefix_token_id] for index, text in contexts.items()}
        self._warn_of_cuts(sum(len(ids) > room for ids in encoded.values()))
        order = sorted(encoded, key=lambda index: -len(encoded[index]))  # Prompts of like length need less padding.
        texts = {}
        for first in range(0, len(order), self.batch_size):
            batch = order[first : first + self.batch_size]
            prompts = [generator.encode(encoded[index][-room:]) for index in batch]
            for index, one in zip(batch, generator.continue_batch(prompts, batch), strict=True):
                # As the harness's own model does, this leaves out special tokens, and decodes without the prompt.
                text = self._tokenizer.framing.decode(one.token_ids, skip_special_tokens=True)
                texts[index] = text[: min((text.find(stop) for stop in stops if stop in text), default=None)]
            advance(len(batch))
        return texts

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            warn_once(
                f"In {self._label}, {count:,} requests do not fit in the model's context of {self.max_length:,} "
                "tokens. As in the harness's own models, they lost their start."
            )
