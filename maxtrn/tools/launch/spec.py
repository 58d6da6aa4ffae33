"""Turns one maxtrn command into the commands of all the ranks of a JAX job."""

import dataclasses
import errno
import random
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.hardware import ranks
from maxtrn.tools.launch import causes, host_tasks, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import Host


@dataclasses.dataclass(frozen=True)
class LaunchSpec:
    """What every rank of a launch runs: `python -m maxtrn ARGUMENTS`, with its variables, folder and container.

    Attributes:
        python: The ranks' Python.
        arguments: The verb and its arguments.
        env: The variables that every rank gets.
        cwd: The ranks' working directory.
        logs: The folder on this machine that takes each rank's log.
        processes: The number of ranks on each host.
        container: The container that each rank runs in, if any.
        port: The coordinator's port. By default a free one is picked for each start.
        grace: The seconds that the ranks have to save after a signal.
    """

    python: str
    arguments: Sequence[str]
    env: Mapping[str, str] = dataclasses.field(repr=False)
    cwd: str | None
    logs: Path
    processes: int = 1
    container: Container | None = None
    port: int | None = None
    grace: float = 600

    @property
    def argv(self) -> list[str]:
        return [self.python, "-m", "maxtrn", *self.arguments]

    def commands(self, hosts: Sequence[Host]) -> list[Command]:
        """Returns each rank's command, in order of rank. The first host is the coordinator."""
        coordinator = hosts[0]
        remote = [host for host in hosts if host.via == "ssh" and not host.is_loopback]
        if coordinator.is_loopback and remote:
            raise InputError(
                f"{remote[0]} cannot reach the first host, which coordinates, as {coordinator.peer_address}. "
                "Name it as the others know it, or give that address as --coordinator."
            )
        # Each start gets a new port, so that a rank left over from an earlier start cannot join.
        address = coordinator.endpoint(self.port or _unused_port())
        count = len(hosts) * self.processes
        commands = []
        for rank in range(count):
            node, local_rank = divmod(rank, self.processes)
            env = {**self.env, **ranks.variables(address, count, rank, local_rank, self.processes)}
            log = self.logs / f"rank{rank}.log"
            commands.append(Command(self.argv, hosts[node], env, self.cwd, self.container, log, self.grace))
        return commands

    def unusable_hosts(self, hosts: Sequence[Host]) -> dict[Host, str]:
        """Has each host import maxtrn, and returns those that cannot, each with the reason.

        A host may be unreachable, or lack the working directory, the image or maxtrn.
        """
        if self.container and self.container.uses_pyxis(hosts[0]):
            host_tasks.run_script(hosts, self.container.mkdir_script())  # Pyxis mounts before any shell of ours runs.
        argv = [self.python, "-c", "import maxtrn"]
        probes = [Command(argv, host, self.env, self.cwd, self.container) for host in hosts]
        timeout = host_tasks.PULL_SECONDS if self.container else host_tasks.ANSWER_SECONDS
        reasons = {}
        for result in running.run(probes, timeout=timeout):
            if result.ok:
                continue
            host = result.command.host
            reasons[host] = causes.explain(result, f"{self.python} on {host}")
            if result.started and not result.timed_out:
                reasons[host] += "\nInstall maxtrn there, or name the Python that has it with --python."
        return reasons


def _unused_port() -> int:
    """Picks a port that is free on this machine, and so probably on another host. Neuron uses the port after it."""
    while True:
        port = random.SystemRandom().choice(ranks.PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
            return port
