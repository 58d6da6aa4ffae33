"""A Primus experiment as one flat set of Megatron's arguments: `extends`, `${VAR:default}`, presets and flags."""

import ast
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.config.dialects.job import is_here, local
from maxtrn.config.dialects.primus_presets import MODELS, MODULES
from maxtrn.config.dialects.yaml_files import Tree, compose, leaves
from maxtrn.errors import InputError, listing, suggest

CHECKOUT_VARIABLE = "PRIMUS_PATH"
_VARIABLE = re.compile(r"\$\{([^:{}]+)(?::([^}]*))?\}")
_OWN_KEYS = ("work_group", "user_name", "exp_name", "workspace", "framework", "config", "model")


class Experiment(NamedTuple):
    values: dict[str, Any]
    inherited: set[str]  # The keys that only a preset gave.
    misplaced: dict[str, Any]  # Keys outside `overrides`, where Primus does not look.


def scalar(text: str) -> Any:
    """Text from the environment or the command line, as the value that it spells."""
    words = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text) and len(text) < 100:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    try:
        return list(ast.literal_eval(text)) if text.startswith(("[", "(")) else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [word.strip() for word in text[1:-1].split(",")] if text[0] + text[-1] == "[]" else text


def _with_environment(value: Any, path: Path) -> Any:
    def variable(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1], found[2])) is None:
            raise InputError(f"{path} needs the environment variable {found[1]}. Set it, or write ${{NAME:default}}.")
        return text

    if isinstance(value, dict):
        return {key: _with_environment(item, path) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_environment(item, path) for item in value]
    return scalar(_VARIABLE.sub(variable, value)) if isinstance(value, str) and _VARIABLE.search(value) else value


def extends(path: Path, tree: Tree) -> list[tuple[Path, str] | Tree]:
    tree = _with_environment(tree, path)
    names = tree.pop("extends", None) or []
    return [*((path.parent / str(name), "") for name in (names if isinstance(names, list) else [names])), tree]


def find_presets(path: Path, checkout: str | None) -> Path | None:
    """`primus/configs` in the checkout that was named, or else in one that the experiment lies in."""
    given = checkout or os.environ.get(CHECKOUT_VARIABLE)
    roots = [local(given)] if given else path.absolute().parents
    inside = ("primus/configs", "configs", "") if given else ("primus/configs",)
    found = next((root / rest for root in roots for rest in inside if is_here(root, rest, "modules/megatron")), None)
    if given and not found:
        raise InputError(f"{given} is not a Primus checkout: it has no primus/configs/modules/megatron.")
    return found


def _preset(kind: str, given: Any, presets: Path | None, beside: Path) -> dict[str, Any]:
    if not given:
        return {}
    name, table = re.sub(r"\.ya?ml$", "", str(given)), {"models": MODELS, "modules": MODULES}[kind]
    file = str(given) if name != given else f"{name}.yaml"
    if presets and is_here(presets, kind, "megatron", file):
        return dict(leaves(compose(presets / kind / "megatron" / file, extends)))
    if name in table:
        return table[name]
    if is_here(beside, file):
        return dict(leaves(compose(beside / file, extends)))
    where = f"neither {presets} nor maxtrn's table has" if presets else "maxtrn's table lacks"
    raise InputError(
        f"It names the preset {name}, which {where}. Give a checkout that has it, with --primus FOLDER. "
        + suggest(name, table)
    )


def experiment(path: Path, overrides: Iterable[str], checkout: str | None) -> Experiment:
    """`overrides` are KEY=VALUE."""
    tree = compose(path, extends)
    modules = tree.pop("modules", None)
    if not isinstance(modules, dict) or not all(isinstance(module, dict) for module in modules.values()) or not modules:
        raise InputError("modules must hold pre_trainer or post_trainer, with its framework, config and model.")
    if len(modules) > 1:
        raise InputError(f"It has the modules {listing(modules)}, and a run is one. Give each a file of its own.")
    module = dict(next(iter(modules.values())))
    written = module.pop("overrides", None) or {}
    if not isinstance(written, dict):
        raise InputError("The module's overrides must be a mapping of Megatron's arguments.")
    flags = {}
    for key, _, text in (override.partition("=") for override in overrides):
        flags[re.sub(r"^modules\.\w+\.(overrides\.)?", "", key)] = scalar(text.strip())
    outer = {**dict(leaves(tree)), **dict(leaves(module))}
    own = {key: value for key, value in outer.items() if key in _OWN_KEYS} | dict(leaves(written)) | flags
    if own.get("framework") != "megatron":
        raise InputError(f"Its framework is {own.get('framework')!r}. Of Primus's back ends, only megatron translates.")
    presets = find_presets(path, checkout)
    inherited = {
        **_preset("models", own.get("model"), presets, path.parent),
        **_preset("modules", own.get("config"), presets, path.parent),
    }
    misplaced = {key: value for key, value in outer.items() if key not in (*_OWN_KEYS, *flags)}
    values = own | {key: value for key, value in inherited.items() if key not in own}
    return Experiment(values, inherited.keys() - own.keys(), misplaced)
