"""Finding a config's thresholds, and seeing that they fit its sweep."""

import dataclasses
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.frameworks.base import Framework
from maxtrn.tools.validate.frameworks.maxtext import MaxText
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.gates.thresholds import (
    AORTA_CELL,
    MAXTEXT_REQUIRED,
    Specs,
    Thresholds,
    aorta_specs,
    load_thresholds,
    same_cell,
)
from maxtrn.tools.validate.suites import THRESHOLD_ENDING


class Limits:
    """`path` is the threshold file, which need not exist if it is to be calibrated."""

    def __init__(
        self, config: Block, source: Path, framework: Framework, rules: Rules, given: str | None, calibrating: bool
    ) -> None:
        self._is_aorta = isinstance(framework, Aorta)
        named = config.text("threshold_json", "")
        inline = config.mapping(AORTA_CELL) if self._is_aorta else {}
        self.path = Path(given).expanduser() if given else _beside(source, named, alone=not (inline or calibrating))
        self._thresholds, faults = Thresholds(self.path, {}, {}), []
        if self.path.exists():
            self._thresholds = load_thresholds(self.path)
            rules = rules.with_blocks(self._thresholds.blocks, str(self.path))
            faults = self._mismatches(framework)
        elif inline and not (given or named):
            self._thresholds.cells[AORTA_CELL] = aorta_specs(inline, str(source))
        else:
            faults = [
                f"The threshold file {self.path} does not exist. Set threshold_json, or write it with --calibrate."
            ]
        if faults and rules.enforce and not calibrating:
            raise InputError("\n".join(faults))
        # Those of the file's cells that the sweep no longer has. Left by a calibration, they would refuse the next run.
        keys = {same_cell(key) for key in ([AORTA_CELL] if self._is_aorta else (t.key for t in framework.declared))}
        self.stale = [key for key in self._thresholds.cells if same_cell(key) not in keys]
        self.notices = [] if calibrating else faults
        if calibrating:
            self._thresholds = Thresholds(self.path, {}, {})
        elif not rules.enforce:
            self.notices.append("enforce_thresholds is false, so the metrics are only recorded.")
        self.rules = dataclasses.replace(rules, enforce=rules.enforce and not calibrating)

    def _mismatches(self, framework: Framework) -> list[str]:
        if self._is_aorta:
            return self._thresholds.mismatches([AORTA_CELL], [AORTA_CELL])
        declared, running = ([trial.key for trial in trials] for trials in (framework.declared, framework.trials))
        return self._thresholds.mismatches(declared, running, MAXTEXT_REQUIRED * isinstance(framework, MaxText))

    def specs(self, key: str) -> Specs:
        return self._thresholds.specs(AORTA_CELL if self._is_aorta else key)


def _beside(config: Path, named: str, alone: bool) -> Path:
    """The file that is `named`, else the config's namesake, else with `alone` the folder's only one, as in CVS."""
    if named:
        return config.parent / Path(named).expanduser()
    namesake, others = config.with_name(config.stem + THRESHOLD_ENDING), list(config.parent.glob("*threshold.json"))
    return others[0] if alone and len(others) == 1 and not namesake.exists() else namesake
