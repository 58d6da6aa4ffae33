"""The rules on operands that many instructions share.

Each check raises a `KernelError` for the current instruction. `role` is how the message names the operand.
"""

import enum
from collections.abc import Collection
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.constants import ON_CHIP, PSUM, TRN3, Engine, MemoryRegion
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.dtypes import PACKED
from maxtrn.kernels.interpreter.operators import Operator
from maxtrn.kernels.interpreter.tensor import NkiTensor

Unchecked = Any  # Whatever a kernel passed as an operand.
PerPartition = NkiTensor | float  # A tile [P, 1] with one value for each partition, or one constant for them all.

FP32 = ("float32",)
NUMBERS = (int, float, np.integer, np.floating)


def free_size(tile: NkiTensor) -> int:
    """Return the number of elements in each partition."""
    return tile.size // tile.shape[0]


def first_partition(tile: NkiTensor) -> int:
    return tile.offset // tile.strides[0] + (tile.storage.address or (0, 0))[0]


def tensor(core: Core, role: str, value: Unchecked, spaces: Collection[MemoryRegion]) -> None:
    """Check that `value` is a tensor in one of the memories `spaces`."""
    if type(value) is not NkiTensor:
        raise core.error(f"{role} must be a tensor, not {value!r}. Instructions write into dst and return no tile.")
    if value.buffer not in spaces:
        route = "nisa.tensor_copy" if value.storage.on_chip and PSUM in (value.buffer, *spaces) else "nisa.dma_copy"
        names = " or ".join(space.name for space in spaces)
        raise core.error(f"{role} must be in {names}, but is {value}. Go through a tile there, with {route}.")


def tile(
    core: Core, role: str, value: Unchecked, spaces: Collection[MemoryRegion] = ON_CHIP, takes_packed: bool = False
) -> None:
    """Check that a compute engine can take `value` as an operand. DMA does not have these limits."""
    if type(value) is not NkiTensor or value.buffer not in spaces:
        tensor(core, role, value, spaces)
    if value.dtype in PACKED and not takes_packed:
        raise core.error(f"{role} is {value}, a type for the MX instructions alone. Move its bits as an integer view.")
    start = first_partition(value)
    count = value.shape[0]
    if count > 64:
        step = 128
    elif count > 32:
        step = 64
    else:
        step = 32
    if start % step:
        raise core.error(
            f"{role} starts at partition {start}, but {count} partitions must start at a multiple of {step}. "
            "Move the rows with nisa.dma_copy."
        )
    if len(value.shape) > 5:
        raise core.error(f"{role} is {value}, but an engine walks at most four free axes. Merge some.")


def tile_of_size(
    core: Core, role: str, value: Unchecked, partitions: int, elements: int, spaces: Collection[MemoryRegion] = ON_CHIP
) -> None:
    """Check that `value` is a `tile` with `elements` in each of its `partitions`."""
    tile(core, role, value, spaces)
    if value.shape[0] != partitions or value.size != partitions * elements:
        raise core.error(
            f"{role} is {value}, but must have {partitions} partitions of {elements} elements. "
            "Nothing is broadcast, so slice the operands to match."
        )


def elementwise(core: Core, dst: Unchecked, spaces: Collection[MemoryRegion] = ON_CHIP, **sources: Unchecked) -> None:
    """Check that the sources have the size of `dst`, and that at most one of them is in PSUM."""
    tile(core, "dst", dst, spaces)
    partitions = dst.shape[0]
    in_psum = 0
    for role, source in sources.items():
        tile_of_size(core, role, source, partitions, dst.size // partitions, spaces)
        in_psum += source.buffer is PSUM
    if in_psum > 1:
        raise core.error(f"{' and '.join(sources)} cannot both be in PSUM. Copy one to SBUF first.")


def dtype(core: Core, role: str, value: NkiTensor, allowed: Collection[str]) -> None:
    if value.dtype not in allowed:
        raise core.error(f"{role} must be {' or '.join(allowed)}, not {value.dtype}. Allocate or cast it so.")


def constant(core: Core, role: str, value: Unchecked, whole: bool = False) -> None:
    if not isinstance(value, (int, np.integer) if whole else NUMBERS):
        raise core.error(f"{role} must be {'an integer' if whole else 'a number'}, not {value!r}. Pass a constant.")


def per_partition(
    core: Core, role: str, value: Unchecked, partitions: int, allowed: Collection[str] | None = FP32
) -> None:
    """Check that `value` is a constant, or a tile with one element in each partition and one of the `allowed` types."""
    if not isinstance(value, NUMBERS):
        tile_of_size(core, role, value, partitions, 1)
        if allowed:
            dtype(core, role, value, allowed)


def in_range(core: Core, subject: str, count: int, most: int, least: int = 1) -> None:
    if not least <= count <= most:
        raise core.error(f"{subject} is {count}, but must be from {least} to {most}. Tile the work to fit.")


def choice(core: Core, role: str, value: Unchecked, allowed: Collection[enum.Enum]) -> None:
    """Check that `value` is among the `allowed` members of the enumeration `nisa.<role>`."""
    if value not in allowed:
        names = ", ".join(f"nisa.{role}.{option.name}" for option in allowed)
        raise core.error(f"{role} cannot be {getattr(value, 'name', value)!r} here. Use one of {names}.")


def engine(core: Core, value: Unchecked, allowed: Collection[Engine], *operands: Unchecked) -> None:
    """Check that the engine is unset or `allowed`, and that it can reach the operands."""
    if value is not Engine.unknown:
        choice(core, "engine", value, allowed)
    if value is Engine.gpsimd and any(getattr(operand, "buffer", None) is PSUM for operand in operands):
        raise core.error("this runs on the GpSimd engine, which cannot reach PSUM. Copy the tile to SBUF first.")


def operator(core: Core, role: str, value: Unchecked, allowed: Collection[str], reduction: bool = False) -> str:
    """Check that `value` is one of the `allowed` operators, and return its name.

    A `reduction` also takes `nl.max` and `nl.min`, as `maximum` and `minimum`.
    """
    name = value.__name__ if type(value) is Operator else ""
    if reduction and name in ("max", "min"):
        name = "maximum" if name == "max" else "minimum"
    if name not in allowed:
        fix = "Multiply by nisa.reciprocal." if name == "divide" else f"Use nl.{', nl.'.join(allowed)}."
        raise core.error(f"{role} cannot be {value!r} in this instruction. {fix}")
    if name in ("abs_max", "abs_min"):
        core.require(TRN3, f"nl.{name}")
    return name
