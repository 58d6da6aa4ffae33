"""Cutting a stream of tokens into rows of one length."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.example_rows import pairs_in_a_row
from maxtrn.data.corpus import Part
from maxtrn.registry import Rows
from maxtrn.tokenizers.tokenizer import Tokenizer

Batch = dict[str, np.ndarray]
BATCH_DTYPES = {
    **dict.fromkeys(("tokens", "targets", "segments", "positions", "target_bytes"), np.int32),
    "weights": np.float32,
}


class Span(NamedTuple):
    """One row's tokens and its last target, with the indexes in them at which documents start."""

    ids: np.ndarray
    starts: np.ndarray
    is_text: bool  # Random ids, or another tokenizer's, are no known text, so they have no bits per byte.


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in which each token of `part` but the first is a target once.

    Indexing only reads a row. `batch` makes the arrays of several at once, since a short row's cost is NumPy's calls.
    They are `[rows, seq_len]`: `tokens`; `targets`, the token after each; `segments`, equal where tokens may attend to
    each other and -1 for padding; `positions`, from 0 in each segment; `weights`, 0 for padding and a document's first
    token; and `target_bytes`, the size of each target's text.
    """

    part: Part
    tokenizer: Tokenizer
    seq_len: int
    attend_across_documents: bool = False
    weight: float = 1.0
    learns_starts: bool = False  # A document's first token has a weight too.

    @functools.cached_property
    def _is_text(self) -> bool:
        files = self.part.files
        return bool(files) and all(file.footer.largest_id < self.tokenizer.size for file in files)

    @functools.cached_property
    def _tokens(self) -> int:
        return len(self.part.stream)

    def __len__(self) -> int:
        return -(-(self._tokens - 1) // self.seq_len)

    def __getitem__(self, index: int) -> Span:
        return self._starting_at(index * self.seq_len)

    def shifted(self, index: int, shift: float, aligned: bool) -> Span:
        """Row `index` of a grid that is moved on by the share `shift` of a row.

        If `aligned`, it moves on again to the first document that begins in it. A row that would run past the end of
        the stream is its last whole one, or else its first, which the shift would always leave out.
        """
        length, last = self.seq_len, max(0, self._tokens - 1 - self.seq_len)
        start = int((index + shift) * length)
        start = (last if start - last < length // 2 else 0) if start > last else start
        if aligned and len(starts := self.part.stream.read(start, min(start + length, last + 1)).starts):
            start += int(starts[0])
        return self._starting_at(start)

    def _starting_at(self, start: int) -> Span:
        if start >= self._tokens - 1:  # A row past the end is all padding, to fill out a last batch.
            return Span(np.zeros(0, int), np.zeros(0, int), self._is_text)
        ids, starts = self.part.stream.read(start, min(start + self.seq_len + 1, self._tokens))
        return Span(ids, starts, self._is_text)

    def batch(self, rows: Sequence[Span]) -> Batch:
        """`rows` may be of any part of a mix."""
        length, eos = self.seq_len, self.tokenizer.eos
        ids, is_start = np.zeros((len(rows), length + 1), np.int32), np.zeros((len(rows), length + 1), bool)
        is_real = np.ones((len(rows), length), bool)
        for row, span in enumerate(rows):
            ids[row, : len(span.ids)] = span.ids
            if len(span.starts):
                is_start[row][span.starts] = True
            if len(span.ids) <= length:
                is_real[row, max(0, len(span.ids) - 1) :] = False
        tokens, targets, places = ids[:, :-1].copy(), ids[:, 1:].copy(), np.arange(length, dtype=np.int32)
        restarts = np.zeros_like(tokens) if self.attend_across_documents else is_start[:, :-1].astype(np.int32)
        # Where one token both ends a document and opens the next, it is learnt as the end.
        is_learnt = self.learns_starts or ~is_start[:, 1:] | ((targets == eos) & (tokens != eos))
        sizes = self.tokenizer.token_bytes.take(targets, mode="clip").astype(np.int32, copy=False)
        if unknown := [row for row, span in enumerate(rows) if not span.is_text]:
            sizes[unknown] = 0
        return {
            "tokens": tokens,
            "targets": targets,
            "segments": np.where(is_real, restarts.cumsum(axis=1, dtype=np.int32), -1),
            "positions": places - np.maximum.accumulate(places * restarts, axis=1),
            "weights": (is_real & is_learnt) * np.float32(self.weight),
            "target_bytes": sizes,
        }


def batch_shapes(kind: Rows, rows: int, seq_len: int) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shape and type of each array of a batch."""
    if kind is Rows.PAIRS:
        pairs = pairs_in_a_row(seq_len)
        by_token = dict.fromkeys(("tokens", "targets", "segments", "positions", "replies"), ((rows, seq_len), np.int32))
        return {**by_token, "weights": ((rows, pairs), np.float32), "reference": ((rows, pairs, 2), np.float32)}
    if kind is not Rows.LABELLED:
        return {name: ((rows, seq_len), dtype) for name, dtype in BATCH_DTYPES.items()}
    by_token = dict.fromkeys(("tokens", "segments", "positions", "types"), ((rows, seq_len), np.int32))
    return {**by_token, "labels": ((rows,), np.int32), "weights": ((rows,), np.float32)}
