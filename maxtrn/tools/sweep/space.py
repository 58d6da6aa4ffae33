"""What a sweep varies: overrides with several values, or with a range."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.checking import flatten
from maxtrn.config.fields import kind_of
from maxtrn.config.loading import default_config
from maxtrn.config.overrides import apply_overrides, shorten
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError

# Both map keys to JSON values. A point has the varied keys; settings have all that differ from their defaults.
Point = dict[str, Any]
Settings = dict[str, Any]

_NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}):({_NUMBER})(?::(.*))?")
_PIECES = re.compile(r"""\\,|(?<=[\[({,:])\s*(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|.""", re.DOTALL)
_WITH_COMMAS = ("data.split", "train.sample_prompt")  # Theirs separate values only if the others are written `\,`.
_FORMS = "To vary it, write {0}=A,B,C or {0}=LOW:HIGH."


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. They are whole if the ends are."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        return not self.step or value == self.tidy(value)

    def tidy(self, value: float) -> float:
        """`value` with no more digits than a person would type."""
        if self.step:
            value = self.low + self.step * round((value - self.low) / self.step)
            return round(value, 12)
        width = self.high - self.low
        digits = 2 - math.floor(math.log10(min(value, width) if self.log else width))
        return value if isinstance(value, int) else min(max(round(value, digits), self.low), self.high)


Axis = list[Any] | Range


def _as_json(config: ConfigDict) -> Settings:
    return json.loads(json.dumps(flatten(config), default=ConfigDict.to_dict))


@functools.cache
def _defaults() -> Settings:
    return _as_json(default_config())


def settings_of(config: ConfigDict) -> Settings:
    """Without the defaults, so that a later release's new keys change nothing, and without what each run sets."""
    return _trimmed(_as_json(config))


def _trimmed(settings: Settings) -> Settings:
    own = ("run.dir", "run.seed")
    return {key: value for key, value in settings.items() if key not in own and value != _defaults().get(key)}


def value_in(settings: Settings, key: str) -> Any:
    """`key` may also be one entry of a mapping, as train.options.beta is."""
    if key.count(".") == 1:
        return settings.get(key, _defaults().get(key))
    parent, _, option = key.rpartition(".")
    return settings.get(parent, {}).get(option)


def with_point(settings: Settings, point: Point) -> Settings:
    settings = dict(settings)
    for key, value in point.items():
        if key.count(".") > 1:
            key, _, option = key.rpartition(".")
            value = {**settings.get(key, {}), option: value}
        settings[key] = value
    return _trimmed(settings)


def text_of(key: str, value: Any) -> str:
    """`value` as an override spells it."""
    is_plain = isinstance(value, str) and key.count(".") == 1
    return value if is_plain else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def overrides_of(point: Point) -> list[str]:
    return [f"{key}={text_of(key, value)}" for key, value in point.items()]


def _split(text: str) -> list[str]:
    """The parts between commas, leaving alone those in brackets or after a backslash."""
    parts, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth = max(0, depth + (piece in ("[", "(", "{")) - (piece in ("]", ")", "}")))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += "," if piece == "\\," else piece
    return parts


def _is_numeric(key: str) -> bool:
    return key in FIELDS and kind_of(FIELDS[key])[0] in (int, float)


def read_value(key: str, text: str) -> Any:
    config = default_config()
    try:
        apply_overrides(config, [f"{key}={text}"])
    except InputError as error:
        unread = _is_numeric(key) and not re.fullmatch(_NUMBER, text)
        raise InputError(f"{error} {_FORMS.format(key)}" if unread else str(error)) from None
    return value_in(_as_json(config), key)


def _range(key: str, match: re.Match[str]) -> Range:
    given, third = f"{key}={match[0]}", match[3]
    low, high = read_value(key, match[1]), read_value(key, match[2])
    if not all(isinstance(end, int | float) for end in (low, high)) or not 0 < high - low < 2**63:
        raise InputError(f"{given} is not a usable range. Write LOW:HIGH, with the lower number first.")
    stepped = third is not None and third != "log"
    if stepped and not (re.fullmatch(_NUMBER, third) and 1e-12 <= float(third) <= (high - low) * (1 + 1e-9)):
        raise InputError(f"{given} must end in :log, or in a step above 0 that fits in the range.")
    step = float(third) if stepped else None
    if isinstance(low, int) and isinstance(high, int) and (step or 1.0).is_integer():
        step = int(step) if step else None
    elif key in FIELDS and isinstance(low, int):
        raise InputError(f"{key} is a whole number, so its step must be one too, not {third}.")
    else:
        low, high = float(low), float(high)
    if third == "log" and low <= 0:
        raise InputError(f"{given} is on a log scale, so it must start above 0.")
    if step:
        high = round(low + step * math.floor((high - low) / step + 1e-9), 12)
    return Range(low, high, third == "log", step)


@dataclasses.dataclass(frozen=True)
class Space:
    """`fixed` are the overrides that every trial gets."""

    fixed: list[str]
    axes: Mapping[str, Axis]

    @classmethod
    def parse(cls, overrides: Iterable[str]) -> "Space":
        """As in `maxtrn train`, a later override of a key replaces an earlier one."""
        fixed: list[str] = []
        axes: dict[str, Axis] = {}
        for override in shorten(overrides):
            key, equals, text = override.partition("=")
            axes.pop(key, None)
            parts = [text] if key in _WITH_COMMAS and "\\," not in text else _split(text)
            if len(parts) > 1:
                if not all(parts := [part.strip() for part in parts]):
                    raise InputError(f"{override} has an empty value. Put no space or other comma after a comma.")
                values = [read_value(key, part) for part in parts]
                axes[key] = list({text_of(key, value): value for value in values}.values())
            elif (_is_numeric(key) or key.rpartition(".")[0] in FIELDS) and (match := _RANGE.fullmatch(text)):
                axes[key] = _range(key, match)
            else:
                if equals and _is_numeric(key):
                    read_value(key, text)
                fixed.append(key + equals + parts[0])
        if "run.dir" in axes:
            raise InputError("run.dir is the sweep's folder, so it takes one path. Write a comma in it as \\,")
        return cls(fixed, axes)

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(axis, Range) for axis in self.axes.values())

    @property
    def listed(self) -> dict[str, list[Any]]:
        """Each key's values; of a range, its ends."""
        return {key: [axis.low, axis.high] if isinstance(axis, Range) else axis for key, axis in self.axes.items()}

    @property
    def size(self) -> int:
        return math.prod(map(len, self.listed.values()))

    def grid(self) -> list[Point]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.listed.values())]

    def point_of(self, settings: Settings, base: Settings) -> Point | None:
        """The point that makes `settings` of `base`, if the space has one."""
        point = {key: value_in(settings, key) for key in self.axes}
        inside = all(point[key] in axis for key, axis in self.axes.items())
        return point if inside and with_point(base, point) == settings else None
