"""Defines the flags of `maxtrn launch`."""

from argparse import ArgumentParser

from maxtrn.cli.arguments import MAX_SECONDS, between
from maxtrn.hardware.chips import MACHINES
from maxtrn.hardware.deadlines import DEFAULTS
from maxtrn.hardware.ranks import MAX_RANKS
from maxtrn.tools.launch.containers import RUNTIMES

# The greatest value of each count.
_LIMITS = {
    **dict.fromkeys(("--nodes", "--min-nodes"), MAX_RANKS),
    **dict.fromkeys(("--processes", "--restart-processes", "--neuron", "--efa", "--gpus"), 1024),
    "--restarts": 100_000,
    "--cpus": 65_533,  # Slurm's own limit.
    "--port": 65_534,  # Neuron also uses the port after the coordinator's.
}


def add_launchers(parser: ArgumentParser) -> None:
    """Adds a subcommand, with its flags, for each launcher."""
    parser.usage = "maxtrn launch {local,ssh,slurm,k8s} [flags] -- VERB ..."
    parser.set_defaults(command=[])  # This tells `parse_arguments` that another verb follows `--`.
    launchers = parser.add_subparsers(dest="launcher", required=True, metavar="LAUNCHER", prog="maxtrn launch")
    for name, add_own_flags, purpose in (
        ("local", _add_local, "Start processes on this machine, and watch them."),
        ("ssh", _add_ssh, "Start processes on hosts over SSH, and watch them."),
        ("slurm", _add_slurm, "Submit a batch job or, inside an allocation, start processes with srun and watch them."),
        ("k8s", _add_kubernetes, "Create an Indexed Job and its headless Service."),
    ):
        usage = f"maxtrn launch {name} [flags] -- VERB ..."
        launcher = launchers.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
        add_own_flags(launcher)
        if name != "k8s":
            _add_supervised(launcher)
        _add_common(launcher)


def _add_count(parser: ArgumentParser, *flags: str, help: str, default: int | None = None, minimum: int = 1) -> None:
    parser.add_argument(*flags, metavar="N", type=between(minimum, _LIMITS[flags[0]]), default=default, help=help)


def _add_repeatable(parser: ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, metavar=metavar, action="append", default=[], help=help)


def _add_common(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print what would run, and start nothing")
    _add_count(parser, "--restarts", minimum=0, default=0, help="how often to start again after a failure; default: 0")
    defaults = ", ".join(f"{phase}={seconds}" for phase, seconds in DEFAULTS.items())
    _add_repeatable(
        parser, "--deadline", "PHASE=SECONDS", f"end a rank that takes longer; 0 is no limit. Default: {defaults}"
    )
    add(
        "--grace",
        metavar="SECONDS",
        type=between(1, MAX_SECONDS, float),
        default=600,
        help="to save after a signal; default: 600",
    )
    _add_repeatable(parser, "--env", "NAME[=VALUE]", "a variable for every rank; with no value, the one it has here")
    _add_repeatable(parser, "--secret", "NAME", "the same, for one whose value must never be shown")
    add("--python", metavar="PATH", help="the ranks' Python; default: this one, or python3 in an image")
    add("--workdir", metavar="DIR", help="the ranks' working directory; default: this one, or on k8s the image's")
    _add_count(parser, "--port", help="the coordinator's port, and for Neuron the next; default: one of 20000 to 29999")
    add(
        "--hardware",
        metavar="NAME",
        help=f"the nodes' kind, to check the job for; default: one that other flags name. cpu, {', '.join(MACHINES)}",
    )
    add("--no-check", action="store_true", help="do not check the config, its files, its mesh or its memory first")


def _add_supervised(parser: ArgumentParser) -> None:
    """Adds the flags of the launchers that start and watch the ranks themselves."""
    add = parser.add_argument
    _add_count(parser, "--processes", default=1, help="ranks on each host, which share out its devices; default: 1")
    add("--log_dir", "--log-dir", metavar="DIR", help="for each rank's log; default: a new one in runs/launches")
    add("--log_file", "--log-file", metavar="FILE", help="for all the ranks' lines, merged")
    add("--image", help="run each rank in a container of this image")
    add("--runtime", choices=RUNTIMES, help="default: docker, or on Slurm enroot, through Pyxis")
    _add_repeatable(parser, "--mount", "HOST[:INSIDE[:ro]]", "a folder to mount, besides the working directory")
    _add_repeatable(parser, "--container-option", "FLAG", "as in --container-option=--user=1000")


def _add_elastic(parser: ArgumentParser) -> None:
    """Adds the flags that let a job go on with the hosts that are left."""
    _add_count(parser, "--min-nodes", help="go on without hosts that do not answer, if this many do")
    parser.add_argument(
        "--patience",
        metavar="SECONDS",
        type=between(0, MAX_SECONDS, float),
        default=60,
        help="how long a restart waits for hosts",
    )


def _add_local(parser: ArgumentParser) -> None:
    _add_count(parser, "--restart-processes", help="how many processes a restart has, if not the same")


def _add_ssh(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--hosts", metavar="LIST", help="as in a,me@b:2222,node[1-4]")
    add("--cluster_file", "--cluster-file", "--hostfile", metavar="FILE", help="a list of hosts, or a CVS cluster file")
    _add_count(parser, "--nodes", help="use the first N hosts that answer, and keep the rest as spares")
    _add_elastic(parser)
    add("--coordinator", metavar="ADDRESS", help="how the other hosts reach the first, if not by its name")
    add("--user", help="the user on hosts that name none")
    add("--key", metavar="FILE", help="the private key")
    _add_repeatable(parser, "--ssh-option", "NAME=VALUE", "as ssh -o takes it")


def _add_slurm(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_count(parser, "--nodes", help="default: 1, or all of an allocation")
    _add_elastic(parser)
    add("--name", "--job-name", default="maxtrn", help="the job's name")
    for flag in ("--partition", "--account", "--qos", "--constraint", "--gres", "--gpus-per-node", "--mem"):
        add(flag, help="as sbatch takes it")
    add("--time", metavar="LIMIT", help="as sbatch takes it; shortly before, the job saves and is requeued")
    _add_count(parser, "--cpus", "--cpus-per-task", help="for each node; default: the whole node")
    _add_repeatable(parser, "--sbatch", "FLAG", "any other flag, as in --sbatch=--reservation=mine")


def _add_kubernetes(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", required=True, help="an image that has maxtrn installed")
    _add_count(parser, "--nodes", default=1, help="pods, each of which is one process; default: 1")
    add("--name", default="maxtrn", help="the name of the Job and its Service; default: maxtrn")
    for flag, devices in (("--neuron", "Trainium chips"), ("--efa", "EFA devices"), ("--gpus", "NVIDIA GPUs")):
        _add_count(parser, flag, minimum=0, help=f"{devices} for each pod")
    _add_repeatable(parser, "--resource", "NAME=AMOUNT", "any other resource, as in amd.com/gpu=8 or memory=900Gi")
    _add_repeatable(parser, "--volume", "SOURCE:INSIDE[:ro]", "a PersistentVolumeClaim's name, or a path of the node")
    _add_repeatable(parser, "--node-selector", "LABEL=VALUE", "a label that the nodes must have")
    add("--secret-name", default="maxtrn", help="the Secret that holds each --secret; default: maxtrn")
    for flag in ("--namespace", "--context", "--service-account"):
        add(flag, help="as Kubernetes names it")
