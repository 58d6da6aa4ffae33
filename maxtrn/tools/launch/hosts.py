"""The machines of a job, and the command that reaches each."""

import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from maxtrn.errors import InputError
from maxtrn.hardware.ranks import expand_hosts
from maxtrn.hardware.tether import SHELL

# The user's own options come first, and so win. A host that stops answering is given up after a minute.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=accept-new",
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "LogLevel=ERROR",
)
_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<v6>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?")


@dataclasses.dataclass(frozen=True)
class Host:
    """`address` is how the other hosts reach it, if not by `name`. `env` is exported before each command."""

    name: str
    via: Literal["local", "ssh", "srun"] = "ssh"
    port: int | None = None
    user: str | None = None
    key: str | None = None
    options: tuple[str, ...] = ()  # Each as `ssh -o` takes it.
    address: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False, repr=False)

    def __str__(self) -> str:
        return f"{_bracketed(self.name)}:{self.port}" if self.port else self.name

    @property
    def peer_address(self) -> str:
        return self.address or self.name

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|127(\.\d+){3}|::1", self.peer_address))

    def endpoint(self, port: int) -> str:
        return f"{_bracketed(self.peer_address)}:{port}"

    def shell(self, srun_flags: Sequence[str] = ()) -> list[str]:
        """The command that starts `tether.SHELL` there."""
        if self.via == "local":
            return list(SHELL)
        if self.via == "srun":
            one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={self.name}"]
            sharing = ["--overlap", "--mpi=none", "--export=ALL", "--quiet"]
            # A site's default, or one inherited from `srun --pty`, could bind the whole rank to one core.
            return ["srun", *one_task, *sharing, "--cpu-bind=none", *srun_flags, *SHELL]
        given = {"-p": self.port, "-l": self.user, "-i": self.key}
        flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
        options = [f"-o{option}" for option in (*self.options, *_SSH_OPTIONS)]
        return ["ssh", "-T", *flags, *options, self.name, f"exec {shlex.join(SHELL)}"]


LOCAL = Host("localhost", via="local", address="127.0.0.1")


def _bracketed(name: str) -> str:
    return f"[{name}]" if ":" in name else name


def parse_host(text: str, **shared: Any) -> Host:
    """`[USER@]NAME[:PORT]`. `shared` gives the `Host` fields that the text does not."""
    found = _HOST.fullmatch(f"[{text}]" if text.count(":") > 1 and "[" not in text else text)
    if not found or not 0 < int(found["port"] or 22) < 2**16:
        raise InputError(f"{text[:80]!r} is not a host. Write NAME, USER@NAME:PORT, or a range such as node[1-4].")
    own: dict[str, Any] = {"user": found["user"], "port": found["port"] and int(found["port"])}
    return Host(found["name"] or found["v6"], **shared | {key: value for key, value in own.items() if value})


def parse_hosts(text: str, **shared: Any) -> list[Host]:
    """Hosts apart by commas, spaces or lines, with ranges such as `node[1-4]`. MPI's `slots=N` is passed over."""
    names = expand_hosts(re.sub(r"#.*|\b(max[-_])?slots *= *\d+", "", text))
    if not names:
        raise InputError("The list of hosts is empty. Name at least one.")
    return [parse_host(name, **shared) for name in dict.fromkeys(names)]
