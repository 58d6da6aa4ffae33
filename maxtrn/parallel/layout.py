"""Logical axes, and the one table that maps them to the axes of the mesh.

A layer never names a mesh axis. It names each axis of a parameter or an activation by its meaning, such as `embed` or
`heads`, and the rules here say which mesh axes shard it. `Layout` applies the rules to one mesh. The functions after
it are for layers and kernels: they use the layout of the enclosing `running` block, and do nothing without one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxtrn.config.checking import check_section
from maxtrn.config.layouts import AXES, mesh_sizes
from maxtrn.config.schema import MeshConfig
from maxtrn.errors import InputError, suggest
from maxtrn.hardware.runtime import Device, StandIn
from maxtrn.hardware.wiring import Wiring
from maxtrn.parallel.mesh import find_devices, make_mesh, wiring_of

Axes = Sequence[str | None]  # The logical name of each axis of an array, or None for one that is never sharded.
Rules = Mapping[str, tuple[str, ...]]  # The mesh axes that shard each logical axis.
Placed = list[tuple[str, ...]]  # The mesh axes that shard each axis of one array.
AnyMesh = Any  # A `Mesh`, or for planning an `AbstractMesh`, which has no devices. They have no common base type.
Result = TypeVar("Result")

_SHARED_RULES: Rules = {
    "heads": ("tensor",),
    "mlp": ("tensor",),
    # Pipeline stages have nothing else to do at the two ends of the model, so they share the vocabulary.
    "vocab": ("tensor", "stage"),
    "experts": ("expert",),
}
PARAMETER_RULES: Rules = {**_SHARED_RULES, "layers": ("stage",), "embed": ("fsdp",), "taps": ()} | {
    "columns": ("fsdp",),  # Of a table that, unlike the weights along `embed`, is never gathered.
    "embed_blocks": ("fsdp",),
    "heads_blocks": ("tensor",),
    "mlp_blocks": ("tensor",),
}
# The axis along which a quantised matrix has a scale for each block of its inputs, by the axis of those inputs.
BLOCK_AXES: Mapping[str | None, str] = {axis: f"{axis}_blocks" for axis in ("embed", "heads", "mlp")}
ACTIVATION_RULES: Rules = {
    **_SHARED_RULES,
    "batch": ("data", "fsdp", "expert"),
    "seq": ("context",),
    "residual": ("context",),  # The sequence axis between blocks. Sequence parallelism also shards it over `tensor`.
    "embed": (),
    "stage": ("stage",),
    "replica": ("data",),
}

# This is part of jit's cache key, so a function traced under one layout is never reused under another.
active_layout = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh of devices, and the rules that shard parameters, activations and batches over it.

    Make one with `Layout.create`. The mesh's axes are `stage`, `data`, `fsdp`, `expert`, `context` and `tensor`.

    Attributes:
        mesh: the mesh.
        options: the `mesh` section of a config, for settings such as `zero1`. The axes' sizes come from `mesh` alone.
        in_replica: whether the code runs inside a `vmap` over the `data` axis, which the rules must then leave out.
        any_rows: whether inputs may have any shape. Then neither rows nor tokens are sharded, and there is no pipeline.
        stand_in: the absent device whose program is being traced on the mesh's virtual devices, if any.
        tied_table: whether the model's embedding is also its output head.
        wiring: the links between Trainiums, in a machine where not every device is linked to every other.

    Example:
        With four devices, a batch of 8 rows gives each of the two FSDP shards 4 rows::

            layout = maxtrn.Layout.create(fsdp=2, tensor=2)
            batch = layout.shard_batch({"tokens": np.zeros((8, 128), np.int32)})
    """

    mesh: AnyMesh
    options: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    in_replica: bool = False
    any_rows: bool = False
    stand_in: StandIn | None = None
    tied_table: bool = False
    wiring: Wiring | None = None

    @classmethod
    def create(cls, *, batch_size: int | None = None, **mesh: int | bool | str | None) -> "Layout":
        """Start JAX, and build a layout over this job's devices.

        Args:
            batch_size: the rows of a batch. On a CPU, it keeps the default number of devices to one that divides it.
            mesh: keys of the config's `mesh` section, as in `Layout.create(fsdp=2, tensor=2, zero1=True)`. Devices
                that are left over go to `data`.

        Raises:
            InputError: if the sizes do not suit the devices, or Trainium's links cannot route the mesh.
        """
        options = check_section("mesh", mesh)
        devices = find_devices(options, lambda replicas: batch_size is None or batch_size % replicas == 0)
        sizes = mesh_sizes(options, len(devices))
        wiring = wiring_of(devices)
        if wiring and (problem := wiring.layout_problem(sizes)):
            raise InputError(f"{problem} {wiring.rule}")
        return cls(make_mesh(devices, sizes), options, wiring=wiring)

    @classmethod
    def alone(cls, device: Device, stand_in: StandIn | None = None) -> "Layout":
        """Build a layout of one device, without involving any other process."""
        devices = np.array(device).reshape([1] * len(AXES))
        return cls(Mesh(devices, AXES, axis_types=(AxisType.Auto,) * len(AXES)), stand_in=stand_in)

    @property
    def device(self) -> Device:
        """The stand-in, or else one of the mesh's devices, which are all of the same kind."""
        return self.stand_in or self.mesh.devices.flat[0]

    @property
    def cuts_vocabulary(self) -> bool:
        """False for a tied table on Neuron, where sharding by vocabulary has given a wrong gradient."""
        return not (self.tied_table and self.device.platform == "neuron")

    @functools.cached_property
    def context_ring(self) -> tuple[int, ...]:
        """The indices along the `context` axis, in the order in which ring attention passes keys on."""
        sizes = self.mesh.shape
        return tuple(self.wiring.context_ring(sizes) if self.wiring else range(sizes["context"]))

    @property
    def replicated(self) -> NamedSharding:
        """The sharding that gives every device the whole array."""
        return NamedSharding(self.mesh, PartitionSpec())

    def for_any_rows(self) -> "Layout":
        """Return this layout with `any_rows` set, as inference needs."""
        return dataclasses.replace(self, any_rows=True)

    def shards(self, axis: str) -> int:
        """Return the number of shards of an activation's logical `axis`."""
        return self.size(self._activation_rules[axis])

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        """Return the mesh axes that shard an activation's logical `axis`, without those of size 1."""
        return self._place([axis], self._activation_rules)[0]

    def size(self, mesh_axes: Sequence[str]) -> int:
        """Return the product of the sizes of `mesh_axes`."""
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def spec(self, *axes: str | None) -> PartitionSpec:
        """Return the partition spec of an activation with these logical axes."""
        return _spec(self._place(axes, self._activation_rules))

    def sharding(self, placement: Placed) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(placement))

    def parameter_sharding(self, name: str, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """Return how a parameter is stored. It always has its logical shape and order, with no padding."""
        return self.sharding(self.place_parameter(name, shape, axes))

    def optimizer_sharding(self, name: str, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """Return how optimizer state with a parameter's shape is stored."""
        return self.sharding(self.place_optimizer(name, shape, axes))

    def place_optimizer(self, name: str, shape: Sequence[int], axes: Axes) -> Placed:
        """Place optimizer state: it is sharded as its parameter is, and with ZeRO-1 over `data` too."""
        placement = self.place_parameter(name, shape, axes)
        return self._also_shard_by("data", placement, shape, axes) if self.options.zero1 else placement

    def place_in_use(self, shape: Sequence[int], axes: Axes) -> Placed:
        """Place one layer's parameter while it is being multiplied: as it is stored, but gathered along `embed`."""
        placement = self.place_parameter("a parameter", shape, axes)
        return [() if axis == "embed" else mesh_axes for axis, mesh_axes in zip(axes, placement, strict=True)]

    def place_parameter(self, name: str, shape: Sequence[int], axes: Axes) -> Placed:
        """Place a stored parameter. `name` is used only in errors."""
        if len(axes) != len(shape):
            raise InputError(f"{name} has the shape {tuple(shape)} but the axes {tuple(axes)}. Name each axis once.")
        placement = self._place(axes, PARAMETER_RULES)
        # A vocabulary, or a number of layers or blocks, can have any size, and circular stages do not hold neighbouring
        # layers. In those cases another axis is sharded instead. That saves as much memory, and the step rearranges it.
        may_be_cut = {"layers": self.options.stage_repeats == 1, "vocab": self.cuts_vocabulary}
        may_be_cut |= dict.fromkeys(BLOCK_AXES.values(), True)
        for index, (size, axis) in enumerate(zip(shape, axes, strict=True)):
            if axis in may_be_cut and (not may_be_cut[axis] or size % self.size(placement[index])):
                displaced = placement[index]
                placement[index] = ()
                for mesh_axis in displaced:
                    placement = self._also_shard_by(mesh_axis, placement, shape, axes)
        for size, axis, mesh_axes in zip(shape, axes, placement, strict=True):
            if size % self.size(mesh_axes):
                setting = " x ".join(f"mesh.{mesh_axis}={self.mesh.shape[mesh_axis]}" for mesh_axis in mesh_axes)
                raise InputError(
                    f"{setting} does not divide {size}, the {axis} axis of {name}. "
                    "Choose a mesh size that divides it, or change the model's size."
                )
        return placement

    def own_rows(self, rows: int) -> list[int]:
        """Return the indices of the rows that this process's devices hold, in a batch of `rows`."""
        own: set[int] = set()
        for index in self._batch_sharding.addressable_devices_indices_map((rows,)).values():
            assert index
            own.update(range(rows)[index[0]])
        return sorted(own)

    def shard_batch(self, batch: Any, rows: int | None = None) -> Any:
        """Put a batch on the devices, so that each replica has its own rows.

        Args:
            batch: any pytree of host arrays `[rows, ...]`. Their first axis must divide among the replicas.
            rows: the rows of the global batch, if `batch` holds only this process's part of it, `own_rows(rows)`.

        Returns:
            The same pytree, of global JAX arrays.
        """
        replicas = self.shards("batch")
        is_whole_batch = rows is None or jax.process_count() == 1
        for array in jax.tree.leaves(batch):
            if np.ndim(array) == 0 or (is_whole_batch and len(array) % replicas):
                raise InputError(
                    f"A batch array of shape {np.shape(array)} does not divide among {replicas} "
                    "replicas. Make its first axis a multiple of that."
                )
        if jax.process_count() == 1:
            return jax.device_put(batch, self._batch_sharding)

        def assemble(array: np.ndarray) -> jax.Array:
            shape = (rows or len(array), *array.shape[1:])
            return jax.make_array_from_process_local_data(self._batch_sharding, array, shape)

        return jax.tree.map(assemble, batch)

    def describe(self) -> str:
        """Return one line for the log, with the mesh's sizes and the options that have an effect on it."""
        sizes = self.mesh.shape
        options = self.options
        parts = [" ".join(f"{axis}={size}" for axis, size in sizes.items())]
        if options.sequence_parallel and sizes["tensor"] > 1:
            parts.append("sequence parallel")
        if options.zero1 and sizes["data"] > 1:
            parts.append("ZeRO-1")
        if sizes["context"] > 1:
            parts.append(f"context by {options.context_method}")
        if options.stage_repeats > 1 and sizes["stage"] > 1:
            parts.append(f"{options.stage_repeats} repeats a stage")
        return ", ".join(parts)

    @property
    def _batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec("batch"))

    @property
    def _activation_rules(self) -> Rules:
        rules = dict(ACTIVATION_RULES)
        if self.options.sequence_parallel:
            rules["residual"] = ("context", "tensor")
        if not self.cuts_vocabulary:
            rules["vocab"] = ()
        if self.in_replica:
            rules["batch"] = ("fsdp", "expert")
        if self.any_rows:
            rules |= dict.fromkeys(("batch", "seq", "residual", "stage"), ())
        return rules

    def _also_shard_by(self, mesh_axis: str, placement: Placed, shape: Sequence[int], axes: Axes) -> Placed:
        """Add `mesh_axis` to the first axis that it divides, trying `embed` first. If it divides none, add nothing."""
        if self.mesh.shape[mesh_axis] == 1:
            return placement
        for index in sorted(range(len(shape)), key=lambda index: axes[index] != "embed"):
            extended = (*placement[index], mesh_axis)
            if axes[index] not in ("layers", "vocab") and shape[index] % self.size(extended) == 0:
                return [*placement[:index], extended, *placement[index + 1 :]]
        return placement

    def _place(self, axes: Axes, rules: Rules) -> Placed:
        """Look up the mesh axes of each logical axis, and leave out those of size 1."""
        placement: Placed = []
        used: set[str] = set()
        for axis in axes:
            if axis is not None and axis not in rules:
                raise InputError(f"There is no logical axis {axis!r}. {suggest(axis, rules)}")
            mesh_axes = rules[axis] if axis else ()
            if axis == "vocab" and "layers" in axes:
                mesh_axes = mesh_axes[:1]  # A table inside a layer belongs to that layer's stage.
            # This is checked whatever the sizes are, so that a model that works on one device works on many.
            for mesh_axis in mesh_axes:
                if mesh_axis in used:
                    raise InputError(
                        f"The axes {tuple(axes)} use the mesh axis {mesh_axis} twice. Make one of them None."
                    )
            used.update(mesh_axes)
            placement.append(tuple(mesh_axis for mesh_axis in mesh_axes if self.mesh.shape[mesh_axis] > 1))
        return placement


def _spec(placement: Placed) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in placement))


