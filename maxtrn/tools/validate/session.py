"""The state of a suite while it runs, and the ways in which its stages run commands on the hosts."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import TrainingError
from maxtrn.hardware import ranks
from maxtrn.storage.files import fingerprint
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.running import Result
from maxtrn.tools.report.results import Cell, Node, Results, RunCard, Status
from maxtrn.tools.validate.diagnosis import flag_node
from maxtrn.tools.validate.frameworks.base import CellConfig, HostContext
from maxtrn.tools.validate.gates.aorta import RankTimes
from maxtrn.tools.validate.gates.thresholds import cell_dimensions
from maxtrn.tools.validate.messages import HostProbe, Message, read_messages
from maxtrn.tools.validate.parsing.error_scan import ErrorScanner
from maxtrn.tools.validate.parsing.history import History
from maxtrn.tools.validate.plan import SuitePlan

_QUIET_SECONDS_AFTER_ERROR = 120  # A job that has printed an error, and then nothing for this long, is hung.
_MAX_UNSCANNED_LINES = 10_000  # Lines that are dropped here are not lost: the gates read the whole logs afterwards.
_PRINT_FREE_PORT = "import socket; s = socket.socket(); s.bind(('127.0.0.1', 0)); print('port', s.getsockname()[1])"


class StageSkipped(Exception):
    """Raised by a stage that has nothing to do, with the reason."""

    status: Status = "SKIP"


class StageRecorded(StageSkipped):
    """Raised by a stage that has measured something, but has no limit to judge it by."""

    status: Status = "RECORD"


class CellTraces(NamedTuple):
    """The times of each device that left a trace of a cell, and how many devices should have."""

    ranks: list[RankTimes]
    expected_ranks: int


def training_name(cell_key: str) -> str:
    """Returns the name of the folder for a cell's training. Keys that differ only in punctuation get two folders."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", cell_key).strip("-")
    if not re.fullmatch(r"[A-Za-z0-9]{1,60}(=[A-Za-z0-9]{1,60})?", cell_key):
        name = f"{name[:80]}-{fingerprint(cell_key)[:6]}"
    return f"training-{name}"


