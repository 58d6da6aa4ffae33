"""A model to read, whoever wrote it."""

import abc
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtrn.config.presets import Shape
from maxtrn.data.sources import file_digest
from maxtrn.errors import InputError, listing
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.tuned import REFERENCE
from maxtrn.storage.files import cache_home, fingerprint
from maxtrn.tokenizers.tokenizer import Tokenizer

Index = tuple[slice, ...]  # A start and a stop on every axis.


class Job(NamedTuple):
    """How far the run that saved a model had come."""

    step: int
    samples: int | None  # Rows consumed, if that is known.


class ModelSource(abc.ABC):
    """Its arrays have our names and shapes, and are read a part at a time. Opening one reads no weights."""

    name: str  # For messages.
    settings: dict[str, Any]  # The `model.*` keys that it determines.
    run: dict[str, Any] | None = None  # The whole config, if maxtrn trained it.
    has_tokenizer = True
    job: Job | None = None
    location: str  # What opens it again from any folder.
    files: Sequence[Path]  # Those that hold its weights.
    origins: Mapping[str, Any] = {}  # Of a run: the `pin` of its frozen `base`, and of its `reference`.

    def pin(self) -> dict[str, Any]:
        """Where it is, and a digest by which to tell later whether it is still the same."""
        return {"name": self.location, "digest": fingerprint(sorted(self.digests()))}

    def digests(self) -> list[str]:
        return [file_digest(path, cache_home() / "digests") for path in self.files]

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape.of(self.settings)

    def generation(self) -> dict[str, Any]:
        """The generation config that it came with, even if with no tokenizer."""
        return {}

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """Its own, if it came with one."""

    @property
    @abc.abstractmethod
    def arrays(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each array that it has."""

    @abc.abstractmethod
    def read(self, name: str, index: Index) -> np.ndarray:
        """That part of an array, in the type that it is stored in."""

    def whole(self) -> ModelDef:
        """Its model, once it is known to have every array of that."""
        has, model = self.arrays, ModelDef.from_config(self.shape)
        wanted = {name: info.shape for name, info in (model.params | model.frozen).items()}
        if odd := [name for name in wanted if has.get(name) != wanted[name]]:
            if all(model.is_head(name) and name not in has for name in odd):
                raise InputError(f"{self.name} has no output head. Train one, with model.init_from.")
            raise self.mismatch(odd)
        return model

    def mismatch(self, names: list[str]) -> InputError:
        return InputError(
            f"The arrays in {self.name} are not those of this model: {listing(names, 8)} differ. "
            "Use the code that saved them."
        )

    def place(self, like: Mapping[str, Any]) -> Arrays:
        """The arrays that `like` describes, on its devices. Each process reads only its own shards.

        A reference's copy is read as the array that it is a copy of.
        """

        def one(name: str, wanted: Any) -> jax.Array:
            @functools.cache  # Replicas ask for the same part.
            def part(bounds: tuple[tuple[int, ...], ...]) -> np.ndarray:
                return self.read(name, tuple(slice(*pair) for pair in bounds)).astype(wanted.dtype, copy=False)

            def shard(index: Any) -> np.ndarray:
                return part(tuple(cut.indices(size)[:2] for cut, size in zip(index, wanted.shape, strict=True)))

            return jax.block_until_ready(jax.make_array_from_callback(wanted.shape, wanted.sharding, shard))

        return {name: one(name.removeprefix(REFERENCE), wanted) for name, wanted in like.items()}
