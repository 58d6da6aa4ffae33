"""Keeps sparsely updated n-gram tables from learning repeated text by heart.

Tables that have seen a row can recite it. On a second pass the layers would learn to trust them far more than new text
deserves. So each epoch begins with empty tables, and the run ends on a whole epoch, which fills them again.
"""

import dataclasses
import math

import jax
import numpy as np

from maxtrn.optim.sparse import SparseState
from maxtrn.training.run.run import Run

# These are all in epochs.
_LEAST_TO_REFILL = 0.75  # With less than this left, full tables that see some text twice are the better ones.
_MOST_WITHOUT_EMPTYING = 1.25
_LAST_UNDER_A_BUDGET = 1.1  # The speed may fall, and text that is seen twice at the end costs less than text unseen.


def start_epoch_if_due(run: Run, rows_per_epoch: int) -> None:
    """Empties the tables if the next step begins an epoch. It may first skip ahead, so that the last epoch is whole.

    A second call before the same step changes nothing more.
    """
    progress = run.progress
    config = run.config
    holds_other_text = config.model.init_from and not config.train.continue_job
    if not isinstance(run.state.opt_state, SparseState) or holds_other_text:
        return
    left = _rows_left(run) / rows_per_epoch
    if left < _LEAST_TO_REFILL:
        return
    position = progress.rows % rows_per_epoch
    last_epoch = _LAST_UNDER_A_BUDGET if config.train.budget_seconds else 1.0
    if left <= last_epoch and position / rows_per_epoch + left > _MOST_WITHOUT_EMPTYING:
        progress.rows += rows_per_epoch - position
        progress.skipped_rows += rows_per_epoch - position
    if progress.rows >= rows_per_epoch and progress.rows % rows_per_epoch < run.next_rows:
        _empty_tables(run, run.state.opt_state)


def _rows_left(run: Run) -> float:
    """Returns the rows that the run has still to take. A budget's are an estimate, the same in every process."""
    progress = run.progress
    budget = run.config.train.budget_seconds
    if not budget:
        return (run.config.steps - progress.step) * run.config.data.batch_size
    if not progress.train_seconds or not progress.has_trained:
        return math.inf
    return progress.trained_rows * (budget / progress.train_seconds - 1)


def _empty_tables(run: Run, opt_state: SparseState) -> None:
    tables = {name: _zeros_like(run.state.params[name]) for name in opt_state.squares}
    opt_state = opt_state._replace(squares=jax.tree.map(_zeros_like, opt_state.squares))
    run.state = dataclasses.replace(run.state, params=run.state.params | tables, opt_state=opt_state)


def _zeros_like(array: jax.Array) -> jax.Array:
    """Returns zeros that are placed as `array` is. They come from the host, since a budget pays for any compiling."""
    shape = array.sharding.shard_shape(array.shape)
    shards = [jax.device_put(np.zeros(shape, array.dtype), shard.device) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
