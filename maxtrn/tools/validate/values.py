"""Parses the values of configs and threshold files, in which CVS writes many numbers and booleans as strings.

Each function takes `where`, the name of the value, which begins its error message.
"""

import contextlib
import math
from collections.abc import Collection, Mapping

from maxtrn.errors import InputError, suggest

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_number(value: object, where: str) -> float:
    """Returns a finite number, from a number or a string."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(float(value)):
                return float(value)
    raise InputError(f"{where} is {value!r:.60}. Give a finite number, such as 1250.5.")


def parse_bool(value: object, where: str) -> bool:
    word = str(value).strip().lower()
    if word not in BOOLEANS:
        raise InputError(f"{where} is {value!r:.60}. Give true or false.")
    return BOOLEANS[word]


def parse_object(value: object, where: str, known_keys: Collection[str] | None = None) -> dict[str, object]:
    """Returns a JSON object without its comments, which are the keys that begin with an underscore."""
    if not isinstance(value, Mapping):
        raise InputError(f"{where} is {value!r:.60}. Give an object of keys and values.")
    entries = {str(key): item for key, item in value.items() if not str(key).startswith("_")}
    for key in entries:
        if known_keys is not None and key not in known_keys:
            raise InputError(f"{where} has the unknown key {key!r:.60}. {suggest(key, known_keys)}")
    return entries
