"""LoRA: a model whose own weights are frozen, with low-rank adapters beside some of its matrices."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtrn.config.presets import Shape
from maxtrn.config.schema import LoraConfig
from maxtrn.errors import InputError, listing, suggest
from maxtrn.layers.auxiliary import Statistics
from maxtrn.layers.linear import Adapter, Linear, parameter
from maxtrn.models.definition import Arrays, ModelDef, ParameterInfo, count
from maxtrn.models.mapping import Weight

_OTHER_NAMES = {"qkv_proj": ("query", "key", "value"), "gate_up_proj": ("gate", "up")}  # As NxD fuses them.


class Target(NamedTuple):
    """The names of a matrix's two factors, `[..., inputs, rank]` and `[..., rank, outputs]`.

    Matrices that Transformers keeps as one tensor share the first, as they do in PEFT.
    """

    a: str
    b: str


def is_table(name: str) -> bool:
    """Whether the matrix `name` is `[outputs, inputs]`."""
    return name.endswith(".table")


def is_factor(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def their_weights(model: ModelDef, shape: Shape) -> dict[str, Weight]:
    form = vars(model.module_type.exported_as(shape)).get("hugging_face")
    return {weight.ours: weight for weight in form.weights(shape) if weight.ours in model.params} if form else {}


def stem(name: str) -> str:
    return name.removesuffix(".kernel").removesuffix(".table")


def find_targets(model: ModelDef, shape: Shape, names: Sequence[str]) -> dict[str, Target]:
    """The matrices that `names`, the value of `lora.targets`, stand for."""
    theirs, params = their_weights(model, shape), model.params
    spellings = {
        name: [stem(name), *([theirs[name].theirs.removesuffix(".weight")] if name in theirs else [])]
        for name, info in params.items()
        if info.is_matrix and (name.endswith((".kernel", ".router")) or name == "head.table" or "experts" in info.axes)
    }
    linear = [name for name in spellings if name.endswith(".kernel")]
    usual = [name for name in linear if "layers" in params[name].axes] or linear
    chosen: set[str] = set()
    for given in [part.strip() for name in names for part in name.split(",")] or ["all-linear"]:
        ends = tuple(f".{end}" for end in _OTHER_NAMES.get(given, (given,)))
        found = [name for name, spelt in spellings.items() if any(f".{one}".endswith(ends) for one in spelt)]
        if not (found := usual if given == "all-linear" else found):
            known = sorted({one.rpartition(".")[2] for spelt in spellings.values() for one in spelt})
            tied = " Its output head is tied to the embedding." * (given.endswith("head") and shape.tie_embeddings)
            raise InputError(f"lora.targets: this model has no linear layer {given!r}.{tied} {suggest(given, known)}")
        chosen |= set(found)
    firsts: dict[str, str] = {}
    return {
        name: Target(
            firsts.setdefault(theirs[name].theirs if name in theirs else name, f"{stem(name)}.lora_a"),
            f"{stem(name)}.lora_b",
        )
        for name in sorted(chosen)
    }


def factors(model: ModelDef, targets: Mapping[str, Target], rank: int) -> dict[str, ParameterInfo]:
    found = {}
    for name, target in targets.items():
        info = model.params[name]
        sides = list(zip(info.shape[-2:], info.axes[-2:], strict=True))[:: -1 if is_table(name) else 1]
        for factor, own in ((target.a, (sides[0], (rank, None))), (target.b, ((rank, None), sides[1]))):
            sizes, axes = zip(*own, strict=True)
            found[factor] = ParameterInfo((*info.shape[:-2], *sizes), info.dtype, (*info.axes[:-2], *axes))
    return found


class LoraDef(ModelDef):
    """`base` with adapters. Only they, and a classifier, are trained. Frozen matrices are kept in `dtype`."""

    def __init__(self, base: ModelDef, shape: Shape, config: LoraConfig, dtype: Any = jnp.float32) -> None:
        self.base, self.module_type, self._config = base, base.module_type, config
        self.targets = find_targets(base, shape, config.targets)
        self.factors = factors(base, self.targets, config.rank)
        self.params = self.factors | {name: info for name, info in base.params.items() if name.startswith("classifier")}
        self.frozen = base.frozen | {
            name: dataclasses.replace(info, dtype=dtype) if info.is_matrix else info
            for name, info in base.params.items()
            if name not in self.params
        }

    @property
    def parameter_count(self) -> int:
        return self.base.parameter_count + count(self.factors)

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        # A frozen matrix takes two products of the three. Attention, which has no weights, takes all of its own.
        whole = self.base.flops_per_token(shape, seq_len)
        return whole - self.base.flops_per_token(shape, 0) / 3 + 6.0 * count(self.factors)

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        arrays = operator.or_(*self.base.init(key))
        firsts = {target.a for target in self.targets.values()}
        for index, (name, info) in enumerate(self.factors.items()):
            # As in PEFT. The second factor is 0, so the model starts as its base.
            bound = info.shape[-2] ** -0.5 * (name in firsts)
            arrays[name] = jax.random.uniform(
                jax.random.fold_in(key, 2**30 + index), info.shape, info.dtype, -bound, bound
            )
        return {name: arrays[name] for name in self.params}, {name: arrays[name] for name in self.frozen}

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        # Only the adapters are saved and exported, so all of the base must stay as it is.
        return frozen

    def bind_base(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Any:
        """The module without its adapters."""
        return self.base.bind({name: x for name, x in params.items() if name not in self.factors}, frozen, key)

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Any:
        module, config, places = self.bind_base(params, frozen, key), self._config, list(self.factors)
        for name, target in self.targets.items():
            layer, (a, b) = self.base.owner(module, name), (params[factor] for factor in target)
            if isinstance(layer, Linear):
                keys = None
                if key is not None and config.dropout:
                    keys = jax.random.split(jax.random.fold_in(key, 2**30 + places.index(target.a)), a.shape[:-2])
                pair = (parameter(params[factor], self.factors[factor].axes) for factor in target)
                layer.adapter = Adapter(*pair, config.scale, config.dropout, keys)  # type: ignore[call-arg, arg-type]
            elif config.dropout:
                raise InputError(f"{listing([stem(name)])} takes no lora.dropout. Set it to 0, or change lora.targets.")
            else:
                # Experts, the head and Flax's own layers multiply for themselves, so they are given the sum.
                variable = getattr(layer, name.rpartition(".")[2])
                variable.set_value(variable.get_value() + change(name, a, b, config.scale, jnp))
        return module


def change(name: str, a: Any, b: Any, scale: float, library: Any) -> Any:
    """What the factors add to the matrix `name`."""
    a, b = a.astype(library.float32) * scale, b.astype(library.float32)
    options = {"precision": "highest"} if library is jnp else {}
    return library.matmul(a, b, **options).swapaxes(-1, -2 if is_table(name) else -1)
