"""Scalar registers, and the `NkiScalar` that replaces them in NKI 0.7."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from maxtrn.kernels.interpreter.constants import HBM, SBUF, Engine
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import INTEGERS, NUMPY
from maxtrn.kernels.interpreter.errors import call_site, kernel_error
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import compute, read, value_of
from maxtrn.kernels.interpreter.objects import Scalar, VirtualRegister
from maxtrn.kernels.interpreter.shapes import integer
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas


def register_alloc(x: int | None = None) -> VirtualRegister:
    return VirtualRegister(written=False) if x is None else VirtualRegister(integer(x, "nisa.register_alloc"))


def _set(core: Core, dst: object, value: int | None) -> None:
    if not isinstance(dst, VirtualRegister) or dst.frozen:
        raise core.error("dst must be a register, and not a loop's index. Make one with nisa.register_alloc.")
    if core.executions or not dst.written:
        dst.value = value
        dst.written = True


def _scalar(core: Core, role: str, tensor: NkiTensor) -> None:
    checks.tensor(core, role, tensor, (SBUF, *HBM))
    checks.dtype(core, role, tensor, INTEGERS)
    if tensor.size != 1:
        raise core.error(f"a register holds one value, but {role} is {tensor}. Slice it to one element.")


def scalar_value(core: Core, role: str, value: Scalar) -> int | None:
    """Return the value of a constant or a register, or None where a dry run cannot know it."""
    if isinstance(value, VirtualRegister):
        return value_of(core, value)
    checks.constant(core, role, value, whole=True)
    return int(value)


@instruction()
def register_move(core: Core, dst: VirtualRegister, src: Scalar) -> None:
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


def _arithmetic(function: Callable[[int, int], int], reverse: bool = False, compares: bool = False) -> Any:
    def method(self: "NkiScalar", other: object) -> "NkiScalar":
        if isinstance(other, (int, np.integer)):
            limits = np.iinfo(self.dtype)
            if not limits.min <= other <= limits.max:
                raise kernel_error("NkiScalar", f"{other} does not fit {self.dtype}. Use a constant that does.")
            other = NkiScalar(int(other), self.dtype)
        if not isinstance(other, NkiScalar) or other.dtype != self.dtype:
            raise kernel_error(
                "NkiScalar", f"{other!r} cannot be combined with {self!r}. Use an int, or the same type."
            )
        if self.engine and other.engine and self.engine is not other.engine:
            raise kernel_error("NkiScalar", "the operands were loaded on different engines. Load both on one.")
        dtype = "int32" if compares else self.dtype
        engine = self.engine or other.engine
        if self.value is None or other.value is None:
            return NkiScalar(None, dtype, engine)
        exact = function(other.value, self.value) if reverse else function(self.value, other.value)
        return NkiScalar(np.array(exact % 2**32, np.uint32).view(dtype).item(), dtype, engine)

    return method


class NkiScalar(VirtualRegister):
    """An integer on the chip, with 32-bit arithmetic that wraps. A comparison gives an int32 of 0 or 1."""

    def __init__(self, value: int | None, dtype: str, engine: Engine | None = None) -> None:
        super().__init__(value, frozen=True)
        self.dtype = dtype
        self.engine = engine

    def __repr__(self) -> str:
        return f"a scalar of {self.dtype}"

    def __neg__(self) -> "NkiScalar":
        return 0 - self

    def _undocumented(self, *others: object) -> NoReturn:
        raise kernel_error("NkiScalar", "AWS documents only +, -, * and comparisons as its operators. Use those.")

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reverse=True)
    __eq__ = _arithmetic(operator.eq, compares=True)
    __ne__ = _arithmetic(operator.ne, compares=True)
    __lt__ = _arithmetic(operator.lt, compares=True)
    __le__ = _arithmetic(operator.le, compares=True)
    __gt__ = _arithmetic(operator.gt, compares=True)
    __ge__ = _arithmetic(operator.ge, compares=True)
    __truediv__ = __floordiv__ = __mod__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _undocumented
    __hash__ = object.__hash__


def _scalar_place(core: Core, role: str, tensor: NkiTensor, engine: Engine | None) -> None:
    _scalar(core, role, tensor)
    checks.dtype(core, role, tensor, ("int32", "uint32"))
    if engine is not None:
        checks.choice(core, "engine", engine, [one for one in Engine if one not in (Engine.unknown, Engine.dma)])
    if tensor.storage.is_argument:
        raise core.error(f"{role} cannot be an argument of the kernel. Go through a tile, with nisa.dma_copy.")
    tensor.storage.scalar_access = (core.instruction, call_site())
    costs.charge(core, formulas.CONTROL)


@instruction()
def scalar_load(core: Core, src: NkiTensor, engine: Engine | None = None) -> NkiScalar:
    _scalar_place(core, "src", src, engine)
    values = read(core, src)
    return NkiScalar(None if core.dry else values.item(), src.dtype, engine)


@instruction()
def scalar_store(core: Core, dst: NkiTensor, value: NkiScalar, engine: Engine | None = None) -> None:
    if not isinstance(value, NkiScalar):
        raise core.error(f"value must come from nisa.scalar_load, and is {value!r}. For a constant, use nisa.memset.")
    _scalar_place(core, "dst", dst, engine)
    checks.dtype(core, "dst", dst, (value.dtype,))
    if value.engine and value.engine is not engine:
        raise core.error(f"only the {value.engine.name} engine holds the value. Pass that as engine.")
    compute(core, dst, lambda: np.array(value.value, NUMPY[dst.dtype]))
