"""Builds the rows of a tool's table, which says what becomes of each of the tool's keys.

In the functions that build rows, `keys` and `settings` are names with spaces between them, and a key may end in `*`.
Such a glob is only for keys of which none could change what is learned, such as a logger's, since it also covers those
that a later release of the tool adds. The tables of `docs/migrating.md` are generated from these rows.
"""

import dataclasses
import enum
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from maxtrn.config.dialects.arguments import unquoted


class Kind(enum.Enum):
    """The kinds of rule. The function of the same name describes each."""

    COPIED = enum.auto()
    TRANSLATED = enum.auto()
    NOT_NEEDED = enum.auto()
    IGNORED = enum.auto()
    REFUSED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """One row of a table."""

    kind: Kind
    keys: tuple[str, ...]
    why: str = ""
    settings: tuple[str, ...] = ()  # Our settings that the keys become.
    default: Any = None  # What the tool takes if the key is absent or null.
    choices: Mapping[Any, Any] | None = None  # Our value for each of the tool's.
    allowed: tuple[object, ...] = ()  # The values that need no support. If empty, those that mean off.

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.keys)))

    def is_unsupported(self, value: object) -> bool:
        """For an `IGNORED` or `REFUSED` rule, return whether `value` asks for something that maxtrn lacks."""
        if value is None:
            return False
        value = unquoted(value)
        return value not in self.allowed if self.allowed else bool(value)


def copied(key: str, setting: str, default: object = None, choices: Mapping[Any, Any] | None = None) -> Rule:
    """The key becomes one setting of ours, with no further code."""
    return Rule(Kind.COPIED, (key,), settings=(setting,), default=default, choices=choices)


def translated(keys: str, settings: str, how: str = "") -> Rule:
    """A function of the dialect reads the keys, often together with others, and gives `settings` their values."""
    return Rule(Kind.TRANSLATED, tuple(keys.split()), how, tuple(settings.split()))


def not_needed(keys: str, why: str) -> Rule:
    """The keys have no counterpart here, and need none."""
    return Rule(Kind.NOT_NEEDED, tuple(keys.split()), why)


def ignored(keys: str, why: str, *allowed: object) -> Rule:
    """The keys are unsupported except at the `allowed` values, but leaving them out changes nothing that is learned."""
    return Rule(Kind.IGNORED, tuple(keys.split()), why, allowed=allowed)


def refused(keys: str, why: str, *allowed: object) -> Rule:
    """The keys are unsupported except at the `allowed` values, and leaving them out changes what is learned."""
    return Rule(Kind.REFUSED, tuple(keys.split()), why, allowed=allowed)


def under(prefix: str, *rules: Rule) -> list[Rule]:
    """Return `rules` with `prefix` and a dot before each of their keys."""
    return [dataclasses.replace(rule, keys=tuple(f"{prefix}.{key}" for key in rule.keys)) for rule in rules]


def rule_for(key: str, rules: Sequence[Rule]) -> Rule | None:
    """Return the first rule that lists `key` literally, or else the first whose glob matches it."""
    for rule in rules:
        if key in rule.keys:
            return rule
    for rule in rules:
        if "*" in "".join(rule.keys) and rule.pattern.match(key):
            return rule
    return None


def literal_keys(rules: Iterable[Rule]) -> list[str]:
    """Return the keys of `rules` that are not globs."""
    return [key for rule in rules for key in rule.keys if "*" not in key]


# Reasons that several tools share.
COMPILER = "XLA fuses operations and overlaps collectives by itself"
LAUNCHER = "the job runs on the devices that maxtrn launch, or your own script, starts it on"
LOADER = "the loader needs no tuning or index files, and its order is its own"
LOGGING = "metrics.jsonl and train.log always hold the run's figures"
NO_SCALING = "there is no fp16, and so no loss scaling"
ORBAX = "checkpoints are Orbax's, written in the background, and open on any mesh"
TRACKER = "to turn one on, install its package and add train.trackers=wandb or train.trackers=mlflow"
OTHER_TRACKER = "feed another tracker from a callback's on_log"
EVEN_STAGES = "the stages take even shares of the layers"
NO_TEST = "score a test set afterwards, with maxtrn eval"
FUSED_ADAPTERS = "An adapter on a fused projection had one first factor for all its parts. Here each part has its own."
NOT_IN_BLOCKS = "maxtrn's blocks do not have it"
PADDING = "the vocabulary keeps its true size, and is padded only inside the step"
