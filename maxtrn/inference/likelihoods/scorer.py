"""Scores continuations, in two programs: the layers run over whole rows, and the head only where a token is scored."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from maxtrn.config.model.rope import longest_short_document
from maxtrn.config.presets import Shape, lookup
from maxtrn.errors import TrainingError
from maxtrn.hardware.programs import Program
from maxtrn.inference.likelihoods import packing
from maxtrn.inference.likelihoods.packing import PackedRow, Text
from maxtrn.inference.sampling.placement import SamplingLayout
from maxtrn.inference.sampling.programs import Weights, scans_prompts
from maxtrn.kernels.branches import branching
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.base import in_each_row
from maxtrn.models.definition import ModelDef
from maxtrn.models.transformer import Tokens, Transformer
from maxtrn.parallel.layout import Layout, constrain
from maxtrn.registry import MODELS

_TOKENS_AT_ONCE = 8192  # For each replica on an accelerator. A CPU is as quick with one row.
_SCORED_AT_ONCE = 128  # In each row.


class Likelihood(NamedTuple):
    """A continuation's summed log-probability in nats, and whether each of its tokens is the likeliest one."""

    log_probability: float
    is_greedy: bool


class Scorer:
    """Scores texts with one model, on any mesh. It holds no weights, so new weights compile nothing.

    Args:
        model: The model. It may have adapters, or a reference that takes no part.
        layout: The layout that the weights are stored in.
        compute: Its precision and kernels. Under `fp8`, scoring is in bf16, so that no row depends on its batch.
        shape: The model's sizes.
        context: The most tokens that the model sees.

    Attributes:
        shares_contexts: Whether the choices of a question share their context. That needs a model in which only
            attention mixes tokens, which is not known of a user's own.
    """

    def __init__(self, model: ModelDef, layout: Layout, compute: Compute, shape: Shape, context: int) -> None:
        family = model.module_type
        only_attends = all(layer.mixer.attention_sizes() for layer in family.layer_configs(shape))
        self.shares_contexts = MODELS.is_built_in(lookup(shape.name)[0]) and only_attends
        # `longrope` rotates a context by the length of its whole text, which each choice changes.
        self._longest_shared = (longest_short_document(shape.rope_scaling) or context) if self.shares_contexts else 0
        self._usual_row = packing.USUAL_ROW if self.shares_contexts else min(packing.USUAL_ROW, context)
        # A model with a forward pass of its own gives whole logits, and then the second program has no head to apply.
        self._has_separate_head = family.logit_factors is Transformer.logit_factors
        self._model = model
        self._layout = SamplingLayout.of(layout)
        precision = "bf16" if compute.precision == "fp8" else compute.precision
        self._compute = dataclasses.replace(
            compute, precision=precision, remat="none", scan_layers=scans_prompts(layout), packed=True
        )
        by_row = NamedSharding(layout.mesh, self._layout.spec("batch"))
        self._run_layers = jax.jit(self._layers, out_shardings=by_row)
        self._run_head = jax.jit(self._head, out_shardings=layout.replicated)

    def score(
        self, weights: Weights, questions: Sequence[Sequence[Text]], advance: Callable[[float], None]
    ) -> list[list[Likelihood]]:
        """Returns the likelihood of each choice of each question. Every process must pass the same arguments.

        Args:
            weights: The parameters and the frozen arrays, sharded as they are stored.
            questions: For each, its choices as whole texts of at most `context + 1` tokens.
            advance: Is told, after each batch, what share of the work that batch was.

        Raises:
            TrainingError: if the logits are not finite.
        """
        sums, misses = np.zeros((2, sum(map(len, questions))))
        if bundles := list(packing.bundles_of(questions, self._longest_shared)):
            length = packing.row_length(bundles, self._layout.shards("batch"), self._usual_row)
            rows = packing.packed_rows(bundles, length)
            size = self._rows_at_once(length)
            for first in range(0, len(rows), size):
                batch = rows[first : first + size]
                filler = [packing.packed_row([], length)] * (size - len(batch))
                for row, (values, are_missed) in zip(batch, self._score_rows(weights, batch + filler), strict=False):
                    np.add.at(sums, row.owners, values[: len(row.owners)])
                    np.add.at(misses, row.owners, are_missed[: len(row.owners)])
                advance(len(batch) / len(rows))
        if np.isnan(sums).any():
            raise TrainingError(
                "The logits are not finite: the model's computation overflows or is undefined. "
                "Use a checkpoint from before its training diverged."
            )
        found = map(Likelihood, sums.tolist(), (misses == 0).tolist())
        return [[next(found) for _ in choices] for choices in questions]

    def programs(self, weights: Weights) -> dict[str, Program]:
        """Returns the two programs that `score` runs for rows of the usual length. `weights` may be abstract."""
        tokens = np.zeros((self._rows_at_once(self._usual_row), self._usual_row), np.int32)
        layers = Program(self._run_layers, (weights, tokens, tokens, tokens), {})
        hidden = self._run_layers.eval_shape(*layers.arguments)
        places = np.zeros((len(tokens), _SCORED_AT_ONCE), np.int32)
        return {"tasks' layers": layers, "tasks' head": Program(self._run_head, (weights, hidden, places, places), {})}

    def _rows_at_once(self, length: int) -> int:
        is_large = self._layout.device.platform != "cpu" and self._has_separate_head
        rows = max(1, _TOKENS_AT_ONCE // max(length, packing.USUAL_ROW)) if is_large else 1
        return rows * self._layout.shards("batch")

    def _score_rows(self, weights: Weights, rows: Sequence[PackedRow]) -> np.ndarray:
        """Returns `[rows, 2, scored]`: each target's log-probability, and 1 where another token is likelier."""
        inputs = (np.stack([getattr(row, name) for row in rows]) for name in ("tokens", "positions", "segments"))
        hidden = self._run_layers(weights, *inputs)
        calls = math.ceil(max(len(row.places) for row in rows) / _SCORED_AT_ONCE)
        places, targets = np.zeros((2, len(rows), calls * _SCORED_AT_ONCE), np.int32)
        for index, row in enumerate(rows):
            places[index, : len(row.places)] = row.places
            targets[index, : len(row.targets)] = row.targets
        parts = zip(np.split(places, calls, 1), np.split(targets, calls, 1), strict=True)
        return np.concatenate([np.asarray(self._run_head(weights, hidden, *part)) for part in parts], axis=-1)

    def _layers(self, weights: Weights, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        """Returns the head's input `[rows, length, width]`, or the logits of a model with no separate head."""
        with running(self._layout, self._compute), branching(self.shares_contexts):
            module = self._model.bind(*weights)
            tokens, positions, segments = (constrain(array, "batch", None) for array in (tokens, positions, segments))
            if not self._has_separate_head:
                return module(tokens, positions, segments)
            return module.hidden_states(Tokens(tokens, positions, segments))

    def _head(self, weights: Weights, hidden: jax.Array, places: jax.Array, targets: jax.Array) -> jax.Array:
        """Does as `_score_rows` for the `targets` `[rows, scored]` that follow the tokens at `places`."""
        with running(self._layout, self._compute):
            places, targets = (constrain(array, "batch", None) for array in (places, targets))
            logits = constrain(in_each_row(hidden, places), "batch", None, None)
            if self._has_separate_head:
                head = self._model.bind(*weights).apply_head(logits)
                logits = head.table.logits(head.inputs, head.bias)
            logits = constrain(logits.astype(jnp.float32), "batch", None, None)
            ids = jnp.arange(logits.shape[-1])
            own = jnp.where(ids == targets[..., None], logits, 0).sum(-1, keepdims=True)
            # As with argmax, which Neuron lacks, the first of equal logits wins.
            is_likelier = (logits > own) | ((logits == own) & (ids < targets[..., None]))
            log_probabilities = own[..., 0] - jax.nn.logsumexp(logits, -1)
            return jnp.stack([log_probabilities, is_likelier.astype(jnp.float32).max(-1)], axis=1)
