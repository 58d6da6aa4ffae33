"""Small jobs on hosts: moving files, and keeping a named container."""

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

ANSWER_SECONDS, PULL_SECONDS = 120, 3600
_MOST_PUT_BYTES = 100_000  # It travels as one argument.
_IDLE = ("sh", "-c", "trap exit TERM; while :; do sleep 3600 & wait; done")


def _require(results: Sequence[Result], what: str, error: type[MaxtrnError] = InputError) -> None:
    if failed := [result for result in results if not result.ok]:
        first, others = failed[0], [result.command.host for result in failed[1:]]
        also = f"\nSo did {listing(others)}." if others else ""
        raise error(causes.explain(first, f"{what} on {first.command.host}") + also)


def put(hosts: Sequence[Host], path: str, text: str, container: Container | None = None) -> None:
    """Write a small text file on each host, and any folders above it. Hosts may share the disk."""
    if len(text.encode()) > _MOST_PUT_BYTES:
        raise InputError(f"The text for {path} is over {_MOST_PUT_BYTES:,} bytes. Copy it to the hosts yourself.")
    script = 'mkdir -p -- "$(dirname -- "$1")" && printf %s "$2" >"$1"'
    commands = [Command(["sh", "-c", script, "sh", path, text], host, container=container) for host in hosts]
    _require(running.run(commands, timeout=ANSWER_SECONDS), f"Writing {path}", MaxtrnError)


def fetch(host: Host, path: str, into: Path, container: Container | None = None, timeout: float = 3600) -> Path:
    """Copy a file or a folder from `host` to `into / its name`, which is returned. Links are followed."""
    source = PurePosixPath(path)
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "fetched.tar")
        argv = ["tar", "-chf", "-", "-C", str(source.parent), f"./{source.name}"]
        results = running.run([Command(argv, host, container=container, raw_stdout=archive)], timeout=timeout)
        if not (results[0].status == 1 and "changed as we read" in results[0].output):  # A log that is still growing.
            _require(results, f"Fetching {path}", MaxtrnError)
        with tarfile.open(archive) as members:
            for member in members:
                parts = PurePosixPath(member.name).parts
                if member.name.startswith("/") or ".." in parts:
                    raise MaxtrnError(f"{host} sent {member.name!r}, which is outside {path}.")
                target = into.joinpath(*parts)
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                if content := members.extractfile(member):
                    with content, target.open("wb") as file:
                        shutil.copyfileobj(content, file)
    return into / source.name


class NamedContainer:
    """The one container on each host that commands with this `container` enter, for as long as its `lifetime` says.

    `per_run` is made afresh, and goes when this process does. `persistent` is started where it is not running, and
    left. `no_launch` must be running. Use it in a `with`, or call `start()` and `remove()`.
    """

    def __init__(self, hosts: Sequence[Host], container: Container) -> None:
        self._hosts, self._container = hosts, container
        self._name = container.name if container.runtime != "enroot" else None  # Enroot has none that keeps running.
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "NamedContainer":
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def start(self) -> None:
        """Raises `InputError`, with the runtime's own reason, unless it is then running on every host."""
        container, name = self._container, self._name
        if not name:
            return
        if container.lifetime == "per_run":
            self._hold(name)
            return
        states = self._each(self._hosts, container.on_host("inspect", "--format={{.State.Running}}", name))
        lacking = [state.command.host for state in states if state.stdout.strip() != "true"]
        if lacking and container.lifetime == "no_launch":
            raise InputError(
                f"The container {name} is not running on {listing(lacking)}. Start it, or set its lifetime to per_run."
            )
        # One that has stopped keeps what was installed in it.
        lacking = [one.command.host for one in self._each(lacking, container.on_host("start", name)) if not one.ok]
        starting = container.starting(("--detach", f"--name={name}"), _IDLE)
        _require(self._each(lacking, starting, PULL_SECONDS), f"Starting the container {name}")

    def remove(self) -> None:
        self._stack.close()

    def _hold(self, name: str) -> None:
        removing = self._container.on_host("rm", "--force", name)
        self._each(self._hosts, removing)
        self._stack.callback(self._each, self._hosts, removing)
        flags = ("--rm", "--interactive", f"--name={name}")
        holder = Command(_IDLE, container=self._container, container_flags=flags)
        try:
            commands = [dataclasses.replace(holder, host=host) for host in self._hosts]
            holders = self._stack.enter_context(running.started(commands))
            running.wait(lambda: all(one.notes or one.is_done() for one in holders), PULL_SECONDS)
            _require([one.result() for one in holders if not one.notes or one.is_done()], f"The container {name}")
        except BaseException:
            self.remove()
            raise

    @staticmethod
    def _each(hosts: Sequence[Host], statements: Sequence[str], timeout: float = ANSWER_SECONDS) -> list[Result]:
        return running.run([Command(["sh", "-c", "\n".join(statements)], host) for host in hosts], timeout=timeout)
