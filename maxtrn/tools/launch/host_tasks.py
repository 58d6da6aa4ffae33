"""Does small tasks on hosts: fetching files from them, and keeping a named container running on them."""

import contextlib
import dataclasses
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from maxtrn.errors import InputError, MaxtrnError, listing
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import Host
from maxtrn.tools.launch.running import Result

ANSWER_SECONDS = 120  # The time limit of a trivial command.
PULL_SECONDS = 3600  # The time limit of a command that may first have to pull an image.
_IDLE = ("sh", "-c", "trap exit TERM; while :; do sleep 3600 & wait; done")


def _raise_if_failed(results: Sequence[Result], task: str, error: type[MaxtrnError] = InputError) -> None:
    failed = [result for result in results if not result.ok]
    if not failed:
        return
    first, *others = failed
    message = causes.explain(first, f"{task} on {first.command.host}")
    if others:
        message += f"\nSo did {listing(result.command.host for result in others)}."
    raise error(message)


def fetch(host: Host, path: str, into: Path, container: Container | None = None, timeout: float = 3600) -> Path:
    """Copies a file or a folder from `host` into the folder `into`, following links. Returns the copy's path."""
    source = PurePosixPath(path)
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "fetched.tar")
        argv = ["tar", "-chf", "-", "-C", str(source.parent), f"./{source.name}"]
        [result] = running.run([Command(argv, host, container=container, raw_stdout=archive)], timeout=timeout)
        is_still_growing = result.status == 1 and "changed as we read" in result.output  # As a log may be.
        if not is_still_growing:
            _raise_if_failed([result], f"Fetching {path}", MaxtrnError)
        with tarfile.open(archive) as members:
            for member in members:
                parts = PurePosixPath(member.name).parts
                if member.name.startswith("/") or ".." in parts:
                    raise MaxtrnError(f"{host} sent {member.name!r}, which is outside {path}.")
                target = into.joinpath(*parts)
                folder = target if member.isdir() else target.parent
                folder.mkdir(parents=True, exist_ok=True)
                if content := members.extractfile(member):
                    with content, target.open("wb") as file:
                        shutil.copyfileobj(content, file)
    return into / source.name


def run_script(hosts: Sequence[Host], statements: Sequence[str], timeout: float = ANSWER_SECONDS) -> list[Result]:
    """Runs shell statements on each host, outside any container."""
    argv = ["sh", "-c", "\n".join(statements)]
    return running.run([Command(argv, host) for host in hosts], timeout=timeout)


class NamedContainer:
    """Keeps a named container running on each host, for commands to enter.

    Use it in a `with` block, or call `start()` and `remove()`. What they do depends on the container's `lifetime`:

    - `per_run`: a new container is started, and it is removed at the end, or when this process dies.
    - `persistent`: the container is started where it is not running, and is left running.
    - `no_launch`: the container must be running already.
    """

    def __init__(self, hosts: Sequence[Host], container: Container) -> None:
        self._hosts = hosts
        self._container = container
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "NamedContainer":
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def start(self) -> None:
        """Starts the container. Raises `InputError`, with the runtime's own reason, if that fails on any host."""
        container = self._container
        name = container.name
        if not name or container.runtime == "enroot":  # Enroot has no containers that keep running.
            return
        if container.lifetime == "per_run":
            self._start_tethered(name)
            return

        states = run_script(self._hosts, container.runtime_script("inspect", "--format={{.State.Running}}", name))
        not_running = [state.command.host for state in states if state.stdout.strip() != "true"]
        if not_running and container.lifetime == "no_launch":
            raise InputError(
                f"The container {name} is not running on {listing(not_running)}. "
                "Start it, or set its lifetime to per_run."
            )
        # A stopped container is restarted and not replaced, so that it keeps what was installed in it.
        restarts = run_script(not_running, container.runtime_script("start", name))
        absent = [result.command.host for result in restarts if not result.ok]
        script = container.start_script(("--detach", f"--name={name}"), _IDLE)
        _raise_if_failed(run_script(absent, script, PULL_SECONDS), f"Starting the container {name}")

    def remove(self) -> None:
        """Removes a `per_run` container, and leaves any other."""
        self._cleanup.close()

    def _start_tethered(self, name: str) -> None:
        """Starts the container around an idle command, which like any command ends when this process does."""
        remove_script = self._container.runtime_script("rm", "--force", name)
        run_script(self._hosts, remove_script)
        self._cleanup.callback(run_script, self._hosts, remove_script)
        flags = ("--rm", "--interactive", f"--name={name}")
        idle = Command(_IDLE, container=self._container, container_flags=flags)
        try:
            commands = [dataclasses.replace(idle, host=host) for host in self._hosts]
            processes = self._cleanup.enter_context(running.started(commands))
            running.wait(lambda: all(process.has_answered() for process in processes), PULL_SECONDS)
            failed = [process.result() for process in processes if not process.notes or process.is_done()]
            _raise_if_failed(failed, f"The container {name}")
        except BaseException:
            self.remove()
            raise
