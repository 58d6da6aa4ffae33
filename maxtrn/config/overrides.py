"""Overrides from the command line, as ml-collections flags or in the short form."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.checking import unknown_key
from maxtrn.config.fields import DataSpec, Names, Options, PathName, check_value, kind_of
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError

_BOOLEANS = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}


def shorten(arguments: Iterable[str]) -> list[str]:
    """`arguments` with each ml-collections flag rewritten as KEY=VALUE, and the rest as they are."""
    short = []
    rest = iter(arguments)
    for argument in rest:
        if argument.startswith("--noconfig."):
            argument = f"{argument.removeprefix('--noconfig.')}=false"
        elif argument.startswith("--config."):
            argument = argument.removeprefix("--config.")
            if "=" not in argument:
                is_switch = argument in FIELDS and kind_of(FIELDS[argument])[0] is bool
                value = "true" if is_switch else next(rest, None)
                argument = argument if value is None else f"{argument}={value}"
        short.append(argument)
    return short


def gather_flags(arguments: Sequence[str]) -> list[str]:
    """`arguments` with each `--flag`, ours or Megatron's, joined to its values as `--flag=VALUE`.

    A flag with no value is true, and several values have spaces between them.
    """
    gathered, rest = [], list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument.startswith(("--config.", "--noconfig.")):
            is_whole = "=" in shorten([argument])[0]
            argument = "--config." + shorten([argument, *([] if is_whole or not rest else [rest.pop(0)])])[0]
        elif argument.startswith("--") and "=" not in argument:
            count = next((at for at, word in enumerate(rest) if re.match(r"--|[+~]*[\w.]+=", word)), len(rest))
            argument, rest = f"{argument}={' '.join(rest[:count]) if count else 'true'}", rest[count:]
        gathered.append(argument)
    return gathered


def is_setting(key: str) -> bool:
    """Whether `key` is ours to override: a setting, or one entry of a mapping."""
    parent = key.rpartition(".")[0]
    return key in FIELDS or (parent in FIELDS and FIELDS[parent].type == Options)


def apply_overrides(config: ConfigDict, overrides: Iterable[str]) -> None:
    for override in shorten(overrides):
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f"The override {override!r} has no value. Write KEY=VALUE, as in train.steps=100, "
                "and put quotes around a value that has spaces or wildcards."
            )
        parent, _, option = key.rpartition(".")
        if parent in FIELDS and FIELDS[parent].type == Options:
            section, name = parent.split(".")
            key, value = parent, {**check_value(parent, FIELDS[parent], config[section][name]), option: _literal(text)}
        elif key in FIELDS:
            value = _parse(key, text)
        else:
            raise unknown_key(key)
        assign(config, key, value)


def assign(config: ConfigDict, key: str, value: Any) -> None:
    # A name that `run.imports` is yet to register is judged later, by `resolve`.
    is_name = FIELDS[key].type is str and isinstance(value, str)
    section, name = key.split(".")
    config[section][name] = value if is_name else check_value(key, FIELDS[key], value)


def _parse(key: str, text: str) -> Any:
    """`text` as the key's type where it can be read so, else as it is, for the type check to refuse."""
    kind, optional = kind_of(FIELDS[key])
    if optional and text.lower() in ("none", "null"):
        return None
    if kind is bool:
        return _BOOLEANS.get(text.lower(), text)
    if kind in (str, PathName):
        return text
    if kind in (DataSpec, Names):
        value = _literal(text)
        return value if isinstance(value, list | tuple | dict) and text[0] in "[({" else text
    return _literal(text)


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
