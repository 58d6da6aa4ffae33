"""The suites, their stages, and the configs that ship with maxtrn."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import InputError, suggest
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.frameworks.base import Framework
from maxtrn.tools.validate.frameworks.maxtext import MaxText
from maxtrn.tools.validate.frameworks.megatron import Megatron
from maxtrn.tools.validate.frameworks.own import Maxtrn
from maxtrn.tools.validate.frameworks.torchtitan import TorchTitan

FRAMEWORKS: tuple[type[Framework], ...] = (Maxtrn, MaxText, Megatron, TorchTitan, Aorta)
THRESHOLD_ENDING = "_threshold.json"


class StageName(NamedTuple):
    purpose: str
    aliases: tuple[str, ...] = ()  # CVS's other names for it. Each may also begin with `test_`.


STAGES = {
    "launch_container": StageName("Reach each host, and start its container.", ("validate_runner_config",)),
    "setup_rdma": StageName("See that each host has its RDMA or EFA ports, at speed.", ("backend_nic_speed",)),
    "setup_tokenizer": StageName("Fetch the tokenizer, if the framework reads one.", ("download_tokenizer",)),
    "build": StageName("Clone Aorta and build RCCL, if the config asks.", ("clone_aorta", "build_rccl")),
    "matmul": StageName("Time matrix products on each host alone, and name a slow one."),
    "agreement": StageName("Check each device's sums against NumPy's, and name a wrong one."),
    "collective": StageName("Time an all-reduce over all devices, and between neighbours."),
    "smoke": StageName("Train a few steps."),
    "training": StageName("Train each cell of the sweep.", ("training_run", "run_benchmark", "collect_traces")),
    "checkpoint": StageName("Save, start again, and compare.", ("checkpoint_resume",)),
    "metrics": StageName(
        "Hold each cell's metrics to their thresholds.",
        ("metric", "throughput", "analyze", "parse_results", "validate_thresholds"),
    ),
    "loss_curve": StageName("See that each cell's loss falls, and stays down."),
    "results_table": StageName("Print the results.", ("print_results_table", "generate_report")),
    "teardown": StageName("Remove containers and checkpoints. It always runs."),
}


class Suite(NamedTuple):
    name: str
    framework: type[Framework]
    distributed: bool

    @property
    def purpose(self) -> str:
        what = "Overlap of compute and communication" if self.framework is Aorta else self.framework.title
        return f"{what}, on {'all the hosts' if self.distributed else 'one host'}."

    @property
    def stages(self) -> list[str]:
        lacking = ["setup_tokenizer", "smoke", "checkpoint", "loss_curve"] if self.framework is Aorta else ["build"]
        return [name for name in STAGES if name not in lacking and (self.distributed or name != "setup_rdma")]

    def stage(self, name: str) -> tuple[str, str | None]:
        """The stage that `name` stands for, and the cell if it is written as `test_training_run[CELL]`."""
        spelt, bracket, cell = name.partition("[")
        plain = re.sub(r"^(.*::)?test_", "", spelt).replace("-", "_")
        for stage in self.stages:
            if plain == stage or plain in STAGES[stage].aliases:
                return stage, cell.removesuffix("]") if bracket else None
        raise InputError(f"The suite {self.name} has no stage {name!r}. {suggest(plain, self.stages)}")


SUITES = {
    name: Suite(name, framework, name != f"{framework.name}_single")
    for framework in FRAMEWORKS
    for name in [*["aorta"] * (framework is Aorta), f"{framework.name}_single", f"{framework.name}_distributed"]
}


def find_suite(name: str) -> Suite:
    if name not in SUITES:
        raise InputError(f"There is no suite {name!r}. {suggest(name, SUITES)}")
    return SUITES[name]


def packaged_configs() -> dict[str, Path]:
    paths = sorted(Path(__file__).with_name("configs").glob("*.json"))
    return {path.stem: path for path in paths if not path.name.endswith(THRESHOLD_ENDING)}


def config_summary(path: Path) -> str:
    return json.loads(path.read_bytes())["_summary"]


def copies(config: Path, output: Path) -> dict[Path, bytes]:
    """A packaged config as `output`, and its thresholds beside it under a name that follows."""
    old, new = config.stem + THRESHOLD_ENDING, output.with_name(output.stem + THRESHOLD_ENDING)
    text = config.read_text().replace(json.dumps(old), json.dumps(new.name))
    return {output: text.encode(), new: config.with_name(old).read_bytes()}
