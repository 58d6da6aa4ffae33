"""Dividing training data into what is trained on and what is held out."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.token_file import TokenFile
from maxtrn.data.cache.token_stream import FileStream, Slice, Stream, hold_out, next_start
from maxtrn.data.formats.in_place import PlacedFile
from maxtrn.data.formats.megatron import IndexedTokens
from maxtrn.errors import InputError
from maxtrn.logs import log

_SYNTHETIC_VALID_ROWS = 8


def divide(
    name: str,
    data: Any,
    files: Sequence[TokenFile],
    config: DataConfig,
    ends: tuple[float, float] | None,
    validates: bool,
) -> tuple[Any, Any]:
    """What to train on and what to validate on, or None, of the `Stream` or `Examples` that `files` hold."""
    if ends:
        validates = validates and ends[0] < ends[1]
        if files:
            return _split(name, data, files, config, ends, validates)
    if validates and config.holdout:
        return _hold_out(name, data, files, config)
    return data, None


def split_ends(split: str) -> tuple[float, float]:
    """The fractions at which training and validation end. The sums are Megatron's, so they round as its do."""
    words = re.split(r"\s*[,/]\s*|\s+", split.strip("[]()'\" "))
    if len(words) > 3 or not all(re.fullmatch(r"[0-9]{1,18}\.?[0-9]*|\.[0-9]+", word) for word in words):
        raise InputError(f"data.split={split} is not the shares of training, validation and test, as in 969,30,1.")
    shares = [*map(float, words), 0.0]
    if not shares[0]:
        raise InputError(f"data.split={split} leaves nothing to train on. Raise its first number.")
    train, valid = itertools.accumulate(share / sum(shares) for share in shares[:2])
    return train, valid


def _cuts(stream: Stream, ends: tuple[float, float]) -> tuple[int, int]:
    """Megatron data is cut between sequences, by their count. Other data is cut by tokens, at a document if near."""
    if isinstance(stream, PlacedFile) and isinstance(index := stream.stored, IndexedTokens):
        first, second = (index.start_of(round(end * index.sequences)) for end in ends)
        return first, second
    first, second = (round(end * len(stream)) for end in ends)
    reach = min(2**20, max(1, (second - first) // 2))
    return next_start(stream, first, reach), next_start(stream, second, reach)


def _split(
    name: str, data: Any, files: Sequence[TokenFile], config: DataConfig, ends: tuple[float, float], validates: bool
) -> tuple[Any, Any]:
    train: Any
    valid: Any
    if isinstance(data, Examples):
        first, second = (round(end * len(data)) for end in ends)
        known = data.hold_out(len(data) - second)[0] if second < len(data) else data
        train, valid = known.hold_out(second - first) if first < second else (known, ())
        least = 1
    else:
        is_indexed = any(isinstance(file, PlacedFile) and isinstance(file.stored, IndexedTokens) for file in files)
        cuts = [(stream, *_cuts(stream, ends)) for stream in (files if is_indexed else [data])]
        train = FileStream([Slice(stream, 0, first) for stream, first, _ in cuts])
        # A share of a large corpus is billions of tokens, which no run could score at every validation.
        whole = sum(second - first for _, first, second in cuts)
        scored = min(whole, config.holdout_max_tokens)
        valid = FileStream([Slice(s, a, a + (b - a) * scored // (whole or 1)) for s, a, b in cuts])
        if validates and scored < whole:
            log.info(
                f"Validation scores {len(valid):,} of {name}'s {whole:,} held-out tokens: data.holdout_max_tokens."
            )
        least = 2
    if len(train) < least:
        raise InputError(f"data.split={config.split} leaves nothing of {name} to train on. Raise its first number.")
    if validates and len(valid) < least:
        log.warning(f"data.split={config.split} leaves nothing of {name} to validate on.")
    return train, valid if validates and len(valid) >= least else None


def _hold_out(name: str, data: Any, files: Sequence[TokenFile], config: DataConfig) -> tuple[Any, Any]:
    size = len(data)
    if isinstance(data, Examples):
        tokens = sum(file.footer.tokens for file in files)
        if size > (most := max(1, min(int(size * config.holdout), size * config.holdout_max_tokens // tokens))):
            return data.hold_out(most)
    else:
        most = min(int(size * config.holdout), config.holdout_max_tokens)
        most = max(2, most if files else min(most, _SYNTHETIC_VALID_ROWS * config.seq_len + 1))
        if size - most >= 2:
            return hold_out(data, most)
    raise InputError(f"{name} is too short to hold out a slice. Add text, or set data.holdout=0.")
