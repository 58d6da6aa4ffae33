"""Reads a file of hosts: a plain list, or a cluster file of AMD's Cluster Validation Suite (CVS)."""

import dataclasses
import getpass
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, Unpack

from maxtrn.errors import InputError, listing, nearest, suggest
from maxtrn.hardware.ranks import MAX_RANKS
from maxtrn.logs import warn_once
from maxtrn.redaction import secret_arguments
from maxtrn.storage.files import JsonObject, parse_json, read_limited
from maxtrn.storage.text_files import detect_encoding
from maxtrn.tools.launch.containers import Container
from maxtrn.tools.launch.hosts import Host, HostSettings, parse_host, parse_host_file
from maxtrn.tools.launch.variables import check_name

_MAX_BYTES = 16 * 2**20
_PLACEHOLDER = re.compile(r"<changeme>|\{[^{}]*(xx\.xx|hostname)[^{}]*\}", re.IGNORECASE)  # As in CVS's templates.
_ORCHESTRATORS = ("baremetal", "container")
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string"}
# The keys of each object of a cluster file. A node's `bmc_ip` is in every one that CVS writes, and is not needed here.
_KEYS = {
    "": (
        *("username", "priv_key_file", "ssh_options", "env_vars"),
        *("node_dict", "head_node_dict", "orchestrator", "container"),
    ),
    "head_node_dict": ("mgmt_ip",),
    "node_dict.NAME": ("vpc_ip", "port", "bmc_ip"),
    "container": ("image", "image_tar", "name", "lifetime", "env", "runtime"),
    "container.runtime": ("name", "args", "registry"),
}

