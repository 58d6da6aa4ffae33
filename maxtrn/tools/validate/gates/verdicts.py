"""The gates of one training run, as rows of the report."""

import dataclasses

from maxtrn.tools.report.results import Cell, Metric
from maxtrn.tools.validate.gates.curve import loss_curve
from maxtrn.tools.validate.gates.formats import TITLES
from maxtrn.tools.validate.gates.history import History
from maxtrn.tools.validate.gates.metrics import catalogue, framework_of, measure
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.gates.thresholds import Specs, dimensions, judge

_SHOWN = 5


def _finished(history: History, rules: Rules) -> Metric:
    notes, last = history.notes, history.last_step
    total = rules.steps or int(notes.get("steps", 0))
    taken = 0 if last is None else last + 1 - history.origin
    row = Metric("steps_finished", taken, "FAIL", "steps", "min" if total else "", total or None, tier="stability")
    logged = history.steps("loss")[-2:]
    # Megatron and TorchTitan log every so many steps, and not the last for being the last.
    unlogged = int(logged[-1] - logged[0]) if logged.size and "done" in notes else 0
    behind = [name for name, step in history.last_steps.items() if step != last]
    place = f"after {taken:,} of {total:,} steps" if total else f"after {taken:,} steps"
    if last is None:
        row.reason = f"The log has no training step of {', '.join(TITLES.values())}: it ends before the first."
    elif history.unfinished:
        row.reason = f"The log ends early, {place}. {history.unfinished}"
    elif "stopped" in notes and not 0 < total <= taken:
        row.reason = f"The log ends early: the trainer says that it stopped, {place}."
    elif "enough" not in notes and taken < total and total - taken >= unlogged:
        row.reason = f"The log ends early, {place}."
    elif behind:
        row.reason = f"The log of {behind[0]} ends early, at step {history.last_steps[behind[0]]:,} of {last:,}."
    elif total or "done" in notes or "enough" in notes:
        row.status, row.limit = "PASS", min(total, taken) or None
    else:
        row.status, row.reason = "SKIP", "The log does not say how long the run was to be. Give --steps to check that."
    return row


def _count(name: str, count: int, reason: str) -> Metric:
    return Metric(name, count, "FAIL" if count else "PASS", "lines", "max", 0, tier="stability", reason=reason)


def health(history: History, rules: Rules) -> list[Metric]:
    """Whether the run came to its end, stayed finite and printed no error. No setting turns these off."""
    hits = history.errors
    errors = "; ".join(map(str, hits[:_SHOWN])) + f"; and {len(hits) - _SHOWN} more" * (len(hits) > _SHOWN)
    return [
        _finished(history, rules),
        _count("not_finite", history.not_finite, history.first_not_finite),
        _count("error_patterns", history.error_lines, errors),
    ]


def thresholds_met(history: History, specs: Specs, rules: Rules) -> list[Metric]:
    """A row for each threshold, and for each other metric that the log gives."""
    framework = framework_of(history, rules)
    named = {*specs, *(spec.reference for spec in specs.values())}
    abouts = {
        name: about
        for name, about in catalogue(framework).items()
        if about.framework in ("", framework) or name in named
    }
    return judge(measure(history, rules), specs, abouts, rules.enforce)


def with_sizes(rules: Rules, key: str) -> Rules:
    """A cell's key, such as `NNODES=2,STEPS=30,GBS=48`, gives the sizes that `rules` lacks."""
    given = {name.upper(): value for name, value in dimensions(key).items() if value.isdecimal()}
    fields = {"STEPS": "steps", "NNODES": "nodes", "GBS": "global_batch", "SEQLEN": "seq_len", "SL": "seq_len"}
    sizes: dict = {field: getattr(rules, field) or given[name] for name, field in fields.items() if name in given}
    return dataclasses.replace(rules, **sizes)


def gate(key: str, history: History, specs: Specs, rules: Rules) -> Cell:
    rows = [*health(history, rules), *thresholds_met(history, specs, rules), *loss_curve(history, rules)]
    return Cell(key, dimensions(key), rows, history.curves())
