"""`maxtrn launch`: starts a command as the ranks of a job, on this machine, over SSH, on Slurm or on Kubernetes."""

import contextlib
import dataclasses
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from maxtrn.cli.launch_flags import add_launchers
from maxtrn.cli.launch_spec import check_job, spec_for_hosts, spec_for_pods, with_caches, with_needed_keys
from maxtrn.cli.verbs import read_verb
from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError, listing
from maxtrn.hardware import deadlines, ranks
from maxtrn.logs import log
from maxtrn.redaction import is_secret
from maxtrn.storage.files import make_folder
from maxtrn.tools.launch import host_tasks, keys, kubernetes, sizes, slurm, variables
from maxtrn.tools.launch.cluster_file import Cluster, read_cluster
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.hosts import LOCAL, Host, HostSettings, parse_host, parse_hosts
from maxtrn.tools.launch.spec import LaunchSpec
from maxtrn.tools.launch.supervisor import Outcome, Output, supervise

_RETRY_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_launchers(parser)


def run(flags: Namespace) -> int:
    if not flags.command:
        raise InputError(f"Say what to start, as in `maxtrn launch {flags.launcher} -- train configs/base.py`.")
    if flags.launcher in ("ssh", "slurm") and flags.min_nodes and flags.nodes and flags.min_nodes > flags.nodes:
        raise InputError(f"--min-nodes {flags.min_nodes} is more than --nodes {flags.nodes}. Lower it.")
    count = ranks.count(os.environ)
    if count > 1:
        raise InputError(
            f"This is one of {count} processes, and each would start all the ranks. Run it once, without srun."
        )
    launchers = {"local": _launch_local, "ssh": _launch_ssh, "slurm": _launch_slurm, "k8s": _launch_kubernetes}
    return launchers[flags.launcher](flags)


def _supervise(flags: Namespace, commands_for: Callable[[int], Sequence[Command]]) -> Outcome:
    merged_log = Path(flags.log_file).expanduser() if flags.log_file else None
    with contextlib.closing(Output(merged_log)) as output:
        return supervise(commands_for, flags.restarts, output)


def _exit_status(outcome: Outcome) -> int:
    if outcome.error:
        raise outcome.error
    return EXIT_STOPPED if outcome.stopped else 0


def _print_commands(commands: Sequence[Command], prefix: str = "") -> None:
    for rank, command in enumerate(commands):
        for line in [f"# Rank {rank} on {command.host}", *command.describe().split("\n")]:
            print(prefix + line.removeprefix(prefix))


def _usable_hosts(
    flags: Namespace, spec: LaunchSpec, list_hosts: Callable[[], Sequence[Host]], restart: int
) -> list[Host]:
    """Returns the hosts for one start. A restart waits up to `--patience` seconds for enough of them to answer.

    The hosts are listed anew at each try, so that a restart takes in any that have been added or removed.
    """
    started_at = time.monotonic()
    while True:
        hosts = list_hosts()
        needed = flags.min_nodes or flags.nodes or len(hosts)
        if needed > len(hosts):
            raise InputError(f"{needed} hosts are asked for, and there are {len(hosts)}. Add some, or ask for fewer.")
        unusable = spec.unusable_hosts(hosts)
        if len(hosts) - len(unusable) >= needed:
            break
        if not restart:
            raise InputError(_why_unusable(unusable))
        if time.monotonic() - started_at >= flags.patience:
            advice = "Too few hosts are left to restart. --min-nodes allows fewer."
            raise MaxtrnError(f"{_why_unusable(unusable)}\n{advice}")
        time.sleep(_RETRY_SECONDS)
    if unusable:
        log.warning(f"Going on without {listing(unusable)}. {_why_unusable(unusable)}")
    usable = [host for host in hosts if host not in unusable]
    return usable[: flags.nodes]


def _why_unusable(reasons: dict[Host, str]) -> str:
    first, *others = reasons
    return f"{reasons[first]}\nNor can {listing(others)} be used." if others else reasons[first]


def _launch_local(flags: Namespace) -> int:
    spec = spec_for_hosts(flags)
    config = check_job(flags, spec, 1)
    if spec.container:  # Other local ranks inherit all of this process's variables.
        spec = with_needed_keys(flags, spec, config)
    if flags.dry_run:
        _print_commands(spec.commands([LOCAL]))
        return 0
    if spec.container or flags.python or flags.workdir:  # Otherwise this process has shown that maxtrn can start.
        unusable = spec.unusable_hosts([LOCAL])
        if unusable:
            raise InputError(unusable[LOCAL])
    restart_spec = dataclasses.replace(spec, processes=flags.restart_processes or spec.processes)

    def commands_for(restart: int) -> list[Command]:
        return restart_spec.commands([LOCAL]) if restart else spec.commands([LOCAL])

    return _exit_status(_supervise(flags, commands_for))


