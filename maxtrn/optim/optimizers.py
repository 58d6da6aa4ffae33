"""Update rules. Each takes the config, this step's rate (a traced scalar) and the parameters' descriptions."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtrn.config.schema import OptimizerConfig
from maxtrn.models.definition import ParameterInfo
from maxtrn.optim.averaging import averaging
from maxtrn.optim.orthogonal import orthogonalised
from maxtrn.registry import OPTIMIZERS

Parameters = Mapping[str, ParameterInfo]


def make_optimizer(config: OptimizerConfig, params: Parameters) -> optax.GradientTransformationExtraArgs:
    """The configured rule, whose `update` takes `learning_rate` as a keyword."""
    rule = OPTIMIZERS.bind(config.name, config.options, "optimizer.options")

    def update(grads: Any, state: Any, weights: Any = None, *, learning_rate: Any) -> Any:
        return rule(config, learning_rate, params).update(grads, state, weights)

    plain = optax.GradientTransformationExtraArgs(rule(config, config.lr, params).init, update)
    return optax.chain(plain, averaging(config.average)) if config.average else plain


def group_of(name: str, info: ParameterInfo) -> str:
    """`vector`, `head`, `embedding` or `matrix`."""
    if not info.is_matrix:
        return "vector"
    # Flax's own table is named `embedding` and has no logical axes.
    if "vocab" in info.axes or name.endswith("embedding"):
        return "head" if name.partition(".")[0] in ("head", "classifier") else "embedding"
    return "matrix"


def _descend(
    direction: optax.GradientTransformation, config: OptimizerConfig, learning_rate: Any, params: Parameters
) -> optax.GradientTransformation:
    """A step along `direction` at each group's rate, with decoupled decay of the matrices at the plain one."""
    scales = {"embedding": config.embedding_lr_scale, "head": config.head_lr_scale, "vector": config.vector_lr_scale}

    def scaled(grads: Any, state: Any, weights: Any = None) -> Any:
        updates, state = direction.update(grads, state, weights)
        return {name: scales.get(group_of(name, params[name]), 1) * one for name, one in updates.items()}, state  # type: ignore[union-attr]

    decay = optax.add_decayed_weights(config.weight_decay, {name: info.is_matrix for name, info in params.items()})
    return optax.chain(
        optax.GradientTransformation(direction.init, scaled), decay, optax.scale_by_learning_rate(learning_rate)
    )


def adamw(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return _descend(optax.scale_by_adam(config.beta1, config.beta2, config.eps), config, learning_rate, params)


def sgd(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    return _descend(optax.trace(config.momentum), config, learning_rate, params)


def muon(config: OptimizerConfig, learning_rate: Any, params: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, each layer's by itself, and AdamW for tables and vectors.

    The orthogonalised update is scaled to AdamW's usual size, so that one rate suits both.
    """

    beta = config.momentum

    def orthogonalise(updates: Any, _: Any) -> Any:
        own = orthogonalised({name: update for name, update in updates.items() if rules[name] == "muon"}, params)
        return updates | {name: update * 0.2 * max(update.shape[-2:]) ** 0.5 for name, update in own.items()}

    def normalised_momentum(grads: Any, state: Any, _: Any = None) -> Any:
        """Nesterov's, with each matrix divided by its norm."""
        count, mean = state.count + 1, optax.tree.update_moment(grads, state.mu, beta, 1)
        ahead = optax.tree.update_moment(
            optax.tree.bias_correction(grads, beta, count), optax.tree.bias_correction(mean, beta, count + 1), beta, 1
        )
        units = jax.tree.map(lambda x: x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8), ahead)
        return units, state._replace(count=count, mu=mean)

    # The state is optax's. Its update would merge the axes of layers and experts, and so move experts among devices.
    momentum = optax.GradientTransformation(optax.contrib.scale_by_muon().init, normalised_momentum)
    rules = {name: "muon" if group_of(name, info) == "matrix" else "adam" for name, info in params.items()}
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    hidden = optax.chain(momentum, optax.stateless(orthogonalise))
    return _descend(optax.partition({"muon": hidden, "adam": adam}, rules), config, learning_rate, params)
