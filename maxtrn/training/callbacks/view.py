"""What a callback may ask of the `Trainer` that calls it."""

from typing import Any, Protocol

from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.schema import Config
from maxtrn.data.batching.batch import Batch
from maxtrn.data.corpus import Corpus
from maxtrn.models.definition import Arrays
from maxtrn.parallel.layout import Layout
from maxtrn.storage.metrics import Row
from maxtrn.tokenizers.tokenizer import Tokenizer
from maxtrn.training.run.directory import RunDirectory
from maxtrn.training.run.progress import Progress
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState


class TrainerView(Protocol):
    """The part of `Trainer` that is for use during training. `Trainer` documents each member."""

    config: Config
    layout: Layout
    tokenizer: Tokenizer
    corpus: Corpus
    setup: Setup
    directory: RunDirectory
    state: TrainState

    @property
    def step(self) -> int: ...

    @property
    def progress(self) -> Progress: ...

    @property
    def store(self) -> CheckpointStore: ...

    def stop(self) -> None: ...

    def save(self) -> None: ...

    def history(self) -> list[Row]: ...

    def evaluate(self, *, max_batches: int | None = None) -> Row: ...

    def generate(self, *arguments: Any, **options: Any) -> Any: ...

    def next_batch(self) -> Batch: ...

    def parameters(self) -> Arrays: ...

    def gradients(self, batch: Batch | None = None) -> Arrays: ...

    def activations(self, batch: Batch | None = None) -> Arrays: ...
