"""The JSON of configs and threshold files, and their values as CVS writes them."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError, suggest
from maxtrn.storage.files import each_key_once
from maxtrn.storage.text_files import reading

FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_BYTES = 2**24


def read_json(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """The object in a file, comments and all. `content` is the file's, if it has been read."""
    unrepeated = each_key_once(lambda key: f"{path} has the key {key!r:.200} twice, and one would be lost. Keep one.")
    if content is None:
        with reading(path), path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES >> 20} MiB. No threshold file is so big; check the path.")
    try:
        tree = json.loads(content, object_pairs_hook=unrepeated)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it.") from None
    entries(tree, str(path))
    return tree


def number(value: Any, where: str) -> float:
    """CVS's files hold many of their numbers as strings."""
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where} is {value!r:.60}. Give a finite number, such as 1250.5.")


def flag(value: Any, where: str) -> bool:
    if (word := str(value).strip().lower()) not in FLAGS:
        raise InputError(f"{where} is {value!r:.60}. Give true or false.")
    return FLAGS[word]


def entries(block: Any, where: str, known: Iterable[str] | None = None) -> dict[str, Any]:
    """A JSON object without its comments, which are the keys that begin with `_`."""
    if not isinstance(block, Mapping):
        raise InputError(f"{where} is {block!r:.60}. Give an object of keys and values.")
    found = {str(key): value for key, value in block.items() if not str(key).startswith("_")}
    for key in found:
        if known is not None and key not in known:
            raise InputError(f"{where} has the unknown key {key!r:.60}. {suggest(key, known)}")
    return found
