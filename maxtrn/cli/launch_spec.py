"""Turns the flags of `maxtrn launch` into a `LaunchSpec`, and refuses at once what would fail after a queue."""

import dataclasses
import os
import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from maxtrn.cli.verbs import read_verb
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.hardware import deadlines, ranks
from maxtrn.logs import log
from maxtrn.redaction import (
    SHORTEST_KEY,
    Secret,
    is_secret,
    is_secret_name,
    known_keys,
    redact,
    redact_log,
    secret_arguments,
)
from maxtrn.storage.s3.restarts import is_restart
from maxtrn.storage.s3.urls import is_url
from maxtrn.tools.check.disks import Disks
from maxtrn.tools.check.launching import Launch, check_launch
from maxtrn.tools.launch import devices, keys, sizes, slurm, variables
from maxtrn.tools.launch.cluster_file import Cluster
from maxtrn.tools.launch.containers import Container, Mount
from maxtrn.tools.launch.devices import CPU, Devices
from maxtrn.tools.launch.kubernetes import DISK_RESOURCE, Pods
from maxtrn.tools.launch.spec import LaunchSpec


def spec_for_hosts(flags: Namespace, cluster: Cluster | None = None) -> LaunchSpec:
    """Returns the spec of a local, SSH or Slurm launch. `cluster` is what a cluster file says."""
    env = _rank_variables(flags)
    container = _container(flags, cluster.container if cluster else None)
    cwd = os.path.abspath(flags.workdir or ".")
    if container:
        # The caches must outlast the container, so they are mounted, as the working directory is.
        env.setdefault("MAXTRN_CACHE", os.path.join(cwd, ".cache", "maxtrn"))
        caches = [os.path.join(cwd, env[name]) for name in ("MAXTRN_CACHE", *variables.HUB_CACHES) if env.get(name)]
        if not any("huggingface" in mount.target for mount in container.parsed_mounts):
            in_effect = {**env, **(cluster.hosts[0].env if cluster else {}), **container.env}
            env |= variables.hub_caches(in_effect["MAXTRN_CACHE"], in_effect)
        caches_elsewhere = [cache for cache in caches if not Path(cache).is_relative_to(cwd)]
        container = dataclasses.replace(container, mounts=(cwd, *caches_elsewhere, *container.mounts))
    logs = flags.log_dir or f"runs/launches/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    spec = LaunchSpec(
        python=flags.python or ("python3" if container else sys.executable),
        arguments=flags.command,
        env=env,
        cwd=cwd,
        logs=Path(logs).expanduser().absolute(),
        processes=flags.processes,
        container=container,
        port=flags.port,
        grace=flags.grace,
    )
    _check_command(flags, spec)
    return spec


def spec_for_pods(flags: Namespace) -> LaunchSpec:
    """Returns the spec of a Kubernetes launch."""
    spec = LaunchSpec(
        python=flags.python or "python3",
        arguments=flags.command,
        env=_rank_variables(flags),
        cwd=flags.workdir,
        logs=Path(),  # Kubernetes keeps the pods' logs.
        port=flags.port,
        grace=flags.grace,
    )
    _check_command(flags, spec)
    return spec


def _rank_variables(flags: Namespace) -> dict[str, str]:
    """Returns the variables that every rank gets: inherited ones, `--env`, `--secret` and the deadlines."""
    in_pods = flags.launcher == "k8s"
    env = variables.passed_on(os.environ)
    if in_pods:  # A pod shares no disk with this machine, and gets its keys from a Secret.
        env = {name: value for name, value in env.items() if variables.TUNING.fullmatch(name) and "/" not in value}
    if any("=" in name for name in flags.secret):
        raise InputError("--secret takes a name only, to keep the value off command lines. Export it instead.")
    for setting in [*flags.env, *flags.secret]:
        name, has_value, value = setting.partition("=")
        variables.check_name(name)
        if not has_value:
            value = os.environ.get(name, "")
        if name in flags.secret or (not has_value and is_secret_name(name)):
            value = Secret(value)
        if has_value and is_secret(name, value):
            raise InputError(f"{name} looks like a secret, so its value cannot be an argument. Use --secret {name}.")
        comes_from_cluster = in_pods and is_secret(name, value)
        if not (has_value or name in os.environ or comes_from_cluster):
            raise InputError(f"{name} is not set here, so it cannot be passed on. Export it first.")
        if has_value and not value and is_secret_name(name):  # The hosts are to use their own.
            service = next((service for service in keys.SERVICES if name.startswith(service)), None)
            env = keys.only_for(keys.SERVICES - {service}, env)
            if service:
                continue
        env[name] = value

    inherited_limits = env.pop(deadlines.VARIABLE, os.environ.get(deadlines.VARIABLE, ""))
    limits = ",".join(text for text in [inherited_limits, *flags.deadline] if text not in ("", "on")) or "on"
    deadlines.parse(limits)  # To refuse a mistake here, and not in every rank.
    if flags.command[0] == "train":
        env[deadlines.VARIABLE] = limits
    return env


