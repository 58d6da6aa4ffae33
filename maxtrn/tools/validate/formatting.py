"""A plan and its results in words: for the report's notices, and for a terminal."""

import json
import shlex
from collections.abc import Iterator, Sequence

from maxtrn.errors import counted
from maxtrn.storage.files import HIDDEN
from maxtrn.tools.launch.variables import is_secret
from maxtrn.tools.report.gauges import Gauge
from maxtrn.tools.report.results import Results
from maxtrn.tools.report.text import visible
from maxtrn.tools.validate.plan import Plan, Request
from maxtrn.tools.validate.session import Session, slug


def command(request: Request) -> str:
    """With the overrides, since one of them can loosen any gate. The files have rows of their own."""
    words = ["maxtrn", "validate", "run", request.suite, *request.stages]
    for key, _, text in (override.partition("=") for override in request.overrides):
        words.append(f"{key}={HIDDEN if is_secret(key.replace('.', '_'), text) else text}")
    words += [f"--cell={key}" for key in request.cells] + [f"--engine={request.engine}"] * bool(request.engine)
    switches = {"--shrink": request.shrink, "--no-container": request.no_container, "--calibrate": request.calibrate}
    return shlex.join(words + [name for name, is_on in switches.items() if is_on])


def notices(plan: Plan) -> list[str]:
    found = []
    if plan.swapped:
        found.append(f"This ran on maxtrn in place of {plan.framework.title}, and says nothing of that framework.")
    if plan.request.shrink:
        found.append("The workload was shrunk, so its speeds and losses are not those of the config's own.")
    elif any(work.job and work.job.changes for work in plan.cells):
        found.append("The workload was changed by overrides, which the run card lists.")
    if plan.request.stages:
        found.append(f"Only these stages were asked for: {', '.join(dict.fromkeys(plan.stages))}.")
    if len(plan.cells) < plan.sweep_size:
        found.append(f"Only {len(plan.cells)} of the sweep's {plan.sweep_size} cells ran.")
    found += [f"{work.trial.key} was not run. {work.refusal}" for work in plan.cells if work.refusal]
    return [*found, *plan.notices, *plan.limits.notices]


def differences(plan: Plan) -> dict[str, str]:
    """How what ran differs from the config, as rows of the run card."""
    jobs = [work.job for work in plan.cells if work.job]
    rows = {
        "Data": ["generated text, as bytes" for job in jobs if "data.train" not in job.settings],
        "Shrunk or overridden": [change for job in jobs for change in job.changes],
        "Not carried over to maxtrn": [key for work in plan.cells for key in work.dropped],
        "Keys not used": plan.unused,
    }
    return {name: ", ".join(dict.fromkeys(values)) for name, values in rows.items()}


def rehearsal(session: Session) -> Iterator[str]:
    """What each cell would run."""
    plan = session.plan
    yield from (f"# {line}" for line in notices(plan))
    yield from (f"# {name}: {value}" for name, value in differences(plan).items() if value)
    for work in plan.cells:
        name = f"training-{slug(work.trial.key)}"
        if work.job:
            rows = {"rows_per_device": work.job.rows_per_device} if work.job.rows_per_device else {}
            values = (
                (key, x if isinstance(x, str) else json.dumps(x)) for key, x in (work.job.settings | rows).items()
            )
            yield f"\n# {work.trial.key}, on maxtrn\n{shlex.join(f'{key}={text}' for key, text in values)}"
        for rank, node in enumerate(session.nodes if not plan.on_maxtrn else ()):
            script = plan.framework.script(work.trial, session.place(rank, name))
            where = f", in {plan.container.image}" if plan.container else ""
            yield f"\n# {work.trial.key}, on {node.name}{where}\n{script}"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def table(results: Results) -> str:
    """Each metric of each node and cell, under its owner's name."""
    lines = []
    owners = [(node.name, node.metrics) for node in results.nodes] + [(c.key, c.metrics) for c in results.cells]
    for name, metrics in owners:
        gauges = [Gauge.of(metric, metrics) for metric in metrics]
        rows = [(g.metric.status, g.metric.name, g.actual, g.metric.unit, g.expected) for g in gauges]
        lines += [name, *_columns(rows), ""] if rows else []
    return visible("\n".join(lines).rstrip())


def verdict(results: Results) -> str:
    """The notices, the verdict and its reasons. A stage repeats those of its gates, which are given only once."""
    checks = list(results.checks())
    stages = [check for check in checks if check.group == "stage" and check.status == "FAIL"]
    failed = stages or [check for check in checks if check.status == "FAIL"]
    reasons = [f"  {check.name}{f'[{check.owner}]' * bool(check.owner)}: {check.message}" for check in failed]
    counts = {status: sum(check.status == status for check in checks) for status in ("PASS", "FAIL", "SKIP")}
    tally = f"{counted(counts['PASS'], 'check')} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"
    flagged = [f"  {node.name} is {node.flag}." for node in results.nodes if node.flag]
    lines = [
        *results.card.notices,
        f"{results.verdict}: {tally}.",
        *flagged,
        *(r.replace("\n", "\n    ") for r in reasons),
    ]
    return visible("\n".join(lines))
