"""Writes a translation for people: the recipe, the account of the keys, and the tables of `docs/migrating.md`."""

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from maxtrn.config.dialects import primus
from maxtrn.config.dialects.hydra import nemo, nxdt
from maxtrn.config.dialects.job import Fate, Outcome
from maxtrn.config.dialects.rules import Kind, Rule
from maxtrn.config.dialects.translation import Translation
from maxtrn.config.fields import SettingValues
from maxtrn.config.schema import FIELDS, SECTIONS
from maxtrn.storage.files import JsonObject

TABLES = "<!-- The tables below are generated from maxtrn/config/dialects by `make docs`. -->"
_LINE_LENGTH = 120
_TABLE_ORDER = {Kind.COPIED: 0, Kind.TRANSLATED: 0, Kind.REFUSED: 1, Kind.IGNORED: 2, Kind.NOT_NEEDED: 3}


def recipe(translation: Translation, settings: SettingValues) -> str:
    """Return the text of a recipe that sets `settings`, which are by dotted key. The notes become its comments."""
    name = _one_line(translation.path.name).replace("\\", "/").replace('"', "'")  # It goes inside a docstring.
    lines = [f'"""The {translation.tool} job {name}, as written by `maxtrn migrate`."""', ""]
    for note in translation.notes:
        lines += textwrap.wrap(_one_line(note), _LINE_LENGTH, initial_indent="# - ", subsequent_indent="#   ")
    if translation.notes:
        lines.append("")
    lines += ["from ml_collections import ConfigDict", "", "import maxtrn", "", ""]
    lines += ["def get_config() -> ConfigDict:", "    config = maxtrn.default_config()"]
    for section in SECTIONS:
        keys = [key for key in FIELDS if key in settings and key.startswith(f"{section}.")]
        if keys:
            lines.append("")
            lines += [f"    config.{key} = {_python_literal(settings[key])}" for key in keys]
    return "\n".join([*lines, "    return config", ""])


def _python_literal(value: object) -> str:
    if isinstance(value, str):
        is_printable = value.replace("\n", "").isprintable()
        return json.dumps(value, ensure_ascii=False) if is_printable else ascii(value)
    if isinstance(value, Mapping):
        items = (f"{_python_literal(key)}: {_python_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        is_mix = value and isinstance(value[0], tuple)
        return _python_literal(dict(value)) if is_mix else f"[{', '.join(map(_python_literal, value))}]"
    return f"{value:_}" if type(value) is int and value > 9999 else repr(value)


def _one_line(text: str) -> str:
    """Blank the line breaks and control characters in a user's text, which could end a comment or steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def account(translation: Translation) -> str:
    """Return a list of every key, grouped by its fate. A preset's keys that are not needed are only counted."""
    lines = [f"{translation.path} is a config of {translation.tool}."]
    for fate in Fate:
        outcomes = [outcome for outcome in translation.entries if outcome.fate is fate]
        if not outcomes:
            continue
        lines.append(f"\n{fate.capitalize()} ({len(outcomes)})")
        hidden = 0
        for outcome in outcomes:
            is_inherited = outcome.key in translation.inherited
            if is_inherited and fate is Fate.NOT_NEEDED:
                hidden += 1
            else:
                lines.append(_account_line(outcome, is_inherited))
        if hidden:
            lines.append(f"  and {hidden} of the presets' keys, which --json lists")
    if translation.notes:
        lines.append("\nWorth knowing")
        lines += [f"  {_one_line(note)}" for note in translation.notes]
    return "\n".join(lines)


def _account_line(outcome: Outcome, is_inherited: bool) -> str:
    line = f"  {outcome.key}={outcome.value!s:.60}"
    if is_inherited:
        line += " (preset)"
    line += f" -> {outcome.detail}" if outcome.fate is Fate.CARRIED else f": {outcome.detail}"
    if outcome.changes_learning:
        line += "; accepted"
    return _one_line(line)


def as_json(translation: Translation) -> JsonObject:
    """Return the account of the keys for `maxtrn migrate --json`."""
    keys = [
        {
            "key": outcome.key,
            "value": outcome.value,
            "fate": outcome.fate,
            "detail": outcome.detail,
            "changes_learning": outcome.changes_learning,
            "from_preset": outcome.key in translation.inherited,
        }
        for outcome in translation.entries
    ]
    return {"tool": translation.tool, "keys": keys, "notes": translation.notes}


def key_tables() -> str:
    """Return the Markdown tables of every tool's keys."""
    shared = [rule for rule in nxdt.RULES if rule in nemo.RULES]
    tables = {
        "NxD Training and NeMo": shared,
        "NxD Training only": [rule for rule in nxdt.RULES if rule not in shared],
        "NeMo only": [rule for rule in nemo.RULES if rule not in shared],
        "Primus and Megatron": primus.RULES,
    }
    lines = []
    for title, rules in tables.items():
        lines += ["", f"### {title}", "", "| Their keys | Here |", "|---|---|"]
        for rule in sorted(rules, key=lambda rule: _TABLE_ORDER[rule.kind]):
            lines.append(f"| {_as_code(rule.keys)} | {_describe_rule(rule)} |")
    return "\n".join(lines) + "\n"


def _describe_rule(rule: Rule) -> str:
    if rule.kind is Kind.REFUSED:
        return f"**Refused** unless {_as_code(rule.allowed) or 'off'}: {rule.why}"
    if rule.kind is Kind.IGNORED:
        return f"Unsupported: {rule.why}"
    if rule.kind is Kind.NOT_NEEDED:
        return f"Not needed: {rule.why}"
    parts = [_as_code(rule.settings), rule.why, _as_code(rule.choices or ())]
    return "; ".join(filter(None, parts))


def _as_code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    prose = page.read_text().partition(TABLES)[0]
    page.write_text(f"{prose}{TABLES}\n{key_tables()}")