def _sharded_layout() -> Layout | None:
    """Return the active layout, if it has more than one device."""
    layout: Layout | None = active_layout.value
    return layout if layout and layout.mesh.size > 1 else None


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Name the logical axes of an activation, so that it is sharded as the active layout says.

    For example, `constrain(x, "batch", "seq", "mlp")`. An axis that is None, or is left off the end, is not sharded.
    """
    layout: Layout | None = active_layout.value
    if layout is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(layout.mesh, layout.spec(*axes)))


def split_microbatches(x: jax.Array, count: int) -> jax.Array:
    """Split `[rows, ...]` into `[count, rows / count, ...]`.

    Each micro-batch takes every `count`-th row, so that no row has to move to another device.
    """
    return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)


def _as_stored(weight: jax.Array, axes: Axes) -> jax.Array:
    """Shard one layer's parameter, or its gradient, as the parameter is stored."""
    layout = _sharded_layout()
    if layout is None:
        return weight
    return jax.lax.with_sharding_constraint(weight, layout.parameter_sharding("a parameter", weight.shape, axes))


def stored_gradient(gradient: jax.Array, axes: Axes) -> jax.Array:
    """Shard a gradient that has just been summed over the tokens, as its parameter is stored."""
    layout = _sharded_layout()
    if layout and layout.device.platform == "neuron":
        # Otherwise XLA may divide the sum along idle axes of the mesh, and bring the parts back by permutes.
        in_use = layout.sharding(layout.place_in_use(gradient.shape, axes))
        gradient = jax.lax.with_sharding_constraint(gradient, in_use)
    return _as_stored(gradient, axes)


