"""One command on one host, bare or in a container, and the shell that carries it there."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.hardware import tether
from maxtrn.hardware.ranks import TETHERED
from maxtrn.tools.launch import variables
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import LOCAL, Host


@dataclasses.dataclass(frozen=True)
class Command:
    """`argv`, `env` and `cwd` arrive exactly as they are. For a pipeline or a glob, run `["sh", "-c", SCRIPT]`.

    `log` is a file on this machine, to which both streams are appended. Standard input is empty.
    """

    argv: Sequence[str]
    host: Host = LOCAL
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    cwd: str | None = None
    container: Container | None = None
    log: Path | None = None
    grace: float = 10  # Seconds between SIGTERM and SIGKILL, should the starter die.
    raw_stdout: Path | None = None  # A file for standard output as bytes, which then goes nowhere else.
    container_flags: tuple[str, ...] = ()  # Start the container with these, rather than enter it.

    def __post_init__(self) -> None:
        if any("\0" in text for text in (*self.argv, *self.env.values(), self.cwd or "")):
            raise InputError("A command, its variables and its folder cannot hold a NUL character. Remove it.")

    @property
    def environments(self) -> list[Mapping[str, str]]:
        return [self.host.env, self.container.env if self.container else {}, self.env]

    def transport(self) -> list[str]:
        """What runs on this machine."""
        return self.host.shell(self.container.for_pyxis() if self.container and self._by_pyxis else ())

    def input(self) -> bytes:
        """What that is sent: a line for the host's shell and, if there is one, a line for the container's."""
        *outer, inner = self._layers(shown=False)
        last = [*inner, f"export {TETHERED}=1", tether.keeping(self.argv, self.grace)]
        return b"".join(map(tether.as_line, [*outer, last]))

    def describe(self) -> str:
        """The same for people: each shell's statements are indented under it, and secrets are given by name."""
        *outer, inner = self._layers(shown=True)
        lines = [] if self.host.via == "local" else [shlex.join(self.transport())]
        for depth, layer in enumerate([*outer, [*inner, shlex.join(self.argv)]], start=len(lines)):
            lines += ["    " * depth + statement for statement in layer]
        return variables.hiding(self.environments)("\n".join(lines))

    @property
    def _by_pyxis(self) -> bool:
        return self.container is not None and self.container.is_by_pyxis(self.host)

    def _layers(self, *, shown: bool) -> list[list[str]]:
        container, host_env = self.container, self.host.env
        folder = self.cwd and shlex.quote(self.cwd)
        move = [f"cd -- {folder} 2>/dev/null || {{ printf 'There is no folder %s\\n' {folder} >&2; exit 1; }}"]
        own = [*move * bool(folder), *variables.exports(self.env, shown=shown)]
        on_host = variables.exports(host_env, shown=shown, extending=True)
        if not container:
            return [[*on_host, *own]]
        # The host's search paths mean nothing in an image.
        carried = {name: value for name, value in host_env.items() if not name.endswith("PATH")}
        inside = [*variables.exports(carried | dict(container.env), shown=shown, extending=True), *own]
        if self._by_pyxis:
            return [inside]
        entering = container.starting(self.container_flags, tether.SHELL) if self.container_flags else None
        return [[*on_host, *(entering or container.entering())], inside]
