"""Describes the machines of a job, and builds the command that opens a shell on each."""

import dataclasses
import ipaddress
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, Unpack

from maxtrn.errors import InputError
from maxtrn.hardware.ranks import MAX_RANKS, expand_hosts
from maxtrn.hardware.tether import SHELL
from maxtrn.redaction import redact_log

# ssh takes the first value of an option, so the user's own go before these. A silent host is given up after a minute.
# Whether to trust a host's key is left to ssh and the user's config.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "LogLevel=ERROR",
)
_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<v6>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?")
_COMMENTS_AND_SLOTS = re.compile(r"#.*|\b(max[-_])?slots *= *\d+")
_LINE = re.compile(r"^[^\S\n]*+[^#\s].*", re.MULTILINE)  # One that is neither blank nor a comment.
_HEADING = re.compile(r"(host|node|server|machine|worker)?[-_]?(name|ip|addr(ess)?|id)?(e?s)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Host:
    """A machine, and how to run a command on it.

    Attributes:
        name: Its host name, SSH alias or Slurm node name.
        via: How a command gets there.
        port: The port of its SSH server.
        user: The SSH user.
        key: The path of the SSH private key.
        options: More SSH options, each as `ssh -o` takes it.
        address: How the other hosts reach it, if not by `name`.
        env: Variables that are exported before each command.
    """

    name: str
    via: Literal["local", "ssh", "srun"] = "ssh"
    port: int | None = None
    user: str | None = None
    key: str | None = None
    options: tuple[str, ...] = ()
    address: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False, repr=False)

    def __str__(self) -> str:
        return _with_port(self.name, self.port) if self.port else self.name

    @property
    def peer_address(self) -> str:
        """The address at which the other hosts reach this one."""
        return self.address or self.name

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|127(\.\d+){3}|::1", self.peer_address))

    def endpoint(self, port: int) -> str:
        """Returns the `ADDRESS:PORT` at which the other hosts reach a server on this one."""
        return _with_port(self.peer_address, port)

    def shell_argv(self, srun_flags: Sequence[str] = ()) -> list[str]:
        """Returns the local command that starts `tether.SHELL` on this host."""
        if self.via == "local":
            return list(SHELL)
        if self.via == "srun":
            one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={self.name}"]
            sharing = ["--overlap", "--mpi=none", "--export=ALL", "--quiet"]
            # A site's default, or one inherited from `srun --pty`, could bind the whole rank to one core.
            return ["srun", *one_task, *sharing, "--cpu-bind=none", *srun_flags, *SHELL]
        argv = ["ssh", "-T"]
        for flag, value in (("-p", self.port), ("-l", self.user), ("-i", self.key)):
            if value:
                argv += [flag, str(value)]
        argv += [f"-o{option}" for option in (*self.options, *_SSH_OPTIONS)]
        return [*argv, self.name, f"exec {shlex.join(SHELL)}"]


LOCAL = Host("localhost", via="local", address="127.0.0.1")


class HostSettings(TypedDict, total=False):
    """The fields of a `Host` that flags or a cluster file may give."""

    user: str | None
    key: str | None
    options: tuple[str, ...]
    address: str | None
    env: Mapping[str, str]


def _with_port(name: str, port: int) -> str:
    is_ipv6 = ":" in name
    return f"[{name}]:{port}" if is_ipv6 else f"{name}:{port}"


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def parse_host(text: str, **settings: Unpack[HostSettings]) -> Host:
    """Parses `[USER@]NAME[:PORT]`. A user in the text overrides the one in `settings`."""
    is_bare_ipv6 = text.count(":") > 1 and "[" not in text
    match = _HOST.fullmatch(f"[{text}]" if is_bare_ipv6 else text)
    is_host = match and (_is_address(match["v6"]) if match["v6"] else not match["name"].isdecimal())
    if not (match and is_host and 0 < int(match["port"] or 22) < 2**16):
        raise InputError(f"{text[:80]!r} is not a host. Write NAME, USER@NAME:PORT, or a range such as node[1-4].")
    if match["user"]:
        settings["user"] = match["user"]
    port = int(match["port"]) if match["port"] else None
    return Host(match["name"] or match["v6"], port=port, **settings)


def parse_hosts(text: str, **settings: Unpack[HostSettings]) -> list[Host]:
    """Parses hosts that are separated by commas, spaces or lines, and may hold ranges such as `node[1-4]`.

    Comments, repeated hosts and MPI's `slots=N` are ignored.
    """
    names = expand_hosts(_COMMENTS_AND_SLOTS.sub("", text))
    if not names:
        raise InputError("The list of hosts is empty. Name at least one.")
    return [parse_host(name, **settings) for name in dict.fromkeys(names)]


def parse_host_file(text: str, **settings: Unpack[HostSettings]) -> list[Host]:
    """Parses a file of hosts, and refuses one that says more about each, as /etc/hosts or a table does.

    Read as a list, such a file would give each machine several ranks, and its headings some too.
    """
    rows = []  # Each line that names hosts, and those hosts.
    count = 0
    for line in _LINE.finditer(text):
        try:
            hosts = parse_hosts(line[0], **settings)
        except InputError as error:
            raise InputError(f"{_quote_line(text, line)}: {error}") from None
        rows.append((line, hosts))
        count += len(hosts)
        if count > MAX_RANKS:
            raise InputError(f"It names over {MAX_RANKS:,} hosts, which is the limit. Name fewer.")
    if not rows:
        raise InputError("The list of hosts is empty. Name at least one.")

    # A range is one column, whatever commas it has.
    entries = [re.sub(r"\[[^][]*\]", "[]", _COMMENTS_AND_SLOTS.sub("", line[0])).strip() for line, _ in rows]
    columns = [len(re.findall(r"[^,\s]+", entry)) for entry in entries]
    is_table = len(rows) > 1 and min(columns) == max(columns) > 1
    for index, (line, hosts) in enumerate(rows):
        bare_names = [host.name for host in hosts if not host.port]
        if index == 0 and count > 1 and any(map(_HEADING.fullmatch, bare_names)):
            problem = "looks like a heading. Remove it, and any other columns. Write a host of that name as NAME:22"
        elif columns[index] > 1 and len(set(map(_is_address, bare_names))) > 1:
            problem = "has an address and a name, as /etc/hosts does. Keep one of them, with one host on each line"
        elif is_table or (len(rows) > 1 and re.search(r"[^,\s]\s+[^,\s]", entries[index])):
            problem = "has several columns. Keep only the hosts, one on each line"
        else:
            continue
        raise InputError(f"{_quote_line(text, line)}, {problem}.")
    return list(dict.fromkeys(host for _, hosts in rows for host in hosts))


def _quote_line(text: str, line: re.Match[str]) -> str:
    number = text.count("\n", 0, line.start()) + 1
    return f"line {number:,}, {redact_log(line[0].strip()[:80])!r}"
