"""Scores preference pairs with the reference model once, for `train.reference=precomputed`."""

from collections.abc import Sequence

import jax
import numpy as np

from maxtrn.data.batching.example_rows import ReplyRows
from maxtrn.data.batching.examples import Examples
from maxtrn.data.loader import rows_of, validation_batches
from maxtrn.data.parts import Part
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
    log.info(f"Scoring {sum(len(part.content) for part in parts):,} pairs with the reference model")
    for part in parts:
        examples, all_scores = _pairs(part)
        packed = rows_of(part, tokenizer, data)
        assert isinstance(packed, ReplyRows)
        for number, batch in enumerate(validation_batches([part], tokenizer, data, rows, layout.own_rows(rows))):
            scores = np.asarray(score_batch((state.params, state.frozen), layout.shard_batch(batch, rows)))
            for row, row_scores in enumerate(scores, start=number * rows):
                members = packed.members(row)
                all_scores[examples.file_indexes(members)] = row_scores[: len(members)]


def gather_scores(parts: Sequence[Part]) -> np.ndarray:
    """Returns the scores of all the pairs as `[pairs, 2]`, part after part, for a checkpoint."""
    return np.concatenate([scores[examples.chosen] for examples, scores in map(_pairs, parts)])


def restore_scores(parts: Sequence[Part], scores: np.ndarray) -> None:
    """Puts back what `gather_scores` returned."""
    start = 0
    for examples, all_scores in map(_pairs, parts):
        all_scores[examples.chosen] = scores[start : start + len(examples)]
        start += len(examples)


def _pairs(part: Part) -> tuple[Examples, np.ndarray]:
    """Returns the pairs of `part`, and the array in which their scores are kept."""
    assert isinstance(part.content, Examples) and part.content.scores is not None, "Only pairs have a reference."
    return part.content, part.content.scores
