"""Where caches live, and writes that leave either the old file or the whole new one."""

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from maxtrn.errors import InputError

_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "WANDB_API_KEY")
_SECRET_NAMES = re.compile(r"secret|password|(api|access|account)_?key|(^|hf_|auth_|access_|session_|api_)token$", re.I)
HIDDEN = "***"
SHORTEST_KEY = 16  # A shorter one is a stand-in, and may be an ordinary word.


def cache_home() -> Path:
    """`$MAXTRN_CACHE`, else `maxtrn` in the user's cache folder."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("MAXTRN_CACHE") or Path(base, "maxtrn")).expanduser().absolute()


def make_folder(path: Path, setting: str) -> Path:
    """Create `path` if need be; `setting` is what the user changes when that fails."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot create the folder {path}: {reason}. Set {setting} to another.") from None
    return path


@contextlib.contextmanager
def replacing(path: Path, *, locked: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends without an error.

    A caller that holds a lock on `path` says `locked`: the scratch file then has a fixed name, so
    what a killed writer left is reused instead of piling up.
    """
    scratch = path.with_name(f".{path.name}.{'' if locked else uuid.uuid4().hex}partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def finite(value: Any) -> Any:
    """`value` with None in place of each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if hasattr(value, "tolist"):
        return finite(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(finite(value), indent=indent)


def fingerprint(*values: Any) -> str:
    """A short, stable digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def without_secrets(text: str, *, variables: bool = True) -> str:
    """`text` without the password or the signed query of a URL, nor the keys that the environment holds."""
    # A secret key may have a slash in it.
    text = re.sub(r"(?<=://)[^/\s:@]+:(?![0-9]+/)\S*@", f"{HIDDEN}@", text)
    text = re.sub(r"(://[^\s?]+\?)[^\s/]*(signature|credential|token|key|sig)=\S*", rf"\1{HIDDEN}", text, flags=re.I)
    for name in _SECRET_VARIABLES * variables:
        if len(secret := os.environ.get(name, "")) >= SHORTEST_KEY:
            text = text.replace(secret, HIDDEN)
    return text


def has_key_in_url(text: str) -> bool:
    return without_secrets(text, variables=False) != text


def hide_keys(value: Any, name: str = "") -> Any:
    """JSON values without what has the name of a key or a password, or the content of one."""
    if isinstance(value, dict):
        return {key: hide_keys(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_keys(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return HIDDEN if _SECRET_NAMES.search(name) else without_secrets(value)


def each_key_once(complaint: Callable[[str], str]) -> Callable[[list[tuple[str, Any]]], dict[str, Any]]:
    """An `object_pairs_hook` that refuses a repeated key, of which JSON would keep the last. `_comments` may repeat."""

    def collect(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and not key.startswith("_"):
                raise InputError(complaint(key))
            found[key] = value
        return found

    return collect
