"""Scores preference pairs with the reference model once, for `train.reference=precomputed`."""

from collections.abc import Sequence

import jax
import numpy as np

from maxtrn.data.corpus import Part
from maxtrn.data.loader import rows_of, validation_batches
from maxtrn.kernels.compute import running
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Batch
from maxtrn.objectives.pairs import reply_scores
from maxtrn.tokenizers.tokenizer import Tokenizer
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState


def precompute_scores(setup: Setup, state: TrainState, parts: Sequence[Part], tokenizer: Tokenizer) -> None:
    """Fills in the `scores` of every pair in `parts`, with the weights of `state` as the reference."""
    layout = setup.layout
    data = setup.config.data
    rows = setup.rows_per_pass

    def score(weights: tuple[Arrays, Arrays], batch: Batch) -> jax.Array:
        with running(layout, setup.compute):
            return reply_scores(setup.model.bind(*weights), batch)

    score_batch = jax.jit(score, out_shardings=layout.replicated)
    log.info(f"Scoring {sum(len(part.stream) for part in parts):,} pairs with the reference model")
    for part in parts:
        packed = rows_of(part, tokenizer, data)
        examples = part.stream
        for number, batch in enumerate(validation_batches([part], tokenizer, data, rows, layout.own_rows(rows))):
            scores = np.asarray(score_batch((state.params, state.frozen), layout.shard_batch(batch, rows)))
            for row, row_scores in enumerate(scores, start=number * rows):
                members = packed.members(row)
                examples.scores[examples.places(members)] = row_scores[: len(members)]


def gather_scores(parts: Sequence[Part]) -> np.ndarray:
    """Returns the scores of all the pairs as `[pairs, 2]`, part after part, for a checkpoint."""
    return np.concatenate([part.stream.scores[part.stream.chosen] for part in parts])


def restore_scores(parts: Sequence[Part], scores: np.ndarray) -> None:
    """Puts back what `gather_scores` returned."""
    start = 0
    for part in parts:
        part.stream.scores[part.stream.chosen] = scores[start : start + len(part.stream)]
        start += len(part.stream)
