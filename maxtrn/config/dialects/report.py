"""A translation for people: the recipe, the account of the keys, and the tables of `docs/migrating.md`."""

import json
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from maxtrn.config.dialects import nemo, nxdt, primus
from maxtrn.config.dialects.job import CARRIED, IDLE, UNSUPPORTED
from maxtrn.config.dialects.rules import Kind, Rule
from maxtrn.config.dialects.translation import Translation
from maxtrn.config.schema import FIELDS, SECTIONS

TABLES = "<!-- The tables below are generated from maxtrn/config/dialects by `make docs`. -->"
_WIDTH = 120


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.replace("\n", "").isprintable() else ascii(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        is_mix = value and isinstance(value[0], tuple)
        return _literal(dict(value)) if is_mix else f"[{', '.join(map(_literal, value))}]"
    return f"{value:_}" if type(value) is int and value > 9999 else repr(value)


def _one_line(text: str) -> str:
    """Users' text, where a line break or a control character would end a comment or steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def recipe(translation: Translation, changed: Mapping[str, Any]) -> str:
    """The Python file that sets `changed`, which are dotted keys."""
    name = _one_line(translation.path.name).replace("\\", "/").replace('"', "'")
    lines = [f'"""The {translation.tool} job {name}, as written by `maxtrn migrate`."""', ""]
    for note in translation.notes:
        lines += textwrap.wrap(_one_line(note), _WIDTH, initial_indent="# - ", subsequent_indent="#   ")
    lines += [""] * bool(translation.notes)
    lines += ["from ml_collections import ConfigDict", "", "import maxtrn", "", ""]
    lines += ["def get_config() -> ConfigDict:", "    config = maxtrn.default_config()"]
    for section in SECTIONS:
        keys = [key for key in FIELDS if key in changed and key.startswith(f"{section}.")]
        lines += [""] * bool(keys) + [f"    config.{key} = {_literal(changed[key])}" for key in keys]
    return "\n".join([*lines, "    return config", ""])


def account(translation: Translation) -> str:
    """Every key, by its fate. Those of a preset that are not needed are only counted."""
    lines = [f"{translation.path} is a config of {translation.tool}."]
    for fate in (CARRIED, IDLE, UNSUPPORTED):
        entries = [entry for entry in translation.entries if entry.fate == fate]
        shown = [entry for entry in entries if fate != IDLE or entry.key not in translation.inherited]
        lines += [f"\n{fate.capitalize()} ({len(entries)})"] * bool(entries)
        for entry in shown:
            source = " (preset)" * (entry.key in translation.inherited)
            arrow = " -> " if fate == CARRIED else ": "
            accepted = "; accepted" * entry.changes_learning
            lines.append(_one_line(f"  {entry.key}={entry.value!s:.60}{source}{arrow}{entry.detail}{accepted}"))
        if hidden := len(entries) - len(shown):
            lines.append(f"  and {hidden} of the presets' keys, which --json lists")
    lines += ["\nWorth knowing"] * bool(translation.notes)
    return "\n".join([*lines, *(f"  {_one_line(note)}" for note in translation.notes)])


def as_json(translation: Translation) -> dict[str, Any]:
    keys = [{**entry._asdict(), "from_preset": entry.key in translation.inherited} for entry in translation.entries]
    return {"tool": translation.tool, "keys": keys, "notes": translation.notes}


def _rows(rules: Sequence[Rule]) -> Iterator[str]:
    def names(words: Any) -> str:
        return ", ".join(f"`{word}`" for word in words)

    for rule in sorted(rules, key=lambda rule: {Kind.ONLY: 1, Kind.MINOR: 2, Kind.IDLE: 3}.get(rule.kind, 0)):
        fate = {
            Kind.ONLY: f"**Refused** unless {names(rule.allowed) or 'off'}: {rule.why}",
            Kind.MINOR: f"Unsupported: {rule.why}",
            Kind.IDLE: f"Not needed: {rule.why}",
        }.get(rule.kind) or "; ".join(filter(None, [names(rule.ours), rule.why, names(rule.names or ())]))
        yield f"| {names(rule.keys)} | {fate} |"


def key_tables() -> str:
    shared = [rule for rule in nxdt.RULES if rule in nemo.RULES]
    tables = {
        "NxD Training and NeMo": shared,
        "NxD Training only": [rule for rule in nxdt.RULES if rule not in shared],
        "NeMo only": [rule for rule in nemo.RULES if rule not in shared],
        "Primus and Megatron": primus.RULES,
    }
    return "".join(
        f"\n### {title}\n\n| Their keys | Here |\n|---|---|\n" + "\n".join(_rows(rules)) + "\n"
        for title, rules in tables.items()
    )


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(f"{page.read_text().partition(TABLES)[0]}{TABLES}\n{key_tables()}")
