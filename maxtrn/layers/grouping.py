"""Sorts a model's layers into groups that can be stored stacked, and into runs that can be scanned.

Layers with equal configs are of one *kind*. Kinds whose arrays have the same names and shapes, and are initialised in
the same way, are in one *group*. A group is stored as one block with a leading `layers` axis. So a windowed and a full
attention layer are two kinds in one group, and a dense layer and a layer of experts are in two groups.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from maxtrn.layers.linear import axes_of

T = TypeVar("T")
Path = tuple[Any, ...]  # The attribute names and indexes that lead from a module to something inside it.
# Builds one layer from its config. The config may be anything that can be hashed.
BlockBuilder = Callable[[Any, nnx.Rngs], nnx.Module]


def submodule(module: nnx.Module, path: Path) -> Any:
    """Returns the module or the variable that `path` leads to."""
    node: Any = module
    for key in path:
        node = getattr(node, key) if isinstance(key, str) and hasattr(node, key) else node[key]
    return node


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of layer.

    Attributes:
        number: Tells it from the other kinds of its model.
        group: The index of its group.
        attributes: The plain attributes, such as a window, in which it differs from the first kind of its group.
            Each is the path of a module, an attribute's name, and its value.
    """

    number: int
    group: int
    attributes: tuple[tuple[Path, str, object], ...] = dataclasses.field(default=(), compare=False)

    def configure(self, block: nnx.Module) -> None:
        """Turns `block`, one layer that has been sliced from the group, into the block that this kind's config builds.

        The block is changed in place, and not built anew, so that it keeps its mode and any adapters.
        """
        for path, name, value in self.attributes:
            setattr(submodule(block, path), name, value)


class Group(NamedTuple):
    """Layers that are stored as one block."""

    name: str  # The block's attribute in the stack: `block` if it is the only one, else `block_0`, `block_1`, ...
    layers: tuple[int, ...]  # The indexes of its layers in the model.


def find_kinds(make_block: BlockBuilder, configs: Sequence[Hashable]) -> tuple[Kind, ...]:
    """Returns the kind of each layer. No weights are allocated."""
    distinct_configs = list(dict.fromkeys(configs))
    if len(distinct_configs) == 1:
        return (Kind(0, 0),) * len(configs)

    kinds: dict[Hashable, Kind] = {}
    structures: list[list[tuple]] = []  # For each group.
    first_blocks: list[nnx.Module] = []
    for config in distinct_configs:
        block, structure = _trace_block(make_block, config)
        if structure not in structures:
            structures.append(structure)
            first_blocks.append(block)
        group = structures.index(structure)
        kinds[config] = Kind(len(kinds), group, tuple(_differing_attributes(block, first_blocks[group])))
    return tuple(kinds[config] for config in configs)


def find_groups(kinds: Sequence[Kind]) -> tuple[Group, ...]:
    """Returns the groups of layers of these `kinds`, in the order of their first layers."""
    count = max(kind.group for kind in kinds) + 1
    groups = []
    for group in range(count):
        layers = tuple(index for index, kind in enumerate(kinds) if kind.group == group)
        groups.append(Group("block" if count == 1 else f"block_{group}", layers))
    return tuple(groups)


def _trace_block(make_block: BlockBuilder, config: Hashable) -> tuple[nnx.Module, list[tuple]]:
    """Returns the block of `config` without its weights, and all that another must share to be stacked with it."""
    initialiser, block = jax.make_jaxpr(lambda: make_block(config, nnx.Rngs(0)), return_shape=True)()
    # One `vmap` initialises a whole group, so its layers must run one program, which also fixes the arrays' shapes.
    constants = [np.asarray(constant).tobytes() for constant in initialiser.consts]
    structure: list[tuple] = [(str(initialiser), constants)]
    for path, node in nnx.iter_graph(block):
        if isinstance(node, nnx.Variable):
            structure.append((path, type(node), axes_of(node)))
        elif isinstance(node, nnx.Module):
            structure.append((path, type(node)))
    return block, structure


def _differing_attributes(block: nnx.Module, other: nnx.Module) -> Iterator[tuple[Path, str, object]]:
    """Yields the attributes of `block` that hold no arrays, and that have another value in `other`."""
    for path, module in nnx.iter_modules(block):
        other_attributes = vars(submodule(other, path))
        for name, value in vars(module).items():
            is_flax_bookkeeping = name.startswith("_pytree__")
            if is_flax_bookkeeping or nnx.is_data(value) or isinstance(value, jax.ShapeDtypeStruct):
                continue
            if name not in other_attributes or other_attributes[name] != value:
                yield path, name, value


class Repetition(NamedTuple, Generic[T]):
    """Consecutive layers in which `period` occurs `repeats` times over."""

    period: tuple[T, ...]
    repeats: int


def find_runs(items: Sequence[T]) -> list[Repetition[T]]:
    """Cuts `items` into runs. Each is the longest repetition that starts where the last ended, or else a single item.

    Example:
        >>> [("".join(run.period), run.repeats) for run in find_runs("DDSSLSSLS")]
        [('D', 2), ('SSL', 2), ('S', 1)]
    """
    runs = []
    remaining = tuple(items)
    while remaining:
        best = Repetition(remaining[:1], 1)
        for length in range(1, len(remaining) // 2 + 1):
            period = remaining[:length]
            repeats = 1
            while remaining[repeats * length : (repeats + 1) * length] == period:
                repeats += 1
            if repeats > 1 and repeats * length > best.repeats * len(best.period):
                best = Repetition(period, repeats)
        runs.append(best)
        remaining = remaining[best.repeats * len(best.period) :]
    return runs
