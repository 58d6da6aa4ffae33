"""Converts between a config, the settings that a sweep records, and command-line overrides."""

import functools
import json
import shlex
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.checking import flatten
from maxtrn.config.editable import default_config

# The JSON value of each key that differs from its default, as in {"optimizer.lr": 0.1, "train.options": {"beta": 1}}.
Settings = dict[str, Any]
# The JSON value of each key that is varied. A key may name one entry of a mapping, as "train.options.beta" does.
Point = dict[str, Any]

_SET_FOR_EACH_RUN = ("run.dir", "run.seed")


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
    """Returns `point` as overrides that can be pasted into a shell."""
    return shlex.join(overrides_of(point))
