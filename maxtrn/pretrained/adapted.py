"""A base model and an adapter, read as the one model that they add up to."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from maxtrn.config.schema import LoraConfig
from maxtrn.models import lora
from maxtrn.models.definition import ModelDef
from maxtrn.models.quantising import CODES, is_part, quantised_matrices
from maxtrn.pretrained.nf4 import read_rounded
from maxtrn.pretrained.resized import with_rows
from maxtrn.pretrained.source import Index, ModelSource
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.tokenizer import Tokenizer


class AdaptedModel(ModelSource):
    """A model with a LoRA adapter merged in as it is read.

    If the adapter was trained on a base in NF4, it is merged into those values. `base` itself is as it is stored.

    Args:
        own: Has the factors, and any whole arrays that replace the base's. If there is no base, it has every array.
        config: The adapter's settings.
        open_base: Opens the base, when it is first needed.
    """

    def __init__(self, own: ModelSource, config: LoraConfig, open_base: Callable[[], ModelSource | None]) -> None:
        self.own = own
        self.config = config
        self._open_base = open_base
        self.name = own.name
        self.location = own.location
        self.settings = own.settings
        self.run = own.run
        self.origins = own.origins
        self.has_tokenizer = own.has_tokenizer

    @functools.cached_property
    def base(self) -> ModelSource | None:
        return self._open_base()

    def digests(self) -> list[str]:
        return [*self.own.digests(), *(self.base.digests() if self.base else ())]

    @functools.cached_property
    def targets(self) -> dict[str, lora.Target]:
        return lora.find_targets(ModelDef.from_config(self.shape), self.shape, self.config.targets)

    def tokenizer(self) -> Tokenizer | None:
        return self.own.tokenizer()

    def generation(self) -> JsonObject:
        return self.base.generation() if self.base else {}

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        factors = {name for target in self.targets.values() for name in target}
        return {
            name: shape
            for name, shape in self._unmerged.arrays.items()
            if name not in factors and not name.endswith(lora.NEW_ROWS)
        }

    @functools.cached_property
    def _unmerged(self) -> ModelSource:
        return Rounded(Unmerged(self)) if self.config.is_quantised else Unmerged(self)

    def read(self, name: str, index: Index) -> np.ndarray:
        whole = self._unmerged.read(name, index)
        if shape := self.own.arrays.get(name + lora.NEW_ROWS):
            new_rows = self.own.read(name + lora.NEW_ROWS, tuple(slice(0, size) for size in shape))
            whole = with_rows(whole, index, self.config.first_new_row, new_rows)
        if (target := self.targets.get(name)) is None:
            return whole
        rows, columns = index[-2:]
        inputs, outputs = (columns, rows) if lora.is_table(name) else (rows, columns)
        rank = slice(0, self.config.rank)
        a = self.own.read(target.a, (*index[:-2], inputs, rank))
        b = self.own.read(target.b, (*index[:-2], rank, outputs))
        return whole + lora.change(name, a, b, self.config.scale, np)

    def settled(self, config: LoraConfig) -> LoraConfig:
        """Returns `config` with what this adapter's arrays determine."""
        keys = ["rank", "alpha", "targets", "rslora", "new_rows", "first_new_row"]
        if self.config.is_quantised:  # It has learned to make up for the rounding.
            keys.append("base_precision")
        return dataclasses.replace(config, **{key: getattr(self.config, key) for key in keys})


class Unmerged(ModelSource):
    """The same arrays with the factors apart, to be trained further."""

    def __init__(self, model: AdaptedModel) -> None:
        self._own = model.own
        self._base = model.base
        self.name = model.name
        self.location = model.location
        self.settings = model.settings

    def tokenizer(self) -> Tokenizer | None:
        return self._own.tokenizer()

    @property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        return {**(self._base.arrays if self._base else {}), **self._own.arrays}

    def read(self, name: str, index: Index) -> np.ndarray:
        return (self._base if self._base and name not in self._own.arrays else self._own).read(name, index)


class Rounded(ModelSource):
    """`source` with the values that a run with `lora.base_precision=nf4` computes with."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self.name = source.name
        self.location = source.location
        self.run = source.run
        self.settings = source.settings
        model = ModelDef.from_config(self.shape)
        self._matrices = {name: model.params[name].shape for name in quantised_matrices(model)}

    def tokenizer(self) -> Tokenizer | None:
        return self._source.tokenizer()

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        stored = self._source.arrays
        plain = {name: shape for name, shape in stored.items() if not is_part(name)}
        return plain | {name: shape for name, shape in self._matrices.items() if name + CODES in stored}

    def read(self, name: str, index: Index) -> np.ndarray:
        if name in self._matrices:
            return read_rounded(self._source.read, self._source.arrays, name, index)
        return self._source.read(name, index)


def on_nf4_base(source: ModelSource) -> ModelSource:
    """Returns the model that a run with `lora.base_precision=nf4` starts as, if it starts from `source`."""
    if not isinstance(source, AdaptedModel):
        return Rounded(source)
    return AdaptedModel(source.own, dataclasses.replace(source.config, base_precision="nf4"), lambda: source.base)