class Session:
    """One run of a suite. Every stage receives it, runs commands through it, and leaves its findings in it.

    Many methods take a `name`, such as "smoke" or "checkpoint/first". It is the folder, under `folder`, that gets each
    host's log of those commands.

    Attributes:
        folder: The run's folder on this machine.
        remote_folder: Its counterpart on the hosts, which they need not share.
        nodes: The report's row for each host, by rank.
        results: The report so far.
        cleanup: What the teardown undoes.
        pythons: The Python that has maxtrn on each host. It is empty unless every host has one.
        host_probes: What the `matmul` stage measured, which the `agreement` stage uses too.
        histories: The logs of the cells that trained to their end, by key.
        traces: The traces of the cells that have them, by key.
        stage_logs: The logs of the present stage, with their titles in the report.
    """

    def __init__(self, plan: SuitePlan, folder: Path) -> None:
        self.plan = plan
        self.hosts = plan.hosts
        self.folder = folder
        self.remote_folder = f"{plan.log_dir}/{folder.name}" if plan.log_dir else str(folder / "hosts")
        names = [str(host) for host in self.hosts]
        self.nodes = [Node(f"{name}/{rank}" if names.count(name) > 1 else name) for rank, name in enumerate(names)]
        self.results = Results(RunCard(), nodes=self.nodes)
        self.cleanup = contextlib.ExitStack()
        self.pythons: list[str] = []
        self.host_probes: list[HostProbe] = []
        self.histories: dict[str, History] = {}
        self.traces: dict[str, CellTraces] = {}
        self.stage_logs: dict[Path, str] = {}

    @property
    def ranks(self) -> range:
        return range(len(self.hosts))

    def cell_results(self, config: CellConfig) -> Cell:
        """Returns a cell's entry in the report, which is added when it is first asked for."""
        for cell in self.results.cells:
            if cell.key == config.key:
                return cell
        cell = Cell(config.key, cell_dimensions(config.key), config=dict(config.params))
        self.results.cells.append(cell)
        return cell

    def host_context(self, name: str, rank: int) -> HostContext:
        return HostContext(rank, len(self.hosts), self.hosts[0].peer_address, f"{self.remote_folder}/{name}")

    def log_path(self, name: str, rank: int) -> Path:
        return self.folder / name / f"node{rank}.log"

    def command(self, name: str, rank: int, argv: Sequence[str], env: Mapping[str, str] | None = None) -> Command:
        """Returns a command for one host, in the plan's container if it has one."""
        env = {"PYTHONUNBUFFERED": "1", **(env or {})}
        return Command(argv, self.hosts[rank], env, container=self.plan.container, log=self.log_path(name, rank))

    def run(self, name: str, commands: Sequence[Command], together: bool = False) -> tuple[list[Result], str]:
        """Runs one command on each host. With `together`, the failure of one ends the others.

        Returns:
            Each command's result, and the first real cause of failure, which is empty if they all succeeded.
        """
        _, is_nested, subtitle = name.rpartition("/")
        for rank, node in enumerate(self.nodes):
            self.stage_logs[self.log_path(name, rank)] = f"{node.name}, {subtitle}" if is_nested else node.name
        scanner = ErrorScanner(self.plan.gate_settings.error_patterns)
        detector = _HangDetector(scanner, self.plan.quiet_seconds)
        with scanner.time_limit():
            results = running.run(
                commands,
                timeout=self.plan.timeout_seconds,
                together=together,
                on_line=detector.on_line,
                until=detector.is_hung,
            )
        if seconds := detector.exceeded_seconds:
            return results, f"No host printed anything for {seconds:g} s, so the job was ended. See quiet_seconds."
        return results, self._explain_failure(results)

    def run_shell(self, name: str, script: str) -> list[str]:
        """Runs a shell script on every host, and returns what each printed. It raises if any fails."""
        results, failure = self.run(name, [self.command(name, rank, ["sh", "-c", script]) for rank in self.ranks])
        if failure:
            raise TrainingError(failure)
        return [result.stdout for result in results]

    def run_workers(self, name: str, task: str, arguments: Sequence[Mapping[str, object]], joined: bool = True) -> str:
        """Starts maxtrn's worker on every host. Returns the cause of a failure, or an empty string.

        Args:
            name: The folder for the logs.
            task: A task of `worker/tasks.py`.
            arguments: The task's arguments for each rank, as JSON values.
            joined: Whether the workers form one JAX job. If not, each works alone.
        """
        if not self.pythons:
            reason = "The probes need maxtrn where the job runs. Install it there, or name its Python with --python."
            if name in self.plan.named_stages:
                raise TrainingError(reason)
            raise StageSkipped(reason)
        process_count = len(self.hosts) if joined else 1
        coordinator = self._free_coordinator_address() if process_count > 1 else ""
        commands = []
        for rank, python in enumerate(self.pythons):
            env = ranks.variables(coordinator, process_count, rank)
            worker = shlex.join(
                ["exec", python, "-m", "maxtrn", "validate", "worker", task, json.dumps(arguments[rank])]
            )
            command = self.command(name, rank, ["sh", "-c", f"{self.change_directory()}; {worker}"], env)
            # Given time, a trainer that is told to stop would write a checkpoint that no one wants.
            commands.append(dataclasses.replace(command, grace=0))
        _, failure = self.run(name, commands, together=joined)
        return failure

    def last_messages(self, name: str, kind: str) -> list[Message]:
        """Returns each worker's last message of this kind. It raises if one sent none."""
        last = []
        for rank, node in enumerate(self.nodes):
            messages = read_messages(self.log_path(name, rank), kind)
            if not messages:
                raise TrainingError(f"{node.name} ended without its result. Its log may say why.")
            last.append(messages[-1])
        return last

    def change_directory(self) -> str:
        """Returns shell that enters this process's folder if a bare host has it, so relative paths mean the same."""
        return ":" if self.plan.container else f"cd {shlex.quote(os.getcwd())} 2>/dev/null"

    def python_candidates(self) -> list[str]:
        """Returns the programs to try, in order, when looking for maxtrn on a host."""
        if self.plan.request.python:
            return [self.plan.request.python]
        if self.plan.container:
            return ["python", "python3"]
        return [sys.executable, "python", "python3"]

    def _explain_failure(self, results: Sequence[Result]) -> str:
        """Describes the first failure, if there is one, and flags the host that is to blame.

        A rank that was killed or lost is a fault of its host. An error that a rank reports may be any host's fault.
        """
        first = causes.first_failure(results)
        if not first:
            return ""
        node = self.nodes[first.rank]
        cause = causes.explain(first, f"Rank {first.rank} on {node.name}")
        if first.timed_out:
            return f"{cause}\nThat is the config's timeout_seconds."
        if causes.only_followed(first):
            ended_by_us = [result for result in results if result.ended_by_us]
            if len(ended_by_us) == 1 and ended_by_us[0] is not first:
                sentence = flag_node(self.nodes[ended_by_us[0].rank], "hung", "The others gave up waiting for it.")
                return f"{sentence} {cause}"
        elif first.status is None or first.status > 128:  # It never answered, or a signal ended it.
            flag_node(node, "lost" if first.started else "unreachable", cause.partition("\n")[0])
        return cause

    def _free_coordinator_address(self) -> str:
        command = Command([self.pythons[0], "-c", _PRINT_FREE_PORT], self.hosts[0], container=self.plan.container)
        [result] = running.run([command], timeout=300)
        port = re.search(r"^port (\d+)", result.stdout, re.MULTILINE)
        if not port:
            raise TrainingError(self._explain_failure([result]) or f"{self.nodes[0].name} has no free port.")
        return self.hosts[0].endpoint(int(port[1]))


class _HangDetector:
    """Watches a job's output, and calls it hung once no host has printed anything for too long."""

    def __init__(self, scanner: ErrorScanner, quiet_seconds: float) -> None:
        self.exceeded_seconds = 0.0  # The limit that the job's silence went over, if it did.
        self._scanner = scanner
        self._quiet_seconds = quiet_seconds
        self._last_output = time.monotonic()
        self._unscanned = collections.deque[str](maxlen=_MAX_UNSCANNED_LINES)

    def on_line(self, rank: int, stream: str, line: str) -> None:
        self._last_output = time.monotonic()
        self._unscanned.append(line)

    def is_hung(self) -> bool:
        # Lines are scanned here, in the main thread. In the readers' threads, an endless search could not be stopped.
        for _ in range(len(self._unscanned)):
            self._scanner.scan(self._unscanned.popleft(), "", 0)
        limit = self._quiet_seconds
        if self._scanner.error_lines:
            limit = min(limit, _QUIET_SECONDS_AFTER_ERROR)
        if time.monotonic() - self._last_output > limit:
            self.exceeded_seconds = limit
        return bool(self.exceeded_seconds)
