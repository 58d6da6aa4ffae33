"""The registers, one to a partition, in which the scalar and vector engines keep a running reduction."""

import numpy as np
from maxtrn.kernels.interpreter.chips import PARTITIONS
from maxtrn.kernels.interpreter.constants import Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import Values, read_rows, write
from maxtrn.kernels.interpreter.operators import IDENTITIES, apply, fold
from maxtrn.kernels.interpreter.tensor import NkiTensor

_UNKNOWN = np.zeros((PARTITIONS, 1), np.float32)  # A dry run tracks only whether the registers are defined.


def _defined(core: Core, engine: Engine, partitions: int) -> np.ndarray:
    if engine not in core.accumulators:
        raise core.error(
            f"the {engine.name} engine's accumulator is undefined here. "
            "Start the reduction with reduce_cmd=nisa.reduce_cmd.reset_reduce."
        )
    return core.accumulators[engine][:partitions]


def begin(
    core: Core, engine: Engine, command: ReduceCmd, name: str, partitions: int, initial: PerPartition | None
) -> np.ndarray:
    """Reset or load the registers as `command` says, and return them as a writable view `[partitions, 1]`."""
    if command is ReduceCmd.load_reduce:
        checks.per_partition(core, "the value for load_reduce", initial, partitions)
        start = read_rows(core, initial)
    elif initial is not None:
        raise core.error(
            "an initial value has no effect without nisa.reduce_cmd.load_reduce. Drop one or add the other."
        )
    else:
        start = IDENTITIES[name]
    if command is not ReduceCmd.reduce and not core.dry:
        core.accumulators[engine] = np.full_like(_UNKNOWN, IDENTITIES[name])
        core.accumulators[engine][:partitions] = start
    elif command is not ReduceCmd.reduce:
        core.accumulators.setdefault(engine, _UNKNOWN.copy())
    return _defined(core, engine, partitions)


def accumulate(
    core: Core,
    engine: Engine,
    command: ReduceCmd,
    name: str,
    partitions: int,
    values: Values,
    result: NkiTensor | None,
    initial: PerPartition | None = None,
    negate: bool = False,
) -> None:
    """Fold fp32 `values` [partitions, n] into the registers as `command` says, then copy them to `result`."""
    if command is not ReduceCmd.idle:
        registers = begin(core, engine, command, name, partitions, initial)
        if command is not ReduceCmd.reset and not core.dry:
            registers[...] = apply(name, registers, fold(name, values))
    elif engine is Engine.vector:
        core.accumulators.pop(engine, None)  # Unlike the scalar engine's, these may change even when idle.
    if result is not None:
        checks.tile_of_size(core, "reduce_res", result, partitions, 1)
        registers = _defined(core, engine, partitions)
        write(core, result, -registers if negate else registers)
