"""From a request to all that a suite will do. Whatever can be refused is refused here, before anything starts."""

import dataclasses
import getpass
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maxtrn.config.checking import unknown_key
from maxtrn.config.dialects.yaml_files import Tree, merged, nested
from maxtrn.config.schema import SECTIONS
from maxtrn.errors import InputError, listing, suggest
from maxtrn.hardware.host import installed_accelerator
from maxtrn.storage import s3
from maxtrn.tools.launch import slurm, variables
from maxtrn.tools.launch.cluster_file import Cluster, container_from, read_cluster
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import LOCAL, Host
from maxtrn.tools.validate import documents, engine, nodes
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.frameworks.base import Framework, Place, Trial
from maxtrn.tools.validate.frameworks.own import Maxtrn
from maxtrn.tools.validate.gates import calibration
from maxtrn.tools.validate.gates.rules import BLOCKS, Rules
from maxtrn.tools.validate.gates.thresholds import same_cell
from maxtrn.tools.validate.limits import Limits
from maxtrn.tools.validate.suites import FRAMEWORKS, Suite, find_suite, packaged_configs

# The suite gives these their values, for each host and each start.
_RENDEZVOUS = re.compile(r"NNODES|NODE_RANK|MASTER_ADDR|JAX_(COORDINATOR_\w+|PROCESS_\w+|NUM_PROCESSES)")
_COUNTING = "verify_network_errors"
_LABELS = ("schema_version", "framework", "gpu_arch", "gpu_name", "container", "docker", "scripts_dir", "nnodes")


@dataclass(frozen=True)
class Request:
    """The arguments of `maxtrn validate run`."""

    suite: str
    stages: Sequence[str] = ()
    overrides: Sequence[str] = ()
    cells: Sequence[str] = ()
    cluster_file: str | None = None
    config_file: str | None = None
    thresholds: str | None = None
    engine: str | None = None
    shrink: bool = False
    image: str | None = None
    no_container: bool = False
    python: str | None = None
    calibrate: bool = False
    margin: float = calibration.MARGIN_PCT


@dataclass
class Work:
    """A trial as it will be run: with a `job` by maxtrn, with a `refusal` not at all, else by its own framework."""

    trial: Trial
    job: Job | None = None
    refusal: str = ""
    dropped: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.job.steps if self.job else self.trial.steps


