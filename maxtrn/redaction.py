"""Recognises secrets, and hides them in text and settings before those are shown or stored.

A secret is known in one of three ways: by its place in a URL, by the name that it goes under, or by being the value of
a secret environment variable.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

HIDDEN = "***"  # What is shown in place of a secret.
SHORTEST_KEY = 16  # A shorter value is a stand-in for a real key, and may be an ordinary word.
_SHORTEST_HIDDEN = 8  # Hiding a shorter value would garble a log, and give the value away by doing so.

_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "WANDB_API_KEY")

_SECRET_WORDS = r"secret|password|(?:api|access|account)_?key"
_SECRET_TOKENS = r"(?:hf|hub|auth|access|session|api)_token"
_SECRET_NAME = re.compile(rf"{_SECRET_WORDS}|(?:^token|{_SECRET_TOKENS})$", re.IGNORECASE)
# These endings count for variables only. Among settings, `eos_token` and `sort_key` are ordinary names.
_SECRET_VARIABLE_ENDING = re.compile(r"(^|_)(TOKEN|PASSWD|KEY|KEY_ID|CREDENTIALS?)$", re.IGNORECASE)
# `NAME=VALUE`, `NAME: VALUE` or Megatron's `NAME .... VALUE`; or a bare Hugging Face token.
_PRINTED_SECRET = re.compile(
    rf"((?:_TOKEN|(?i:{_SECRET_WORDS}|{_SECRET_TOKENS}))[\"']?(?:=|: | \.+ )[\"']?)[^\s\"',]{{8,}}"
    r"|\bhf_[A-Za-z0-9]{30,}"
)

# The `USER:PASSWORD@` of a URL. An AWS secret key may contain a slash, so only a port number rules a match out.
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]+:(?![0-9]+/)\S*@")
_SIGNED_QUERY = re.compile(r"(://[^\s?]+\?)[^\s/]*(signature|credential|token|key|sig)=\S*", re.IGNORECASE)
# Up to 4,000 characters, ending at white space where there is any.
_LOG_PIECE = re.compile(r".{1,4000}(?:\s|\Z)|.{4000}", re.DOTALL)


class Secret(str):
    """The value of an environment variable that is never shown, whatever the variable is called."""


def redact_urls(text: str) -> str:
    """Returns `text` with the password and the signed query of each URL hidden."""
    text = _URL_PASSWORD.sub(f"{HIDDEN}@", text)
    return _SIGNED_QUERY.sub(rf"\1{HIDDEN}", text)


def has_secret_in_url(text: str) -> bool:
    """Returns whether `text` contains a URL with a password or a signed query."""
    return redact_urls(text) != text


def redact(text: str) -> str:
    """Returns a message with the secrets in its URLs hidden, and this process's AWS, Hugging Face and W&B keys."""
    text = redact_urls(text)
    for name in _KEY_VARIABLES:
        key = os.environ.get(name, "")
        if len(key) >= SHORTEST_KEY:
            text = text.replace(key, HIDDEN)
    return text


def redact_log(text: str) -> str:
    """Does what `redact` does to a text of any length, and also hides values printed after a secret's name.

    Trainers print their arguments and their environment, so a log may hold keys that this machine has never seen.
    """
    text = _PRINTED_SECRET.sub(rf"\1{HIDDEN}", text)
    # The search for URLs takes time in the square of a word's length, so it is given short pieces.
    return _LOG_PIECE.sub(lambda piece: redact(piece[0]), text)


def redact_settings(value: Any, name: str = "") -> Any:
    """Returns a copy of nested JSON values in which each string that is named like a secret, or holds one, is hidden.

    Args:
        value: Dictionaries, lists and scalars, such as a config.
        name: The key that `value` is stored under, if it has one.
    """
    if isinstance(value, dict):
        return {key: redact_settings(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return HIDDEN if _SECRET_NAME.search(name) else redact(value)


def is_secret(name: str, value: str) -> bool:
    """Returns whether the value of the environment variable `name` must not be shown."""
    if isinstance(value, Secret):
        return True
    is_switch = value.lower() in ("0", "1", "true", "false")  # As for HF_HUB_DISABLE_IMPLICIT_TOKEN.
    is_key_file = value.startswith("/") and os.path.exists(value)
    if is_switch or is_key_file:
        return False
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE_ENDING.search(name)) or has_secret_in_url(value)


def variable_redactor(environments: Iterable[Mapping[str, str]]) -> Callable[[str], str]:
    """Returns a function that replaces the value of each secret variable in `environments` by `<NAME>` in a text."""
    names: dict[str, str] = {}
    for variables in environments:
        for name, value in variables.items():
            if is_secret(name, value):
                # Output is read a line at a time, so each line of a value is hidden by itself.
                names.update({line: name for line in value.splitlines() if len(line) >= _SHORTEST_HIDDEN})
    if not names:
        return lambda text: text
    longest_first = sorted(names, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)))
    return lambda text: pattern.sub(lambda found: f"<{names[found[0]]}>", text)


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a nested config as it may be written down."""
    return {**config, "data": {**config["data"], "options": redact_settings(config["data"]["options"])}}
