"""The built-in optimizers.

Each one, like a user's own, is a function `(config, learning_rate, params)` that returns an optax transformation.
`learning_rate` is this step's rate, as a traced scalar, and `params` describes each parameter by its name.
"""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from maxtrn.config.schema import OptimizerConfig
from maxtrn.layers.ngrams import is_ngram_table
from maxtrn.models.definition import Arrays, ParameterInfo
from maxtrn.optim.averaging import averaging
from maxtrn.optim.orthogonal import orthogonalised
from maxtrn.optim.sparse import Optimizer, WithSparseTables, without
from maxtrn.registry import OPTIMIZERS

Parameters = Mapping[str, ParameterInfo]
Group = Literal["vector", "head", "embedding", "matrix"]


def make_optimizer(config: OptimizerConfig, params: Parameters) -> Optimizer:
    """Build the configured optimizer. Its `update` takes the step's rate as the keyword `learning_rate`."""
    tables = tuple(filter(is_ngram_table, params)) if config.ngram_lr else ()
    dense = _for_whole_arrays(config, without(params, tables))
    return WithSparseTables(dense, tables, config.ngram_lr or 0) if tables else dense


def _for_whole_arrays(config: OptimizerConfig, params: Parameters) -> optax.GradientTransformationExtraArgs:
    build = OPTIMIZERS.bind(config.name, config.options, "optimizer.options")

    def update(
        grads: optax.Updates, state: optax.OptState, weights: optax.Params | None = None, *, learning_rate: ArrayLike
    ) -> tuple[optax.Updates, optax.OptState]:
        return build(config, learning_rate, params).update(grads, state, weights)

    optimizer = optax.GradientTransformationExtraArgs(build(config, config.lr, params).init, update)  # type: ignore[arg-type]
    return optax.chain(optimizer, averaging(config.average)) if config.average else optimizer


def group_of(name: str, info: ParameterInfo) -> Group:
    """Return the group of a parameter, which decides its learning rate and whether Muon updates it."""
    if not info.is_matrix:
        return "vector"
    # The table of Flax's own `Embed` is named `embedding`, and has no logical axes.
    if "vocab" in info.axes or name.endswith("embedding"):
        return "head" if name.partition(".")[0] in ("head", "classifier") else "embedding"
    return "matrix"


def _descend(
    direction: optax.GradientTransformation, config: OptimizerConfig, learning_rate: ArrayLike, params: Parameters
) -> optax.GradientTransformation:
    """Step along `direction` at each group's rate, and apply decoupled weight decay to matrices at the base rate."""
    scales = {
        "embedding": config.embedding_lr_scale,
        "head": config.head_lr_scale,
        "vector": config.vector_lr_scale,
        "matrix": 1,
    }

    def scale_by_group(
        grads: optax.Updates, state: optax.OptState, weights: optax.Params | None = None
    ) -> tuple[Arrays, optax.OptState]:
        updates, state = direction.update(grads, state, weights)
        return {name: scales[group_of(name, params[name])] * x for name, x in updates.items()}, state  # type: ignore[union-attr]

    is_decayed = {name: info.is_matrix for name, info in params.items()}
    return optax.chain(
        optax.GradientTransformation(direction.init, scale_by_group),  # type: ignore[arg-type]
        optax.add_decayed_weights(config.weight_decay, is_decayed),
        optax.scale_by_learning_rate(learning_rate),
    )


def adamw(config: OptimizerConfig, learning_rate: ArrayLike, params: Parameters) -> optax.GradientTransformation:
    """Adam with decoupled weight decay."""
    return _descend(optax.scale_by_adam(config.beta1, config.beta2, config.eps), config, learning_rate, params)


def sgd(config: OptimizerConfig, learning_rate: ArrayLike, params: Parameters) -> optax.GradientTransformation:
    """Gradient descent with momentum and decoupled weight decay."""
    return _descend(optax.trace(config.momentum), config, learning_rate, params)


def muon(config: OptimizerConfig, learning_rate: ArrayLike, params: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, each layer's separately, and AdamW for tables and vectors.

    The orthogonalised update is scaled to the usual size of AdamW's, so that one learning rate suits both.
    """
    beta = config.momentum
    labels = {name: "muon" if group_of(name, info) == "matrix" else "adam" for name, info in params.items()}

    def normalised_momentum(
        grads: Arrays, state: optax.contrib.MuonState, weights: Arrays | None = None
    ) -> tuple[Arrays, optax.contrib.MuonState]:
        """Compute Nesterov momentum, and divide each matrix by its norm."""
        count = state.count + 1
        momentum = optax.tree.update_moment(grads, state.mu, beta, 1)
        corrected_grads = optax.tree.bias_correction(grads, beta, count)
        corrected_momentum = optax.tree.bias_correction(momentum, beta, count + 1)
        nesterov = optax.tree.update_moment(corrected_grads, corrected_momentum, beta, 1)
        normalised = jax.tree.map(lambda x: x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8), nesterov)
        return normalised, state._replace(count=count, mu=momentum)

    def orthogonalise(updates: Arrays, weights: Arrays | None) -> Arrays:
        matrices = orthogonalised({name: x for name, x in updates.items() if labels[name] == "muon"}, params)
        return updates | {name: x * 0.2 * max(x.shape[-2:]) ** 0.5 for name, x in matrices.items()}

    # The state is that of optax's Muon, but the update is ours. optax's would merge the axes of layers and experts,
    # which moves experts between devices.
    for_matrices = optax.chain(
        optax.GradientTransformation(optax.contrib.scale_by_muon().init, normalised_momentum),  # type: ignore[arg-type]
        optax.stateless(orthogonalise),  # type: ignore[arg-type]
    )
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    return _descend(optax.partition({"muon": for_matrices, "adam": adam}, labels), config, learning_rate, params)
