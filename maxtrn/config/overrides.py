"""Parses overrides from the command line, as ml-collections flags (`--config.KEY=VALUE`) or as `KEY=VALUE`."""

import re
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from maxtrn.config.checking import unknown_key
from maxtrn.config.fields import DataSpec, Names, Options, PathName, check_value, kind_of, rules_of
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError
from maxtrn.redaction import parse_literal

_BOOLEANS = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}
_WITH_COMMAS = ("rl.rewards", "train.eval_tasks")  # The lists that may be given as `a,b`.
_FLAG_OR_OVERRIDE = re.compile(r"--|[+~]*[\w.]+=")  # The start of an argument that is not a value of the flag before.


def shorten(arguments: Iterable[str]) -> list[str]:
    """Rewrite each ml-collections flag in `arguments` as `KEY=VALUE`, and leave the other arguments as they are."""
    shortened = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument.startswith("--noconfig."):
            argument = f"{argument.removeprefix('--noconfig.')}=false"
        elif argument.startswith("--config."):
            argument = argument.removeprefix("--config.")
            if "=" not in argument:
                is_switch = argument in FIELDS and kind_of(FIELDS[argument])[0] is bool
                value = "true" if is_switch else next(remaining, None)
                if value is not None:
                    argument = f"{argument}={value}"
        shortened.append(argument)
    return shortened


def gather_flags(arguments: Sequence[str]) -> list[str]:
    """Join each `--flag` in `arguments`, ours or Megatron's, to the values after it, as `--flag=VALUE`.

    A flag with no value is true. Several values are joined with spaces.
    """
    gathered = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith(("--config.", "--noconfig.")):
            (override,) = shorten([argument])
            if "=" not in override and remaining:
                override = f"{override}={remaining.pop(0)}"
            argument = f"--config.{override}"
        elif argument.startswith("--") and "=" not in argument:
            values = []
            while remaining and not _FLAG_OR_OVERRIDE.match(remaining[0]):
                values.append(remaining.pop(0))
            argument = f"{argument}={' '.join(values) if values else 'true'}"
        gathered.append(argument)
    return gathered


def is_setting(key: str) -> bool:
    """Return whether `key` can be overridden: it is a setting, or one entry of a setting that is a mapping."""
    return key in FIELDS or _is_mapping_entry(key)


def _is_mapping_entry(key: str) -> bool:
    parent = key.rpartition(".")[0]
    return parent in FIELDS and FIELDS[parent].type == Options


def apply_overrides(config: ConfigDict, overrides: Iterable[str]) -> None:
    """Change `config` in place by each of `overrides` in turn."""
    for override in shorten(overrides):
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f"The override {override!r} has no value. Write KEY=VALUE, as in train.steps=100, "
                "and put quotes around a value that has spaces or wildcards."
            )
        if _is_mapping_entry(key):
            section, name, entry = key.split(".")
            parent = f"{section}.{name}"
            mapping = check_value(parent, FIELDS[parent], config[section][name])
            assign(config, parent, {**mapping, entry: parse_literal(text)})
        elif key in FIELDS:
            assign(config, key, _parse_value(key, text))
        else:
            raise unknown_key(key)


def assign(config: ConfigDict, key: str, value: object) -> None:
    """Check `value`, and set the dotted `key` of `config` to it."""
    # Text may name a part that `run.imports` has yet to register, so `check_settings` checks it later.
    is_text = FIELDS[key].type is str and isinstance(value, str)
    section, name = key.split(".")
    config[section][name] = value if is_text else check_value(key, FIELDS[key], value)


def _parse_value(key: str, text: str) -> object:
    """Parse `text` as the type of `key`. If that fails, return the text, which the type check then refuses."""
    kind, is_optional = kind_of(FIELDS[key])
    is_choice = text in (rules_of(FIELDS[key]).choices or ())  # `none` may be one.
    if is_optional and text.lower() in ("none", "null") and not is_choice:
        return None
    if kind is bool:
        return _BOOLEANS.get(text.lower(), text)
    if kind in (str, PathName):
        return text
    value = parse_literal(text)
    if kind in (DataSpec, Names):
        # Without brackets the text is one path or name, even if it spells a number or has commas.
        is_collection = isinstance(value, list | tuple | dict) and text[0] in "[({"
        if key in _WITH_COMMAS and not is_collection:  # As `a,b`, or as the `[a,b]` that a shell leaves of ["a","b"].
            return [name.strip() for name in text.removeprefix("[").removesuffix("]").split(",")]
        return value if is_collection else text
    return value
