"""Parses a sweep's overrides into its search space: the keys that have several values, or a range."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from maxtrn.config.editable import default_config
from maxtrn.config.fields import kind_of
from maxtrn.config.overrides import apply_overrides, shorten
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError
from maxtrn.tools.sweep.hiding import Hider
from maxtrn.tools.sweep.settings import Point, Settings, flat_json, format_value, value_in, with_point

_MAX_VALUES = 1000
_NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(?P<low>{_NUMBER}):(?P<high>{_NUMBER})(?::(?P<spacing>.*))?")
# An escaped comma, a quoted string inside a list or a mapping, or any one character.
_TOKEN = re.compile(r"""\\,|(?<=[\[({,:])\s*(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|.""", re.DOTALL)
# These values have commas of their own. A comma separates them only when the others are written `\,`.
_KEYS_WITH_COMMAS = ("data.split", "train.sample_prompt")


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. They are whole numbers if the ends are.

    With `log` they are searched on a log scale. With a `step`, only `low` and multiples of `step` above it count.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        return not self.step or value == self.rounded(value)

    def rounded(self, value: float) -> float:
        """Returns `value` at the nearest step, or else with about three digits, as a person would type it."""
        if self.step:
            return round(self.low + self.step * round((value - self.low) / self.step), 12)
        if isinstance(value, int):
            return value
        width = self.high - self.low
        scale = min(value, width) if self.log else width
        digits = 2 - math.floor(math.log10(scale))
        return min(max(round(value, digits), self.low), self.high)


Axis = list[Any] | Range  # The JSON values that one key may take.


def _split_values(text: str) -> list[str]:
    """Splits `text` at its commas, other than those in brackets or after a backslash."""
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("[", "(", "{"):
            depth += 1
        elif token in ("]", ")", "}"):
            depth = max(0, depth - 1)
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += "," if token == "\\," else token
    return parts


def _is_numeric(key: str) -> bool:
    return key in FIELDS and kind_of(FIELDS[key])[0] in (int, float)


def _parse_value(key: str, text: str) -> Any:
    """Returns the JSON value that the override `KEY=TEXT` gives."""
    config = default_config()
    try:
        apply_overrides(config, [f"{key}={text}"])
    except InputError as error:
        if _is_numeric(key) and not re.fullmatch(_NUMBER, text):
            raise InputError(f"{error} To vary it, write {key}=A,B,C or {key}=LOW:HIGH.") from None
        raise
    return value_in(flat_json(config), key)


def _parse_list(key: str, texts: list[str]) -> list[Any]:
    """Returns the distinct values of `texts`."""
    if len(texts) > _MAX_VALUES:
        raise InputError(f"{key} has {len(texts):,} values, and the limit is {_MAX_VALUES:,}. Give a range instead.")
    values = [_parse_value(key, text) for text in texts]
    return list({format_value(key, value): value for value in values}.values())


def _parse_range(key: str, match: re.Match[str]) -> Range:
    override = f"{key}={match[0]}"
    low = _parse_value(key, match["low"])
    high = _parse_value(key, match["high"])
    if not all(isinstance(end, int | float) for end in (low, high)) or not 0 < high - low < 2**63:
        raise InputError(f"{override} is not a usable range. Write LOW:HIGH, with the lower number first.")

    spacing = match["spacing"]
    is_log = spacing == "log"
    if is_log and low <= 0:
        raise InputError(f"{override} is on a log scale, so it must start above 0.")
    step = None
    if spacing is not None and not is_log:
        if not (re.fullmatch(_NUMBER, spacing) and 1e-12 <= float(spacing) <= (high - low) * (1 + 1e-9)):
            raise InputError(f"{override} must end in :log, or in a step above 0 that fits in the range.")
        step = float(spacing)

    if isinstance(low, int) and isinstance(high, int) and (step is None or step.is_integer()):
        step = int(step) if step else None
    elif key in FIELDS and isinstance(low, int):
        raise InputError(f"{key} is a whole number, so its step must be one too, not {spacing}.")
    else:
        low = float(low)
        high = float(high)
    if step:
        high = round(low + step * math.floor((high - low) / step + 1e-9), 12)  # The last step that fits.
    return Range(low, high, is_log, step)


@dataclasses.dataclass(frozen=True)
class Space:
    """What a sweep varies, and what it does not.

    Attributes:
        fixed: The overrides that every trial gets.
        axes: The values or the range of each key that is varied.

    Example:
        >>> Space.parse(["train.steps=100", "model.layers=2,4"])
        Space(fixed=['train.steps=100'], axes={'model.layers': [2, 4]})
    """

    fixed: list[str]
    axes: Mapping[str, Axis]

    @classmethod
    def parse(cls, overrides: Iterable[str]) -> "Space":
        """Parses a sweep's overrides. As in `maxtrn train`, a later override of a key replaces an earlier one."""
        fixed: list[str] = []
        axes: dict[str, Axis] = {}
        for override in shorten(overrides):
            key, equals, text = override.partition("=")
            axes.pop(key, None)
            parts = [text] if key in _KEYS_WITH_COMMAS and "\\," not in text else _split_values(text)
            is_mapping_entry = key.rpartition(".")[0] in FIELDS
            range_match = _RANGE.fullmatch(text) if _is_numeric(key) or is_mapping_entry else None
            if len(parts) > 1:
                parts = [part.strip() for part in parts]
                if not all(parts):
                    raise InputError(f"{key} has an empty value. Put no space or other comma after a comma.")
                axes[key] = _parse_list(key, parts)
            elif range_match:
                axes[key] = _parse_range(key, range_match)
            else:
                if equals and _is_numeric(key):
                    _parse_value(key, text)  # If this is a mistyped list or range, the error says how to write one.
                fixed.append(key + equals + parts[0])
        if "run.dir" in axes:
            raise InputError("run.dir is the sweep's folder, so it takes one path. Write a comma in it as \\,")
        return cls(fixed, axes)

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(axis, Range) for axis in self.axes.values())

    @property
    def grid_values(self) -> dict[str, list[Any]]:
        """Each key's values. A range is represented by its two ends."""
        return {key: [axis.low, axis.high] if isinstance(axis, Range) else axis for key, axis in self.axes.items()}

    @property
    def grid_size(self) -> int:
        return math.prod(len(values) for values in self.grid_values.values())

    def grid(self) -> list[Point]:
        """Returns every combination of `grid_values`."""
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.grid_values.values())]

    def point_of(self, recorded: Settings, base: Settings, hider: Hider) -> Point | None:
        """Returns the point of this space that turns `base` into a recorded trial's settings, if there is one.

        The record hides secrets, so the point's values are taken from the space, which has them whole.
        """
        point = {}
        for key, axis in self.axes.items():
            value = value_in(recorded, key)
            if isinstance(axis, Range):
                matches = [value] if value in axis else []
            else:
                matches = [choice for choice in axis if hider.hide(choice, key) == value]
            if not matches:
                return None
            point[key] = matches[0]
        return point if hider.hide(with_point(base, point)) == recorded else None
