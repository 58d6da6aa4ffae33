"""Reading a file of hosts: a plain list, or a cluster file of AMD's Cluster Validation Suite."""

import dataclasses
import getpass
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError, suggest
from maxtrn.storage.files import each_key_once
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import Host, parse_host, parse_hosts
from maxtrn.tools.launch.variables import check_name

_MOST_BYTES = 2**24
_PLACEHOLDER = re.compile(r"<changeme>|\{[^{}]*(xx\.xx|hostname)[^{}]*\}", re.IGNORECASE)
_once_each = each_key_once("{!r} is given twice. Remove one, or tell two hosts apart by port: NAME:PORT.".format)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The head node is the first of `hosts`. `container` is set if the file says to use one."""

    hosts: tuple[Host, ...]
    container: Container | None = None
    container_block: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # As written, for a suite to add to.


def read_cluster(path: str | Path, **shared: Any) -> Cluster:
    """`shared` gives `Host` fields, such as `user` and `key`, in the place of the file's own."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InputError(f"It is larger than {_MOST_BYTES >> 20} MiB, so it is no list of hosts.")
        text = content.decode(json.detect_encoding(content))
        if Path(path).suffix.lower() != ".json" and not text.lstrip().startswith("{"):
            return Cluster(tuple(parse_hosts("\n".join(text.splitlines()), **shared)))
        return _cluster(_cleaned(json.loads(text, object_pairs_hook=_once_each)), shared)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _cleaned(value: Any) -> Any:
    """Without comments, and with the user's name filled in."""
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if not key.startswith("_")}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return value.replace("{user-id}", getpass.getuser()) if isinstance(value, str) else value


def _get(block: Any, key: str, kind: type) -> Any:
    """An empty `kind` if it is missing."""
    value = block.get(key) if isinstance(block, dict) else None
    if kind is str and type(value) is int:
        return str(value)
    if value is not None and not isinstance(value, kind):
        wanted = {"dict": "an object", "list": "a list", "str": "a string"}[kind.__name__]
        raise InputError(f"{key} must be {wanted}, not {type(value).__name__}.")
    if isinstance(value, str) and not value.strip().isprintable():
        raise InputError(f"{key} is {value[:80]!r}, which has a character that cannot be printed. Remove it.")
    return value.strip() if isinstance(value, str) else value or kind()


def _check_filled(block: Mapping[str, Any]) -> None:
    if left := _PLACEHOLDER.search(" ".join(_texts(block))):
        raise InputError(f"The placeholder {left[0]} is still there. Put your own value in its place.")


def _texts(block: Mapping[str, Any]) -> list[str]:
    nested = [text for value in block.values() if isinstance(value, dict) for text in _texts(value)]
    return [*block, *(str(value) for value in block.values() if not isinstance(value, dict)), *nested]


def _variables(block: Mapping[str, Any]) -> dict[str, str]:
    return {check_name(name): value if isinstance(value, str) else json.dumps(value) for name, value in block.items()}


def _cluster(file: Any, shared: Mapping[str, Any]) -> Cluster:
    if not (nodes := _get(file, "node_dict", dict)):
        raise InputError('It names no hosts. Give them as "node_dict": {"NAME": {"vpc_ip": "ADDRESS"}}.')
    _check_filled({key: value for key, value in file.items() if key != "container"})
    key = _get(file, "priv_key_file", str)
    fields = {
        "user": _get(file, "username", str) or None,
        "key": os.path.expanduser(key) or None,
        "env": _variables(_get(file, "env_vars", dict)),
        **shared,
        "options": (*shared.get("options", ()), *map(str, _get(file, "ssh_options", list))),
    }
    hosts = {}
    for name in nodes:
        node = _get(nodes, name, dict)
        address, port = _get(node, "vpc_ip", str), _get(node, "port", str)
        peer = parse_host(address).name if address.upper() not in ("", "NA", "N/A") else None
        hosts[name.strip()] = parse_host(name.strip() + f":{port}" * bool(port), **fields, address=peer)
    # CVS also allows a head node that does no work.
    head = _get(_get(file, "head_node_dict", dict), "mgmt_ip", str)
    ordered = tuple(hosts[name] for name in sorted(hosts, key=lambda name: name != head))
    kinds, orchestrator = ("baremetal", "container"), _get(file, "orchestrator", str).lower() or "baremetal"
    if orchestrator not in kinds:
        raise InputError(f"There is no orchestrator {orchestrator!r}. {suggest(orchestrator, kinds)}")
    block = _get(file, "container", dict)
    return Cluster(ordered, container_from(block) if orchestrator == "container" else None, block)


def container_from(block: Mapping[str, Any]) -> Container:
    """A CVS `container` block, of a cluster file or a suite's config. Each of `runtime.args` becomes a flag."""
    block = _cleaned(dict(block))
    _check_filled(block)
    runtime, image = _get(block, "runtime", dict), _get(block, "image", str)
    kind, arguments = _get(runtime, "name", str).lower() or "docker", _get(runtime, "args", dict)
    env = _variables(_get(block, "env", dict) | _get(arguments, "env", dict))
    options = []
    for key, value in ({} if kind == "enroot" else {"privileged": True} | arguments).items():
        if key not in ("volumes", "devices", "registry", "env"):
            flag, values = "--" + key.replace("_", "-"), value if isinstance(value, list) else [value]
            wanted = [one for one in values if one is not False and one is not None]
            options += [flag if one is True else f"{flag}={one}" for one in wanted]
    preparation = []
    if archive := _get(block, "image_tar", str):
        known = f"$_run image inspect {shlex.quote(image)} >/dev/null 2>&1"
        preparation = [f"{known} || $_run load --input {shlex.quote(archive)} >&2 </dev/null || exit"]
    elif registry := _get(arguments, "registry", dict) or _get(runtime, "registry", dict):
        user, file, server = (_get(registry, key, str) for key in ("username", "password_file", "server"))
        if not (user and file):
            raise InputError("A container's registry needs a username, and a password_file that is on each host.")
        login = shlex.join(["login", f"--username={user}", "--password-stdin", *[server] * bool(server)])
        preparation = [f"$_run {login} <{shlex.quote(file)} >&2 || exit"]
    return Container(
        image=image,
        runtime=kind,
        name=_get(block, "name", str) or re.sub(r"[^\w.-]", "_", f"{getpass.getuser()}_{image}"),
        lifetime=_get(block, "lifetime", str) or "per_run",
        mounts=tuple(map(str, _get(arguments, "volumes", list))),
        devices=tuple(map(str, _get(arguments, "devices", list))),
        options=tuple(options),
        env=env,
        sudo=True,
        preparation=tuple(preparation),
    )
