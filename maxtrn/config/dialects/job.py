"""A job in translation: the other tool's values, our settings so far, and what became of each key."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.config.dialects.rules import Kind, Rule, rule_for, spelt_keys
from maxtrn.config.fields import KIND_NAMES, Options, check_value, kind_of
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError, nearest

CARRIED, IDLE, UNSUPPORTED = "carried over", "not needed", "unsupported"


def is_here(*parts: str | Path) -> bool:
    """Whether the path exists. One from another machine may be closed to this user, or name a home that is not here."""
    return os.path.exists(os.path.expanduser(os.path.join(*parts)))


def local(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))


class Unresolved(NamedTuple):
    """In place of a value that cannot be had. As in Hydra, that is an error only if it is needed."""

    problem: str
    is_blank: bool = False  # It is `???`, which the command line was meant to fill in.


class Entry(NamedTuple):
    key: str
    value: Any
    fate: str
    detail: str
    changes_learning: bool = False


class Job:
    """`later` are our own overrides, by key. Nothing is guessed or demanded for what they will replace."""

    def __init__(
        self, tool: str, path: Path, values: Mapping[str, Any], rules: Sequence[Rule], later: Mapping[str, str]
    ) -> None:
        self.tool, self.path, self.values, self.rules, self.later = tool, path, dict(values), rules, later
        self.settings: dict[str, Any] = {"train.sample_tokens": 0}
        self.inherited: set[str] = set()  # The keys that only a preset gave.
        self.implied: dict[str, Any] = {}  # The `model` settings that were left out, as the family's own.
        self.notes: list[str] = []
        self._read: set[str] = set()
        self._decided: dict[str, tuple[str, str, bool]] = {}

    def get(self, key: str, kind: type = object, default: Any = None) -> Any:
        """Their value as a `kind`, or `default` if it is absent or null."""
        self._read.add(key)
        value = self.values.get(key)
        if isinstance(value, Unresolved):
            raise InputError(f"{key} {value.problem}")
        if value is None:
            if inside := next((name for name in self.values if name.startswith(f"{key}.")), None):
                raise InputError(f"{key} must be a single value, but it has keys under it, such as {inside}.")
            return default
        if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
            return str(value).lower() in ("true", "1")
        if kind in (int, float) and not isinstance(value, bool):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                if math.isfinite(number := float(value)) and (kind is float or number.is_integer()):
                    return kind(number)
        elif kind is str and not isinstance(value, list):
            return str(value)
        elif isinstance(value, kind) and kind not in (int, float):
            return value
        raise InputError(f"{key} must be {KIND_NAMES.get(kind, 'a list')}, not {value!r:.80}.")

    def need(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise InputError(f"{key} is missing. Add it to the file, or give it as an override.")
        return value

    def count(self, key: str, default: Any = None, least: int = 1) -> Any:
        """A whole number that other values are worked out from. With no `default` it must be there."""
        value = self.need(key, int) if default is None else self.get(key, int, default)
        if value < least and value != default:
            raise InputError(f"{key} must be at least {least}, not {value}.")
        return value

    def location(self, key: str) -> str | None:
        """A path or a hub name, with `$HOME` and the like filled in."""
        return os.path.expandvars(self.get(key, str, "")) or None

    def has(self, prefix: str) -> bool:
        return any(key.startswith(f"{prefix}.") for key in self.values)

    def is_given_later(self, *keys: str) -> bool:
        """Whether an override of ours gives one of these settings a value."""
        return any(self.later.get(key, "none").lower() not in ("none", "null") for key in keys)

    def choose(self, key: str, names: Mapping[Any, Any], default: Any) -> Any:
        """Ours for their value. For one that is not in `names`, the key is refused and the default stands."""
        value = self.get(key, default=default)
        if isinstance(value, list) or value not in names:
            self.refuse(key, f"maxtrn has {', '.join(map(str, names))}")
            value = default
        return names[value]

    def put(self, section: str, **values: Any) -> None:
        self.settings |= {f"{section}.{name}": value for name, value in values.items() if value is not None}

    def skip(self, key: str, why: str) -> None:
        self._decided[key] = IDLE, why, False

    def refuse(self, key: str, why: str, changes_learning: bool = True) -> None:
        self._decided[key] = UNSUPPORTED, why, changes_learning

    def note(self, text: str) -> None:
        """Say where the result differs from what the file says or from what the tool did."""
        self.notes.append(text)

    def copy_same(self) -> None:
        """Apply the rows that need no function."""
        for rule in (rule for rule in self.rules if rule.kind is Kind.SAME):
            key, field = rule.keys[0], FIELDS[rule.ours[0]]
            kind = kind_of(field)[0]
            if rule.names:
                value = self.choose(key, rule.names, rule.default)
            else:
                value = self.get(key, kind if kind in (bool, int, float) else str, rule.default)
            if value is not None and kind != Options:
                self.settings[rule.ours[0]] = check_value(key, field, value)

    def entries(self) -> Iterator[Entry]:
        """One for every key."""
        for key in {**self.values, **{key: None for key, made in self._decided.items() if made[0] == UNSUPPORTED}}:
            value = self.values.get(key)
            shown = "???" if isinstance(value, Unresolved) else value
            yield Entry(key, shown, *(self._decided.get(key) or self._fate(key, value)))

    def _fate(self, key: str, value: Any) -> tuple[str, str, bool]:
        rule = rule_for(key, self.rules)
        if value is None:
            return IDLE, "it is unset", False
        # A glob must not swallow a slip of the keyboard.
        is_spelt = rule and (key in rule.keys or key in self.inherited or "." in key)
        close = None if is_spelt else nearest(key, spelt_keys(self.rules), 0.94 if rule else 0.85)
        if rule is None or (close and rule.kind is Kind.IDLE and rule_for(close, self.rules) != rule):
            why = "maxtrn does not know this key" + (f"; did you mean {close}?" if close else "")
            return UNSUPPORTED, why, bool(value or close)
        if rule.kind is Kind.IDLE:
            return IDLE, rule.why, False
        if rule.kind in (Kind.MINOR, Kind.ONLY):
            if rule.needs_support(value):
                return UNSUPPORTED, rule.why, rule.kind is Kind.ONLY
            return IDLE, "maxtrn does the same unasked" if rule.allowed else "it is off", False
        if key not in self._read:
            return IDLE, f"beside the job's other settings it has no effect, in {self.tool} too", False
        made = [f"{name}={self.settings[name]!r:.60}" for name in rule.ours if name in self.settings]
        if rule.ours == ("data.valid",) and not made:
            return IDLE, "the job turns validation off", False
        return CARRIED, ", ".join(made) or f"{', '.join(rule.ours)}, at the default", False
