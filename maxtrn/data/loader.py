"""Batches, in an order that depends on the seed and the index alone."""

import contextlib
import functools
import math
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import grain
import numpy as np
from grain.experimental import index_shuffle

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.example_rows import ExampleRows, ReplyRows
from maxtrn.data.batching.examples import Examples
from maxtrn.data.batching.masking import Masker
from maxtrn.data.batching.mixing import MovingMix
from maxtrn.data.batching.packing import Batch, PackedRows
from maxtrn.data.corpus import Corpus, Part
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer


def rows_of(part: Part, tokenizer: Tokenizer, config: DataConfig, weight: float = 1.0) -> Any:
    if part.has_replies:
        return ReplyRows(part.stream, tokenizer, config.seq_len, config.pack, weight)
    if isinstance(part.stream, Examples):
        return ExampleRows(part.stream, config.seq_len, weight)
    return PackedRows(
        part, tokenizer, config.seq_len, config.attend_across_documents, weight, config.learn_document_starts
    )


_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly between 0 and 1, however few there are.
# Smaller batches are built several at a time, since a trip to a thread and back costs as much as a few rows.
_MOST_AT_ONCE, _TOKENS_AT_ONCE = 8, 2**14


class _Epochs(grain.MapDataset):
    """Functions that each read one of `rows`: without end, and shuffled anew for each epoch.

    The order is that of grain's `shuffle(seed).repeat()`, whose layers together cost more than reading a short row.
    """

    def __init__(self, rows: Any, sampling: str, seed: int) -> None:
        super().__init__()
        self._rows, self._count, self._sampling, self._first_seed = rows, len(rows), sampling, seed

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: Any) -> Any:
        epoch, place = divmod(int(index), self._count)
        row = index_shuffle(place, self._count - 1, (self._first_seed + epoch) % 2**32, 4)
        if self._sampling == "fixed":
            return functools.partial(self._rows.__getitem__, row)
        shift = (self._first_seed / 2**32 + epoch * _GOLDEN) % 1
        return functools.partial(self._rows.shifted, row, shift, self._sampling == "aligned")


class TrainingData:
    """An endless sequence of rows: each part shuffled anew for each of its epochs, and the parts interleaved.

    The count of rows consumed is therefore all the state there is, on any number of devices or threads.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, seed: int, own_rows: Sequence[int] | None = None) -> None:
        """Of each batch, only `own_rows` are read; by default, all."""
        self._config, self._own_rows = config, own_rows or range(config.batch_size)
        parts = [rows_of(part, corpus.tokenizer, config) for part in corpus.train]
        # An epoch is shuffled by seed + epoch, so neighbouring seeds would share their orders.
        seeds = np.random.SeedSequence(seed).generate_state(len(parts)).tolist()
        shuffled = [_Epochs(rows, config.sampling, own) for rows, own in zip(parts, seeds, strict=True)]
        weights = [part.weight for part in corpus.train]
        self._rows: grain.MapDataset
        if config.mix_rows and len(parts) > 1:
            final = [config.final_mix.get(part.name, part.weight) for part in corpus.train]
            self._rows = grain.MapDataset.range(2**62).map(MovingMix(shuffled, weights, final, config.mix_rows))
        else:
            self._rows = grain.MapDataset.mix(shuffled, weights) if len(parts) > 1 else shuffled[0]
        self._make_batch, self._seed = parts[0].batch, seed
        self._mask = Masker(corpus.tokenizer, config.mask_rate) if corpus.train[0].masked else None
        self.rows_per_epoch = sum(map(len, parts))
        # Of dialogues: the share of the rows' tokens that are not padding.
        self.fill = sum(rows.fill * len(rows) for rows in parts if isinstance(rows, ReplyRows)) / self.rows_per_epoch

    def steps_for(self, epochs: float) -> int:
        """The last step is filled out with rows of the next epoch."""
        steps = math.ceil(round(epochs * self.rows_per_epoch / self._config.batch_size, 9))
        if steps >= 2**31:
            raise InputError(f"train.epochs={epochs:g} is {steps:,} steps, and the limit is 2 ** 31. Lower it.")
        return max(1, steps)

    def batch(self, first_row: int, own_rows: Sequence[int] | None = None) -> Batch:
        """`[rows, seq_len]` arrays, as `PackedRows`, `ExampleRows` or `ReplyRows` names them."""
        indexes = [first_row + row for row in own_rows or self._own_rows]
        reads = [self._rows[index] for index in indexes]  # Two tight loops are quicker than one that does both.
        batch = self._make_batch([read() for read in reads])
        return self._mask(batch, [(self._seed, 1, index) for index in indexes]) if self._mask else batch

    def batches(
        self, first_row: int, size: int | None = None, own_rows: Sequence[int] | None = None
    ) -> Generator[Batch, None, None]:
        """The batches from `first_row` on, built ahead in threads. Close it when done.

        They have `data.batch_size` rows, or else `size`, of which `own_rows` are read.
        """
        config = self._config
        own_rows, size = own_rows or (range(size) if size else self._own_rows), size or config.batch_size
        count = max(1, min(_MOST_AT_ONCE, _TOKENS_AT_ONCE // (len(own_rows) * config.seq_len)))
        rows = [number * size + row for number in range(count) for row in own_rows]
        groups = grain.MapDataset.range(first_row, 2**62, count * size).map(lambda first: self.batch(first, rows))
        options = grain.ReadOptions(config.workers, max(math.ceil(config.prefetch / count), config.workers))
        with contextlib.closing(iter(groups.to_iter_dataset(options))) as built:
            for group in built:
                for start in range(0, len(rows), len(own_rows)):
                    yield {name: array[start : start + len(own_rows)] for name, array in group.items()}


def validation_batches(
    parts: Sequence[Part], tokenizer: Tokenizer, config: DataConfig, rows: int, own_rows: Sequence[int] | None = None
) -> Iterator[Batch]:
    """Every token of `parts` once, in batches of `rows`. Each part counts for its share of the mix."""
    tokens, weights = sum(len(part.stream) for part in parts), sum(part.weight for part in parts)
    for part in parts:
        weight = part.weight / weights * tokens / len(part.stream)
        source = rows_of(part, tokenizer, config, weight)
        mask = Masker(tokenizer, config.mask_rate, weight) if part.masked else None
        for start in range(0, len(source), rows):
            indexes = [start + row for row in own_rows or range(rows)]
            batch = source.batch([source[index] for index in indexes])
            yield mask(batch, indexes) if mask else batch  # The same masks at every validation, so that scores compare.
