"""The `ConfigDict` that recipes and programs edit. It remembers which keys the user has set.

A recipe's values are a starting point: `model.init_from` replaces its shape, and a key that the job has no use for may
stay in it. A key that is set afterwards, by an override or in Python, must take effect or be refused.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from maxtrn.config.fields import default_of, kind_of
from maxtrn.config.schema import FIELDS, SECTIONS


@dataclasses.dataclass
class _Origins:
    given: set[str] = dataclasses.field(default_factory=set)  # The names that the user has assigned.
    from_scratch: set[str] = dataclasses.field(default_factory=set)  # Those whose values suit only random weights.


class _Section(ConfigDict):
    """One section of a config, which notes each assignment in `origins`."""

    origins: _Origins

    def __init__(self, *arguments: Any, **options: Any) -> None:
        object.__setattr__(self, "origins", _Origins())
        super().__init__(*arguments, **options)

    def __setitem__(self, name: str, value: Any) -> None:
        is_assignment = name in self
        super().__setitem__(name, value)
        if not is_assignment:
            return
        self.origins.given.add(name)
        self.origins.from_scratch.discard(name)
        exceptions = self.get("on_gpus")
        if isinstance(exceptions, Mapping | ConfigDict) and name in exceptions:  # A later value holds on every machine.
            super().__setitem__("on_gpus", {key: size for key, size in exceptions.items() if key != name})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "origins", state["origins"])


def default_config() -> ConfigDict:
    """Return every setting at its default, for a recipe to edit.

    The result is locked, so assigning to a misspelt key or giving a value of the wrong type is an error. The keys that
    [suit the job](training.md#defaults-that-suit-the-job), such as `optimizer.lr`, are None until they are set.

    Example:
        def get_config():
            config = maxtrn.default_config()
            config.train.steps = 200
            return config
    """
    config = ConfigDict()
    for name, section in SECTIONS.items():
        config[name] = _Section()
        for field in dataclasses.fields(section):
            kind, _ = kind_of(field)
            # A typed reference keeps its type while the value is None. Paths, mixes and options have several forms
            # each, so `check_settings` checks those.
            field_type = kind if kind in (bool, int, float, str) else object
            config[name][field.name] = FieldReference(default_of(field), field_type=field_type)
    return config.lock()


def mark_as_recipe(config: ConfigDict, *, but: Collection[str] = (), from_scratch: Collection[str] = ()) -> None:
    """Make the present values of `config`, which came from `default_config`, count as a recipe's.

    Args:
        config: Changed in place.
        but: The dotted keys that count as the user's all the same.
        from_scratch: The dotted keys whose values are dropped if the user starts from a model.
    """
    for section in SECTIONS:
        given, dropped = (
            {name for name in config[section] if f"{section}.{name}" in keys} for keys in (but, from_scratch)
        )
        object.__setattr__(config[section], "origins", _Origins(given, dropped))


def given_keys(settings: ConfigDict | Mapping[str, Any]) -> frozenset[str]:
    """Return the dotted keys that the user has set. In a plain mapping, those are the ones not at their defaults."""
    keys = set()
    for section, values in settings.items():
        for name, value in values.items():
            key = f"{section}.{name}"
            if isinstance(values, _Section):
                is_given = name in values.origins.given
            else:
                is_given = value != default_of(FIELDS[key]) and value not in ([], ConfigDict())
            if is_given:
                keys.add(key)
    return frozenset(keys)


def from_scratch_keys(settings: ConfigDict | Mapping[str, Any]) -> set[str]:
    """Return the dotted keys whose values a packaged recipe chose for training from random weights."""
    sections = {section: values for section, values in settings.items() if isinstance(values, _Section)}
    return {f"{section}.{name}" for section, values in sections.items() for name in values.origins.from_scratch}
