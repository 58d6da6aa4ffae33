"""Update rules. Each takes the config, this step's rate (a traced scalar) and the parameters' descriptions."""

from collections.abc import Mapping
from typing import Any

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


def _decayed(params: Parameters) -> dict[str, bool]:
    return {name: info.is_matrix for name, info in params.items()}


def adamw(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate, config.beta1, config.beta2, config.eps, weight_decay=config.weight_decay, mask=_decayed(params)
    )


def sgd(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(config.momentum),
        optax.add_decayed_weights(config.weight_decay, _decayed(params)),
        optax.scale_by_learning_rate(learning_rate),
    )


def muon(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, each layer's by itself, and AdamW for tables and vectors.

    The orthogonalised update is scaled to AdamW's usual size, so that one rate suits both.
    """
    # Left to itself optax takes the 2-D arrays, which here are the tables and the stacked norms.
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    hidden = {
        name: last_two if info.is_matrix and "vocab" not in info.axes and not name.endswith("embedding") else None
        for name, info in params.items()
    }
    return optax.chain(
        optax.contrib.muon(
            learning_rate,
            beta=config.momentum,
            eps=config.eps,
            adam_b1=config.beta1,
            adam_b2=config.beta2,
            muon_weight_dimension_numbers=hidden,
            consistent_rms=0.2,
        ),
        # After the rate has been applied, hence its sign; optax's own decay has no mask for Adam's part.
        optax.add_decayed_weights(-learning_rate * config.weight_decay, _decayed(params)),
    )
