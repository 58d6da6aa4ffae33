"""LoRA: a model whose own weights are frozen, with trainable low-rank adapters beside some of its matrices."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maxtrn.config.presets import Shape
from maxtrn.config.schema import LoraConfig
from maxtrn.errors import InputError, listing, suggest
from maxtrn.layers import nf4
from maxtrn.layers.auxiliary import Statistics
from maxtrn.layers.linear import Adapter, Linear, parameter
from maxtrn.models.definition import Arrays, ModelDef, Module, ParameterInfo, count
from maxtrn.models.mapping import Architecture, Weight
from maxtrn.models.quantising import CODES, SCALES, parts_of, quantised_matrices

Array = TypeVar("Array", jax.Array, np.ndarray)
# The names that NxD gives to its fused matrices, which `lora.targets` takes too.
_FUSED_NAMES = {"qkv_proj": ("query", "key", "value"), "gate_up_proj": ("gate", "up")}
# Added to a factor's index before that is folded into a key, so that the result differs from the base model's keys.
_KEY_OFFSET = 2**30
NEW_ROWS = ".new_rows"  # After the name of a table, it names the rows of new tokens, which an adapter trains.


class Target(NamedTuple):
    """The names of a matrix's two factors, `[..., inputs, rank]` and `[..., rank, outputs]`.

    Matrices that Transformers keeps as one tensor share the first factor, as they do in PEFT.
    """

    a: str
    b: str


def is_table(name: str) -> bool:
    """Returns whether the matrix `name` is an `Embedding`'s. That is `[outputs, inputs]`, unlike all the others."""
    return name.endswith(".table")


def is_factor(name: str) -> bool:
    """Returns whether the array `name` is one of an adapter's two factors."""
    return name.endswith((".lora_a", ".lora_b"))


def stem(name: str) -> str:
    """Returns the name of the layer that holds the matrix `name`."""
    return name.removesuffix(".kernel").removesuffix(".table")


def vocabulary_arrays(model: ModelDef) -> list[str]:
    """Returns the names of the parameters that have a row for each token."""
    others = ("positions", "token_types", "classifier", "ngrams")  # These are built from the same layer.
    return [name for name, info in model.params.items() if info.axes[:1] == ("vocab",) and not name.startswith(others)]


def new_rows(model: ModelDef, count: int) -> dict[str, ParameterInfo]:
    """Describes the rows of `count` new tokens in each of the model's `vocabulary_arrays`."""
    infos = {name: model.params[name] for name in vocabulary_arrays(model) if count}
    return {
        name + NEW_ROWS: ParameterInfo((count, *info.shape[1:]), info.dtype, (None, *info.axes[1:]))
        for name, info in infos.items()
    }


def their_architecture(model: ModelDef, shape: Shape) -> Architecture | None:
    """Returns how Transformers stores the model, if the family can be written so."""
    # A subclass may compute something else than its base does, so `hugging_face` is not inherited.
    return vars(model.module_type.exported_as(shape)).get("hugging_face")


def their_weights(model: ModelDef, shape: Shape) -> dict[str, Weight]:
    """Returns where each of the model's parameters lies in Transformers' files, if the family can be written so."""
    architecture = their_architecture(model, shape)
    if architecture is None:
        return {}
    return {weight.ours: weight for weight in architecture.weights(shape) if weight.ours in model.params}


def find_targets(model: ModelDef, shape: Shape, names: Sequence[str]) -> dict[str, Target]:
    """Returns the matrices that `names`, the value of `lora.targets`, stand for, each with its factors' names."""
    weights = their_weights(model, shape)
    spellings = {}  # For each matrix that can be adapted: its layer's name here, and in Transformers.
    for name, info in model.params.items():
        if _can_be_adapted(name, info):
            spellings[name] = [stem(name)]
            if name in weights:
                spellings[name].append(weights[name].theirs.removesuffix(".weight"))

    asked_for = [part.strip() for name in names for part in name.split(",")]
    chosen: set[str] = set()
    for target in asked_for or ["all-linear"]:
        matches = _all_linear(model) if target == "all-linear" else _matching(target, spellings)
        if not matches:
            raise _unknown_target(target, spellings, shape)
        chosen.update(matches)

    targets = {}
    first_factors: dict[object, str] = {}  # By the tensor that holds the matrix in Transformers.
    for name in sorted(chosen):
        tensor = weights[name].tensor_key if name in weights else name
        first_factor = first_factors.setdefault(tensor, f"{stem(name)}.lora_a")
        targets[name] = Target(first_factor, f"{stem(name)}.lora_b")
    return targets


