"""Writes and submits Slurm batch scripts, and lists the nodes of an allocation."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.hardware import ranks
from maxtrn.tools.launch import scheduler_commands
from maxtrn.tools.launch.hosts import Host

_IF_MISSING = "Run this on the cluster's login node, or add --dry-run to see the script."
_MAX_WARNING_SECONDS = 65535  # The limit of sbatch's --signal.
_REQUEUE_SECONDS = 60  # Left after the ranks' grace, so that a job whose save overruns it is still requeued.
_SCRIPT_COMMENT = (
    "# In the allocation, this starts each rank with srun and watches it. On SIGUSR1 they save, and it requeues."
)


def job_id() -> str | None:
    """Returns the number of the allocation that this process is in, if it is in one."""
    return os.environ.get("SLURM_JOB_ID")


def allocated_hosts() -> list[Host]:
    """Returns the allocation's nodes, each of which is reached by its own `srun`. Outside an allocation, none."""
    if not job_id():
        return []
    names = ranks.expand_hosts(os.environ.get("SLURM_JOB_NODELIST", ""))
    return with_coordinator_address([Host(name, via="srun") for name in names])


def with_coordinator_address(hosts: Sequence[Host]) -> list[Host]:
    """Looks up the address of the first host, which coordinates. A node's name need not be a host name."""
    if not hosts:
        return []
    name = hosts[0].name
    return [Host(name, via="srun", address=ranks.slurm_address(name)), *hosts[1:]]


def parse_time_limit(limit: str) -> float:
    """Returns the seconds of a time limit in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if limit.upper() in ("INFINITE", "UNLIMITED"):
        return math.inf
    match = re.fullmatch(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})", limit)
    if not match:
        raise InputError(f"--time {limit} is not a time limit. Write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    parts = [int(part) for part in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match["days"] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or math.inf  # To Slurm, 0 means no limit.


def warning_seconds(limit: str | None, grace: float, save_seconds: int) -> int:
    """Returns how long before the time `limit` a job is to be told to save, which takes it `save_seconds`.

    The warning comes in the last quarter of the time, or with a short limit it would come before the first step. A
    large save moves it forward, as far as the middle.
    """
    seconds = parse_time_limit(limit or "0")
    needed = min(save_seconds + _REQUEUE_SECONDS, seconds / 2) if save_seconds else 0
    return max(1, int(min(grace + _REQUEUE_SECONDS, max(seconds / 4, needed), _MAX_WARNING_SECONDS)))


def seconds_after_preemption(partition: str | None) -> int | None:
    """Returns the time to save that a job in `partition`, or in the default one, is sure of if it is preempted.

    That is the partition's `GraceTime` and then the cluster's `KillWait`. It is None where no job is ended so.
    """
    try:
        config = scheduler_commands.call(["scontrol", "show", "config"], "", "")
        listed = scheduler_commands.call(["scontrol", "--oneliner", "show", "partition"], "", "")
    except InputError:
        return None
    kill_wait = re.search(r"^KillWait *= *(\d+)", config, re.MULTILINE)
    seconds = []
    for line in listed.splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        is_ours = fields.get("PartitionName") in partition.split(",") if partition else fields.get("Default") == "YES"
        if kill_wait and is_ours and re.search("REQUEUE|CANCEL", fields.get("PreemptMode", "")):
            seconds.append(int(fields.get("GraceTime", 0)) + int(kill_wait[1]))
    return min(seconds, default=None)


def batch_script(
    argv: Sequence[str], options: Mapping[str, object], extra_flags: Sequence[str], logs: Path, warning: int
) -> str:
    """Returns a batch script that runs `argv`, and is sent SIGUSR1 in time to save before its limit.

    Args:
        argv: The command.
        options: sbatch's options by name. None and False are left out, and True is a flag with no value.
        extra_flags: The user's own flags, as in "--reservation=mine".
        logs: The folder for the job's output.
        warning: How many seconds before the limit the signal comes.
    """
    if "\\" in str(logs):
        raise InputError(f"Slurm cannot write to {logs}, as it has a backslash. Give --log_dir another folder.")
    required = {
        "ntasks-per-node": 1,
        "chdir": Path.cwd(),
        "output": f"{str(logs).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "export": "ALL",
        "requeue": True,
        "signal": f"B:USR1@{warning}",
    }
    flags = []
    for name, value in {**options, **required}.items():
        if value is True:
            flags.append(f"--{name}")
        elif value not in (None, False):
            flags.append(f"--{name}={value}")
    directives = [f"#SBATCH {_quote_directive(flag)}" for flag in [*flags, *extra_flags]]
    command = " ".join(map(_quote_argument, argv))
    return "\n".join(["#!/bin/bash", *directives, "", _SCRIPT_COMMENT, f"exec {command}", ""])


def _quote_directive(flag: str) -> str:
    """Quotes a flag by sbatch's own rules: nothing expands, `#` starts a comment, and a backslash escapes anything."""
    name, equals, value = flag.partition("=")
    if not re.fullmatch(r"--?\w[\w:-]*", name) or re.search(r"[\n\r]", value):
        raise InputError(f"{flag!r} cannot be a line of a batch script. Write --FLAG or --FLAG=VALUE, on one line.")
    if re.search(r"""[\s"'\\#]""", value):
        escaped = re.sub(r'["\\]', r"\\\g<0>", value)
        value = f'"{escaped}"'
    return name + equals + value


def _quote_argument(text: str) -> str:
    """Quotes `text` for bash on one line, since sbatch refuses DOS line ends and reads some comments anywhere."""
    if text.isprintable():
        return shlex.quote(text)
    unescaped = {byte: chr(byte) for byte in range(32, 127) if chr(byte) not in "'\\"}
    return "$'" + "".join(unescaped.get(byte, f"\\x{byte:02x}") for byte in os.fsencode(text)) + "'"


def check_installed() -> None:
    scheduler_commands.find("srun" if job_id() else "sbatch", _IF_MISSING)


def submit(script: str, env: Mapping[str, str]) -> str:
    """Submits a batch script, which is to have the variables `env`, and returns the new job's number."""
    output = scheduler_commands.call(["sbatch", "--parsable"], script, _IF_MISSING, env)
    number, _, _cluster = output.splitlines()[-1].partition(";")
    return number


def requeue() -> None:
    """Puts the job that this process is in back in the queue."""
    scheduler_commands.call(["scontrol", "requeue", job_id() or ""], "", "Submit the job again to go on.")