def gathered(weight: jax.Array, axes: Axes) -> jax.Array:
    """Gather one layer's parameter from its FSDP shards. Left to itself, XLA may move the activations instead."""
    layout = _sharded_layout()
    if layout is None:
        return weight
    in_use = layout.sharding(layout.place_in_use(weight.shape, axes))
    return jax.lax.with_sharding_constraint(_as_stored(weight, axes), in_use)


def shared_key(key: jax.Array) -> jax.Array:
    """Return the random `key`. On Neuron, also give every device the keys of the other replicas and stages.

    Under the `vmap` over replicas and stages, Neuron's kind of key draws everyone's numbers from the first key. XLA
    would distribute that key by an all-reduce of integers, which Neuron lacks.
    """
    layout = _sharded_layout()
    if layout is None or layout.device.platform != "neuron":
        return key
    replicate = jax.custom_batching.custom_vmap(lambda keys: jax.lax.with_sharding_constraint(keys, layout.replicated))
    replicate.def_vmap(lambda size, is_batched, keys: (replicate(keys), True))
    return replicate(key)


def shards(axis: str) -> int:
    """Return the number of shards of an activation's logical `axis` in the active layout, or 1 without a layout."""
    layout: Layout | None = active_layout.value
    return layout.shards(axis) if layout else 1


