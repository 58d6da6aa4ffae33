"""A model whose weights are on the devices."""

import dataclasses
import functools
import math
import operator

import numpy as np

from maxtrn.checkpoint.metadata import StoredConfig
from maxtrn.config.presets import Shape
from maxtrn.errors import InputError, TrainingError
from maxtrn.kernels.compute import Compute
from maxtrn.models.definition import AbstractArrays, Arrays, ModelDef
from maxtrn.objectives.matching import rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.room import free_room
from maxtrn.planning.tables import size_text
from maxtrn.pretrained.finite import CheckedSource
from maxtrn.pretrained.source import ModelSource
from maxtrn.registry import OBJECTIVES, Rows
from maxtrn.tokenizers.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, repr=False)
class PlacedModel:
    """The parts of a `Model`, which describes them and adds what a user can do with them."""

    config: StoredConfig
    tokenizer: Tokenizer | None
    definition: ModelDef
    params: Arrays
    frozen: Arrays
    layout: Layout
    compute: Compute
    source: ModelSource | None = None

    @functools.cached_property
    def shape(self) -> Shape:
        """The model's sizes, such as `vocab_size` and `width`."""
        return Shape.of(self.config["model"])

    @property
    def context(self) -> int:
        """The most tokens that the model sees at once."""
        return max(self.shape.max_positions, self.config["data"]["seq_len"])

    @property
    def weights(self) -> tuple[Arrays, Arrays]:
        return self.params, self.frozen

    def check_predicts_text(self) -> None:
        """Refuses an encoder or a classifier."""
        rows = rows_for(self.definition, self.shape.labels)
        if rows is not Rows.TEXT:
            raise InputError(
                f"This model is for {OBJECTIVES.usual(rows)}, so it cannot continue a text. Score it with eval --data."
            )

    def text_tokenizer(self) -> Tokenizer:
        """Returns the tokenizer, or refuses a model that has none."""
        if self.tokenizer is None:
            raise InputError(
                "The model's folder has no tokenizer, so it cannot take text. Copy a tokenizer.json there."
            )
        return self.tokenizer


def place(source: ModelSource, layout: Layout) -> tuple[ModelDef, Arrays]:
    """Returns the model of `source`, and its parameters and frozen variables on the devices, if they are finite."""
    definition = source.whole()
    like = operator.or_(*definition.abstract(layout))
    _check_room(source.name, like, layout)
    checked = CheckedSource(source, definition, np.dtype(np.float32))
    arrays = checked.place(like)
    checked.verify()
    return definition, arrays


def _check_room(name: str, like: AbstractArrays, layout: Layout) -> None:
    """Refuses weights that cannot fit, before any is read."""
    room = free_room(layout)
    on_each = sum(math.prod(one.sharding.shard_shape(one.shape)) * one.dtype.itemsize for one in like.values())
    if room.devices * on_each <= room.size:
        return
    fix = "Take a smaller model" if layout.device.platform == "cpu" else "Shard them over more devices"
    if layout.mesh.shape["data"] > 1:
        fix = "Shard them with mesh.fsdp, in place of the copies that mesh.data makes"
    raise TrainingError(
        f"Loading {name} would run out of memory: its weights take {size_text(room.devices * on_each)}, of the "
        f"{size_text(room.size)} {room.where}. {fix}. If there is more memory than that, say how much with "
        "mesh.memory_gib."
    )
