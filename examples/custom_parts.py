"""A recipe that brings its own model, data source, objective, optimizer and schedule.

To try it:
    maxtrn train examples/custom_parts.py
    maxtrn generate runs/custom --import examples/custom_parts.py --prompt abc --temperature 0
"""

import string
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax
from flax import nnx
from ml_collections import ConfigDict

import maxtrn
from maxtrn.config.presets import Shape
from maxtrn.config.schema import OptimizerConfig
from maxtrn.layers import Embedding


@maxtrn.register_model("bigram")
class Bigram(maxtrn.LanguageModel):
    """Predicts each token from the one before. Any Flax NNX layer can be mixed with maxtrn's."""

    def __init__(self, shape: Shape, *, rngs: nnx.Rngs, dropout: float = 0.0) -> None:
        self.embedding = Embedding(shape.vocab_size, shape.width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = Embedding(shape.vocab_size, shape.width, rngs=rngs)

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        return self.head.logits(self.dropout(self.embedding(tokens)))


@maxtrn.register_source("alphabets")
def alphabets(count: int) -> Iterator[str]:
    for index in range(count):
        yield string.ascii_lowercase[index % 3 :]


@maxtrn.register_objective("lm_with_z_loss")
def lm_with_z_loss(model: maxtrn.LanguageModel, batch: dict[str, jax.Array], *, z_weight: float) -> maxtrn.Loss:
    logits, weights = model(batch["tokens"], batch["positions"], batch["segments"]), batch["weights"]
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    z = jax.nn.logsumexp(logits, axis=-1) ** 2
    # Sums, not means: the step divides once, after accumulation.
    return maxtrn.Loss((weights * (nats + z_weight * z)).sum(), weights.sum(), {"z": (weights * z).sum()})


@maxtrn.register_optimizer("lion")
def lion(config: OptimizerConfig, learning_rate: Any, params: Mapping[str, Any]) -> optax.GradientTransformation:
    return optax.lion(learning_rate, weight_decay=config.weight_decay)


@maxtrn.register_schedule("drop")
def drop(config: OptimizerConfig, progress: float, *, at: float) -> float:
    return 1.0 if progress < at else config.min_lr_ratio


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/custom"
    config.model.name, config.model.width, config.model.options = "bigram", 32, {"dropout": 0.1}
    config.data.train, config.data.options, config.data.seq_len = "alphabets", {"count": 200}, 32
    config.train.objective, config.train.options, config.train.steps = "lm_with_z_loss", {"z_weight": 1e-4}, 60
    config.optimizer.name, config.optimizer.lr, config.optimizer.warmup_steps = "lion", 0.02, 0
    config.optimizer.schedule, config.optimizer.schedule_options = "drop", {"at": 0.8}
    return config
