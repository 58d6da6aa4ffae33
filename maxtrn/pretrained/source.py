"""`ModelSource` is the one interface to a stored model, whichever program wrote it."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from maxtrn.checkpoint import chunks
from maxtrn.checkpoint.chunks import Bounds
from maxtrn.config.presets import Shape
from maxtrn.data.sources import file_digest
from maxtrn.errors import InputError, listing
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.quantising import is_part
from maxtrn.models.tuned import REFERENCE
from maxtrn.pretrained import nf4
from maxtrn.storage.files import JsonObject, cache_home, fingerprint
from maxtrn.tokenizers.tokenizer import Tokenizer

Index = tuple[slice, ...]  # A start and a stop on every axis.
Pin = JsonObject  # A model's `name`, and the `digest` of its weights. See `ModelSource.pin`.
MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"  # Names the iteration to read in a Megatron job's folder.


class JobPosition(NamedTuple):
    """How far the run that saved a model had come."""

    step: int
    samples: int | None  # Rows consumed, if that is known.


class Moments(NamedTuple):
    """The state of the Adam that trained a model. Each source has the model's own names and shapes.

    Attributes:
        first: The running mean of the gradients, which PyTorch calls `exp_avg`.
        second: The running mean of their squares, `exp_avg_sq`.
        steps: The number of updates that Adam has made, by which it corrects the bias of both.
        weights: The float32 master weights, if the job kept them beside the model's. Otherwise the model itself.
    """

    first: "ModelSource"
    second: "ModelSource"
    steps: int
    weights: "ModelSource"


def _joined(shards: set[Bounds]) -> Bounds | None:
    """Returns the block that `shards` make up together, or None if they leave gaps in it."""

    def size(bounds: Bounds) -> int:
        return math.prod(stop - start for start, stop in bounds)

    block = tuple((min(axis)[0], max(axis)[1]) for axis in zip(*shards, strict=True))
    return block if shards and size(block) == sum(map(size, shards)) else None


class ModelSource(abc.ABC):
    """A stored model. Its arrays have our names and shapes, and are read a part at a time. Opening it reads no weights.

    Attributes:
        name: What stands for it in messages.
        settings: The `model.*` keys that it determines.
        run: The whole config, if maxtrn trained it.
        job: How far its training had come, if that is known.
        location: What opens it again from any working directory.
        files: The files that hold its weights.
        origins: Of a run, the pins of its frozen `base`, its `reference`, and its `start` if that is on the Hub.
        wrapper: If it is the text model in a folder that has other towers too, that folder's `model_type`.
    """

    name: str
    settings: JsonObject
    run: JsonObject | None = None
    has_tokenizer = True
    job: JobPosition | None = None
    location: str
    files: Sequence[Path]
    origins: Mapping[str, Pin] = {}
    wrapper: str | None = None

    def pin(self) -> Pin:
        """Returns where the model is, and a digest by which to tell later whether it is still the same."""
        return {"name": self.location, "digest": fingerprint(sorted(self.digests()))}

    def digests(self) -> list[str]:
        """Returns digests that together identify the weights."""
        return [file_digest(path, cache_home() / "digests") for path in self.files]

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape.of(self.settings)

    def generation(self) -> JsonObject:
        """Returns the generation config that it came with, even if with no tokenizer."""
        return {}

    def moments(self) -> Moments | str:
        """Returns the state of its optimizer, or else a clause that says why there is none to take over."""
        return "no optimizer state is read from it"

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """Returns the tokenizer that it came with, if any."""

    @property
    @abc.abstractmethod
    def arrays(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each array that it has."""

    @abc.abstractmethod
    def read(self, name: str, index: Index) -> np.ndarray:
        """Returns the part `index` of an array, in the type that it is stored in."""

    def whole(self) -> ModelDef:
        """Returns the model's definition, after checking that every array of it is here."""
        has = self.arrays
        model = ModelDef.from_config(self.shape)
        wanted = {name: info.shape for name, info in (model.params | model.frozen).items()}
        if odd := [name for name in wanted if has.get(name) != wanted[name]]:
            if all(model.is_head(name) and name not in has for name in odd):
                raise InputError(f"{self.name} has no output head. Train one, with model.init_from.")
            raise self.mismatch(odd)
        return model

    def mismatch(self, names: list[str]) -> InputError:
        """Returns the error for arrays that are missing, or have another shape than the model's."""
        return InputError(
            f"The arrays in {self.name} are not those of this model: {listing(names, 8)} differ. "
            "Use the code that saved them."
        )

    def place(self, like: Mapping[str, jax.ShapeDtypeStruct | jax.Array]) -> Arrays:
        """Reads the arrays that `like` describes onto their devices. Each process reads only its own shards.

        A reference's copy is read as the array that it is a copy of. NF4's codes and scales are made from their
        matrix as it is read.
        """

        def one(name: str, wanted: jax.ShapeDtypeStruct | jax.Array) -> jax.Array:
            is_made = is_part(name) and name not in self.arrays
            read = functools.partial(nf4.read_part, self.read) if is_made else self.read

            def bounds_of(index: Index | None) -> Bounds:
                return chunks.bounds_of(index or (), wanted.shape)

            @functools.cache  # Replicas ask for the same part.
            def part(bounds: Bounds) -> np.ndarray:
                return read(name, chunks.index_of(bounds)).astype(wanted.dtype, copy=False)

            own = {bounds_of(index) for index in wanted.sharding.addressable_devices_indices_map(wanted.shape).values()}
            joined = _joined(own) if self.run else None  # A checkpoint's chunk may lie in several of these shards.

            def shard(index: Index | None) -> np.ndarray:
                if joined is None:
                    return part(bounds_of(index))
                return part(joined)[chunks.relative_to(chunks.index_of(bounds_of(index)), chunks.index_of(joined))]

            return jax.block_until_ready(jax.make_array_from_callback(wanted.shape, wanted.sharding, shard))

        return {name: one(name.removeprefix(REFERENCE), wanted) for name, wanted in like.items()}
