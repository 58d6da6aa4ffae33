"""Which environment variables a rank is given, and which of them are never shown."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from maxtrn.errors import InputError
from maxtrn.storage.files import has_key_in_url

Variables = Mapping[str, str]

# Those that tune a runtime or a fabric, and mean the same on any host.
TUNING = re.compile(r"(NCCL|RCCL|FI|OFI|UCX|GLOO|NEURON|HSA|HIP|XLA|JAX)_\w+")
_SERVICES = re.compile(
    r"(HF|WANDB|MLFLOW)_\w+|MAXTRN_(CACHE|DEADLINES|S3_PATIENCE)|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|"
    r"(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|EC2_METADATA_DISABLED|\w+_CHECKSUM_\w+)"
)
_OF_ONE_PROCESS = re.compile(
    r"\w*_VISIBLE_\w*|JAX_(COORDINATOR_\w+|NUM_PROCESSES|PROCESS_ID|LOCAL_DEVICE_IDS)|NEURON_PJRT_PROCESS_INDEX"
)
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|PASSWORD|PASSWD|KEY|KEY_ID|APIKEY|CREDENTIALS?)$|SECRET", re.IGNORECASE)
_SHORTEST_HIDDEN = 8  # Hiding a shorter value would garble a log, and give the value away by doing so.


class Secret(str):
    """A variable's value that is never shown, whatever the variable is called."""


def is_secret(name: str, value: str) -> bool:
    # A switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN, or the place of a key rather than the key.
    if value.lower() in ("0", "1", "true", "false") or (value.startswith("/") and os.path.exists(value)):
        return isinstance(value, Secret)
    return isinstance(value, Secret) or bool(_SECRET_NAME.search(name) or has_key_in_url(value))


def passed_on(environ: Variables) -> dict[str, str]:
    """Those of the starter's variables that ranks get unasked."""
    wanted = (name for name in sorted(environ) if TUNING.fullmatch(name) or _SERVICES.fullmatch(name))
    return {name: environ[name] for name in wanted if not _OF_ONE_PROCESS.fullmatch(name)}


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InputError(f"{name!r} cannot be the name of a variable. Use letters, digits and underscores.")
    return name


def exports(variables: Variables, *, shown: bool = False, extending: bool = False) -> list[str]:
    """Shell statements. If they are to be `shown`, a secret is given by its name.

    With `extending`, a value may hold its own variable, as in `PATH=/opt/bin:$PATH`. All else stays as it is.
    """
    statements = []
    for name, value in variables.items():
        own = f'"${check_name(name)}"'
        parts = re.split(rf"\${name}\b|\$\{{{name}\}}", value) if extending else [value]
        text = own if shown and is_secret(name, value) else own.join(map(shlex.quote, parts))
        statements.append(f"export {name}={text}")
    return statements


def hiding(environments: Iterable[Variables]) -> Callable[[str], str]:
    """A function that puts `<NAME>` in the place of each secret's value."""
    names = {
        line: name
        for variables in environments
        for name, value in variables.items()
        if is_secret(name, value)
        for line in value.splitlines()
        if len(line) >= _SHORTEST_HIDDEN
    }
    if not names:
        return str
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda found: f"<{names[found[0]]}>", text)
