"""Where the cells' settings differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from maxtrn.tools.report.stored import plain

UNSET = "(not set)"
# Every run has its own, so it tells nothing.
_IDENTITY = "run.dir"


def spelt(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(plain(value), ensure_ascii=False)


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", spelt(value)


def compared(configs: Sequence[Mapping[str, Any]]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """By dotted key: each config's value where they differ, and the one value where they agree."""
    flat = [dict(_leaves(config)) for config in configs]
    keys = dict.fromkeys(key for settings in flat for key in settings)
    values = {key: [settings.get(key, UNSET) for settings in flat] for key in keys}
    differing = {key: found for key, found in values.items() if len(set(found)) > 1 and key != _IDENTITY}
    return differing, {key: found[0] for key, found in values.items() if len(set(found)) == 1}
