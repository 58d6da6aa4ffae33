"""Hydra's syntax, which NxD Training and NeMo share: `defaults`, overrides and interpolation."""

import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from omegaconf import MissingMandatoryValue, OmegaConf, __version__
from omegaconf.errors import OmegaConfBaseException

from maxtrn.config.dialects.job import Unresolved, is_here
from maxtrn.config.dialects.yaml_files import (
    MOST_DEPTH,
    MOST_VALUES,
    Tree,
    check_unrepeated,
    leaves,
    merged,
    nested,
    parse,
)
from maxtrn.errors import InputError

_RESOLVERS = {
    "multiply": lambda *factors: math.prod(map(_number, factors)),
    "sum": lambda *terms: sum(map(_number, terms)),
    "int_div": lambda top, bottom: _number(top) // _number(bottom),
}
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
# NeMo's launcher mounts a file under the name of its stage, so the file's references to itself start with that.
_STAGE = re.compile(r"(?<=\$\{)(training|fine_tuning|peft)\.")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]*)(?=\s*[},\[]|\$)")


def _number(value: Any) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r:.40} is not a number")
    return value


def defaults(path: Path, tree: Tree) -> list[tuple[Path, str] | Tree]:
    """The layers of a file's `defaults` list: `- FILE`, `- GROUP: FILE` or `- GROUP@KEY: FILE`."""
    check_unrepeated(path)  # As Hydra does. Primus takes the last.
    own = {key: value for key, value in tree.items() if key != "defaults"}
    items = tree.get("defaults") or []
    if not isinstance(items, list):
        raise InputError(f"In {path}, defaults must be a list of other configs.")
    layers: list[tuple[Path, str] | Tree] = []
    for item in items if "_self_" in items else [*items, "_self_"]:
        for group, name in item.items() if isinstance(item, dict) else [("", item)]:
            folder, at, key = (group.split() or [""])[-1].partition("@")
            file = path.parent / folder / f"{str(name).removesuffix('.yaml')}.yaml"
            if name == "_self_":
                layers.append(own)
            elif name and not folder.startswith("hydra/") and (is_here(file) or not group.startswith("optional ")):
                layers.append((file, key if at else folder.strip("./").replace("/", ".")))
    return layers


def _value(text: str) -> Any:
    """As Hydra reads it. Unlike in YAML, `yes` and `010` are no special words, and `${...}` may stand in a list."""
    if text[:1] in ("[", "{", "'", '"'):
        text = text if text[0] in "'\"" else text.replace("\\=", "=")
        spaced = re.sub(r"(?<=\w):(?=[\[/{\w.])(?!//)", ": ", text) if text[0] == "{" else text
        quoted = re.sub(r"(?<=[\[,])\s*([^\[\],'\"]*\$\{[^\[\],]*)", r"'\1'", spaced) if text[0] == "[" else spaced
        return parse(quoted, f"The override's value {text:.60}")
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "null": None}.get(text.lower(), _ESCAPE.sub(r"\1", text))


def _without(tree: Tree, key: str) -> Tree:
    name, _, rest = key.partition(".")
    if name not in tree or (rest and not isinstance(tree[name], dict)):
        raise KeyError(key)
    return tree | {name: _without(tree[name], rest)} if rest else {own: tree[own] for own in tree if own != name}


def overridden(tree: Tree, overrides: Iterable[str]) -> Tree:
    """After `KEY=VALUE`, `+KEY=VALUE`, `++KEY=VALUE` and `~KEY`."""
    for override in overrides:
        key, _, text = override.partition("=")
        if key.startswith("~"):
            try:
                tree = _without(tree, key[1:])
            except KeyError:
                raise InputError(f"{key} deletes a key that the config does not have.") from None
        else:
            tree = merged(tree, nested(key.lstrip("+"), _value(text)))
    return tree


def _check_expansion(values: dict[str, Any]) -> None:
    """OmegaConf works a reference out anew at each use, so a few lines could take it for ever."""
    costs: dict[str, int] = {}
    under: dict[str, list[str]] = {}
    for key in values:
        for end in [found.start() for found in re.finditer(r"\.|$", key)]:
            under.setdefault(key[:end], []).append(key)

    def cost(key: str, chain: tuple[str, ...]) -> int:
        if key in chain:
            raise InputError(f"These keys refer to each other in a cycle: {' -> '.join([*chain, key])}.")
        if key not in costs:
            total = 1
            for dots, name in _REFERENCE.findall(str(values[key])) if len(chain) <= MOST_DEPTH else ():
                target = ".".join([*key.split(".")[: -len(dots)], name]).strip(".") if dots else name.strip(".")
                total += sum(cost(other, (*chain, key)) for other in under.get(target, ()))
            if total > MOST_VALUES // 20 or len(chain) > MOST_DEPTH:
                raise InputError(f"The interpolation in {key} expands too far. No config needs so many references.")
            costs[key] = total
        return costs[key]

    if sum(cost(key, ()) for key in values) > 2 * MOST_VALUES:
        raise InputError("The config's interpolations expand too far. No config needs so many references.")


def _unmounted(value: Any, top: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {key: _unmounted(item, top) for key, item in value.items()}
    if isinstance(value, list):
        return [_unmounted(item, top) for item in value]
    return _STAGE.sub(lambda found: found[0] * (found[1] in top), value) if isinstance(value, str) else value


def resolved(tree: Tree) -> dict[str, Any]:
    """Dotted keys, with every `${...}` filled in."""
    tree = _unmounted(tree, tree.keys())
    values = dict(leaves(tree))
    _check_expansion(values)
    # OmegaConf 2.4 gave the newer function the older one's name.
    register = OmegaConf.register_new_resolver if __version__.startswith("2.3.") else OmegaConf.register_resolver
    for name, resolver in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            register(name, resolver)
    try:
        whole = OmegaConf.create(tree) if any("${" in str(value) for value in values.values()) else None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key} has a malformed interpolation: {_reason(error)}.") from None

    def one(key: str, value: Any) -> Any:
        try:
            if whole is not None and "${" in str(value):
                value = OmegaConf.select(whole, key, throw_on_missing=True)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except MissingMandatoryValue:
            value = "???"
        except (OmegaConfBaseException, RecursionError) as error:
            return Unresolved(f"cannot be worked out: {_reason(error)}. Correct it, or override it.")
        if value == "???":
            return Unresolved(f"is ???, so it must be given, as in {key}=VALUE.", is_blank=True)
        return None if value == "None" else value

    return {key: one(key, value) for key, value in values.items()}


def _reason(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]
