"""The scalar engine's activation functions."""

import numpy as np
from maxtrn.kernels.interpreter.constants import TRN2, TRN3, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import NUMPY
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import accumulate
from maxtrn.kernels.interpreter.isa.checks import PerPartition
from maxtrn.kernels.interpreter.memory import Values, compute
from maxtrn.kernels.interpreter.operators import ACTIVATIONS, DOMAINS, Operator, apply
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_COMMANDS = (ReduceCmd.idle, ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.reset)
_GPSIMD_FUNCTIONS = ("sigmoid", "silu", "softplus", "exp", "log", "log1p", "sqrt", "rsqrt")
_BIAS_TYPES = tuple(dtype for dtype in NUMPY if dtype != "tfloat32")


def _activate(core: Core, name: str, x: np.ndarray, engine: Engine) -> np.ndarray:
    if name in DOMAINS and engine is Engine.scalar:
        low, high = DOMAINS[name]
        tested = np.abs(x) if name == "reciprocal" else x
        if (outside := x[(tested < low) | (tested > high)]).size:
            raise core.error(
                f"nl.{name} got {outside[0]:g}, outside its valid range of {low:.3g} to {high:.3g}. "
                "Clamp the input first."
            )
    return ACTIVATIONS[name](x)


def _reduce(
    core: Core,
    dst: NkiTensor,
    values: Values,
    op: Operator | None,
    result: NkiTensor | None,
    command: ReduceCmd,
    allowed: tuple[str, ...],
) -> None:
    checks.choice(core, "reduce_cmd", command, _COMMANDS)
    unused = op is None and command in (ReduceCmd.idle, ReduceCmd.reset)
    name = "add" if unused else checks.operator(core, "reduce_op", op, allowed, reduction=True)
    accumulate(core, Engine.scalar, command, name, dst.shape[0], values, result)


def _formula(engine: Engine, result: NkiTensor | None) -> formulas.Formula:
    if engine is Engine.gpsimd:
        return formulas.GPSIMD_UNPUBLISHED
    return formulas.SCALAR if result is None else formulas.SCALAR_WITH_RESULT


def _check_engine(core: Core, engine: Engine, name: str, dst: NkiTensor, data: NkiTensor, reduces: bool) -> None:
    checks.choice(core, "engine", engine, (Engine.scalar, Engine.gpsimd))
    if engine is Engine.scalar:
        if name == "log1p":
            raise core.error("the scalar engine has no nl.log1p. On trn3, pass engine=nisa.engine.gpsimd.")
        return
    core.require(TRN3, "an activation on the GpSimd engine", "Use the scalar engine.")
    checks.engine(core, engine, (Engine.gpsimd,), dst, data)
    if reduces or name not in _GPSIMD_FUNCTIONS:
        functions = ", nl.".join(_GPSIMD_FUNCTIONS)
        raise core.error(f"the GpSimd engine has only nl.{functions}, and no reduction. Use the scalar engine.")


def _activation(
    core: Core,
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    bias: PerPartition | None,
    scale: PerPartition,
    engine: Engine,
    reduces: bool,
) -> Values:
    checks.elementwise(core, dst, data=data)
    name = checks.operator(core, "op", op, ACTIVATIONS)
    _check_engine(core, engine, name, dst, data, reduces)
    checks.per_partition(core, "scale", scale, dst.shape[0])
    if bias is not None:
        checks.per_partition(core, "bias", bias, dst.shape[0], _BIAS_TYPES)
        if not isinstance(bias, NkiTensor):
            core.require(TRN2, "a constant bias", "Pass a [P, 1] tile.")
        if name == "reciprocal":
            core.require(TRN2, "a bias with nl.reciprocal", "Add it with nisa.tensor_scalar first.")
    return compute(
        core, dst, lambda x, a, b: _activate(core, name, x * a if b is None else x * a + b, engine), data, scale, bias
    )


@instruction()
def activation(
    core: Core,
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    bias: PerPartition | None = None,
    scale: PerPartition = 1.0,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    engine: Engine = Engine.scalar,
) -> None:
    reduces = reduce_cmd is not ReduceCmd.idle or reduce_res is not None
    values = _activation(core, dst, op, data, bias, scale, engine, reduces)
    _reduce(core, dst, values, reduce_op, reduce_res, reduce_cmd, ("add",))
    costs.charge(core, _formula(engine, reduce_res), dst)


@instruction()
def activation_reduce(
    core: Core,
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    reduce_op: Operator,
    reduce_res: NkiTensor | None,
    bias: PerPartition | None = None,
    scale: PerPartition = 1.0,
) -> None:
    values = _activation(core, dst, op, data, bias, scale, Engine.scalar, reduces=True)
    _reduce(core, dst, values, reduce_op, reduce_res, ReduceCmd.reset_reduce, ("add",))
    costs.charge(core, _formula(Engine.scalar, reduce_res), dst)


@instruction(since=TRN3)
def activate2(
    core: Core,
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    imm0: PerPartition,
    imm1: PerPartition,
    op0: Operator,
    op1: Operator,
    relu_param: PerPartition = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
    engine: Engine = Engine.scalar,
) -> None:
    checks.elementwise(core, dst, data=data)
    name = checks.operator(core, "op", op, (*ACTIVATIONS, "prelu"))
    _check_engine(core, engine, name, dst, data, reduce_cmd is not ReduceCmd.idle or reduce_res is not None)
    first = checks.operator(core, "op0", op0, ("multiply", "add", "subtract", "bypass"))
    second = checks.operator(core, "op1", op1, ("add", "subtract", "bypass") if first == "multiply" else ("bypass",))
    if (reverse0 and first == "bypass") or (reverse1 and second == "bypass"):
        raise core.error("a bypassed step cannot be reversed. Drop its reverse flag.")
    checks.per_partition(core, "imm0", imm0, dst.shape[0], None)
    checks.per_partition(core, "imm1", imm1, dst.shape[0], (imm0.dtype,) if isinstance(imm0, NkiTensor) else None)
    checks.per_partition(core, "relu_param", relu_param, dst.shape[0], None)

    def stages(x: np.ndarray, a: np.ndarray, b: np.ndarray, slope: np.ndarray) -> np.ndarray:
        x = x if first == "bypass" else apply(first, x, a, reverse0)
        x = x if second == "bypass" else apply(second, x, b, reverse1)
        return np.where(x < 0, x * slope, x) if name == "prelu" else _activate(core, name, x, engine)

    values = compute(core, dst, stages, data, imm0, imm1, relu_param)
    _reduce(core, dst, values, reduce_op, reduce_res, reduce_cmd, ("add", "maximum", "minimum", "abs_max", "abs_min"))
    costs.charge(core, _formula(engine, reduce_res).assumed("as for activation"), dst)
