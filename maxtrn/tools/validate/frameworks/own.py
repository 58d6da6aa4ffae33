"""The configs of `maxtrn_single` and `maxtrn_distributed`, whose cells are maxtrn's own settings."""

from pathlib import Path
from typing import Any

from maxtrn.config.checking import flatten
from maxtrn.config.dialects.yaml_files import leaves
from maxtrn.config.loading import default_config, load_config
from maxtrn.errors import InputError
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import DEFAULT_CELL, ROWS, Framework, Place, Translation, Trial


class Maxtrn(Framework):
    name = title = "maxtrn"
    marks = ("settings", "recipe")

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        base = self._recipe(config.text("recipe", "")) | dict(leaves(config.mapping("settings")))
        sweep = config.block("sweep")
        cells = {key: dict(leaves(sweep.block("combinations").mapping(key))) for key in sweep.mapping("combinations")}
        trials = [Trial(key, 0, base | body) for key, body in (cells or {DEFAULT_CELL: {}}).items()]
        self.choose({t.key: t.changed(self.params(t).whole("train.steps", 30)) for t in trials}, sweep, "runs")
        self.model = str(self.trials[0].params.get("model.name", "tiny"))

    def _recipe(self, name: str) -> dict[str, Any]:
        """What it changes. The hosts get the settings, and so need no copy of the file."""
        if not name:
            return {}
        beside, usual = Path(self.config.source).parent / name, flatten(default_config())
        found = flatten(load_config(beside if beside.is_file() else name))
        return {key: value for key, value in found.items() if value != usual[key] and key != "train.steps"}

    def smoke(self) -> Trial:
        block = self.config.block("smoke")
        return self.trials[0].changed(block.whole("steps", 3))

    def script(self, trial: Trial, place: Place) -> str:
        raise InputError("This suite has no other framework's command. Leave out --engine.")

    def translate(self, trial: Trial) -> Translation:
        rows = self.params(trial).number(ROWS, 0.0) or None
        return Translation({key: value for key, value in trial.params.items() if key != ROWS}, rows)
