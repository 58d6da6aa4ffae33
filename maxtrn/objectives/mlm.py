"""Predicting masked tokens."""

import jax

from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Loss


def masked_language_modelling(model: LanguageModel, batch: dict[str, jax.Array]) -> Loss:
    """Cross entropy in nats over the tokens that the loader chose, which are the `targets` with a weight."""
    losses = model.losses(batch["tokens"], batch["positions"], batch["segments"], batch["targets"])
    return Loss((batch["weights"] * losses).sum(), batch["weights"].sum())
