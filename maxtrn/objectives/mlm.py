"""Predicting masked tokens."""

from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Batch, Loss


def masked_language_modelling(model: LanguageModel, batch: Batch) -> Loss:
    """Cross entropy in nats over the tokens that the loader chose, which are the `targets` with a weight."""
    inputs = (batch[name] for name in ("tokens", "positions", "segments", "targets", "weights"))
    return Loss(model.summed_loss(*inputs)[0], batch["weights"].sum())
