"""The checks as JUnit XML, which CI servers show."""

import math
from collections.abc import Sequence
from xml.etree import ElementTree

from maxtrn.tools.report.gauges import Gauge
from maxtrn.tools.report.results import Check, Metric, Results, Stage
from maxtrn.tools.report.text import one_line, shortened, visible

NAME = "maxtrn"
_LOG_CHARACTERS = 16_000


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {key: visible(str(value)) for key, value in attributes.items()})
    element.text = visible(text) or None
    return element


def _seconds(check: Check) -> float:
    return check.source.seconds if isinstance(check.source, Stage) and math.isfinite(check.source.seconds) else 0.0


def _totals(checks: Sequence[Check]) -> dict[str, str]:
    statuses = [check.status for check in checks]
    counts = {"tests": len(checks), "failures": statuses.count("FAIL"), "errors": 0, "skipped": statuses.count("SKIP")}
    return {**{key: str(count) for key, count in counts.items()}, "time": f"{sum(map(_seconds, checks)):.3f}"}


def _output(check: Check) -> str:
    source = check.source
    if isinstance(source, Metric):
        gauge = Gauge.of(source)
        measured = f"{source.name} = {gauge.actual} {source.unit}".rstrip() if gauge.actual else ""
        return measured + f", expected {gauge.expected}" * bool(gauge.expected)
    logs = source.logs if isinstance(source, Stage) else []
    return "\n".join(f"--- {log.name}\n{shortened(log.text, _LOG_CHARACTERS)}" for log in logs)


def _case(suite: ElementTree.Element, check: Check, classname: str) -> None:
    name = f"{check.name}[{check.owner}]" if check.owner else check.name
    case = _add(suite, "testcase", classname=classname, name=name, time=f"{_seconds(check):.3f}")
    output = _output(check)
    message = check.message or (output if isinstance(check.source, Metric) else "")
    if check.status in ("FAIL", "SKIP"):
        _add(case, "failure" if check.status == "FAIL" else "skipped", message, message=one_line(message))
    else:
        output = "\n".join(filter(None, [check.message, output]))
    if output:
        _add(case, "system-out", output)


def junit_xml(results: Results) -> bytes:
    """One test suite, with a case for each stage, metric and faulty node. What was only recorded passes."""
    card, checks = results.card, list(results.checks())
    root = ElementTree.Element("testsuites", {"name": NAME, **_totals(checks)})
    suite = _add(root, "testsuite", name=card.suite or NAME, **_totals(checks))
    facts = {"engine": card.engine, "workload": card.workload, "image": card.image, "hosts": ", ".join(card.hosts)}
    properties = _add(suite, "properties")
    for name, value in [*facts.items(), *card.versions.items(), *(("notice", notice) for notice in card.notices)]:
        if value:
            _add(properties, "property", name=name, value=value)
    for check in checks:
        _case(suite, check, f"{card.suite or NAME}.{check.group}s")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"
