"""Rows of whole examples. As with `PackedRows`, indexing reads a row, and `batch` makes arrays of several."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.best_fit import pack_rows
from maxtrn.data.batching.examples import Example, Examples
from maxtrn.tokenizers.tokenizer import Tokenizer


def pairs_in_a_row(seq_len: int) -> int:
    """The most that one has. Shapes are fixed, so each row has a place for that many."""
    return max(4, seq_len // 32)


@dataclasses.dataclass(frozen=True)
class ExampleRows:
    """A row has `tokens`, `positions`, `segments` and `types` `[seq_len]`, and one number in `labels` and `weights`."""

    examples: Examples
    seq_len: int
    weight: float = 1.0

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example | None:
        """A row past the end is all padding, to fill out a last batch."""
        return self.examples[index] if index < len(self) else None

    def batch(self, rows: Sequence[Example | None]) -> dict[str, np.ndarray]:
        tokens, positions, segments, types = np.zeros((4, len(rows), self.seq_len), np.int32)
        labels, weights = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.float32)
        positions[:], segments[:] = np.arange(self.seq_len), -1
        for row, example in enumerate(rows):
            if example is not None:
                own = row, slice(len(example.tokens))
                tokens[own], types[own], labels[row] = example
                segments[own], weights[row] = 0, self.weight
        by_token = {"tokens": tokens, "positions": positions, "segments": segments, "types": types}
        return {**by_token, "labels": labels, "weights": weights}


class _Packing(NamedTuple):
    order: np.ndarray  # The examples, row by row.
    starts: np.ndarray  # Where each row begins in `order`, and the last ends.
    fill: float


@functools.lru_cache(maxsize=16)
def _packed(examples: Examples, seq_len: int, pack: bool) -> _Packing:
    # The last token of a text is only a target, and takes no room.
    lengths = examples.lengths() - (2 if examples.paired else 1)
    most = pairs_in_a_row(seq_len) if examples.paired else seq_len
    rows = pack_rows(lengths, seq_len, most) if pack else np.arange(len(lengths))
    counts = np.bincount(rows)
    starts = np.concatenate([[0], counts.cumsum()])
    return _Packing(np.argsort(rows, kind="stable"), starts, lengths.sum() / len(counts) / seq_len)


class Replies(NamedTuple):
    """One row's examples, and for pairs the reference's scores `[pairs, 2]`."""

    examples: list[Example]
    scores: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class ReplyRows:
    """Rows as `PackedRows` names them, whose `weights` are on the replies. Each example is a segment.

    A pair is two: 2n is the chosen text of the row's nth pair, and 2n + 1 the rejected. Rows of pairs have `replies`
    `[seq_len]` in place of those weights, `weights` `[pairs]`, and the pairs' scores in `reference` `[pairs, 2]`.
    """

    examples: Examples
    tokenizer: Tokenizer
    seq_len: int
    pack: bool = True
    weight: float = 1.0

    @functools.cached_property
    def _packing(self) -> _Packing:
        return _packed(self.examples, self.seq_len, self.pack)

    def __len__(self) -> int:
        return len(self._packing.starts) - 1

    @property
    def fill(self) -> float:
        """The share of the tokens that are not padding."""
        return self._packing.fill

    def members(self, index: int) -> np.ndarray:
        """Which of the examples are in a row. One past the end has none, and fills out a last batch."""
        order, starts, _ = self._packing
        return order[starts[index] : starts[index + 1]] if index < len(self) else order[:0]

    def __getitem__(self, index: int) -> Replies:
        members, examples = self.members(index), self.examples
        scores = None if examples.scores is None else examples.scores[examples.places(members)]
        return Replies([examples[member] for member in members.tolist()], scores)

    def batch(self, rows: Sequence[Replies]) -> dict[str, np.ndarray]:
        tokens, targets, positions, segments, replies = np.zeros((5, len(rows), self.seq_len), np.int32)
        segments[:] = -1
        for row, (examples, _) in enumerate(rows):
            at = 0
            for segment, (ids, marks) in enumerate(side for example in examples for side in example.sides()):
                own = row, slice(at, at := at + len(ids) - 1)
                tokens[own], targets[own], replies[own] = ids[:-1], ids[1:], marks[1:]
                positions[own], segments[own] = np.arange(len(ids) - 1), segment
        by_token = {"tokens": tokens, "targets": targets, "positions": positions, "segments": segments}
        if not self.examples.paired:
            sizes = self.tokenizer.token_bytes.take(targets).astype(np.int32, copy=False)
            return {**by_token, "weights": replies.astype(np.float32) * np.float32(self.weight), "target_bytes": sizes}
        pairs = len(rows), pairs_in_a_row(self.seq_len)
        weights, reference = np.zeros(pairs, np.float32), np.zeros((*pairs, 2), np.float32)
        for row, (examples, scores) in enumerate(rows):
            weights[row, : len(examples)], reference[row, : len(examples)] = self.weight, scores
        return {**by_token, "replies": replies, "weights": weights, "reference": reference}
