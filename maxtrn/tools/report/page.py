"""The page: one file, which asks for nothing else and may run only its own script."""

import base64
import collections
import datetime
import functools
import hashlib
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from maxtrn.errors import counted
from maxtrn.tools.report import panels
from maxtrn.tools.report.gauges import Gauge, bars, better
from maxtrn.tools.report.results import Results, overall
from maxtrn.tools.report.stored import FORMAT, MOST_BYTES, VERSION, plain
from maxtrn.tools.report.text import duration, visible
from maxtrn.tools.report.thinning import fitted
from maxtrn.version import __version__

GENERATOR = "maxtrn report"
PAGE_BYTES = 10_000_000
# They become one module, in this order.
_SCRIPTS = ("text.js", "axes.js", "chart.js", "csv.js", "viewer.js", "baseline.js", "tables.js", "page.js")
_STYLES = ("base.css", "deck.css", "viewer.css")
_LONGEST_TEXT = 3000


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"


def _shown(value: Any) -> Any:
    """Everything that a template prints passes through here, and is escaped afterwards."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return _clipped(visible(value), _LONGEST_TEXT)
    return value


def _bundle(names: tuple[str, ...]) -> tuple[Markup, str]:
    """The files' text, and the hash by which the Content-Security-Policy allows just that."""
    text = "\n".join(
        resources.files("maxtrn.tools.report").joinpath(f"static/{name}").read_text("utf-8") for name in names
    )
    return Markup(text), f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _moment(seconds: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError, OSError):
        return ""


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maxtrn.tools.report"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"counted": counted, "duration": duration, "moment": _moment, "overall": overall}
    environment.filters |= {"clipped": _clipped, "whole": lambda text: escape(visible(text))}
    (script, script_hash), (style, style_hash) = _bundle(_SCRIPTS), _bundle(_STYLES)
    policy = (
        f"default-src 'none'; script-src {script_hash}; style-src {style_hash}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    fixed = {"script": script, "style": style, "policy": Markup(policy), "generator": f"{GENERATOR} {__version__}"}
    environment.globals |= {"panels": panels, "bars": bars, "zip": zip}
    return environment.get_template("page.html", globals=fixed)


def _metric(gauge: Gauge) -> dict[str, Any]:
    fields = {name: getattr(gauge.metric, name) for name in ("name", "actual", "status", "unit", "tier", "reason")}
    found = {**fields, "expected": gauge.expected, "better": better(gauge.metric)}
    return {name: value for name, value in found.items() if value != ""}


def _data(cells: list[panels.Entry]) -> dict[str, Any]:
    """What the script needs. The rest of the page is there without it."""
    shown = [
        {
            **{"key": entry.cell.key, "label": entry.label, "note": entry.note},
            **{"metrics": [*map(_metric, entry.gauges)], "curves": entry.cell.curves},
        }
        for entry in cells
    ]
    return plain({"format": FORMAT, "version": VERSION, "mostBytes": MOST_BYTES, "cells": shown})


def _render(results: Results) -> str:
    cells, counts = panels.entries(results), collections.Counter(check.status for check in results.checks())
    return _template().render(results=results, card=results.card, cells=cells, counts=counts, data=_data(cells))


def render(results: Results) -> tuple[str, Results]:
    """The page, and what it holds of `results`. Curves and logs give way to tables, which are never cut."""
    for scale in (1.0, 0.5, 0.2, 0.05):
        text = _render(shown := fitted(results, scale))
        if len(text.encode()) < PAGE_BYTES:
            break
    return text, shown
