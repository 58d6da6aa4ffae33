"""Direct preference optimisation (DPO; Rafailov et al., 2023)."""

import jax
import jax.numpy as jnp

from maxtrn.errors import InputError, suggest
from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Batch, Loss
from maxtrn.objectives.pairs import check_beta, preference_metrics, reference_scores, reply_lengths, reply_scores

_LOSSES = ("sigmoid", "hinge", "ipo")


def dpo(model: LanguageModel, batch: Batch, *, beta: float = 0.1, loss: str = "sigmoid") -> Loss:
    """Raises the chosen reply's reward above the rejected one's.

    A reply's reward is `beta` times its log-probability under the model, less that under the reference.
    """
    check_beta(beta)
    if loss not in _LOSSES:
        raise InputError(f"train.options.loss cannot be {loss!r}. {suggest(str(loss), _LOSSES)}")
    model.eval()  # With dropout, a model would differ from its own reference.
    # The reference goes first, so that what a model reports of itself is the policy's.
    reference = reference_scores(model, batch)
    scores = reply_scores(model, batch)
    log_ratios = scores - reference
    if loss == "ipo":
        per_token = log_ratios / jnp.maximum(reply_lengths(batch), 1)
        losses = (per_token[..., 0] - per_token[..., 1] - 1 / (2 * beta)) ** 2
    else:
        margins = beta * (log_ratios[..., 0] - log_ratios[..., 1])
        losses = jax.nn.relu(1 - margins) if loss == "hinge" else -jax.nn.log_sigmoid(margins)
    weights = batch["weights"]
    return Loss((weights * losses).sum(), weights.sum(), preference_metrics(beta * log_ratios, scores, batch))
