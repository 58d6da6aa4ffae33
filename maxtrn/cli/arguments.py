"""Parses command lines, and holds the arguments and the output helpers that several verbs share."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maxtrn.config.editable import default_config
from maxtrn.config.imports import import_parts
from maxtrn.config.loading import is_foreign, load_config, load_foreign
from maxtrn.config.overrides import apply_overrides, gather_flags, shorten
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.pretrained.resolving import resolve
from maxtrn.storage.files import make_folder

if TYPE_CHECKING:
    from maxtrn.inference.model import Model

MAX_SECONDS = 365 * 86_400  # For any flag that takes a time.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parses the arguments that follow a verb. Flags and overrides may come in any order.

    If CONFIG is another trainer's YAML, the flags that `parser` does not know are that trainer's, and join the
    overrides.
    """
    if parser.get_default("command") is not None:
        return _parse_with_command(parser, argv)
    start = 1 if argv[:1] == ["show"] else 0  # `config show` has a word before CONFIG.
    argv = argv[:start] + _with_positional_config(argv[start:])

    flags = {name: action for action in parser._actions for name in action.option_strings}
    config_index = start
    while config_index < len(argv) and (length := _flag_length(flags, argv[config_index])):
        config_index += length
    takes_config = any(action.dest == "config" for action in parser._actions)
    if not (takes_config and config_index < len(argv) and is_foreign(argv[config_index])):
        return parser.parse_intermixed_args(shorten(argv))

    ours = argv[: config_index + 1]
    theirs = []
    index = config_index + 1
    while index < len(argv):
        if length := _flag_length(flags, argv[index]):
            ours += argv[index : index + length]
            index += length
        else:
            theirs.append(argv[index])
            index += 1
    arguments = parser.parse_intermixed_args(ours)
    arguments.overrides = gather_flags(theirs)
    return arguments


def _parse_with_command(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parses `FLAGS -- VERB ...`. The result has the words before `--` as `own_argv`, and those after as `command`."""
    separator = argv.index("--") if "--" in argv else len(argv)
    arguments, unknown = parser.parse_known_args(argv[:separator])
    if unknown:
        raise InputError(
            f"{unknown[0]} is no flag of `{parser.prog} {argv[0]}`. See its --help, and put -- before the verb."
        )
    arguments.own_argv = argv[:separator]
    arguments.command = argv[separator + 1 :]
    return arguments


def _flag_length(flags: Mapping[str, argparse.Action], word: str) -> int:
    """Returns how many words the flag `word` takes up with its value, or 0 if it is not one of `flags`."""
    name, equals, _ = word.partition("=")
    if name not in flags:
        return 0
    return 1 if equals or flags[name].nargs == 0 else 2


def _extract_flag(argv: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Returns the value of `flag`, if it has one, and the other arguments."""
    for index, word in enumerate(argv):
        if word == flag:
            value = argv[index + 1] if index + 1 < len(argv) else None
            return value, argv[:index] + argv[index + 2 :]
        if word.startswith(f"{flag}="):
            return word.partition("=")[2], argv[:index] + argv[index + 1 :]
    return None, argv


def _with_positional_config(argv: list[str]) -> list[str]:
    """Rewrites `--config FILE`, or Hydra's `--config-path FOLDER --config-name NAME`, as a leading CONFIG."""
    config, argv = _extract_flag(argv, "--config")
    name, argv = _extract_flag(argv, "--config-name")
    if name is not None:
        folder, argv = _extract_flag(argv, "--config-path")
        config = os.path.join(folder or "", name if is_foreign(name) else f"{name}.yaml")
    return argv if config is None else [config, *argv]


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds CONFIG and its overrides, which `read_config` reads."""
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a Python file with get_config(), a packaged recipe, or a YAML of NxD Training, NeMo or Primus",
    )
    add_overrides(parser, "as in optimizer.lr=3e-4, or --config.optimizer.lr=3e-4; for a YAML, also its tool's own")


def add_overrides(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=help)


def read_config(arguments: argparse.Namespace) -> Config:
    """Returns the resolved config that CONFIG and its overrides describe."""
    return resolve(load_config(arguments.config, arguments.overrides))


def read_nodes(arguments: argparse.Namespace) -> int:
    """Returns `--nodes`, or else the number of nodes that another trainer's YAML was written for, or else 1."""
    if arguments.nodes:
        return arguments.nodes
    if not is_foreign(arguments.config or ""):
        return 1
    translation, _ = load_foreign(arguments.config, arguments.overrides)
    return translation.nodes


def add_model(parser: argparse.ArgumentParser, name: str = "MODEL", more: tuple[str, ...] = ("auto",)) -> None:
    """Adds a model, shown as `name`, and the flags that `read_model` reads. `more` are further precisions."""
    parser.add_argument(
        "model", metavar=name, help="a run, a Hugging Face folder, a hub name, or an NxD or Megatron checkpoint"
    )
    parser.add_argument(
        "--model-config", metavar="FILE", help="for a checkpoint that holds no shape: its config.json, YAML or recipe"
    )
    parser.add_argument(
        "--precision", default="fp32", type=str.lower, choices=("fp32", "bf16", *more), help="default: fp32"
    )
    parser.add_argument("--base", metavar="MODEL", help="where an adapter's base is now, if not where it says")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="FILE",
        action="append",
        default=[],
        help="a file that registers the run's model or objective",
    )


