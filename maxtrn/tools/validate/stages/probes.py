"""The stages that measure the hosts themselves, whatever the workload.

A host that seems slow is measured a second time before it is named, so that a passing disturbance is not taken for a
fault. The first judgement is made on a copy of the nodes, to keep it out of the report.
"""

import copy
from typing import cast

from maxtrn.errors import TrainingError, counted
from maxtrn.tools.report.text import figure
from maxtrn.tools.validate import diagnosis
from maxtrn.tools.validate.messages import CollectiveProbe, HostProbe
from maxtrn.tools.validate.session import Session, StageSkipped


def matmul(session: Session) -> str:
    """Times matrix products on each host alone."""
    settings = session.plan.probe_settings
    probes = _probe_hosts(session, "matmul")
    session.host_probes = probes
    if diagnosis.judge_matmul(copy.deepcopy(session.nodes), probes, settings):
        for probe, second in zip(probes, _probe_hosts(session, "matmul/again"), strict=True):
            probe["tflops"] = max(probe["tflops"], second["tflops"])
    _fail_if_any(diagnosis.judge_matmul(session.nodes, probes, settings))
    slowest = figure(min(probe["tflops"] for probe in probes), 3)
    fastest = figure(max(probe["tflops"] for probe in probes), 3)
    speeds = slowest if slowest == fastest else f"{slowest} to {fastest}"
    return f"{speeds} TFLOP/s a device, in {probes[0]['precision']}."


def agreement(session: Session) -> str:
    """Compares each device's arithmetic with NumPy's."""
    probes = session.host_probes or _probe_hosts(session, "agreement")
    _fail_if_any(diagnosis.judge_agreement(session.nodes, probes))
    devices = sum(probe["devices"] for probe in probes)
    return f"The sums of {counted(devices, 'device')} are the same as NumPy's."


def collective(session: Session) -> str:
    """Times an all-reduce over all the devices and between neighbouring hosts, and checks its sum."""
    settings = session.plan.probe_settings
    probes = _probe_collective(session, "collective")
    if probes[0]["devices"] < 2:
        raise StageSkipped("There is only one device.")
    sums_are_right = all(probe["right"] for probe in probes)  # A wrong sum gets no second try.
    if sums_are_right and diagnosis.judge_collective(copy.deepcopy(session.nodes), probes, settings):
        for probe, second in zip(probes, _probe_collective(session, "collective/again"), strict=True):
            probe["links"] = {peer: max(speed, second["links"][peer]) for peer, speed in probe["links"].items()}
            probe["gb_per_second"] = max(probe["gb_per_second"], second["gb_per_second"])
            probe["right"] = second["right"]
    _fail_if_any(diagnosis.judge_collective(session.nodes, probes, settings))
    speed = figure(min(probe["gb_per_second"] for probe in probes), 3)
    return f"{speed} GB/s of bus bandwidth, for {probes[0]['mib']:g} MiB on each of {probes[0]['devices']} devices."


def _fail_if_any(problems: list[str]) -> None:
    if problems:
        raise TrainingError("\n".join(problems))


def _cpu_devices(session: Session) -> int | None:
    """Returns the number of virtual CPU devices that the cells train on, so that the probes measure the same."""
    return next((cell.workload.settings.get("mesh.cpu_devices") for cell in session.plan.cells if cell.workload), None)


def _probe_hosts(session: Session, name: str) -> list[HostProbe]:
    arguments = {"cpu_devices": _cpu_devices(session)}
    if failure := session.run_workers(name, "host", [arguments for _ in session.ranks], joined=False):
        raise TrainingError(failure)
    probes = cast(list[HostProbe], session.last_messages(name, "host"))
    for node, probe in zip(session.nodes, probes, strict=True):
        node.facts["devices"] = f"{probe['devices']} x {probe['device']}"
        node.facts["jax"] = probe["versions"]["jax"]
    session.results.card.versions |= probes[0]["versions"]
    return probes


def _probe_collective(session: Session, name: str) -> list[CollectiveProbe]:
    arguments = {"cpu_devices": _cpu_devices(session), "mib": session.plan.probe_settings.collective_mib}
    if failure := session.run_workers(name, "links", [arguments for _ in session.ranks]):
        raise TrainingError(failure)
    return cast(list[CollectiveProbe], session.last_messages(name, "collective"))
