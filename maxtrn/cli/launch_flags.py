"""The flags of `maxtrn launch`."""

import argparse
from typing import Any

from maxtrn.cli.arguments import at_least
from maxtrn.hardware.deadlines import DEFAULTS
from maxtrn.tools.launch.containers import RUNTIMES

_LAUNCHERS = {
    "local": "Start processes on this machine, and watch them.",
    "ssh": "Start processes on hosts over SSH, and watch them.",
    "slurm": "Submit a batch job or, inside an allocation, start processes with srun and watch them.",
    "k8s": "Create an Indexed Job and its headless Service.",
}
_MANY: dict[str, Any] = {"action": "append", "default": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "maxtrn launch {local,ssh,slurm,k8s} [flags] -- VERB ..."
    parser.set_defaults(command=[])
    launchers = parser.add_subparsers(dest="launcher", required=True, metavar="LAUNCHER", prog="maxtrn launch")
    for name, purpose in _LAUNCHERS.items():
        usage = f"maxtrn launch {name} [flags] -- VERB ..."
        one = launchers.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
        {"local": _local, "ssh": _ssh, "slurm": _slurm, "k8s": _kubernetes}[name](one.add_argument)
        if name != "k8s":
            _watched(one.add_argument)
        _common(one.add_argument)


def _count(add: Any, *flags: str, help: str, default: int | None = None, least: int = 1) -> None:
    add(*flags, metavar="N", type=at_least(least), default=default, help=help)


def _common(add: Any) -> None:
    add("--dry-run", action="store_true", help="print what would run, and start nothing")
    _count(add, "--restarts", least=0, default=0, help="how often to start again after a failure; default: 0")
    phases = ", ".join(f"{name}={seconds}" for name, seconds in DEFAULTS.items())
    add("--deadline", metavar="PHASE=SECONDS", **_MANY, help=f"beyond it a rank has hung; 0 is none. Default: {phases}")
    add("--grace", metavar="SECONDS", type=at_least(1, float), default=600, help="to save after a signal; default: 600")
    add("--env", metavar="NAME[=VALUE]", **_MANY, help="a variable for every rank; with no value, the one it has here")
    add("--secret", metavar="NAME", **_MANY, help="the same, for one whose value must never be shown")
    add("--python", metavar="PATH", help="the ranks' Python; default: this one, or python3 in an image")
    add("--workdir", metavar="DIR", help="the ranks' working directory; default: this one, or on k8s the image's")
    _count(add, "--port", help="the coordinator's port, and for Neuron the next; default: one of 20000 to 29999")
    add("--no-check", action="store_true", help="do not read the config here first, as when only the ranks can")


def _watched(add: Any) -> None:
    _count(add, "--processes", default=1, help="on each host, sharing out its devices; default: 1")
    add("--log_dir", "--log-dir", metavar="DIR", help="for each rank's log; default: a new one in runs/launches")
    add("--log_file", "--log-file", metavar="FILE", help="for all the ranks' lines, merged")
    add("--image", help="run each rank in a container of this")
    add("--runtime", choices=RUNTIMES, help="default: docker, or on Slurm enroot, by Pyxis")
    add("--mount", metavar="HOST[:INSIDE[:ro]]", **_MANY, help="besides the working directory")
    add("--container-option", metavar="FLAG", **_MANY, help="as in --container-option=--user=1000")


def _local(add: Any) -> None:
    _count(add, "--restart-processes", help="how many processes a restart has, if not the same")


def _elastic(add: Any) -> None:
    _count(add, "--min-nodes", help="go on without hosts that do not answer, if this many do")
    add("--patience", metavar="SECONDS", type=at_least(0, float), default=60, help="a restart's wait for enough hosts")


def _ssh(add: Any) -> None:
    add("--hosts", metavar="LIST", help="as in a,me@b:2222,node[1-4]")
    add("--cluster_file", "--cluster-file", "--hostfile", metavar="FILE", help="a list of hosts, or a CVS cluster file")
    _count(add, "--nodes", help="use the first N that answer, and keep the rest as spares")
    _elastic(add)
    add("--coordinator", metavar="ADDRESS", help="how the other hosts reach the first, if not by its name")
    add("--user", help="for hosts that name none")
    add("--key", metavar="FILE", help="the private key")
    add("--ssh-option", metavar="NAME=VALUE", **_MANY, help="as ssh -o takes it")


def _slurm(add: Any) -> None:
    _count(add, "--nodes", help="default: 1, or all of an allocation")
    _elastic(add)
    add("--name", "--job-name", default="maxtrn", help="the job's name")
    for flag in ("partition", "account", "qos", "constraint", "gres", "gpus-per-node", "mem"):
        add(f"--{flag}", help="as sbatch takes it")
    add("--time", metavar="LIMIT", help="as sbatch takes it; shortly before, the job saves and is requeued")
    _count(add, "--cpus", "--cpus-per-task", help="for each node; default: the whole node")
    add("--sbatch", metavar="FLAG", **_MANY, help="any other, as in --sbatch=--reservation=mine")


def _kubernetes(add: Any) -> None:
    add("--image", required=True, help="one that has maxtrn installed")
    _count(add, "--nodes", default=1, help="pods, each one process; default: 1")
    add("--name", default="maxtrn", help="of the Job and its Service; default: maxtrn")
    for flag, what in (("neuron", "Trainium chips"), ("efa", "EFA devices"), ("gpus", "NVIDIA GPUs")):
        _count(add, f"--{flag}", least=0, help=f"{what} for each pod")
    add("--resource", metavar="NAME=AMOUNT", **_MANY, help="any other, as in amd.com/gpu=8 or memory=900Gi")
    add("--volume", metavar="SOURCE:INSIDE[:ro]", **_MANY, help="a PersistentVolumeClaim's name, or a path of the node")
    add("--node-selector", metavar="LABEL=VALUE", **_MANY, help="a label that the nodes must have")
    add("--secret-name", default="maxtrn", help="the Secret that holds each --secret; default: maxtrn")
    for flag in ("namespace", "context", "service-account"):
        add(f"--{flag}", help="as Kubernetes names it")
