"""A run's state in memory, and its checkpoints on disk."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.metadata import Metadata, StoredProgress
from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.checkpoint.steps import saved_steps, set_aside
from maxtrn.checkpoint.store import CheckpointStore
from maxtrn.data.batching.batch import Batch
from maxtrn.data.corpus import Corpus
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.hardware.error_reports import DivergedError
from maxtrn.inference.model import Model
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.models.teacher import WithTeacher, without_teacher
from maxtrn.models.tuned import REFERENCE
from maxtrn.pretrained import starting, teaching
from maxtrn.pretrained.saved_run import protected
from maxtrn.pretrained.source import ModelSource
from maxtrn.storage.files import JsonObject
from maxtrn.storage.metrics import Row
from maxtrn.storage.s3 import Place
from maxtrn.training.batches import BatchSource, ValidationBatch
from maxtrn.training.reference import gather_scores, precompute_scores, restore_scores
from maxtrn.training.run.continuing import Job
from maxtrn.training.run.directory import RunDirectory
from maxtrn.training.run.origins import Origins
from maxtrn.training.run.progress import Progress, Ranking
from maxtrn.training.run.resuming import check_resumable, check_same_checkpoints, code_digests, data_contents
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState, init_state
from maxtrn.training.task_scores import TaskScores

_SCORES = f"{REFERENCE}scores"  # A precomputed reference's scores are stored among the frozen arrays, under this name.


class Stateful(Protocol):
    """A part of a run, such as a callback, that keeps JSON values in each checkpoint."""

    def state_dict(self) -> JsonObject: ...

    def load_state_dict(self, state: JsonObject) -> None: ...


@jax.jit
def all_finite(params: Arrays) -> jax.Array:
    """Returns whether the weights and the sum of their squares are finite.

    Larger weights overflow the model's norms, which then give zeros, and so a loss that is finite but means nothing.
    """
    return jnp.isfinite(sum(jnp.square(array.astype(jnp.float32)).sum() for array in params.values()))


class Run:
    """Everything that is saved and restored together, and the folder that it is saved in.

    Making one restores the newest sound checkpoint, or starts afresh if the folder has none. The caller must hold the
    folder's lock then, and whenever it saves.

    Args:
        setup: The model, the optimizer and the config.
        corpus: The tokenised data, which must be the same as the checkpoint's.
        directory: The run's folder.
        batches: The source of batches, whose state is saved too.
        callbacks: The callbacks, by the names that their states are saved under.
        ranking: Decides which checkpoint is the best.
        saves_in_background: Whether there is memory for a save's copy of the state beside a step.

    Attributes:
        state: The arrays on the devices.
        progress: The counts of steps, rows and seconds.
        store: The checkpoints.
        origins: A base, a reference model or a teacher that the checkpoints leave out.
        changes: A line for each setting that differs from the checkpoint's, until `begin` records them.
        notices: What is unusual about where the state came from, until it has a checkpoint of its own.
        tasks: Scores `train.eval_tasks`, if there are any.
        must_reload: Whether `state` and `progress` cannot be trusted, so that only a checkpoint can.
    """

    state: TrainState
    progress: Progress
    changes: list[str]
    notices: list[str]
    must_reload: bool
    origins: Origins
    _loaded_step: int  # That of the checkpoint that the run was resumed from, or 0.
    # That of the newest checkpoint. It holds timings, so it also tells this run's checkpoint from another run's.
    _saved_progress: StoredProgress | None

    def __init__(
        self,
        setup: Setup,
        corpus: Corpus,
        directory: RunDirectory,
        batches: BatchSource,
        callbacks: Mapping[str, Stateful],
        ranking: Ranking,
        saves_in_background: bool = True,
    ) -> None:
        self.config = config = setup.config
        self.setup = setup
        self.corpus = corpus
        self.directory = directory
        self.ranking = ranking
        self.store = CheckpointStore(
            directory.checkpoints,
            keep=config.checkpoint.keep,
            keep_best=config.checkpoint.keep_best,
            check=directory.check_held,
            before_commit=directory.sync,
        )
        self._saves_in_background = saves_in_background
        self._batches = batches
        self._callbacks = callbacks
        is_precomputed = config.train.needs.reference and config.train.reference == "precomputed"
        self._scored_parts = [*corpus.train, *corpus.valid] if is_precomputed else []
        self._code = code_digests(config)
        self._data = corpus.identity()
        processes.check_same({f"data.{split}": data_contents(parts) for split, parts in self._data.items()})
        if config.teacher and corpus.files:  # Random ids have no tokenizer.
            with processes.together():
                teaching.check_tokenizer(teaching.open_teacher(config), corpus.tokenizer, corpus.vocab_size)
        self._load()
        self.tasks = None
        if config.train.eval_tasks:
            with processes.together():
                self.tasks = TaskScores(config, self.model)

    @property
    def is_finished(self) -> bool:
        """Whether no step is left: the steps are done, the time budget is spent, or the run was told to stop."""
        return self.progress.stopped or self.progress.is_at_end(self.config)

    @property
    def next_rows(self) -> int:
        """The size of the next step's batch."""
        return self.progress.next_rows(self.config)

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self._saved_progress["step"] if self._saved_progress else 0

    @property
    def lacks_validation(self) -> bool:
        """Whether there is validation data on which the present weights have not been scored."""
        return bool(self.corpus.valid) and self.progress.validation.get("step") != self.progress.step

    def begin(self) -> None:
        """Records the changed settings, and prepares the folder's files for training to go on from this step."""
        self._record_changes(self.changes)
        self.changes = []
        # A start that died before its first checkpoint may have logged the first validation, which is still to come.
        is_logged = self.progress.has_trained or self.progress.validation
        self.directory.begin(self.config.to_dict(), self.progress.step, self.progress.step if is_logged else -1)

    def model(self) -> Model:
        """Returns the model with the weights that a validation would score. The next step consumes them."""
        state = self.state.averaged()
        setup = self.setup
        parts = setup.model, state.params, state.frozen, setup.layout, setup.eval_compute
        return Model(self.config.to_dict(), self.corpus.tokenizer, *parts)

    def validation_batches(self) -> Iterator[ValidationBatch]:
        return self._batches.validation_batches()

    def evaluate(self, batches: Iterable[ValidationBatch]) -> Row:
        """Returns a row for `metrics.jsonl` with the scores on `batches`, which come from `validation_batches`."""
        scores = self._batches.scores(self.state.averaged(), batches)
        return {"step": self.progress.step, **{f"val_{name}": value for name, value in scores.items()}}

    def gives_finite_loss(self, batch: Batch) -> bool:
        """Returns whether the present weights give a finite loss on `batch`, which has the rows of one pass."""
        loss = self.setup.evaluate(self.state.params, self.state.frozen, [batch], self.setup.rows_per_pass)["loss"]
        return math.isfinite(loss or 0)

    def save(self) -> bool:
        """Starts a checkpoint of this step, and returns whether it did.

        It does not before its first step, or after a skipped one. A step that has a checkpoint gets new metadata.
        """
        progress = self.progress
        if not progress.has_trained or progress.skipped_in_a_row:
            return False
        stored_progress = progress.to_stored()
        host_state = {
            "progress": stored_progress,
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
            "batches": self._batches.state_dict(),
        }
        score = self.ranking.score(progress.present_validation)
        is_new = self.saved_step != progress.step
        if is_new:
            if not all_finite(self.state.params):
                raise self.diverged("The norm of the weights is no longer finite")
            about = {"config": self.config.to_dict(), "code": self._code, "data": self._data}
            self.store.save(
                self._as_saved(self.state),
                val_loss=progress.val_loss,
                score=score,
                tokenizer=self.corpus.tokenizer,
                metadata={**about, "origins": self.origins.pins, **host_state},
                proven=False,  # Finite weights may still overflow, which only their next use shows.
            )
            self.notices = []
        elif stored_progress != self._saved_progress:
            self.store.amend(progress.step, val_loss=progress.val_loss, score=score, metadata=host_state)
        self._saved_progress = stored_progress
        if not self._saves_in_background:
            self.store.wait()
        return is_new

    def diverged(self, problem: str, *, are_weights_ruined: bool = False) -> DivergedError:
        """Returns the error that ends a run whose numbers are not finite, and marks its state as not to be saved.

        Args:
            problem: What was seen, as the start of a sentence.
            are_weights_ruined: Whether the present weights give no finite loss. If this start has saved them, that
                checkpoint is set aside.
        """
        self.must_reload = True
        progress = self.progress
        stopped = f"{problem}, so the run stopped at step {progress.step:,}."
        advice = "Lower optimizer.lr, raise optimizer.warmup_steps, or try train.precision=fp32."
        newest = self.saved_step
        if newest and are_weights_ruined and newest >= progress.step - progress.skipped_in_a_row:
            if newest == self._loaded_step:  # It may be a changed setting that is at fault.
                return DivergedError(
                    f"{stopped} The checkpoint of step {newest:,} gives no finite loss with these settings. Undo any "
                    f"change to them, or move it away to use the one before. {advice}"
                )
            self.store.set_aside(newest, "diverged")
            stopped += f" The checkpoint of step {newest:,} had those weights, and is set aside."
            newest = max((step for step in self.store.steps() if step < newest), default=0)
        if not newest:
            return DivergedError(f"{stopped} There is no checkpoint to resume from. {advice}")
        return DivergedError(
            f"{stopped} The checkpoint of step {newest:,} is intact. {advice} If the run fails again straight "
            "after it, the harm was done earlier: move it away to use the one before, or start a new run.dir."
        )

    def is_stale(self) -> bool:
        """Returns whether a step was aborted, or the folder has since been deleted or used by another trainer."""
        with processes.together():
            newest = Checkpoint.newest(self.directory.checkpoints)
        on_disk = newest.metadata.get("progress") if newest else None
        return processes.first_says(self.must_reload or on_disk != self._saved_progress)

    def reload_if_stale(self) -> None:
        if self.is_stale():
            self._load()

    def _load(self) -> None:
        with processes.together():
            self.directory.check_access()
            steps = saved_steps(self.directory.checkpoints)
            if not steps:
                self.directory.check_unused()
        check_same_checkpoints(steps)
        self.must_reload = True
        if steps:
            self._resume(steps)
        else:
            self._start_afresh()
        if pin := self.origins.pins.get("teacher"):  # A live run may have saved between two processes' looks at it.
            processes.check_same({"the weights of train.teacher": pin["digest"]})
        self._loaded_step = self.saved_step
        self._record_changes(self.notices)
        self.must_reload = False

    def _record_changes(self, lines: Sequence[str]) -> None:
        self.progress.changes += [f"after step {self.progress.step}, {line}" for line in lines]

    def _start_afresh(self) -> None:
        self.changes = []
        self._saved_progress = None
        self._batches.load_state_dict({})
        with processes.together():
            start = starting.open_start(self.config) if self.config.model.init_from else None
            job = Job(self.config, start) if self.config.train.continue_job else None
        with protected(start):
            if start:  # A live run may have saved another step between two processes' looks at it.
                processes.check_same({"the step of model.init_from": start.job})
            self._start_from(start, job)

    def _start_from(self, start: ModelSource | None, job: Job | None) -> None:
        setup = self.setup
        if job and job.checkpoint and self._scored_parts and not self._has_same_data(job.checkpoint):
            job.obstacle = job.obstacle or "its reference's scores are of other data"
        if job and job.checkpoint and not job.obstacle:
            with processes.together():
                self._restore_arrays(job.checkpoint, is_own=False)
        else:
            self._initialise(start)
            if job:
                with processes.together():
                    self.state = job.with_moments(self.state, setup)
        if job:
            self.state = job.positioned(self.state, setup)
        self.progress = job.progress if job else Progress()
        self.notices = job.notices() if job else []

    def _initialise(self, start: ModelSource | None) -> None:
        """Makes the state from the weights of `start`, or else from random ones."""
        setup = self.setup
        dtype = setup.compute.state_dtype
        with processes.together():
            given, pins = starting.weights(self.config, start, without_teacher(setup.model), setup.layout, dtype)
            self.origins = Origins(pins, self.directory)
            if start:
                self.origins.note_start(start)
            given |= self._teachers_arrays(None)
        self.state = init_state(setup.model, setup.optimizer, setup.layout, self.config.run.seed, dtype, given)
        jax.block_until_ready(self.state)  # A lack of memory should show here, and not in the first step.
        if self._scored_parts:
            precompute_scores(setup, self.state, self._scored_parts, self.corpus.tokenizer)

    def _teachers_arrays(self, resumed: Checkpoint | None) -> Arrays:
        """Reads any teacher, and pins it among the origins. It must be that of the checkpoint `resumed`."""
        if not isinstance(self.setup.model, WithTeacher):
            return {}
        teacher = teaching.place_teacher(self.config, self.setup.model, self.setup.layout, resumed)
        self.origins.note_teacher(teacher)
        return teacher.arrays

    def _has_same_data(self, checkpoint: Checkpoint) -> bool:
        stored = checkpoint.metadata["data"]
        return all(data_contents(stored[split]) == data_contents(parts) for split, parts in self._data.items())

    def _resume(self, steps: Sequence[int]) -> None:
        """Restores the newest sound checkpoint of `steps`. Damaged ones are moved only once that has worked."""
        damaged: list[DamageError] = []
        for step in reversed(steps):
            outcome = self._try_restoring(self.directory.checkpoints / str(step))
            if not isinstance(outcome, DamageError):
                break
            damaged.append(outcome)
        else:
            raise _all_damaged(damaged)

        for name, callback in self._callbacks.items():
            if outcome["callbacks"].get(name):
                callback.load_state_dict(outcome["callbacks"][name])
        self._batches.load_state_dict(outcome["batches"])
        self.notices = []
        with processes.together():
            for damage in damaged if self.directory.writes else ():
                notice = (
                    f"{damage.path} is DAMAGED ({damage.reason}). It is set aside as {set_aside(damage.path).name}, "
                    f"and the run goes back to step {step:,}."
                )
                log.warning(notice)
                self.notices.append(notice)

    def _try_restoring(self, path: Place) -> Metadata | DamageError:
        """Restores one checkpoint and returns its metadata, unless any process finds its own part damaged."""
        outcome: Metadata | DamageError
        with processes.together():
            try:
                outcome = self._restore(Checkpoint(path))
            except DamageError as error:
                if error.path != path:  # It is a base model's, which an earlier checkpoint needs too.
                    raise
                outcome = DamageError(path, error.reason)  # A copy, because the traceback holds on to arrays.
        has_failed = processes.gather(isinstance(outcome, DamageError))[:, 0]
        if isinstance(outcome, DamageError):
            if not has_failed[0]:  # The first process, which reports damage, does not know the reason.
                log.error(f"{path} is damaged ({outcome.reason}).")
        elif has_failed.any():
            del self.state  # The devices may have no room for two states.
            return DamageError(path, f"as process {has_failed.argmax()} found")
        return outcome

    def _restore(self, checkpoint: Checkpoint) -> Metadata:
        self.progress, self.changes = check_resumable(checkpoint, self.config, self._data, self._code)
        checkpoint.tokenizer_definition()  # Training does not need it, but whoever opens the run needs it undamaged.
        self._restore_arrays(checkpoint)
        self._saved_progress = checkpoint.metadata["progress"]
        return checkpoint.metadata

    def _restore_arrays(self, checkpoint: Checkpoint, is_own: bool = True) -> None:
        like = self.setup.abstract_state()
        self.origins = Origins(checkpoint.metadata["origins"], self.directory)
        borrowed = self.origins.borrow(checkpoint, self.config.lora.base, like.frozen)
        borrowed |= self._teachers_arrays(checkpoint if is_own else None)
        saved = checkpoint.restore(self._as_saved(like))
        if self._scored_parts:
            restore_scores(self._scored_parts, np.asarray(saved.frozen.pop(_SCORES)))
        self.state = dataclasses.replace(saved, frozen=saved.frozen | borrowed).averaged()

    def _as_saved(self, state: TrainState) -> TrainState:
        """Returns `state` as a checkpoint holds it.

        Frozen arrays that a base model or a teacher holds are left out, and a precomputed reference's scores are added.
        Any mean of the weights takes their place, so that whatever opens the checkpoint gets those that were validated.
        """
        in_base = set(self.origins.pins.get("base", {}).get("arrays", ()))
        frozen = {name: state.frozen[name] for name in without_teacher(self.setup.model).frozen if name not in in_base}
        if self._scored_parts:
            scores = gather_scores(self._scored_parts)
            replicated = self.setup.layout.replicated
            frozen[_SCORES] = jax.make_array_from_callback(scores.shape, replicated, lambda index: scores[index])
        return dataclasses.replace(state, frozen=frozen).averaged()


def _all_damaged(damaged: Sequence[DamageError]) -> InputError:
    newest, *earlier = damaged
    message = f"{newest.path} is damaged ({newest.reason})."
    if len(earlier) == 1:
        message += " So is the one before it."
    elif earlier:
        message += f" So are the {len(earlier)} before it."
    return InputError(f"{message} No checkpoint is left to resume from. Copy one again, or set another run.dir.")
