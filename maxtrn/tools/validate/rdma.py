"""Checks the hosts' RDMA adapters, including EFA, and their error counters, from what Linux lists under /sys."""

import re
import shlex
from collections.abc import Mapping, Sequence

from maxtrn.errors import counted
from maxtrn.tools.report.results import Node
from maxtrn.tools.validate.config_section import ConfigSection
from maxtrn.tools.validate.diagnosis import flag_node

ADAPTERS = "/sys/class/infiniband"
INTERFACES = "/sys/class/net"

_BROADCOM_LIBRARY = "/usr/lib/x86_64-linux-gnu/libibverbs/libbnxt_re-rdmav34.so"
_NO_VERBS_DEVICE = "no verbs device"
_PORT_LINE = re.compile(r"([^/\s]+)/ports/(\d+)/(state|rate):(.*)")
_COUNTER_LINE = re.compile(r"([^/\s]+(?:/ports/\d+)?)/(?:\w*counters|statistics)/(\w+):(\d+)")
_ERROR_COUNTER = re.compile("err|retrans|drop|discard|nak|invalid|oflow|out_of_buffer|reset|fail")


def setup_script(network: ConfigSection, in_container: bool) -> str:
    """Returns a shell script that lists the ports. In a container it first copies in the host's Broadcom library.

    CVS makes the same copy.
    """
    library = network.section("rdma_lib")
    source = shlex.quote(library.text("container_mount_file", "") or f"{_BROADCOM_LIBRARY}.host")
    target = shlex.quote(library.text("container_dest_file", "") or _BROADCOM_LIBRARY)
    ports = f"{shlex.quote(ADAPTERS)}/*/ports/*"
    lines = []
    if in_container:
        lines.append(f"if [ -f {source} ]; then cp {source} {target} || sudo -n cp {source} {target} || exit; fi")
    lines.append(f"grep -sH . {ports}/state {ports}/rate")
    lines.append(
        f"if command -v ibv_devinfo >/dev/null; then ibv_devinfo 2>&1 | grep hca_id || echo '{_NO_VERBS_DEVICE}'; fi"
    )
    return "\n".join(lines)


def active_ports(output: str) -> dict[str, float]:
    """Returns the Gb/s of each active port, by `ADAPTER:PORT`, from the output of `setup_script`."""
    files: dict[str, dict[str, str]] = {}
    for adapter, number, name, text in _PORT_LINE.findall(output):
        files.setdefault(f"{adapter}:{number}", {})[name] = text
    rates = {}
    for port, texts in files.items():
        if "ACTIVE" in texts.get("state", ""):
            rate = re.search(r"[\d.]+", texts.get("rate", ""))
            rates[port] = float(rate[0]) if rate else 0.0
    return rates


def judge_ports(nodes: Sequence[Node], outputs: Sequence[str], required: bool, nccl_ib_hca: str) -> list[str]:
    """Flags each host that lacks ports, or has slower ones than another. Returns a sentence for each.

    Args:
        nodes: The hosts, to which it adds flags and the fact `fabric`.
        outputs: What `setup_script` printed on each host.
        required: Whether the config asks for RDMA, so that every host must have it.
        nccl_ib_hca: The value of `NCCL_IB_HCA`. It lists how the names of the ports to use begin, or after a `^`, of
            the ports to leave out.
    """
    prefixes = tuple(name for name in nccl_ib_hca.lstrip("^=").split(",") if name)
    wanted = () if nccl_ib_hca.startswith("^") else prefixes

    def is_used(port: str) -> bool:
        return port.startswith(wanted) if wanted else not port.startswith(prefixes)

    # A port that the job does not use, such as that of the storage, may differ from host to host.
    used_ports = [{port: rate for port, rate in active_ports(output).items() if is_used(port)} for output in outputs]
    best = max(used_ports, key=lambda ports: (len(ports), sum(ports.values())))
    problems = []
    for node, ports, output in zip(nodes, used_ports, outputs, strict=True):
        node.facts["fabric"] = describe_ports(ports)
        missing = [prefix for prefix in wanted if not any(port.startswith(prefix) for port in ports)]
        if required and not active_ports(output):
            reason = "It has no active RDMA or EFA port. If the cluster has none, set nic_type to none."
        elif required and missing:
            reason = f"NCCL_IB_HCA names {', '.join(missing)}, of which it has no active port."
        elif required and _NO_VERBS_DEVICE in output:
            reason = "It has adapters, but ibv_devinfo sees none. Install or mount their verbs library."
        elif len(ports) < len(best) or sum(ports.values()) < sum(best.values()):
            reason = f"It has {describe_ports(ports)}, where another host has {describe_ports(best)}."
            if not prefixes:
                reason += " If that is meant, name the adapters to use in NCCL_IB_HCA."
        else:
            continue
        problems.append(flag_node(node, "miswired", reason))
    return problems


def describe_ports(ports: Mapping[str, float]) -> str:
    if not ports:
        return "no RDMA port"
    return f"{counted(len(ports), 'RDMA port')}, {sum(ports.values()):g} Gb/s"


def counters_script() -> str:
    """Returns a shell script that prints the counters of the adapters and the network interfaces.

    An interface's count of drops is left out, because it rises with each stray packet of a protocol that it lacks.
    """
    files = f"{shlex.quote(ADAPTERS)}/*/ports/*/*counters/* {shlex.quote(INTERFACES)}/*/statistics/?x_errors"
    return f"grep -sH . {files}; true"


def error_counters(output: str) -> dict[str, int]:
    """Returns the counters of errors in the output of `counters_script`, by names such as `eth0 rx_errors`."""
    return {
        f"{device.replace('/ports/', ':')} {name}": int(count)
        for device, name, count in _COUNTER_LINE.findall(output)
        if _ERROR_COUNTER.search(name) and device != "lo"
    }


def increased_counters(before: str, after: str) -> list[str]:
    """Describes each error counter that went up between two outputs of `counters_script`."""
    old_counts = error_counters(before)
    increases = {name: count - old_counts.get(name, count) for name, count in error_counters(after).items()}
    return [f"{name} by {increase}" for name, increase in increases.items() if increase > 0]
