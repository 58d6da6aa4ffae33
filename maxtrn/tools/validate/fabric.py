"""The hosts' RDMA adapters, EFA among them, as Linux lists them."""

import re
import shlex
from collections.abc import Mapping, Sequence

from maxtrn.tools.report.results import Node
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.nodes import flag

ADAPTERS, INTERFACES = "/sys/class/infiniband", "/sys/class/net"
_BROADCOM = "/usr/lib/x86_64-linux-gnu/libibverbs/libbnxt_re-rdmav34.so"
_ERRORS = re.compile("err|retrans|drop|discard|nak|invalid|oflow|out_of_buffer|reset|fail")


def setup_script(network: Block, in_container: bool) -> str:
    """Shell that gives a container the host's Broadcom library, as CVS does, and lists the ports."""
    library = network.block("rdma_lib")
    source = shlex.quote(library.text("container_mount_file", "") or f"{_BROADCOM}.host")
    target = shlex.quote(library.text("container_dest_file", "") or _BROADCOM)
    copying = f"if [ -f {source} ]; then cp {source} {target} || sudo -n cp {source} {target} || exit; fi"
    ports = f"{shlex.quote(ADAPTERS)}/*/ports/*"
    listing = f"grep -sH . {ports}/state {ports}/rate"
    verbs = "if command -v ibv_devinfo >/dev/null; then ibv_devinfo 2>&1 | grep hca_id || echo 'no verbs device'; fi"
    return "\n".join([*[copying] * in_container, listing, verbs])


def active_ports(listing: str) -> dict[str, float]:
    """Gb/s by `ADAPTER:PORT`."""
    values = {(f"{a}:{b}", c): d for a, b, c, d in re.findall(r"([^/\s]+)/ports/(\d+)/(state|rate):(.*)", listing)}
    active = [port for (port, name), text in values.items() if name == "state" and "ACTIVE" in text]
    return {port: float((re.findall(r"[\d.]+", values.get((port, "rate"), "")) or [0])[0]) for port in active}


def judge_ports(nodes: Sequence[Node], listings: Sequence[str], required: bool, named: str) -> list[str]:
    """`named` is `NCCL_IB_HCA`, whose entries are beginnings of names, or with `^` those to leave out."""
    names = tuple(name for name in named.lstrip("^=").split(",") if name)
    wanted = () if named.startswith("^") else names
    # A port that the job is not to use, such as that of the storage, may differ from host to host.
    ports = [
        {
            port: rate
            for port, rate in active_ports(listing).items()
            if not names or port.startswith(names) == bool(wanted)
        }
        for listing in listings
    ]
    problems = []
    best = max(ports, key=lambda own: (len(own), sum(own.values())))
    for node, own, listing in zip(nodes, ports, listings, strict=True):
        node.facts["fabric"] = describe(own)
        absent = [name for name in wanted if not any(port.startswith(name) for port in own)]
        if required and not active_ports(listing):
            reason = "It has no active RDMA or EFA port. If the cluster has none, set nic_type to none."
        elif required and absent:
            reason = f"NCCL_IB_HCA names {', '.join(absent)}, of which it has no active port."
        elif required and "no verbs device" in listing:
            reason = "It has adapters, but ibv_devinfo sees none. Install or mount their verbs library."
        elif len(own) < len(best) or sum(own.values()) < sum(best.values()):
            reason = f"It has {describe(own)}, where another host has {describe(best)}."
            reason += " If that is meant, name the adapters to use in NCCL_IB_HCA." * (not names)
        else:
            continue
        problems.append(flag(node, "miswired", reason))
    return problems


def describe(ports: Mapping[str, float]) -> str:
    return f"{len(ports)} RDMA port{'s' * (len(ports) > 1)}, {sum(ports.values()):g} Gb/s" if ports else "no RDMA port"


def counters_script() -> str:
    """An interface's own count of drops is left out: it rises with each stray packet of a protocol that it lacks."""
    files = f"{shlex.quote(ADAPTERS)}/*/ports/*/*counters/* {shlex.quote(INTERFACES)}/*/statistics/?x_errors"
    return f"grep -sH . {files}; true"


def error_counters(listing: str) -> dict[str, int]:
    found = re.findall(r"([^/\s]+(?:/ports/\d+)?)/(?:\w*counters|statistics)/(\w+):(\d+)", listing)
    return {
        f"{owner.replace('/ports/', ':')} {name}": int(count)
        for owner, name, count in found
        if _ERRORS.search(name) and owner != "lo"
    }


def risen_errors(before: str, after: str) -> list[str]:
    """The error counters that went up between two outputs of `counters_script`."""
    old = error_counters(before)
    rises = {name: count - old.get(name, count) for name, count in error_counters(after).items()}
    return [f"{name} by {rise}" for name, rise in rises.items() if rise > 0]
