"""Compares what the hosts measured, to name the one that is slow or wrong.

Each `judge_*` function takes the report's nodes and one measurement for each, in the same order. It adds metrics and
flags to the nodes, and returns either a sentence for each problem or the gate that sums them up.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence

from maxtrn.tools.report.results import Metric, Node
from maxtrn.tools.validate import reference
from maxtrn.tools.validate.config_section import ConfigSection
from maxtrn.tools.validate.messages import CollectiveProbe, HostProbe

_MIN_DELAY_SECONDS = 0.05  # A smaller delay in a step, on a small model, is the operating system's jitter.


@dataclasses.dataclass(frozen=True)
class ProbeSettings:
    """The config's `probes`. A minimum of 0 is no limit, and any other 0 means the platform's default."""

    max_slowdown: float = 0.0
    min_matmul_tflops: float = 0.0
    min_bus_gb_per_second: float = 0.0
    collective_mib: float = 0.0

    @classmethod
    def read(cls, section: ConfigSection) -> "ProbeSettings":
        settings = cls(*(section.number(field.name, 0.0) for field in dataclasses.fields(cls)))
        if 0 < settings.max_slowdown < 1:
            raise section.invalid("max_slowdown", "1 or more, as in 1.2 for a fifth longer than the other hosts")
        return settings

    def slowdown_limit(self, platform: str) -> float:
        """Returns how many times longer than the others a host may take."""
        default = 1.5 if platform == "cpu" else 1.2  # A CPU is shared with whatever else runs there.
        return self.max_slowdown or default


def flag_node(node: Node, flag: str, reason: str) -> str:
    """Marks a node with a word such as "slow", and returns a sentence for the stage's message.

    A node keeps its first flag, unless the new one is "wrong", which matters more than any other.
    """
    if flag == "wrong" or not node.flag:
        node.flag = flag
    node.reason = f"{node.reason} {reason}".strip()
    return f"{node.name} is {flag}: {reason[0].lower()}{reason[1:]}"


def at_most(name: str, value: float, limit: float, reason: str, unit: str = "", tier: str = "stability") -> Metric:
    """Returns a gate that fails with `reason` if `value` is above `limit`, or is NaN."""
    if value <= limit:
        return Metric(name, value, "PASS", unit, "max", limit, tier=tier)
    return Metric(name, value, "FAIL", unit, "max", limit, tier=tier, reason=reason)


def judge_matmul(nodes: Sequence[Node], probes: Sequence[HostProbe], settings: ProbeSettings) -> list[str]:
    """Flags a host whose matrix products are slow, or that has fewer accelerators than the others."""
    problems = []
    most_devices = max(probe["devices"] for probe in probes)
    slowdowns = _slowdowns([1 / probe["tflops"] for probe in probes])
    for node, probe, slowdown in zip(nodes, probes, slowdowns, strict=True):
        metrics = [_speed_metric("matmul_tflops_per_device", probe["tflops"], "TFLOP/s", settings.min_matmul_tflops)]
        if len(nodes) > 1:
            reason = f"Its matrix products take {slowdown:.1f} times as long as the other hosts'."
            limit = settings.slowdown_limit(probe["platform"])
            metrics.append(at_most("matmul_slowdown", slowdown, limit, reason, "x", "throughput"))
        problems += _add_metrics(node, metrics, "slow")
        if probe["devices"] < most_devices and probe["platform"] != "cpu":
            reason = f"It has {probe['devices']} devices, where others have {most_devices}."
            problems.append(flag_node(node, "short", reason))
    return problems


def judge_agreement(nodes: Sequence[Node], probes: Sequence[HostProbe]) -> list[str]:
    """Flags a host with a device whose results differ from NumPy's."""
    problems = []
    expected_digest = reference.product_digest()
    for node, probe in zip(nodes, probes, strict=True):
        wrong = []
        for device, sums in enumerate(probe["sums"]):
            for precision, digest in sums["products"].items():
                if digest != expected_digest:
                    wrong.append(f"{precision} on device {device}")
        errors = [reference.network_error(sums["network"]) for sums in probe["sums"]]
        worst = max(range(len(errors)), key=lambda device: math.inf if math.isnan(errors[device]) else errors[device])
        gradient_reason = f"On device {worst}, a small network's gradient is off by {errors[worst]:.2g} of NumPy's."
        metrics = [
            at_most("wrong_products", len(wrong), 0, f"An exact product differs from NumPy's in {', '.join(wrong)}."),
            at_most("gradient_error", errors[worst], reference.TOLERANCE, gradient_reason),
        ]
        problems += _add_metrics(node, metrics, "wrong")
    return problems


