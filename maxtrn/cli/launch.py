"""`maxtrn launch`."""

import argparse
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from maxtrn.cli import launch_checks
from maxtrn.cli.launch_flags import add_arguments as add_arguments
from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError, listing
from maxtrn.hardware import deadlines, ranks
from maxtrn.logs import log
from maxtrn.storage.files import make_folder
from maxtrn.tools.launch import host_tasks, kubernetes, slurm, variables
from maxtrn.tools.launch.cluster_file import Cluster, read_cluster
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import LOCAL, Host, parse_host, parse_hosts
from maxtrn.tools.launch.jobs import Job
from maxtrn.tools.launch.supervisor import Ending, Output, supervise

Flags = argparse.Namespace
_RETRY_SECONDS = 5


def run(flags: Flags) -> int:
    if not flags.command:
        raise InputError(f"Say what to start, as in `maxtrn launch {flags.launcher} -- train configs/base.py`.")
    if flags.port and flags.port > 65534:
        raise InputError(f"--port {flags.port} is too high. Give one up to 65534.")
    if (count := ranks.count(os.environ)) > 1:
        raise InputError(
            f"This is one of {count} processes, and each would start all the ranks. Run it once, without srun."
        )
    return {"local": _local, "ssh": _ssh, "slurm": _slurm, "k8s": _kubernetes}[flags.launcher](flags)


def _variables(flags: Flags) -> dict[str, str]:
    """What every rank is given. A pod shares no disk with this machine, and has its keys from a Secret."""
    in_pods = flags.launcher == "k8s"
    found = variables.passed_on(os.environ)
    if in_pods:
        found = {name: value for name, value in found.items() if variables.TUNING.fullmatch(name) and "/" not in value}
    if any("=" in name for name in flags.secret):
        raise InputError("--secret takes a name only, to keep the value off command lines. Export it instead.")
    for setting in [*flags.env, *flags.secret]:
        name, equals, value = setting.partition("=")
        value = value if equals else os.environ.get(variables.check_name(name), "")
        value = variables.Secret(value) if name in flags.secret else value
        if equals and variables.is_secret(name, value):
            raise InputError(f"{name} looks like a secret, so its value cannot be an argument. Use --secret {name}.")
        if not (equals or name in os.environ or (in_pods and variables.is_secret(name, value))):
            raise InputError(f"{name} is not set here, so it cannot be passed on. Export it first.")
        found[variables.check_name(name)] = value
    chosen = [found.pop(deadlines.VARIABLE, os.environ.get(deadlines.VARIABLE, "")), *flags.deadline]
    limits = ",".join(text for text in chosen if text not in ("", "on")) or "on"
    deadlines.parse(limits)
    return found | ({deadlines.VARIABLE: limits} if flags.command[0] == "train" else {})


def _container(flags: Flags, given: Container | None) -> Container | None:
    """The flags, over any container of the cluster file."""
    if not (flags.image or given):
        if flags.runtime or flags.mount or flags.container_option:
            raise InputError("--runtime, --mount and --container-option are for a container. Name one with --image.")
        return None
    base = given or Container(flags.image, "enroot" if flags.launcher == "slurm" else "docker")
    return dataclasses.replace(
        base,
        image=flags.image or base.image,
        runtime=flags.runtime or base.runtime,
        name=None if base.lifetime == "per_run" else base.name,
        mounts=(*base.mounts, *(os.path.abspath(one) if one.startswith(".") else one for one in flags.mount)),
        options=(*base.options, *flags.container_option),
    )


def _job(flags: Flags, given: Container | None = None) -> Job:
    env, container = _variables(flags), _container(flags, given)
    cwd = os.path.abspath(flags.workdir or ".")
    if container:
        # Caches must outlast a container.
        env.setdefault("MAXTRN_CACHE", os.path.join(cwd, ".cache", "maxtrn"))
        caches = [os.path.join(cwd, env[name]) for name in ("MAXTRN_CACHE", "HF_HOME") if env.get(name)]
        needed = [cwd, *(cache for cache in caches if not Path(cache).is_relative_to(cwd))]
        container = dataclasses.replace(container, mounts=(*needed, *container.mounts))
    logs = Path(flags.log_dir or f"runs/launches/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}").expanduser()
    python = flags.python or ("python3" if container else sys.executable)
    job = Job(python, flags.command, env, cwd, logs.absolute(), flags.processes, container, flags.port, flags.grace)
    is_own = container and container.lifetime != "no_launch"
    launch_checks.check(flags, job, container.bindings if container and is_own else None)
    return job


