"""A recipe with a loss of its own on pairs of replies: simple preference optimisation (SimPO; Meng et al., 2024).

    maxtrn train examples/simpo.py data.train=YOUR_PAIRS
    maxtrn eval runs/simpo --import examples/simpo.py --data OTHER_PAIRS
    maxtrn convert runs/simpo my_model

It aligns the same model as `configs/dpo.py`, and reads the same files. It needs no reference model.
"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import maxtrn
from maxtrn.configs import dpo
from maxtrn.objectives.pairs import reply_lengths, reply_scores


@maxtrn.register_objective("simpo", data="pairs")
def simpo(
    model: maxtrn.LanguageModel, batch: dict[str, jax.Array], *, beta: float = 2.0, gamma: float = 0.5
) -> maxtrn.Loss:
    """Ask the chosen reply's reward to beat the rejected one's by `gamma`.

    A reply's reward is `beta` times the mean log-probability of its tokens.
    """
    model.eval()  # Dropout would add noise to the difference between two replies.
    # These are [rows, pairs, 2]. A place that holds no pair has the length 0, and the weight 0.
    rewards = beta * reply_scores(model, batch) / jnp.maximum(reply_lengths(batch), 1)
    margins = rewards[..., 0] - rewards[..., 1]
    losses = -jax.nn.log_sigmoid(margins - gamma)

    # An objective returns sums. The step divides them by the weight once, after it has seen the whole batch.
    weights = batch["weights"]
    metrics = {"margin": (weights * margins).sum(), "accuracy": (weights * (margins > 0)).sum()}
    return maxtrn.Loss(total=(weights * losses).sum(), weight=weights.sum(), metrics=metrics)


def get_config() -> ConfigDict:
    config = dpo.get_config()
    config.run.dir = "runs/simpo"
    config.train.objective = "simpo"
    return config