def judge_collective(nodes: Sequence[Node], probes: Sequence[CollectiveProbe], settings: ProbeSettings) -> list[str]:
    """Checks the all-reduce's speed and its sum, and flags a host whose links are slow.

    A slow host slows both of its links, but only one link of each neighbour. So each host is judged by its faster
    link. Of only two hosts, the slow one cannot be told.
    """
    problems = []
    bus_speed = min(probe["gb_per_second"] for probe in probes)
    bus = _speed_metric("bus_gb_per_second", bus_speed, "GB/s", settings.min_bus_gb_per_second)
    if bus.status == "FAIL":
        problems.append(f"The all-reduce is too slow. {bus.reason}")
    for node in nodes:
        node.metrics.append(dataclasses.replace(bus))

    wrong = [node for node, probe in zip(nodes, probes, strict=True) if not probe["right"]]
    if len(wrong) == len(nodes) > 1:
        problems.append("The all-reduce gave every host a wrong sum.")
    else:
        problems += [flag_node(node, "wrong", "The all-reduce gave it a wrong sum.") for node in wrong]

    if all(probe["links"] for probe in probes):
        speeds = [max(probe["links"].values()) for probe in probes]
        limit = settings.slowdown_limit(probes[0]["platform"])
        for node, speed, slowdown in zip(nodes, speeds, _slowdowns([1 / speed for speed in speeds]), strict=True):
            reason = f"An all-reduce with either neighbour takes {slowdown:.1f} times as long as between other hosts."
            metrics = [
                _speed_metric("link_gb_per_second", speed, "GB/s"),
                at_most("link_slowdown", slowdown, limit, reason, "x", "throughput"),
            ]
            problems += _add_metrics(node, metrics, "slow")
    return problems


def judge_balance(nodes: Sequence[Node], busy_seconds: Sequence[float], limit: float, cell_key: str) -> Metric:
    """Flags the host that the others wait for during training.

    Ranks train in lock step, so a step takes equally long on all of them. The slow one is the one that spends that time
    working. `busy_seconds` is each host's time in a step outside collectives.
    """
    problems = []
    slowdowns = _slowdowns(busy_seconds)
    for node, seconds, slowdown in zip(nodes, busy_seconds, slowdowns, strict=True):
        if slowdown > limit and seconds - seconds / slowdown > _MIN_DELAY_SECONDS:
            reason = f"In {cell_key} it works {seconds:.3g} s a step, {slowdown:.1f} times the others, who wait for it."
            problems.append(flag_node(node, "slow", reason))
    gate = at_most("rank_slowdown", max(slowdowns), limit, " ".join(problems), "x", "throughput")
    if gate.status == "FAIL" and not problems:
        reason = f"No rank is over {_MIN_DELAY_SECONDS * 1000:.0f} ms a step behind, which is too little to judge."
        return Metric(gate.name, gate.actual, unit="x", tier=gate.tier, reason=reason, better="lower")
    return gate


def judge_losses(nodes: Sequence[Node], losses: Sequence[Sequence[float | None]], cell_key: str) -> Metric:
    """Flags a host whose losses differ from the majority's. They come from one all-reduce, so all must be equal."""
    curves = [repr(list(host_losses)) for host_losses in losses]  # As text, NaN equals NaN.
    most_common, count = collections.Counter(curves).most_common(1)[0]
    differing = [node for node, curve in zip(nodes, curves, strict=True) if curve != most_common]
    if 2 * count > len(nodes):
        sentence = f"In {cell_key} its losses differ from most ranks'."
        reason = " ".join(flag_node(node, "wrong", sentence) for node in differing)
    else:
        reason = "The ranks' losses differ, and none has a majority. The agreement stage can say which is wrong."
    return at_most("ranks_that_differ", len(differing), 0, reason)


def _slowdowns(seconds: Sequence[float]) -> list[float]:
    """Returns how many times longer each host took than the median of the others."""
    if len(seconds) < 2:
        return [1.0] * len(seconds)
    slowdowns = []
    for index, own in enumerate(seconds):
        others = [*seconds[:index], *seconds[index + 1 :]]
        slowdowns.append(own / max(statistics.median_low(others), 1e-12))
    return slowdowns


def _speed_metric(name: str, value: float, unit: str, minimum: float = 0) -> Metric:
    """Records a speed, and gates it if there is a `minimum`."""
    metric = Metric(name, value, unit=unit, better="higher", tier="throughput")
    if minimum:
        metric.kind = "min"
        metric.limit = minimum
        metric.status = "PASS" if value >= minimum else "FAIL"
    if metric.status == "FAIL":
        metric.reason = f"It is {value:.3g} {unit}, and must be at least {minimum:g}."
    return metric


def _add_metrics(node: Node, metrics: Sequence[Metric], flag: str) -> list[str]:
    """Adds `metrics` to a node, and flags it for each that failed."""
    node.metrics += metrics
    return [flag_node(node, flag, metric.reason) for metric in metrics if metric.status == "FAIL"]
