"""Cutting a stream of tokens into rows of one length."""

import dataclasses
import functools

import numpy as np

from maxtrn.data.corpus import Part
from maxtrn.data.tokenizer import Tokenizer

Batch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in which each token of `part` but the first is a target once.

    A row maps these names to `[seq_len]` arrays: `tokens`; `targets`, the token after each; `segments`,
    equal where tokens may attend to each other; `positions`, from 0 in each segment; `weights`, 0 for
    padding and for the first token of a document; and `target_bytes`, the size of each target's text.
    """

    part: Part
    tokenizer: Tokenizer
    seq_len: int
    attend_across_documents: bool = False
    weight: float = 1.0

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        files, size = self.part.files, self.tokenizer.size
        # Random ids, or another tokenizer's, are no known text, so they have no bits per byte.
        is_text = bool(files) and all(file.footer.largest_id < size for file in files)
        return self.tokenizer.token_bytes if is_text else np.zeros(1, np.int32)

    def __len__(self) -> int:
        return -(-(len(self.part.stream) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> Batch:
        length, start = self.seq_len, int(index) * self.seq_len
        read, starts = self.part.stream.read(start, min(start + length + 1, len(self.part.stream)))
        ids = np.zeros(length + 1, np.int32)
        ids[: len(read)] = read
        is_start = np.zeros(length + 1, bool)
        is_start[starts] = True
        places = np.arange(length, dtype=np.int32)
        restarts = np.zeros(length, bool) if self.attend_across_documents else is_start[:-1]
        return {
            "tokens": ids[:-1],
            "targets": ids[1:],
            "segments": restarts.cumsum(dtype=np.int32),
            "positions": places - np.maximum.accumulate(places * restarts),
            "weights": ((places < len(read) - 1) & ~is_start[1:]) * np.float32(self.weight),
            "target_bytes": self._token_bytes.take(ids[1:], mode="clip"),
        }


def stack(rows: list[Batch], count: int) -> Batch:
    """`rows` as `[count, seq_len]` arrays, filled out with rows that weigh nothing."""
    spare = count - len(rows)
    return {
        name: np.stack([row[name] for row in rows] + [np.zeros_like(array)] * spare) for name, array in rows[0].items()
    }
