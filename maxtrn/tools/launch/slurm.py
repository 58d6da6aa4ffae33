"""Slurm: the batch script, submitting it, and the nodes of an allocation."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.hardware import ranks
from maxtrn.tools.launch import scheduler_commands
from maxtrn.tools.launch.hosts import Host

_MISSING = "Run this on the cluster's login node, or add --dry-run to see the script."
_LONGEST_WARNING = 65535  # Seconds.
_REQUEUE_SECONDS = 60  # Left after the ranks' grace, so that a job whose save overruns it is still requeued.


def job_id() -> str | None:
    """Of the allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def allocated_hosts() -> list[Host]:
    """The allocation's nodes, each reached by a step of its own. Only the first has its address looked up."""
    names = ranks.expand_hosts(os.environ.get("SLURM_JOB_NODELIST", "")) if job_id() else []
    return with_address([Host(name, via="srun") for name in names])


def with_address(hosts: Sequence[Host]) -> list[Host]:
    """The first of `hosts` is the coordinator, and a node's name need not be a host name."""
    first = [Host(host.name, via="srun", address=ranks.slurm_address(host.name)) for host in hosts[:1]]
    return [*first, *hosts[1:]]


def seconds_of(limit: str) -> float:
    """A time limit in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if limit.upper() in ("INFINITE", "UNLIMITED"):
        return float("inf")
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        raise InputError(f"--time {limit} is not a time limit. Write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or float("inf")


def script(argv: Sequence[str], options: Mapping[str, object], extra: Sequence[str], logs: Path, grace: float) -> str:
    """A batch script that becomes `argv`. Of `options`, None is left out and True is a bare flag."""
    if "\\" in str(logs):
        raise InputError(f"Slurm cannot write to {logs}, as it has a backslash. Give --log_dir another folder.")
    # With a short limit, the warning would otherwise come before the first step.
    limit = seconds_of(str(options.get("time") or 0))
    warning = max(1, int(min(grace + _REQUEUE_SECONDS, limit / 4, _LONGEST_WARNING)))
    fixed = {
        "ntasks-per-node": 1,
        "chdir": Path.cwd(),
        "output": f"{str(logs).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "export": "ALL",
        "requeue": True,
        "signal": f"B:USR1@{warning}",
    }
    given = {name: value for name, value in {**options, **fixed}.items() if value not in (None, False)}
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
    directives = [f"#SBATCH {_directive(flag)}" for flag in [*flags, *extra]]
    about = (
        "# In the allocation, this starts each rank with srun and watches it. On SIGUSR1 they save, and it requeues."
    )
    return "\n".join(["#!/bin/bash", *directives, "", about, f"exec {' '.join(map(_word, argv))}", ""])


def _directive(flag: str) -> str:
    """sbatch has quoting of its own: no expansion, `#` for a comment, and a backslash before any character."""
    name, equals, value = flag.partition("=")
    if not re.fullmatch(r"--?\w[\w:-]*", name) or re.search(r"[\n\r]", value):
        raise InputError(f"{flag!r} cannot be a line of a batch script. Write --FLAG or --FLAG=VALUE, on one line.")
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return name + equals + (f'"{escaped}"' if re.search(r"""[\s"'\\#]""", value) else value)


def _word(text: str) -> str:
    """On one line, since sbatch refuses DOS line ends and reads some comments wherever they are."""
    if text.isprintable():
        return shlex.quote(text)
    plain = {byte: chr(byte) for byte in range(32, 127) if chr(byte) not in "'\\"}
    return "$'" + "".join(plain.get(byte, f"\\x{byte:02x}") for byte in os.fsencode(text)) + "'"


def check_installed() -> None:
    scheduler_commands.find("srun" if job_id() else "sbatch", _MISSING)


def submit(text: str) -> str:
    """The new job's number."""
    return scheduler_commands.call(["sbatch", "--parsable"], text, _MISSING).splitlines()[-1].partition(";")[0]


def requeue() -> None:
    scheduler_commands.call(["scontrol", "requeue", job_id() or ""], "", "Submit the job again to go on.")
