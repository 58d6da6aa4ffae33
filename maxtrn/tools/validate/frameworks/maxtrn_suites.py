"""Reads the configs of `maxtrn_single` and `maxtrn_distributed`."""

from pathlib import Path

from maxtrn.config.checking import flatten
from maxtrn.config.dialects.yaml_files import Tree, leaves
from maxtrn.config.editable import default_config
from maxtrn.config.loading import load_config
from maxtrn.errors import InputError
from maxtrn.tools.validate.config_section import ConfigSection
from maxtrn.tools.validate.frameworks.base import (
    DEFAULT_CELL,
    ROWS_PER_DEVICE,
    CellConfig,
    Framework,
    HostContext,
    Translation,
)


class Maxtrn(Framework):
    """A cell's `params` are already maxtrn's settings, by dotted key."""

    name = "maxtrn"
    title = "maxtrn"
    identifying_keys = ("settings", "recipe")

    def __init__(self, config: ConfigSection, distributed: bool) -> None:
        super().__init__(config, distributed)
        shared = self._recipe_settings(config.text("recipe", "")) | dict(leaves(config.mapping("settings")))
        sweep = config.section("sweep")
        cells = {}
        for key in sweep.mapping("combinations") or [DEFAULT_CELL]:
            overrides = dict(leaves(sweep.section("combinations").mapping(key)))
            cell = CellConfig(key, 0, shared | overrides)
            cells[key] = cell.updated(self.params(cell).integer("train.steps", 30))
        self.declare_cells(cells, sweep, "runs")
        self.model = str(self.cells[0].params.get("model.name", "tiny"))

    def _recipe_settings(self, name: str) -> Tree:
        """Returns what a recipe changes from the defaults. The hosts get these, and so need no copy of the file."""
        if not name:
            return {}
        beside_config = Path(self.config.source).parent / name
        settings = flatten(load_config(beside_config if beside_config.is_file() else name))
        defaults = flatten(default_config())
        return {key: value for key, value in settings.items() if value != defaults[key] and key != "train.steps"}

    def smoke_cell(self) -> CellConfig:
        return self.cells[0].updated(self.config.section("smoke").integer("steps", 3))

    def script(self, cell: CellConfig, host: HostContext) -> str:
        raise InputError("This suite has no other framework's command. Leave out --engine.")

    def translate(self, cell: CellConfig) -> Translation:
        settings = {key: value for key, value in cell.params.items() if key != ROWS_PER_DEVICE}
        return Translation(settings, self.params(cell).number(ROWS_PER_DEVICE, 0.0) or None)
