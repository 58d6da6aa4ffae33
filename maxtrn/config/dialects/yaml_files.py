"""Reading YAML within limits, and files that build on other files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from maxtrn.errors import InputError

MOST_BYTES, MOST_VALUES, MOST_DEPTH, MOST_FILES = 2**18, 20_000, 32, 128
Tree = dict[str, Any]
# Given a file's path and contents: in rising precedence, the other files, each with the key it goes under, or trees.
Layers = Callable[[Path, Tree], list[tuple[Path, str] | Tree]]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """As OmegaConf reads: `3e-4` is a number, and a date is text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _check_size(text: str | bytes, name: str) -> None:
    """Count what the aliases stand for before anything is built."""
    anchors: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"In {name}, the alias *{event.anchor} is part of its own anchor. Remove it.")
            count += anchors.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor or ""] = size = 1 + len(event.value) // 64
            count += size
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor or ""] = count - before
        if count > MOST_VALUES:
            raise InputError(f"With its aliases expanded, {name} has over {MOST_VALUES:,} values. No config is so big.")
        if len(opened) > MOST_DEPTH:
            raise InputError(f"{name} is nested over {MOST_DEPTH} deep. No config is so deep.")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def parse(text: str | bytes, name: str) -> Any:
    try:
        _check_size(text, name)
        return _plain(yaml.load(text, _Loader))
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name} is not UTF-8 text, at position {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fault = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{name}{where} is not valid YAML: {fault:.200}. Correct it.") from None
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:  # Such as `!!int x`.
        raise InputError(f"{name} is not valid YAML: {error!s:.200}. Correct it.") from None


def read_bytes(path: Path, named_by: str = "") -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"The config file {path}{named_by} does not exist. Check the path.")
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES // 1024} KiB. No config is so big; check the path.")
    return content


def read_tree(path: Path, named_by: str = "") -> Tree:
    tree = parse(read_bytes(path, named_by), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} {'is empty' if tree is None else 'is not a mapping of keys'}. Check the path.")
    return tree


def check_unrepeated(path: Path) -> None:
    """Of a file that `read_tree` took. YAML keeps only the last of a repeated key, with all that is under it."""
    nodes = [yaml.compose(read_bytes(path), _Loader)]
    for node in nodes:
        pairs, lines = node.value if isinstance(node, yaml.MappingNode) else [], dict[str, int]()
        for key, value in pairs:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise InputError(f"{path} has the key {name!r:.60} twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
            nodes.append(value)


def merged(base: Tree, over: Tree) -> Tree:
    """Mappings merge at every depth; a list or a single value replaces."""
    both = {key: merged(base[key], over[key]) for key in over if type(base.get(key)) is type(over[key]) is dict}
    return base | over | both


def nested(key: str, value: Any) -> Tree:
    for name in reversed(key.split(".") if key else []):
        value = {name: value}
    return value


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. An empty mapping counts as null."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, None if value == {} else value


def compose(path: Path, layers: Layers) -> Tree:
    """The file at `path`, merged with those that `layers` finds named in it, and in them."""
    done: dict[Path, Tree] = {}

    def visit(chain: list[Path]) -> Tree:
        path, real = chain[-1], [Path(os.path.realpath(str(step).replace("\0", ""))) for step in chain]
        if real[-1] in real[:-1]:
            circle = " -> ".join(step.name for step in chain[real.index(real[-1]) :])
            raise InputError(f"The configs extend each other in a cycle: {circle}. Remove one of those links.")
        if len(done) + len(chain) > MOST_FILES:
            raise InputError(f"{chain[0]} extends over {MOST_FILES} files. No config is so big.")
        if real[-1] not in done:
            whole: Tree = {}
            for layer in layers(path, read_tree(path, f", which {chain[-2].name} extends," if chain[1:] else "")):
                tree = layer if isinstance(layer, dict) else nested(layer[1], visit([*chain, layer[0]]))
                whole = merged(whole, tree)
                if sum(1 for _ in leaves(whole)) > MOST_VALUES:
                    raise InputError(f"With what it extends, {path} has over {MOST_VALUES:,} values.")
            done[real[-1]] = whole
        return done[real[-1]]

    return visit([path])
