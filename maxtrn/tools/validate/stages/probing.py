"""The stages that measure the hosts themselves, whatever the workload."""

import copy
from typing import Any

from maxtrn.errors import TrainingError, counted
from maxtrn.tools.report.text import figure
from maxtrn.tools.validate import nodes
from maxtrn.tools.validate.session import Session, Skipped


def _cpu_devices(session: Session) -> int | None:
    return next((work.job.settings.get("mesh.cpu_devices") for work in session.plan.cells if work.job), None)


def _probe(session: Session, name: str) -> list[dict[str, Any]]:
    if cause := session.work(name, "host", lambda rank: {"cpu_devices": _cpu_devices(session)}, joined=False):
        raise TrainingError(cause)
    found = session.heard(name, "host")
    for node, one in zip(session.nodes, found, strict=True):
        node.facts |= {"devices": f"{one['devices']} x {one['device']}", "jax": one["versions"]["jax"]}
    session.results.card.versions |= found[0]["versions"]
    return found


def _passed(problems: list[str], sentence: str) -> str:
    if problems:
        raise TrainingError("\n".join(problems))
    return sentence


def matmul(session: Session) -> str:
    found = session.probed = _probe(session, "matmul")
    # Before a host is named it gets a second try, so that a passing disturbance is not taken for a fault.
    if nodes.judge_matmul(copy.deepcopy(session.nodes), found, session.plan.probes):
        for one, again in zip(found, _probe(session, "matmul/again"), strict=True):
            one["tflops"] = max(one["tflops"], again["tflops"])
    speeds = dict.fromkeys(figure(pick(one["tflops"] for one in found), 3) for pick in (min, max))
    sentence = f"{' to '.join(speeds)} TFLOP/s a device, in {found[0]['precision']}."
    return _passed(nodes.judge_matmul(session.nodes, found, session.plan.probes), sentence)


def agreement(session: Session) -> str:
    found = session.probed or _probe(session, "agreement")
    devices = counted(sum(one["devices"] for one in found), "device")
    return _passed(nodes.judge_agreement(session.nodes, found), f"The sums of {devices} are the same as NumPy's.")


def _links(session: Session, name: str) -> list[dict[str, Any]]:
    details = {"cpu_devices": _cpu_devices(session), "mib": session.plan.probes.collective_mib}
    if cause := session.work(name, "links", lambda rank: details):
        raise TrainingError(cause)
    return session.heard(name, "collective")


def collective(session: Session) -> str:
    found = _links(session, "collective")
    if found[0]["devices"] < 2:
        raise Skipped("There is only one device.")
    # As for the products, a slow link gets a second try. A wrong sum gets none.
    if all(one["right"] for one in found) and nodes.judge_collective(
        copy.deepcopy(session.nodes), found, session.plan.probes
    ):
        for one, again in zip(found, _links(session, "collective/again"), strict=True):
            one["links"] = {peer: max(speed, again["links"][peer]) for peer, speed in one["links"].items()}
            one |= {"gb_per_second": max(one["gb_per_second"], again["gb_per_second"]), "right": again["right"]}
    speed = figure(min(one["gb_per_second"] for one in found), 3)
    sentence = f"{speed} GB/s of bus bandwidth, for {found[0]['mib']:g} MiB on each of {found[0]['devices']} devices."
    return _passed(nodes.judge_collective(session.nodes, found, session.plan.probes), sentence)
