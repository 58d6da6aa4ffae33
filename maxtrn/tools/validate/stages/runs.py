"""One training run on the hosts, by either engine, and what its logs say."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from maxtrn.errors import TrainingError
from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate import messages
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.frameworks.base import Trial
from maxtrn.tools.validate.gates.formats import SPEED, TFLOPS
from maxtrn.tools.validate.gates.history import History
from maxtrn.tools.validate.gates.reading import read_log
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.gates.verdicts import health
from maxtrn.tools.validate.session import Session


@dataclasses.dataclass
class Run:
    history: History
    gates: list[Metric]  # That it ended well, and whatever a stage adds.
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # What maxtrn said as it started.


def require(gates: Sequence[Metric]) -> None:
    if failed := [gate.reason for gate in gates if gate.status == "FAIL"]:
        raise TrainingError("\n".join(failed))


def exit_gate(cause: str) -> Metric:
    return Metric("ranks_exited_cleanly", None, "FAIL" if cause else "PASS", tier="stability", reason=cause)


def _logs(session: Session, name: str, first: int = 0) -> dict[str, Any]:
    ranks = sorted(range(len(session.hosts)), key=lambda rank: rank != first)
    return {session.nodes[rank].name: session.log(name, rank) for rank in ranks}


def start_script(session: Session, name: str, trial: Trial) -> str:
    """Run the framework's own command on each host. Returns the cause of a failure, if any."""
    scripts = [session.plan.framework.script(trial, session.place(rank, name)) for rank in range(len(session.hosts))]
    commands = [session.command(name, rank, ["bash", "-c", script]) for rank, script in enumerate(scripts)]
    (session.folder / name).mkdir(parents=True, exist_ok=True)
    for rank, command in enumerate(commands):
        session.log(name, rank).with_suffix(".command").write_text(command.describe() + "\n")
    return session.run(name, commands, together=True)[1]


def run_script(session: Session, name: str, trial: Trial) -> Run:
    framework, hosts = session.plan.framework, len(session.hosts)
    cause = start_script(session, name, trial)
    sizes = {"steps": trial.steps, "devices": hosts * framework.devices_per_host, **framework.sizes(trial)}
    rules = dataclasses.replace(session.plan.rules, **sizes)  # type: ignore[arg-type]
    speaker = framework.speaker(trial, hosts)
    history = read_log(_logs(session, name, speaker), rules)
    # Some frameworks' other hosts print no steps, or only some.
    history.last_steps = {key: step for key, step in history.last_steps.items() if key == session.nodes[speaker].name}
    return Run(history, [exit_gate(cause), *health(history, rules)])


def run_job(session: Session, name: str, job: Job, shared: str | None = None) -> Run:
    """Each rank has a run directory of its own, unless they are to save to one that is `shared`."""

    def details(rank: int) -> dict[str, Any]:
        settings = {**job.settings, "run.dir": shared or f"{session.remote}/{name}/node{rank}"}
        return dataclasses.asdict(dataclasses.replace(job, settings=settings))

    cause, log = session.work(name, "train", details), session.log(name, 0)
    facts, metrics = next(iter(messages.heard(log, "start")), {}), log.with_name("metrics.jsonl")
    with metrics.open("w") as file:
        for row in messages.heard(log, "row"):
            if "tokens_per_second" in row:
                row[SPEED] = row["tokens_per_second"] / facts["devices"]
                row[TFLOPS] = row[SPEED] * facts["flops_per_token"] / 1e12
            file.write(json.dumps(row) + "\n")
    sizes = (facts.get(key, 0) for key in ("devices", "batch_size", "seq_len"))
    rules: Rules = dataclasses.replace(
        session.plan.rules, steps=job.steps, **dict(zip(("devices", "global_batch", "seq_len"), sizes, strict=True))
    )
    history = read_log({"the first rank": metrics, **_logs(session, name)}, rules)
    for end in messages.heard(log, "end"):
        history.notes |= {"mem_usage": end["memory_share"], "mem_usage_gb": end["memory_gib"]}
    return Run(history, [exit_gate(cause), *health(history, rules)], facts)