def _can_be_adapted(name: str, info: ParameterInfo) -> bool:
    is_in_a_product = name.endswith((".kernel", ".router")) or name == "head.table" or "experts" in info.axes
    return info.is_matrix and is_in_a_product


def _all_linear(model: ModelDef) -> list[str]:
    """Returns the matrices of the linear layers in the model's stack, or of all of them if it has no stack."""
    kernels = [name for name, info in model.params.items() if info.is_matrix and name.endswith(".kernel")]
    return [name for name in kernels if "layers" in model.params[name].axes] or kernels


def _matching(target: str, spellings: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the matrices that have a name whose last dotted parts are `target`."""

    def ending_in(*parts: str) -> list[str]:
        endings = tuple(f".{part}" for part in parts)
        return [matrix for matrix, names in spellings.items() if any(f".{name}".endswith(endings) for name in names)]

    matches = ending_in(target) or ending_in(*_FUSED_NAMES.get(target, ()))
    # A mixer may have a `gate` too, which is no part of the MLP's fused matrix.
    return [matrix for matrix in matches if target != "gate_up_proj" or ".attention." not in matrix]


def _unknown_target(target: str, spellings: Mapping[str, Sequence[str]], shape: Shape) -> InputError:
    message = f"lora.targets: this model has no linear layer {target!r}."
    if target.endswith("head") and shape.tie_embeddings:
        message += " Its output head is tied to the embedding."
    known = sorted({name.rpartition(".")[2] for names in spellings.values() for name in names})
    return InputError(f"{message} {suggest(target, known)}")


def factors(model: ModelDef, targets: Mapping[str, Target], rank: int) -> dict[str, ParameterInfo]:
    """Describes the two factors of each of `targets`. They keep the matrix's leading axes: layers, and experts."""
    infos = {}
    for name, target in targets.items():
        matrix = model.params[name]
        inputs, outputs = (-1, -2) if is_table(name) else (-2, -1)
        leading_shape = matrix.shape[:-2]
        leading_axes = matrix.axes[:-2]
        infos[target.a] = ParameterInfo(
            (*leading_shape, matrix.shape[inputs], rank), matrix.dtype, (*leading_axes, matrix.axes[inputs], None)
        )
        infos[target.b] = ParameterInfo(
            (*leading_shape, rank, matrix.shape[outputs]), matrix.dtype, (*leading_axes, None, matrix.axes[outputs])
        )
    return infos


def change(name: str, a: Array, b: Array, scale: float, library: ModuleType) -> Array:
    """Returns what the factors `a` and `b` add to the matrix `name`, in fp32. `library` is NumPy or `jax.numpy`."""
    options = {"precision": "highest"} if library is jnp else {}
    product = library.matmul(a.astype(library.float32) * scale, b.astype(library.float32), **options)
    return product.swapaxes(-1, -2) if is_table(name) else product


def _to_quantise(model: ModelDef) -> list[str]:
    if names := quantised_matrices(model):
        return names
    raise InputError(
        f"lora.base_precision=nf4 finds nothing to quantise: no Linear or expert has a multiple of {nf4.BLOCK} inputs. "
        "Unset it, or change the model's width."
    )


class LoraDef(ModelDef):
    """A model with adapters. Only they, any classifier and the rows of any new tokens are trained.

    Args:
        base: The model without adapters.
        shape: Its sizes.
        config: The `lora` section of the config.
        dtype: The type in which the frozen matrices are kept, apart from any in NF4.

    Attributes:
        quantised: The names of the matrices that are in NF4. In place of each, `frozen` has its codes and its scales.
    """

    def __init__(self, base: ModelDef, shape: Shape, config: LoraConfig, dtype: DTypeLike = jnp.float32) -> None:
        self.base = base
        self.module_type = base.module_type
        self.targets = find_targets(base, shape, config.targets)
        self.factors = factors(base, self.targets, config.rank)
        self._config = config
        self._new_rows = new_rows(base, config.new_rows)
        self.params = self.factors | self._new_rows
        self.frozen = dict(base.frozen)
        self.quantised = _to_quantise(base) if config.is_quantised else []
        for name, info in base.params.items():
            if name.startswith("classifier"):
                self.params[name] = info
            elif name in self.quantised:
                self.frozen |= parts_of(name, info)
            else:
                self.frozen[name] = dataclasses.replace(info, dtype=info.stored_as(dtype)) if info.is_matrix else info

    @property
    def parameter_count(self) -> int:
        return self.base.parameter_count + count(self.factors)

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        # A frozen matrix needs two of the three products, as it has no gradient. Attention's own products, which are
        # all that a row of no tokens lacks, are needed in full.
        weight_gradients = self.base.flops_per_token(shape, 0) / 3
        return self.base.flops_per_token(shape, seq_len) - weight_gradients + 6.0 * count(self.factors)

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        base_params, base_frozen = self.base.init(key)
        arrays = base_params | base_frozen
        first_factors = {target.a for target in self.targets.values()}
        for index, (name, info) in enumerate(self.factors.items()):
            # As in PEFT, the first factor is uniform and the second is zero, so the model starts out as its base.
            if name in first_factors:
                bound = info.shape[-2] ** -0.5
                factor_key = jax.random.fold_in(key, _KEY_OFFSET + index)
                arrays[name] = jax.random.uniform(factor_key, info.shape, info.dtype, -bound, bound)
            else:
                arrays[name] = jnp.zeros(info.shape, info.dtype)
        first = self._config.first_new_row
        for name in self._new_rows:
            arrays[name] = arrays[name.removesuffix(NEW_ROWS)][first : first + self._config.new_rows]
        for name in self.quantised:
            arrays[name + CODES] = nf4.codes_of(arrays[name], jnp)
            arrays[name + SCALES] = nf4.scales_of(arrays[name], jnp)
        return {name: arrays[name] for name in self.params}, {name: arrays[name] for name in self.frozen}

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        # Only the adapters are saved and exported, so all of the base must stay as it is.
        return frozen

    def bind_base(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Module:
        """Returns the module without its adapters."""
        base_params = {name: array for name, array in params.items() if name in self.base.params}
        arrays = dict(frozen)
        matrices = {}
        for name in self.quantised:
            codes, scales = (
                parameter(arrays.pop(part), self.frozen[part].axes) for part in (name + CODES, name + SCALES)
            )
            matrices[name] = nf4.Nf4Matrix(codes, scales)
            arrays[name] = codes[...]  # It holds the parameter's place until the module exists.
        module = self.base.bind(base_params, arrays, key)
        for name, matrix in matrices.items():
            setattr(self.base.owner(module, name), name.rpartition(".")[2], matrix)
        return module

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Module:
        module = self.bind_base(params, frozen | self._tables_with_new_rows(params, frozen), key)
        for name, target in self.targets.items():
            layer = self.base.owner(module, name)
            if isinstance(layer, Linear):
                layer.adapter = self._adapter(target, params, key)
            elif name in self.quantised:
                raise InputError(
                    f"{stem(name)} is no Linear, so its adapter would be added to every layer's widened matrix at "
                    "once. Leave it out of lora.targets, or unset lora.base_precision=nf4."
                )
            elif self._config.dropout:
                raise InputError(f"{listing([stem(name)])} takes no lora.dropout. Set it to 0, or change lora.targets.")
            else:
                # Experts, the head and Flax's own layers do their own products, so they are given the merged matrix.
                matrix = getattr(layer, name.rpartition(".")[2])
                update = change(name, params[target.a], params[target.b], self._config.scale, jnp)
                matrix.set_value(matrix.get_value() + update)
        return module

    def _tables_with_new_rows(self, params: Arrays, frozen: Arrays) -> Arrays:
        tables = {}
        for name in self._new_rows:
            table = frozen[name.removesuffix(NEW_ROWS)]
            # A product places the rows. A slice of a sharded vocabulary would need permutes, which Neuron cannot route.
            is_row = jnp.arange(len(table))[:, None] == self._config.first_new_row + jnp.arange(self._config.new_rows)
            placed = jnp.tensordot(is_row.astype(params[name].dtype), params[name], 1, precision="highest")
            is_new = is_row.any(1).reshape(-1, *[1] * (table.ndim - 1))
            tables[name.removesuffix(NEW_ROWS)] = jnp.where(is_new, placed.astype(table.dtype), table)
        return tables

    def _adapter(self, target: Target, params: Arrays, key: jax.Array | None) -> Adapter:
        a = parameter(params[target.a], self.factors[target.a].axes)
        b = parameter(params[target.b], self.factors[target.b].axes)
        key_by_layer = None
        if key is not None and self._config.dropout:
            # Matrices that share their first factor share their dropout mask too.
            factor_key = jax.random.fold_in(key, _KEY_OFFSET + list(self.factors).index(target.a))
            key_by_layer = jax.random.split(factor_key, a.shape[:-2])
        return Adapter(a, b, self._config.scale, self._config.dropout, key_by_layer)
