"""Logical axes, and the one table that places them on the mesh."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtrn.config.checking import check_section
from maxtrn.errors import InputError, suggest
from maxtrn.parallel.mesh import make_mesh

Axes = Sequence[str | None]
Rules = Mapping[str, tuple[str, ...]]

PARAMETER_RULES: Rules = {
    "layers": (),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
ACTIVATION_RULES: Rules = {
    "batch": ("data", "fsdp", "expert"),
    "seq": ("context",),
    "embed": (),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

# Part of jit's cache key, so a function traced under one layout is never reused under another.
active_layout = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh, and where each parameter, activation and batch lies on it."""

    mesh: Mesh

    @classmethod
    def create(cls, *, batch_size: int | None = None, **mesh: int) -> "Layout":
        """A layout from `mesh.*` settings, as in `Layout.create(fsdp=2, tensor=2)`.

        On a CPU, `batch_size` keeps the default device count to one that divides it.
        """
        return cls(make_mesh(check_section("mesh", mesh), batch_size))

    @property
    def device(self) -> Any:
        """One of the mesh's devices, which are all of a kind."""
        return self.mesh.devices.flat[0]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def shards(self, axis: str) -> int:
        """Into how many pieces an activation's logical `axis` is cut."""
        return self._size(ACTIVATION_RULES[axis])

    def spec(self, *axes: str | None) -> PartitionSpec:
        """Where an activation with these logical axes lies."""
        return _spec(self._place(axes, ACTIVATION_RULES))

    def parameter_sharding(self, name: str, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """Where a parameter, and optimizer state of its shape, is stored."""
        if len(axes) != len(shape):
            raise InputError(f"{name} has the shape {tuple(shape)} but the axes {tuple(axes)}. Name each axis once.")
        placed = self._place(axes, PARAMETER_RULES)
        if {"vocab", "embed"} <= set(axes):
            vocab, embed = axes.index("vocab"), axes.index("embed")
            if shape[vocab] % self._size(placed[vocab]):
                # A vocabulary has any size. Cutting the other way saves as much memory, and no
                # checkpoint ever holds padding.
                placed[embed], placed[vocab] = placed[embed] + placed[vocab], ()
        for size, axis, over in zip(shape, axes, placed, strict=True):
            if size % self._size(over):
                setting = " x ".join(f"mesh.{part}={self.mesh.shape[part]}" for part in over)
                raise InputError(
                    f"{setting} does not divide {size}, the {axis} axis of {name}. "
                    "Choose a mesh size that divides it, or change the model's size."
                )
        return NamedSharding(self.mesh, _spec(placed))

    def shard_batch(self, batch: Any) -> Any:
        """Put a tree of `[rows, ...]` host arrays on the devices, each replica with its own rows."""
        for array in jax.tree.leaves(batch):
            if np.ndim(array) == 0 or len(array) % self.shards("batch"):
                raise InputError(
                    f"A batch array of shape {np.shape(array)} does not divide among {self.shards('batch')} "
                    "replicas. Make its first axis a multiple of that."
                )
        return jax.device_put(batch, NamedSharding(self.mesh, self.spec("batch")))

    def describe(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())

    def _size(self, mesh_axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def _place(self, axes: Axes, rules: Rules) -> list[tuple[str, ...]]:
        """The mesh axes under each logical axis, without those of size 1."""
        placed: list[tuple[str, ...]] = []
        for axis in axes:
            if axis is not None and axis not in rules:
                raise InputError(f"There is no logical axis {axis!r}. {suggest(axis, rules)}")
            over = rules[axis] if axis else ()
            # Checked whatever the sizes, so that a model proven on one device holds on many.
            if clash := [part for part in over if any(part in earlier for earlier in placed)]:
                raise InputError(f"The axes {tuple(axes)} use the mesh axis {clash[0]} twice. Make one of them None.")
            placed.append(over)
        return [tuple(part for part in over if self.mesh.shape[part] > 1) for over in placed]


def _spec(placed: Sequence[tuple[str, ...]]) -> PartitionSpec:
    return PartitionSpec(*(over or None for over in placed))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Name the logical axes of an activation, so that it is sharded as the active layout says."""
    layout: Layout | None = active_layout.value
    if layout is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(layout.mesh, layout.spec(*axes)))


def shards(axis: str) -> int:
    """`Layout.shards` of the active layout, or 1."""
    return active_layout.value.shards(axis) if active_layout.value else 1


def per_device(function: Callable[..., Any], inputs: Sequence[Axes], output: Axes) -> Callable[..., Any]:
    """`function` run on each device's own part of its arguments, whose logical axes are `inputs`."""
    layout: Layout | None = active_layout.value
    if layout is None or layout.mesh.size == 1:
        return function
    # Custom derivatives and kernel calls do not type-check under check_vma; parity tests stand in.
    return jax.shard_map(
        function,
        mesh=layout.mesh,
        in_specs=tuple(layout.spec(*axes) for axes in inputs),
        out_specs=layout.spec(*output),
        check_vma=False,
    )
