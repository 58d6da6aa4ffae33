"""Turns the flags of `maxtrn launch` into a `LaunchSpec`, and refuses at once what would fail after a queue."""

import dataclasses
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from maxtrn.cli.arguments import read_config
from maxtrn.cli.verbs import read_verb
from maxtrn.config.layouts import check_layout
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.hardware import deadlines
from maxtrn.logs import log
from maxtrn.redaction import SHORTEST_KEY, Secret, has_secret_in_url, is_secret, redact
from maxtrn.storage.s3.urls import is_url
from maxtrn.tools.launch import variables
from maxtrn.tools.launch.containers import Container, Mount
from maxtrn.tools.launch.spec import LaunchSpec


def spec_for_hosts(flags: Namespace, cluster_container: Container | None = None) -> LaunchSpec:
    """Returns the checked spec of a local, SSH or Slurm launch. `cluster_container` is a cluster file's."""
    env = _rank_variables(flags)
    container = _container(flags, cluster_container)
    cwd = os.path.abspath(flags.workdir or ".")
    if container:
        # The caches must outlast the container, so they are mounted, as the working directory is.
        env.setdefault("MAXTRN_CACHE", os.path.join(cwd, ".cache", "maxtrn"))
        caches = [os.path.join(cwd, env[name]) for name in ("MAXTRN_CACHE", "HF_HOME") if env.get(name)]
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
    # The mounts of a container that someone else has started are not known.
    mounts = container.parsed_mounts if container and container.lifetime != "no_launch" else None
    _check(flags, spec, mounts)
    return spec


def spec_for_pods(flags: Namespace, mounts: Sequence[Mount]) -> LaunchSpec:
    """Returns the checked spec of a Kubernetes launch, whose pods have `mounts`."""
    spec = LaunchSpec(
        python=flags.python or "python3",
        arguments=flags.command,
        env=_rank_variables(flags),
        cwd=flags.workdir,
        logs=Path(),  # Kubernetes keeps the pods' logs.
        port=flags.port,
        grace=flags.grace,
    )
    _check(flags, spec, mounts)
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
        if name in flags.secret:
            value = Secret(value)
        if has_value and is_secret(name, value):
            raise InputError(f"{name} looks like a secret, so its value cannot be an argument. Use --secret {name}.")
        comes_from_cluster = in_pods and is_secret(name, value)
        if not (has_value or name in os.environ or comes_from_cluster):
            raise InputError(f"{name} is not set here, so it cannot be passed on. Export it first.")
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


def _check(flags: Namespace, spec: LaunchSpec, mounts: Sequence[Mount] | None) -> None:
    """Checks the ranks' command. `mounts` are those of their container, if they have one and its mounts are known."""
    _check_no_secret_in_arguments(flags, spec)
    verb = spec.arguments[0]
    if verb == "launch":
        raise InputError("A launch cannot start another. Put the verb itself after the --.")
    _, arguments = read_verb(list(spec.arguments))
    if verb != "train" or flags.no_check or not _can_read_config_here(flags, spec, arguments.config):
        return

    config = _read_config(flags, spec, arguments)
    if flags.launcher == "k8s" and os.path.isfile(arguments.config) and not os.path.isabs(arguments.config):
        log.warning(
            f"{arguments.config} is not copied to the pods. They read the one in their image, or else a packaged "
            "recipe of that name. To use this one, put it on a --volume."
        )
    if mounts is not None and not is_url(config.run.dir) and not arguments.compile_only:
        _check_run_dir_is_mounted(flags, spec, config.run.dir, mounts)


def _check_no_secret_in_arguments(flags: Namespace, spec: LaunchSpec) -> None:
    for name, value in {**os.environ, **spec.env}.items():
        is_key = is_secret(name, value) and len(value) >= SHORTEST_KEY
        if is_key and any(value in argument for argument in (*flags.own_argv, *spec.arguments)):
            raise InputError(f"An argument holds the value of {name}, for anyone to see. Leave it to the variable.")
    for argument in spec.arguments:
        if has_secret_in_url(argument):
            raise InputError(f"{redact(argument)} has a key in its URL, for anyone to see. Give it in a variable.")


def _has_image(flags: Namespace, spec: LaunchSpec) -> bool:
    return spec.container is not None or flags.launcher == "k8s"


def _can_read_config_here(flags: Namespace, spec: LaunchSpec, recipe: str) -> bool:
    """False if the ranks may well see files that this process does not."""
    has_other_folder = flags.workdir and flags.launcher != "k8s" and spec.cwd != os.getcwd()
    is_only_in_image = _has_image(flags, spec) and os.path.isabs(recipe) and not os.path.exists(recipe)
    return not (has_other_folder or is_only_in_image)


def _read_config(flags: Namespace, spec: LaunchSpec, arguments: Namespace) -> Config:
    try:
        config = read_config(arguments)
        check_layout(config)
    except InputError as error:
        if flags.launcher == "local" and not _has_image(flags, spec):
            raise
        raise InputError(f"{error} If only this machine finds that so, add --no-check.") from None
    return config


def _check_run_dir_is_mounted(flags: Namespace, spec: LaunchSpec, run_dir: str, mounts: Sequence[Mount]) -> None:
    folder = PurePosixPath(os.path.normpath(os.path.join(spec.cwd or "", run_dir)))
    if any(folder.is_relative_to(mount.target) and mount.mode != "ro" for mount in mounts):
        return
    flag = "--volume" if flags.launcher == "k8s" else "--mount"
    problem = f"run.dir={run_dir} would be lost with its container. Put it under a {flag}, or on s3://."
    if not flags.dry_run:
        raise InputError(problem)
    log.warning(problem)
