"""`train.freeze`: a model some of whose parameters have no gradient, no optimizer state and no weight decay."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

import jax

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError, listing, nearest
from maxtrn.layers.auxiliary import Statistics
from maxtrn.models.definition import Arrays, ModelDef, Module, count
from maxtrn.models.lora import LoraDef, their_weights


class PartlyFrozen(ModelDef):
    """A model whose parameters that match any of `patterns` are kept among its frozen arrays.

    Attributes:
        held: Describes the parameters that the patterns freeze.
    """

    def __init__(self, model: ModelDef, shape: Shape, patterns: Sequence[str]) -> None:
        names = _find_frozen(model, shape, patterns)
        self.model = model
        self.module_type = model.module_type
        self.held = {name: info for name, info in model.params.items() if name in names}
        self.params = {name: info for name, info in model.params.items() if name not in names}
        self.frozen = model.frozen | self.held

    @property
    def parameter_count(self) -> int:
        return self.model.parameter_count

    def flops_per_token(self, shape: Shape, seq_len: int) -> float:
        # A frozen matrix of a layer needs two of its three products. Tables and experts are left in the count.
        matrices = {name: info for name, info in self.held.items() if name.endswith(".kernel")}
        return self.model.flops_per_token(shape, seq_len) - 2.0 * count(matrices)

    def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
        params, frozen = self.model.init(key)
        return {name: params[name] for name in self.params}, frozen | {name: params[name] for name in self.held}

    def updated_state(self, frozen: Arrays, statistics: Statistics) -> Arrays:
        return self.model.updated_state(frozen, statistics)

    def bind(self, params: Arrays, frozen: Arrays, key: jax.Array | None = None) -> Module:
        return self.model.bind(*self._as_unfrozen(params, frozen), key)

    def bind_base(self, params: Arrays, frozen: Arrays) -> Module:
        """Returns the module without its adapters."""
        assert isinstance(self.model, LoraDef), "Only a model with adapters has a base."
        return self.model.bind_base(*self._as_unfrozen(params, frozen))

    def _as_unfrozen(self, params: Arrays, frozen: Arrays) -> tuple[Arrays, Arrays]:
        return params | {name: frozen[name] for name in self.held}, {name: frozen[name] for name in self.model.frozen}


def _find_frozen(model: ModelDef, shape: Shape, patterns: Sequence[str]) -> set[str]:
    """Returns the parameters that `patterns` match, by our names or by those of Transformers."""
    theirs = their_weights(model, shape)
    spellings = {name: [name, *([theirs[name].theirs] if name in theirs else [])] for name in model.params}
    frozen: set[str] = set()
    for pattern in (part.strip() for text in patterns for part in text.split(",")):
        # A pattern stands for whole dotted parts of a name, so that `up` is not found in `group`.
        matches = {
            name
            for name, names in spellings.items()
            if any(fnmatch.fnmatchcase(f".{spelling}.", f"*.{pattern}.*") for spelling in names)
        }
        if not matches:
            raise _no_match(pattern, spellings, shape, isinstance(model, LoraDef))
        frozen |= matches
    if frozen == model.params.keys():
        raise InputError(f"train.freeze={listing(patterns)} leaves no parameter to train. Freeze fewer.")
    return frozen


def _no_match(pattern: str, spellings: Mapping[str, Sequence[str]], shape: Shape, has_adapters: bool) -> InputError:
    message = f"train.freeze: {pattern!r} matches no parameter that is trained."
    if re.search(r"(^|\.)[\d[]", pattern):
        message += " The layers share one array for each parameter, so some of them cannot be frozen alone."
    elif pattern.endswith("head") and shape.tie_embeddings:
        message += " The output head is tied to the embedding."
    elif has_adapters:
        message += " With lora.rank, the base is frozen already."
    elif close := nearest(pattern, {part for name in spellings for part in name.split(".")}):
        message += f" Did you mean {close}?"
    return InputError(f"{message} The parameters are {listing(spellings, 40)}.")
