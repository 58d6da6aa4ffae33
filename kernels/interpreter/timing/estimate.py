"""A run's estimated time, for each engine and for each line of the kernel."""

import dataclasses
import os
from collections.abc import Sequence

from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.timing.formulas import ENGINES, RATES


@dataclasses.dataclass(frozen=True)
class LineEstimate:
    """The cost of the calls on one line of the kernel that share an instruction and a formula."""

    file: str
    line: int
    instruction: str
    engine: str
    calls: int  # Every iteration of a dynamic loop counts.
    seconds: float
    formula: str  # In cycles, with N the elements in each partition.
    source: str | None  # AWS's document, or None where the formula is an assumption.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """How long each engine of one physical core would be busy, by AWS's formulas. Nothing here is measured.

    Printing it gives a table.

    Attributes:
        chip: `trn1`, `trn2` or `trn3`.
        lines: the cost of each line of the kernel, the longest first.
    """

    chip: str
    lines: tuple[LineEstimate, ...]

    @property
    def busy_seconds(self) -> dict[str, float]:
        """The time for which each engine is busy, by its name."""
        return _by_engine(self.lines)

    @property
    def assumed_seconds(self) -> dict[str, float]:
        """The part of `busy_seconds` for which AWS publishes no formula."""
        return _by_engine([line for line in self.lines if line.source is None])

    @property
    def bound_engine(self) -> str:
        """The name of the busiest engine."""
        busy = self.busy_seconds
        return max(busy, key=busy.__getitem__)

    @property
    def bound_seconds(self) -> float:
        """The busiest engine's time. The kernel takes this long only if that engine never waits."""
        return max(self.busy_seconds.values())

    def table(self, most_lines: int | None = 10) -> str:
        """Return a text of the engines, the `most_lines` longest lines (all for None), and their formulas' sources."""
        assumed = self.assumed_seconds
        shown = self.lines[:most_lines]
        rows = [
            f"Estimated for one physical core of a {self.chip}: "
            f"at least {self.bound_seconds * 1e6:,.1f} us, bound by {self.bound_engine}",
            f"{'engine':8}{'busy us':>10}{'of it assumed':>15}",
        ]
        for engine, seconds in self.busy_seconds.items():
            rows.append(f"{engine:8}{seconds * 1e6:10,.1f}{assumed[engine] * 1e6:15,.1f}")
        sources = list(dict.fromkeys(line.source for line in shown if line.source))
        calls = [f"{os.path.basename(line.file)}:{line.line} {line.instruction}" for line in shown]
        width = max(map(len, ["line", *calls]))
        rows += ["", f"{'engine':8}{'busy us':>10}{'calls':>9}  {'line':{width}}  cost"]
        for line, call in zip(shown, calls, strict=True):
            mark = sources.index(line.source) + 1 if line.source else "assumed"
            rows.append(
                f"{line.engine:8}{line.seconds * 1e6:10,.1f}{line.calls:9,}  {call:{width}}  [{mark}] {line.formula}"
            )
        if len(shown) < len(self.lines):
            rows.append(f"... and {len(self.lines) - len(shown)} shorter")
        rows += [f"[{number}] aws-neuron-sdk, {source}" for number, source in enumerate(sources, 1)]
        return "\n".join(rows)

    def __str__(self) -> str:
        return self.table()


def _by_engine(lines: Sequence[LineEstimate]) -> dict[str, float]:
    return {engine: sum(line.seconds for line in lines if line.engine == engine) for engine in ENGINES}


def _of_core(core: Core) -> Estimate:
    rates = RATES[core.chip.name]
    lines = []
    for (place, instruction, formula), (calls, cycles) in core.costs.items():
        if calls:
            seconds = cycles / rates[formula.engine] / 1e9 if cycles else 0.0
            lines.append(
                LineEstimate(*place, instruction, formula.engine, calls, seconds, formula.text, formula.source)
            )
    return Estimate(core.chip.name, tuple(sorted(lines, key=lambda line: -line.seconds)))


def estimate(cores: Sequence[Core]) -> Estimate:
    """Return the estimate of the core whose bound is the longest, or of the busier if their bounds are equal."""
    return max(map(_of_core, cores), key=lambda found: (found.bound_seconds, sum(found.busy_seconds.values())))
