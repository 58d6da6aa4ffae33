"""Reads other programs' pickles as plain data. Nothing that a pickle names is imported or called."""

import fnmatch
import io
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from maxtrn.errors import InputError, listing

Unpickled = Any  # Whatever a pickle held. Its reader checks the type.

_MAX_NESTED_TUPLES = 1000  # Counting repeats. Hashing a tuple visits every tuple inside it, which could take for ever.


class StandIn(dict):
    """Takes the place of a pickled object, and records what that object would have been made from.

    Each class or function that a pickle names becomes a subclass. If the object was a mapping, this has its items.

    Attributes:
        name: The full name of the class or function, such as `argparse.Namespace`.
        arguments: What it would have been called with.
        state: What the object's `__getstate__` returned, which is usually its attributes by name.
        elements: The object's elements, if it was a list.
    """

    name: ClassVar[str] = ""
    arguments: tuple[Unpickled, ...]
    state: Unpickled
    elements: list[Unpickled]

    def __new__(cls, *arguments: Unpickled, **keywords: Unpickled) -> "StandIn":
        instance = super().__new__(cls)
        instance.arguments = arguments
        instance.state = keywords or None
        instance.elements = []
        return instance

    def __init__(self, *arguments: Unpickled, **keywords: Unpickled) -> None:
        pass

    # Stand-ins compare by identity, so that one can be the key of a dict.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def append(self, element: Unpickled) -> None:
        self.elements.append(element)


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    """Rebuilds bytes. Protocol 2 has no type for them, and stores a call that makes them from text."""
    return text.encode("latin1")


_REPLACEMENTS = {"_codecs.encode": _bytes, "builtins.bytes": _bytes}
_CONTAINERS = (
    *(f"builtins.{name}" for name in ("set", "frozenset", "dict", "list", "tuple", "bytearray", "slice", "complex")),
    *(f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter", "deque")),
)


class _Unpickler(pickle._Unpickler):
    """Python's pure unpickler, restricted to an allow-list.

    The faster one, in C, allocates whatever memory a damaged file asks for, and lets the file change any object that it
    can name.
    """

    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)  # type: ignore[assignment]
    stack: list[Unpickled]
    proto: int
    read: Callable[[int], bytes]

    def __init__(
        self, data: bytes, name: str, inert: Collection[str], made: Mapping[str, Callable[..., Unpickled]]
    ) -> None:
        self._file = io.BytesIO(data)
        super().__init__(self._file)
        self._size = len(data)
        self._name = name
        self._inert = (*_CONTAINERS, *inert)
        self._known: dict[str, Callable[..., Unpickled]] = {**_REPLACEMENTS, **made}

    def find_class(self, module: str, name: str) -> Callable[..., Unpickled]:
        # A name at the very end of the file may have been cut in two. Later protocols read whole frames.
        if self._file.tell() == self._size and self.proto < 4:
            raise EOFError
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full not in self._known:
            if not any(fnmatch.fnmatchcase(full, pattern) for pattern in self._inert):
                raise InputError(
                    f"{self._name} names the Python object {listing([full])}, which is not on the allow-list. "
                    "Nothing in it was run. If you trust the file, save it again without that object."
                )
            self._known[full] = type("StandIn", (StandIn,), {"name": full})
        return self._known[full]

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], StandIn):
            raise pickle.UnpicklingError("it gives a state to what has none")
        self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def _with_nesting_limit(make_tuple: Callable[[_Unpickler], None]) -> Callable[[_Unpickler], None]:
    def load(unpickler: _Unpickler) -> None:
        make_tuple(unpickler)
        tuples = unpickler.stack[-1:]
        for outer in tuples:  # The list grows as the loop goes.
            tuples += [inner for inner in outer if type(inner) is tuple]
            if len(tuples) > _MAX_NESTED_TUPLES:
                raise pickle.UnpicklingError(f"it nests more than {_MAX_NESTED_TUPLES:,} tuples")

    return load


for (_opcode,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _Unpickler.dispatch[_opcode] = _with_nesting_limit(_Unpickler.dispatch[_opcode])


def read_pickle(
    data: bytes,
    name: str,
    inert: Collection[str] = (),
    *,
    made: Mapping[str, Callable[..., Unpickled]] | None = None,
    persistent: Callable[[Unpickled], Unpickled] | None = None,
) -> Unpickled:
    """Returns the value in a pickle, without running any code that the pickle names.

    Args:
        data: The pickle.
        name: Its file, for messages.
        inert: Patterns such as `tiktoken.core.*`. An object whose full name matches one becomes a `StandIn`, as do
            those of Python's own containers that a pickle builds by a call.
        made: Functions to call in place of the classes or functions with these full names.
        persistent: Returns the value of a persistent id, which is how torch refers to a tensor's storage.

    Raises:
        InputError: The pickle is damaged, or names any other object.
    """
    unpickler = _Unpickler(data, name, inert, made or {})
    if persistent:
        unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except InputError:
        raise
    except Exception as error:  # Damage can raise an error of any kind.
        cause = error if isinstance(error, pickle.UnpicklingError) else "it ends early, or is no pickle"
        raise InputError(f"{name} is damaged or cut short ({str(cause)[:120]}). Copy it again.") from None
