"""Reading a suite's config as CVS does: comments, substitutions, placeholders, and numbers written as strings."""

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from maxtrn.config.dialects import yaml_files
from maxtrn.config.dialects.yaml_files import Tree
from maxtrn.errors import InputError
from maxtrn.tools.validate.gates.values import FLAGS, read_json

_REQUIRED: Any = object()
_LONGEST_PATH = 4096


def read_document(path: Path) -> Tree:
    """JSON, or YAML by its name, without the keys that begin with an underscore."""
    if path.suffix.lower() in (".yaml", ".yml"):
        tree = yaml_files.read_tree(path)
        yaml_files.check_unrepeated(path)
        return _uncommented(tree, path)
    return _uncommented(read_json(path, yaml_files.read_bytes(path)), path)


def _uncommented(value: Any, path: Path, depth: int = 0) -> Any:
    if depth > yaml_files.MOST_DEPTH:
        raise InputError(f"{path} is nested over {yaml_files.MOST_DEPTH} deep. No config is so deep.")
    if isinstance(value, dict):
        return {key: _uncommented(item, path, depth + 1) for key, item in value.items() if not key.startswith("_")}
    return [_uncommented(item, path, depth + 1) for item in value] if isinstance(value, list) else value


def placeholders(value: Any, key: str = "") -> Iterator[str]:
    """The dotted key of each `<changeme>`."""
    if isinstance(value, dict):
        for name, item in value.items():
            inner = f"{key}.{name}" if key else name
            yield from [inner] if "<changeme>" in name.lower() else placeholders(item, inner)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from placeholders(item, f"{key}[{index}]")
    elif isinstance(value, str) and "<changeme>" in value.lower():
        yield key


