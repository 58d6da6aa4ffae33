"""`results.json`: writing it and reading it back."""

import dataclasses
import functools
import json
import math
import os
import types
import typing
from typing import Any, Literal

from maxtrn.errors import InputError
from maxtrn.storage import s3
from maxtrn.tools.report.results import Curve, Results

FORMAT = "maxtrn-results"
VERSION = 1
MOST_BYTES = 64 * 2**20
_WORDS = ("NaN", "Infinity", "-Infinity")
_hints = functools.cache(typing.get_type_hints)


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. NaN and the infinities become the words that JavaScript's `Number` reads."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def document(results: Results, page: str = "") -> dict[str, Any]:
    """`page` is the name of the page that it is written beside."""
    return {"format": FORMAT, "version": VERSION, "verdict": results.verdict, "page": page, **plain(results)}


def _scalar(kind: Any, value: Any, where: str) -> Any:
    if typing.get_origin(kind) is Literal and value in typing.get_args(kind):
        return value
    if kind is str and not isinstance(value, list | dict):
        return "" if value is None else str(value)
    if kind is float and (isinstance(value, int | float) or value in _WORDS):
        return float(value)
    if kind is int and isinstance(value, int | float) and abs(value) < 2**53 and value == int(value):
        return int(value)
    raise ValueError(f"{where} cannot be {json.dumps(value)[:60]}")


def _typed(kind: Any, value: Any, where: str) -> Any:
    """The inverse of `plain`. Fields that a later release has added are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is None and not isinstance(value, dict):
        return _scalar(kind, value, where)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(arguments[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            if field.name not in value and field.default is field.default_factory:  # It has neither.
                raise ValueError(f"{where} has no {field.name}")
        hints = _hints(kind)
        made = kind(**{name: _typed(hints[name], value[name], f"{where}.{name}") for name in hints if name in value})
        if isinstance(made, Curve) and len(made.steps) != len(made.values):
            raise ValueError(f"{where} has {len(made.steps)} steps and {len(made.values)} values")
        return made
    if origin is dict and isinstance(value, dict):
        return {key: _typed(arguments[1], item, f"{where}.{key[:60]}") for key, item in value.items()}
    if origin not in (None, dict, Literal) and isinstance(value, list):
        return [_typed(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    return _scalar(kind, value, where)


def _size(path: s3.Place) -> int:
    if isinstance(path, s3.Url):
        return entry.size if (entry := path.entry()) else 0
    return path.stat().st_size


def read_document(path: s3.Place) -> dict[str, Any]:
    advice = "Give a run directory, a sweep's folder, or the results.json of a report."
    try:
        if _size(path) > MOST_BYTES:
            raise InputError(f"{path} is over {MOST_BYTES >> 20} MiB, which no results.json is. {advice}")
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON, or is cut short ({error}). {advice}") from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise InputError(f"{path} is not a results.json that maxtrn wrote. {advice}")
    return found


def read_results(path: str | os.PathLike[str]) -> Results:
    found = read_document(s3.place(path))
    try:
        if _scalar(int, found.get("version"), "version") > VERSION:
            raise InputError(f"A later release of maxtrn wrote {path}. Upgrade to read it.")
        return _typed(Results, found, "")
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is damaged: {str(error).lstrip('.')}. Restore it, or write it again.") from None
