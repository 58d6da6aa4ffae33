"""Implements Hydra's syntax: `defaults` lists, overrides and `${...}` interpolation."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maxtrn.config.dialects.arguments import Unresolved, unquoted
from maxtrn.config.dialects.places import exists
from maxtrn.config.dialects.yaml_files import (
    MOST_DEPTH,
    MOST_VALUES,
    Include,
    Tree,
    check_unrepeated,
    leaves,
    merged,
    nested,
    parse,
)
from maxtrn.errors import InputError

# The functions that the tools add to OmegaConf's interpolation.
_RESOLVERS = {
    "multiply": lambda *factors: math.prod(map(_number, factors)),
    "sum": lambda *terms: sum(map(_number, terms)),
    "int_div": lambda top, bottom: _number(top) // _number(bottom),
}
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
_WORDS = {"true": True, "false": False, "null": None}
_LAUNCHER_STAGE = re.compile(r"(?<=\$\{)(training|fine_tuning|peft)\.")
# The start of a reference to another key: the dots that make it relative, and the key.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]*)(?=\s*[},\[]|\$)")


def _number(value: object) -> float:
    number = unquoted(value)
    if not isinstance(number, int | float):
        raise TypeError(f"{value!r:.40} is not a number")
    return number


def find_defaults(path: Path, tree: Tree) -> list[Include | Tree]:
    """Return the parts of a file's `defaults` list, whose items are `FILE`, `GROUP: FILE` or `GROUP@KEY: FILE`."""
    check_unrepeated(path)  # As Hydra does. Primus takes the last.
    own = {key: value for key, value in tree.items() if key != "defaults"}
    items = tree.get("defaults") or []
    if not isinstance(items, list):
        raise InputError(f"In {path}, defaults must be a list of other configs.")
    if "_self_" not in items:
        items = [*items, "_self_"]
    layers: list[Include | Tree] = []
    for item in items:
        groups = item if isinstance(item, dict) else {"": item}
        for group, name in groups.items():
            if name == "_self_":
                layers.append(own)
            elif include := _find_default(path.parent, group, name):
                layers.append(include)
    return layers


def _find_default(folder: Path, group: str, name: object) -> Include | None:
    """Return the file for `GROUP: FILE`, or None if it is null, is Hydra's own, or is optional and absent."""
    words = group.split()  # The group may follow `optional` or `override`.
    subfolder, at_sign, key = (words[-1] if words else "").partition("@")
    file = folder / subfolder / f"{str(name).removesuffix('.yaml')}.yaml"
    if not name or subfolder.startswith("hydra/") or (group.startswith("optional ") and not exists(file)):
        return None
    return Include(file, key if at_sign else subfolder.strip("./").replace("/", "."))


def apply_overrides(tree: Tree, overrides: Iterable[str]) -> Tree:
    """Return `tree` after overrides of the forms `KEY=VALUE`, `+KEY=VALUE`, `++KEY=VALUE` and `~KEY`."""
    for override in overrides:
        key, _, text = override.partition("=")
        if key.startswith("~"):
            try:
                tree = _without_key(tree, key[1:])
            except KeyError:
                raise InputError(f"{key} deletes a key that the config does not have.") from None
        else:
            tree = merged(tree, nested(key.lstrip("+"), _parse_override(text)))
    return tree


def _without_key(tree: Tree, key: str) -> Tree:
    name, _, rest = key.partition(".")
    result = dict(tree)
    if not rest:
        del result[name]
    elif isinstance(tree[name], dict):
        result[name] = _without_key(tree[name], rest)
    else:
        raise KeyError(key)
    return result


def _parse_override(text: str) -> object:
    """Parse an override's value as Hydra does. Unlike in YAML, `yes` is text and `010` is ten."""
    if text.startswith(("[", "{", "'", '"')):
        return parse(_as_yaml(text), f"The override's value {text:.60}")
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), _ESCAPE.sub(r"\1", text))


def _as_yaml(text: str) -> str:
    """Rewrite a list, a mapping or a quoted text in Hydra's syntax as YAML."""
    if text[0] in "'\"":
        return text
    text = text.replace("\\=", "=")
    if text[0] == "{":  # YAML needs a space after a key's colon. The colon of a URL is left alone.
        return re.sub(r"(?<=\w):(?=[\[/{\w.])(?!//)", ": ", text)
    # YAML needs quotes around an item that has `${...}` in it.
    return re.sub(r"(?<=[\[,])\s*([^\[\],'\"]*\$\{[^\[\],]*)", r"'\1'", text)


def interpolate(tree: Tree) -> dict[str, Any]:
    """Return the values of `tree` by dotted key, with every `${...}` filled in or else marked `Unresolved`."""
    tree = _without_launcher_stage(tree, tree.keys())
    values = dict(leaves(tree))
    _check_expansion(values)
    for name, resolver in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_resolver(name, resolver)
    try:
        config = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key} has a malformed interpolation: {_first_line(error)}.") from None
    return {key: _resolve(config, key, value) for key, value in values.items()}


def _resolve(config: DictConfig, key: str, value: Any) -> object:
    if "${" in str(value):
        try:
            value = OmegaConf.select(config, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except MissingMandatoryValue:
            value = "???"
        except (OmegaConfBaseException, RecursionError) as error:
            return Unresolved(f"cannot be worked out: {_first_line(error)}. Correct it, or override it.")
    if value == "???":
        return Unresolved(f"is ???, so it must be given, as in {key}=VALUE.", is_blank=True)
    return None if value == "None" else value


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]


def _without_launcher_stage(value: Any, top_keys: Collection[str]) -> Any:
    """Rewrite `${training.a}` as `${a}`, unless the file really has a key `training`.

    NeMo's launcher puts a file under the name of its stage, so the file's references to itself start with that name.
    """
    if isinstance(value, dict):
        return {key: _without_launcher_stage(item, top_keys) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_launcher_stage(item, top_keys) for item in value]
    if isinstance(value, str):
        return _LAUNCHER_STAGE.sub(lambda match: match[0] if match[1] in top_keys else "", value)
    return value


def _check_expansion(values: Mapping[str, object]) -> None:
    """Refuse references that form a cycle or multiply too far.

    OmegaConf limits YAML's aliases, but it resolves a reference anew at each use, so a few lines could hang it.
    """
    keys_under: dict[str, list[str]] = {}
    for key in values:
        for end in re.finditer(r"\.|$", key):
            keys_under.setdefault(key[: end.start()], []).append(key)
    costs: dict[str, int] = {}

    def cost(key: str, chain: tuple[str, ...]) -> int:
        """Return how many look-ups it takes to resolve `key`. `chain` holds the keys that wait for it."""
        if key in chain:
            raise InputError(f"These keys refer to each other in a cycle: {' -> '.join([*chain, key])}.")
        if key in costs:
            return costs[key]
        too_far = InputError(f"The interpolation in {key} expands too far. No config needs so many references.")
        if len(chain) > MOST_DEPTH:
            raise too_far
        total = 1
        for dots, name in _REFERENCE.findall(str(values[key])):
            parents = key.split(".")[: -len(dots)] if dots else []
            target = ".".join([*parents, name]).strip(".")
            total += sum(cost(other, (*chain, key)) for other in keys_under.get(target, ()))
        if total > MOST_VALUES // 20:
            raise too_far
        costs[key] = total
        return total

    if sum(cost(key, ()) for key in values) > 2 * MOST_VALUES:
        raise InputError("The config's interpolations expand too far. No config needs so many references.")
