"""Lists the verbs, and finds the module and the arguments that a command line calls for."""

import argparse
import importlib
from types import ModuleType
from typing import NamedTuple, NoReturn

from maxtrn.cli.arguments import parse_arguments
from maxtrn.errors import InputError, suggest


class Verb(NamedTuple):
    """A subcommand. Its module, in `maxtrn.cli`, has `add_arguments(parser)` and `run(arguments)`.

    A module is imported only when its verb is used, so that no verb pays for another's imports.
    """

    module: str
    purpose: str


VERBS = {
    "train": Verb("train", "Train; continue if the run directory holds a checkpoint."),
    "prepare": Verb("prepare", "Build the token cache, and show what is trained on."),
    "eval": Verb("evaluate", "Score a model on a file, or on benchmarks such as CORE and lm-eval's tasks."),
    "generate": Verb("generate", "Continue a prompt, or every row of a file of prompts."),
    "chat": Verb("chat", "Talk to a model in the terminal."),
    "convert": Verb("convert", "Write a run as a Hugging Face folder, or as a GGUF file for llama.cpp."),
    "plan": Verb("plan", "Say what a config needs on a named machine, and search for the best mesh."),
    "check": Verb("check", "Say whether a config will run, here or on a named machine."),
    "migrate": Verb("migrate", "Write an NxD Training, NeMo or Primus YAML as a recipe, and account for every key."),
    "config": Verb("config", "List, copy or show recipes."),
    "sweep": Verb("sweep", "Run a grid or a search over config keys, and keep a ledger."),
    "launch": Verb("launch", "Start a command on many processes: here, over SSH, on Slurm or on Kubernetes."),
    "validate": Verb("validate", "Say whether a cluster trains correctly and at speed, or gate a log."),
    "report": Verb("report", "Write runs' curves and differences as one page that opens offline."),
}


class _Parser(argparse.ArgumentParser):
    """Raises `InputError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def read_verb(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Returns the module of the verb that `argv` starts with, and the verb's parsed arguments."""
    if not argv:
        raise InputError(f"Name a verb: {', '.join(VERBS)}. See `maxtrn --help`.")
    name, *rest = argv
    if name not in VERBS:
        raise InputError(f"There is no verb {name!r}. {suggest(name, VERBS)}")
    module = importlib.import_module(f"maxtrn.cli.{VERBS[name].module}")
    parser = _Parser(prog=f"maxtrn {name}", description=VERBS[name].purpose, allow_abbrev=False)
    module.add_arguments(parser)
    return module, parse_arguments(parser, rest)
