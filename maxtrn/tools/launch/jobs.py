"""One command as the ranks of a JAX job."""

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
class Job:
    """`python -m maxtrn ARGUMENTS`, in `processes` on each host. `grace` is the seconds that they have to save."""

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
        """Each call picks a new port, unless one is given, so that no straggler of an earlier start can join."""
        if hosts[0].is_loopback and (far := [host for host in hosts if host.via == "ssh" and not host.is_loopback]):
            raise InputError(
                f"{far[0]} cannot reach the first host, which coordinates, as {hosts[0].peer_address}. "
                "Name it as the others know it, or give that address as --coordinator."
            )
        count, address = len(hosts) * self.processes, hosts[0].endpoint(self.port or _unused_port())
        commands = []
        for rank in range(count):
            node, local_rank = divmod(rank, self.processes)
            env = {**self.env, **ranks.variables(address, count, rank, local_rank, self.processes)}
            log = self.logs / f"rank{rank}.log"
            commands.append(Command(self.argv, hosts[node], env, self.cwd, self.container, log, self.grace))
        return commands

    def unfit(self, hosts: Sequence[Host]) -> dict[Host, str]:
        """Those that cannot be reached, or lack the folder, the image or maxtrn, each with its reason."""
        if self.container and self.container.is_by_pyxis(hosts[0]):  # It mounts before any shell of ours runs.
            making = ["sh", "-c", "\n".join(self.container.making_folders())]
            running.run([Command(making, host) for host in hosts], timeout=host_tasks.ANSWER_SECONDS)
        argv = [self.python, "-c", "import maxtrn"]
        probes = [Command(argv, host, self.env, self.cwd, self.container) for host in hosts]
        results = running.run(probes, timeout=host_tasks.PULL_SECONDS if self.container else host_tasks.ANSWER_SECONDS)
        advice = "\nInstall maxtrn there, or name the Python that has it with --python."
        return {
            result.command.host: causes.explain(result, f"{self.python} on {result.command.host}")
            + advice * (result.started and not result.timed_out)
            for result in results
            if not result.ok
        }


def _unused_port() -> int:
    """Free here, which on another host makes it only likely. The next one is left for Neuron."""
    while True:
        port = random.SystemRandom().choice(ranks.PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
            return port
