"""Reads a Primus experiment as one flat set of Megatron's arguments.

That takes following `extends`, filling in `${VAR:default}`, adding the presets and applying the flags.
"""

import ast
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.config.dialects.arguments import unquoted
from maxtrn.config.dialects.places import exists, local_path
from maxtrn.config.dialects.primus_presets import MODELS, MODULES
from maxtrn.config.dialects.yaml_files import Include, Tree, compose, leaves
from maxtrn.errors import InputError, listing, suggest
from maxtrn.redaction import remember_variables

_VARIABLE = re.compile(r"\$\{([^:{}]+)(?::([^}]*))?\}")
# The only keys that Primus reads outside a module's `overrides`.
_EXPERIMENT_KEYS = ("work_group", "user_name", "exp_name", "workspace", "framework", "config", "model")


class Experiment(NamedTuple):
    """An experiment's values, by dotted key."""

    values: dict[str, Any]
    inherited: set[str]  # The keys that only a preset gave.
    misplaced: dict[str, Any]  # The keys outside `overrides`, where Primus does not look.


def read_experiment(path: Path, overrides: Iterable[str], checkout: str | None) -> Experiment:
    """Read the experiment at `path`. `overrides` are `KEY=VALUE`, and `checkout` is the folder from `--primus`."""
    tree = compose(path, _find_extended)
    module = _only_module(tree.pop("modules", None))
    written = module.pop("overrides", None) or {}
    if not isinstance(written, dict):
        raise InputError("The module's overrides must be a mapping of Megatron's arguments.")
    flags = {}
    for override in overrides:
        key, _, text = override.partition("=")
        flags[without_module_prefix(key)] = _parse_text(text.strip())

    outside = dict(leaves(tree)) | dict(leaves(module))
    own = {key: value for key, value in outside.items() if key in _EXPERIMENT_KEYS} | dict(leaves(written)) | flags
    if own.get("framework") != "megatron":
        raise InputError(f"Its framework is {own.get('framework')!r}. Of Primus's back ends, only megatron translates.")
    presets = _find_presets(path, checkout)
    from_presets = {
        **_read_preset("models", own.get("model"), presets, path.parent),
        **_read_preset("modules", own.get("config"), presets, path.parent),
    }
    inherited = {key: value for key, value in from_presets.items() if key not in own}
    misplaced = {key: value for key, value in outside.items() if key not in _EXPERIMENT_KEYS and key not in flags}
    return Experiment(own | inherited, set(inherited), misplaced)


def without_module_prefix(key: str) -> str:
    """Shorten an override's key such as `modules.pre_trainer.overrides.lr` to `lr`."""
    return re.sub(r"^modules\.\w+\.(overrides\.)?", "", key)


def _only_module(modules: object) -> Tree:
    if not modules or not isinstance(modules, dict) or not all(isinstance(module, dict) for module in modules.values()):
        raise InputError("modules must hold pre_trainer or post_trainer, with its framework, config and model.")
    if len(modules) > 1:
        raise InputError(f"It has the modules {listing(modules)}, and a run is one. Give each a file of its own.")
    (module,) = modules.values()
    return dict(module)


def _parse_text(text: str) -> object:
    """Return the value that text from the environment or the command line spells."""
    if text.lower() in ("null", "none"):
        return None
    if not text.startswith(("[", "(")):
        return unquoted(text)
    try:
        return list(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        is_unquoted_list = text.startswith("[") and text.endswith("]")
        return [word.strip() for word in text[1:-1].split(",")] if is_unquoted_list else text


def _fill_variables(value: Any, path: Path) -> Any:
    """Replace each `${VAR}` and `${VAR:default}` in `value`, which is from the file `path`, from the environment."""

    def look_up(match: re.Match[str]) -> str:
        name, default = match.groups()
        text = os.environ.get(name, default)
        if text is None:
            raise InputError(f"{path.name} needs the environment variable {name}. Set it, or write ${{NAME:default}}.")
        return text

    if isinstance(value, dict):
        return {key: _fill_variables(item, path) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_variables(item, path) for item in value]
    if isinstance(value, str) and _VARIABLE.search(value):
        return _parse_text(_VARIABLE.sub(look_up, value))
    return value


def _find_extended(path: Path, tree: Tree) -> list[Include | Tree]:
    """Return the files in a file's `extends`, and then its own values."""
    remember_variables(str(tree))
    tree = _fill_variables(tree, path)
    names = tree.pop("extends", None) or []
    if not isinstance(names, list):
        names = [names]
    return [*(Include(path.parent / str(name)) for name in names), tree]


def _find_presets(experiment: Path, checkout: str | None) -> Path | None:
    """Return the folder `primus/configs` of the checkout that was named, or else of one that holds the experiment."""
    checkout = checkout or os.environ.get("PRIMUS_PATH")
    if checkout:
        candidates = [local_path(checkout) / inside for inside in ("primus/configs", "configs", "")]
    else:
        candidates = [parent / "primus/configs" for parent in experiment.absolute().parents]
    for folder in candidates:
        if exists(folder, "modules/megatron"):
            return folder
    if checkout:
        raise InputError(f"{checkout} is not a Primus checkout: it has no primus/configs/modules/megatron.")
    return None


def _read_preset(kind: str, given: object, presets: Path | None, experiment_folder: Path) -> Mapping[str, Any]:
    """Return the values of a preset: from the checkout, or else from our table, or else from beside the experiment.

    `kind` is "models" or "modules", and `given` is the preset's name, with or without its suffix.
    """
    if not given:
        return {}
    name = re.sub(r"\.ya?ml$", "", str(given))
    file = f"{name}.yaml" if name == given else str(given)
    table = MODELS if kind == "models" else MODULES
    if presets and exists(presets, kind, "megatron", file):
        return dict(leaves(compose(presets / kind / "megatron" / file, _find_extended)))
    if name in table:
        return table[name]
    if exists(experiment_folder, file):
        return dict(leaves(compose(experiment_folder / file, _find_extended)))
    where = f"neither {presets} nor maxtrn's table has" if presets else "maxtrn's table lacks"
    raise InputError(
        f"It names the preset {name}, which {where}. Give a checkout that has it, with --primus FOLDER. "
        + suggest(name, table)
    )