def substituted(tree: Tree, user: str, source: str) -> Tree:
    """With `{user-id}`, `{home}`, `{shared_fs}`, `{paths.models_dir}`, a leading `~/` and the like filled in.

    Other braces stay: they may be a regular expression's or a shell's.
    """
    home = os.path.expanduser(f"~{user}")
    names = {"user-id": user, "user": user, "home": f"/home/{user}" if home.startswith("~") else home}
    names |= {"home-mount-dir": "home"}
    paths = {key: text for key, text in Block(tree, source).mapping("paths").items() if isinstance(text, str)}
    paths |= {f"paths.{key}": text for key, text in paths.items()}

    def known(name: str, chain: tuple[str, ...]) -> str:
        if name in chain or len(chain) > yaml_files.MOST_DEPTH:
            raise InputError(f"{source}: {{{name}}} stands for itself, by way of paths. Give it a real path.")
        if name not in names:
            names[name] = fill(paths[name], (*chain, name))
            if len(names[name]) > _LONGEST_PATH:
                raise InputError(f"{source}: {{{name}}} comes to over {_LONGEST_PATH} characters. No path is so long.")
        return names[name]

    def fill(value: Any, chain: tuple[str, ...] = ()) -> Any:
        def one(found: re.Match[str]) -> str:
            if found[1] in names or found[1] in paths:
                return known(found[1], chain)
            if found[1].startswith("paths."):
                raise InputError(f"{source} uses {found[0]}, which its paths lack. Add it there.")
            return found[0]

        if isinstance(value, dict):
            return {key: fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [fill(item) for item in value]
        if not isinstance(value, str):
            return value
        # Commands quote what a config gives them, so no shell would expand the tilde.
        return re.sub(r"(?<!\$)\{([\w.-]+)\}", one, re.sub("^~/", "{home}/", value))

    return fill(tree)


def has(tree: Any, key: str) -> bool:
    first, _, rest = key.partition(".")
    return isinstance(tree, dict) and first in tree and (not rest or has(tree[first], rest))


class Block:
    """A mapping of a config, whose values are taken by type. It remembers which were taken."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "", read: set[str] | None = None) -> None:
        self.values, self.source, self._prefix = values, source, prefix
        self._read = set() if read is None else read

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def name(self, key: str) -> str:
        return self._prefix + key

    def refuse(self, key: str, wanted: str) -> InputError:
        return InputError(f"{self.source}: {self.name(key)} must be {wanted}, not {self.values.get(key)!r:.80}.")

    def skip(self, *keys: str) -> None:
        self._read.update(map(self.name, keys))

    @property
    def taken(self) -> set[str]:
        """The dotted keys that have been asked for, whether or not they are there."""
        return self._read

    def unread(self) -> list[str]:
        """The dotted keys of the values that nothing has taken."""
        keys = (key for key, value in yaml_files.leaves(self.values, self._prefix) if value is not None)
        within = tuple(f"{key}." for key in self._read)
        return [key for key in keys if not f"{key}.".startswith(within)]

    def _take(self, key: str, default: Any) -> Any:
        self.skip(key)
        if key not in self and default is _REQUIRED:
            raise InputError(f"{self.source} lacks {self.name(key)}. Add it.")
        return self.values[key] if key in self else default

    def block(self, key: str) -> "Block":
        """An empty one if it is missing."""
        if key in self and not isinstance(self.values[key], dict):
            raise self.refuse(key, "a mapping")
        return Block(self.values.get(key) or {}, self.source, f"{self.name(key)}.", self._read)

    def blocks(self, key: str) -> list["Block"]:
        items = self._take(key, [])
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise self.refuse(key, "a list of mappings")
        return [Block(item, self.source, f"{self.name(key)}[{index}].") for index, item in enumerate(items)]

    def mapping(self, key: str) -> dict[str, Any]:
        self.skip(key)
        return dict(self.block(key).values)

    def text(self, key: str, default: str = _REQUIRED) -> str:
        value = self._take(key, default)
        if isinstance(value, dict | list):
            raise self.refuse(key, "a string")
        return value.strip() if isinstance(value, str) else json.dumps(value)

    def texts(self, key: str) -> dict[str, str]:
        return {name: self.block(key).text(name, "") for name in self.mapping(key)}

    def variables(self, names: Mapping[str, str]) -> dict[str, str]:
        """The values that are given, under the names that `names` has for their keys."""
        return {variable: value for key, variable in names.items() if (value := self.text(key, ""))}

    def names(self, key: str) -> list[str]:
        value = self._take(key, [])
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise self.refuse(key, "a list of strings")
        return [str(item).strip() for item in items]

    def words(self, key: str) -> list[str]:
        """Arguments of a command, from a string, a list or a mapping of flags."""
        value = self._take(key, [])
        if isinstance(value, dict):
            return [word for flag, text in self.texts(key).items() for word in (f"--{flag.lstrip('-')}", text)]
        try:
            return shlex.split(" ".join(self.names(key)))
        except ValueError:
            raise self.refuse(key, "arguments whose quotes are closed") from None

    def number(self, key: str, default: float = _REQUIRED, least: float = 0) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := float(self.text(key, default))) < math.inf:  # type: ignore[arg-type]
                return value
        raise self.refuse(key, f"a number of {least:g} or more")

    def whole(self, key: str, default: int = _REQUIRED, least: int = 1) -> int:
        with contextlib.suppress(ValueError):
            if (value := float(self.text(key, default))).is_integer() and least <= value < 2**53:  # type: ignore[arg-type]
                return int(value)
        raise self.refuse(key, f"a whole number of {least} or more")

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        if (value := FLAGS.get(self.text(key, default).lower())) is None:  # type: ignore[arg-type]
            raise self.refuse(key, "true or false")
        return value

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        """What the value means, in any case of its letters."""
        known, value = {name.lower(): meaning for name, meaning in meanings.items()}, self.text(key).lower()
        if value not in known:
            raise self.refuse(key, f"one of {', '.join(meanings)}")
        return known[value]
