"""Next-token prediction."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Loss


def language_modelling(model: LanguageModel, batch: dict[str, jax.Array]) -> Loss:
    """Cross entropy in nats over the weighted targets, and bits per byte over those that are text."""
    return _summed(model.losses, batch)


def from_logits_alone(model: LanguageModel, batch: dict[str, jax.Array]) -> Loss:
    """`language_modelling` that does not take a model's word for its losses. It holds the logits whole."""
    return _summed(functools.partial(LanguageModel.losses, model), batch)


def _summed(losses: Callable[..., jax.Array], batch: dict[str, jax.Array]) -> Loss:
    weights, sizes = batch["weights"], batch["target_bytes"]
    weighted = weights * losses(batch["tokens"], batch["positions"], batch["segments"], batch["targets"])
    bits = jnp.where(sizes > 0, weighted, 0).sum() / math.log(2)
    return Loss(weighted.sum(), weights.sum(), {"bpb": (bits, (weights * sizes).sum())})
