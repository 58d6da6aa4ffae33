"""Where the training loop gets its batches."""

from collections.abc import Generator
from typing import Protocol

from maxtrn.data.batching.batch import Batch
from maxtrn.data.loader import TrainingData
from maxtrn.parallel.layout import Layout
from maxtrn.storage.files import JsonObject


class BatchSource(Protocol):
    """Gives the loop one batch for each step.

    A batch is known by `first_row`, the number of rows that the run has consumed, and by `rows`, its size over all the
    processes. Each process gets only its own rows. The same batch may be asked for twice, since a step can be
    cancelled.

    A source that needs more than `first_row` to go on, such as one that samples from the model, keeps the rest in
    `state_dict`. That is saved in each checkpoint, together with the weights.
    """

    @property
    def rows_per_epoch(self) -> int:
        """The number of rows in one pass over the data."""

    def take(self, first_row: int, rows: int) -> Batch:
        """Returns the batch for a step. It may start to build the following ones in the background.

        Raises `TrainingError` if the batch cannot be had, as when the data has changed. The run can still be saved.
        """

    def peek(self, first_row: int, rows: int) -> Batch:
        """Returns the same batch as `take`, for inspection, and changes nothing."""

    def close(self) -> None:
        """Ends any work in the background. The source may be used again afterwards."""

    def state_dict(self) -> JsonObject:
        """Returns JSON values to keep in each checkpoint. They must be the same in every process."""

    def load_state_dict(self, state: JsonObject) -> None:
        """Takes back what `state_dict` gave, on resuming."""


class DatasetBatches:
    """The `BatchSource` of a corpus. Its order depends only on the seed, so it has no state to save."""

    def __init__(self, data: TrainingData, layout: Layout) -> None:
        data.check_memory()
        self._data = data
        self._layout = layout
        self._prefetched: Generator[Batch, None, None] | None = None
        self._next: tuple[int, int] | None = None  # The first row and the size of the batch that it will give next.

    @property
    def rows_per_epoch(self) -> int:
        return self._data.rows_per_epoch

    def take(self, first_row: int, rows: int) -> Batch:
        if self._prefetched is None or self._next != (first_row, rows):
            self.close()
            self._prefetched = self._data.batches(first_row, rows, self._layout.own_rows(rows))
        self._next = None  # An error ends the generator.
        batch = next(self._prefetched)
        self._next = (first_row + rows, rows)
        return batch

    def peek(self, first_row: int, rows: int) -> Batch:
        return self._data.batch(first_row, self._layout.own_rows(rows))

    def close(self) -> None:
        if self._prefetched is not None:
            self._prefetched.close()
            self._prefetched = None

    def state_dict(self) -> JsonObject:
        return {}

    def load_state_dict(self, state: JsonObject) -> None:
        pass