def mesh_axes(axis: str) -> tuple[str, ...]:
    """Return the mesh axes that shard an activation's logical `axis`, for a collective inside `per_device`."""
    layout = _sharded_layout()
    return layout.mesh_axes(axis) if layout else ()


def dividing(x: jax.Array, axes: Axes) -> Axes:
    """Return `axes` with None in place of each one that `x` cannot be evenly sharded along."""
    return tuple(None if axis and size % shards(axis) else axis for size, axis in zip(x.shape, axes, strict=True))


def own_part(x: jax.Array, axes: Axes) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of the shard of `x` that `per_device` would give one device."""
    shape = [size // shards(axis) if axis else size for size, axis in zip(x.shape, axes, strict=True)]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def per_device(
    function: Callable[..., Result], inputs: Sequence[Axes], output: Axes | list[Axes]
) -> Callable[..., Result]:
    """Wrap `function` so that each device runs it on its own shards. This is `jax.shard_map` with logical axes.

    Args:
        function: takes and returns one device's shards.
        inputs: the logical axes of each argument.
        output: a tuple of logical axes that holds for every result, or a list with the axes of each result.
    """
    layout = _sharded_layout()
    if layout is None:
        return function
    in_specs = tuple(layout.spec(*axes) for axes in inputs)
    out_specs = tuple(layout.spec(*axes) for axes in output) if isinstance(output, list) else layout.spec(*output)  # type: ignore[arg-type, misc]
    # Custom derivatives and kernel calls do not type-check under `check_vma`. Tests against one device take its place.
    return jax.shard_map(function, mesh=layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
