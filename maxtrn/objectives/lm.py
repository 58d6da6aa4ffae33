"""Next-token prediction."""

import math

import jax
import jax.numpy as jnp

from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Loss


def language_modelling(model: LanguageModel, batch: dict[str, jax.Array]) -> Loss:
    """Cross entropy in nats over the weighted targets, and bits per byte over those that are text."""
    weights, sizes = batch["weights"], batch["target_bytes"]
    weighted = weights * model.losses(batch["tokens"], batch["positions"], batch["segments"], batch["targets"])
    bits = jnp.where(sizes > 0, weighted, 0).sum() / math.log(2)
    return Loss(weighted.sum(), weights.sum(), {"bpb": (bits, (weights * sizes).sum())})