def _watch(flags: Flags, commands_for: Callable[[int], Sequence[Command]]) -> Ending:
    merged = Path(flags.log_file).expanduser() if flags.log_file else None
    with contextlib.closing(Output(merged)) as output:
        return supervise(commands_for, flags.restarts, output)


def _status(ending: Ending) -> int:
    if ending.error:
        raise ending.error
    return EXIT_STOPPED if ending.stopped else 0


def _show(commands: Sequence[Command], prefix: str = "") -> int:
    for rank, command in enumerate(commands):
        for line in [f"# Rank {rank} on {command.host}", *command.describe().split("\n")]:
            print(prefix + line.removeprefix(prefix))
    return 0


def _answering(flags: Flags, job: Job, listed: Callable[[], Sequence[Host]], restart: int) -> list[Host]:
    """The hosts for one start. They are listed anew each time, so a restart takes in any that have come or gone."""
    began = time.monotonic()
    while True:
        hosts = listed()
        least = flags.min_nodes or flags.nodes or len(hosts)
        if least > len(hosts):
            raise InputError(f"{least} hosts are asked for, and there are {len(hosts)}. Add some, or ask for fewer.")
        unfit = job.unfit(hosts)
        reason = next(iter(unfit.values()), "") + f"\nNor can {listing([*unfit][1:])} be used." * (len(unfit) > 1)
        if len(hosts) - len(unfit) >= least:
            break
        if not restart:
            raise InputError(reason)
        if time.monotonic() - began >= flags.patience:
            raise MaxtrnError(f"{reason}\nToo few hosts are left to restart. --min-nodes allows fewer.")
        time.sleep(_RETRY_SECONDS)
    if unfit:
        log.warning(f"Going on without {listing(unfit)}. {reason}")
    return [host for host in hosts if host not in unfit][: flags.nodes]


def _local(flags: Flags) -> int:
    job = _job(flags)
    if flags.dry_run:
        return _show(job.commands([LOCAL]))
    if (job.container or flags.python or flags.workdir) and (unfit := job.unfit([LOCAL])):
        raise InputError(unfit[LOCAL])
    later = dataclasses.replace(job, processes=flags.restart_processes or job.processes)
    return _status(_watch(flags, lambda restart: (later if restart else job).commands([LOCAL])))


def _ssh(flags: Flags) -> int:
    if bool(flags.hosts) == bool(flags.cluster_file):
        raise InputError("Name the hosts with either --hosts a,b or --cluster_file FILE.")
    given = {"user": flags.user, "key": flags.key, "options": tuple(flags.ssh_option)}
    shared = {name: value for name, value in given.items() if value}

    def read() -> Cluster:
        if flags.hosts:
            return Cluster(tuple(parse_hosts(flags.hosts, **shared)))
        return read_cluster(flags.cluster_file, **shared)

    def listed() -> list[Host]:
        """--coordinator stays with its own host, should a restart have another first."""
        return [
            dataclasses.replace(host, address=address) if address and str(host) == str(cluster.hosts[0]) else host
            for host in read().hosts
        ]

    cluster, address = read(), flags.coordinator and parse_host(flags.coordinator).name
    job = _job(flags, cluster.container)
    # The file knows its hosts better than this shell does, and a flag outranks both.
    named = {setting.partition("=")[0] for setting in [*flags.env, *flags.secret]} | {deadlines.VARIABLE}
    theirs = {*cluster.hosts[0].env, *(job.container.env if job.container else ())} - named
    job = dataclasses.replace(job, env={name: value for name, value in job.env.items() if name not in theirs})
    if flags.dry_run:
        return _show(job.commands(listed()[: flags.nodes]))

    def commands_for(restart: int) -> list[Command]:
        if job.container and job.container.name:
            with contextlib.suppress(*[InputError] * bool(restart)):  # A host that is down is found next.
                host_tasks.NamedContainer(listed(), job.container).start()
        return job.commands(_answering(flags, job, listed, restart))

    return _status(_watch(flags, commands_for))