def _container(flags: Namespace, cluster_container: Container | None) -> Container | None:
    """Returns the container that the flags describe, on top of the cluster file's if there is one."""
    if not (flags.image or cluster_container):
        if flags.runtime or flags.mount or flags.container_option:
            raise InputError("--runtime, --mount and --container-option are for a container. Name one with --image.")
        return None
    base = cluster_container or Container(flags.image, "enroot" if flags.launcher == "slurm" else "docker")
    mounts = [os.path.abspath(mount) if mount.startswith(".") else mount for mount in flags.mount]
    return dataclasses.replace(
        base,
        image=flags.image or base.image,
        runtime=flags.runtime or base.runtime,
        name=None if base.lifetime == "per_run" else base.name,
        mounts=(*base.mounts, *mounts),
        options=(*base.options, *flags.container_option),
    )


def _check_command(flags: Namespace, spec: LaunchSpec) -> None:
    _check_no_secret_in_arguments(flags, spec)
    verb = spec.arguments[0]
    if verb == "launch":
        raise InputError("A launch cannot start another. Put the verb itself after the --.")
    read_verb(list(spec.arguments))
    if flags.hardware and verb != "train":
        raise InputError(f"--hardware before the -- is for the checks of `train`, and `{verb}` has none. Leave it out.")


def _check_no_secret_in_arguments(flags: Namespace, spec: LaunchSpec) -> None:
    for name, value in {**os.environ, **spec.env}.items():
        is_key = is_secret(name, value) and len(value) >= SHORTEST_KEY
        if is_key and any(value in argument for argument in (*flags.own_argv, *spec.arguments)):
            raise InputError(f"An argument holds the value of {name}, for anyone to see. Leave it to the variable.")
    arguments = [*flags.own_argv, *spec.arguments]
    for argument in arguments:
        if "://" in argument and redact(argument, known_keys()) != argument:
            shown = redact_log(argument)
            raise InputError(f"{shown} has a key in its URL, for anyone to see. Give it in a variable.")
    if key := next(secret_arguments(flags.own_argv), None):
        raise InputError(f"A flag gives {key} a secret, for anyone to see. Export it, and use --secret NAME instead.")
    if key := next(secret_arguments(spec.arguments), None):
        raise InputError(
            f"The value of {key} looks like a secret, which anyone could see in the job's script and its processes. "
            "Have the recipe read it from a variable, as os.environ[NAME], and pass that on with --secret NAME."
        )


def with_needed_keys(flags: Namespace, spec: LaunchSpec, config: Config | None) -> LaunchSpec:
    """Drops the inherited keys of the services that the job does not use. One that a flag names is kept."""
    if config:
        services = keys.used_by_config(config, spec.arguments)
    else:
        _, arguments = read_verb(list(spec.arguments))
        services = keys.used_by_command(spec.arguments, getattr(arguments, "config", None))
    if any("s3://" in value for value in spec.env.values()):  # As a compile cache may be.
        services.add(keys.S3)
    named = {setting.partition("=")[0] for setting in [*flags.env, *flags.secret]}
    needed = keys.only_for(services, spec.env)
    env = {name: value for name, value in spec.env.items() if name in needed or name in named}
    if withheld := [name for name in spec.env if name not in env]:
        log.info(f"The job shows no need of {', '.join(withheld)}, so its hosts get none. --secret NAME sends one.")
    if "AWS_SESSION_TOKEN" in env and "AWS_SESSION_TOKEN" not in named:
        log.warning(
            "The ranks get your temporary AWS keys, which may expire during the run. If the hosts have a role of "
            "their own, add --env AWS_SESSION_TOKEN= to send no AWS key."
        )
    return dataclasses.replace(spec, env=env)


def with_caches(spec: LaunchSpec, pods: Pods, config: Config | None) -> tuple[LaunchSpec, Pods]:
    """Keeps the pods' caches, and the Hub's, on the run's volume. Failing that, asks for room on the node."""
    env = dict(spec.env)
    run_volume = _writable_mount(spec, config.run.dir, pods.mounts) if config and not is_url(config.run.dir) else None
    if run_volume:
        env.setdefault("MAXTRN_CACHE", os.path.join(run_volume.target, ".cache", "maxtrn"))
    if env.get("MAXTRN_CACHE"):
        env |= variables.hub_caches(env["MAXTRN_CACHE"], env)
    hub_cache = env.get("HF_HUB_CACHE") or env.get("HF_HOME")
    has_room = DISK_RESOURCE in pods.resources or (hub_cache and _writable_mount(spec, hub_cache, pods.mounts))
    disk_gib = 0 if has_room else sizes.download_gib(config)
    if disk_gib:
        log.info(
            f"Each pod downloads the model to its node's own disk, and waits for a node with {disk_gib} GiB free. To "
            "download it once, add a --volume and --env MAXTRN_CACHE=FOLDER on it."
        )
    return dataclasses.replace(spec, env=env), dataclasses.replace(pods, disk_gib=disk_gib)


