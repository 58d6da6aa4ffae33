"""The model that a run trains: a registered model, with any adapters, frozen parts, reference or teacher."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxtrn.config.job_defaults import selection_bias_rate
from maxtrn.config.model.teacher import Teacher
from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config
from maxtrn.layers.auxiliary import Statistics
from maxtrn.models.definition import AbstractArrays, Arrays, ModelDef, Module
from maxtrn.models.freezing import PartlyFrozen
from maxtrn.models.lora import LoraDef
from maxtrn.models.teacher import WithTeacher
from maxtrn.parallel.layout import Layout
from maxtrn.registry import Rows

REFERENCE = "reference."  # The prefix of the names that a reference model's arrays have among the frozen ones.


class WithReference(ModelDef):
    """A model whose module has a frozen copy of itself as its attribute `reference`.

    Args:
        policy: The model that is trained.
        is_base: Whether the reference is the policy without its adapters, which needs no copy of any array.
            Otherwise it is the policy as it was when the run started.
        extra_passes: The forward passes that a step makes without a gradient. The reference's is one.
    """

    def __init__(self, policy: ModelDef, is_base: bool = False, extra_passes: int = 1) -> None:
        self._extra_passes = extra_passes
        self.policy = policy
        self.module_type = policy.module_type
        self.params = policy.params
        self._is_base = is_base
        self._copied = [] if is_base else list(policy.params)
        self.frozen = policy.frozen | {REFERENCE + name: policy.params[name] for name in self._copied}

    @property
    def parameter_count(self) -> int:
        return self.policy.parameter_count

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        forward_pass = self.module_type.flops_per_token(shape, self.parameter_count, seq_len) / 3
        return self.policy.flops_per_token(shape, seq_len) + self._extra_passes * forward_pass

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        params, frozen = self.policy.init(key)
        return params, frozen | {REFERENCE + name: params[name] for name in self._copied}

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        # The reference shares the policy's other variables, and must not change during the run.
        return frozen

    def abstract(self, layout: Layout, dtype: DTypeLike | None = None) -> tuple[AbstractArrays, AbstractArrays]:
        params, frozen = self.policy.abstract(layout, dtype)
        return params, frozen | {REFERENCE + name: params[name] for name in self._copied}

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Module:
        shared = {name: frozen[name] for name in self.policy.frozen}
        module = self.policy.bind(params, shared, key)
        if self._is_base:
            assert isinstance(self.policy, LoraDef | PartlyFrozen), "Only a model with adapters has a base."
            module.reference = self.policy.bind_base(params, shared)
        else:
            module.reference = self.policy.bind({name: frozen[REFERENCE + name] for name in self._copied}, shared)
        return module


class BesideReference(ModelDef):
    """A model whose module has another model as its attribute `reference`. It is for scoring, and has no `init`.

    The reference's arrays are passed among the frozen ones, with `REFERENCE` before their names.
    """

    def __init__(self, policy: ModelDef, reference: ModelDef) -> None:
        self.policy = policy
        self.reference = reference
        self.module_type = policy.module_type
        self.params = policy.params
        reference_arrays = reference.params | reference.frozen
        self.frozen = policy.frozen | {REFERENCE + name: info for name, info in reference_arrays.items()}

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Module:
        module = self.policy.bind(params, {name: frozen[name] for name in self.policy.frozen}, key)
        reference_params = {name: frozen[REFERENCE + name] for name in self.reference.params}
        reference_frozen = {name: frozen[REFERENCE + name] for name in self.reference.frozen}
        module.reference = self.reference.bind(reference_params, reference_frozen)
        return module


def model_to_train(config: Config, precision: str) -> ModelDef:
    """Returns the model of `config`, all of whose sizes must be filled in.

    `precision` is the run's, which a teacher's matrices and `lora.base_precision=auto` follow.
    """
    sizes = dataclasses.replace(config.model, selection_bias_rate=selection_bias_rate(config))
    if config.train.needs.rows is Rows.PROMPTS:
        # The gradient of rewards is weak, and is often zero. The router's own losses would outweigh it.
        sizes = dataclasses.replace(sizes, balance_weight=0.0, router_z_weight=0.0)
    model = ModelDef.from_config(sizes)
    lora = config.lora
    if lora.rank:
        base_precision = precision if lora.base_precision in ("auto", "nf4") else lora.base_precision
        base_dtype = jnp.float32 if base_precision == "fp32" else jnp.bfloat16
        model = LoraDef(model, Shape(**vars(config.model)), lora, base_dtype)
    if config.train.freeze:
        model = PartlyFrozen(model, Shape(**vars(config.model)), config.train.freeze)
    if config.has_reference and config.train.reference != "precomputed":
        extra_passes = 3 if config.train.needs.rows is Rows.FEEDBACK else 1  # Both models score mismatched texts too.
        model = WithReference(model, config.train.reference == "base", extra_passes)
    if config.train.needs.teacher:
        vocab_size = config.model.vocab_size or 0
        # A teacher that only the job's own machines can open is planned and checked as if it had the student's shape.
        teacher = config.teacher or Teacher(config.model, vocab_size)
        model = WithTeacher(model, vocab_size, teacher, jnp.float32 if precision == "fp32" else jnp.bfloat16)
    return model
