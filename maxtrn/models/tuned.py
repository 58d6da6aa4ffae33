"""The model that a run trains: a registered one, with any adapters, and with any reference beside it."""

from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config
from maxtrn.layers.auxiliary import Statistics
from maxtrn.logs import log
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.lora import LoraDef
from maxtrn.parallel.layout import Layout

REFERENCE = "reference."  # Begins the names of the frozen copies.


class WithReference(ModelDef):
    """`policy`, whose module has `reference`: itself as it started or, with `is_base`, without its adapters."""

    def __init__(self, policy: Any, is_base: bool = False) -> None:
        self.policy, self.module_type, self.params = policy, policy.module_type, policy.params
        self._copies = {} if is_base else {REFERENCE + name: name for name in policy.params}
        self.frozen = policy.frozen | {copy: policy.params[name] for copy, name in self._copies.items()}

    @property
    def parameter_count(self) -> int:
        return self.policy.parameter_count

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        forward = self.module_type.flops_per_token(shape, self.parameter_count, seq_len) / 3
        return self.policy.flops_per_token(shape, seq_len) + forward

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        params, frozen = self.policy.init(key)
        return params, frozen | {copy: params[name] for copy, name in self._copies.items()}

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        return self.policy.updated_state(frozen, statistics)

    def abstract(self, layout: Layout, dtype: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        params, frozen = self.policy.abstract(layout, dtype)
        return params, frozen | {copy: params[name] for copy, name in self._copies.items()}

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Any:
        shared, copies = {name: frozen[name] for name in self.policy.frozen}, self._copies
        module = self.policy.bind(params, shared, key)
        started = {name: frozen[copy] for copy, name in copies.items()}
        module.reference = self.policy.bind(started, shared) if copies else self.policy.bind_base(params, shared)
        return module


class BesideReference(ModelDef):
    """`policy`, whose module has another model as its `reference`. It is for scoring, and cannot be initialised.

    The reference's arrays travel among the frozen ones, with `REFERENCE` before their names.
    """

    def __init__(self, policy: ModelDef, reference: ModelDef) -> None:
        self.policy = policy
        self.reference = reference
        self.module_type = policy.module_type
        self.params = policy.params
        theirs = reference.params | reference.frozen
        self.frozen = policy.frozen | {REFERENCE + name: info for name, info in theirs.items()}

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Any:
        module = self.policy.bind(params, {name: frozen[name] for name in self.policy.frozen}, key)
        groups = self.reference.params, self.reference.frozen
        theirs = [{name: frozen[REFERENCE + name] for name in group} for group in groups]
        module.reference = self.reference.bind(theirs[0], theirs[1])
        return module


def model_to_train(config: Config, precision: str) -> ModelDef:
    """`config`'s sizes must all be filled in, and `precision` is what `lora.base_precision=auto` follows."""
    model, lora, train = ModelDef.from_config(config.model), config.lora, config.train
    if lora.rank:
        is_wide = (precision if lora.base_precision == "auto" else lora.base_precision) == "fp32"
        model = LoraDef(model, Shape(**vars(config.model)), lora, jnp.float32 if is_wide else jnp.bfloat16)
    elif idle := [f"lora.{key}" for key in ("alpha", "targets", "dropout", "rslora") if getattr(lora, key)]:
        log.warning(f"lora.rank is 0, so all the weights are trained, whatever {', '.join(idle)}. Set it for adapters.")
    if train.needs.reference and train.reference != "precomputed":
        model = WithReference(model, train.reference == "base")
    return model
