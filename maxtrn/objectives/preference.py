"""Learning from pairs of a chosen and a rejected reply: DPO and ORPO. The batch is as `ReplyRows` has it."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.errors import InputError, suggest
from maxtrn.models.base import LanguageModel
from maxtrn.objectives.loss import Loss

Batch = dict[str, jax.Array]
_MOST_CERTAIN = -1e-6  # A mean log-probability. At 0 the odds are infinite.


def _by_side(values: jax.Array, batch: Batch) -> jax.Array:
    """`[batch, length]` summed over each text, as `[batch, pairs, 2]`: the chosen, then the rejected."""
    rows, pairs = batch["weights"].shape
    is_own = batch["segments"][..., None] == jnp.arange(2 * pairs)
    return jnp.where(is_own, values.astype(jnp.float32)[..., None], 0).sum(1).reshape(rows, pairs, 2)


def _nats(model: LanguageModel, batch: Batch) -> jax.Array:
    return model.losses(batch["tokens"], batch["positions"], batch["segments"], batch["targets"])


def reply_scores(model: LanguageModel, batch: Batch) -> jax.Array:
    """The log-probability of each reply, `[batch, pairs, 2]`."""
    return -_by_side(_nats(model, batch) * batch["replies"], batch)


def _metrics(rewards: jax.Array, scores: jax.Array, lengths: jax.Array, weights: jax.Array) -> dict[str, Any]:
    chosen, rejected = rewards[..., 0], rewards[..., 1]
    each = {"reward_chosen": chosen, "reward_rejected": rejected, "margin": chosen - rejected}
    sums = {name: (weights * values).sum() for name, values in {**each, "accuracy": chosen > rejected}.items()}
    return {**sums, "nll": ((-weights * scores[..., 0]).sum(), (weights * lengths[..., 0]).sum())}


def _check(beta: Any, name: str, value: Any, choices: tuple[str, ...]) -> None:
    if isinstance(beta, bool) or not isinstance(beta, numbers.Real) or not 0 < float(beta) < math.inf:
        raise InputError(f"train.options.beta must be a number above 0, not {beta!r}.")
    if value not in choices:
        raise InputError(f"train.options.{name} cannot be {value!r}. {suggest(str(value), choices)}")


def dpo(model: LanguageModel, batch: Batch, *, beta: float = 0.1, loss: str = "sigmoid") -> Loss:
    """Direct preference optimisation. A reward is `beta` times a reply's log-probability less the reference's."""
    _check(beta, "loss", loss, ("sigmoid", "hinge", "ipo"))
    model.eval()  # With dropout, a model would differ from its own reference.
    # The reference goes first, so that what a model reports of itself is the policy's.
    live = getattr(model, "reference", None)
    reference = batch["reference"] if live is None else jax.lax.stop_gradient(reply_scores(live, batch))
    scores, lengths, weights = reply_scores(model, batch), _by_side(batch["replies"], batch), batch["weights"]
    gains = (scores - reference) / (jnp.maximum(lengths, 1) if loss == "ipo" else 1)
    gap = gains[..., 0] - gains[..., 1]
    if loss == "ipo":
        losses = (gap - 1 / (2 * beta)) ** 2
    else:
        losses = jax.nn.relu(1 - beta * gap) if loss == "hinge" else -jax.nn.log_sigmoid(beta * gap)
    return Loss(
        (weights * losses).sum(), weights.sum(), _metrics(beta * (scores - reference), scores, lengths, weights)
    )


def _chosen_tokens(batch: Batch) -> jax.Array:
    return (batch["weights"] * _by_side(jnp.ones_like(batch["segments"]), batch)[..., 0]).sum()


def orpo(model: LanguageModel, batch: Batch, *, beta: float = 0.1, definition: str = "trl") -> Loss:
    """The chosen text's loss, and `beta` times that of its odds against the rejected. A reward is `beta` times a
    reply's mean log-probability.

    For `trl` the first is the mean over all the chosen tokens of the batch, prompts too. For `nxd` it is the mean over
    each chosen reply, and then over the pairs.
    """
    _check(beta, "definition", definition, ("trl", "nxd"))
    model.eval()
    nats, lengths, weights = _nats(model, batch), _by_side(batch["replies"], batch), batch["weights"]
    scores = -_by_side(nats * batch["replies"], batch)
    means = scores / jnp.maximum(lengths, 1)
    odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, _MOST_CERTAIN)))
    penalty = -beta * (weights * jax.nn.log_sigmoid(odds[..., 0] - odds[..., 1])).sum()
    metrics, pairs = _metrics(beta * means, scores, lengths, weights), weights.sum()
    if definition == "nxd":
        return Loss(penalty - (weights * means[..., 0]).sum(), pairs, metrics)
    chosen, tokens = (weights * _by_side(nats, batch)[..., 0]).sum(), _chosen_tokens(batch)
    # Its two terms have different divisors. A pair of vectors is the mean of its ratios, hence the 2.
    metrics["loss"] = 2 * jnp.stack([chosen, penalty]), jnp.stack([tokens, pairs])
    share = batch["pairs_per_token"][0] if "pairs_per_token" in batch else pairs / jnp.maximum(tokens, 1)
    return Loss(chosen * share + penalty, pairs, metrics)


def _with_pairs_per_token(batch: Batch) -> Batch:
    share = batch["weights"].sum() / jnp.maximum(_chosen_tokens(batch), 1)
    return {**batch, "pairs_per_token": jnp.full(len(batch["weights"]), share)}


orpo.before_splitting = _with_pairs_per_token  # type: ignore[attr-defined]