def read_model(arguments: argparse.Namespace, keys: tuple[str, ...] = ()) -> tuple["Model", dict[str, dict[str, Any]]]:
    """Loads the model, with the mesh and the kernels that the overrides give.

    Args:
        arguments: Those of `add_model` and `add_overrides`.
        keys: The other keys that the overrides may set, such as `data.format`.

    Returns:
        The model, and the values that were set, by section. A section with none is empty.
    """
    config = default_config()
    apply_overrides(config, arguments.overrides)
    given: dict[str, dict[str, Any]] = {section: {} for section in config}
    for override in arguments.overrides:
        section, name = override.partition("=")[0].split(".")[:2]
        if section not in ("mesh", "kernels") and f"{section}.{name}" not in keys:
            allowed = ", ".join(["mesh.*", "kernels.*", *keys])
            raise InputError(f"{section}.{name} cannot be set here. This command takes: {allowed}.")
        given[section][name] = config[section][name]
    import_parts(arguments.imports)
    from maxtrn.inference.model import load  # It loads JAX, so bad arguments are refused first.

    model = load(
        arguments.model,
        precision=arguments.precision,
        base=arguments.base,
        model_config=arguments.model_config,
        kernels=given["kernels"],
        **given["mesh"],
    )
    return model, given


def write_new(output: Path, content: bytes) -> None:
    """Writes the file that `--output` names, which must not exist yet."""
    make_folder(output.parent, "--output")
    try:
        with output.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def at_least(minimum: int, kind: type[int] | type[float] = int) -> Callable[[str], float]:
    """Returns an argparse `type` that accepts a finite `kind` of number, of `minimum` or more."""
    noun = "whole number" if kind is int else "number"

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not minimum <= value < math.inf:
            raise argparse.ArgumentTypeError(f"expected a {noun} of {minimum} or more, not {text!r}")
        return value

    return parse


def between(least: int, most: int, kind: type[int] | type[float] = int) -> Callable[[str], float]:
    """Returns an argparse `type` that accepts a `kind` of number from `least` to `most`."""
    parse_at_least = at_least(least, kind)

    def parse(text: str) -> float:
        value = parse_at_least(text)
        if value > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}, not {text:.40}")
        return value

    return parse


def printable(text: str, *, keep_controls: bool = False) -> str:
    """Replaces the characters that standard output cannot encode, and those that would control a terminal."""
    if not keep_controls:
        text = _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