class Plan:
    def __init__(self, request: Request) -> None:
        self.request, self.suite = request, find_suite(request.suite)
        self.notices: list[str] = []
        calibration.check_margin(request.margin)
        self.path = _config_path(request, self.suite)
        cluster = read_cluster(Path(request.cluster_file).expanduser()) if request.cluster_file else None
        if not cluster and len(allocated := slurm.allocated_hosts()) > 1:
            cluster = Cluster(tuple(allocated))
        self._ours = [override for override in request.overrides if engine.is_ours(override)]
        user = (cluster and cluster.hosts[0].user) or getpass.getuser()
        self.config, added = _read(self.path, [one for one in request.overrides if one not in self._ours], user)
        _check_framework(self.config, self.suite)
        self.framework = framework = self.suite.framework(self.config, self.suite.distributed)
        framework.env |= self.config.texts("env_vars")
        self.on_maxtrn = self._chooses_maxtrn()
        is_for_maxtrn = isinstance(framework, Maxtrn) or self.config.text("engine", "").lower() == "maxtrn"
        self.swapped = self.on_maxtrn and not is_for_maxtrn
        self._place(cluster)

        self.rules = Rules(nodes=len(self.hosts), framework=self.suite.name)
        # A key at the top, where an override puts it, comes before its twin in a framework's own block.
        for block in (framework.checks, self.config):
            self.rules = self.rules.with_blocks(block.values, block.source)
            block.skip(*BLOCKS)
        self.probes = nodes.ProbeLimits.read(self.config.block("probes"))
        self.timeout = self.config.number("timeout_seconds", 0) or None
        self.quiet_seconds = self.config.number("quiet_seconds", 3600, least=1)
        self.log_dir = _log_dir(framework.paths)
        self.counts_errors = self.config.flag(_COUNTING, framework.network.flag(_COUNTING, False))
        self.needs_rdma = self._needs_rdma()

        self.sweep_size = len(framework.trials)
        self.stages, chosen = self._choose()
        self.cells = [self._work(trial) for trial in chosen]
        if not (runnable := [work for work in self.cells if not work.refusal]):
            raise InputError(f"{self.cells[0].refusal} Override model.name or train.precision, or leave out --engine.")
        framework.trials = [work.trial for work in runnable]
        smoke, self.smokes = framework.smoke(), self.config.block("smoke").flag("enabled", True)
        self.smoke = smoke and self._work(smoke, is_cell=False)
        self.resume = framework.resume_plan()
        self.resumed = self._work(self.resume.trial, is_cell=False)
        self.limits = Limits(self.config, self.path, framework, self.rules, request.thresholds, request.calibrate)
        self.rules = self.limits.rules
        self.tokenizer = None if self.on_maxtrn else framework.tokenizer_script()
        self.build = framework.build_script() if isinstance(framework, Aorta) and not self.on_maxtrn else None
        self.unused = self._unused(added)

    def _chooses_maxtrn(self) -> bool:
        kind, request = self.suite.framework, self.request
        known = {"maxtrn": True, **dict.fromkeys(("native", kind.name, kind.title.lower()), kind is Maxtrn)}
        written = self.config.text("engine", "native")
        if (name := (request.engine or written).lower()) not in known:
            raise InputError(f"The suite {self.suite.name} has no engine {name!r}. {suggest(name, known)}")
        if not known[name] and (own := [*self._ours, *["--shrink"] * request.shrink]):
            raise InputError(
                f"{own[0]} is for maxtrn, and {kind.title} is to run. Add --engine maxtrn, or leave it out."
            )
        return known[name]

    def _place(self, cluster: Cluster | None) -> None:
        """Choose the hosts and their container, and give both the config's variables."""
        request, framework = self.request, self.framework
        if cluster:
            hosts = list(cluster.hosts if self.suite.distributed else cluster.hosts[:1])
            if len(hosts) < len(cluster.hosts):
                self.notices.append(f"Only {hosts[0]}, the first of {len(cluster.hosts)} hosts, was validated.")
        else:
            # Two processes can share a CPU. One holds all of a machine's accelerators.
            on_cpu = not installed_accelerator() or os.environ.get("JAX_PLATFORMS", "").startswith("cpu")
            hosts = [LOCAL] * (2 if self.suite.distributed and self.on_maxtrn and on_cpu else 1)
        if (wanted := framework.network.whole("nnodes", len(hosts))) != len(hosts):
            self.notices.append(f"The config is for {wanted} hosts, and ran on {len(hosts)}.")

        block = self.config.mapping("container")
        if isinstance(framework, Aorta) and "docker" in self.config:
            block = framework.container()
        if self.swapped and not request.image:
            block = {}  # Its image is the other framework's.
        is_asked = request.image or "image" in block or "lifetime" in block or (cluster and cluster.container)
        block = merged(dict(cluster.container_block) if cluster else {}, block)
        block |= {"image": request.image} if request.image else {}
        self.container: Container | None = container_from(block) if is_asked and not request.no_container else None
        if isinstance(framework, Aorta) and not self.container:
            framework.root = framework.path

        own = {variables.check_name(name): value for name, value in framework.env.items()}
        own = {name: value for name, value in own.items() if not _RENDEZVOUS.fullmatch(name)}
        if self.swapped:
            own.pop("XLA_FLAGS", None)  # XLA stops at a flag of another release.
        passed = variables.passed_on(os.environ)
        self.hosts: list[Host] = [dataclasses.replace(host, env={**passed, **host.env, **own}) for host in hosts]
        self.container = self.container and dataclasses.replace(self.container, env=own)

    def _needs_rdma(self) -> bool:
        """The adapters that another framework's config names are those of the cluster that it was written for."""
        env, kind = self.hosts[0].env, self.config.text("nic_type", self.framework.network.text("nic_type", "")).lower()
        is_named = kind or env.get("NCCL_IB_HCA") or env.get("FI_PROVIDER") == "efa"
        return bool(is_named) and kind != "none" and not self.swapped

    def _choose(self) -> tuple[list[str], list[Trial]]:
        """The stages that are asked for, and the cells."""
        named = [self.suite.stage(name) for name in self.request.stages]
        declared = {same_cell(trial.key): trial for trial in self.framework.declared}
        keys = [*self.request.cells, *(cell for _, cell in named if cell)]
        for key in keys:
            if same_cell(key) not in declared:
                cells = listing([trial.key for trial in declared.values()], 30)
                raise InputError(f"{self.path} has no cell {key!r}. Choose from: {cells}.")
        chosen = [declared[key] for key in dict.fromkeys(map(same_cell, keys))]
        return [stage for stage, _ in named], chosen or self.framework.trials

    def _work(self, trial: Trial, is_cell: bool = True) -> Work:
        if not self.on_maxtrn:
            self.framework.script(trial, Place(0, len(self.hosts), "", ""))  # For what it refuses.
            return Work(trial)
        translation = self.framework.translate(trial)
        given = {override.partition("=")[0] for override in self._ours}
        if refusals := [reason for key, reason in translation.refusals.items() if key not in given]:
            return Work(trial, refusal=refusals[0])
        try:
            job = engine.make_job(translation, trial.steps, self._ours, self.request.shrink, len(self.hosts))
        except InputError as error:
            raise InputError(f"{self.path}, cell {trial.key}: {error}") from None
        return Work(trial, job if is_cell else job.changed(trial.steps), dropped=translation.dropped)

    def _unused(self, added: Sequence[str]) -> list[str]:
        """Another tool's config may have keys for what is not done here. In ours, or an override, it is a slip."""
        for block in (self.config, self.framework.network, self.framework.paths):
            block.skip(*_LABELS)
        self.config.skip("paths")
        unread = self.config.unread()
        if stray := [key for key in unread if key in added or isinstance(self.framework, Maxtrn)]:
            if stray[0].partition(".")[0] in SECTIONS and stray[0] in added:
                raise unknown_key(stray[0])
            raise InputError(f"{self.path} can have no key {stray[0]}. {suggest(stray[0], self.config.taken)}")
        return unread


