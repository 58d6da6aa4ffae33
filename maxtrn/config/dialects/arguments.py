"""Reads another tool's values by key, with a check of each value's type."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, overload

from maxtrn.config.fields import KIND_NAMES
from maxtrn.errors import InputError

T = TypeVar("T")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Unresolved(NamedTuple):
    """Takes the place of a value that could not be worked out. As in Hydra, that is an error only if it is read."""

    problem: str
    is_blank: bool = False  # The value is `???`, which the command line was meant to fill in.


class Arguments:
    """Another tool's values, by dotted key. A value of the wrong type is an `InputError` that names its key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def raw(self, key: str) -> Any:
        """Return the value of `key` in whatever type it has, or None if it is absent."""
        value = self.values.get(key)
        if isinstance(value, Unresolved):
            raise InputError(f"{key} {value.problem}")
        if value is None:
            for other in self.values:
                if other.startswith(f"{key}."):
                    raise InputError(f"{key} must be a single value, but it has keys under it, such as {other}.")
        return value

    @overload
    def get(self, key: str, kind: type[T], default: None = None) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """Return the value of `key` as a bool, int, float, str or list, or `default` if it is absent or null."""
        value = self.raw(key)
        if value is None:
            return default
        converted = _convert(value, kind)
        if converted is None:
            raise InputError(f"{key} must be {KIND_NAMES.get(kind, 'a list')}, not {value!r:.80}.")
        return converted

    def is_on(self, key: str, default: bool = False) -> bool:
        """Return the value of the switch `key`."""
        return self.get(key, bool, default)

    def require(self, key: str, kind: type[T]) -> T:
        """Return the value of `key`, which must be present."""
        value = self.get(key, kind)
        if value is None:
            raise InputError(f"{key} is missing. Add it to the file, or give it as an override.")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Return a whole number that is `default` or at least `least`. With no default, the key must be present.

        Other values are computed from such numbers, so they are checked here and not only as finished settings.
        """
        value = self.require(key, int) if default is None else self.get(key, int, default)
        if value < least and value != default:
            raise InputError(f"{key} must be at least {least}, not {value}.")
        return value

    def choose(self, key: str, choices: Mapping[Any, T], default: object) -> T:
        """Return our value for the tool's value of `key`. `choices` maps theirs to ours, and `default` is theirs.

        A value that is not in `choices` is refused. If the refusal is accepted, the default is used.
        """
        value = self.raw(key)
        if value is None:
            return choices[default]
        if isinstance(value, list) or value not in choices:
            self.refuse(key, f"maxtrn has {', '.join(map(str, choices))}")
            return choices[default]
        return choices[value]

    def refuse(self, key: str, why: str) -> None:
        """Report that maxtrn does not implement the value of `key`. Here that is an error; a job only records it."""
        raise InputError(f"{key} is {self.values.get(key)!r:.80}, which maxtrn does not implement: {why}.")


def unquoted(value: Any) -> Any:
    """Return the number or the switch that `value` spells, if it is such a text. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if len(value) < 100 and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _convert(value: Any, kind: type) -> Any:
    """Return `value` as a `kind`, or None if it is not one. The tools take numbers and switches as text too."""
    if kind is bool:
        return _BOOLEANS.get(str(value).lower())
    if kind is str:
        return None if isinstance(value, list) else str(value)
    if kind not in (int, float):
        return list(map(unquoted, value)) if isinstance(value, list) else None
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        return None
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return kind(number)
