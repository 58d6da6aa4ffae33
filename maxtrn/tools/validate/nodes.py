"""From what each host measured to the name of the one that is slow or wrong."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from maxtrn.tools.report.results import Metric, Node
from maxtrn.tools.validate import reference
from maxtrn.tools.validate.documents import Block

Found = Sequence[Mapping[str, Any]]  # What each host's worker said, in the order of the nodes.

_LEAST_DELAY = 0.05  # Seconds a step. Less than this, on a small model, is the operating system's jitter.


@dataclasses.dataclass(frozen=True)
class ProbeLimits:
    """The config's `probes`. Zero is no limit, or for `max_slowdown` and the size the default."""

    max_slowdown: float = 0.0
    min_matmul_tflops: float = 0.0
    min_bus_gb_per_second: float = 0.0
    collective_mib: float = 0.0

    @classmethod
    def read(cls, block: Block) -> "ProbeLimits":
        limits = cls(*(block.number(field.name, 0.0) for field in dataclasses.fields(cls)))
        if 0 < limits.max_slowdown < 1:
            raise block.refuse("max_slowdown", "1 or more, as in 1.2 for a fifth longer than the other hosts")
        return limits

    def slowdown(self, platform: str) -> float:
        """A CPU is shared with whatever else runs there."""
        return self.max_slowdown or (1.5 if platform == "cpu" else 1.2)


def slowdowns(seconds: Sequence[float]) -> list[float]:
    """How many times longer each took than the middle one of the others."""
    if len(seconds) < 2:
        return [1.0] * len(seconds)
    return [own / max(statistics.median_low([*seconds[:i], *seconds[i + 1 :]]), 1e-12) for i, own in enumerate(seconds)]


def flag(node: Node, word: str, reason: str) -> str:
    """Mark the node, and return a sentence for the stage. Wrong sums matter more than anything else."""
    node.flag = word if word == "wrong" else node.flag or word
    node.reason = f"{node.reason} {reason}".strip()
    return f"{node.name} is {word}: {reason[0].lower()}{reason[1:]}"


def _speed(name: str, value: float, unit: str, least: float) -> Metric:
    metric = Metric(name, value, unit=unit, better="higher", tier="throughput")
    if least:
        metric.kind, metric.limit, metric.status = "min", least, "PASS" if value >= least else "FAIL"
        metric.reason = f"It is {value:.3g} {unit}, and must be at least {least:g}." * (metric.status == "FAIL")
    return metric


def at_most(name: str, value: float, limit: float, reason: str, unit: str = "", tier: str = "stability") -> Metric:
    """NaN fails."""
    passed = value <= limit
    return Metric(
        name, value, "PASS" if passed else "FAIL", unit, "max", limit, tier=tier, reason=reason * (not passed)
    )


def judge_matmul(nodes: Sequence[Node], found: Found, limits: ProbeLimits) -> list[str]:
    problems, most = [], max(one["devices"] for one in found)
    for node, one, ratio in zip(nodes, found, slowdowns([1 / one["tflops"] for one in found]), strict=True):
        metrics = [_speed("matmul_tflops_per_device", one["tflops"], "TFLOP/s", limits.min_matmul_tflops)]
        if len(nodes) > 1:
            reason = f"Its matrix products take {ratio:.1f} times as long as the other hosts'."
            metrics.append(
                at_most("matmul_slowdown", ratio, limits.slowdown(one["platform"]), reason, "x", "throughput")
            )
        node.metrics += metrics
        problems += [flag(node, "slow", metric.reason) for metric in metrics if metric.status == "FAIL"]
        if one["devices"] < most and one["platform"] != "cpu":
            problems.append(flag(node, "short", f"It has {one['devices']} devices, where others have {most}."))
    return problems


