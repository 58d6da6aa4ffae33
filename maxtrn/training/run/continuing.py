"""`train.continue_job`: takes over the step, the place in the data and the optimizer's state of `model.init_from`."""

import dataclasses
import math

import jax
import numpy as np
import optax

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, listing
from maxtrn.pretrained.source import ModelSource
from maxtrn.storage import s3
from maxtrn.training.run.progress import Progress
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState

# A run's whole state can be taken over only if these, which decide what arrays it has, are the same.
_STATE_KEYS = (
    *("train.objective", "train.reference", "train.freeze", "optimizer.name", "optimizer.average"),
    *("lora.rank", "model.vocab_size", "model.labels"),
)
_ORDER_KEYS = ("run.seed", "data.seq_len", "data.batch_size")
_REWARM_STEPS = 100  # For a job that had no warm-up.


def own_checkpoint(source: ModelSource) -> Checkpoint | None:
    """Returns the checkpoint that `source` was opened from, if a Trainer saved it."""
    return Checkpoint(s3.place(source.location)) if source.run else None


class Job:
    """The job that a new run takes over, from `source`, which is its `model.init_from`.

    Attributes:
        progress: Where the run starts.
        checkpoint: The job's checkpoint, if it is one of ours.
        obstacle: Why the whole state of that checkpoint cannot be restored, or None if it can.
    """

    def __init__(self, config: Config, source: ModelSource | None) -> None:
        if config.train.budget_seconds:
            raise InputError(
                "train.continue_job needs a schedule by steps. Set train.steps, and no train.budget_seconds."
            )
        if not source:
            raise InputError("train.continue_job needs the job's checkpoint. Set model.init_from, or leave it out.")
        self._config = config
        self._source = source
        if source.job is None:
            raise InputError(f"{source.name} holds weights, and no job's step. Set train.continue_job=false.")
        step, samples = source.job
        if step >= config.steps:
            raise InputError(
                f"{source.name} is at step {step:,}, so train.steps={config.steps} leaves it none. "
                "Set train.steps to the whole job's length, or train.continue_job=false."
            )
        rows = step * config.data.batch_size if samples is None else samples
        self._has_no_count = samples is None
        self.checkpoint = own_checkpoint(source)
        skipped = self.checkpoint.metadata["progress"]["skipped_rows"] if self.checkpoint and samples else 0
        self.progress = Progress(step=step, rows=rows, inherited_rows=rows - skipped, skipped_rows=skipped)
        changed = self._changed(_STATE_KEYS)
        if config.lora.is_quantised:
            changed += self._changed(("lora.base_precision",))
        self.obstacle = f"the job had another {' and '.join(changed)}" if changed else None

    def with_moments(self, state: TrainState, setup: Setup) -> TrainState:
        """Returns `state` with the moments of another trainer's Adam. Failing that, it plans to warm up again."""
        moments = self.obstacle or self._source.moments()
        if not isinstance(moments, str):
            shapes = {name: array.shape for name, array in state.params.items()}
            if self._config.optimizer.name != "adamw":
                moments = f"they are Adam's, and this run has optimizer.name={self._config.optimizer.name}"
            elif lacking := [name for name in shapes if moments.first.arrays.get(name) != shapes[name]]:
                moments = f"the job has none for {listing(lacking, 3)}"
        if isinstance(moments, str):
            self.obstacle = moments
            if self.progress.step:
                steps_left = self._config.steps - self.progress.step
                length = min(self._config.optimizer.warmup_steps or _REWARM_STEPS, math.ceil(steps_left / 2))
                self.progress.rewarm_after = self.progress.step
                self.progress.rewarm_steps = max(2, length)
            return state
        like = optax.tree.get(setup.abstract_state().opt_state, "mu")
        adam = {"mu": moments.first.place(like), "nu": moments.second.place(like)}
        opt_state = optax.tree.set(state.opt_state, count=_scalar(setup, np.int32(moments.steps)), **adam)
        params = state.params if moments.weights is self._source else moments.weights.place(state.params)
        return dataclasses.replace(state, params=params, opt_state=opt_state)

    def positioned(self, state: TrainState, setup: Setup) -> TrainState:
        """Returns `state` at the job's step, and with this run's seed."""
        step = _scalar(setup, np.int32(self.progress.step))
        return dataclasses.replace(state, step=step, seed=_scalar(setup, np.uint32(self._config.run.seed)))

    def notices(self) -> list[str]:
        """Returns a line that says what was taken over and what was not, unless the job had not begun."""
        progress = self.progress
        if not progress.step:
            return []
        counted = f" (it holds no count, so {self._config.data.batch_size:,} a step)" if self._has_no_count else ""
        moments = "" if self.obstacle else "the optimizer's state, "
        line = (
            f"train.continue_job: {self._source.name} gives the weights, {moments}step {progress.step:,} of the "
            f"schedule and {progress.trained_rows:,} samples{counted}."
        )
        if self.obstacle:
            line += (
                f" The optimizer's moments start from zero ({self.obstacle}), so the rate warms up again over "
                f"{progress.rewarm_steps:,} steps."
            )
        if not self.checkpoint:
            line += " The order of the samples is maxtrn's own, so some come again and some later."
        elif changed := self._changed(_ORDER_KEYS):
            line += f" The job had another {' and '.join(changed)}, so its batches were not these."
        return [line]

    def _changed(self, keys: tuple[str, ...]) -> list[str]:
        """Returns those of `keys` that the job, if it was one of ours, had at another value."""
        before = self._source.run
        now = self._config.to_dict()
        names = (key.split(".") for key in keys)
        return [
            f"{section}.{name}" for section, name in names if before and before[section][name] != now[section][name]
        ]


def _scalar(setup: Setup, value: np.generic) -> jax.Array:
    return jax.make_array_from_callback((), setup.layout.replicated, lambda _: np.asarray(value))
