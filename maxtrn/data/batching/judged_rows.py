"""Rows of examples that come with a judgement: replies with their labels, and pairs with their margins."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.batch import MISMATCHED, Batch, pairs_in_a_row
from maxtrn.data.batching.example_rows import Packing, ReplyRow, ReplyRows, filled_places, pack
from maxtrn.data.batching.examples import TOKEN_BYTES, Examples, ids_of
from maxtrn.data.batching.text_layout import lay_out


class Feedback(NamedTuple):
    """What is known of labelled replies once all have been read. Each array has an entry for each example."""

    is_desirable: np.ndarray
    prompt_lengths: np.ndarray
    partners: np.ndarray  # The example whose reply follows this one's prompt, in its mismatched text.


@functools.lru_cache(maxsize=16)
def survey(examples: Examples) -> Feedback:
    """Reads all of `examples`. Their partners depend only on their count, and so on no batch, mesh or seed."""
    facts = np.array([(one.value, one.marks.argmax()) for one in map(examples.__getitem__, range(len(examples)))])
    # Neighbours in a file often share a prompt. NumPy has promised never to change this generator's draws.
    order = np.random.RandomState(0).permutation(len(examples))
    partners = np.empty_like(order)
    partners[order] = np.roll(order, 1)
    return Feedback(facts[:, 0] > 0, facts[:, 1].astype(np.int64), partners)


@functools.lru_cache(maxsize=16)
def _pack_feedback(examples: Examples, seq_len: int, most: int) -> Packing:
    """Gives each example room for the longer of its own text and its mismatched one, as the two are packed alike."""
    _, prompt_lengths, partners = survey(examples)
    lengths = examples.lengths()
    mismatched = np.minimum(prompt_lengths + (lengths - prompt_lengths)[partners], seq_len + 1)
    packing = pack(np.maximum(lengths, mismatched) - 1, seq_len, min(most, 2 * pairs_in_a_row(seq_len)))
    return packing._replace(fill=(lengths - 1).sum() / (len(packing.starts) - 1) / seq_len)


@dataclasses.dataclass(frozen=True)
class FeedbackRows(ReplyRows):
    """Rows of replies that are each desirable or not.

    A batch has the arrays of `lay_out`, and `labels` and `weights` `[rows, examples]`. It has the first again, with
    `MISMATCHED` before their names, for texts in which each prompt is followed by another example's reply.
    """

    def __getitem__(self, index: int) -> ReplyRow:
        """Returns a row's own texts, and then the mismatched ones."""
        _, prompt_lengths, partners = survey(self.examples)
        members = self.members(index)
        texts, values = self.examples.texts(members)
        others, _ = self.examples.texts(partners[members])
        mismatched = []
        for member, text, other in zip(members.tolist(), texts, others, strict=True):
            prompt = text[: prompt_lengths.item(member) * TOKEN_BYTES]
            reply = other[prompt_lengths.item(partners.item(member)) * TOKEN_BYTES :]
            mismatched.append((prompt + reply)[: (self.seq_len + 1) * TOKEN_BYTES])
        return ReplyRow(texts + mismatched, values)

    def batch(self, rows: Sequence[ReplyRow]) -> Batch:
        own = lay_out([row.texts[: len(row.values)] for row in rows], self.seq_len)
        mismatched = lay_out([row.texts[len(row.values) :] for row in rows], self.seq_len)
        labels, weights = _by_example(rows, 2 * pairs_in_a_row(self.seq_len), self.weight)
        batch = own | {"labels": labels.astype(np.int32), "weights": weights}
        return batch | {MISMATCHED + name: array for name, array in mismatched.items()}

    @functools.cached_property
    def _packing(self) -> Packing:
        return _pack_feedback(self.examples, self.seq_len, self.most_in_a_row)


@functools.lru_cache(maxsize=16)
def _pack_comparisons(examples: Examples, seq_len: int, most: int) -> Packing:
    return pack(examples.lengths(), seq_len, min(most, pairs_in_a_row(seq_len)))


@dataclasses.dataclass(frozen=True)
class ComparisonRows(ReplyRows):
    """Rows of pairs for a reward model, which reads each text whole and predicts no token.

    A batch has `tokens`, `positions` and `segments` as for pairs, and `margins` and `weights` `[rows, pairs]`.
    """

    def batch(self, rows: Sequence[ReplyRow]) -> Batch:
        batch = lay_out([[self._unpadded(text) for text in row.texts] for row in rows], self.seq_len, has_targets=False)
        margins, weights = _by_example(rows, pairs_in_a_row(self.seq_len), self.weight)
        return batch | {"margins": margins, "weights": weights}

    def _unpadded(self, text: bytes) -> bytes:
        return text[: self.tokenizer.unpadded_length(ids_of(np.frombuffer(text, "<u4"))) * TOKEN_BYTES]

    @functools.cached_property
    def _packing(self) -> Packing:
        return _pack_comparisons(self.examples, self.seq_len, self.most_in_a_row)


def _by_example(rows: Sequence[ReplyRow], places: int, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values and the weights of the examples, each `[rows, places]`, with 0 in the empty places."""
    is_filled = filled_places([len(row.values) for row in rows], places)
    values = np.zeros(is_filled.shape, np.float32)
    values[is_filled] = [value for row in rows for value in row.values]
    return values, is_filled * np.float32(weight)