def _read_cluster(flags: Namespace) -> Cluster:
    settings = HostSettings(options=tuple(flags.ssh_option))
    if flags.user:
        settings["user"] = flags.user
    if flags.key:
        settings["key"] = flags.key
    if flags.hosts:
        return Cluster(tuple(parse_hosts(flags.hosts, **settings)))
    return read_cluster(flags.cluster_file, **settings)


def _defer_to_cluster_file(flags: Namespace, spec: LaunchSpec, cluster: Cluster) -> LaunchSpec:
    """Drops the inherited variables that the cluster file sets too, since it knows its hosts better than this shell.

    A variable that a flag names outranks both.
    """
    from_flags = {setting.partition("=")[0] for setting in [*flags.env, *flags.secret]} | {deadlines.VARIABLE}
    from_file = set(cluster.hosts[0].env)
    if spec.container:
        from_file.update(spec.container.env)
    dropped = from_file - from_flags
    return dataclasses.replace(spec, env={name: value for name, value in spec.env.items() if name not in dropped})


def _launch_ssh(flags: Namespace) -> int:
    if bool(flags.hosts) == bool(flags.cluster_file):
        raise InputError("Name the hosts with either --hosts a,b or --cluster_file FILE.")
    cluster = _read_cluster(flags)
    coordinator_address = parse_host(flags.coordinator).name if flags.coordinator else None
    spec = _defer_to_cluster_file(flags, spec_for_hosts(flags, cluster), cluster)
    config = check_job(flags, spec, len(cluster.hosts[: flags.nodes]), host_env=cluster.hosts[0].env)
    spec = with_needed_keys(flags, spec, config)

    def list_hosts() -> list[Host]:
        hosts = list(_read_cluster(flags).hosts)
        for index, host in enumerate(hosts):
            # --coordinator stays with the host that was first at the launch, even if another is first at a restart.
            if coordinator_address and str(host) == str(cluster.hosts[0]):
                hosts[index] = dataclasses.replace(host, address=coordinator_address)
        return hosts

    def commands_for(restart: int) -> list[Command]:
        if spec.container and spec.container.name:
            try:
                host_tasks.NamedContainer(list_hosts(), spec.container).start()
            except InputError:
                if not restart:  # At a restart some hosts may be down, which `_usable_hosts` deals with.
                    raise
        return spec.commands(_usable_hosts(flags, spec, list_hosts, restart))

    if flags.dry_run:
        _print_commands(spec.commands(list_hosts()[: flags.nodes]))
        return 0
    return _exit_status(_supervise(flags, commands_for))


def _launch_slurm(flags: Namespace) -> int:
    """On a login node, submits a job that runs this same command. Inside that job, starts and supervises the ranks."""
    if not flags.dry_run:
        slurm.check_installed()
    spec = spec_for_hosts(flags)
    if not slurm.job_id():
        _submit_batch_job(flags, spec)
        return 0
    config = check_job(flags, spec, len(slurm.allocated_hosts()[: flags.nodes]) or 1)
    spec = with_needed_keys(flags, spec, config)
    if flags.dry_run:
        _print_commands(spec.commands(slurm.allocated_hosts()[: flags.nodes]))
        return 0

    def commands_for(restart: int) -> list[Command]:
        hosts = _usable_hosts(flags, spec, slurm.allocated_hosts, restart)
        return spec.commands(slurm.with_coordinator_address(hosts))

    outcome = _supervise(flags, commands_for)
    if outcome.stopped and outcome.time_limit_warned:
        if outcome.took_a_step:
            log.info(f"Requeueing job {slurm.job_id()}, which will go on from the last checkpoint.")
            slurm.requeue()
        else:
            log.warning("The job is not requeued, since it took no step in its time. Raise --time.")
    return _exit_status(outcome)


