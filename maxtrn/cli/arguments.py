"""Arguments and output that several verbs share."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from maxtrn.config.checking import resolve
from maxtrn.config.imports import import_parts
from maxtrn.config.loading import default_config, load_config
from maxtrn.config.overrides import apply_overrides, shorten
from maxtrn.config.schema import Config
from maxtrn.errors import InputError

if TYPE_CHECKING:
    from maxtrn.training.inference import Model


def rewrite(argv: list[str]) -> list[str]:
    """ml-collections' `--config FILE` and `--config.KEY VALUE`, as plain positional arguments."""
    argv = shorten(argv)
    for index, argument in enumerate(argv):
        if argument == "--config" or argument.startswith("--config="):
            named = [argument.partition("=")[2]] if "=" in argument else argv[index + 1 : index + 2]
            first = 1 if argv[0] == "show" else 0
            rest = argv[:index] + argv[index + (1 if "=" in argument else 2) :]
            return rest[:first] + named + rest[first:]
    return argv


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a Python file with get_config(), or a packaged recipe")
    add_overrides(parser, "as in optimizer.lr=3e-4, or --config.optimizer.lr=3e-4")


def add_overrides(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=help)


def read_config(arguments: argparse.Namespace) -> Config:
    return resolve(load_config(arguments.config, arguments.overrides))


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
    from maxtrn.training.inference import load

    options = {name: getattr(arguments, name) for name in ("precision", "base", "model_config")}
    return load(arguments.model, **options, kernels=given["kernels"], **given["mesh"]), given["data"]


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
