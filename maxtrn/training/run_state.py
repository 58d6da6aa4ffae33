"""Where a run stands, in memory and on disk."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.schema import Config
from maxtrn.data.corpus import Corpus
from maxtrn.errors import TrainingError
from maxtrn.models.definition import Arrays
from maxtrn.training.callbacks import Callback
from maxtrn.training.progress import Progress
from maxtrn.training.resuming import check_resumable
from maxtrn.training.run_directory import RunDirectory
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState, abstract_state, init_state


@jax.jit
def _all_finite(params: Arrays) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in params.values()]).all()


class RunState:
    """The arrays, the counts and the callbacks' state, which are saved and restored together."""

    arrays: TrainState
    progress: Progress
    saved_step: int
    changes: list[str]  # Settings that differ from the checkpoint's, and are not yet announced.
    torn: bool  # The arrays and the counts may disagree, so only a checkpoint can be trusted.

    def __init__(
        self, config: Config, corpus: Corpus, setup: Setup, directory: RunDirectory, callbacks: Sequence[Callback]
    ) -> None:
        self._config, self._corpus, self._setup, self._directory = config, corpus, setup, directory
        kinds = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {f"{kinds[i]}.{kinds[:i].count(kinds[i])}": callback for i, callback in enumerate(callbacks)}
        keeping = config.checkpoint
        self.store = CheckpointStore(directory.checkpoints, keep=keeping.keep, keep_best=keeping.keep_best)
        self._load()

    def refresh(self) -> None:
        """Load again if a step was aborted, or if another trainer has saved to the folder since."""
        if self.torn or self.store.steps()[-1:] not in ([], [self.saved_step]):
            self._load()

    def _load(self) -> None:
        setup, found = self._setup, Checkpoint.newest(self._directory.checkpoints)
        if found:
            self.changes = check_resumable(found, self._config, self._corpus.identity())
            self.arrays = found.restore(abstract_state(setup.model, setup.optimizer, setup.layout))
            self.progress = Progress(**found.metadata["progress"])
            for name, callback in self._callbacks.items():
                if state := found.metadata["callbacks"].get(name):
                    callback.load_state_dict(state)
        else:
            self._directory.check_unused()
            self.arrays = init_state(setup.model, setup.optimizer, setup.layout, self._config.run.seed)
            self.changes, self.progress = [], Progress()
        self.saved_step, self.torn = self.progress.step, False

    def save(self) -> bool:
        """Start a checkpoint, unless this step has one or the last step was skipped."""
        progress = self.progress
        if self.saved_step == progress.step or progress.skipped_in_a_row:
            return False
        if not _all_finite(self.arrays.params):
            raise self.diverged("The weights are no longer finite")
        self._directory.sync_metrics()
        metadata = {
            "config": self._config.to_dict(),
            "data": self._corpus.identity(),
            "progress": dataclasses.asdict(progress),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
        }
        self.store.save(self.arrays, val_loss=progress.val_loss, tokenizer=self._corpus.tokenizer, metadata=metadata)
        self.saved_step = progress.step
        return True

    def diverged(self, what: str) -> TrainingError:
        self.torn = True
        kept = f"The checkpoint of step {self.saved_step:,} is intact" if self.saved_step else "Nothing was saved"
        return TrainingError(
            f"{what}, so the run stopped at step {self.progress.step:,}. {kept}. "
            "Lower optimizer.lr, raise optimizer.warmup_steps, or try train.precision=fp32."
        )