_Value = TypeVar("_Value", str, list, dict)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The content of a file of hosts.

    Attributes:
        hosts: The hosts, with the head node first.
        container: The container to run in, if the file says to use one.
        container_block: The file's `container` object as written, for a validation suite to add to.
    """

    hosts: tuple[Host, ...]
    container: Container | None = None
    container_block: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def read_cluster(path: str | Path, **overrides: Unpack[HostSettings]) -> Cluster:
    """Reads a file of hosts. `overrides`, such as `user` and `key`, take the place of the file's own values."""
    content = read_limited(Path(path), _MAX_BYTES)
    try:
        text = content.decode(detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None
    is_json = Path(path).suffix.lower() == ".json" or text.lstrip().startswith("{")
    document = parse_json(text, str(path)) if is_json else None
    try:
        if document is None:
            return Cluster(tuple(parse_host_file(re.sub(r"\r\n?", "\n", text), **overrides)))
        if len(_get(document, "node_dict", dict)) > MAX_RANKS:
            raise InputError(f"It names over {MAX_RANKS:,} hosts, which is the limit. Name fewer.")
        document = _preprocess(document)
        cluster = _parse_cluster(document, overrides)
        if unused := _unused_keys(document):
            warn_once(f"{path} has keys that maxtrn does not use: {listing(unused)}.")
        return cluster
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a cluster file.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _preprocess(value: Any) -> Any:
    """Drops the comments, whose keys start with an underscore, and fills in `{user-id}`."""
    if isinstance(value, dict):
        return {key: _preprocess(item) for key, item in value.items() if not key.startswith("_")}
    if isinstance(value, list):
        return [_preprocess(item) for item in value]
    if isinstance(value, str) and "{user-id}" in value:
        return value.replace("{user-id}", getpass.getuser())
    return value


def _get(block: Mapping[str, Any], key: str, kind: type[_Value]) -> _Value:
    """Returns `block[key]` after checking its type, or an empty value if it is missing or null."""
    value = block.get(key)
    if value is None:
        return kind()
    if kind is str and type(value) is int:
        value = str(value)
    if not isinstance(value, kind):
        raise InputError(f"{key} must be {_TYPE_NAMES[kind]}, not {type(value).__name__}.")
    if isinstance(value, str):
        if not value.strip().isprintable():
            raise InputError(f"{key} is {value[:80]!r}, which has a character that cannot be printed. Remove it.")
        return value.strip()
    return value


def _check_no_placeholder(block: Mapping[str, Any]) -> None:
    if placeholder := _PLACEHOLDER.search(" ".join(_keys_and_values(block))):
        raise InputError(f"The placeholder {placeholder[0]} is still there. Put your own value in its place.")


def _keys_and_values(block: Mapping[str, Any]) -> Iterator[str]:
    """Yields all the text in `block`, with that of nested objects last."""
    yield from block
    yield from (str(value) for value in block.values() if not isinstance(value, dict))
    for value in block.values():
        if isinstance(value, dict):
            yield from _keys_and_values(value)


def _unused_keys(document: JsonObject) -> list[str]:
    """Returns the keys that have no effect, as some of CVS's have none here. One that is misspelt is refused."""
    container = _get(document, "container", dict)
    nodes = _get(document, "node_dict", dict)
    blocks = {
        "": document,
        "head_node_dict": _get(document, "head_node_dict", dict),
        "node_dict.NAME": {key: None for name in nodes for key in _get(nodes, name, dict)},
        "container": container,
        "container.runtime": _get(container, "runtime", dict),
    }
    unused: list[str] = []
    for where, block in blocks.items():
        missing = [key for key in _KEYS[where] if key not in block]
        for key in (key for key in block if key not in _KEYS[where]):
            dotted = f"{where}.{key}".lstrip(".")
            if len(unused) < 100 and (meant := nearest(key[:80].lower(), missing, cutoff=0.8)):
                raise InputError(f"There is no key {dotted!r:.80}. Did you mean {meant}?")
            unused.append(dotted)
    return unused


def _parse_variables(block: Mapping[str, Any]) -> dict[str, str]:
    for name, value in block.items():
        if value is None or isinstance(value, dict | list):
            found = "null" if value is None else _TYPE_NAMES[type(value)]
            raise InputError(f"The variable {name!r:.80} is {found}. Give it a string or a number, or remove it.")
    return {check_name(name): value if isinstance(value, str) else json.dumps(value) for name, value in block.items()}


def _parse_cluster(document: JsonObject, overrides: HostSettings) -> Cluster:
    nodes = _get(document, "node_dict", dict)
    if not nodes:
        raise InputError('It names no hosts. Give them as "node_dict": {"NAME": {"vpc_ip": "ADDRESS"}}.')
    _check_no_placeholder({key: value for key, value in document.items() if key != "container"})
    settings = HostSettings(
        user=_get(document, "username", str) or None,
        key=os.path.expanduser(_get(document, "priv_key_file", str)) or None,
        env=_parse_variables(_get(document, "env_vars", dict)),
    )
    settings.update(overrides)
    options = tuple(map(str, _get(document, "ssh_options", list)))
    _check_no_secret(options, "ssh_options", "env_vars")
    settings["options"] = (*overrides.get("options", ()), *options)
    hosts = {name.strip(): _parse_node(name.strip(), _get(nodes, name, dict), settings) for name in nodes}
    # CVS also allows a head node that does no work, and so is not among the hosts.
    head = _get(_get(document, "head_node_dict", dict), "mgmt_ip", str)
    head_first = sorted(hosts, key=lambda name: (name != head, head not in (hosts[name].name, hosts[name].address)))

    orchestrator = _get(document, "orchestrator", str).lower() or "baremetal"
    if orchestrator not in _ORCHESTRATORS:
        raise InputError(f"There is no orchestrator {orchestrator!r}. {suggest(orchestrator, _ORCHESTRATORS)}")
    block = _get(document, "container", dict)
    container = container_from(block) if orchestrator == "container" else None
    return Cluster(tuple(hosts[name] for name in head_first), container, block)


def _parse_node(name: str, node: JsonObject, settings: HostSettings) -> Host:
    address = _get(node, "vpc_ip", str)
    port = _get(node, "port", str)
    peer_address = None if address.upper() in ("", "NA", "N/A") else parse_host(address).name
    host = parse_host(f"{name}:{port}" if port else name, **settings)
    return dataclasses.replace(host, address=peer_address)


def container_from(block: Mapping[str, Any]) -> Container:
    """Parses a CVS `container` object, from a cluster file or from a suite's config."""
    block = _preprocess(dict(block))
    _check_no_placeholder(block)
    image = _get(block, "image", str)
    runtime = _get(block, "runtime", dict)
    runtime_name = _get(runtime, "name", str).lower() or "docker"
    arguments = _get(runtime, "args", dict)
    return Container(
        image=image,
        runtime=runtime_name,
        name=_get(block, "name", str) or re.sub(r"[^\w.-]", "_", f"{getpass.getuser()}_{image}"),
        lifetime=_get(block, "lifetime", str) or "per_run",
        mounts=tuple(map(str, _get(arguments, "volumes", list))),
        devices=tuple(map(str, _get(arguments, "devices", list))),
        options=() if runtime_name == "enroot" else _runtime_flags(arguments),
        env=_parse_variables(_get(block, "env", dict) | _get(arguments, "env", dict)),
        sudo=True,
        preparation=_image_preparation(block, runtime, arguments),
    )


def _check_no_secret(arguments: Sequence[str], key: str, better_key: str) -> None:
    if name := next(secret_arguments(arguments), None):
        raise InputError(f"{key} gives {name} a secret, which would be on a command line. Move it to {better_key}.")


def _runtime_flags(arguments: JsonObject) -> tuple[str, ...]:
    """Turns each of `runtime.args` into a flag. Unlike in CVS, a container is privileged only if they say so."""
    flags = []
    for key, value in arguments.items():
        if key in ("volumes", "devices", "registry", "env"):
            continue
        flag = "--" + key.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                flags.append(flag)
            elif item is not False and item is not None:
                flags.append(f"{flag}={item}")
    _check_no_secret(flags, "runtime.args", "container.env")
    return tuple(flags)


def _image_preparation(block: Mapping[str, Any], runtime: JsonObject, arguments: JsonObject) -> tuple[str, ...]:
    """Returns the shell statements that load the image from its archive, or log in to its registry."""
    if archive := _get(block, "image_tar", str):
        is_loaded = f"$_run image inspect {shlex.quote(_get(block, 'image', str))} >/dev/null 2>&1"
        return (f"{is_loaded} || $_run load --input {shlex.quote(archive)} >&2 </dev/null || exit",)
    registry = _get(arguments, "registry", dict) or _get(runtime, "registry", dict)
    if not registry:
        return ()
    user = _get(registry, "username", str)
    password_file = _get(registry, "password_file", str)
    if not (user and password_file):
        raise InputError("A container's registry needs a username, and a password_file that is on each host.")
    login = ["login", f"--username={user}", "--password-stdin"]
    if server := _get(registry, "server", str):
        login.append(server)
    return (f"$_run {shlex.join(login)} <{shlex.quote(password_file)} >&2 || exit",)
