"""Arguments and output that several verbs share."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maxtrn.config.dialects import is_foreign
from maxtrn.config.imports import import_parts
from maxtrn.config.loading import default_config, load_config, load_foreign
from maxtrn.config.overrides import apply_overrides, gather_flags, shorten
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.pretrained.resolving import resolve
from maxtrn.storage.files import make_folder

if TYPE_CHECKING:
    from maxtrn.inference.model import Model


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """With another tool's YAML for CONFIG, the flags that `parser` lacks are that tool's, and join the overrides."""
    if parser.get_default("command") is not None:  # What follows `--` is another verb's.
        split = argv.index("--") if "--" in argv else len(argv)
        arguments, odd = parser.parse_known_args(argv[:split])
        if odd:
            raise InputError(
                f"{odd[0]} is no flag of `{parser.prog} {argv[0]}`. See its --help, and put -- before the verb."
            )
        arguments.given, arguments.command = argv[:split], argv[split + 1 :]
        return arguments
    argv = _config_first(argv)
    config = argv[argv[:1] == ["show"] :]
    options = {name: action for action in parser._actions for name in action.option_strings}
    while config and (action := options.get(config[0].partition("=")[0])):
        config = config[1 if action.nargs == 0 or "=" in config[0] else 2 :]
    if not (config and is_foreign(config[0]) and any(action.dest == "config" for action in parser._actions)):
        return parser.parse_intermixed_args(shorten(argv))
    own, rest = argv[: len(argv) - len(config) + 1], config[1:]
    overrides: list[str] = []
    while rest:
        action = options.get(rest[0].partition("=")[0])
        count = 2 if action and action.nargs != 0 and "=" not in rest[0] else 1
        (own if action else overrides).extend(rest[:count])
        rest = rest[count:]
    arguments = parser.parse_intermixed_args(own)
    arguments.overrides = gather_flags(overrides)
    return arguments


def _take(argv: list[str], flag: str) -> tuple[list[str], list[str]]:
    """The value of `flag`, as a list of one or none, and the other arguments."""
    for index, argument in enumerate(argv):
        if argument == flag:
            return argv[index + 1 : index + 2], argv[:index] + argv[index + 2 :]
        if argument.startswith(f"{flag}="):
            return [argument.partition("=")[2]], argv[:index] + argv[index + 1 :]
    return [], argv


def _config_first(argv: list[str]) -> list[str]:
    """`--config FILE`, or Hydra's `--config-path FOLDER --config-name NAME`, as the positional CONFIG."""
    named, argv = _take(argv, "--config")
    stem, argv = _take(argv, "--config-name")
    if stem:
        folder, argv = _take(argv, "--config-path")
        named = [os.path.join(*folder, stem[0] + ".yaml" * (not is_foreign(stem[0])))]
    first = argv[:1] == ["show"]
    return argv[:first] + named + argv[first:]


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a Python file with get_config(), a packaged recipe, or a YAML of NxD Training, NeMo or Primus",
    )
    add_overrides(parser, "as in optimizer.lr=3e-4, or --config.optimizer.lr=3e-4; for a YAML, also its tool's own")


def add_overrides(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=help)


def read_config(arguments: argparse.Namespace) -> Config:
    return resolve(load_config(arguments.config, arguments.overrides))


def read_nodes(arguments: argparse.Namespace) -> int:
    """`--nodes`, else as many as another tool's YAML was written for, else 1."""
    if arguments.nodes or not is_foreign(arguments.config or ""):
        return arguments.nodes or 1
    return load_foreign(arguments.config, arguments.overrides)[0].nodes


def add_model(parser: argparse.ArgumentParser, name: str = "MODEL", more: tuple[str, ...] = ("auto",)) -> None:
    parser.add_argument(
        "model", metavar=name, help="a run, a Hugging Face folder, a hub name, or an NxD or Megatron checkpoint"
    )
    parser.add_argument(
        "--model-config", metavar="FILE", help="for a checkpoint that holds no shape: its config.json, YAML or recipe"
    )
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16", *more), help="default: fp32")
    parser.add_argument("--base", metavar="MODEL", help="where an adapter's base is now, if not where it says")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="FILE",
        action="append",
        default=[],
        help="a file that registers the run's model or objective",
    )


def read_model(arguments: argparse.Namespace, data_keys: tuple[str, ...] = ()) -> tuple["Model", dict[str, Any]]:
    """The model on the mesh that the overrides give, and their values for `data_keys`."""
    config = default_config()
    apply_overrides(config, arguments.overrides)
    given: dict[str, dict[str, Any]] = {"mesh": {}, "kernels": {}, "data": {}}
    for override in arguments.overrides:
        section, name = override.partition("=")[0].split(".")[:2]
        if section not in ("mesh", "kernels") and (section != "data" or name not in data_keys):
            allowed = ", ".join(["mesh.*", "kernels.*", *(f"data.{key}" for key in data_keys)])
            raise InputError(f"{section}.{name} cannot be set here. This command takes: {allowed}.")
        given[section][name] = config[section][name]
    import_parts(arguments.imports)
    from maxtrn.inference.model import load

    options = {name: getattr(arguments, name) for name in ("precision", "base", "model_config")}
    return load(arguments.model, **options, kernels=given["kernels"], **given["mesh"]), given["data"]


def write_new(output: Path, content: bytes) -> None:
    """Write the file that `--output` names, which must not exist yet."""
    make_folder(output.parent, "--output")
    try:
        with output.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) < float("inf"):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected a {'whole ' * (kind is int)}number of {least} or more, not {text!r}"
        )

    return parse


def printable(text: str, *, keep_controls: bool = False) -> str:
    """A model's text as standard output can show it, without the characters that steer a terminal."""
    if not keep_controls:
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
