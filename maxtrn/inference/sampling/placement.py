"""Where the weights and the cache lie while tokens are decoded.

Training stores the layers stacked. A product or a write on one layer of a stacked array makes XLA copy that layer,
which in decoding would be most of the work. So between steps such arrays are kept as `Layers`. A step joins them for
the model, which splits them again, and XLA's simplifier cancels the two.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from maxtrn.kernels import compute
from maxtrn.kernels.experts.dropless import gathers_weights
from maxtrn.models.base import Cache
from maxtrn.models.definition import ModelDef, Module, ParameterInfo
from maxtrn.models.teacher import without_teacher
from maxtrn.models.transformer import DecodingCache
from maxtrn.parallel.layout import Axes, Layout, Placed, Rules, constrain, shards

Layers = list[jax.Array]  # A stacked array as one `[1, ...]` array for each layer. Any other array is a list of itself.


@dataclasses.dataclass(frozen=True)
class SamplingLayout(Layout):
    """A layout that divides rows and heads as in training, but never a row's tokens, and that has no pipeline.

    Attributes:
        is_gathered: Whether the weights have been gathered already, from FSDP's shards and from the stages.
    """

    is_gathered: bool = False

    @classmethod
    def of(cls, layout: Layout, is_gathered: bool = False) -> "SamplingLayout":
        fields = {field.name: getattr(layout, field.name) for field in dataclasses.fields(Layout)}
        # Under `any_rows`, a stack fetches each layer from the stage that stores it.
        return dataclasses.replace(cls(**fields), any_rows=not is_gathered, is_gathered=is_gathered)

    def place_parameter(self, name: str, shape: Sequence[int], axes: Axes) -> Placed:
        placement = super().place_parameter(name, shape, axes)
        whole = ("embed", "embed_blocks", "layers") if self.is_gathered else ()
        return [() if axis in whole else mesh_axes for axis, mesh_axes in zip(axes, placement, strict=True)]

    @property
    def _activation_rules(self) -> Rules:
        # Where the experts' weights would go to divided rows, they would do so for every token.
        batch = ("data", "fsdp") if gathers_weights(self.device.platform) else ("data", "fsdp", "expert")
        return {**super()._activation_rules, "batch": batch, "seq": (), "residual": (), "stage": ()}


def split(array: jax.Array, is_stacked: bool) -> Layers:
    """Returns the `Layers` of `array`, by slices that cancel against `joined`."""
    return list(jax.lax.split(array, [1] * len(array))) if is_stacked else [array]


def copied_apart(array: jax.Array, is_stacked: bool) -> Layers:
    """Returns the `Layers` of an array that really is stacked, so that each has to be copied out."""
    if not is_stacked or compute.device().platform != "cpu":
        return split(array, is_stacked)
    # A CPU would compile a kernel for each slice. With the indexes hidden, all the layers share one.
    indexes = jax.lax.optimization_barrier([jnp.uint32(index) for index in range(len(array))])
    return [jax.lax.dynamic_slice_in_dim(array, index, 1) for index in indexes]


def joined(layers: Layers) -> jax.Array:
    return jax.lax.concatenate(layers, 0) if len(layers) > 1 else layers[0]


class Held(NamedTuple):
    """How an array is held between steps. Each of its `Layers` has the `sharding`."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    sharding: NamedSharding
    is_stacked: bool

    @property
    def bytes_per_device(self) -> int:
        return math.prod(self.sharding.shard_shape(self.shape)) * jnp.dtype(self.dtype).itemsize

    def placed(self, array: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(array.astype(self.dtype), self.sharding)

    def hold(self, array: jax.Array) -> Layers:
        return copied_apart(self.placed(array), self.is_stacked)

    def abstract(self) -> list[jax.ShapeDtypeStruct]:
        shape = (1, *self.shape[1:]) if self.is_stacked else self.shape
        count = self.shape[0] if self.is_stacked else 1
        return [jax.ShapeDtypeStruct(shape, self.dtype, sharding=self.sharding)] * count


def weights_to_copy(model: ModelDef, dtypes: dict[str, DTypeLike], layout: Layout) -> dict[str, Held]:
    """Returns, by name, how to hold each weight that every step would otherwise gather, round or slice.

    `dtypes` are the types in which the weights are stored. Call it inside `running`.
    """
    gathered = SamplingLayout.of(layout, is_gathered=True)
    policy = getattr(model, "policy", without_teacher(model))  # A reference model or a teacher takes no part.
    copies = {}
    for name, info in (policy.params | policy.frozen).items():
        if "columns" in info.axes:
            continue  # Such a table is too large to copy, and is only looked up.
        sharding = gathered.parameter_sharding(name, info.shape, info.axes)
        dtype = min(jnp.dtype(dtypes[name]), jnp.dtype(_type_in_use(name, info)), key=lambda type: type.itemsize)
        is_sharded = sharding != layout.parameter_sharding(name, info.shape, info.axes)
        if info.is_stacked or is_sharded or dtype != dtypes[name]:
            copies[name] = Held(info.shape, dtype, sharding, info.is_stacked)
    return copies


def _type_in_use(name: str, info: ParameterInfo) -> DTypeLike:
    """Returns the type that maxtrn's own layers round the weight to, or its own type if it may be read as it is."""
    is_ours = any(axis not in (None, "layers") for axis in info.axes)
    if not (is_ours and info.is_matrix and not info.stays_fp32):
        return info.dtype
    if name.endswith(".kernel") or name == "head.table" or (info.axes[-3:-2] == ("experts",) and "mlp" in info.axes):
        return compute.operand_dtype()
    return compute.activation_dtype() if name.endswith(".table") else info.dtype


class CacheLayout:
    """How a model's cache of `rows` by `capacity` tokens is held: as a list with the `Layers` of each of its arrays.

    A cache may be any tree of arrays, so the axis of the rows is found as the one that grows with them. Make it inside
    `running`.
    """

    def __init__(self, module: Module, layout: Layout, rows: int, capacity: int) -> None:
        cache, larger = (jax.eval_shape(lambda n=n: module.new_cache(n, capacity)) for n in (rows, rows + 1))
        arrays, self._structure = jax.tree.flatten(cache)
        pairs = list(zip(arrays, jax.tree.leaves(larger), strict=True))
        self._row_axes = [_row_axis(array.shape, other.shape, rows) for array, other in pairs]
        # Rows that are folded into another axis cannot be picked out.
        self.can_repeat = all(
            axis is not None or array.shape == other.shape
            for axis, (array, other) in zip(self._row_axes, pairs, strict=True)
        )
        stacked = len(jax.tree.leaves(cache.layers)) if isinstance(cache, DecodingCache) else 0
        self._axes = [_axes(*described) for described in zip(arrays, self._row_axes, _head_axes(cache), strict=True)]
        self.arrays = [
            Held(array.shape, array.dtype, NamedSharding(layout.mesh, layout.spec(*axes)), index < stacked)
            for index, (array, axes) in enumerate(zip(arrays, self._axes, strict=True))
        ]

    def hold(self, cache: Cache) -> list[Layers]:
        """Returns a newly filled cache as it is held."""
        return [held.hold(array) for held, array in zip(self.arrays, jax.tree.leaves(cache), strict=True)]

    def from_model(self, cache: Cache) -> list[Layers]:
        """Returns, as it is held, what the model has made of a cache from `for_model`."""
        return [
            [held.placed(layer) for layer in split(array, held.is_stacked)]
            for held, array in zip(self.arrays, jax.tree.leaves(cache), strict=True)
        ]

    def for_model(self, cache: list[Layers]) -> Cache:
        return jax.tree.unflatten(self._structure, map(joined, cache))

    def repeated(self, cache: Cache, copies: int, rows: int) -> Cache:
        """Returns the cache of `rows` rows in which each row of `cache` stands `copies` times."""
        arrays = zip(jax.tree.leaves(cache), self._axes, strict=True)
        return jax.tree.unflatten(self._structure, [repeat_rows(array, axes, copies, rows) for array, axes in arrays])


def _row_axis(shape: tuple[int, ...], with_one_more: tuple[int, ...], rows: int) -> int | None:
    grown = [axis for axis, sizes in enumerate(zip(shape, with_one_more, strict=True)) if sizes[0] != sizes[1]]
    return grown[0] if len(grown) == 1 and shape[grown[0]] == rows else None


def _head_axes(cache: Cache) -> list[int | None]:
    """Returns the axis of the heads in each array of `cache`, for those whose tuple says so in `head_axes`."""
    found: list[int | None] = []
    for node in jax.tree.leaves(cache, is_leaf=lambda node: hasattr(node, "head_axes")):
        found += node.head_axes() if hasattr(node, "head_axes") else [None]
    return found


def _axes(array: jax.ShapeDtypeStruct, row_axis: int | None, head_axis: int | None) -> Axes:
    axes: list[str | None] = [None] * array.ndim
    if row_axis is not None:
        axes[row_axis] = "batch"
    if head_axis is not None and array.shape[head_axis] % shards("heads") == 0:
        axes[head_axis] = "heads"
    return axes


def repeat_rows(array: jax.Array, axes: Axes, copies: int, rows: int) -> jax.Array:
    """Repeats each row of `array`, whose logical axes are `axes`, `copies` times, and returns the first `rows`."""
    if "batch" not in axes:
        return array
    axis = list(axes).index("batch")
    array = constrain(array, *axes)
    if array.shape[axis] * copies == rows:
        return constrain(jnp.repeat(array, copies, axis), *axes)
    # Some rows must go to other devices. Gathering them all first takes no permute, which Neuron cannot route.
    whole = constrain(array, *(None if name == "batch" else name for name in axes))
    return constrain(jnp.take(whole, constrain(jnp.arange(rows) // copies, "batch"), axis, mode="clip"), *axes)
