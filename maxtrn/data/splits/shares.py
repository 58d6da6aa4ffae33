"""Divides training data by `data.split`, which gives shares as Megatron does."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.in_place import InPlaceFile
from maxtrn.data.formats.megatron import IndexedTokens
from maxtrn.data.parts import Part
from maxtrn.data.splits.holdout import draw_examples, take_examples
from maxtrn.data.streams import Concatenation, Slice, Stream, next_document_start
from maxtrn.errors import InputError
from maxtrn.logs import log

_Content = Stream | Examples
Draw = Callable[[Examples, int], tuple[Examples, Examples]]  # Returns all but about so many examples, and those.


class SplitEnds(NamedTuple):
    """The fractions of the data at which the training share and the validation share end. The rest is for testing."""

    train: float
    valid: float


def split_ends(split: str) -> SplitEnds:
    """Reads `data.split`. The shares are summed as Megatron sums them, so that they round as its do."""
    words = re.split(r"\s*[,/]\s*|\s+", split.strip("[]()'\" "))
    if len(words) > 3 or not all(re.fullmatch(r"[0-9]{1,18}\.?[0-9]*|\.[0-9]+", word) for word in words):
        raise InputError(f"data.split={split} is not the shares of training, validation and test, as in 969,30,1.")
    shares = [*map(float, words), 0.0]
    if not shares[0]:
        raise InputError(f"data.split={split} leaves nothing to train on. Raise its first number.")
    return SplitEnds(*itertools.accumulate(share / sum(shares) for share in shares[:2]))


def split_part(
    part: Part, config: DataConfig, ends: SplitEnds, holds_out: bool, draw: Draw
) -> tuple[Part, Part | None]:
    """Returns the share of `part` to train on, and the share to validate on, if any.

    Args:
        part: One part of `data.train`.
        config: Has the limit on the tokens that are scored.
        ends: The shares.
        holds_out: Whether validation data is wanted. It is not if the run has a `data.valid`.
        draw: Divides examples.
    """
    train, valid = _split(part, config, ends, holds_out and ends.train < ends.valid, draw)
    return dataclasses.replace(part, content=train), None if valid is None else dataclasses.replace(part, content=valid)


def draw_by_prompt(examples: Examples, count: int) -> tuple[Examples, Examples]:
    """The `Draw` that `data.holdout` uses too."""
    return take_examples(examples, draw_examples(examples.facts(), examples.file_numbers(), count))


def _split(
    part: Part, config: DataConfig, ends: SplitEnds, holds_out: bool, draw: Draw
) -> tuple[_Content, _Content | None]:
    train: _Content
    valid: _Content | None
    if isinstance(part.content, Examples):
        train, valid = _split_examples(part.content, ends, draw)
        least = 1
    else:
        has_index = any(_megatron_index(file) for file in part.files)
        streams = part.files if has_index else [part.content]
        cuts = [(stream, *_cut_points(stream, ends)) for stream in streams]
        train = Concatenation([Slice(stream, 0, start) for stream, start, _ in cuts])
        # A share of a large corpus is billions of tokens, which no run could score at every validation.
        held_out = sum(stop - start for _, start, stop in cuts)
        scored = min(held_out, config.holdout_max_tokens)
        valid = Concatenation(
            [Slice(stream, start, start + (stop - start) * scored // (held_out or 1)) for stream, start, stop in cuts]
        )
        if holds_out and scored < held_out:
            log.info(
                f"Validation scores {len(valid):,} of {part.name}'s {held_out:,} held-out tokens: "
                "data.holdout_max_tokens."
            )
        least = 2  # The first token is not predicted.
    if len(train) < least:
        raise InputError(
            f"data.split={config.split} leaves nothing of {part.name} to train on. Raise its first number."
        )
    if not holds_out:
        return train, None
    if valid is None or len(valid) < least:
        log.warning(f"data.split={config.split} leaves nothing of {part.name} to validate on.")
        return train, None
    return train, valid


def _split_examples(examples: Examples, ends: SplitEnds, draw: Draw) -> tuple[Examples, Examples | None]:
    train_end, valid_end = (round(end * len(examples)) for end in ends)
    if valid_end < len(examples):
        examples, _ = draw(examples, len(examples) - valid_end)  # The test share is never read.
    return draw(examples, valid_end - train_end) if train_end < valid_end else (examples, None)


def _megatron_index(stream: Stream) -> IndexedTokens | None:
    return stream.stream if isinstance(stream, InPlaceFile) and isinstance(stream.stream, IndexedTokens) else None


def _cut_points(stream: Stream, ends: SplitEnds) -> tuple[int, int]:
    """Returns the tokens at which the validation share starts and stops.

    Megatron data is cut between sequences, by their count. Other data is cut by tokens, at a document if one is near.
    """
    if index := _megatron_index(stream):
        start, stop = (index.sequence_start(round(end * index.sequences)) for end in ends)
        return start, stop
    start, stop = (round(end * len(stream)) for end in ends)
    reach = min(2**20, max(1, (stop - start) // 2))
    return next_document_start(stream, start, reach), next_document_start(stream, stop, reach)
