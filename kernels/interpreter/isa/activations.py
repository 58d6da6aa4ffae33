"""The scalar engine's activation functions."""

from typing import Any

import numpy as np

from maxtrn.kernels.interpreter.constants import TRN2, TRN3, Engine, ReduceCmd
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import NUMPY
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.isa.accumulator import accumulate
from maxtrn.kernels.interpreter.memory import compute
from maxtrn.kernels.interpreter.operators import ACTIVATIONS, DOMAINS, apply
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_COMMANDS = (ReduceCmd.idle, ReduceCmd.reset_reduce, ReduceCmd.reduce, ReduceCmd.reset)
_BIAS_TYPES = tuple(dtype for dtype in NUMPY if dtype != "tfloat32")


def _activate(core: Core, name: str, x: np.ndarray) -> np.ndarray:
    if name in DOMAINS:
        low, high = DOMAINS[name]
        tested = np.abs(x) if name == "reciprocal" else x
        if (outside := x[(tested < low) | (tested > high)]).size:
            raise core.error(
                f"nl.{name} got {outside[0]:g}, outside its valid range of {low:.3g} to {high:.3g}. "
                "Clamp the input first."
            )
    return ACTIVATIONS[name](x)


def _reduce(
    core: Core, dst: NkiTensor, values: Any, op: Any, result: Any, command: ReduceCmd, allowed: tuple[str, ...]
) -> None:
    checks.choice(core, "reduce_cmd", command, _COMMANDS)
    unused = op is None and command in (ReduceCmd.idle, ReduceCmd.reset)
    name = "add" if unused else checks.operator(core, "reduce_op", op, allowed, reduction=True)
    accumulate(core, Engine.scalar, command, name, dst.shape[0], values, result)


def _formula(result: NkiTensor | None) -> formulas.Formula:
    return formulas.SCALAR if result is None else formulas.SCALAR_WITH_RESULT


def _activation(core: Core, dst: NkiTensor, op: Any, data: NkiTensor, bias: Any, scale: Any) -> Any:
    checks.alike(core, dst, data=data)
    name = checks.operator(core, "op", op, ACTIVATIONS)
    checks.vector(core, "scale", scale, dst.shape[0])
    if bias is not None:
        checks.vector(core, "bias", bias, dst.shape[0], _BIAS_TYPES)
        if not isinstance(bias, NkiTensor):
            core.needs(TRN2, "a constant bias", "Pass a [P, 1] tile.")
        if name == "reciprocal":
            core.needs(TRN2, "a bias with nl.reciprocal", "Add it with nisa.tensor_scalar first.")
    return compute(
        core, dst, lambda x, a, b: _activate(core, name, x * a if b is None else x * a + b), data, scale, bias
    )


@instruction()
def activation(
    core: Core,
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
) -> None:
    _reduce(core, dst, _activation(core, dst, op, data, bias, scale), reduce_op, reduce_res, reduce_cmd, ("add",))
    costs.charge(core, _formula(reduce_res), dst)


@instruction()
def activation_reduce(
    core: Core,
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    reduce_op: Any,
    reduce_res: NkiTensor | None,
    bias: Any = None,
    scale: Any = 1.0,
) -> None:
    values = _activation(core, dst, op, data, bias, scale)
    _reduce(core, dst, values, reduce_op, reduce_res, ReduceCmd.reset_reduce, ("add",))
    costs.charge(core, _formula(reduce_res), dst)


@instruction(since=TRN3)
def activate2(
    core: Core,
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: ReduceCmd = ReduceCmd.idle,
) -> None:
    checks.alike(core, dst, data=data)
    name = checks.operator(core, "op", op, (*ACTIVATIONS, "prelu"))
    first = checks.operator(core, "op0", op0, ("multiply", "add", "subtract", "bypass"))
    second = checks.operator(core, "op1", op1, ("add", "subtract", "bypass") if first == "multiply" else ("bypass",))
    if (reverse0 and first == "bypass") or (reverse1 and second == "bypass"):
        raise core.error("a bypassed step cannot be reversed. Drop its reverse flag.")
    checks.vector(core, "imm0", imm0, dst.shape[0], None)
    checks.vector(core, "imm1", imm1, dst.shape[0], (imm0.dtype,) if isinstance(imm0, NkiTensor) else None)
    checks.vector(core, "relu_param", relu_param, dst.shape[0], None)

    def stages(x: np.ndarray, a: Any, b: Any, slope: Any) -> np.ndarray:
        x = x if first == "bypass" else apply(first, x, a, reverse0)
        x = x if second == "bypass" else apply(second, x, b, reverse1)
        return np.where(x < 0, x * slope, x) if name == "prelu" else _activate(core, name, x)

    values = compute(core, dst, stages, data, imm0, imm1, relu_param)
    _reduce(core, dst, values, reduce_op, reduce_res, reduce_cmd, ("add", "maximum", "minimum", "abs_max", "abs_min"))
    costs.charge(core, _formula(reduce_res).assumed("as for activation"), dst)
