"""Cutting a stream of tokens into rows of one length."""

import dataclasses
import functools

import numpy as np

from maxtrn.config.schema import PAIRED
from maxtrn.data.best_fit import pairs_in_a_row
from maxtrn.data.corpus import Part
from maxtrn.data.tokenizer import Tokenizer

Batch = dict[str, np.ndarray]
BATCH_DTYPES = {
    **dict.fromkeys(("tokens", "targets", "segments", "positions", "target_bytes"), np.int32),
    "weights": np.float32,
}


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in which each token of `part` but the first is a target once.

    A row maps these names to `[seq_len]` arrays: `tokens`; `targets`, the token after each; `segments`,
    equal where tokens may attend to each other and -1 for padding; `positions`, from 0 in each segment;
    `weights`, 0 for padding and a document's first token; and `target_bytes`, the size of each target's text.
    """

    part: Part
    tokenizer: Tokenizer
    seq_len: int
    attend_across_documents: bool = False
    weight: float = 1.0
    learns_starts: bool = False  # A document's first token has a weight too.

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        files, size = self.part.files, self.tokenizer.size
        # Random ids, or another tokenizer's, are no known text, so they have no bits per byte.
        is_text = bool(files) and all(file.footer.largest_id < size for file in files)
        return self.tokenizer.token_bytes if is_text else np.zeros(1, np.int32)

    def __len__(self) -> int:
        return -(-(len(self.part.stream) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> Batch:
        return self.starting_at(int(index) * self.seq_len)

    def shifted(self, index: int, shift: float, aligned: bool) -> Batch:
        """Row `index` of a grid that is moved on by the share `shift` of a row.

        If `aligned`, it moves on again to the first document that begins in it. A row that would run past the end of
        the stream is its last whole one, or else its first, which the shift would always leave out.
        """
        length, last = self.seq_len, max(0, len(self.part.stream) - 1 - self.seq_len)
        start = int((index + shift) * length)
        start = (last if start - last < length // 2 else 0) if start > last else start
        if aligned and len(starts := self.part.stream.read(start, min(start + length, last + 1)).starts):
            start += int(starts[0])
        return self.starting_at(start)

    def starting_at(self, start: int) -> Batch:
        length, stream, nothing = self.seq_len, self.part.stream, np.zeros(0, int)
        # A row past the end is all padding, to fill out a last batch.
        read, starts = (
            stream.read(start, min(start + length + 1, len(stream))) if start < len(stream) - 1 else (nothing, nothing)
        )
        ids = np.zeros(length + 1, np.int32)
        ids[: len(read)] = read
        is_start = np.zeros(length + 1, bool)
        is_start[starts] = True
        places = np.arange(length, dtype=np.int32)
        # Where one token both ends a document and opens the next, it is learnt as the end.
        ends = (ids[1:] == self.tokenizer.eos) & (ids[:-1] != self.tokenizer.eos)
        restarts = np.zeros(length, bool) if self.attend_across_documents else is_start[:-1]
        return {
            "tokens": ids[:-1],
            "targets": ids[1:],
            "segments": np.where(places < len(read) - 1, restarts.cumsum(dtype=np.int32), -1),
            "positions": places - np.maximum.accumulate(places * restarts),
            "weights": ((places < len(read) - 1) & (~is_start[1:] | ends | self.learns_starts))
            * np.float32(self.weight),
            "target_bytes": self._token_bytes.take(ids[1:], mode="clip"),
        }


def batch_shapes(objective: str, rows: int, seq_len: int) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shape and type of each array of a batch."""
    if objective in PAIRED:
        pairs = pairs_in_a_row(seq_len)
        by_token = dict.fromkeys(("tokens", "targets", "segments", "positions", "replies"), ((rows, seq_len), np.int32))
        return {**by_token, "weights": ((rows, pairs), np.float32), "reference": ((rows, pairs, 2), np.float32)}
    if objective != "classify":
        return {name: ((rows, seq_len), dtype) for name, dtype in BATCH_DTYPES.items()}
    by_token = dict.fromkeys(("tokens", "segments", "positions", "types"), ((rows, seq_len), np.int32))
    return {**by_token, "labels": ((rows,), np.int32), "weights": ((rows,), np.float32)}


def stack(rows: list[Batch]) -> Batch:
    kinds = {name: np.float32 if name in ("weights", "reference") else np.int32 for name in rows[0]}
    return {name: np.stack([row[name] for row in rows], dtype=kind) for name, kind in kinds.items()}
