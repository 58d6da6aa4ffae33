"""What the logs of one job say happened."""

import array
import bisect
import dataclasses
import math
from typing import Any

import numpy as np

from maxtrn.tools.report.results import Curve, Log
from maxtrn.tools.validate.gates.formats import SPEED, TFLOPS
from maxtrn.tools.validate.gates.scan import Hit


class Series:
    """A value at each of some steps, in 16 bytes a step."""

    def __init__(self) -> None:
        self.steps, self.values = array.array("q"), array.array("d")

    def add(self, step: int, value: float) -> None:
        """The first rank to report a step speaks for all."""
        if not self.steps or step > self.steps[-1]:
            self.steps.append(step)
            self.values.append(value)

    def at(self, step: int) -> float | None:
        index = bisect.bisect_left(self.steps, step)
        return self.values[index] if index < len(self.steps) and self.steps[index] == step else None

    def forget_from(self, step: int) -> None:
        index = bisect.bisect_left(self.steps, step)
        del self.steps[index:], self.values[index:]

    def like(self, values: np.ndarray) -> "Series":
        """Other values at the same steps."""
        other = Series()
        other.steps, other.values = self.steps, array.array("d", values.tobytes())
        return other


@dataclasses.dataclass
class History:
    """Steps have the log's own numbers. Of a step that was taken again after a restart, the last try counts."""

    format: str = ""  # Empty if there was no step line.
    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    notes: dict[str, float] = dataclasses.field(default_factory=dict)  # Named as in `notes.py`.
    first_step: int | None = None
    last_steps: dict[str, int] = dataclasses.field(default_factory=dict)  # Of each log that has steps.
    restarts: int = 0
    unfinished: str = ""  # A sign that the run did not end, as a sentence.
    not_finite: int = 0  # Reports of a NaN or an infinity, by any rank and in any try.
    first_not_finite: str = ""
    error_lines: int = 0
    errors: list[Hit] = dataclasses.field(default_factory=list)
    logs: list[Log] = dataclasses.field(default_factory=list)  # The start and the end of each.

    @property
    def last_step(self) -> int | None:
        return max(self.last_steps.values(), default=None)

    @property
    def origin(self) -> int:
        """The number of a run's first step."""
        return 0 if self.format == "maxtext" else 1

    def steps(self, name: str) -> np.ndarray:
        return np.asarray(self.series.get(name, Series()).steps)

    def values(self, name: str) -> np.ndarray:
        return np.asarray(self.series.get(name, Series()).values)

    def curves(self) -> dict[str, Curve]:
        return {name: Curve(series.steps, series.values) for name, series in self.series.items() if series.steps}

    def derive(self) -> None:
        """Work out the speeds that this format does not print from those that it does."""
        notes, series = self.notes, self.series
        batches, weights = series.pop("global_batch", None), series.pop("step_tokens", None)
        if batches and batches.values:
            notes["global_batch"] = batches.values[-1]
        if weights and not notes.get("devices"):
            notes["devices"] = self._devices_by_tokens(weights)
        devices, length = notes.get("devices"), notes.get("seq_len", 0)
        tokens = notes.get("step_tokens") or notes.get("global_batch", 0) * length

        def fill(name: str, source: str, factor: Any, power: int = 1) -> None:
            if name not in series and source in series and np.any(factor):
                with np.errstate(all="ignore"):
                    values = self.values(source) ** power * factor
                # A speed that was rounded to 0 says nothing of the time.
                if power > 0 or self.values(source).all():
                    series[name] = series[source].like(values)

        fill("tokens_per_second", SPEED, devices)
        ramp = batches and np.array_equal(batches.steps, self.steps("step_seconds"))
        fill("tokens_per_second", "step_seconds", np.asarray(batches.values) * length if batches and ramp else 0, -1)
        fill("step_seconds", "tokens_per_second", tokens, -1)
        fill(SPEED, "tokens_per_second", devices and 1 / devices)
        fill(TFLOPS, SPEED, notes.get("flops_per_token", 0) / 1e12)
        is_even = not batches or len(set(batches.values)) == 1
        if "tokens" not in series and "loss" in series and tokens and is_even:
            series["tokens"] = series["loss"].like((self.steps("loss") + 1.0 - self.origin) * tokens)

    def _devices_by_tokens(self, weights: Series) -> int:
        """MaxText's count of a step's tokens leaves padding out, so it tells only if it never varies. Else 0."""
        speeds, times = self.series.get(SPEED), self.series.get("step_seconds")
        if not (speeds and speeds.steps and times and len(set(weights.values)) == 1):
            return 0
        step = speeds.steps[int(np.argmin(speeds.values))]  # The slowest has the most digits in its time.
        each = (speeds.at(step) or 0) * (times.at(step) or 0)
        count = weights.values[0] / each if each > 0 else math.nan
        return round(count) if math.isfinite(count) and abs(count - round(count)) < 0.02 else 0