def judge_agreement(nodes: Sequence[Node], found: Found) -> list[str]:
    problems, right = [], reference.product_digest()
    for node, one in zip(nodes, found, strict=True):
        wrong = [
            f"{precision} on device {index}"
            for index, sums in enumerate(one["sums"])
            for precision, digest in sums["products"].items()
            if digest != right
        ]
        errors = [reference.network_error(sums["network"]) for sums in one["sums"]]
        worst = max(range(len(errors)), key=lambda index: math.inf if math.isnan(errors[index]) else errors[index])
        off = f"On device {worst}, a small network's gradient is off by {errors[worst]:.2g} of NumPy's."
        metrics = [
            at_most("wrong_products", len(wrong), 0, f"An exact product differs from NumPy's in {', '.join(wrong)}."),
            at_most("gradient_error", errors[worst], reference.TOLERANCE, off),
        ]
        node.metrics += metrics
        problems += [flag(node, "wrong", metric.reason) for metric in metrics if metric.status == "FAIL"]
    return problems


def judge_collective(nodes: Sequence[Node], found: Found, limits: ProbeLimits) -> list[str]:
    """A slow host slows both of its links, and its neighbours only one each. Between two hosts it cannot be told."""
    problems = []
    bus = _speed("bus_gb_per_second", min(one["gb_per_second"] for one in found), "GB/s", limits.min_bus_gb_per_second)
    problems += [f"The all-reduce is too slow. {bus.reason}"] * (bus.status == "FAIL")
    wrong = [node for node, one in zip(nodes, found, strict=True) if not one["right"]]
    if len(wrong) == len(nodes) > 1:
        problems.append("The all-reduce gave every host a wrong sum.")
    else:
        problems += [flag(node, "wrong", "The all-reduce gave it a wrong sum.") for node in wrong]
    for node in nodes:
        node.metrics.append(dataclasses.replace(bus))
    if all(one["links"] for one in found):
        best = [max(one["links"].values()) for one in found]
        for node, speed, ratio in zip(nodes, best, slowdowns([1 / speed for speed in best]), strict=True):
            reason = f"An all-reduce with either neighbour takes {ratio:.1f} times as long as between other hosts."
            metric = at_most("link_slowdown", ratio, limits.slowdown(found[0]["platform"]), reason, "x", "throughput")
            node.metrics += [_speed("link_gb_per_second", speed, "GB/s", 0), metric]
            problems += [flag(node, "slow", reason)] if metric.status == "FAIL" else []
    return problems


def judge_balance(nodes: Sequence[Node], own_seconds: Sequence[float], limit: float, cell: str) -> Metric:
    """In lock step all ranks take equally long. The slow one is the one that spends that time not waiting.

    `own_seconds` is each rank's time in a step outside collectives.
    """
    ratios = slowdowns(own_seconds)
    delays = [own - own / ratio if ratio else 0.0 for own, ratio in zip(own_seconds, ratios, strict=True)]
    problems = [
        flag(node, "slow", f"In {cell} it works {own:.3g} s a step, {ratio:.1f} times the others, who wait for it.")
        for node, own, ratio, delay in zip(nodes, own_seconds, ratios, delays, strict=True)
        if ratio > limit and delay > _LEAST_DELAY
    ]
    metric = at_most("rank_slowdown", max(ratios), limit, " ".join(problems), "x", "throughput")
    if metric.status == "FAIL" and not problems:
        reason = f"No rank is over {_LEAST_DELAY * 1000:.0f} ms a step behind, which is too little to judge."
        return Metric(metric.name, metric.actual, unit="x", tier=metric.tier, reason=reason, better="lower")
    return metric


def judge_losses(nodes: Sequence[Node], losses: Sequence[Sequence[float | None]], cell: str) -> Metric:
    """Every rank gets the loss from the same all-reduce, so all must have the same at every step."""
    texts = [repr(list(own)) for own in losses]  # So that NaN equals NaN.
    usual, count = collections.Counter(texts).most_common(1)[0]
    odd = [node for node, text in zip(nodes, texts, strict=True) if text != usual]
    if 2 * count > len(nodes):
        reason = " ".join(flag(node, "wrong", f"In {cell} its losses differ from most ranks'.") for node in odd)
    else:
        reason = "The ranks' losses differ, and none has a majority. The agreement stage can say which is wrong."
    return at_most("ranks_that_differ", len(odd), 0, reason)
