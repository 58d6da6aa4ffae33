"""Rows of whole examples. As with `PackedRows`, indexing reads a row, and `batch` makes the arrays of several."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.batch import Batch, pairs_in_a_row
from maxtrn.data.batching.best_fit import pack_rows
from maxtrn.data.batching.examples import Example, Examples
from maxtrn.data.batching.text_layout import lay_out
from maxtrn.tokenizers.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class LabelledRows:
    """One labelled text in each row.

    A batch has `tokens`, `positions`, `segments` and `types` `[rows, seq_len]`, and `labels` and `weights` `[rows]`.
    """

    examples: Examples
    seq_len: int
    weight: float = 1.0

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example | None:
        """Returns None for a row past the end, which is all padding and fills out a last batch."""
        return self.examples[index] if index < len(self) else None

    def batch(self, rows: Sequence[Example | None]) -> Batch:
        tokens, positions, segments, types = np.zeros((4, len(rows), self.seq_len), np.int32)
        positions[:] = np.arange(self.seq_len)
        segments[:] = -1
        labels = np.zeros(len(rows), np.int32)
        weights = np.zeros(len(rows), np.float32)
        for row, example in enumerate(rows):
            if example is None:
                continue
            length = len(example.tokens)
            tokens[row, :length] = example.tokens
            types[row, :length] = example.marks
            segments[row, :length] = 0
            labels[row] = example.label
            weights[row] = self.weight
        by_token = {"tokens": tokens, "positions": positions, "segments": segments, "types": types}
        return {**by_token, "labels": labels, "weights": weights}


class Packing(NamedTuple):
    order: np.ndarray  # The examples, row by row.
    starts: np.ndarray  # Where each row begins in `order`, and where the last one ends.
    fill: float


def pack(lengths: np.ndarray, seq_len: int, most: int) -> Packing:
    """Packs examples that take so many tokens in rows of `seq_len`, with no more than `most` in a row."""
    rows = pack_rows(lengths, seq_len, most) if most > 1 else np.arange(len(lengths))
    counts = np.bincount(rows)
    starts = np.concatenate([[0], counts.cumsum()])
    return Packing(np.argsort(rows, kind="stable"), starts, lengths.sum() / len(counts) / seq_len)


@functools.lru_cache(maxsize=16)
def _pack(examples: Examples, seq_len: int, most: int) -> Packing:
    # The last token of each text is only a target, and takes no room.
    lengths = examples.lengths() - (2 if examples.paired else 1)
    return pack(lengths, seq_len, min(most, pairs_in_a_row(seq_len)) if examples.paired else most)


@dataclasses.dataclass(slots=True)
class ReplyRow:
    """One row's texts and values, as `Examples.texts` gives them, and for pairs the reference's scores `[pairs, 2]`."""

    texts: list[bytes]
    values: list[float]
    scores: np.ndarray | None = None


def filled_places(counts: Sequence[int], places: int) -> np.ndarray:
    """Returns which of each row's places hold an example, as `[rows, places]`, given the count in each row."""
    return np.arange(places) < np.array(counts)[:, None]


@dataclasses.dataclass(frozen=True)
class ReplyRows:
    """Rows of chats or of preference pairs. Each text is a segment of its own.

    A batch of chats has the arrays that `PackedRows` has, with `weights` on the replies alone.

    A pair is two segments: 2n is the chosen text of a row's nth pair, and 2n + 1 is the rejected one. A batch of pairs
    marks the replies in `replies` `[rows, seq_len]`, and has `weights` `[rows, pairs]` and the reference model's scores
    in `reference` `[rows, pairs, 2]`.
    """

    examples: Examples
    tokenizer: Tokenizer
    seq_len: int
    most_in_a_row: int  # Of examples.
    weight: float = 1.0

    def __len__(self) -> int:
        return len(self._packing.starts) - 1

    def __getitem__(self, index: int) -> ReplyRow:
        members = self.members(index)
        examples = self.examples
        texts, values = examples.texts(members)
        if examples.scores is None:
            return ReplyRow(texts, values)
        return ReplyRow(texts, values, examples.scores.take(examples.file_indexes(members), axis=0))

    @property
    def fill(self) -> float:
        """The share of the tokens that are not padding."""
        return self._packing.fill

    def members(self, index: int) -> np.ndarray:
        """Returns the indexes of the examples in a row. A row past the end has none, and fills out a last batch."""
        order, starts, _ = self._packing
        return order[starts.item(index) : starts.item(index + 1)] if index + 1 < len(starts) else order[:0]

    def batch(self, rows: Sequence[ReplyRow]) -> Batch:
        by_token = lay_out([row.texts for row in rows], self.seq_len)
        replies = by_token.pop("replies")
        if not self.examples.paired:
            weights = replies.astype(np.float32) * np.float32(self.weight)
            target_bytes = self.tokenizer.token_bytes.take(by_token["targets"]).astype(np.int32, copy=False)
            return {**by_token, "weights": weights, "target_bytes": target_bytes}

        is_pair = filled_places([len(row.texts) // 2 for row in rows], pairs_in_a_row(self.seq_len))
        weights = is_pair * np.float32(self.weight)
        reference = np.zeros((*weights.shape, 2), np.float32)
        reference[is_pair] = np.concatenate([row.scores for row in rows])
        return {**by_token, "replies": replies, "weights": weights, "reference": reference}

    @functools.cached_property
    def _packing(self) -> Packing:
        return _pack(self.examples, self.seq_len, self.most_in_a_row)
