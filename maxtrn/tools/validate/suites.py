"""Lists the suites, their stages, and the configs that ship with maxtrn."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import InputError, suggest
from maxtrn.storage.files import read_json
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.frameworks.base import Framework
from maxtrn.tools.validate.frameworks.maxtext import MaxText
from maxtrn.tools.validate.frameworks.maxtrn_suites import Maxtrn
from maxtrn.tools.validate.frameworks.megatron import Megatron
from maxtrn.tools.validate.frameworks.torchtitan import TorchTitan

FRAMEWORKS: tuple[type[Framework], ...] = (Maxtrn, MaxText, Megatron, TorchTitan, Aorta)
THRESHOLD_SUFFIX = "_threshold.json"
CONFIGS_FOLDER = Path(__file__).with_name("configs")


class StageInfo(NamedTuple):
    purpose: str
    aliases: tuple[str, ...] = ()  # CVS's other names for the stage. Any name may also begin with `test_`.


# Stages run in this order.
STAGES = {
    "launch_container": StageInfo("Reach each host, and start its container.", ("validate_runner_config",)),
    "setup_rdma": StageInfo("See that each host has its RDMA or EFA ports, at speed.", ("backend_nic_speed",)),
    "setup_tokenizer": StageInfo("Fetch the tokenizer, if the framework reads one.", ("download_tokenizer",)),
    "build": StageInfo("Clone Aorta and build RCCL, if the config asks.", ("clone_aorta", "build_rccl")),
    "matmul": StageInfo("Time matrix products on each host alone, and name a slow one."),
    "agreement": StageInfo("Check each device's sums against NumPy's, and name a wrong one."),
    "collective": StageInfo("Time an all-reduce over all devices, and between neighbours."),
    "smoke": StageInfo("Train a few steps."),
    "training": StageInfo("Train each cell of the sweep.", ("training_run", "run_benchmark", "collect_traces")),
    "checkpoint": StageInfo("Save, start again, and compare.", ("checkpoint_resume",)),
    "metrics": StageInfo(
        "Hold each cell's metrics to their thresholds.",
        ("metric", "throughput", "analyze", "parse_results", "validate_thresholds"),
    ),
    "loss_curve": StageInfo("See that each cell's loss falls, and stays down."),
    "results_table": StageInfo("Print the results.", ("print_results_table", "generate_report")),
    "teardown": StageInfo("Remove containers and checkpoints. It always runs."),
}


class Suite(NamedTuple):
    """A framework, run either on all of a cluster's hosts or on its first."""

    name: str
    framework: type[Framework]
    distributed: bool

    @property
    def purpose(self) -> str:
        subject = "Overlap of compute and communication" if self.framework is Aorta else self.framework.title
        return f"{subject}, on {'all the hosts' if self.distributed else 'one host'}."

    @property
    def stages(self) -> list[str]:
        left_out = ["setup_tokenizer", "smoke", "checkpoint", "loss_curve"] if self.framework is Aorta else ["build"]
        if not self.distributed:
            left_out.append("setup_rdma")
        return [name for name in STAGES if name not in left_out]

    def parse_stage(self, argument: str) -> tuple[str, str | None]:
        """Returns the stage that an argument names, and its cell if it has one, as in `test_training_run[CELL]`."""
        name, bracket, cell = argument.partition("[")
        name = re.sub(r"^(.*::)?test_", "", name).replace("-", "_")
        for stage in self.stages:
            if name == stage or name in STAGES[stage].aliases:
                return stage, cell.removesuffix("]") if bracket else None
        raise InputError(f"The suite {self.name} has no stage {argument!r}. {suggest(name, self.stages)}")


def _all_suites() -> dict[str, Suite]:
    suites = []
    for framework in FRAMEWORKS:
        if framework is Aorta:
            suites.append(Suite("aorta", framework, distributed=True))
        suites.append(Suite(f"{framework.name}_single", framework, distributed=False))
        suites.append(Suite(f"{framework.name}_distributed", framework, distributed=True))
    return {suite.name: suite for suite in suites}


SUITES = _all_suites()


def find_suite(name: str) -> Suite:
    if name not in SUITES:
        raise InputError(f"There is no suite {name!r}. {suggest(name, SUITES)}")
    return SUITES[name]


def packaged_configs() -> dict[str, Path]:
    """Returns the suite configs that ship with maxtrn, by name."""
    paths = sorted(CONFIGS_FOLDER.glob("*.json"))
    return {path.stem: path for path in paths if not path.name.endswith(THRESHOLD_SUFFIX)}


def config_summary(path: Path) -> str:
    """Returns the sentence with which a packaged config describes itself."""
    return read_json(path)["_summary"]


def copies(config: Path, output: Path) -> dict[Path, bytes]:
    """Returns the files to write to copy a packaged config to `output`: the config, and its thresholds beside it."""
    old_thresholds = config.with_name(config.stem + THRESHOLD_SUFFIX)
    new_thresholds = output.with_name(output.stem + THRESHOLD_SUFFIX)
    text = config.read_text().replace(json.dumps(old_thresholds.name), json.dumps(new_thresholds.name))
    return {output: text.encode(), new_thresholds: old_thresholds.read_bytes()}
