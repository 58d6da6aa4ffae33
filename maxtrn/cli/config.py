"""`maxtrn config list | copy | show`."""

import argparse
import json
import os
from pathlib import Path

from maxtrn.cli.arguments import add_overrides, read_config, write_new
from maxtrn.config.job_defaults import awaiting_data
from maxtrn.config.loading import packaged_recipes, recipe_summary
from maxtrn.errors import InputError, suggest
from maxtrn.storage.files import to_json
from maxtrn.tools.validate.suites import config_summary, copies, packaged_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "maxtrn config list | copy NAME --output FILE | show CONFIG [KEY=VALUE ...] [--json]"
    parser.add_argument("action", choices=("list", "copy", "show"))
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="a name from the list; for show, also a file")
    add_overrides(parser, "for show, as in optimizer.lr=3e-4")
    parser.add_argument("--output", metavar="FILE", help="for copy: the new file. A suite's thresholds go beside it")
    parser.add_argument("--json", action="store_true", help="for show: print nested JSON")


def run(arguments: argparse.Namespace) -> None:
    action = arguments.action
    wrong = (arguments.overrides or arguments.json) and action != "show"
    if wrong or bool(arguments.config) == (action == "list") or bool(arguments.output) != (action == "copy"):
        raise InputError("Write `maxtrn config list`, `config copy NAME --output FILE` or `config show CONFIG`.")
    if action == "list":
        summaries = {name: recipe_summary(path) for name, path in packaged_recipes().items()}
        summaries |= {name: f"For validate. {config_summary(path)}" for name, path in packaged_configs().items()}
        for name, summary in summaries.items():
            print(f"{name:<24}{summary}")
    elif action == "copy":
        _copy(arguments.config, Path(arguments.output).expanduser())
    else:
        config = read_config(arguments)
        settings = config.to_dict()
        if config.awaits_seq_len:
            settings["data"]["seq_len"] = None
        for section, name in (key.split(".") for key in awaiting_data(config)):
            settings[section][name] = None
        lines = (
            f"{section}.{name} = {json.dumps(value)}"
            for section in settings
            for name, value in settings[section].items()
        )
        print(to_json(settings, indent=2) if arguments.json else "\n".join(lines))


def _copy(name: str, output: Path) -> None:
    recipes = packaged_recipes()
    suites = packaged_configs()
    stem = name.removeprefix("configs/").removesuffix(".py").removesuffix(".json")
    if stem not in recipes | suites:
        raise InputError(f"There is no recipe or suite config {name!r}. {suggest(stem, recipes | suites)}")
    if stem in suites and output.suffix.lower() != ".json":
        raise InputError(f"A suite's config is JSON. Give --output a name that ends in .json, such as {stem}.json.")
    files = copies(suites[stem], output) if stem in suites else {output: recipes[stem].read_bytes()}
    if taken := [path for path in files if path != output and os.path.lexists(path)]:
        raise InputError(f"Cannot write {taken[0]}: it exists. Choose another --output.")
    for path, content in files.items():
        write_new(path, content)
        print(path)
