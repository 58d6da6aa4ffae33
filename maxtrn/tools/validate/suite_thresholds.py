"""Finds the thresholds that belong to a suite's config, and checks that they fit its sweep."""

import dataclasses
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.frameworks.base import Framework
from maxtrn.tools.validate.frameworks.maxtext import MaxText
from maxtrn.tools.validate.gate_settings import GateSettings
from maxtrn.tools.validate.gates.thresholds import (
    AORTA_CELL,
    MAXTEXT_REQUIRED,
    CellThresholds,
    ThresholdFile,
    load_thresholds,
    parse_aorta_thresholds,
)
from maxtrn.tools.validate.suites import THRESHOLD_SUFFIX


class SuiteThresholds:
    """The thresholds of every cell of a suite.

    Args:
        framework: The suite's config.
        config_path: Where that config is. The threshold file is looked for beside it.
        settings: The gate settings that the config gives.
        given_path: The value of `--thresholds`, if any.
        calibrating: Whether the run is to write the thresholds. None then applies, and the file need not exist.

    Attributes:
        path: The threshold file.
        settings: The config's gate settings, updated from the file's.
        stale_keys: The file's cells that the sweep no longer has. A calibration removes them, since they would make
            the next run refuse the file.
        notices: What the report should say about the thresholds.

    Raises:
        InputError: If thresholds are to be enforced, and the file is missing or does not fit the sweep.
    """

    def __init__(
        self, framework: Framework, config_path: Path, settings: GateSettings, given_path: str | None, calibrating: bool
    ) -> None:
        self._is_aorta = isinstance(framework, Aorta)
        named_path = framework.config.text("threshold_json", "")
        inline = framework.config.mapping(AORTA_CELL) if self._is_aorta else {}
        if given_path:
            self.path = Path(given_path).expanduser()
        elif named_path:
            self.path = config_path.parent / Path(named_path).expanduser()
        else:
            self.path = _find_beside(config_path, accept_other_name=not (inline or calibrating))

        declared = [AORTA_CELL] if self._is_aorta else [cell.key for cell in framework.declared_cells]
        running = [AORTA_CELL] if self._is_aorta else [cell.key for cell in framework.cells]
        if self.path.exists():
            file = load_thresholds(self.path)
            problems = file.mismatches(declared, running, MAXTEXT_REQUIRED if isinstance(framework, MaxText) else ())
        elif inline and not (given_path or named_path):
            file = ThresholdFile(self.path, {AORTA_CELL: parse_aorta_thresholds(inline, str(config_path))})
            problems = []
        else:
            file = ThresholdFile(self.path)
            problems = [
                f"The threshold file {self.path} does not exist. Set threshold_json, or write it with --calibrate."
            ]

        self.settings = settings.updated_from(file.gate_config, str(self.path))
        self.stale_keys = file.keys_not_in(declared)
        self.notices: list[str] = []
        self._file = file
        if calibrating:
            self._file = ThresholdFile(self.path)
            self.settings = dataclasses.replace(self.settings, enforce=False)
        elif not self.settings.enforce:
            self.notices = [*problems, "enforce_thresholds is false, so the metrics are only recorded."]
        elif problems:
            raise InputError("\n".join(problems))

    def for_cell(self, key: str) -> CellThresholds:
        return self._file.for_cell(AORTA_CELL if self._is_aorta else key)


def _find_beside(config_path: Path, accept_other_name: bool) -> Path:
    """Returns the threshold file that is named after the config, or else, as CVS does, the folder's only one."""
    same_name = config_path.with_name(config_path.stem + THRESHOLD_SUFFIX)
    candidates = list(config_path.parent.glob("*threshold.json"))
    if accept_other_name and len(candidates) == 1 and not same_name.exists():
        return candidates[0]
    return same_name
