"""A model without its weights: what turns plain dictionaries of arrays into a module, and back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape, lookup
from maxtrn.config.schema import ModelConfig
from maxtrn.errors import InputError
from maxtrn.layers.auxiliary import Statistics, UpdateRule
from maxtrn.layers.linear import axes_of
from maxtrn.models.base import LanguageModel
from maxtrn.parallel.layout import Layout
from maxtrn.registry import MODELS

Arrays = dict[str, jax.Array]  # By dotted name, as in "layers.block.mlp.up.kernel".


@dataclasses.dataclass(frozen=True)
class ParameterInfo:
    """What is known of a parameter before it exists."""

    shape: tuple[int, ...]
    dtype: Any
    axes: tuple[str | None, ...]

    @property
    def is_matrix(self) -> bool:
        """Whether each layer's part has two axes or more, unlike a norm's scale or a bias."""
        return sum(axis != "layers" for axis in self.axes) >= 2


class ModelDef:
    """The structure of the NNX module that `build(rngs)` makes. Nothing is allocated."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        if nnx.to_flat_state(nnx.state(module, nnx.BatchStat)):
            raise InputError(
                f"{type(module).__name__} keeps batch statistics, which would change with the mesh and the "
                "micro-batch. Use LayerNorm or RMSNorm."
            )
        self.module_type: Any = type(module)
        self._update_rules: dict[str, UpdateRule] = {}
        for path, node in nnx.iter_graph(module):
            if isinstance(node, nnx.Variable) and "update_rule" in node.get_metadata():
                # `record_statistic` has only the variable, so the variable carries its own name.
                node.set_metadata(array_name=_name(path))
                self._update_rules[_name(path)] = node.get_metadata()["update_rule"]
        self._graph, params, self._rng_state, frozen = _split(module)
        self._paths = {_name(path): path for state in (params, frozen) for path, _ in nnx.to_flat_state(state)}
        self.params, self.frozen = _describe(params), _describe(frozen)

    @classmethod
    def from_config(cls, config: ModelConfig) -> "ModelDef":
        """The registered model that `config` names. Its sizes must all be filled in."""
        family, _ = lookup(config.name)
        build = MODELS.bind(family, config.options, "model.options")
        model = cls(lambda rngs: build(Shape(**vars(config)), rngs=rngs))
        if not issubclass(model.module_type, LanguageModel):
            raise InputError(f"The model {family!r} must be a subclass of maxtrn.LanguageModel.")
        return model

    @property
    def parameter_count(self) -> int:
        return count(self.params)

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        """FLOPs to train on one token."""
        return self.module_type.flops_per_token(shape, self.parameter_count, seq_len)

    def owner(self, module: nnx.Module, name: str) -> Any:
        """The layer of `module` that has the array `name`."""
        for key in self._paths[name][:-1]:
            module = getattr(module, key) if isinstance(key, str) and hasattr(module, key) else module[key]  # type: ignore[index]
        return module

    def is_head(self, name: str) -> bool:
        """Whether the array `name` serves one task only, so that a model may start without it."""
        return name.partition(".")[0] in self.module_type.heads

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        """New trainable parameters, and the module's other variables, which training leaves alone."""
        _, params, _, frozen = _split(self._build(nnx.Rngs(key)))
        return _arrays(params), _arrays(frozen)

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Any:
        """The module with these weights: in training mode with `key` for its dropout, else in evaluation mode."""
        values = {self._paths[name]: array for name, array in {**params, **frozen}.items()}
        for index, (path, variable) in enumerate(nnx.to_flat_state(self._rng_state)):
            like = variable.get_value()
            if isinstance(variable, nnx.RngKey):
                stream = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
                values[path] = jax.random.split(stream, like.shape) if like.shape else stream
            else:
                values[path] = jnp.zeros(like.shape, like.dtype)
        module = nnx.merge(self._graph, nnx.from_flat_state(values))
        if key is None:
            module.eval()
            # A reference model runs inside the training step, and must add nothing to the trained model's statistics.
            for _, node in nnx.iter_graph(module):
                if isinstance(node, nnx.Variable) and "update_rule" in node.get_metadata():
                    node.set_metadata(array_name=None)
        else:
            module.train()
        return module

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        """Returns `frozen` after each `running_state` in it has been updated by its own rule. Call it once a step.

        `statistics` are those of `collecting_statistics`, summed over all the step's micro-batches and replicas.
        """
        updated = dict(frozen)
        for name, statistic in statistics.items():
            update = self._update_rules[name]
            if self.frozen[name].axes[:1] == ("layers",):
                update = jax.vmap(update)
            updated[name] = update(frozen[name], statistic).astype(frozen[name].dtype)
        return updated

    def abstract(self, layout: Layout, dtype: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `init` returns, as shapes with their shardings on `layout`, and the parameters in `dtype` if given."""

        def structs(group: dict[str, ParameterInfo], dtype: Any) -> dict[str, Any]:
            shardings = {name: layout.parameter_sharding(name, info.shape, info.axes) for name, info in group.items()}
            return {
                name: jax.ShapeDtypeStruct(info.shape, dtype or info.dtype, sharding=shardings[name])
                for name, info in group.items()
            }

        return structs(self.params, dtype), structs(self.frozen, None)


def count(arrays: dict[str, ParameterInfo]) -> int:
    return sum(math.prod(info.shape) for info in arrays.values())


def _split(module: nnx.Module) -> Any:
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _variables(state: nnx.State) -> dict[str, nnx.Variable]:
    # A bare array on a module is a leaf too; it is kept as a frozen variable.
    return {
        _name(path): leaf if isinstance(leaf, nnx.Variable) else nnx.Variable(leaf)
        for path, leaf in nnx.to_flat_state(state)
    }


def _arrays(state: nnx.State) -> Arrays:
    return {name: variable.get_value() for name, variable in _variables(state).items()}


def _describe(state: nnx.State) -> dict[str, ParameterInfo]:
    return {
        name: ParameterInfo(variable.get_value().shape, variable.get_value().dtype, axes_of(variable))
        for name, variable in _variables(state).items()
    }
