"""Holds out the end of running text, and a seeded draw of examples."""

import dataclasses

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.parts import Part
from maxtrn.data.streams import Slice, next_document_start
from maxtrn.errors import InputError

_SYNTHETIC_ROWS = 8


def draw(examples: Examples, count: int) -> tuple[Examples, Examples]:
    """Returns all but `count` of the examples, and those `count`."""
    order = np.random.RandomState(0).permutation(examples.chosen)  # Its stream is frozen across NumPy's releases.
    rest, held_out = (dataclasses.replace(examples, chosen=np.sort(part)) for part in np.split(order, [-count]))
    return rest, held_out


def hold_out(part: Part, config: DataConfig) -> tuple[Part, Part]:
    """Returns `part` without its share of `data.holdout`, and that share."""
    content = part.content
    size = len(content)
    if isinstance(content, Examples):
        tokens = sum(file.footer.tokens for file in part.files)
        count = max(1, min(int(size * config.holdout), size * config.holdout_max_tokens // tokens))
        if count < size:
            rest, held_out = draw(content, count)
            return dataclasses.replace(part, content=rest), dataclasses.replace(part, content=held_out)
    else:
        count = min(int(size * config.holdout), config.holdout_max_tokens)
        if not part.files:
            count = min(count, _SYNTHETIC_ROWS * config.seq_len + 1)
        count = max(2, count)
        if size - count >= 2:
            # The held-out end starts with a document, if one starts in its first half.
            start = next_document_start(content, size - count, within=max(1, count // 2))
            head = Slice(content, 0, start)
            return dataclasses.replace(part, content=head), dataclasses.replace(
                part, content=Slice(content, start, size)
            )
    raise InputError(f"{part.name} is too short to hold out a slice. Add text, or set data.holdout=0.")
