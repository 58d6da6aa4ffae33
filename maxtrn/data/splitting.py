"""Divides training data into what is trained on and what is held out for validation."""

import dataclasses
import itertools
import re
from typing import NamedTuple

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.in_place import InPlaceFile
from maxtrn.data.formats.megatron import IndexedTokens
from maxtrn.data.parts import Part
from maxtrn.data.streams import Concatenation, Slice, Stream, next_document_start
from maxtrn.errors import InputError
from maxtrn.logs import log

_SYNTHETIC_VALID_ROWS = 8

_Content = Stream | Examples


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


def divide(part: Part, config: DataConfig, ends: SplitEnds | None, holds_out: bool) -> tuple[Part, Part | None]:
    """Returns the share of `part` to train on, and the share to validate on, if any.

    Args:
        part: One part of `data.train`.
        config: Its `holdout` is used if there are no `ends`.
        ends: The shares of `data.split`, if that is set.
        holds_out: Whether validation data is wanted. It is not if the run has a `data.valid`.
    """
    if ends and ends.train == ends.valid:
        holds_out = False
    if ends and part.files:
        train, valid = _split(part, config, ends, holds_out)
    elif holds_out and config.holdout:
        train, valid = _hold_out(part, config)
    else:
        return part, None
    return dataclasses.replace(part, content=train), None if valid is None else dataclasses.replace(part, content=valid)


def _split(part: Part, config: DataConfig, ends: SplitEnds, holds_out: bool) -> tuple[_Content, _Content | None]:
    """Divides `part` by `data.split`."""
    train: _Content
    valid: _Content | None
    if isinstance(part.content, Examples):
        train, valid = _split_examples(part.content, ends)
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


def _split_examples(examples: Examples, ends: SplitEnds) -> tuple[Examples, Examples | None]:
    train_end, valid_end = (round(end * len(examples)) for end in ends)
    if valid_end < len(examples):
        examples, _ = examples.hold_out(len(examples) - valid_end)  # The test share is never read.
    return examples.hold_out(valid_end - train_end) if train_end < valid_end else (examples, None)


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


def _hold_out(part: Part, config: DataConfig) -> tuple[_Content, _Content]:
    """Divides `part` by `data.holdout`."""
    content = part.content
    size = len(content)
    if isinstance(content, Examples):
        tokens = sum(file.footer.tokens for file in part.files)
        count = max(1, min(int(size * config.holdout), size * config.holdout_max_tokens // tokens))
        if count < size:
            return content.hold_out(count)
    else:
        count = min(int(size * config.holdout), config.holdout_max_tokens)
        if not part.files:
            count = min(count, _SYNTHETIC_VALID_ROWS * config.seq_len + 1)
        count = max(2, count)
        if size - count >= 2:
            # The held-out tail starts with a document, if one starts in its first half.
            start = next_document_start(content, size - count, within=max(1, count // 2))
            return Slice(content, 0, start), Slice(content, start, size)
    raise InputError(f"{part.name} is too short to hold out a slice. Add text, or set data.holdout=0.")
