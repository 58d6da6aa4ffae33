"""The values other than tensors that kernels handle."""

import inspect
from typing import Any, NamedTuple, NoReturn

from maxtrn.kernels.interpreter.errors import kernel_error


class NKIObject:
    """The base of a kernel's own classes. A subclass acts as a dataclass whether or not it is declared one."""

    def __init_subclass__(cls) -> None:
        # AWS's compiler takes a bare `name = None` as a field, and its kernel library relies on that.
        if not inspect.get_annotations(cls):
            bare = [name for name, value in vars(cls).items() if value is None and not name.startswith("_")]
            cls.__annotations__ = dict.fromkeys(bare, Any)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        fields = getattr(type(self), "__annotations__", {})
        if len(args) > len(fields):
            raise TypeError(f"{type(self).__name__} has {len(fields)} fields but was given {len(args)} values")
        vars(self).update({name: getattr(self, name, None) for name in fields})
        vars(self).update(zip(fields, args, strict=False), **kwargs)
        if hasattr(self, "__post_init__"):
            self.__post_init__()


class DynamicSlice(NamedTuple):
    """The result of `nl.ds`: a slice whose start may be known only at run time."""

    start: Any  # An integer, a register or a tile of one index.
    size: int


class VirtualRegister(NKIObject):
    """An integer on the chip.

    Args:
        value: what it holds, or None where a dry run cannot know.
        written: whether it has been given a value.
        frozen: whether it is read-only, as a loop's index is.
    """

    def __init__(self, value: int | None = None, written: bool = True, frozen: bool = False) -> None:
        self.value = value
        self.written = written
        self.frozen = frozen

    def __repr__(self) -> str:
        return "a register"

    def _unknown(self, *others: object) -> NoReturn:
        raise kernel_error(
            "register",
            "its value is not known while the kernel is built, so Python cannot test it or compute with it. "
            "Use it as an index or a scalar_offset, or in nl.fori_loop or nl.while_loop.",
        )

    __bool__ = __int__ = __index__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = _unknown
    __hash__ = object.__hash__


Scalar = int | VirtualRegister  # A constant, or a value that is known only at run time.


class NkiInstruction(NKIObject):
    """What an instruction returns. The interpreter keeps program order, so every dependency already holds."""

    def depends_on(self, *producers: "NkiInstruction") -> "NkiInstruction":
        return self
