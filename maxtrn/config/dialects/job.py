"""Holds a job while it is translated: the other tool's values, our settings so far, and what became of each key."""

import enum
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.config.dialects.arguments import Arguments, Unresolved
from maxtrn.config.dialects.rules import Kind, Rule, literal_keys, rule_for
from maxtrn.config.fields import SettingValues, check_value, kind_of
from maxtrn.config.schema import FIELDS
from maxtrn.errors import nearest
from maxtrn.redaction import known_keys, redact_log, redact_settings, remember_secrets


class Fate(enum.StrEnum):
    """What can become of one of the tool's keys."""

    CARRIED = "carried over"
    NOT_NEEDED = "not needed"
    UNSUPPORTED = "unsupported"


class Outcome(NamedTuple):
    """What became of one of the tool's keys."""

    key: str
    value: object  # With any secret hidden.
    fate: Fate
    detail: str  # The settings that it became, or the reason why it became none.
    changes_learning: bool = False  # It is unsupported, and the user must accept that for the job to run.
    settings: tuple[str, ...] = ()  # The keys of the settings that it became.


class ForeignJob(Arguments):
    """One job of another tool. A dialect reads the tool's values from it, and writes our settings to it.

    Args:
        tool: The tool's name, for messages.
        path: The job's YAML file.
        values: The tool's values by dotted key, after the tool's own overrides.
        rules: The tool's table of keys.
        our_overrides: The text of our overrides, by key. They are applied after the translation, so nothing is guessed
            or required for a setting that one of them will replace.

    Example:
        job.set("data", batch_size=job.count("model.global_batch_size"))
        if job.is_on("model.headscale"):
            job.refuse("model.headscale", "maxtrn's blocks do not have it")
    """

    def __init__(
        self, tool: str, path: Path, values: Mapping[str, Any], rules: Sequence[Rule], our_overrides: Mapping[str, str]
    ) -> None:
        super().__init__(values)
        remember_secrets(values)  # Through `${...}`, any other key may hold one too.
        self._secrets = known_keys()
        self.tool = tool
        self.path = path
        self.rules = rules
        self.our_overrides = our_overrides
        # By dotted key. Another tool prints no sample, and fills each row that it packs.
        self.settings: SettingValues = {"train.sample_tokens": 0, "data.step_examples": 0}
        self.inherited: set[str] = set()  # The tool's keys that only a preset gave.
        self.their_overrides: set[str] = set()  # The tool's keys that its own command line gave.
        self.family_defaults: SettingValues = {}  # Model settings that were left out because the family implies them.
        self.notes: list[str] = []
        self._keys_read: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}  # Those that a function decided, which take precedence over the table.

    def raw(self, key: str) -> Any:
        self._keys_read.add(key)
        return super().raw(key)

    def mark_read(self, *keys: str) -> None:
        """Count `keys` as carried over, although the translation does not depend on their values."""
        for key in keys:
            self.raw(key)

    def location(self, key: str) -> str | None:
        """Return the value of `key` as a path or a hub name, with variables such as `$HOME` filled in."""
        return os.path.expandvars(self.get(key, str, "")) or None

    def has_section(self, prefix: str) -> bool:
        return any(key.startswith(f"{prefix}.") for key in self.values)

    def is_overridden(self, *settings: str) -> bool:
        """Return whether one of our overrides gives any of `settings` a value other than None."""
        return any(self.our_overrides.get(key, "none").lower() not in ("none", "null") for key in settings)

    def overridden_settings(self) -> frozenset[str]:
        """Return the settings that the tool's own command line bears on, through the keys that were read so far."""
        keys = self.their_overrides & self._keys_read
        found = (rule_for(key, self.rules) for key in keys if self.values.get(key) is not None)
        return frozenset(setting for rule in found if rule for setting in rule.settings)

    def set(self, section: str, **values: object) -> None:
        """Set our settings in `section`. A value of None leaves its setting as it is."""
        self.settings |= {f"{section}.{name}": value for name, value in values.items() if value is not None}

    def skip(self, key: str, why: str) -> None:
        """Record that `key` is not needed."""
        self._outcomes[key] = self._outcome(key, Fate.NOT_NEEDED, why)

    def refuse(self, key: str, why: str, changes_learning: bool = True) -> None:
        """Record that `key` is unsupported. If that changes what is learned, the user must accept it."""
        self._outcomes[key] = self._outcome(key, Fate.UNSUPPORTED, why, changes_learning)

    def note(self, text: str) -> None:
        """Tell the user where the result differs from what the file says or from what the tool did."""
        self.notes.append(text)

    def copy_simple_keys(self) -> None:
        """Apply the rules of the kind `COPIED`, each of which turns one of the tool's keys into one setting."""
        for rule in self.rules:
            if rule.kind is not Kind.COPIED:
                continue
            (key,) = rule.keys
            (setting,) = rule.settings
            if rule.choices:
                value = self.choose(key, rule.choices, rule.default)
            else:
                kind, _ = kind_of(FIELDS[setting])
                value = self.get(key, kind if kind in (bool, int, float) else str, rule.default)
            if value is not None:
                self.settings[setting] = check_value(key, FIELDS[setting], value)

    def outcomes(self) -> list[Outcome]:
        """Return what became of every key of the job, and of any absent key whose default was refused."""
        refused = [key for key, outcome in self._outcomes.items() if outcome.fate is Fate.UNSUPPORTED]
        keys = dict.fromkeys([*self.values, *refused])
        return [self._outcomes.get(key) or self._outcome_by_rule(key) for key in keys]

    def _outcome(self, key: str, fate: Fate, detail: str, changes_learning: bool = False) -> Outcome:
        value = self.values.get(key)
        shown = "???" if isinstance(value, Unresolved) else redact_settings(value, key)
        if redact_log(str(shown), self._secrets) != str(shown):
            shown = redact_log(str(shown), self._secrets)
        return Outcome(key, shown, fate, redact_log(detail, self._secrets), changes_learning)

    def _outcome_by_rule(self, key: str) -> Outcome:
        value = self.values.get(key)
        if value is None:
            return self._outcome(key, Fate.NOT_NEEDED, "it is unset")

        rule = rule_for(key, self.rules)
        intended = self._intended_key(key, rule)
        # A glob of keys that are not needed must not hide the misspelling of a key that has another rule.
        is_misspelt = intended and rule and rule.kind is Kind.NOT_NEEDED and rule_for(intended, self.rules) != rule
        if rule is None or is_misspelt:
            why = "maxtrn does not know this key"
            if intended:
                why += f"; did you mean {intended}?"
            return self._outcome(key, Fate.UNSUPPORTED, why, changes_learning=True)  # Off may not be its default.

        if rule.kind is Kind.NOT_NEEDED:
            return self._outcome(key, Fate.NOT_NEEDED, rule.why)
        if rule.kind in (Kind.IGNORED, Kind.REFUSED):
            if rule.is_unsupported(value):
                return self._outcome(key, Fate.UNSUPPORTED, rule.why, changes_learning=rule.kind is Kind.REFUSED)
            return self._outcome(key, Fate.NOT_NEEDED, "maxtrn does the same anyway" if rule.allowed else "it is off")
        if key not in self._keys_read:
            why = f"beside the job's other settings it has no effect, in {self.tool} too"
            return self._outcome(key, Fate.NOT_NEEDED, why)

        settings = tuple(setting for setting in rule.settings if setting in self.settings)
        if rule.settings == ("data.valid",) and not settings:
            return self._outcome(key, Fate.NOT_NEEDED, "the job turns validation off")
        detail = ", ".join(f"{setting}={self.settings[setting]!r:.60}" for setting in settings)
        detail = detail or f"{', '.join(rule.settings)}, at the default"
        return self._outcome(key, Fate.CARRIED, detail)._replace(settings=settings)

    def _intended_key(self, key: str, rule: Rule | None) -> str | None:
        """Return the known key of which `key` may be a misspelling."""
        if rule is None:
            return nearest(key, literal_keys(self.rules), cutoff=0.85)
        if key in rule.keys or key in self.inherited or "." in key:
            return None
        return nearest(key, literal_keys(self.rules), cutoff=0.94)  # A glob matches it, so it is probably right.