def check_job(
    flags: Namespace,
    spec: LaunchSpec,
    nodes: int,
    *,
    pods: Pods | None = None,
    host_env: Mapping[str, str] | None = None,
) -> Config | None:
    """Refuses a job that is doomed on `nodes`, and returns its config if it trains and that was read.

    `host_env` has the variables that a cluster file sets.
    """
    if nodes * spec.processes > ranks.MAX_RANKS:
        count = nodes * spec.processes
        raise InputError(f"That is {count:,} ranks, and the limit is {ranks.MAX_RANKS:,}. Lower --processes.")
    if spec.arguments[0] != "train" or flags.no_check or is_restart():
        return None
    _, arguments = read_verb(list(spec.arguments))
    container = spec.container
    inherited = os.environ if flags.launcher == "local" and not container else {}
    env = {**inherited, **(host_env or {}), **(container.env if container else {}), **spec.env}
    disks = _disks(flags, spec, pods, env)
    if not (disks.is_remote or disks.in_image or disks.local_cwd):
        raise InputError(f"There is no folder {spec.cwd}. Check --workdir.")
    launch = Launch(
        launcher=flags.launcher,
        recipe=arguments.config,
        overrides=arguments.overrides,
        disks=disks,
        devices=_devices(flags, nodes, pods, env),
        env=env,
        nodes=nodes,
        processes=spec.processes,
        min_nodes=getattr(flags, "min_nodes", None),
        restart_processes=getattr(flags, "restart_processes", None),
        shares_nodes=flags.launcher == "slurm" and bool(flags.cpus) and "--exclusive" not in flags.sbatch,
    )
    try:
        config = check_launch(launch)
    except InputError as error:
        if flags.launcher == "slurm" and slurm.job_id() and not flags.dry_run:
            # The nodes have been waited for, so the ranks may as well be the judges.
            log.warning(f"The job may fail: {error}")
            return None
        is_certain = launch.devices.vendor == CPU and not (disks.is_remote or disks.has_other_python)
        advice = "" if is_certain else "\nIf the ranks will find otherwise, add --no-check."
        raise InputError(f"{error}{advice}") from None

    # The mounts of a container that someone else has started are not known.
    has_known_mounts = pods or (container and container.lifetime != "no_launch")
    if config and has_known_mounts and not is_url(config.run.dir) and not arguments.compile_only:
        _check_run_dir_is_mounted(flags, spec, config.run.dir, disks.mounts)
    return config


def _disks(flags: Namespace, spec: LaunchSpec, pods: Pods | None, env: Mapping[str, str]) -> Disks:
    in_image = bool(pods or spec.container)
    is_remote = flags.launcher != "local"
    has_our_s3_keys = not pods and "AWS_ACCESS_KEY_ID" in spec.env
    return Disks(
        cwd=spec.cwd,
        is_remote=is_remote,
        in_image=in_image,
        in_pods=bool(pods),
        mounts=pods.mounts if pods else spec.container.parsed_mounts if spec.container else (),
        has_other_home=in_image or flags.launcher == "ssh",
        has_other_python=in_image or bool(flags.python) or env.get("PYTHONPATH") not in (None, os.getenv("PYTHONPATH")),
        has_other_s3_keys=is_remote and not has_our_s3_keys,
        has_other_hub_token="HF_TOKEN" in env and (bool(pods) or env["HF_TOKEN"] != os.getenv("HF_TOKEN")),
    )


def _devices(flags: Namespace, nodes: int, pods: Pods | None, env: Mapping[str, str]) -> Devices:
    """Returns what each node will give the job. `--hardware` outranks a machine that other flags name."""
    asked = Devices()
    named = None
    if pods:
        asked, named = devices.of_pods(pods.resources, pods.node_selector)
    elif flags.launcher == "slurm":
        options = {"constraint": flags.constraint, "gres": flags.gres, "gpus-per-node": flags.gpus_per_node}
        for flag in flags.sbatch:
            name, _, value = flag.removeprefix("--").partition("=")
            options[name] = value
        asked, named = devices.of_slurm(options, nodes)
    elif flags.launcher == "local":
        asked, named = devices.of_this_host(env)
    if flags.hardware:
        return asked.on(flags.hardware, "--hardware")
    return asked.on(named, "--node-selector" if pods else "--constraint")


def _writable_mount(spec: LaunchSpec, path: str, mounts: Sequence[Mount]) -> Mount | None:
    folder = PurePosixPath(os.path.normpath(os.path.join(spec.cwd or "", path)))
    holding = [mount for mount in mounts if folder.is_relative_to(mount.target) and mount.mode != "ro"]
    return max(holding, key=lambda mount: len(mount.target), default=None)


def _check_run_dir_is_mounted(flags: Namespace, spec: LaunchSpec, run_dir: str, mounts: Sequence[Mount]) -> None:
    if _writable_mount(spec, run_dir, mounts):
        return
    flag = "--volume" if flags.launcher == "k8s" else "--mount"
    problem = f"run.dir={run_dir} would be lost with its container. Put it under a {flag}, or on s3://."
    if not flags.dry_run:
        raise InputError(problem)
    log.warning(problem)
