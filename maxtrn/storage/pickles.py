"""Reading other programs' pickles as data. Nothing that one names is imported or called."""

import fnmatch
import io
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from maxtrn.errors import InputError, listing

_MOST_TUPLES = 1000  # Inside one another, counting repeats: hashing a tuple visits every one.


class StandIn(dict):
    """In place of an object: what it was to be made from. If it is a mapping, its items are this one's.

    Each class or function that a pickle names becomes a subclass, whose `name` is as in `argparse.Namespace`.
    """

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any  # What `__getstate__` gave: as a rule, the attributes by name.
    elements: list[Any]  # If it is a list.

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        made = super().__new__(cls)
        made.arguments, made.state, made.elements = arguments, keywords or None, []
        return made

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    # By identity, so that one can be a key.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def append(self, element: Any) -> None:
        self.elements.append(element)


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    """Protocol 2 has no bytes, and writes a call that makes them from text."""
    return text.encode("latin1")


_PLAIN = {"_codecs.encode": _bytes, "builtins.bytes": _bytes}
_CONTAINERS = (
    *(f"builtins.{name}" for name in ("set", "frozenset", "dict", "list", "tuple", "bytearray", "slice", "complex")),
    *(f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter", "deque")),
)


# The one in C sets aside whatever memory a damaged file asks for, and lets it change any object that it can name.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    proto: int
    read: Callable[[int], bytes]

    def __init__(self, data: bytes, name: str, inert: Collection[str], made: Mapping[str, Callable[..., Any]]) -> None:
        self._file, self._size = io.BytesIO(data), len(data)
        super().__init__(self._file)
        self._name, self._inert, self._known = name, (*_CONTAINERS, *inert), {**_PLAIN, **made}

    def find_class(self, module: str, name: str) -> Any:
        if self._file.tell() == self._size and self.proto < 4:  # Later protocols read whole frames.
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

    dispatch[pickle.BUILD[0]], dispatch[pickle.BYTEARRAY8[0]] = _build, _bytearray


def _bounded(make_tuple: Callable[[Any], None]) -> Any:
    def load(unpickler: _Unpickler) -> None:
        make_tuple(unpickler)
        found = unpickler.stack[-1:]
        for outer in found:
            found += [inner for inner in outer if type(inner) is tuple]
            if len(found) > _MOST_TUPLES:
                raise pickle.UnpicklingError(f"it nests more than {_MOST_TUPLES:,} tuples")

    return load


for (_code,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _Unpickler.dispatch[_code] = _bounded(_Unpickler.dispatch[_code])


def read_pickle(
    data: bytes,
    name: str,
    inert: Collection[str] = (),
    *,
    made: Mapping[str, Callable[..., Any]] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """The plain values in `data`, which is the file `name`. An object that is not allowed is an `InputError`.

    Those whose dotted names match a pattern of `inert`, such as `tiktoken.core.*`, become `StandIn`s, as do Python's
    own containers but for the plain ones. `made` has functions of ours to call in the place of others. `persistent`
    gives the value of a persistent id.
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
