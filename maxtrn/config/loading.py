"""Finds a recipe, runs it, and returns its settings as a locked `ConfigDict`."""

import ast
import functools
import os
import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from maxtrn.config.checking import check_settings, complete, flatten, unknown_key
from maxtrn.config.editable import default_config, given_keys, mark_as_recipe
from maxtrn.config.fields import kind_of
from maxtrn.config.imports import error_in_file, run_file
from maxtrn.config.overrides import apply_overrides, assign
from maxtrn.config.schema import FIELDS, MEMORY_KEYS
from maxtrn.errors import InputError, suggest
from maxtrn.logs import log

if TYPE_CHECKING:
    from maxtrn.config.dialects.translation import Translation


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> ConfigDict:
    """Run a recipe, apply overrides to it, and return the checked settings.

    Args:
        path: A Python file with `get_config()`, the name of a packaged recipe, or a YAML config of NxD Training, NeMo
            or Primus.
        overrides: Changes as on the command line, each `KEY=VALUE`. A YAML config also takes its own tool's overrides.

    Returns:
        A locked `ConfigDict`, which can still be edited before a `Trainer` takes it.

    Example:
        config = maxtrn.load_config("configs/base.py", ["train.steps=200"])
        config.optimizer.lr = 1e-3
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    if is_foreign(path):
        translation, config = load_foreign(path, overrides)
        _log_translation_once(translation.tool, str(path), *translation.notes)
    else:
        config = _run_recipe(find_recipe(os.fspath(path)))
        apply_overrides(config, overrides)
    checked = check_settings(config)
    if not (checked.model.init_from or checked.train.teacher):  # Otherwise the sizes wait for that model to be opened.
        complete(checked)
    return config


def is_foreign(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is named like another tool's config, which is YAML."""
    return os.fspath(path).lower().endswith((".yaml", ".yml"))


def load_foreign(path: str | os.PathLike[str], overrides: Iterable[str]) -> tuple["Translation", ConfigDict]:
    """Translate another tool's YAML config. Return what became of its keys, and the settings.

    The settings are not yet checked against each other.
    """
    from maxtrn.config.dialects.translation import translate  # A run from a recipe loads none of the dialects.

    translation = translate(Path(path).expanduser(), overrides)
    config = default_config()
    for key, value in translation.settings.items():
        try:
            assign(config, key, value)
        except InputError as error:
            origins = [fate.key for fate in translation.entries if key in fate.settings]
            raise InputError(f"{path}: {error} It comes from {' and '.join(origins) or 'the file'}.") from None
    mark_as_recipe(config, but=translation.overridden | (translation.settings.keys() & MEMORY_KEYS))
    apply_overrides(config, translation.our_overrides)
    return translation, config


@functools.cache
def _log_translation_once(tool: str, path: str, *notes: str) -> None:
    log.info(f"Reading {path} as a config of {tool}. `maxtrn migrate` says what becomes of each key.")
    for note in notes:
        log.warning(note)


def packaged_recipes() -> dict[str, Path]:
    """Return the paths of the recipes that ship with maxtrn, by name."""
    package = Path(__file__).parent.parent
    # A wheel has them inside the package, and a checkout has them beside it.
    folder = package / "configs" if (package / "configs/base.py").exists() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def recipe_summary(path: Path) -> str:
    """Return the first line of a recipe's docstring, without running the recipe."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n")[0]


def find_recipe(name: str) -> Path:
    """Return the file `name` if it exists, and otherwise the packaged recipe that `configs/NAME.py` or `NAME` means."""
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
    stem = path.name.removesuffix(".py")
    if stem not in recipes:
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
        raise error_in_file(error, path, _explain_assignment(error, path)) from error
    # A recipe that names both a model and a tokenizer's files means those files. Any other tokenizer is a stand-in.
    names_model = config.model.init_from or config.train.teacher
    means_tokenizer = names_model and os.path.exists(os.path.expanduser(config.data.tokenizer))
    is_packaged = path.resolve() in (recipe.resolve() for recipe in packaged_recipes().values())
    meant = {"data.tokenizer"} if means_tokenizer else set()
    if not is_packaged:  # The user wrote these for their own machine, so no run may pick others.
        meant.update(MEMORY_KEYS)
    mark_as_recipe(
        config,
        but=given_keys(settings) & meant,
        from_scratch=("optimizer.lr", "optimizer.warmup_steps") if is_packaged and not config.model.init_from else (),
    )
    return config


def _explain_assignment(error: Exception, path: Path) -> str | None:
    """If ml-collections refused a key or a type in the recipe at `path`, return a message that has the key's section.

    The library's own message lacks the section, so the key is read from the recipe's line.
    """
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line or "" for frame in frames if frame.filename == str(path)]
    if not lines or "ml_collections" not in frames[-1].filename:
        return None
    assignment = re.match(r"\w+\.(\w+(?:\.\w+)?)\s*=\s*(.*)", lines[-1])
    if not assignment:
        return None
    key, value = assignment.groups()
    if key not in FIELDS:
        return str(unknown_key(key))
    if isinstance(error, TypeError):
        kind, _ = kind_of(FIELDS[key])
        return f"{key} takes the type {kind.__name__}, not {value}."
    return None
