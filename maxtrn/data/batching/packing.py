"""Cuts a stream of tokens into rows of one length."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.batch import Batch
from maxtrn.data.formats.records import NOT_LEARNED
from maxtrn.data.streams import Stream
from maxtrn.tokenizers.tokenizer import Tokenizer


class Span(NamedTuple):
    """One row's tokens and its last target, with the indexes among them at which documents start."""

    ids: np.ndarray
    starts: np.ndarray
    is_text: bool


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in which each token of `stream` but the first is a target once.

    Indexing only reads a row. `batch` makes the arrays of several at once, since most of a short row's cost is in
    NumPy's calls.

    Attributes:
        is_text: Whether the ids are `tokenizer`'s. If not, their sizes in bytes are unknown, and are given as 0.
        weight: The weight of each target that is learned.
    """

    stream: Stream
    tokenizer: Tokenizer
    seq_len: int
    is_text: bool = True
    attend_across_documents: bool = False
    learn_document_starts: bool = False
    weight: float = 1.0

    def __len__(self) -> int:
        return math.ceil((self._tokens - 1) / self.seq_len)

    def __getitem__(self, index: int) -> Span:
        return self._starting_at(index * self.seq_len)

    def shifted(self, index: int, shift: float, aligned: bool) -> Span:
        """Returns row `index` of a grid that is moved on by the share `shift` of a row.

        If `aligned`, the row moves on again, to the first document that starts in it. A row that would run past the end
        of the stream becomes the last whole row, or else the first row, which the shift would always leave out.
        """
        length = self.seq_len
        last_start = max(0, self._tokens - 1 - length)
        start = int((index + shift) * length)
        if start > last_start:
            start = last_start if start - last_start < length // 2 else 0
        if aligned:
            starts = self.stream.read(start, min(start + length, last_start + 1)).starts
            start += int(starts[0]) if len(starts) else 0
        return self._starting_at(start)

    def batch(self, rows: Sequence[Span]) -> Batch:
        """Returns the arrays of `rows`, which may come from any part of a mix. Each is `[rows, seq_len]`.

        - `tokens`, and `targets`, which is the token after each.
        - `segments` is equal where tokens may attend to each other, and -1 for padding.
        - `positions` counts from 0 in each segment.
        - `weights` is 0 for padding, and where the target is a document's first token or is masked.
        - `target_bytes` is the size of each target's text.
        """
        length = self.seq_len
        ids = np.zeros((len(rows), length + 1), np.int32)
        is_start = np.zeros((len(rows), length + 1), bool)
        is_token = np.ones((len(rows), length), bool)
        for row, span in enumerate(rows):
            ids[row, : len(span.ids)] = span.ids
            if len(span.starts):
                is_start[row][span.starts] = True
            if len(span.ids) <= length:
                is_token[row, max(0, len(span.ids) - 1) :] = False

        is_context = ids < 0  # `NOT_LEARNED` is the sign bit of an int32.
        ids &= NOT_LEARNED - 1
        tokens = ids[:, :-1].copy()
        targets = ids[:, 1:].copy()
        segments, positions = _number(np.zeros_like(is_token) if self.attend_across_documents else is_start[:, :-1])
        segments[~is_token] = -1
        # Where one token both ends a document and opens the next, it is learned as the end.
        eos = self.tokenizer.eos
        is_learned = self.learn_document_starts or ~is_start[:, 1:] | ((targets == eos) & (tokens != eos))
        target_bytes = self.tokenizer.token_bytes.take(targets, mode="clip").astype(np.int32, copy=False)
        if unknown := [row for row, span in enumerate(rows) if not span.is_text]:
            target_bytes[unknown] = 0
        return {
            "tokens": tokens,
            "targets": targets,
            "segments": segments,
            "positions": positions,
            "weights": (is_token & is_learned & ~is_context[:, 1:]) * np.float32(self.weight),
            "target_bytes": target_bytes,
        }

    @functools.cached_property
    def _tokens(self) -> int:
        return len(self.stream)

    def _starting_at(self, start: int) -> Span:
        if start >= self._tokens - 1:  # A row past the end is all padding. It fills out a last batch.
            return Span(np.zeros(0, int), np.zeros(0, int), self.is_text)
        ids, starts = self.stream.read(start, min(start + self.seq_len + 1, self._tokens))
        return Span(ids, starts, self.is_text)


def _number(restarts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's segment and its position in that, given where segments start. All are `[rows, seq_len]`.

    A segment's number is the count of starts in its row so far. Segments are far fewer than tokens, so it is quicker
    to work out each segment's values and repeat them than to accumulate along the rows.
    """
    is_first = restarts.copy()
    is_first[:, 0] = True
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=restarts.size)
    rows, columns = np.divmod(firsts, restarts.shape[1])
    numbers = np.arange(len(firsts)) - np.flatnonzero(columns == 0)[rows] + restarts[rows, 0]

    def for_each_token(values: np.ndarray) -> np.ndarray:
        return values.astype(np.int32).repeat(lengths).reshape(restarts.shape)

    return for_each_token(numbers), np.arange(restarts.shape[1], dtype=np.int32) - for_each_token(columns)
