"""A reference model's scores of preference pairs, worked out once."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.corpus import Part
from maxtrn.data.loader import rows_of, validation_batches
from maxtrn.kernels.compute import Compute, running
from maxtrn.logs import log
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.pairs import reply_scores
from maxtrn.parallel.layout import Layout
from maxtrn.tokenizers.tokenizer import Tokenizer


def make_scorer(model: ModelDef, weights: tuple[Arrays, Arrays], layout: Layout, compute: Compute) -> Any:
    """`fill(parts, tokenizer, config, rows)`, which fills in the `scores` of `parts`, `rows` at a time."""

    def score(weights: Any, batch: Any) -> jax.Array:
        with running(layout, compute):
            return reply_scores(model.bind(*weights), batch)

    run = jax.jit(score, out_shardings=layout.replicated)

    def fill(parts: Sequence[Part], tokenizer: Tokenizer, config: DataConfig, rows: int) -> None:
        log.info(f"Scoring {sum(len(part.stream) for part in parts):,} pairs with the reference model")
        for part in parts:
            packed, examples = rows_of(part, tokenizer, config), part.stream
            for number, batch in enumerate(validation_batches([part], tokenizer, config, rows, layout.own_rows(rows))):
                for row, found in enumerate(np.asarray(run(weights, layout.shard_batch(batch, rows))), number * rows):
                    members = packed.members(row)
                    examples.scores[examples.places(members)] = found[: len(members)]

    return fill


def gather_scores(parts: Sequence[Part]) -> np.ndarray:
    """`[pairs, 2]`, part after part."""
    return np.concatenate([part.stream.scores[part.stream.chosen] for part in parts])


def spread_scores(parts: Sequence[Part], scores: np.ndarray) -> None:
    for part, own in zip(parts, np.split(scores, np.cumsum([len(part.stream) for part in parts])), strict=False):
        part.stream.scores[part.stream.chosen] = own
