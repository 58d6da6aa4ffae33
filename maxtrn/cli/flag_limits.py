"""Gives the numbers that flags take an upper limit, so that a slip of the finger is refused at once."""

import argparse
from collections.abc import Callable

from maxtrn.cli.arguments import at_least

MAX_SECONDS = 365 * 86_400


def between(minimum: int, maximum: int, kind: type[int] | type[float] = int) -> Callable[[str], float]:
    """Returns an argparse `type` that accepts a `kind` of number from `minimum` to `maximum`."""
    parse_number = at_least(minimum, kind)

    def parse(text: str) -> float:
        value = parse_number(text)
        if value > maximum:
            raise argparse.ArgumentTypeError(f"must be at most {maximum:,}, not {text:.40}")
        return value

    return parse
