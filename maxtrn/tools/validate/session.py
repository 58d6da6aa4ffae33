"""A suite under way: its hosts, its folders, the commands that it runs there, and the results so far."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from maxtrn.errors import TrainingError
from maxtrn.hardware import ranks
from maxtrn.storage.files import fingerprint
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.running import Result
from maxtrn.tools.report.results import Cell, Node, Results, RunCard, Status
from maxtrn.tools.validate import messages
from maxtrn.tools.validate.frameworks.base import Place, Trial
from maxtrn.tools.validate.gates.history import History
from maxtrn.tools.validate.gates.scan import Scan
from maxtrn.tools.validate.nodes import flag
from maxtrn.tools.validate.plan import Plan

_QUIET_AFTER_ERROR = 120  # Seconds. A job that has printed an error and then nothing is hung.
_MOST_UNREAD = 10_000  # Lines. The gates read every one afterwards, from the logs.
_FREE_PORT = "import socket; s = socket.socket(); s.bind(('', 0)); print('port', s.getsockname()[1])"


class Skipped(Exception):
    """A stage has nothing to do here, and says why."""

    status: Status = "SKIP"


class Recorded(Skipped):
    """A stage has measured, and has no limit to judge by."""

    status: Status = "RECORD"


def slug(key: str) -> str:
    """A cell's key as a file's name. Keys that differ only in their punctuation still get two."""
    plain = re.sub(r"[^A-Za-z0-9]+", "-", key).strip("-")
    return (
        plain
        if re.fullmatch(r"[A-Za-z0-9]{1,60}(=[A-Za-z0-9]{1,60})?", key)
        else f"{plain[:80]}-{fingerprint(key)[:6]}"
    )


class Session:
    """`folder` is on this machine. `remote` is its counterpart on the hosts, which they need not share."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder, self.hosts = plan, folder, plan.hosts
        self.remote = f"{plan.log_dir}/{folder.name}" if plan.log_dir else str(folder / "hosts")
        names = [str(host) for host in self.hosts]
        self.nodes = [Node(f"{name}/{rank}" if names.count(name) > 1 else name) for rank, name in enumerate(names)]
        self.results = Results(RunCard(), nodes=self.nodes)
        self.cleanup = contextlib.ExitStack()
        self.pythons: list[str] = []  # Each host's that has maxtrn; none unless all have one.
        self.probed: list[dict[str, Any]] = []
        self.histories: dict[str, History] = {}  # Of the cells that trained to their end.
        self.traces: dict[str, Any] = {}
        self.logs: dict[Path, str] = {}  # Those of the present stage, with their titles.

    def cell(self, trial: Trial) -> Cell:
        if not any(cell.key == trial.key for cell in self.results.cells):
            self.results.cells.append(Cell(trial.key, trial.dimensions, config=dict(trial.params)))
        return next(cell for cell in self.results.cells if cell.key == trial.key)

    def place(self, rank: int, name: str) -> Place:
        return Place(rank, len(self.hosts), self.hosts[0].peer_address, f"{self.remote}/{name}")

    def log(self, name: str, rank: int) -> Path:
        return self.folder / name / f"node{rank}.log"

    def command(self, name: str, rank: int, argv: Sequence[str], env: Mapping[str, str] | None = None) -> Command:
        env = {"PYTHONUNBUFFERED": "1", **(env or {})}
        return Command(argv, self.hosts[rank], env, container=self.plan.container, log=self.log(name, rank))

    def run(self, name: str, commands: Sequence[Command], together: bool = False) -> tuple[list[Result], str]:
        """One command a host. Returns their results and, if they did not all succeed, the first real cause."""
        for node, command in zip(self.nodes, commands, strict=False):
            self.logs[command.log or Path()] = f"{node.name}, {name.rpartition('/')[2]}" if "/" in name else node.name
        scan, heard_at, hung = Scan(self.plan.rules.error_patterns), time.monotonic(), 0.0
        unread = collections.deque[str](maxlen=_MOST_UNREAD)

        def on_line(rank: int, stream: str, line: str) -> None:
            nonlocal heard_at
            heard_at = time.monotonic()
            unread.append(line)

        def is_hung() -> bool:
            nonlocal hung
            # Here and not in the readers' threads, where a search that never ends could not be stopped.
            for _ in range(len(unread)):
                scan.look(unread.popleft(), "", 0)
            allowed = min(self.plan.quiet_seconds, _QUIET_AFTER_ERROR) if scan.count else self.plan.quiet_seconds
            hung = allowed if time.monotonic() - heard_at > allowed else hung
            return bool(hung)

        with scan.limited():
            results = running.run(
                commands, timeout=self.plan.timeout, together=together, on_line=on_line, until=is_hung
            )
        if hung:
            return results, f"No host printed anything for {hung:g} s, so the job was ended. See quiet_seconds."
        return results, self._cause(results)

    def _cause(self, results: Sequence[Result]) -> str:
        """A rank that was killed or lost is a fault of its host's. An error that it reports may be anyone's."""
        if not (first := causes.first_failure(results)):
            return ""
        node, ended = self.nodes[first.rank], [result for result in results if result.ended_by_us]
        cause = causes.explain(first, f"Rank {first.rank} on {node.name}")
        if first.timed_out:
            return f"{cause}\nThat is the config's timeout_seconds."
        if causes.only_followed(first) and len(ended) == 1 and ended[0] is not first:
            return f"{flag(self.nodes[ended[0].rank], 'hung', 'The others gave up waiting for it.')} {cause}"
        if not causes.only_followed(first) and (first.status is None or first.status > 128):
            flag(node, "lost" if first.started else "unreachable", cause.partition("\n")[0])
        return cause

    def shell(self, name: str, script: str) -> list[str]:
        """What each host prints for it."""
        commands = [self.command(name, rank, ["sh", "-c", script]) for rank in range(len(self.hosts))]
        results, cause = self.run(name, commands)
        if cause:
            raise TrainingError(cause)
        return [result.stdout for result in results]

    def here(self) -> str:
        """Shell that goes to this process's folder if a bare host has it, so that relative paths mean the same."""
        return ":" if self.plan.container else f"cd {shlex.quote(os.getcwd())} 2>/dev/null"

    def python_candidates(self) -> list[str]:
        given = self.plan.request.python
        return [given] if given else [*[sys.executable] * (not self.plan.container), "python", "python3"]

    def work(self, name: str, task: str, details: Callable[[int], Mapping[str, Any]], joined: bool = True) -> str:
        """Give each host's maxtrn a task, with its `details` by rank. Returns the cause of a failure, if any."""
        if not self.pythons:
            is_named = any(stage == name for stage in self.plan.stages)
            reason = "The probes need maxtrn where the job runs. Install it there, or name its Python with --python."
            raise TrainingError(reason) if is_named else Skipped(reason)
        count = len(self.hosts) if joined else 1
        address = self._coordinator() if count > 1 else ""
        commands = []
        for rank, python in enumerate(self.pythons):
            env = ranks.variables(address, count, rank)
            worker = shlex.join(["exec", python, "-m", "maxtrn", "validate", "worker", task, json.dumps(details(rank))])
            commands.append(self.command(name, rank, ["sh", "-c", f"{self.here()}; {worker}"], env))
        # Given time, a trainer that is told to stop would write a checkpoint that no one wants.
        return self.run(name, [dataclasses.replace(command, grace=0) for command in commands], together=joined)[1]

    def heard(self, name: str, kind: str) -> list[dict[str, Any]]:
        """The last that each host's worker said of this kind."""
        found = [messages.heard(self.log(name, rank), kind) for rank in range(len(self.hosts))]
        if silent := [node.name for node, said in zip(self.nodes, found, strict=True) if not said]:
            raise TrainingError(f"{silent[0]} ended without its result. Its log may say why.")
        return [said[-1] for said in found]

    def _coordinator(self) -> str:
        asking = Command([self.pythons[0], "-c", _FREE_PORT], self.hosts[0], container=self.plan.container)
        [result] = running.run([asking], timeout=300)
        if not (port := re.search(r"^port (\d+)", result.stdout, re.MULTILINE)):
            raise TrainingError(self._cause([result]) or f"{self.nodes[0].name} has no free port.")
        return self.hosts[0].endpoint(int(port[1]))
