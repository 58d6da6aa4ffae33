"""What the stages need to know of a framework: its cells, its command, and the same work in maxtrn's terms."""

import abc
import dataclasses
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from maxtrn.errors import InputError, suggest
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.gates.thresholds import dimensions

DEFAULT_CELL = "default"
ROWS = "rows_per_device"


@dataclass(frozen=True)
class Trial:
    """One training run: a cell of the sweep, or what the smoke test or the resume check makes of one."""

    key: str
    steps: int
    params: Mapping[str, Any]  # In the framework's own words.

    def changed(self, steps: int, **params: Any) -> "Trial":
        return dataclasses.replace(self, steps=steps, params={**self.params, **params})

    @property
    def dimensions(self) -> dict[str, str]:
        return dimensions(self.key)


@dataclass(frozen=True)
class Place:
    """Where one host's share of a run goes on."""

    rank: int
    hosts: int
    head: str  # The first host's address, as the others reach it.
    folder: str  # The run's own, on the host.


@dataclass
class Translation:
    """A trial as maxtrn's settings."""

    settings: dict[str, Any]
    rows_per_device: float | None = None  # In place of `data.batch_size`, where the devices decide that.
    dropped: list[str] = field(default_factory=list)  # The keys that have no counterpart.
    refusals: dict[str, str] = field(default_factory=dict)  # Why it cannot run, by the setting that would mend that.


@dataclass(frozen=True)
class ResumePlan:
    """Train `first_steps`, saving at `save_step`; start again, and go on to the trial's last step."""

    trial: Trial
    enabled: bool
    save_step: int
    first_steps: int
    tolerance: float  # Of another framework's loss. maxtrn's must be equal.
    max_save_seconds: float = 0.0
    max_load_seconds: float = 0.0
    keep_files: bool = False


class Framework(abc.ABC):
    """Reads a config as it is made, so that whatever is wrong with it shows before anything starts."""

    name: ClassVar[str]  # As suites begin.
    title: ClassVar[str]
    marks: ClassVar[tuple[str, ...]]  # A config that has one of these dotted keys is this framework's.
    relative_tolerance: ClassVar[bool] = False  # Whether a resume's tolerance is a share of the loss.

    model: str
    declared: list[Trial]
    trials: list[Trial]  # Those that are to run.

    def __init__(self, config: Block, distributed: bool) -> None:
        self.config, self.distributed = config, distributed
        self.checks = config  # The block that has `loss_curve`, `convergence` and the like.
        self.paths, self.network = config.block("paths"), config
        self.devices_per_host = config.whole("gpus_per_node", 8)
        self.env = config.block("container").texts("env")

    @abc.abstractmethod
    def script(self, trial: Trial, place: Place) -> str:
        """Bash that runs the framework on one host, with its log on standard output."""

    @abc.abstractmethod
    def translate(self, trial: Trial) -> Translation: ...

    def smoke(self) -> Trial | None:
        """A few small steps of the first cell."""
        return None

    def tokenizer_script(self) -> str | None:
        """Bash that fetches what the framework cannot fetch for itself, if there is any such thing."""
        return None

    def resume_plan(self) -> ResumePlan:
        block = self.checks.block("checkpoint_resume")
        chosen = block.text("sweep", "") or self.trials[0].key
        [trial] = self.select(block.name("sweep"), {trial.key: trial for trial in self.declared}, [chosen])
        before, period = block.whole("steps_before_ckpt", 6), block.whole("checkpoint_period", 5)
        if period > before:
            raise block.refuse("checkpoint_period", f"at most steps_before_ckpt, which is {before}")
        return ResumePlan(
            trial.changed(before + block.whole("steps_after_resume", 6), **block.mapping("smoke_model_overrides")),
            block.flag("enabled", False),
            before // period * period,
            before,
            block.number("loss_tolerance", 0.1),
            block.number("max_save_seconds", 0.0),
            block.number("max_load_seconds", 0.0),
            not block.flag("delete_ckpt_dir", True),
        )

    def resume_trials(self, plan: ResumePlan, folder: str) -> tuple[Trial, Trial] | None:
        """The run that saves to `folder` and the one that resumes, if the framework's command can."""
        return None

    def speaker(self, trial: Trial, hosts: int) -> int:
        """The host whose log has the steps."""
        return 0

    def sizes(self, trial: Trial) -> dict[str, int]:
        """Those of `Rules` that its log does not give."""
        return {}

    def params(self, trial: Trial) -> Block:
        return Block(trial.params, f"{self.config.source}, cell {trial.key}")

    def choose(self, by_name: Mapping[str, Trial], block: Block, key: str) -> None:
        """Declare the sweep's cells, and select those that `key` lists, or else all."""
        self.declared = list(by_name.values())
        keys = [trial.key for trial in self.declared]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise InputError(f"{block.source} has two cells with the key {twice}. Change or remove one.")
        self.trials = self.select(block.name(key), by_name, block.names(key) or by_name)

    def select(self, setting: str, by_name: Mapping[str, Trial], names: Iterable[str]) -> list[Trial]:
        for name in names:
            if name not in by_name:
                raise InputError(
                    f"{self.config.source}: {setting} names {name!r}, which the sweep lacks. {suggest(name, by_name)}"
                )
        return [by_name[name] for name in dict.fromkeys(names)]

    def prologue(self, **variables: object) -> list[str]:
        """A script's first lines. The token is read on the host, and so is in no command and no log."""
        lines = ["set -e"]
        if token := shlex.quote(path) if (path := self.paths.text("hf_token_file", "")) else "":
            lines.append(f"if [ -r {token} ]; then export HF_TOKEN=\"$(tr -d '[:space:]' < {token})\"; fi")
        return lines + [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]


def writing(path: str, text: str) -> str:
    """Bash that writes a file. Hosts that share the folder never see one half written."""
    target, scratch = shlex.quote(path), f'{shlex.quote(path)}."$HOSTNAME.$$"'
    return f'mkdir -p "$(dirname {target})"\nprintf %s {shlex.quote(text)} > {scratch}\nmv {scratch} {target}'


def prepending(variable: str, *folders: str) -> str:
    return f'export {variable}={shlex.quote(":".join(folders))}"${{{variable}:+:${variable}}}"'


def downloading(repository: str, folder: str, *patterns: str) -> str:
    """Bash that fetches some files of a Hub repository. The library's own command has changed its name."""
    code = "import sys, huggingface_hub as hub; _, name, to, *files = sys.argv; "
    code += "print(hub.snapshot_download(name, local_dir=to, allow_patterns=files))"
    return shlex.join(["python", "-c", code, repository, folder, *patterns])
