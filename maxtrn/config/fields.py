"""How a setting is declared, and how one value is checked against its declaration."""

import dataclasses
import enum
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NewType

from ml_collections import ConfigDict

from maxtrn.errors import InputError, suggest
from maxtrn.storage.files import without_secrets
from maxtrn.storage.s3.urls import check_no_secret

PathName = NewType("PathName", str)
# One path, several paths read as one, or (path, weight) pairs.
DataSpec = str | tuple[str, ...] | tuple[tuple[str, float], ...]
Options = dict[str, Any]
Names = tuple[str, ...]


class Resume(enum.Enum):
    """What a change to a setting means for a run that already has a checkpoint."""

    FIXED = "refused"
    LEARNING = "applies to the steps left"
    FREE = "free"
    BY_CONTENT = "contents must match"


@dataclasses.dataclass(frozen=True)
class Rules:
    """What is known of a setting besides its type and default."""

    doc: str
    resume: Resume
    choices: Iterable[str] | None = None
    least: float | None = None
    above: float | None = None
    below: float | None = None
    awaits_pick: bool = False  # It may be None until `train.pick` has filled it in.


def setting(default: Any, doc: str, resume: Resume = Resume.FREE, **limits: Any) -> Any:
    """A dataclass field that carries its documentation and limits."""
    metadata = {"rules": Rules(doc, resume, **limits)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def kind_of(field: dataclasses.Field) -> tuple[Any, bool]:
    """A field's type without `None`, and whether it may be `None`."""
    if field.type in (DataSpec, DataSpec | None):
        return DataSpec, field.type != DataSpec
    if typing.get_origin(field.type) in (types.UnionType, typing.Union):
        return typing.get_args(field.type)[0], True
    return field.type, False


KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    PathName: "a path",
    Names: "a list of names",
    Options: "a mapping of JSON values",
    DataSpec: "a path, a list of paths, or a {path: weight} mix",
}


def check_value(key: str, field: dataclasses.Field, value: Any) -> Any:
    """`value` in the field's own type, or an error that names `key`."""
    kind, optional = kind_of(field)
    if value is None and (optional or field.metadata["rules"].awaits_pick):
        return None
    try:
        checked = _convert(kind, value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{key} must be {KIND_NAMES[kind]}, not {without_secrets(repr(value)):.200}.") from None
    if kind in (PathName, DataSpec):
        for item in [checked] if isinstance(checked, str) else checked:
            check_no_secret(item if isinstance(item, str) else item[0], key)
    rules: Rules = field.metadata["rules"]
    if rules.choices is not None and checked not in rules.choices:
        raise InputError(f"{key} cannot be {checked!r}. {suggest(checked, rules.choices)}")
    if rules.least is not None and checked < rules.least:
        raise InputError(f"{key} must be at least {rules.least}, not {checked}.")
    if rules.above is not None and checked <= rules.above:
        raise InputError(f"{key} must be above {rules.above}, not {checked}.")
    if rules.below is not None and checked >= rules.below:
        raise InputError(f"{key} must be below {rules.below}, not {checked}.")
    if kind == DataSpec and not isinstance(checked, str):
        for path, weight in (item for item in checked if isinstance(item, tuple)):
            if weight <= 0:
                raise InputError(f"{key} gives {path} the weight {weight}. Raise it above 0 or remove it.")
    return checked


def _convert(kind: Any, value: Any) -> Any:
    if isinstance(value, ConfigDict):
        value = value.to_dict()
    if kind in (int, float):
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise TypeError
        if kind is int and value != math.floor(value):
            raise ValueError
        return kind(value)
    if kind is PathName:
        path = os.fspath(value)
        if not isinstance(path, str) or not path or "\0" in path:
            raise ValueError
        return path
    if kind == Names:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(PathName, item) for item in items)
    if kind == Options:
        # The round trip gives the values that config.json will hold, so a resume sees no false change.
        return json.loads(json.dumps({**value}, allow_nan=False, default=os.fspath))
    if kind == DataSpec:
        return _data_spec(value)
    if not isinstance(value, kind):
        raise TypeError
    return value


def _data_spec(value: Any) -> DataSpec:
    if isinstance(value, Mapping):
        value = list(value.items())
    if not isinstance(value, list | tuple):
        return _convert(PathName, value)
    if not value:
        raise ValueError
    if all(isinstance(item, list | tuple) for item in value):
        return tuple((_convert(PathName, path), _convert(float, weight)) for path, weight in value)
    if len(value) % 2 == 0 and all(isinstance(item, numbers.Real) for item in value[::2]):  # As Megatron lists a mix.
        return _data_spec(list(zip(value[1::2], value[::2], strict=True)))
    return _convert(Names, value)
