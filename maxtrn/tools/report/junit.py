"""Writes the checks of a validation as JUnit XML, which CI servers display."""

import math
from collections.abc import Sequence
from xml.etree import ElementTree

from maxtrn.tools.report.gauges import Gauge
from maxtrn.tools.report.results import Check, Metric, Results, Stage
from maxtrn.tools.report.text import one_line, shortened, visible

ROOT_NAME = "maxtrn"
_LOG_CHARACTERS = 16_000


def junit_xml(results: Results) -> bytes:
    """Returns one test suite, with a case for each stage, metric and faulty node. A RECORD counts as a pass."""
    card = results.card
    checks = list(results.checks())
    suite_name = card.suite or ROOT_NAME
    root = ElementTree.Element("testsuites", {"name": ROOT_NAME, **_totals(checks)})
    suite = _add_element(root, "testsuite", name=suite_name, **_totals(checks))

    facts = {"engine": card.engine, "workload": card.workload, "image": card.image, "hosts": ", ".join(card.hosts)}
    notices = [("notice", notice) for notice in card.notices]
    properties = _add_element(suite, "properties")
    for name, value in [*facts.items(), *card.versions.items(), *notices]:
        if value:
            _add_element(properties, "property", name=name, value=value)
    for check in checks:
        _add_case(suite, check, f"{suite_name}.{check.group}s")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add_element(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {key: visible(str(value)) for key, value in attributes.items()})
    element.text = visible(text) or None
    return element


def _seconds(check: Check) -> float:
    return check.source.seconds if isinstance(check.source, Stage) and math.isfinite(check.source.seconds) else 0.0


def _totals(checks: Sequence[Check]) -> dict[str, str]:
    statuses = [check.status for check in checks]
    return {
        "tests": str(len(checks)),
        "failures": str(statuses.count("FAIL")),
        "errors": "0",
        "skipped": str(statuses.count("SKIP")),
        "time": f"{sum(map(_seconds, checks)):.3f}",
    }


def _details(check: Check) -> str:
    """Returns a metric's value and limit, or a stage's logs."""
    source = check.source
    if isinstance(source, Metric):
        gauge = Gauge.of(source)
        return gauge.with_limit(f"{source.name} = {gauge.actual} {source.unit}".rstrip() if gauge.actual else "")
    if isinstance(source, Stage):
        return "\n".join(f"--- {log.name}\n{shortened(log.text, _LOG_CHARACTERS)}" for log in source.logs)
    return ""


def _add_case(suite: ElementTree.Element, check: Check, classname: str) -> None:
    name = f"{check.name}[{check.owner}]" if check.owner else check.name
    case = _add_element(suite, "testcase", classname=classname, name=name, time=f"{_seconds(check):.3f}")
    output = _details(check)
    if check.status in ("FAIL", "SKIP"):
        message = check.message or (output if isinstance(check.source, Metric) else "")
        _add_element(case, "failure" if check.status == "FAIL" else "skipped", message, message=one_line(message))
    else:
        output = "\n".join(text for text in (check.message, output) if text)
    if output:
        _add_element(case, "system-out", output)
