"""Random numbers and dropout.

The distributions, and what a seed or a saved state repeats, are as AWS documents them. The numbers are not the chip's,
since AWS does not say how its generators use their state.
"""

from collections.abc import Collection

import numpy as np
from maxtrn.kernels.interpreter.chips import PARTITIONS
from maxtrn.kernels.interpreter.constants import ON_CHIP, SBUF, TRN2, TRN3, Engine, MemoryRegion
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, INTEGERS, NUMPY
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import compute, read
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_STATE_WORDS = {Engine.vector: 24, Engine.gpsimd: 6}  # uint32s in each partition.
_UNIFORM_TYPES = tuple(dtype for dtype in (*FLOATS, *INTEGERS) if dtype != "float8_e4m3fn")


def _seeded(engine: Engine, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**32, size=(PARTITIONS, _STATE_WORDS[engine]), dtype=np.uint32)


def _state(core: Core, engine: Engine) -> np.ndarray:
    """`[128, words]`. Before any seed it is the same in every run, and differs between engines and between cores."""
    if engine not in core.random_states:
        core.random_states[engine] = _seeded(engine, core.rank, core.index, engine.value)
    return core.random_states[engine]


def _bits(core: Core, engine: Engine, tile: NkiTensor) -> np.ndarray:
    """Draw a uint32 for each element of `tile`. Each partition draws from its own state, and advances it."""
    state = _state(core, engine)[checks.first_partition(tile) :][: tile.shape[0]]
    count = checks.free_size(tile)
    drawn = np.stack([np.random.default_rng(row).integers(2**32, size=count + len(row), dtype="u4") for row in state])
    state[...] = drawn[:, count:]
    return drawn[:, :count]


def uniform(core: Core, tile: NkiTensor) -> np.ndarray:
    """Draw an fp32 in [0, 1) for each element of `tile`."""
    return (_bits(core, Engine.vector, tile) >> 8).astype(np.float32) / 2**24


@instruction()
def rng(core: Core, dst: NkiTensor, engine: Engine = Engine.vector) -> None:
    checks.tile(core, "dst", dst)
    checks.dtype(core, "dst", dst, INTEGERS)
    checks.choice(core, "engine", engine, _STATE_WORDS)
    checks.engine(core, engine, _STATE_WORDS, dst)
    if engine is Engine.gpsimd:
        core.require(TRN2, "rng on the GpSimd engine", "Leave the engine unset.")
    compute(core, dst, lambda: _bits(core, engine, dst).astype(NUMPY[dst.dtype]))
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED if engine is Engine.gpsimd else formulas.VECTOR_UNPUBLISHED, dst)


@instruction(since=TRN3)
def rand2(core: Core, dst: NkiTensor, min: PerPartition, max: PerPartition) -> None:
    checks.tile(core, "dst", dst)
    checks.dtype(core, "dst", dst, _UNIFORM_TYPES)
    checks.per_partition(core, "min", min, dst.shape[0])
    checks.per_partition(core, "max", max, dst.shape[0])

    def draw(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        if not np.all(low < high):
            raise core.error("min is not below max. Give a range that holds something.")
        return low + (high - low) * uniform(core, dst)

    compute(core, dst, draw, min, max)
    costs.charge(core, formulas.VECTOR_FOUR_A_CYCLE, dst)


@instruction()
def dropout(core: Core, dst: NkiTensor, data: NkiTensor, prob: PerPartition) -> None:
    """Zero each element with the probability `prob`. The others are not scaled up."""
    checks.elementwise(core, dst, data=data)
    checks.dtype(core, "dst", dst, (data.dtype,))
    checks.per_partition(core, "prob", prob, dst.shape[0], checks.FP32 if data.dtype in INTEGERS else FLOATS)

    def drop(values: np.ndarray, chance: np.ndarray) -> np.ndarray:
        chance = np.asarray(chance).astype(np.float32)
        if not np.all((chance >= 0) & (chance <= 1)):
            raise core.error("prob is no probability. Keep it from 0 to 1.")
        return np.where(uniform(core, dst) < chance, np.zeros_like(values), values)

    compute(core, dst, drop, data, prob, raw=True)
    costs.charge(core, formulas.VECTOR, dst)


@instruction()
def set_rng_seed(core: Core, src_seeds: NkiTensor) -> None:
    checks.tile_of_size(core, "src_seeds", src_seeds, 1, 1)
    checks.dtype(core, "src_seeds", src_seeds, ("int32", "uint32", "float32"))
    if (seed := read(core, src_seeds)) is not None:
        core.random_states[Engine.vector] = _seeded(Engine.vector, seed.view(np.uint32).item())
    costs.charge(core, formulas.VECTOR_UNPUBLISHED, src_seeds)


def _saved_state(
    core: Core, role: str, tile: NkiTensor, engine: Engine, spaces: Collection[MemoryRegion]
) -> np.ndarray:
    """Check and charge a tile that holds states. Returns the engine's own for the same partitions."""
    checks.choice(core, "engine", engine, _STATE_WORDS)
    if engine is Engine.vector:
        core.require(TRN3, "the vector engine's state", "Use nisa.set_rng_seed, or the GpSimd engine.")
    checks.tile(core, role, tile, spaces)
    checks.tile_of_size(core, role, tile, tile.shape[0], _STATE_WORDS[engine])
    checks.dtype(core, role, tile, ("uint32",))
    checks.engine(core, engine, _STATE_WORDS, tile)
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED if engine is Engine.gpsimd else formulas.VECTOR_UNPUBLISHED, tile)
    return _state(core, engine)[checks.first_partition(tile) :][: tile.shape[0]]


@instruction(since=TRN2)
def rand_set_state(core: Core, src_seeds: NkiTensor, engine: Engine = Engine.gpsimd) -> None:
    state = _saved_state(core, "src_seeds", src_seeds, engine, (SBUF,))
    if (seeds := read(core, src_seeds)) is not None:
        state[...] = seeds.reshape(state.shape)


@instruction(since=TRN2)
def rand_get_state(core: Core, dst: NkiTensor, engine: Engine = Engine.gpsimd) -> None:
    compute(core, dst, _saved_state(core, "dst", dst, engine, ON_CHIP).copy)
