"""What `maxtrn launch` refuses at once, rather than after a queue or a compile."""

import argparse
import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from maxtrn.cli.arguments import read_config
from maxtrn.cli.main import read_verb
from maxtrn.config.layouts import check_layout
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage.files import SHORTEST_KEY, has_key_in_url, without_secrets
from maxtrn.tools.launch import variables
from maxtrn.tools.launch.jobs import Job


def check(flags: argparse.Namespace, job: Job, bindings: Sequence[tuple[str, str, str]] | None) -> None:
    """`bindings` are the mounts of the ranks' container, if they have one."""
    for name, value in {**os.environ, **job.env}.items():
        is_key = variables.is_secret(name, value) and len(value) >= SHORTEST_KEY
        if is_key and any(value in argument for argument in (*flags.given, *job.arguments)):
            raise InputError(f"An argument holds the value of {name}, for anyone to see. Leave it to the variable.")
    if odd := [argument for argument in job.arguments if has_key_in_url(argument)]:
        raise InputError(f"{without_secrets(odd[0])} has a key in its URL, for anyone to see. Give it in a variable.")
    least, most = getattr(flags, "min_nodes", None), getattr(flags, "nodes", None)
    if least and most and least > most:
        raise InputError(f"--min-nodes {least} is more than --nodes {most}. Lower it.")
    if job.arguments[0] == "launch":
        raise InputError("A launch cannot start another. Put the verb itself after the --.")
    _, arguments = read_verb(list(job.arguments))
    if job.arguments[0] != "train" or flags.no_check or not (config := _config(flags, job, arguments)):
        return
    if flags.launcher == "k8s" and os.path.isfile(arguments.config) and not os.path.isabs(arguments.config):
        log.warning(
            f"{arguments.config} is not copied to the pods. They read the one in their image, or else a packaged "
            "recipe of that name. To use this one, put it on a --volume."
        )
    if bindings is None or "://" in config.run.dir or arguments.compile_only:
        return
    folder = PurePosixPath(os.path.normpath(os.path.join(job.cwd or "", config.run.dir)))
    if not any(folder.is_relative_to(target) and mode != "ro" for _, target, mode in bindings):
        flag = "--volume" if flags.launcher == "k8s" else "--mount"
        problem = f"run.dir={config.run.dir} would be lost with its container. Put it under a {flag}, or on s3://."
        if not flags.dry_run:
            raise InputError(problem)
        log.warning(problem)


def _config(flags: argparse.Namespace, job: Job, arguments: argparse.Namespace) -> Config | None:
    """None if the ranks may well see files that this machine does not."""
    has_image = bool(job.container) or flags.launcher == "k8s"
    is_here = flags.launcher == "local" and not has_image
    if flags.workdir and flags.launcher != "k8s" and job.cwd != os.getcwd():
        return None
    if has_image and os.path.isabs(arguments.config) and not os.path.exists(arguments.config):
        return None
    try:
        config = read_config(arguments)
        check_layout(config)
    except InputError as error:
        raise InputError(str(error) + " If only this machine finds that so, add --no-check." * (not is_here)) from None
    return config
