"""Puts a corpus's rows in order, and builds batches of them. The order depends on the seed alone."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.batch import Batch
from maxtrn.data.batching.example_rows import LabelledRows, ReplyRows
from maxtrn.data.batching.examples import Examples
from maxtrn.data.batching.judged_rows import ComparisonRows, FeedbackRows
from maxtrn.data.batching.masking import Masker
from maxtrn.data.batching.mixing import MovingMix
from maxtrn.data.batching.packing import PackedRows
from maxtrn.data.batching.prompt_rows import PromptRows
from maxtrn.data.batching.shuffling import Shuffle
from maxtrn.data.corpus import Corpus
from maxtrn.data.parts import Part
from maxtrn.errors import InputError
from maxtrn.hardware import host
from maxtrn.tokenizers.tokenizer import Tokenizer

# Indexing any of these reads one row, and its `batch` makes the arrays of several rows that were read.
PartRows = PackedRows | LabelledRows | ReplyRows | PromptRows
_ReadRow = Any  # What indexing gives. Only the `batch` of the same class looks inside it.

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples fall evenly between 0 and 1, however few there are.
# Small batches are built several at a time, since a trip to a thread and back costs as much as a few rows.
_MAX_BATCHES_AT_ONCE = 16
_TOKENS_AT_ONCE = 2**15
_TOKEN_BYTES = 16  # Every kind of batch has at least four arrays of 4 bytes a token.


def check_memory(rows: int, seq_len: int, advice: str) -> None:
    """Refuses to build more rows at a time than this machine can hold. The system would kill the process."""
    needed = rows * seq_len * _TOKEN_BYTES
    if needed > host.memory_bytes():
        raise InputError(
            f"{rows:,} rows of {seq_len:,} tokens would be held at once. They take {needed / 2**30:,.1f} GiB, and the "
            f"limit is this machine's memory, {host.memory_bytes() / 2**30:,.1f} GiB. {advice}"
        )


def rows_of(part: Part, tokenizer: Tokenizer, config: DataConfig, weight: float = 1.0) -> PartRows:
    """Returns `part` laid out in rows of `data.seq_len` tokens. Whatever is learned in them has the weight `weight`."""
    content = part.content
    if not isinstance(content, Examples):
        # Random ids, or another tokenizer's, are no known text.
        is_text = bool(part.files) and all(file.footer.largest_id < tokenizer.size for file in part.files)
        return PackedRows(
            content,
            tokenizer,
            config.seq_len,
            is_text=is_text,
            attend_across_documents=config.attend_across_documents,
            learn_document_starts=config.learn_document_starts,
            weight=weight,
        )
    if part.is_prompts:
        return PromptRows(content, weight)
    if part.has_replies:
        judged = ComparisonRows if content.paired else FeedbackRows
        layout = judged if content.has_values else ReplyRows
        return layout(content, tokenizer, config.seq_len, config.seq_len if config.pack else 1, weight)
    return LabelledRows(content, config.seq_len, weight)


class TrainingData:
    """An endless sequence of rows. Each part is shuffled anew for each of its epochs, and the parts are interleaved.

    The count of rows consumed is therefore all the state that there is, on any number of devices or threads.

    Args:
        corpus: Its `train` parts are read.
        config: The sizes of rows and batches, and how rows are sampled.
        seed: Decides the order.
        own_rows: The indexes, within each batch, of the rows that this process reads. The default is all.

    Attributes:
        real_rows: The number of rows in one pass over every part.
        rows_per_epoch: The same, with the empty rows that `data.epoch_multiple` adds after them.
        fill: Of dialogues, the share of the rows' tokens that are not padding.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, seed: int, own_rows: Sequence[int] | None = None) -> None:
        self._config = config
        self._seed = seed
        self._own_rows = own_rows or range(config.batch_size)
        parts = [_thinned(rows_of(part, corpus.tokenizer, config), config) for part in corpus.train]
        self._readers = _interleave(parts, corpus, config, seed)
        self._make_batch: Callable[[list[_ReadRow]], Batch] = parts[0].batch
        self._masker = Masker(corpus.tokenizer, config.mask_rate) if corpus.train[0].masked else None
        self._empty_row = functools.partial(parts[0].__getitem__, len(parts[0]) + 1)
        self.real_rows = sum(map(len, parts))
        self.rows_per_epoch = math.ceil(self.real_rows / config.epoch_multiple) * config.epoch_multiple
        self.fill = sum(rows.fill * len(rows) for rows in parts if isinstance(rows, ReplyRows)) / self.real_rows

    def check_memory(self) -> None:
        """Refuses settings under which the batches that are built ahead would not fit in memory."""
        config = self._config
        rows = len(self._own_rows) * (1 + max(config.prefetch, config.workers))
        check_memory(rows, config.seq_len, "Lower data.batch_size, data.seq_len, data.prefetch or data.workers.")

    def steps_for(self, epochs: float, uses: int = 1) -> int:
        """Returns the number of steps that `epochs` take, rounded up, if each row is trained on `uses` times in one."""
        steps = math.ceil(round(epochs * uses * self.rows_per_epoch / self._config.batch_size, 9))
        if steps >= 2**31:
            raise InputError(f"train.epochs={epochs:g} is {steps:,} steps, and the limit is 2 ** 31. Lower it.")
        return max(1, steps)

    def batch(self, first_row: int, own_rows: Sequence[int] | None = None) -> Batch:
        """Returns the rows `own_rows` of the batch that starts at `first_row`. `batch_shapes` lists its arrays."""
        indexes = [first_row + row for row in own_rows or self._own_rows]
        readers = [self._reader(index) for index in indexes]  # Two tight loops are quicker than one that does both.
        batch = self._make_batch([read() for read in readers])
        return self._masker(batch, [(self._seed, 1, index) for index in indexes]) if self._masker else batch

    def _reader(self, index: int) -> Callable[[], _ReadRow]:
        epoch, position = divmod(index, self.rows_per_epoch)
        return self._readers[epoch * self.real_rows + position] if position < self.real_rows else self._empty_row

    def batches(
        self, first_row: int, size: int | None = None, own_rows: Sequence[int] | None = None
    ) -> Generator[Batch, None, None]:
        """Yields the batches from `first_row` on, which threads build ahead. Close the generator when done.

        A batch has `size` rows, by default `data.batch_size`, of which `own_rows` are read.
        """
        config = self._config
        own_rows = own_rows or (range(size) if size else self._own_rows)
        size = size or config.batch_size
        at_once = max(1, min(_MAX_BATCHES_AT_ONCE, _TOKENS_AT_ONCE // (len(own_rows) * config.seq_len)))
        rows = [number * size + row for number in range(at_once) for row in own_rows]
        groups = grain.MapDataset.range(first_row, 2**62, at_once * size).map(lambda first: self.batch(first, rows))
        options = grain.ReadOptions(config.workers, max(math.ceil(config.prefetch / at_once), config.workers))
        with contextlib.closing(iter(groups.to_iter_dataset(options))) as built:
            for group in built:
                for start in range(0, len(rows), len(own_rows)):
                    yield {name: array[start : start + len(own_rows)] for name, array in group.items()}


def _thinned(rows: PartRows, config: DataConfig) -> PartRows:
    """Returns `rows` packed no fuller than `data.step_examples` allows. Validation's rows are always filled."""
    if not (config.step_examples and isinstance(rows, ReplyRows)):
        return rows
    most = max(1, config.step_examples // config.batch_size)
    return dataclasses.replace(rows, most_in_a_row=min(most, rows.most_in_a_row))


def _interleave(parts: Sequence[PartRows], corpus: Corpus, config: DataConfig, seed: int) -> grain.MapDataset:
    """Returns, for each row of the run, a function that reads it."""
    # An epoch is shuffled by seed + epoch, so neighbouring seeds would share their orders.
    seeds = np.random.SeedSequence(seed).generate_state(len(parts)).tolist()
    shuffled = [_Epochs(rows, config.sampling, own_seed) for rows, own_seed in zip(parts, seeds, strict=True)]
    if len(parts) == 1:
        return shuffled[0]
    weights = [part.weight for part in corpus.train]
    if not config.mix_rows:
        return grain.MapDataset.mix(shuffled, weights)
    final = [config.final_mix.get(part.name, part.weight) for part in corpus.train]
    return grain.MapDataset.range(2**62).map(MovingMix(shuffled, weights, final, config.mix_rows))


class _Epochs(grain.MapDataset):
    """Functions that each read one of `rows`. They go on without end, and are shuffled anew for each epoch.

    The order is that of grain's `shuffle(seed).repeat()`, whose layers together cost more than reading a short row.
    """

    def __init__(self, rows: PartRows, sampling: str, seed: int) -> None:
        super().__init__()
        self._rows = rows
        self._count = len(rows)
        self._sampling = sampling
        self._first_seed = seed
        self._shuffle = Shuffle(self._count, seed)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Callable[[], _ReadRow]:  # type: ignore[override]
        epoch, position = divmod(int(index), self._count)
        row = self._shuffle.row(epoch, position)
        if self._sampling == "fixed" or not isinstance(self._rows, PackedRows):
            return functools.partial(self._rows.__getitem__, row)
        shift = (self._first_seed / 2**32 + epoch * _GOLDEN_RATIO) % 1
        return functools.partial(self._rows.shifted, row, shift, self._sampling == "aligned")


def validation_batches(
    parts: Sequence[Part], tokenizer: Tokenizer, config: DataConfig, rows: int, own_rows: Sequence[int] | None = None
) -> Iterator[Batch]:
    """Yields every token of `parts` once, in batches of `rows`. Each part is weighted to count for its share."""
    check_memory(len(own_rows or range(rows)), config.seq_len, "Lower data.micro_batch_size or data.seq_len.")
    total_size = sum(len(part.content) for part in parts)
    total_weight = sum(part.weight for part in parts)
    for part in parts:
        weight = part.weight / total_weight * total_size / len(part.content)
        part_rows = rows_of(part, tokenizer, config, weight)
        masker = Masker(tokenizer, config.mask_rate, weight) if part.masked else None
        for start in range(0, len(part_rows), rows):
            indexes = [start + row for row in own_rows or range(rows)]
            read: list[_ReadRow] = [part_rows[index] for index in indexes]
            batch = part_rows.batch(read)
            # Every validation has the same masks, so that its scores can be compared.
            yield masker(batch, indexes) if masker else batch
