"""Converts between a config, the settings that a sweep records, and command-line overrides."""

import functools
import json
import shlex
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.checking import flatten
from maxtrn.config.editable import default_config
from maxtrn.redaction import redact_log, redact_settings

# The JSON value of each key that differs from its default, as in {"optimizer.lr": 0.1, "train.options": {"beta": 1}}.
Settings = dict[str, Any]
# The JSON value of each key that is varied. A key may name one entry of a mapping, as "train.options.beta" does.
Point = dict[str, Any]

_SET_FOR_EACH_RUN = ("run.dir", "run.seed")
_SHORTEST_SECRET = 8  # Replacing a shorter value would garble a message.


def flat_json(config: ConfigDict) -> Settings:
    """Returns the JSON value of every key of `config`."""
    return json.loads(json.dumps(flatten(config), default=ConfigDict.to_dict))


@functools.cache
def _defaults() -> Settings:
    return flat_json(default_config())


def settings_of(config: ConfigDict) -> Settings:
    """Returns the settings that identify a trial.

    Defaults are left out, so that the new keys of a later release do not make a recorded trial look different.
    """
    return _without_defaults(flat_json(config))


def _without_defaults(settings: Settings) -> Settings:
    defaults = _defaults()
    return {
        key: value for key, value in settings.items() if key not in _SET_FOR_EACH_RUN and value != defaults.get(key)
    }


def value_in(settings: Settings, key: str) -> Any:
    """Returns the value of a point's `key` in `settings`, or else its default."""
    if key.count(".") == 1:
        return settings.get(key, _defaults().get(key))
    mapping, _, entry = key.rpartition(".")
    return settings.get(mapping, {}).get(entry)


def with_point(settings: Settings, point: Point) -> Settings:
    """Returns a copy of `settings` with the values of `point`."""
    settings = dict(settings)
    for key, value in point.items():
        if key.count(".") > 1:
            mapping, _, entry = key.rpartition(".")
            settings[mapping] = {**settings.get(mapping, {}), entry: value}
        else:
            settings[key] = value
    return _without_defaults(settings)


def format_value(key: str, value: object) -> str:
    """Returns `value` as it is written in an override of `key`."""
    if isinstance(value, str) and key.count(".") == 1:
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def overrides_of(point: Point) -> list[str]:
    return [f"{key}={format_value(key, value)}" for key, value in point.items()]


def format_point(point: Point) -> str:
    """Returns `point` as overrides that can be pasted into a shell, with any secret hidden."""
    return shlex.join(overrides_of({key: redact_value(key, value) for key, value in point.items()}))


def redact_value(key: str, value: object) -> object:
    """Returns the value of a point's `key` as a sweep records it, with any secret hidden."""
    return redact_settings(value, key.rpartition(".")[2])


def redact_message(message: str, settings: Settings) -> str:
    """Hides the secrets in an error message, which may quote those of `settings` without their names."""
    for secret, shown in _secrets(settings, redact_settings(settings)):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, shown)
    return redact_log(message)


def _secrets(value: Any, redacted: Any) -> Iterator[tuple[str, str]]:
    """Yields each string in `value` that differs in its redacted copy, with what the copy has in its place."""
    if isinstance(value, dict):
        for key in value:
            yield from _secrets(value[key], redacted[key])
    elif isinstance(value, list):
        for item, redacted_item in zip(value, redacted, strict=True):
            yield from _secrets(item, redacted_item)
    elif isinstance(value, str) and value != redacted:
        yield value, redacted
