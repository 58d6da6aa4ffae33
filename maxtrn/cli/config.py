"""`maxtrn config list | copy | show`."""

import argparse
import json
from pathlib import Path

from maxtrn.cli.arguments import add_overrides, read_config, write_new
from maxtrn.config.loading import packaged_recipes, recipe_summary
from maxtrn.errors import InputError, suggest
from maxtrn.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "maxtrn config list | copy NAME --output FILE | show CONFIG [KEY=VALUE ...] [--json]"
    parser.add_argument("action", choices=("list", "copy", "show"))
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="a packaged recipe's name; for show, also a file")
    add_overrides(parser, "for show, as in optimizer.lr=3e-4")
    parser.add_argument("--output", metavar="FILE", help="for copy: the new file")
    parser.add_argument("--json", action="store_true", help="for show: print nested JSON")


def run(arguments: argparse.Namespace) -> None:
    action = arguments.action
    wrong = (arguments.overrides or arguments.json) and action != "show"
    if wrong or bool(arguments.config) == (action == "list") or bool(arguments.output) != (action == "copy"):
        raise InputError("Write `maxtrn config list`, `config copy NAME --output FILE` or `config show CONFIG`.")
    if action == "list":
        for name, path in packaged_recipes().items():
            print(f"{name:<18}{recipe_summary(path)}")
    elif action == "copy":
        _copy(arguments.config, Path(arguments.output).expanduser())
    elif arguments.json:
        print(to_json(read_config(arguments).to_dict(), indent=2))
    else:
        for section, values in read_config(arguments).to_dict().items():
            for name, value in values.items():
                print(f"{section}.{name} = {json.dumps(value)}")


def _copy(name: str, output: Path) -> None:
    recipes, stem = packaged_recipes(), name.removeprefix("configs/").removesuffix(".py")
    if stem not in recipes:
        raise InputError(f"There is no recipe {name!r}. {suggest(stem, recipes)}")
    write_new(output, recipes[stem].read_bytes())
    print(output)
