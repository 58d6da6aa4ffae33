"""The flags that say how tokens are drawn, which `generate` and `chat` share."""

import argparse
from typing import Any

from maxtrn.cli.arguments import between
from maxtrn.config.limits import MAX_NEW_TOKENS, MAX_VOCABULARY
from maxtrn.errors import InputError

_MAX_FACTOR = 10**6  # Of a temperature or a penalty.
_NAMES = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "ignore", "stop", "seed")


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    """Adds the flags that `read_sampling_flags` reads. `max_tokens` is the default of `--max-tokens`."""
    add = parser.add_argument
    add("--max-tokens", metavar="N", type=between(0, MAX_NEW_TOKENS), default=max_tokens, help=f"default: {max_tokens}")
    add(
        "--temperature",
        metavar="T",
        type=between(0, _MAX_FACTOR, float),
        help="0 is greedy; default: the model's, else 0.8",
    )
    add(
        "--top-k",
        metavar="K",
        type=between(0, MAX_VOCABULARY),
        help="draw from the K likeliest tokens; default: the model's, else all",
    )
    add("--top-p", metavar="P", type=between(0, 1, float), help="then from the fewest whose probabilities sum to P")
    add(
        "--min-p", metavar="P", type=between(0, 1, float), help="then from those at least P times as likely as the best"
    )
    add(
        "--repetition-penalty",
        metavar="R",
        type=between(0, _MAX_FACTOR, float),
        help="above 1, tokens that have occurred are less likely; default: the model's, else 1",
    )
    add("--ignore", metavar="KEY", action="append", default=[], help="a key of the generation config not to follow")
    add("--stop", metavar="TEXT", action="append", default=[], help="a text or special token to stop at; repeatable")
    add("--seed", metavar="N", type=between(0, 2**64 - 1), default=0, help="default: 0")


def read_sampling_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments of a `Generator`."""
    if arguments.top_p == 0:
        raise InputError(f"--top-p must be above 0 and at most 1, not {arguments.top_p}.")
    if arguments.repetition_penalty == 0:
        raise InputError("--repetition-penalty must be above 0. For no penalty, give 1.")
    return {name: getattr(arguments, name) for name in _NAMES}
