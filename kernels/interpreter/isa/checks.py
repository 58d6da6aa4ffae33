"""The rules on operands that many instructions share."""

from collections.abc import Collection
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.constants import ON_CHIP, PSUM, TRN3, Engine, MemoryRegion
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.dtypes import PACKED
from maxtrn.kernels.interpreter.operators import Token
from maxtrn.kernels.interpreter.tensor import NkiTensor

FP32 = ("float32",)
NUMBERS = (int, float, np.integer, np.floating)


def free(tile: NkiTensor) -> int:
    """Elements in each partition."""
    return tile.size // tile.shape[0]


def first_partition(tile: NkiTensor) -> int:
    return tile.offset // tile.strides[0] + (tile.storage.address or (0, 0))[0]


def tensor(core: Core, role: str, value: Any, spaces: Collection[MemoryRegion]) -> None:
    if type(value) is not NkiTensor:
        raise core.error(f"{role} must be a tensor, not {value!r}. Instructions write into dst and return no tile.")
    if value.buffer not in spaces:
        route = "nisa.tensor_copy" if value.storage.on_chip and PSUM in (value.buffer, *spaces) else "nisa.dma_copy"
        names = " or ".join(space.name for space in spaces)
        raise core.error(f"{role} must be in {names}, but is {value}. Go through a tile there, with {route}.")


def tile(
    core: Core, role: str, value: Any, spaces: Collection[MemoryRegion] = ON_CHIP, takes_packed: bool = False
) -> None:
    """An operand of a compute engine. DMA is free of these limits."""
    if type(value) is not NkiTensor or value.buffer not in spaces:
        tensor(core, role, value, spaces)
    if value.dtype in PACKED and not takes_packed:
        raise core.error(f"{role} is {value}, a type for the MX instructions alone. Move its bits as an integer view.")
    start, count = first_partition(value), value.shape[0]
    if start and start % (step := 128 if count > 64 else 64 if count > 32 else 32):
        raise core.error(
            f"{role} starts at partition {start}, but {count} partitions must start at a multiple of {step}. "
            "Move the rows with nisa.dma_copy."
        )
    if len(value.shape) > 5:
        raise core.error(f"{role} is {value}, but an engine walks at most four free axes. Merge some.")


def sized(
    core: Core, role: str, value: Any, partitions: int, elements: int, spaces: Collection[MemoryRegion] = ON_CHIP
) -> None:
    tile(core, role, value, spaces)
    if value.shape[0] != partitions or value.size != partitions * elements:
        raise core.error(
            f"{role} is {value}, but must have {partitions} partitions of {elements} elements. "
            "Nothing is broadcast, so slice the operands to match."
        )


def alike(core: Core, dst: Any, spaces: Collection[MemoryRegion] = ON_CHIP, **sources: Any) -> None:
    """The operands of an elementwise instruction. Only one of the sources can stream from PSUM."""
    tile(core, "dst", dst, spaces)
    partitions, in_psum = dst.shape[0], 0
    for role, source in sources.items():
        sized(core, role, source, partitions, dst.size // partitions, spaces)
        in_psum += source.buffer is PSUM
    if in_psum > 1:
        raise core.error(f"{' and '.join(sources)} cannot both be in PSUM. Copy one to SBUF first.")


def typed(core: Core, role: str, value: NkiTensor, allowed: Collection[str]) -> None:
    if value.dtype not in allowed:
        raise core.error(f"{role} must be {' or '.join(allowed)}, not {value.dtype}. Allocate or cast it so.")


def constant(core: Core, role: str, value: Any, whole: bool = False) -> None:
    if not isinstance(value, (int, np.integer) if whole else NUMBERS):
        raise core.error(f"{role} must be {'an integer' if whole else 'a number'}, not {value!r}. Pass a constant.")


def vector(core: Core, role: str, value: Any, partitions: int, allowed: Collection[str] | None = FP32) -> None:
    """A constant, or a tile with one element in each partition."""
    if not isinstance(value, NUMBERS):
        sized(core, role, value, partitions, 1)
        if allowed:
            typed(core, role, value, allowed)


def within(core: Core, subject: str, count: int, most: int, least: int = 1) -> None:
    if not least <= count <= most:
        raise core.error(f"{subject} is {count}, but must be from {least} to {most}. Tile the work to fit.")


def choice(core: Core, role: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        names = ", ".join(f"nisa.{role}.{option.name}" for option in allowed)
        raise core.error(f"{role} cannot be {getattr(value, 'name', value)!r} here. Use one of {names}.")


def engine(core: Core, value: Any, allowed: Collection[Engine], *operands: Any) -> None:
    if value is not Engine.unknown:
        choice(core, "engine", value, allowed)
    if value is Engine.gpsimd and any(getattr(operand, "buffer", None) is PSUM for operand in operands):
        raise core.error("this runs on the GpSimd engine, which cannot reach PSUM. Copy the tile to SBUF first.")


def operator(core: Core, role: str, token: Any, allowed: Collection[str], reduction: bool = False) -> str:
    """The name of the operator that `token` stands for."""
    name = token.__name__ if type(token) is Token else ""
    if reduction and name in ("max", "min"):
        name += "imum"
    if name not in allowed:
        fix = "Multiply by nisa.reciprocal." if name == "divide" else f"Use nl.{', nl.'.join(allowed)}."
        raise core.error(f"{role} cannot be {token!r} in this instruction. {fix}")
    if name in ("abs_max", "abs_min"):
        core.needs(TRN3, f"nl.{name}")
    return name
