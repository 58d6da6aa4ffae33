"""Lays whole texts end to end in rows.

A text here is the bytes of its tokens, as the cache holds them. Bytes are cut and joined in a fraction of the time that
a call to NumPy takes, so only whole batches become arrays.
"""

from collections.abc import Sequence

import numpy as np

from maxtrn.data.batching.batch import Batch
from maxtrn.data.batching.examples import TOKEN_BYTES, ids_of, marks_of


def lay_out(rows: Sequence[Sequence[bytes]], seq_len: int, has_targets: bool = True) -> Batch:
    """Returns `tokens`, `positions` and `segments` `[rows, seq_len]`, given the texts in each row. Each is a segment.

    With `has_targets`, there are `targets` and `replies` too, and the last token of a text is only a target.
    """
    shift = TOKEN_BYTES if has_targets else 0
    counting = np.arange(seq_len, dtype="<i4").tobytes()
    zeros = bytes(len(counting))
    no_segment = np.full(seq_len, -1, "<i4").tobytes()
    inputs, targets, positions, segments = [], [], [], []
    for texts in rows:
        room = len(counting)
        for segment, text in enumerate(texts):
            size = len(text) - shift
            inputs.append(text[:size])
            targets.append(text[shift:])
            positions.append(counting[:size])
            segments.append(segment.to_bytes(TOKEN_BYTES, "little") * (size // TOKEN_BYTES))
            room -= size
        padding = zeros[:room]
        inputs.append(padding)
        targets.append(padding)
        positions.append(padding)
        segments.append(no_segment[:room])

    def joined(pieces: list[bytes]) -> np.ndarray:
        # An array that lay in `bytes` could not be written to.
        return np.frombuffer(bytearray().join(pieces), "<u4").reshape(len(rows), seq_len)

    batch = {"tokens": ids_of(joined(inputs)), "positions": joined(positions), "segments": joined(segments)}
    if has_targets:
        marked = joined(targets)
        batch |= {"targets": ids_of(marked), "replies": marks_of(marked)}
    return {name: array.view(np.int32) for name, array in batch.items()}
