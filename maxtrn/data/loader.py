"""Batches, in an order that depends on the seed and the index alone."""

from collections.abc import Iterator, Sequence

import grain
import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.corpus import Corpus, Part
from maxtrn.data.packing import Batch, PackedRows, stack
from maxtrn.data.tokenizer import Tokenizer


class TrainingData:
    """An endless sequence of rows: each part shuffled anew for each of its epochs, and the parts interleaved.

    The count of rows consumed is therefore all the state there is, on any number of devices or threads.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, seed: int, own_rows: Sequence[int] | None = None) -> None:
        """Of each batch, only `own_rows` are read; by default, all."""
        self._config, self._own_rows = config, own_rows or range(config.batch_size)
        parts = [
            PackedRows(part, corpus.tokenizer, config.seq_len, config.attend_across_documents) for part in corpus.train
        ]
        # grain seeds an epoch with seed + epoch, so neighbouring seeds would share their orders.
        seeds = np.random.SeedSequence(seed).generate_state(len(parts)).tolist()
        shuffled = [
            grain.MapDataset.source(rows).shuffle(seed).repeat() for rows, seed in zip(parts, seeds, strict=True)
        ]
        self._rows = (
            grain.MapDataset.mix(shuffled, [part.weight for part in corpus.train]) if len(parts) > 1 else shuffled[0]
        )
        self.rows_per_epoch = sum(map(len, parts))

    def batch(self, first_row: int) -> Batch:
        """`[rows, seq_len]` arrays, as `PackedRows` names them."""
        return stack([self._rows[first_row + row] for row in self._own_rows])

    def batches(self, first_row: int) -> grain.DatasetIterator:
        """The batches from `first_row` on, built ahead in threads. Close it when done."""
        config = self._config
        firsts = grain.MapDataset.range(first_row, 2**62, config.batch_size)
        options = grain.ReadOptions(config.workers, max(config.prefetch, config.workers))
        return iter(firsts.map(self.batch).to_iter_dataset(options))


def validation_batches(
    parts: Sequence[Part], tokenizer: Tokenizer, config: DataConfig, rows: int, own_rows: Sequence[int] | None = None
) -> Iterator[Batch]:
    """Every token of `parts` once, in batches of `rows`. Each part counts for its share of the mix."""
    tokens, weights = sum(len(part.stream) for part in parts), sum(part.weight for part in parts)
    for part in parts:
        weight = part.weight / weights * tokens / len(part.stream)
        packed = PackedRows(part, tokenizer, config.seq_len, config.attend_across_documents, weight)
        for start in range(0, len(packed), rows):
            yield stack([packed[start + row] for row in own_rows or range(rows)])
