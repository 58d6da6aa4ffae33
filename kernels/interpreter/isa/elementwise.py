"""Copies and elementwise arithmetic on tiles."""

import numpy as np
from maxtrn.kernels.interpreter.constants import PSUM, TRN1, TRN2, TRN3, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import FLOATS, INTEGERS, NUMPY, PACKED
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import accumulate
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import compute, write
from maxtrn.kernels.interpreter.operators import ARITHMETIC, BITVEC, FUNCTIONS, UNARY, Operator, apply, apply_bits
from maxtrn.kernels.interpreter.storage import WRITTEN, ZEROED
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_ENGINES = (Engine.vector, Engine.scalar, Engine.gpsimd)
_BINARY = {**ARITHMETIC, **BITVEC, "power": None}
_FLOAT_STEPS = {**ARITHMETIC, **UNARY}
_BIT_STEPS = {**BITVEC, "invert": None}
_STEPS = {**_FLOAT_STEPS, **_BIT_STEPS}
_WIDE_INTEGERS = ("int32", "uint32")


@instruction()
def tensor_copy(core: Core, dst: NkiTensor, src: NkiTensor, engine: Engine = Engine.unknown) -> None:
    checks.elementwise(core, dst, src=src)
    checks.engine(core, engine, _ENGINES, dst, src)
    if engine is Engine.scalar:
        core.require(TRN2, "a copy on the scalar engine", "Use nisa.activation with op=nl.copy.")
    compute(core, dst, lambda x: x, src, raw=True)
    costs.tensor_copy(core, dst, src, engine)


@instruction()
def memset(core: Core, dst: NkiTensor, value: float, engine: Engine = Engine.unknown) -> None:
    checks.tile(core, "dst", dst, takes_packed=True)
    checks.engine(core, engine, (Engine.vector, Engine.gpsimd), dst)
    fill(core, dst, value)
    costs.memset(core, dst, value, engine)


def fill(core: Core, dst: NkiTensor, value: float) -> None:
    """Write one value to all of `dst`, at no cost."""
    if dst.dtype in PACKED:
        if value != 0:
            raise core.error(f"{dst.dtype} cannot be filled with {value!r}. Use 0.")
        dst = dst.view(NUMPY[dst.dtype].name)
        value = 0
    whole = dst.dtype in INTEGERS
    checks.constant(core, f"the value for {dst.dtype}", value, whole)
    values = np.array(value).astype(NUMPY[dst.dtype] if whole else np.float32)
    write(core, dst, values, ZEROED if value == 0 and dst.buffer is PSUM else WRITTEN)


@instruction()
def reciprocal(core: Core, dst: NkiTensor, data: NkiTensor) -> None:
    checks.elementwise(core, dst, data=data)
    compute(core, dst, np.reciprocal, data)
    costs.charge(core, formulas.RECIPROCAL, dst)


@instruction()
def tensor_tensor(
    core: Core, dst: NkiTensor, data1: NkiTensor, data2: NkiTensor, op: Operator, engine: Engine = Engine.unknown
) -> None:
    checks.elementwise(core, dst, data1=data1, data2=data2)
    name = checks.operator(core, "op", op, _BINARY)
    tiles = (dst, data1, data2)
    checks.engine(core, engine, (Engine.gpsimd,) if name == "power" else (Engine.vector, Engine.gpsimd), *tiles)
    if name == "power":
        checks.engine(core, Engine.gpsimd, _ENGINES, *tiles)
    on_gpsimd = engine is Engine.gpsimd or name == "power"
    if name in BITVEC:
        for operand in tiles:
            checks.dtype(core, "every operand of a bitvec operator", operand, INTEGERS)
        compute(core, dst, lambda x, y: apply_bits(name, x, y).astype(NUMPY[dst.dtype]), data1, data2, raw=True)
    elif (
        dst.dtype in _WIDE_INTEGERS
        and engine is not Engine.vector
        and all(tile.dtype in _WIDE_INTEGERS and tile.buffer is not PSUM for tile in tiles)
        and name != "power"
    ):
        # The GpSimd engine has integer arithmetic, so these stay exact beyond 2**24.
        on_gpsimd = True
        compute(core, dst, lambda x, y: FUNCTIONS[name](x, y).astype(NUMPY[dst.dtype]), data1, data2, raw=True)
    else:
        compute(core, dst, lambda x, y: apply(name, x, y), data1, data2)
    costs.tensor_tensor(core, dst, data1, data2, name, on_gpsimd)


def _operand(core: Core, role: str, name: str, value: PerPartition | None, partitions: int) -> None:
    """Check the second operand of the operator `name`."""
    if name in UNARY or name == "invert":
        if name in ("square", "relu"):
            core.require(TRN3, f"nl.{name} in this instruction", "Use nisa.activation.")
        if value is not None and not (isinstance(value, checks.NUMBERS) and value == 0):
            raise core.error(f"nl.{name} is unary, so {role} has no effect. Pass None or 0.")
    elif name not in BITVEC:
        checks.per_partition(core, role, value, partitions)
    elif isinstance(value, NkiTensor):
        checks.per_partition(core, role, value, partitions, INTEGERS)
    else:
        checks.constant(core, role, value, whole=True)


