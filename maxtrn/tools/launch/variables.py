"""Chooses the environment variables that a rank inherits, and writes variables as shell statements."""

import os
import re
import shlex
from collections.abc import Mapping

from maxtrn.errors import InputError
from maxtrn.redaction import is_secret

# Variables that tune a runtime or a network, and mean the same on any host.
TUNING = re.compile(r"(NCCL|RCCL|FI|OFI|UCX|GLOO|NEURON|HSA|HIP|XLA|JAX)_\w+")
# The settings and keys of hubs, trackers and S3.
_SERVICES = re.compile(
    r"(HF|WANDB|MLFLOW)_\w+|MAXTRN_(CACHE|DEADLINES|S3_PATIENCE)|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|"
    r"(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|EC2_METADATA_DISABLED|\w+_CHECKSUM_\w+)"
)
HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE")
# Variables that describe one process, and would be wrong for any other.
_PER_PROCESS = re.compile(
    r"\w*_VISIBLE_\w*|JAX_(COORDINATOR_\w+|NUM_PROCESSES|PROCESS_ID|LOCAL_DEVICE_IDS)|NEURON_PJRT_PROCESS_INDEX"
)


def passed_on(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables of `environ` that every rank inherits without the user asking."""
    return {
        name: environ[name]
        for name in sorted(environ)
        if (TUNING.fullmatch(name) or _SERVICES.fullmatch(name)) and not _PER_PROCESS.fullmatch(name)
    }


def hub_caches(cache: str, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that put the Hub's downloads under our `cache`, or none if `env` has a place for them.

    In a container they would otherwise land on the node's own disk, and be lost with the container. `HF_HOME` is left
    alone, because the Hub's token may lie under it.
    """
    if any(env.get(name) for name in HUB_CACHES):
        return {}
    chunks = env.get("HF_XET_CACHE") or os.path.join(cache, "xet")
    return {"HF_HUB_CACHE": os.path.join(cache, "hub"), "HF_XET_CACHE": chunks}


def check_name(name: str) -> str:
    """Returns `name`, or raises `InputError` if a shell does not allow it for a variable."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InputError(f"{name!r} cannot be the name of a variable. Use letters, digits and underscores.")
    return name


def exports(variables: Mapping[str, str], *, for_display: bool = False, expand_self: bool = False) -> list[str]:
    """Returns a shell `export` statement for each variable.

    Args:
        variables: The names and values. The values are quoted, so the shell expands nothing in them.
        for_display: Write `"$NAME"` in place of a secret's value.
        expand_self: Let a value refer to its own variable, as in `PATH=/opt/bin:$PATH`.
    """
    statements = []
    for name, value in variables.items():
        reference = f'"${check_name(name)}"'
        if for_display and is_secret(name, value):
            text = reference
        elif expand_self:
            text = reference.join(map(shlex.quote, re.split(rf"\${name}\b|\$\{{{name}\}}", value)))
        else:
            text = shlex.quote(value)
        statements.append(f"export {name}={text}")
    return statements
