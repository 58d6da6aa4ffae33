"""Odds ratio preference optimisation (ORPO; Hong et al., 2024), which needs no reference model."""

import jax
import jax.numpy as jnp

from maxtrn.errors import InputError, suggest
from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Batch, Loss
from maxtrn.objectives.pairs import check_beta, preference_metrics, reply_lengths, sum_by_text, token_losses

_DEFINITIONS = ("trl", "nxd")
_MOST_CERTAIN = -1e-6  # The largest mean log-probability that is used. At 0 the odds are infinite.


def orpo(model: LanguageModel, batch: Batch, *, beta: float = 0.1, definition: str = "trl") -> Loss:
    """Returns the chosen text's cross entropy, plus `beta` times a penalty on its odds against the rejected reply.

    Under the definition `trl`, the cross entropy is the mean over all the chosen tokens of the batch, prompts too.
    Under `nxd`, it is the mean over each chosen reply, and then over the pairs. A reply's reward is `beta` times its
    mean log-probability.
    """
    check_beta(beta)
    if definition not in _DEFINITIONS:
        raise InputError(f"train.options.definition cannot be {definition!r}. {suggest(str(definition), _DEFINITIONS)}")
    model.eval()
    weights = batch["weights"]
    pair_count = weights.sum()
    nats = token_losses(model, batch)
    scores = -sum_by_text(nats * batch["replies"], batch)
    mean_scores = scores / jnp.maximum(reply_lengths(batch), 1)
    log_odds = mean_scores - jnp.log(-jnp.expm1(jnp.minimum(mean_scores, _MOST_CERTAIN)))
    penalty = -beta * (weights * jax.nn.log_sigmoid(log_odds[..., 0] - log_odds[..., 1])).sum()
    metrics = preference_metrics(beta * mean_scores, scores, batch)
    if definition == "nxd":
        return Loss(penalty - (weights * mean_scores[..., 0]).sum(), pair_count, metrics)

    chosen_nats = (weights * sum_by_text(nats, batch)[..., 0]).sum()
    token_count = _chosen_tokens(batch)
    # The two terms have different divisors. A pair of vectors stands for the mean of its ratios, hence the 2.
    metrics["loss"] = 2 * jnp.stack([chosen_nats, penalty]), jnp.stack([token_count, pair_count])
    share = batch["pairs_per_token"][0] if "pairs_per_token" in batch else pair_count / jnp.maximum(token_count, 1)
    return Loss(chosen_nats * share + penalty, pair_count, metrics)


def _chosen_tokens(batch: Batch) -> jax.Array:
    return (batch["weights"] * sum_by_text(jnp.ones_like(batch["segments"]), batch)[..., 0]).sum()


def _with_pairs_per_token(batch: Batch) -> Batch:
    """Add the whole batch's ratio of pairs to chosen tokens, which no micro-batch could work out alone."""
    share = batch["weights"].sum() / jnp.maximum(_chosen_tokens(batch), 1)
    return {**batch, "pairs_per_token": jnp.full(len(batch["weights"]), share)}


orpo.before_splitting = _with_pairs_per_token  # type: ignore[attr-defined]