def _slurm(flags: Flags) -> int:
    if not flags.dry_run:
        slurm.check_installed()
    job = _job(flags)
    if not slurm.job_id():
        return _submit(flags, job)
    if flags.dry_run:
        return _show(job.commands(slurm.allocated_hosts()[: flags.nodes]))
    ending = _watch(
        flags, lambda restart: job.commands(slurm.with_address(_answering(flags, job, slurm.allocated_hosts, restart)))
    )
    if ending.warned and ending.stopped and ending.stepped:
        log.info(f"Requeueing job {slurm.job_id()}, which will go on from the last checkpoint.")
        slurm.requeue()
    elif ending.warned and ending.stopped:
        log.warning("The job is not requeued, since it took no step in its time. Raise --time.")
    return _status(ending)


def _submit(flags: Flags, job: Job) -> int:
    nodes = flags.nodes or flags.min_nodes or 1
    options = {
        "job-name": flags.name,
        "nodes": f"{flags.min_nodes}-{nodes}" if flags.min_nodes else nodes,
        "no-kill": bool(flags.min_nodes),
        "cpus-per-task": flags.cpus,
        "exclusive": not flags.cpus,
    }
    for name in ("partition", "account", "qos", "constraint", "gres", "gpus-per-node", "mem", "time"):
        options[name] = getattr(flags, name.replace("-", "_"))
    if not (flags.cpus or flags.mem or any(flag.startswith("--mem") for flag in flags.sbatch)):
        options["mem"] = "0"  # All of it. --exclusive alone gives only the site's default.
    own = [flag for flag in flags.given if flag != "--dry-run"] + [f"--log_dir={job.logs}"] * (not flags.log_dir)
    argv = [sys.executable, "-m", "maxtrn", "launch", *own, "--", *job.arguments]
    script = slurm.script(argv, options, flags.sbatch, job.logs, job.grace)
    if flags.dry_run:
        print(script)
        return _show(job.commands([Host(f"NODE{index}", via="srun") for index in range(nodes)]), prefix="# ")
    (make_folder(job.logs, "--log_dir") / "job.sbatch").write_bytes(os.fsencode(script))
    number = slurm.submit(script)
    log.info(f"Submitted job {number}. Its output will be in {job.logs}/slurm-{number}.log.")
    print(number)
    return 0


def _pairs(settings: Sequence[str], flag: str) -> dict[str, str]:
    if odd := [setting for setting in settings if not all(setting.partition("="))]:
        raise InputError(f"{flag} takes NAME=VALUE, not {odd[0]!r}.")
    return dict(setting.split("=", 1) for setting in settings)


def _kubernetes(flags: Flags) -> int:
    counts = {"aws.amazon.com/neuron": flags.neuron, kubernetes.EFA: flags.efa, "nvidia.com/gpu": flags.gpus}
    pods = kubernetes.Pods(
        name=flags.name,
        image=flags.image,
        count=flags.nodes,
        resources={name: str(count) for name, count in counts.items() if count} | _pairs(flags.resource, "--resource"),
        volumes=flags.volume,
        node_selector=_pairs(flags.node_selector, "--node-selector"),
        namespace=flags.namespace,
        service_account=flags.service_account,
        secret=flags.secret_name,
    )
    env, python = _variables(flags), flags.python or "python3"
    job = Job(python, flags.command, env, flags.workdir, Path(), port=flags.port, grace=flags.grace)
    launch_checks.check(flags, job, pods.bindings)
    passed = variables.passed_on(os.environ).items()
    if left := [name for name, value in passed if variables.is_secret(name, value) and name not in env]:
        log.info(f"The pods do not get {', '.join(left)}. If they need one, put it in a Secret and add --secret NAME.")
    documents = kubernetes.manifests(job, pods, flags.restarts)
    if flags.dry_run:
        print(kubernetes.as_text(documents), end="")
        return 0
    kubernetes.submit(documents, flags.context)
    where = f" --namespace {flags.namespace}" * bool(flags.namespace)
    log.info(f"Created. To follow rank 0: kubectl logs{where} -f -l job-name={pods.name},{kubernetes.INDEX}=0")
    print(pods.name)
    return 0