def _log_dir(paths: Block) -> str:
    """Whole, since a host's commands do not all start in one folder."""
    if s3.is_url(folder := paths.text("log_dir", "")):
        raise paths.refuse("log_dir", "a folder of the hosts")
    return folder and os.path.abspath(folder)


def _config_path(request: Request, suite: Suite) -> Path:
    packaged, name = packaged_configs(), request.config_file
    if name:
        return packaged[name] if name in packaged and not os.path.exists(name) else Path(name).expanduser()
    if suite.framework not in (Maxtrn, Aorta):
        raise InputError(
            f"{suite.name} needs --config_file. `maxtrn config copy {suite.name} --output FILE.json` gives a start."
        )
    return packaged["aorta" if suite.framework is Aorta else suite.name]


def _read(path: Path, overrides: Sequence[str], user: str) -> tuple[Block, list[str]]:
    """The config, and the keys that `overrides` add to it."""
    tree: Tree = documents.read_document(path)
    added = []
    for key, _, text in (override.partition("=") for override in overrides):
        added += [] if documents.has(tree, key) else [key]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        tree = merged(tree, nested(key, value))
    if left := list(documents.placeholders(tree)):
        lines = "".join(f"\n  {key}" for key in left)
        raise InputError(f"{path} still has <changeme> in these. Fill each in, there or with KEY=VALUE:{lines}")
    return Block(documents.substituted(tree, user, str(path)), str(path)), added


def _check_framework(config: Block, suite: Suite) -> None:
    """The later layouts do not name their framework, but their keys do."""

    def is_marked(kind: type[Framework]) -> bool:
        return any(documents.has(dict(config.values), mark) for mark in kind.marks)

    kind, written = suite.framework, config.text("framework", "")
    if (
        written
        and written.lower() not in (suite.name, kind.name)
        and not (kind is Aorta and written.startswith("aorta"))
    ):
        advice = "Run that framework's suite, with --engine maxtrn to have maxtrn train, or give another config."
        if written.lower().startswith(kind.name):
            advice = f"Run that suite, or add framework={suite.name}."
        raise InputError(f"{config.source} has the framework {written!r}, and the suite is {suite.name}. {advice}")
    if not is_marked(kind) and not (written and kind is Maxtrn):
        other = next((f"one for {other.name}_*" for other in FRAMEWORKS if is_marked(other)), "no suite's")
        raise InputError(f"{config.source} is not a config for {suite.name}: it lacks {kind.marks[0]}, and is {other}.")
