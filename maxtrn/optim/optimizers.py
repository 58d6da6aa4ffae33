"""Update rules. Each takes the config, this step's rate (a traced scalar) and the parameters' descriptions."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from maxtrn.config.schema import OptimizerConfig
from maxtrn.models.definition import ParameterInfo
from maxtrn.registry import OPTIMIZERS

Parameters = Mapping[str, ParameterInfo]


def make_optimizer(config: OptimizerConfig, params: Parameters) -> optax.GradientTransformationExtraArgs:
    """The configured rule, whose `update` takes `learning_rate` as a keyword."""
    rule = OPTIMIZERS.bind(config.name, config.options, "optimizer.options")

    def update(grads: Any, state: Any, weights: Any = None, *, learning_rate: Any) -> Any:
        return rule(config, learning_rate, params).update(grads, state, weights)

    return optax.GradientTransformationExtraArgs(rule(config, config.lr, params).init, update)


def _descend(
    direction: optax.GradientTransformation, config: OptimizerConfig, learning_rate: Any, params: Parameters
) -> optax.GradientTransformation:
    """A step along `direction`, with decoupled decay of the matrices."""
    decay = optax.add_decayed_weights(config.weight_decay, {name: info.is_matrix for name, info in params.items()})
    return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))


def adamw(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return _descend(optax.scale_by_adam(config.beta1, config.beta2, config.eps), config, learning_rate, params)


def sgd(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return _descend(optax.trace(config.momentum), config, learning_rate, params)


def muon(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, each layer's by itself, and AdamW for tables and vectors.

    The orthogonalised update is scaled to AdamW's usual size, so that one rate suits both.
    """
    # Left to itself optax takes the 2-D arrays, which here are the tables and the stacked norms.
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    hidden = optax.chain(
        optax.contrib.scale_by_muon(
            beta=config.momentum, weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: last_two, tree)
        ),
        optax.stateless_with_tree_map(lambda update, _: update * 0.2 * max(update.shape[-2:]) ** 0.5),
    )
    # Flax's own table is named `embedding` and has no logical axes.
    rules = {
        name: "muon" if info.is_matrix and "vocab" not in info.axes and not name.endswith("embedding") else "adam"
        for name, info in params.items()
    }
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    return _descend(optax.partition({"muon": hidden, "adam": adam}, rules), config, learning_rate, params)
