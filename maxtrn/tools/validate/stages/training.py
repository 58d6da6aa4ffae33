"""The stages that train, and those that judge what was trained."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from maxtrn.errors import TrainingError, counted
from maxtrn.tools.launch.host_tasks import fetch
from maxtrn.tools.report.results import Metric
from maxtrn.tools.report.text import figure
from maxtrn.tools.validate import fabric, messages, nodes
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.gates import curve, verdicts
from maxtrn.tools.validate.gates.aorta import Rank, gate_traces, read_ranks
from maxtrn.tools.validate.plan import Work
from maxtrn.tools.validate.session import Recorded, Session, Skipped, slug
from maxtrn.tools.validate.stages.runs import Run, exit_gate, require, run_job, run_script, start_script

_TRACED_STEPS, _STEPS_BEFORE_TRACE = 4, 3
_BEYOND_DOUBT = 2  # Times the limit. A rank that is less slow than this gets a second try.
_NETWORK_ERRORS = "hosts_with_network_errors"
_UNTRAINED = "The cell did not train to its end."


def smoke(session: Session) -> str:
    plan = session.plan
    if not plan.smoke or not (plan.smokes or "smoke" in plan.stages):
        raise Skipped("smoke.enabled is false.")
    if plan.smoke.refusal:
        raise Skipped(plan.smoke.refusal)
    job, trial = plan.smoke.job, plan.smoke.trial
    require((run_job(session, "smoke", job) if job else run_script(session, "smoke", trial)).gates)
    return f"{counted(plan.smoke.steps, 'step')}, with no error."


def training(session: Session, work: Work) -> str:
    if work.refusal:
        raise Skipped(work.refusal)
    plan, key, cell = session.plan, work.trial.key, session.cell(work.trial)
    name = f"training-{slug(key)}"
    if isinstance(plan.framework, Aorta) and not work.job:
        return _run_aorta(session, name, work)
    counters = session.shell(f"{name}/counters-before", fabric.counters_script()) if plan.counts_errors else []
    run = _run_traced(session, name, work, work.job) if work.job else run_script(session, name, work.trial)
    cell.metrics += run.gates
    cell.curves = run.history.curves()
    if not any(gate.status == "FAIL" for gate in run.gates):
        session.histories[key] = run.history
        cell.metrics += _compare_ranks(session, name, work, run) if work.job else []
    # Also after a failure, of which they may be the cause.
    cell.metrics += [_network_errors(session, name, counters)] if counters else []
    require(cell.metrics)
    if not (losses := run.history.values("loss")).size:
        raise TrainingError("The log has steps, and none of them has a loss.")
    return f"{counted(work.steps, 'step')}; the loss went from {figure(losses[0])} to {figure(losses[-1])}."


def _traced(job: Job) -> Job:
    """A few steps after the measured ones are traced, to see which rank the others wait for."""
    extra = {"train.steps": job.steps + _TRACED_STEPS, "train.profile_start": job.steps + 1}
    extra |= {"train.profile_steps": _TRACED_STEPS}
    return job.changed(job.steps, settings={"optimizer.decay_steps": job.steps, **job.settings, **extra})


def _run_traced(session: Session, name: str, work: Work, job: Job) -> Run:
    if len(session.hosts) > 1 and not job.settings.get("train.profile_start"):
        job = _traced(job)
    run, card = run_job(session, name, job), session.results.card
    shown = {key: value for key, value in work.job.settings.items() if key != "run.dir"} if work.job else {}
    session.cell(work.trial).config = shown | {"data.batch_size": run.facts.get("batch_size")}
    if facts := run.facts:
        card.facts["Devices"] = f"{facts['devices']} x {facts['device']}"
        card.facts["Model"] = f"{facts['parameters']:,} parameters; mesh {facts['mesh']}"
    return run


def _network_errors(session: Session, name: str, before: Sequence[str]) -> Metric:
    try:
        after = session.shell(f"{name}/counters-after", fabric.counters_script())
    except TrainingError as error:
        return Metric(_NETWORK_ERRORS, None, "FAIL", tier="stability", reason=f"The counters were not read. {error}")
    if not any(map(fabric.error_counters, before)):
        return Metric(
            _NETWORK_ERRORS, None, "SKIP", tier="stability", reason="No host has an adapter that counts them."
        )
    rises = map(fabric.risen_errors, before, after)
    faults = [
        nodes.flag(node, "dropping", f"Its error counters rose during training: {', '.join(own[:8])}.")
        for node, own in zip(session.nodes, rises, strict=True)
        if own
    ]
    return nodes.at_most(_NETWORK_ERRORS, len(faults), 0, " ".join(faults))


def _compare_ranks(session: Session, name: str, work: Work, run: Run) -> list[Metric]:
    key, hosts = work.trial.key, range(len(session.hosts))
    if len(hosts) == 1 and not isinstance(session.plan.framework, Aorta):
        return []
    traces = session.heard(name, "trace")
    ranks = [
        [Rank(**rank | {"name": f"{node.name}, device {index}"}) for index, rank in enumerate(trace["ranks"])]
        for node, trace in zip(session.nodes, traces, strict=True)
    ]
    session.traces[key] = [rank for own in ranks for rank in own], run.facts["devices"]
    if len(hosts) == 1:
        return []
    rows = [messages.heard(session.log(name, rank), "row") for rank in hosts]
    same = nodes.judge_losses(session.nodes, [[row.get("loss") for row in own] for own in rows], key)
    if not (seconds := _own_seconds(traces)):
        reason = next((trace["error"] for trace in traces if "error" in trace), "The traces show no collectives.")
        return [same, Metric("rank_slowdown", None, "SKIP", "x", tier="throughput", reason=reason)]
    limit = session.plan.probes.slowdown(run.facts["platform"])
    first = nodes.judge_balance(copy.deepcopy(session.nodes), seconds, limit, key)
    # So few steps can be thrown by one disturbance, though not by much.
    if work.job and first.status == "FAIL" and (first.actual or 0) < _BEYOND_DOUBT * limit:
        require(run_job(session, f"{name}/again", _traced(work.job.changed(_STEPS_BEFORE_TRACE))).gates)
        seconds = list(map(min, seconds, _own_seconds(session.heard(f"{name}/again", "trace")) or seconds))
    return [same, nodes.judge_balance(session.nodes, seconds, limit, key)]


def _own_seconds(traces: Sequence[Mapping[str, Any]]) -> list[float]:
    """Each host's time in a step outside collectives; none unless every trace shows collectives."""
    hosts = [[Rank(**rank) for rank in trace["ranks"]] for trace in traces]
    if not all(own and all(rank.communication for rank in own) for own in hosts):
        return []
    own_ms = [max(rank.total - rank.communication + rank.overlap for rank in own) for own in hosts]
    return [ms / 1000 / trace["steps"] for ms, trace in zip(own_ms, traces, strict=True)]


