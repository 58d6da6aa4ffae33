"""Where a run stands, in memory and on disk."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.checkpoint.steps import saved_steps, set_aside
from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.config.schema import Config
from maxtrn.data.corpus import Corpus
from maxtrn.errors import InputError, TrainingError
from maxtrn.hardware import processes
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.models.tuned import REFERENCE
from maxtrn.pretrained import starting
from maxtrn.storage.files import finite
from maxtrn.storage.s3 import Place
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.reference import gather_scores, make_scorer, spread_scores
from maxtrn.training.run.directory import RunDirectory
from maxtrn.training.run.progress import Progress
from maxtrn.training.run.resuming import check_resumable, check_shared, code_digests, contents
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState, abstract_state, init_state

_SCORES = f"{REFERENCE}scores"


@jax.jit
def all_finite(params: Arrays) -> jax.Array:
    # Counted in fp32, because Neuron may refuse to reduce integers across devices.
    return sum((~jnp.isfinite(array)).sum(dtype=jnp.float32) for array in params.values()) == 0  # type: ignore[return-value]


class RunState:
    """The arrays, the counts and the callbacks' state, which are saved and restored together."""

    arrays: TrainState
    progress: Progress
    changes: list[str]  # Settings that differ from the checkpoint's, and are not yet announced.
    notices: list[str]  # Where the state came from, if that needs saying, until it has a checkpoint of its own.
    torn: bool  # The arrays and the counts may disagree, so only a checkpoint can be trusted.
    _on_disk: dict[str, Any] | None  # The progress of the newest checkpoint. Its timings are no other run's.

    def __init__(
        self, config: Config, corpus: Corpus, setup: Setup, directory: RunDirectory, callbacks: Sequence[Callback]
    ) -> None:
        self._config, self._corpus, self._setup, self._directory = config, corpus, setup, directory
        is_precomputed = config.train.needs.reference and config.train.reference == "precomputed"
        self._scored = [*corpus.train, *corpus.valid] if is_precomputed else []
        self._code, self._data = code_digests(config), corpus.identity()
        kinds = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {f"{kinds[i]}.{kinds[:i].count(kinds[i])}": callback for i, callback in enumerate(callbacks)}
        keeping = config.checkpoint
        self.store = CheckpointStore(
            directory.checkpoints,
            keep=keeping.keep,
            keep_best=keeping.keep_best,
            check=directory.check_held,
            before_commit=directory.sync,
        )
        processes.check_same({f"data.{split}": contents(parts) for split, parts in self._data.items()})
        self._load()

    @property
    def saved_step(self) -> int:
        return self._on_disk["step"] if self._on_disk else 0

    def is_stale(self) -> bool:
        """Whether a step was aborted, or the folder has since been deleted or used by another trainer."""
        with processes.together():
            found = Checkpoint.newest(self._directory.checkpoints)
        return processes.first_says(self.torn or (found and found.metadata.get("progress")) != self._on_disk)

    def refresh(self) -> None:
        if self.is_stale():
            self._load()

    def _load(self) -> None:
        with processes.together():
            self._directory.check_access()
            if not (steps := saved_steps(self._directory.checkpoints)):
                self._directory.check_unused()
        check_shared(steps)
        self.torn = True
        if steps:
            self._resume(steps)
        else:
            self._start()
        self.progress.changes += [f"after step {self.progress.step}, {line}" for line in self.notices]
        self.torn = False

    def _resume(self, steps: Sequence[int]) -> None:
        """From the newest of `steps` that is sound. Damaged ones are moved only once that is known to be there."""
        damaged: list[DamageError] = []
        for step in reversed(steps):
            if not (damage := self._try(self._directory.checkpoints / str(step))):
                break
            damaged.append(damage)
        else:
            others = f" So are the {len(damaged) - 1} before it." if len(damaged) > 2 else " So is the one before it."
            raise InputError(
                f"{damaged[0].path} is damaged ({damaged[0].reason}).{others * (len(damaged) > 1)} No checkpoint is "
                "left to resume from. Copy one again, or set another run.dir."
            )
        for name, callback in self._callbacks.items():
            if state := self._callback_states.get(name):
                callback.load_state_dict(state)
        self.notices = []
        with processes.together():
            for damage in damaged if self._directory.writes else ():
                self.notices.append(
                    f"{damage.path} is DAMAGED ({damage.reason}). It is set aside as {set_aside(damage.path).name}, "
                    f"and the run goes back to step {step:,}."
                )
                log.warning(self.notices[-1])

    def _try(self, path: Place) -> DamageError | None:
        """Take up one checkpoint, unless any process finds its own part of it damaged."""
        damage = None
        with processes.together():
            try:
                self._restore(Checkpoint(path))
            except DamageError as error:
                if error.path != path:  # A base model's, which an earlier checkpoint needs too.
                    raise
                damage = DamageError(path, error.reason)  # Without the traceback, which holds arrays.
        if not (failed := processes.gather(bool(damage))[:, 0]).any():
            return None
        if not damage:
            del self.arrays  # The devices may have no room for two states.
        elif not failed[0]:
            log.error(f"{path} is damaged ({damage.reason}).")
        return damage or DamageError(path, f"as process {failed.argmax()} found")

    def _start(self) -> None:
        setup, config, dtype = self._setup, self._config, self._setup.compute.state_dtype
        with processes.together():
            step, rows, self.notices = starting.position(config)
            given, self._origins = starting.weights(config, setup.model, setup.layout, dtype)
        self.progress, self.changes, self._on_disk = Progress(step=step, rows=rows, rows_before=rows), [], None
        self.arrays = init_state(setup.model, setup.optimizer, setup.layout, config.run.seed, dtype, given)
        if step:
            first = jax.make_array_from_callback((), setup.layout.replicated, lambda _: np.array(step, np.int32))
            self.arrays = dataclasses.replace(self.arrays, step=first)
        jax.block_until_ready(self.arrays)  # So that a lack of memory shows here.
        if self._scored:
            fill = make_scorer(setup.model, (self.arrays.params, self.arrays.frozen), setup.layout, setup.compute)
            fill(self._scored, self._corpus.tokenizer, config.data, config.data.batch_size // setup.accumulation)

    def _restore(self, found: Checkpoint) -> None:
        setup = self._setup
        self.progress, self.changes = check_resumable(found, self._config, self._data, self._code)
        found.tokenizer_definition()  # Not needed to go on, but whoever opens the run needs it whole.
        like = abstract_state(setup.model, setup.optimizer, setup.layout, setup.compute.state_dtype)
        borrowed, self._origins = starting.borrowed(found, self._config, like.frozen)
        saved = found.restore(self._as_saved(like))
        if self._scored:
            spread_scores(self._scored, np.asarray(saved.frozen.pop(_SCORES)))
        self.arrays = dataclasses.replace(saved, frozen=saved.frozen | borrowed).averaged()
        self._on_disk, self._callback_states = found.metadata["progress"], found.metadata["callbacks"]

    def _as_saved(self, state: TrainState) -> TrainState:
        """Without the frozen arrays that another model holds, and with a precomputed reference's scores.

        Any mean of the weights takes their place, so that whatever opens the checkpoint gets what was validated.
        """
        elsewhere = set(self._origins.get("base", {}).get("arrays", ()))
        frozen = {name: array for name, array in state.frozen.items() if name not in elsewhere}
        if self._scored:
            scores, everywhere = gather_scores(self._scored), self._setup.layout.replicated
            frozen[_SCORES] = jax.make_array_from_callback(scores.shape, everywhere, scores.__getitem__)
        return dataclasses.replace(state, frozen=frozen).averaged()

    def save(self) -> bool:
        """Start a checkpoint, and say so, unless this step has one or the last step was skipped."""
        progress = self.progress
        if not progress.step or progress.skipped_in_a_row:
            return False
        notes = {
            "progress": finite(dataclasses.asdict(progress)),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
        }
        if is_new := self.saved_step != progress.step:
            if not all_finite(self.arrays.params):
                raise self.diverged("The weights are no longer finite")
            about = {"config": self._config.to_dict(), "code": self._code, "data": self._data, **notes}
            about |= {"origins": self._origins} if self._origins else {}
            state, tokenizer = self._as_saved(self.arrays), self._corpus.tokenizer
            self.store.save(state, val_loss=progress.val_loss, tokenizer=tokenizer, metadata=about)
            self.notices = []
        elif notes["progress"] != self._on_disk:
            self.store.amend(progress.step, val_loss=progress.val_loss, metadata=notes)
        self._on_disk = notes["progress"]
        return is_new

    def diverged(self, what: str) -> TrainingError:
        self.torn = True
        advice = "Lower optimizer.lr, raise optimizer.warmup_steps, or try train.precision=fp32."
        kept = f"The checkpoint of step {self.saved_step:,} is intact. {advice} If the run fails again straight after "
        kept += "it, the harm was done earlier: move it away to use the one before, or start a new run.dir."
        return TrainingError(
            f"{what}, so the run stopped at step {self.progress.step:,}. "
            + (kept if self.saved_step else f"Nothing was saved. {advice}")
        )
