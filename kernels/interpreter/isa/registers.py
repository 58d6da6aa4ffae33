"""Scalar registers."""

from typing import Any

import numpy as np

from maxtrn.kernels.interpreter.constants import HBM, SBUF
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import INTEGERS, NUMPY
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import compute, read, value_of
from maxtrn.kernels.interpreter.objects import VirtualRegister
from maxtrn.kernels.interpreter.shapes import integer
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas


def register_alloc(x: int | None = None) -> VirtualRegister:
    return VirtualRegister(written=False) if x is None else VirtualRegister(integer(x, "nisa.register_alloc"))


def _set(core: Core, dst: Any, value: int | None) -> None:
    if not isinstance(dst, VirtualRegister) or dst.frozen:
        raise core.error("dst must be a register, and not a loop's index. Make one with nisa.register_alloc.")
    if core.weight or not dst.written:
        dst.value, dst.written = value, True


def _scalar(core: Core, role: str, tensor: NkiTensor) -> None:
    checks.tensor(core, role, tensor, (SBUF, *HBM))
    checks.typed(core, role, tensor, INTEGERS)
    if tensor.size != 1:
        raise core.error(f"a register holds one value, but {role} is {tensor}. Slice it to one element.")


def scalar_value(core: Core, role: str, value: Any) -> int | None:
    """A constant, or what a register holds."""
    if isinstance(value, VirtualRegister):
        return value_of(core, value)
    checks.constant(core, role, value, whole=True)
    return int(value)


@instruction()
def register_move(core: Core, dst: VirtualRegister, src: Any) -> None:
    _set(core, dst, scalar_value(core, "src", src))
    costs.charge(core, formulas.CONTROL)


@instruction()
def register_load(core: Core, dst: VirtualRegister, src: NkiTensor) -> None:
    _scalar(core, "src", src)
    values = read(core, src)
    _set(core, dst, None if core.dry else values.item())
    costs.charge(core, formulas.CONTROL)


@instruction()
def register_store(core: Core, dst: NkiTensor, src: VirtualRegister) -> None:
    _scalar(core, "dst", dst)
    value = scalar_value(core, "src", src)
    compute(core, dst, lambda: np.array(value).astype(NUMPY[dst.dtype]))
    costs.charge(core, formulas.CONTROL)
