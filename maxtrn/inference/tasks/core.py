"""Scores a file of questions by the method of CORE, as nanochat computes it. `docs/evaluation.md` states the method."""

import math
import random
from collections.abc import Sequence

import numpy as np

from maxtrn.errors import InputError
from maxtrn.inference.likelihoods.packing import Text, shared_prefix
from maxtrn.inference.likelihoods.scorer import Likelihood
from maxtrn.inference.tasks.candidate import QUESTIONS_AT_ONCE, Candidate
from maxtrn.inference.tasks.questions import LANGUAGE_MODELING, MULTIPLE_CHOICE, Question, Questions
from maxtrn.inference.tasks.task import OnAnswer, standard_error
from maxtrn.logs import warn_once
from maxtrn.storage.files import JsonObject

_SHUFFLE_SEED = 1337
_EXAMPLES_SEED = 1234


class CoreTask:
    """A `Task` in one of CORE's forms.

    Args:
        name: The name of its score.
        questions: Its rows.
        shots: The solved examples before each question.
        delimiter: The text between a context and its continuation.
        limit: The most rows to score, or None for all.
    """

    def __init__(self, name: str, questions: Questions, shots: int, delimiter: str, limit: int | None) -> None:
        self.names = [name]
        self._form = questions.form
        self._unread = questions.unread
        self._shots = shots
        self._delimiter = delimiter
        self._total_rows = len(questions.rows)
        if shots >= self._total_rows:
            raise InputError(
                f"The task {name} has {self._total_rows:,} rows, which cannot give each row {shots:,} others as "
                f"examples. Set the shots to {self._total_rows - 1:,} or fewer."
            )
        shuffled = list(questions.rows)
        random.Random(_SHUFFLE_SEED).shuffle(shuffled)
        self._rows = shuffled[:limit]
        # A limit narrows the examples too, but never to fewer than are needed.
        self._examples = shuffled[: max(len(self._rows), shots + 1)]

    def check(self, candidate: Candidate) -> None:
        # What is scored at the end of a row does not depend on the examples before it, and they are slow to encode.
        for first in range(0, len(self._rows), QUESTIONS_AT_ONCE):
            rows = self._rows[first : first + QUESTIONS_AT_ONCE]
            self._encode(candidate, rows, ["\n\n" if self._shots else ""] * len(rows))

    def score(self, candidate: Candidate, on_answer: OnAnswer | None) -> dict[str, JsonObject]:
        (name,) = self.names
        right = truncated = 0
        with candidate.working_on(name, len(self._rows)) as advance:
            for first in range(0, len(self._rows), QUESTIONS_AT_ONCE):
                rows = self._rows[first : first + QUESTIONS_AT_ONCE]
                examples = [self._solved_examples(first + index) for index in range(len(rows))]
                texts, cut = self._encode(candidate, rows, examples)
                truncated += cut
                for row, choices, found in zip(rows, texts, candidate.likelihoods(texts, advance), strict=True):
                    answer = self._answer(row, choices, found)
                    right += answer["correct"]
                    if on_answer:
                        on_answer({"task": name, "where": row.where, **answer})
        if truncated:
            warn_once(
                f"In {name}, {truncated:,} of {len(self._rows):,} rows are longer than the model's context of "
                f"{candidate.model.context:,} tokens. As the method has it, they lost their start. An answer that is "
                "too long by itself is scored on its end."
            )
        accuracy = right / len(self._rows)
        score = {"accuracy": accuracy, "stderr": standard_error(accuracy, len(self._rows))}
        counts = {"rows": len(self._rows), "total_rows": self._total_rows, "shots": self._shots, "truncated": truncated}
        return {name: score | counts | {"form": self._form, "delimiter": self._delimiter, "unread": self._unread}}

    def _solved_examples(self, index: int) -> str:
        """Returns the text that comes before the question of row `index`."""
        drawn = random.Random(_EXAMPLES_SEED + index).sample(range(len(self._examples) - 1), self._shots)
        examples = (self._examples[other + (other >= index)] for other in drawn)
        return "".join(self._delimiter.join(example.options[example.gold]) + "\n\n" for example in examples)

    def _encode(
        self, candidate: Candidate, rows: Sequence[Question], examples: Sequence[str]
    ) -> tuple[list[list[Text]], int]:
        """Returns the options of each row as texts that fit the model's context, and how many rows had to be cut."""
        tokenizer = candidate.model.text_tokenizer()
        context = candidate.model.context
        encoded = []
        truncated = 0
        for row, start in zip(rows, examples, strict=True):
            strings = [start + self._delimiter.join(option) for option in row.options]
            if self._form == LANGUAGE_MODELING:
                strings.append((start + row.options[0][0] + self._delimiter).rstrip())
            ids = [np.insert(one.astype(np.int32), 0, tokenizer.bos) for one in tokenizer.encode(strings)]
            texts = self._with_scored_counts(row, ids)
            truncated += any(len(text.ids) > context for text in texts)
            encoded.append([Text(text.ids[-context:], min(text.scored, context - 1)) for text in texts])
        return encoded, truncated

    def _with_scored_counts(self, row: Question, ids: list[np.ndarray]) -> list[Text]:
        if self._form == MULTIPLE_CHOICE:
            shared = shared_prefix(ids)
            return [Text(one, len(one) - shared) for one in ids]
        if self._form == LANGUAGE_MODELING:
            whole, context = ids
            if not shared_prefix(ids) == len(context) < len(whole):
                raise InputError(
                    f"{row.where}: a token spans the end of the context and the start of the continuation, so the two "
                    "cannot be told apart. Remove the row, or use a delimiter that begins with white space."
                )
            return [Text(whole, len(whole) - len(context))]
        shared = shared_prefix([one[:0:-1] for one in ids])  # From the end, and without BOS.
        return [Text(one, shared) for one in ids]

    def _answer(self, row: Question, choices: Sequence[Text], found: Sequence[Likelihood]) -> JsonObject:
        log_probabilities = [one.log_probability for one in found]
        details = {"log_probabilities": log_probabilities, "tokens": [text.scored for text in choices]}
        if self._form == LANGUAGE_MODELING:
            return {"correct": found[0].is_greedy, "continuation": row.options[0][1], **details}
        # An option that is the start of all the others has no token of its own. Its mean is NaN, with which `min` takes
        # it only if it is the first. The method's figures were made so.
        losses = [
            -total / text.scored if text.scored else math.nan
            for total, text in zip(log_probabilities, choices, strict=True)
        ]
        # Equal options must tie, whatever the rounding at their places in the row.
        predicted = row.options.index(row.options[min(range(len(losses)), key=losses.__getitem__)])
        answer = row.options[predicted][1 if self._form == MULTIPLE_CHOICE else 0]
        return {"correct": predicted == row.gold, "predicted": predicted, "gold": row.gold, "answer": answer, **details}
