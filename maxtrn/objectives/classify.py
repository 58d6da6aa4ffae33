"""Giving each row one class."""

import jax
import jax.numpy as jnp

from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Batch, Loss, Metrics


def classification(model: LanguageModel, batch: Batch) -> Loss:
    """Cross entropy in nats over the weighted rows, with their `accuracy` and macro `f1`."""
    logits = model.classify(batch["tokens"], batch["positions"], batch["segments"], batch["types"])
    classes = jnp.arange(logits.shape[-1], dtype=jnp.float32)
    weights = batch["weights"][:, None]
    actual = weights * (classes == batch["labels"][:, None])  # [rows, classes]
    # This is the first class with the largest logit. Neuron has no argmax.
    best = jnp.where(logits == logits.max(-1, keepdims=True), classes, len(classes)).min(-1, keepdims=True)
    hits = (actual * (classes == best)).sum(0)
    predicted = (weights * (classes == best)).sum(0)
    metrics: Metrics = {"accuracy": hits.sum(), "f1": (2 * hits, predicted + actual.sum(0))}
    return Loss(-(actual * jax.nn.log_softmax(logits)).sum(), weights.sum(), metrics)
