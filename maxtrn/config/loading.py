"""Recipes: finding one, running it, and the locked `ConfigDict` that it edits."""

import ast
import dataclasses
import functools
import os
import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict, FieldReference

import maxtrn
from maxtrn.config.checking import check_settings, complete, flatten, unknown_key
from maxtrn.config.dialects import is_foreign
from maxtrn.config.fields import Options, kind_of
from maxtrn.config.imports import located, run_file
from maxtrn.config.overrides import apply_overrides, assign
from maxtrn.config.schema import FIELDS, SECTIONS
from maxtrn.errors import InputError, suggest
from maxtrn.logs import log

if TYPE_CHECKING:
    from maxtrn.config.dialects.translation import Translation


def default_config() -> ConfigDict:
    """Every setting at its default. The result is locked: a new key or a wrong type is refused."""
    config = ConfigDict()
    for name, section in SECTIONS.items():
        config[name] = ConfigDict()
        for field in dataclasses.fields(section):
            kind, _ = kind_of(field)
            # A typed reference keeps its type while the value is None. Paths, mixes and options
            # have several forms, so `check_settings` checks those.
            config[name][field.name] = FieldReference(
                {} if kind == Options else field.default, field_type=kind if kind in (bool, int, float, str) else object
            )
    return config.lock()


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> ConfigDict:
    """Run the recipe at `path` and apply `overrides`, such as `["train.steps=200"]`.

    `path` may also be a YAML of NxD Training, NeMo or Primus, and `overrides` then that tool's own too.
    The result is checked, and can still be edited before a `Trainer` takes it.
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if is_foreign(path):
        translation, config = load_foreign(path, overrides)
        _tell_once(translation.tool, str(path), *translation.notes)
    else:
        config = _run_recipe(find_recipe(os.fspath(path)))
        apply_overrides(config, overrides)
    checked = check_settings(config)
    if not checked.model.init_from:  # With it, the model's sizes are not known until that model is opened.
        complete(checked)
    return config


def load_foreign(path: str | os.PathLike[str], overrides: Iterable[str]) -> tuple["Translation", ConfigDict]:
    """Another tool's YAML: what became of its keys, and the settings, which are yet to be checked together."""
    from maxtrn.config.dialects.translation import translate

    translation, config = translate(Path(path).expanduser(), overrides), default_config()
    for key, value in translation.settings.items():
        try:
            assign(config, key, value)
        except InputError as error:
            theirs = [entry.key for entry in translation.entries if f"{key}=" in entry.detail]
            raise InputError(f"{path}: {error} It comes from {' and '.join(theirs) or 'the file'}.") from None
    apply_overrides(config, translation.ours)
    return translation, config


@functools.cache
def _tell_once(tool: str, path: str, *notes: str) -> None:
    log.info(f"Reading {path} as a config of {tool}. `maxtrn migrate` says what becomes of each key.")
    for note in notes:
        log.warning(note)


def packaged_recipes() -> dict[str, Path]:
    """The recipes that ship with maxtrn, by name."""
    package = Path(maxtrn.__file__).parent
    folder = package / "configs" if (package / "configs/base.py").exists() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def recipe_summary(path: Path) -> str:
    """The first line of a recipe's docstring."""
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]


def find_recipe(name: str) -> Path:
    """The file `name`, else the packaged recipe that `configs/NAME.py` or `NAME` stands for."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".py":
            raise InputError(
                f"{path} is not a Python file. A config is a .py file with get_config(), or another tool's .yaml."
            )
        return path
    recipes = packaged_recipes()
    if path.parent not in (Path(), Path("configs")):
        raise InputError(f"The config file {name} does not exist. Check the path, or see `maxtrn config list`.")
    if (stem := path.name.removesuffix(".py")) not in recipes:
        raise InputError(f"{name} is neither a file nor a packaged recipe. {suggest(stem, recipes)}")
    return recipes[stem]


def _run_recipe(path: Path) -> ConfigDict:
    get_config = getattr(run_file(path), "get_config", None)
    if not callable(get_config):
        raise InputError(f"{path} has no get_config(). `maxtrn config copy base --output FILE` gives a start.")
    try:
        settings = get_config()
        if not isinstance(settings, ConfigDict | Mapping):
            raise InputError(f"get_config() returned {settings!r:.80}. End it with `return config`.")
        config = default_config()
        for key, value in flatten(settings).items():
            assign(config, key, value)
    except Exception as error:
        raise located(error, path, _refused_assignment(error, path)) from error
    return config


def _refused_assignment(error: Exception, path: Path) -> str | None:
    """Our own words for a key or type that ml-collections refused: its words lack the section."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line or "" for frame in frames if frame.filename == str(path)]
    target = re.match(r"\w+\.(\w+(?:\.\w+)?)\s*=\s*(.*)", lines[-1]) if lines else None
    if not target or "ml_collections" not in frames[-1].filename:
        return None
    key, value = target.groups()
    if key not in FIELDS:
        return str(unknown_key(key))
    if isinstance(error, TypeError):
        return f"{key} takes the type {kind_of(FIELDS[key])[0].__name__}, not {value}."
    return None
