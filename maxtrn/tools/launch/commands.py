"""Describes one command on one host, and builds the shell scripts that run it there, bare or in a container."""

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.hardware import tether
from maxtrn.hardware.ranks import TETHERED
from maxtrn.redaction import redact_log, variable_redactor
from maxtrn.tools.launch import keys, variables
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import LOCAL, Host


@dataclasses.dataclass(frozen=True)
class Command:
    """A program to run on a host, with empty standard input.

    The command line that reaches the host is only a shell. The command itself is sent on that shell's standard input,
    so no secret shows in a list of processes.

    Attributes:
        argv: The program and its arguments, which no shell expands. For a pipeline or a glob, use `sh -c`.
        host: Where it runs.
        env: Its variables, besides those of the host and the container.
        cwd: Its working directory.
        container: The container that it runs in, if any.
        log: A file on this machine, to which its standard output and error are appended.
        grace: The seconds between SIGTERM and SIGKILL, if it has to be ended.
        raw_stdout: A file that takes its standard output as bytes, which then goes nowhere else.
        container_flags: If given, a new container is started with these flags, in place of entering the named one.

    Example:
        [result] = running.run([Command(["uname", "-r"], Host("node1"))], timeout=60)
        print(result.stdout)
    """

    argv: Sequence[str]
    host: Host = LOCAL
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    cwd: str | None = None
    container: Container | None = None
    log: Path | None = None
    grace: float = 10
    raw_stdout: Path | None = None
    container_flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if any("\0" in text for text in (*self.argv, *self.env.values(), self.cwd or "")):
            raise InputError("A command, its variables and its folder cannot hold a NUL character. Remove it.")

    @property
    def environments(self) -> list[Mapping[str, str]]:
        """The variables of the host, the container and the command."""
        return [self.host.env, self.container.env if self.container else {}, self.env]

    def shell_argv(self) -> list[str]:
        """Returns the local command that opens the shell."""
        if self.container and self.container.uses_pyxis(self.host):
            return self.host.shell_argv(self.container.pyxis_flags())
        return self.host.shell_argv()

    def shell_environment(self) -> dict[str, str] | None:
        """Returns the variables of that local command, or None for this process's own.

        `srun` copies all of its own to the node, so it gets no service's keys. Those in `env` still arrive.
        """
        return keys.only_for((), os.environ) if self.host.via == "srun" else None

    def shell_input(self) -> bytes:
        """Returns what that shell is sent: a line for the host's shell, and one for any container's."""
        scripts = self._scripts(for_display=False)
        scripts[-1] += [f"export {TETHERED}=1", tether.keeping(self.argv, self.grace)]
        return b"".join(map(tether.as_line, scripts))

    def describe(self) -> str:
        """Returns what would run, for people to read. Each shell's statements are indented, and secrets are hidden."""
        scripts = self._scripts(for_display=True)
        scripts[-1].append(shlex.join(self.argv))
        if self.host.via != "local":
            scripts.insert(0, [shlex.join(self.shell_argv())])
        lines = []
        for depth, script in enumerate(scripts):
            lines += ["    " * depth + statement for statement in script]
        hide_secrets = variable_redactor(self.environments)
        return redact_log(hide_secrets("\n".join(lines)), keys=())

    def _scripts(self, *, for_display: bool) -> list[list[str]]:
        """Returns the statements that prepare each shell, the outermost first."""
        own = variables.exports(self.env, for_display=for_display)
        if self.cwd:
            folder = shlex.quote(self.cwd)
            complaint = f"printf 'There is no folder %s\\n' {folder} >&2"
            own.insert(0, f"cd -- {folder} 2>/dev/null || {{ {complaint}; exit 1; }}")
        on_host = variables.exports(self.host.env, for_display=for_display, expand_self=True)
        container = self.container
        if not container:
            return [on_host + own]

        # The host's search paths mean nothing in an image.
        inherited = {name: value for name, value in self.host.env.items() if not name.endswith("PATH")}
        inside = variables.exports({**inherited, **container.env}, for_display=for_display, expand_self=True) + own
        if container.uses_pyxis(self.host):
            return [inside]
        if self.container_flags:
            return [on_host + container.start_script(self.container_flags, tether.SHELL), inside]
        return [on_host + container.entering(), inside]