def _submit_batch_job(flags: Namespace, spec: LaunchSpec) -> None:
    nodes = flags.nodes or flags.min_nodes or 1
    config = check_job(flags, spec, nodes)
    spec = with_needed_keys(flags, spec, config)
    warning = _warning_seconds(flags, sizes.seconds_to_save(config))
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
        options["mem"] = "0"  # This asks for all the memory. --exclusive alone gives only the site's default.

    own_argv = [flag for flag in flags.own_argv if flag not in ("--dry-run", "--no-check")]
    own_argv.append("--no-check")  # The job has been accepted, and is not judged again when its turn comes.
    if not flags.log_dir:
        own_argv.append(f"--log_dir={spec.logs}")
    # Nor is it asked again which keys it needs. It has only those that are chosen here.
    chosen = [name for name, value in spec.env.items() if keys.service_of(name, value)]
    own_argv += [f"--secret={name}" for name in chosen if name not in flags.secret]
    argv = [sys.executable, "-m", "maxtrn", "launch", *own_argv, "--", *spec.arguments]
    script = slurm.batch_script(argv, options, flags.sbatch, spec.logs, warning)
    if flags.dry_run:
        print(script)
        _print_commands(spec.commands([Host(f"NODE{index}", via="srun") for index in range(nodes)]), prefix="# ")
        return
    (make_folder(spec.logs, "--log_dir") / "job.sbatch").write_bytes(os.fsencode(script))
    number = slurm.submit(script, keys.only_for((), os.environ) | {name: spec.env[name] for name in chosen})
    log.info(f"Submitted job {number}. Its output will be in {spec.logs}/slurm-{number}.log.")
    print(number)


def _warning_seconds(flags: Namespace, save_seconds: int) -> int:
    """Returns how early Slurm is to signal the job. Warns wherever a save of `save_seconds` may be cut short."""
    passed_on = dict(flag.partition("=")[::2] for flag in flags.sbatch)
    warning = slurm.warning_seconds(passed_on.get("--time", flags.time), flags.grace, save_seconds)
    estimate = f"By estimate, this model may take {save_seconds:,} s to save"
    if flags.grace < save_seconds:
        log.warning(f"{estimate}, and --grace allows {flags.grace:g}. Raise it.")
    elif warning < save_seconds:
        log.warning(f"{estimate}, which is over half of --time. Raise that.")
    if save_seconds and not flags.dry_run:
        allowed = slurm.seconds_after_preemption(passed_on.get("--partition", flags.partition))
        if allowed is not None and allowed < save_seconds:
            log.warning(
                f"{estimate}, and a preemption leaves it {allowed}: the partition's GraceTime and Slurm's KillWait. "
                "Ask the administrator for a longer GraceTime, or set checkpoint.every to the work that you can lose."
            )
    return warning


def _parse_pairs(settings: Sequence[str], flag: str) -> dict[str, str]:
    pairs = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not (name and value):
            raise InputError(f"{flag} takes NAME=VALUE, not {setting!r}.")
        pairs[name] = value
    return pairs


def _launch_kubernetes(flags: Namespace) -> int:
    devices = {"aws.amazon.com/neuron": flags.neuron, kubernetes.EFA_RESOURCE: flags.efa, "nvidia.com/gpu": flags.gpus}
    resources = {name: str(count) for name, count in devices.items() if count}
    pods = kubernetes.Pods(
        name=flags.name,
        image=flags.image,
        count=flags.nodes,
        resources=resources | _parse_pairs(flags.resource, "--resource"),
        volumes=flags.volume,
        node_selector=_parse_pairs(flags.node_selector, "--node-selector"),
        namespace=flags.namespace,
        service_account=flags.service_account,
        secret=flags.secret_name,
    )
    spec = spec_for_pods(flags)
    if not flags.dry_run:
        kubernetes.check_installed()
    config = check_job(flags, spec, pods.count, pods=pods)
    spec, pods = with_caches(spec, pods, config)
    if spec.arguments[0] == "train":
        _, training = read_verb(list(spec.arguments))
        pods = dataclasses.replace(pods, training=[training.config, *training.overrides])
    inherited = variables.passed_on(os.environ)
    withheld = ", ".join(name for name, value in inherited.items() if is_secret(name, value) and name not in spec.env)
    if withheld:
        log.info(f"The pods do not get {withheld}. If they need one, put it in a Secret and add --secret NAME.")

    job, service = kubernetes.manifests(spec, pods, flags.restarts)
    if flags.dry_run:
        print(kubernetes.to_yaml(job, service), end="")
        return 0
    kubernetes.submit(pods.name, job, service, flags.context)
    kubectl_logs = f"kubectl logs --namespace {flags.namespace}" if flags.namespace else "kubectl logs"
    log.info(f"Created. To follow rank 0: {kubectl_logs} -f -l job-name={pods.name},{kubernetes.INDEX_LABEL}=0")
    print(pods.name)
    return 0