@instruction()
def tensor_scalar(
    core: Core,
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: PerPartition | None,
    reverse0: bool = False,
    op1: Operator | None = None,
    operand1: PerPartition | None = None,
    reverse1: bool = False,
    engine: Engine = Engine.unknown,
) -> None:
    checks.elementwise(core, dst, data=data)
    first = checks.operator(core, "op0", op0, _STEPS)
    second = ""
    bits = first in _BIT_STEPS
    _operand(core, "operand0", first, operand0, dst.shape[0])
    if op1 is not None:
        second = checks.operator(core, "op1", op1, _BIT_STEPS if bits else _FLOAT_STEPS)
        _operand(core, "operand1", second, operand1, dst.shape[0])
    elif operand1 is not None:
        raise core.error("operand1 is given without op1. Give both or neither.")
    if first == "rsqrt":
        checks.engine(core, engine, (Engine.gpsimd,))
        checks.engine(core, Engine.gpsimd, _ENGINES, dst, data, operand0, operand1)
    else:
        checks.engine(core, engine, (Engine.vector,) if bits else (Engine.vector, Engine.scalar))
    affine = (first, second) in (("multiply", "add"), ("multiply", ""), ("add", ""))
    if engine is Engine.scalar and (core.version is TRN1 or not affine):
        core.require(TRN2 if affine else TRN3, f"nl.{first} on the scalar engine", "Leave the engine unset.")
    if bits:
        checks.dtype(core, "data of a bitvec operator", data, INTEGERS)
        checks.dtype(core, "dst of a bitvec operator", dst, INTEGERS)

    def steps(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        step = apply_bits if bits else apply
        x = step(first, x, a, reverse0)
        x = step(second, x, b, reverse1) if second else x
        return x.astype(NUMPY[dst.dtype]) if bits else x

    compute(core, dst, steps, data, operand0, operand1, raw=bits)
    if first == "rsqrt":
        costs.charge(core, formulas.GPSIMD_RSQRT, dst)
    else:
        costs.tensor_scalar(core, dst, data, engine)


@instruction()
def scalar_tensor_tensor(
    core: Core,
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: PerPartition,
    op1: Operator,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
) -> None:
    checks.elementwise(core, dst, data=data, operand1=operand1)
    checks.per_partition(core, "operand0", operand0, dst.shape[0], None)
    first = checks.operator(core, "op0", op0, ARITHMETIC)
    second = checks.operator(core, "op1", op1, ARITHMETIC)
    compute(
        core, dst, lambda x, a, y: apply(second, apply(first, x, a, reverse0), y, reverse1), data, operand0, operand1
    )
    costs.scalar_tensor_tensor(core, data, operand1, (first, second))


@instruction()
def tensor_scalar_reduce(
    core: Core,
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: PerPartition,
    reduce_op: Operator,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: ReduceCmd = ReduceCmd.reset_reduce,
    reduce_init: PerPartition | None = None,
    reduce_res_negate: bool = False,
) -> None:
    checks.elementwise(core, dst, data=data)
    name = checks.operator(core, "op0", op0, _FLOAT_STEPS)
    partitions = dst.shape[0]
    _operand(core, "operand0", name, operand0, partitions)
    fold = checks.operator(core, "reduce_op", reduce_op, ("add", "multiply", "maximum", "minimum"), reduction=True)
    checks.choice(core, "reduce_cmd", reduce_cmd, (ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.load_reduce))
    if reverse0:
        raise core.error("NKI does not support reverse0 here. Use nisa.tensor_scalar and then nisa.tensor_reduce.")
    values = compute(core, dst, lambda x, a: apply(name, x, a), data, operand0)
    accumulate(core, Engine.vector, reduce_cmd, fold, partitions, values, reduce_res, reduce_init, reduce_res_negate)
    costs.charge(core, formulas.VECTOR if reduce_res is None else formulas.VECTOR_WITH_RESULT, dst)


@instruction(since=TRN3)
def exponential(
    core: Core,
    dst: NkiTensor,
    src: NkiTensor,
    max_value: PerPartition = 0.0,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    reduce_init: PerPartition = 0.0,
) -> None:
    checks.elementwise(core, dst, src=src)
    checks.per_partition(core, "max_value", max_value, dst.shape[0])
    checks.choice(core, "reduce_cmd", reduce_cmd, [command for command in ReduceCmd if command is not ReduceCmd.reset])
    initial = None if reduce_cmd is not ReduceCmd.load_reduce and reduce_init == 0 else reduce_init
    values = compute(core, dst, lambda x, peak: np.exp(x - peak), src, max_value)
    accumulate(core, Engine.vector, reduce_cmd, "add", dst.shape[0], values, reduce_res, initial)
    if reduce_res is not None:
        checks.dtype(core, "reduce_res", reduce_res, FLOATS)
    costs.charge(core, formulas.VECTOR_FOUR_A_CYCLE, dst)
