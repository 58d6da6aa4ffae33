"""A process's place in its job: its rank, its peers and its devices, read from the environment before JAX loads."""

import contextlib
import itertools
import math
import re
import subprocess
from collections.abc import Mapping

from maxtrn.errors import InputError
from maxtrn.hardware import host

Variables = Mapping[str, str]  # Environment variables.

JOINING = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")  # What a process needs to join a job.
# A coordinator's port. These are below the system's ephemeral ports, and even because Neuron takes the next one up.
PORTS = range(20000, 30000, 2)
# Set when one of our launchers started this process. That launcher listens to it, and all the job's hosts are up.
TETHERED = "MAXTRN_TETHERED"
_LOCAL_RANK = "MAXTRN_LOCAL_RANK"
_LOCAL_PROCESSES = "MAXTRN_LOCAL_PROCESSES"
MAX_RANKS = 100_000  # Of a job, and so also its most hosts. An Indexed Job of Kubernetes has the same limit.
_MAX_NAME_CHARACTERS = 300  # DNS allows 253, and a user and a port may come with those.


def variables(address: str, count: int, rank: int, local_rank: int = 0, local_count: int = 1) -> dict[str, str]:
    """Return the variables that tell a process its place in a job.

    Args:
        address: the coordinator's `host:port`.
        count: the number of processes in the job.
        rank: this process's index among them.
        local_rank: its index among the processes of its own host.
        local_count: the number of processes on that host.
    """
    if count == 1:
        return {"JAX_NUM_PROCESSES": "1"}
    place = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": str(rank)}
    if local_count > 1:
        place |= {_LOCAL_RANK: str(local_rank), _LOCAL_PROCESSES: str(local_count)}
    return place


def count(environ: Variables) -> int:
    """Return the number of processes in this job.

    Under Slurm, only the tasks of an `srun` step count. A batch script is not a step, and an interactive shell under
    `srun --pty` has no peers.
    """
    slurm_tasks = "" if "SLURM_PTY_PORT" in environ else environ.get("SLURM_STEP_NUM_TASKS", "")
    text = environ.get("JAX_NUM_PROCESSES") or slurm_tasks
    return max(1, int(text)) if text.isdecimal() else 1


def from_slurm(environ: Variables) -> dict[str, str]:
    """Return the `variables` for a task of `srun`. A coordinator that the user has named is kept."""
    if environ.get("JAX_NUM_PROCESSES") or count(environ) == 1:
        return {}
    try:
        # Every task computes the same port, and other steps on the same host are likely to get another.
        port = PORTS[(int(environ["SLURM_JOB_ID"]) * 61 + int(environ["SLURM_STEP_ID"])) % len(PORTS)]
        first_node = expand_hosts(environ["SLURM_STEP_NODELIST"])[0]
        local_count = _tasks_by_node(environ["SLURM_STEP_TASKS_PER_NODE"])[int(environ["SLURM_NODEID"])]
        rank = int(environ["SLURM_PROCID"])
        local_rank = int(environ["SLURM_LOCALID"])
    except KeyError as error:
        raise InputError(f"This is one of several Slurm tasks, but {error.args[0]} is not set. Pass it on.") from None
    address = environ.get("JAX_COORDINATOR_ADDRESS") or f"{slurm_address(first_node)}:{port}"
    return variables(address, count(environ), rank, local_rank, local_count)


def _tasks_by_node(text: str) -> list[int]:
    """Expand Slurm's notation, so that `2(x3),1` gives `[2, 2, 2, 1]`."""
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(tasks)] * int(nodes or 1)
    return counts


def slurm_address(node: str) -> str:
    """Ask Slurm for a node's address, since its name need not resolve. Without `scontrol`, return the name."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        if address := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return address[1]
    return node


def share(devices: int, environ: Variables) -> range | None:
    """Return the indices of this process's part of its host's `devices`, or None if it has the host to itself."""
    local_rank = int(environ.get(_LOCAL_RANK) or 0)
    local_count = int(environ.get(_LOCAL_PROCESSES) or 1)
    if local_count < 2:
        return None
    if devices % local_count:
        raise InputError(
            f"{local_count} processes cannot share a host's {devices} devices evenly. Start one, or one for each."
        )
    per_process = devices // local_count
    return range(local_rank * per_process, (local_rank + 1) * per_process)


def is_on_one_host(environ: Variables) -> bool:
    """Return whether all the processes of this job are on this host."""
    return int(environ.get(_LOCAL_PROCESSES) or 1) >= count(environ)


def own_gpus(environ: Variables) -> list[int] | None:
    """Return which of the visible GPUs belong to this process. None means all, or that someone else assigns them."""
    accelerator = host.installed_accelerator()
    if not accelerator or accelerator.vendor == "neuron" or environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        return None
    if "JAX_LOCAL_DEVICE_IDS" in environ or "SLURM_GPUS_PER_TASK" in environ:
        return None
    listed = (
        environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    )
    if listed:
        gpus = len(listed.split(","))
        if gpus == 1:
            return None
    else:
        # AMD's device files do not give a count, so there each process takes one GPU.
        gpus = len(list(host.DEVICE_FOLDER.glob("nvidia[0-9]*"))) or int(environ.get(_LOCAL_PROCESSES) or 1)
    own = share(gpus, environ)
    return list(own) if own else None


def expand_hosts(text: str) -> list[str]:
    """Expand a list of hosts, so that `a[01-03,7],b` gives `a01`, `a02`, `a03`, `a7` and `b`.

    An IPv6 address in brackets is left as it is.
    """
    names: list[str] = []
    for match in re.finditer(r"(?:\[[^][]*+\]|[^,\s])++", text):
        pattern = match[0]
        if len(pattern) > 16 * MAX_RANKS:
            raise InputError(
                f"{pattern[:80]}... is far over the limit of {_MAX_NAME_CHARACTERS} characters for a host."
            )
        parts = re.split(r"\[(\d{1,18}(?:-\d{1,18})?(?:,\d{1,18}(?:-\d{1,18})?)*+)\]", pattern)
        # The odd parts are the ranges, and the even ones are the text between them.
        length = sum(map(len, parts[::2])) + len(parts[1::2])
        if length > _MAX_NAME_CHARACTERS:
            raise InputError(f"{pattern[:80]}... is over {_MAX_NAME_CHARACTERS} characters, the limit for a host.")
        spans = [_spans(part) for part in parts[1::2]]
        if len(names) + math.prod(sum(len(span) for span, _ in choice) for choice in spans) > MAX_RANKS:
            raise InputError(f"With {pattern[:80]} there are over {MAX_RANKS:,} hosts, which is the limit. Name fewer.")
        choices = [[part] for part in parts]
        choices[1::2] = [[str(number).zfill(digits) for span, digits in choice for number in span] for choice in spans]
        names += map("".join, itertools.product(*choices))
    return names


def _spans(ranges: str) -> list[tuple[range, int]]:
    """Parse `01-03,7` into each range, and the digits that its numbers are padded to."""
    spans = []
    for part in ranges.split(","):
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span:
            raise InputError(f"The range of hosts [{part}] runs backwards. Put the smaller number first.")
        spans.append((span, len(first)))
    return spans
