"""Running users' Python files: recipes, and files that register parts."""

import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
import types
from collections.abc import Iterable
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.files import fingerprint

_imported: dict[Path, bytes] = {}


def run_file(path: Path) -> types.ModuleType:
    """Run `path` as a module. As for a script, the files beside it can be imported."""
    source = path.read_bytes()
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):
        source = source.decode("utf-16").encode()
    module = types.ModuleType(f"maxtrn_user_{fingerprint(str(path.resolve()))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    if re.search(rb"^\s*(import|from) nki\b", source, re.MULTILINE):
        # So that one file of kernels loads on a laptop too. By name, since kernels are a later tier.
        pkgutil.resolve_name("maxtrn.kernels.backends.sdk:provide_nki")()
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except Exception as error:
        raise located(error, path) from error
    return module


def located(error: Exception, path: Path, message: str | None = None) -> InputError:
    """`error`, raised while `path` ran, as one message that gives the line."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines, message = [error.lineno], f"SyntaxError: {error.msg}"
    if message is None:
        message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {message}")


def import_parts(names: Iterable[str]) -> None:
    """Import each file or module. A file runs again only when it has changed."""
    for name in names:
        path = Path(name).expanduser()
        if path.is_file():
            if _imported.get(path.resolve()) != (source := path.read_bytes()):
                run_file(path)
                _imported[path.resolve()] = source
        elif re.fullmatch(r"\w+(\.\w+)*", name) and not name.endswith(".py"):
            try:
                importlib.import_module(name)
            except ImportError as error:
                raise InputError(f"Cannot import {name}: {error}. Install it, or give its path.") from None
        else:
            raise InputError(f"Cannot import {name}: there is no such file. Check the path.")
