"""Scoring a model on batches."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.loss import Loss, Objective, divide
from maxtrn.parallel.layout import Layout
from maxtrn.training.gradients import run_objective

Scores = dict[str, Any]


def make_eval_step(model: ModelDef, objective: Objective, layout: Layout, compute: Compute) -> Any:
    """The jitted `loss = score(params, frozen, batch)`."""

    def score(params: Arrays, frozen: Arrays, batch: Any) -> Loss:
        with running(layout, compute):
            return run_objective(objective, model.bind(params, frozen), batch)[1]

    return jax.jit(score, out_shardings=layout.replicated)


def make_evaluator(model: ModelDef, objective: Objective, layout: Layout, compute: Compute) -> Callable[..., Scores]:
    """`evaluate(params, frozen, batches)`, which gives `loss`, `bpb`, `perplexity`, `tokens` and the objective's own.

    Each is one sum over all batches divided once; it is None where there was nothing to divide by.
    `rows` is as for `Layout.shard_batch`.
    """
    score = make_eval_step(model, objective, layout, compute)

    def evaluate(params: Arrays, frozen: Arrays, batches: Iterable[Any], rows: int | None = None) -> Scores:
        summed = None
        for batch in batches:
            # An fp32 sum would stop counting tokens at 17 million.
            loss = score(params, frozen, layout.shard_batch(batch, rows))
            loss = jax.tree.map(lambda x: np.asarray(x, np.float64), loss)
            summed = loss if summed is None else summed + loss
        summed = summed or Loss(0.0, 0.0)
        scores: Scores = {
            name: float(divide(total, count, np)) if np.any(count) else None
            for name, (total, count) in summed.ratios().items()
        }
        # The loss of preference pairs is not of tokens. Their `nll`, of the chosen replies, is.
        loss, tokens = scores.get("nll", scores["loss"]), summed.ratios().get("nll", (0, summed.weight))[1]
        perplexity = None if loss is None else math.inf if loss > 700 else math.exp(loss)
        return {"loss": None, "bpb": None, "perplexity": perplexity, "tokens": round(float(tokens)), **scores}

    return evaluate
