"""Reads YAML files within limits, and merges files that build on other files."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf._yaml import get_yaml_loader

from maxtrn.errors import InputError
from maxtrn.storage.files import read_limited

MOST_BYTES = 2**18
MOST_VALUES = 20_000  # With aliases expanded.
MOST_DEPTH = 32
MOST_FILES = 128
_MOST_CHARACTERS = 64 * MOST_VALUES  # With aliases expanded.

Tree = dict[str, Any]  # Nested mappings of YAML values.


class Include(NamedTuple):
    """Another file that a config builds on."""

    path: Path
    key: str = ""  # The dotted key that its contents go under. Empty for the top level.


# Takes a file's path and contents, and returns the parts to merge, from the lowest precedence to the highest.
FindLayers = Callable[[Path, Tree], list[Include | Tree]]


class _Loader(get_yaml_loader(max_yaml_expanded_nodes=MOST_VALUES)):  # type: ignore[misc]
    """OmegaConf's loader. It limits what aliases expand to, reads `3e-4` as a number, and reads a date as text.

    `OmegaConf.load` would also parse each `${...}` as Hydra does, and refuse a repeated key. Primus does neither.
    """

    flatten_mapping = yaml.SafeLoader.flatten_mapping


def parse(text: str | bytes, name: str) -> Any:
    """Parse YAML into dictionaries with text keys, lists and scalars. Errors call the text `name`."""
    try:
        _check_depth(text, name)
        return _to_plain(yaml.load(text, _Loader), name)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name} is not UTF-8 text, at position {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # Any further sentences say how to lift OmegaConf's limits, which our users cannot do.
        fault = " ".join(filter(None, [error.context, error.problem])).partition(". ")[0].rstrip(".")
        raise InputError(f"{name}{where} is not valid YAML: {fault:.200}. Correct it.") from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError, RuntimeError) as error:  # A bad tag, such as `!!int x`.
        raise InputError(f"{name} is not valid YAML: {error!s:.200}. Correct it.") from None


def _check_depth(text: str | bytes, name: str) -> None:
    """Refuse deep nesting before the document is built. libyaml builds it recursively, and could overflow the stack."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MOST_DEPTH:
            raise InputError(f"{name} is nested over {MOST_DEPTH} deep. No config is so deep.")


def _to_plain(document: object, name: str) -> object:
    characters = 0

    def convert(value: object) -> object:
        nonlocal characters
        if isinstance(value, dict):
            return {str(convert(key)): convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        # The loader counts values whatever their length, and many aliases may stand for one long text.
        characters += len(str(value))
        if characters > _MOST_CHARACTERS:
            raise InputError(f"With its aliases expanded, {name} has over {_MOST_CHARACTERS:,} characters.")
        return value if isinstance(value, str | int | float | None) else str(value)

    return convert(document)


def read_bytes(path: Path, included_by: Path | None = None) -> bytes:
    """Return the bytes of a config file, of which there may be at most `MOST_BYTES`."""
    if not os.path.isfile(path):
        why = f", which {included_by.name} extends," if included_by else ""
        raise InputError(f"The config file {path}{why} does not exist. Check the path.")
    return read_limited(path, MOST_BYTES)


def read_tree(path: Path, included_by: Path | None = None) -> Tree:
    """Return the mapping in the YAML file at `path`. Of a repeated key, the last is kept."""
    tree = parse(read_bytes(path, included_by), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} {'is empty' if tree is None else 'is not a mapping of keys'}. Check the path.")
    return tree


def check_unrepeated(path: Path) -> None:
    """Refuse a repeated key, since YAML drops the first with all that is under it. Call `read_tree` first."""
    pending = [yaml.compose(read_bytes(path), _Loader)]
    while pending:
        node = pending.pop(0)
        if not isinstance(node, yaml.MappingNode):
            continue
        lines: dict[str, int] = {}
        for key, value in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in lines and name != "<<":
                raise InputError(f"{path} has the key {name!r:.60} twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
            pending.append(value)


def merged(base: Tree, over: Tree) -> Tree:
    """Return `base` updated with `over`. Mappings merge at every depth, and a list or a scalar replaces."""
    result = base | over
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
    return result


def nested(key: str, value: Any) -> Tree:
    """Return a tree that has `value` at the dotted `key`. For an empty key, that is `value` itself."""
    for name in reversed(key.split(".") if key else []):
        value = {name: value}
    return value


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`. An empty mapping counts as null."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, None if value == {} else value


def compose(path: Path, find_layers: FindLayers) -> Tree:
    """Return the file at `path` merged with the files that it builds on, and with those that they build on."""
    composed: dict[str, Tree] = {}

    def visit(chain: list[Path]) -> Tree:
        """Compose the last file of `chain`, in which each file includes the next."""
        *ancestors, file = chain
        *real_ancestors, real = (os.path.realpath(str(step).replace("\0", "")) for step in chain)
        if real in real_ancestors:
            cycle = " -> ".join(step.name for step in chain[real_ancestors.index(real) :])
            raise InputError(f"The configs extend each other in a cycle: {cycle}. Remove one of those links.")
        if len(composed) + len(chain) > MOST_FILES:
            raise InputError(f"{path} extends over {MOST_FILES} files. No config is so big.")
        if real in composed:
            return composed[real]

        whole: Tree = {}
        for layer in find_layers(file, read_tree(file, ancestors[-1] if ancestors else None)):
            if isinstance(layer, Include):
                layer = nested(layer.key, visit([*chain, layer.path]))
            whole = merged(whole, layer)
            if sum(1 for _ in leaves(whole)) > MOST_VALUES:
                raise InputError(f"With what it extends, {file} has over {MOST_VALUES:,} values.")
        composed[real] = whole
        return whole

    return visit([path])