def _run_aorta(session: Session, name: str, work: Work) -> str:
    """Its log has no steps to judge. Its traces are fetched, since its image has no maxtrn to read them."""
    plan, cell = session.plan, session.cell(work.trial)
    cell.metrics.append(exit_gate(start_script(session, name, work.trial)))
    require(cell.metrics)
    folders = {}
    for rank, (node, host) in enumerate(zip(session.nodes, session.hosts, strict=True)):
        there, here = f"{session.remote}/{name}/node{rank}/torch_profiler", session.folder / name / f"node{rank}"
        folders[node.name] = fetch(host, there, here, plan.container)
    ranks = read_ranks(folders)
    session.traces[work.trial.key] = ranks, len(session.hosts) * plan.framework.devices_per_host
    return f"{counted(work.steps, 'step')}, with traces of {counted(len(ranks), 'rank')}."


def _judged(session: Session, work: Work, rows: Sequence[Metric]) -> str:
    session.cell(work.trial).metrics += rows
    require(rows)
    statuses = [row.status for row in rows]
    if "PASS" in statuses:
        others = len(rows) - statuses.count("PASS")
        return (
            f"{counted(statuses.count('PASS'), 'gate')} passed"
            + f"; {others} more recorded or skipped" * bool(others)
            + "."
        )
    if "RECORD" in statuses:
        raise Recorded(f"{counted(statuses.count('RECORD'), 'figure')} recorded, and none judged.")
    raise Skipped(next((row.reason for row in rows), "Nothing was measured."))


def metrics(session: Session, work: Work) -> str:
    plan, key = session.plan, work.trial.key
    specs = plan.limits.specs(key)
    if not isinstance(plan.framework, Aorta):
        if key not in session.histories:
            raise Skipped(work.refusal or _UNTRAINED)
        return _judged(session, work, verdicts.thresholds_met(session.histories[key], specs, plan.rules))
    if key not in session.traces:
        raise Skipped(_UNTRAINED)
    ranks, expected = session.traces[key]
    if not ranks:
        raise TrainingError("No rank left a trace with an operation in it. See each one's log.")
    found, each = gate_traces(key, ranks, specs, plan.rules.enforce, expected)
    session.results.nodes = [*session.nodes, *each]
    return _judged(session, work, found.metrics)


def loss_curve(session: Session, work: Work) -> str:
    if work.trial.key not in session.histories:
        raise Skipped(work.refusal or _UNTRAINED)
    return _judged(session, work, curve.loss_curve(session.histories[work.trial.key], session.plan.rules))
