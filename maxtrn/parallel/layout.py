"""Logical axes, and the one table that places them on the mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxtrn.config.checking import check_section
from maxtrn.config.layouts import AXES, mesh_sizes
from maxtrn.config.schema import MeshConfig
from maxtrn.errors import InputError, suggest
from maxtrn.hardware.runtime import StandIn
from maxtrn.hardware.wiring import Wiring
from maxtrn.parallel.mesh import find_devices, make_mesh, wiring_of

Axes = Sequence[str | None]
Rules = Mapping[str, tuple[str, ...]]
Placed = list[tuple[str, ...]]  # For each axis of an array, the mesh axes that cut it.

# The stages have nothing else to do at the two ends of the model, so they share the vocabulary.
_SHARED_RULES: Rules = {"heads": ("tensor",), "mlp": ("tensor",), "vocab": ("tensor", "stage"), "experts": ("expert",)}
PARAMETER_RULES: Rules = {**_SHARED_RULES, "layers": ("stage",), "embed": ("fsdp",)}
ACTIVATION_RULES: Rules = {
    **_SHARED_RULES,
    "batch": ("data", "fsdp", "expert"),
    "seq": ("context",),
    "residual": ("context",),  # The sequence between blocks; with sequence parallelism, also over `tensor`.
    "embed": (),
    "stage": ("stage",),
    "replica": ("data",),
}

# Part of jit's cache key, so a function traced under one layout is never reused under another.
active_layout = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh, and where each parameter, activation and batch lies on it."""

    mesh: Any  # A Mesh; for planning, an AbstractMesh.
    options: MeshConfig = dataclasses.field(default_factory=MeshConfig)  # Its sizes play no part here.
    in_replica: bool = False  # Inside a `vmap` over the `data` axis, which the rules must then leave out.
    any_rows: bool = False  # For inputs of any shape: only what is inside a layer is cut, and there is no pipeline.
    stand_in: StandIn | None = None  # The device that the mesh's virtual ones stand for.
    tied_table: bool = False  # The model's embedding is also its output head.
    wiring: Wiring | None = None  # Of Trainiums, where not every device is linked to every other.

    @classmethod
    def create(cls, *, batch_size: int | None = None, **mesh: Any) -> "Layout":
        """A layout from `mesh.*` settings, as in `Layout.create(fsdp=2, tensor=2, zero1=True)`.

        On a CPU, `batch_size` keeps the default device count to one that divides it.
        """
        options = check_section("mesh", mesh)
        devices = find_devices(options, lambda replicas: (batch_size or 0) % replicas == 0)
        sizes, wiring = mesh_sizes(options, len(devices)), wiring_of(devices)
        if wiring and (problem := wiring.layout_problem(sizes)):
            raise InputError(f"{problem} {wiring.rule}")
        return cls(make_mesh(devices, sizes), options, wiring=wiring)

    @classmethod
    def alone(cls, device: Any, stand_in: StandIn | None = None) -> "Layout":
        """One device, which no other process needs to know about."""
        shape, kinds = [1] * len(AXES), (AxisType.Auto,) * len(AXES)
        return cls(Mesh(np.array(device).reshape(shape), AXES, axis_types=kinds), stand_in=stand_in)

    @property
    def device(self) -> Any:
        """One of the mesh's devices, which are all of a kind."""
        return self.stand_in or self.mesh.devices.flat[0]

    @property
    def cuts_vocabulary(self) -> bool:
        """On Neuron, a tied table that is cut by vocabulary has given the right loss and a wrong gradient."""
        return not (self.tied_table and self.device.platform == "neuron")

    @functools.cached_property
    def context_ring(self) -> tuple[int, ...]:
        """The places along `context`, in the order in which its ring passes keys on."""
        sizes = self.mesh.shape
        return tuple(self.wiring.context_ring(sizes) if self.wiring else range(sizes["context"]))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def for_any_rows(self) -> "Layout":
        return dataclasses.replace(self, any_rows=True)

    def shards(self, axis: str) -> int:
        """Into how many pieces an activation's logical `axis` is cut."""
        return self.size(self._activation_rules[axis])

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        """Those that cut an activation's logical `axis`."""
        return self._place([axis], self._activation_rules)[0]

    def size(self, mesh_axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def spec(self, *axes: str | None) -> PartitionSpec:
        """Where an activation with these logical axes lies."""
        return _spec(self._place(axes, self._activation_rules))

    def parameter_sharding(self, name: str, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """Where a parameter is stored. It always has its logical shape and order, with no padding."""
        return self.sharding(self.place_parameter(name, shape, axes))

    def optimizer_sharding(self, name: str, shape: Sequence[int], axes: Axes) -> NamedSharding:
        return self.sharding(self.place_optimizer(name, shape, axes))

    def place_optimizer(self, name: str, shape: Sequence[int], axes: Axes) -> Placed:
        """Optimizer state of a parameter's shape is cut as that is, and with ZeRO-1 over `data` too."""
        placed = self.place_parameter(name, shape, axes)
        return self._also(placed, "data", shape, axes) if self.options.zero1 else placed

    def place_in_use(self, shape: Sequence[int], axes: Axes) -> Placed:
        """While one layer's parameter is multiplied, it is gathered along `embed`."""
        placed = self.place_parameter("a parameter", shape, axes)
        return [() if axis == "embed" else over for axis, over in zip(axes, placed, strict=True)]

    def place_parameter(self, name: str, shape: Sequence[int], axes: Axes) -> Placed:
        if len(axes) != len(shape):
            raise InputError(f"{name} has the shape {tuple(shape)} but the axes {tuple(axes)}. Name each axis once.")
        placed = self._place(axes, PARAMETER_RULES)
        # A vocabulary or a count of layers has any size, and circular stages do not hold neighbouring
        # layers. Cutting another axis saves as much memory, and the step rearranges what it needs.
        for index, (size, axis) in enumerate(zip(shape, axes, strict=True)):
            awkward = self.options.stage_repeats > 1 if axis == "layers" else not self.cuts_vocabulary
            if axis in ("vocab", "layers") and (awkward or size % self.size(placed[index])):
                moving, placed[index] = placed[index], ()
                for mesh_axis in moving:
                    placed = self._also(placed, mesh_axis, shape, axes)
        for size, axis, over in zip(shape, axes, placed, strict=True):
            if size % self.size(over):
                setting = " x ".join(f"mesh.{part}={self.mesh.shape[part]}" for part in over)
                raise InputError(
                    f"{setting} does not divide {size}, the {axis} axis of {name}. "
                    "Choose a mesh size that divides it, or change the model's size."
                )
        return placed

    def sharding(self, placed: Placed) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(placed))

    def own_rows(self, rows: int) -> list[int]:
        """Which of a batch's `rows` this process's devices hold."""
        indices: Any = self._batch_sharding.addressable_devices_indices_map((rows,))
        return sorted({row for (part,) in indices.values() for row in range(rows)[part]})

    def shard_batch(self, batch: Any, rows: int | None = None) -> Any:
        """Put a tree of host arrays on the devices, each replica with its own rows.

        The arrays are the whole batch, or with `rows` given, this process's `own_rows(rows)` of it.
        """
        for array in jax.tree.leaves(batch):
            if np.ndim(array) == 0 or len(array) % self.shards("batch") * (rows is None or jax.process_count() == 1):
                raise InputError(
                    f"A batch array of shape {np.shape(array)} does not divide among {self.shards('batch')} "
                    "replicas. Make its first axis a multiple of that."
                )
        if jax.process_count() == 1:
            return jax.device_put(batch, self._batch_sharding)

        def assemble(array: np.ndarray) -> jax.Array:
            shape = (rows or len(array), *array.shape[1:])
            return jax.make_array_from_process_local_data(self._batch_sharding, array, shape)

        return jax.tree.map(assemble, batch)

    def describe(self) -> str:
        sizes, options = self.mesh.shape, self.options
        extras = {
            "sequence parallel": options.sequence_parallel and sizes["tensor"] > 1,
            "ZeRO-1": options.zero1 and sizes["data"] > 1,
            f"context by {options.context_method}": sizes["context"] > 1,
            f"{options.stage_repeats} repeats a stage": sizes["stage"] > 1 and options.stage_repeats > 1,
        }
        return ", ".join([" ".join(f"{axis}={size}" for axis, size in sizes.items()), *filter(extras.get, extras)])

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

    def _also(self, placed: Placed, mesh_axis: str, shape: Sequence[int], axes: Axes) -> Placed:
        """`placed`, also cut by `mesh_axis` along the first axis that it divides; with none, as it is."""
        order = sorted(range(len(shape)), key=lambda index: axes[index] != "embed")
        for index in order if self.mesh.shape[mesh_axis] > 1 else ():
            if axes[index] not in ("layers", "vocab") and shape[index] % self.size((*placed[index], mesh_axis)) == 0:
                return [(*over, mesh_axis) if at == index else over for at, over in enumerate(placed)]
        return placed

    def _place(self, axes: Axes, rules: Rules) -> Placed:
        """The mesh axes under each logical axis, without those of size 1."""
        placed: Placed = []
        for axis in axes:
            if axis is not None and axis not in rules:
                raise InputError(f"There is no logical axis {axis!r}. {suggest(axis, rules)}")
            over = rules[axis] if axis else ()
            if axis == "vocab" and "layers" in axes:
                over = over[:1]  # A table inside a layer belongs to that layer's stage.
            # Checked whatever the sizes, so that a model proven on one device holds on many.
            if clash := [part for part in over if any(part in earlier for earlier in placed)]:
                raise InputError(f"The axes {tuple(axes)} use the mesh axis {clash[0]} twice. Make one of them None.")
            placed.append(over)
        return [tuple(part for part in over if self.mesh.shape[part] > 1) for over in placed]


def _spec(placed: Placed) -> PartitionSpec:
    return PartitionSpec(*(over or None for over in placed))


def _sharded_layout() -> Layout | None:
    layout: Layout | None = active_layout.value
    return layout if layout and layout.mesh.size > 1 else None


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Name the logical axes of an activation, so that it is sharded as the active layout says."""
    layout: Layout | None = active_layout.value
    if layout is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(layout.mesh, layout.spec(*axes)))


def split_microbatches(x: jax.Array, count: int) -> jax.Array:
    """`[rows, ...] -> [count, rows / count, ...]`, dealt like cards so that no row changes device."""
    return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)


def stored(weight: jax.Array, axes: Axes) -> jax.Array:
    """One layer's parameter, or its gradient, sharded as it is kept."""
    if not (layout := _sharded_layout()):
        return weight
    return jax.lax.with_sharding_constraint(weight, layout.parameter_sharding("a parameter", weight.shape, axes))


def stored_gradient(gradient: jax.Array, axes: Axes) -> jax.Array:
    """`stored`, for a gradient that has just been summed over the tokens."""
    layout = _sharded_layout()
    if layout and layout.device.platform == "neuron":
        # Else XLA may share the sum out along idle axes of the mesh, and bring the parts back by permutes.
        in_use = layout.sharding(layout.place_in_use(gradient.shape, axes))
        gradient = jax.lax.with_sharding_constraint(gradient, in_use)
    return stored(gradient, axes)


def shared_key(key: jax.Array) -> jax.Array:
    """`key`, and on Neuron every device then also has those of the other replicas and stages.

    Under their `vmap`, Neuron's kind of key draws for all from the first one. XLA would send that round by an
    all-reduce of integers, which Neuron lacks.
    """
    layout = _sharded_layout()
    if not layout or layout.device.platform != "neuron":
        return key
    everywhere = jax.custom_batching.custom_vmap(lambda keys: jax.lax.with_sharding_constraint(keys, layout.replicated))
    everywhere.def_vmap(lambda size, is_batched, keys: (everywhere(keys), True))
    return everywhere(key)


def gathered(weight: jax.Array, axes: Axes) -> jax.Array:
    """One layer's parameter, gathered for use. Left to itself, XLA may move the activations instead."""
    if not (layout := _sharded_layout()):
        return weight
    in_use = layout.sharding(layout.place_in_use(weight.shape, axes))
    return jax.lax.with_sharding_constraint(stored(weight, axes), in_use)


def shards(axis: str) -> int:
    """`Layout.shards` of the active layout, or 1."""
    return active_layout.value.shards(axis) if active_layout.value else 1


def mesh_axes(axis: str) -> tuple[str, ...]:
    """The mesh axes that cut an activation's logical `axis`, for a collective inside `per_device`."""
    layout = _sharded_layout()
    return layout.mesh_axes(axis) if layout else ()


def dividing(x: jax.Array, axes: Axes) -> Axes:
    """`axes`, with None for each whose pieces would be uneven."""
    return tuple(None if axis and size % shards(axis) else axis for size, axis in zip(x.shape, axes, strict=True))


def own_part(x: jax.Array, axes: Axes) -> jax.ShapeDtypeStruct:
    """The shape and type of what `per_device` would give one device of `x`."""
    shape = [size // shards(axis) if axis else size for size, axis in zip(x.shape, axes, strict=True)]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def per_device(function: Callable[..., Any], inputs: Sequence[Axes], output: Axes | list[Axes]) -> Callable[..., Any]:
    """`function` run on each device's own part of its arguments, whose logical axes are `inputs`.

    `output` gives the axes of every result or, as a list, those of each.
    """
    if not (layout := _sharded_layout()):
        return function
    outputs = tuple(layout.spec(*axes) for axes in output) if isinstance(output, list) else layout.spec(*output)  # type: ignore[arg-type, misc]
    # Custom derivatives and kernel calls do not type-check under check_vma; parity tests stand in.
    in_specs = tuple(layout.spec(*axes) for axes in inputs)
    return jax.shard_map(function, mesh=layout.mesh, in_specs=in_specs, out_specs=outputs, check_vma=False)
