"""`maxtrn validate list | run | log`."""

import argparse
import contextlib
import dataclasses
import datetime
import itertools
import json
import signal
import threading
from pathlib import Path

from maxtrn.cli.arguments import at_least, printable
from maxtrn.errors import InputError, suggest
from maxtrn.logs import log, logging_to
from maxtrn.storage.files import make_folder
from maxtrn.storage.s3 import is_url
from maxtrn.tools.report.results import Results
from maxtrn.tools.report.writing import destination, write_report
from maxtrn.tools.validate import formatting
from maxtrn.tools.validate.gates.calibration import MARGIN_PCT
from maxtrn.tools.validate.gates.existing import validate_log
from maxtrn.tools.validate.gates.rules import Rules
from maxtrn.tools.validate.plan import Plan, Request
from maxtrn.tools.validate.running import run_suite
from maxtrn.tools.validate.session import Session
from maxtrn.tools.validate.suites import STAGES, SUITES, find_suite

_USAGE = """maxtrn validate list [SUITE]
       maxtrn validate run SUITE [STAGE ...] [KEY=VALUE ...] [--cluster_file F] [--config_file F] [--html F]
       maxtrn validate log FILE ... --thresholds F [--cell KEY] [--html F]"""
_GUIDE = """overrides:
  model.layers=2             one of maxtrn's settings, for every cell that maxtrn runs
  container.image=my/image   a key of the suite's config

examples:
  maxtrn validate run maxtrn_single
  maxtrn config copy maxtrn_distributed --output mine.json
  maxtrn validate run maxtrn_distributed --cluster_file hosts.json --config_file mine.json --calibrate
  maxtrn validate run megatron_single --config_file cvs.json --engine maxtrn --shrink

The exit status is 0 if nothing failed, 1 if a stage or a gate did, and 2 for bad input."""
_OF_RUN = (
    *("cluster_file", "config_file", "engine", "shrink", "image", "no_container", "python", "workspace"),
    *("log_file", "dry_run"),
)
_OF_LOG, _OF_BOTH = ("steps", "devices", "nodes"), ("thresholds", "cells", "html", "calibrate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.formatter_class, parser.epilog = _USAGE, argparse.RawDescriptionHelpFormatter, _GUIDE
    parser.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--html", metavar="FILE", help="the report, with results.json and junit.xml beside it")
    add("--thresholds", metavar="FILE", help="the threshold file; for run, in place of the config's")
    add("--cell", dest="cells", metavar="KEY", action="append", default=[], help="only this cell of the sweep")
    add("--calibrate", action="store_true", help="write the threshold file from this run, if it is a good one")
    add("--margin", metavar="PCT", type=at_least(0, float), default=MARGIN_PCT, help="of calibration. Default: 10")
    # CVS passes these to pytest. Here the page is always self-contained, and the progress always shown.
    add("--self-contained-html", "-s", "-v", action="count", help=argparse.SUPPRESS)
    add("--capture", "--log-level", help=argparse.SUPPRESS)
    add = parser.add_argument_group("run").add_argument
    add("--cluster_file", "--cluster-file", metavar="FILE", help="CVS's, or a list of hosts. Default: this machine")
    add("--config_file", "--config-file", metavar="FILE", help="a suite's config; see `maxtrn config list`")
    add("--engine", metavar="NAME", help="maxtrn: run another framework's workload on maxtrn. Default: native")
    add("--shrink", action="store_true", help="on maxtrn, with a model and rows that a laptop can train")
    add("--image", help="the container's image, in place of the config's")
    add("--no-container", action="store_true", help="run on the bare hosts, whatever the files say")
    add("--python", metavar="PATH", help="the hosts' Python that has maxtrn. Default: this one, else theirs")
    add(
        "--workspace", metavar="FOLDER", help="each run gets a folder in it. Default: beside --html, or runs/validation"
    )
    add("--log-file", "--log_file", metavar="FILE", help="also append the progress to this file")
    add("--dry-run", action="store_true", help="check the files, print what each cell would run, and start nothing")
    add = parser.add_argument_group("log").add_argument
    for name in _OF_LOG:
        add(f"--{name}", metavar="N", type=at_least(1), help=f"the run's number of {name}, if the log does not say")


def run(arguments: argparse.Namespace) -> int:
    action, *words = arguments.words or [""]
    if action == "worker":  # What a suite starts on its hosts.
        return _worker(*words) if len(words) == 2 else _unknown(action)
    allowed = {"list": (), "run": _OF_RUN + _OF_BOTH, "log": _OF_LOG + _OF_BOTH}.get(action)
    if allowed is None:
        return _unknown(action)
    if wrong := [name for name in _OF_RUN + _OF_LOG + _OF_BOTH if getattr(arguments, name) and name not in allowed]:
        raise InputError(f"{_flag(wrong[0])} is not for `validate {action}`. See `maxtrn validate --help`.")
    if (len(words) > 1) if action == "list" else not words:
        raise InputError(f"Write one of these:\n       {_USAGE}")
    for name in ("cluster_file", "config_file", "thresholds", "workspace", "log_file"):
        if is_url(getattr(arguments, name)):
            raise InputError(f"{_flag(name)} is a URL. Give a path on this machine.")
    return {"list": _list, "run": _run, "log": _log}[action](words, arguments)


def _flag(name: str) -> str:
    return "--" + {"cells": "cell"}.get(name, name if name in _OF_RUN[:2] else name.replace("_", "-"))


def _unknown(action: str) -> int:
    fault = f"has no action {action!r}" if action else "needs an action"
    raise InputError(f"`maxtrn validate` {fault}. {suggest(action, ('list', 'run', 'log'))}")


def _worker(task: str, details: str) -> int:
    from maxtrn.tools.validate.worker.tasks import perform

    perform(task, json.loads(details))
    return 0


def _list(words: list[str], arguments: argparse.Namespace) -> int:
    for name in find_suite(words[0]).stages if words else ():
        print(f"{name:<18}{STAGES[name].purpose} Also: {', '.join(f'test_{x}' for x in (name, *STAGES[name].aliases))}")
    for suite in () if words else SUITES.values():
        print(f"{suite.name:<24}{suite.purpose}")
    return 0


def _conclude(results: Results) -> int:
    print(printable(f"{formatting.table(results)}\n\n{formatting.verdict(results)}".lstrip()))
    return int(results.verdict == "FAIL")


def _log(files: list[str], arguments: argparse.Namespace) -> int:
    if not arguments.thresholds or len(arguments.cells) > 1:
        raise InputError("`validate log` needs --thresholds FILE, and takes one --cell. --calibrate writes that file.")
    if arguments.html:
        destination(arguments.html)
    results = validate_log(
        {name: name for name in files} if len(files) > 1 else files[0],
        arguments.thresholds,
        next(iter(arguments.cells), None),
        rules=Rules(**{name: getattr(arguments, name) for name in _OF_LOG}),
        calibrate=arguments.calibrate,
        margin_pct=arguments.margin,
    )
    if arguments.html:
        log.info(f"Wrote {write_report(results, arguments.html).html}")
    return _conclude(results)


def _new_folder(parent: Path, suite: str) -> Path:
    stem = f"{suite}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for count in itertools.count(1):
        try:
            (folder := make_folder(parent, "--workspace") / (stem + f"-{count}" * (count > 1))).mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot write to {parent}: {error.strerror}. Set --workspace to another.") from None
    return folder


def _run(words: list[str], arguments: argparse.Namespace) -> int:
    suite, *rest = words
    overrides = [word for word in rest if "=" in word.partition("[")[0]]
    given = {"suite": suite, "overrides": overrides, "stages": [word for word in rest if word not in overrides]}
    flags = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(Request) if field.name not in given
    }
    plan = Plan(Request(**given, **flags))  # type: ignore[arg-type]
    beside = Path(arguments.html).parent if arguments.html else "runs/validation"
    workspace = Path(arguments.workspace or beside).expanduser().absolute()
    if arguments.dry_run:
        print(printable("\n".join(formatting.rehearsal(Session(plan, workspace / suite))).lstrip()))
        return 0
    html = destination(arguments.html).html if arguments.html else None
    with contextlib.ExitStack() as stack:
        if arguments.log_file:
            path = Path(arguments.log_file).expanduser()
            make_folder(path.parent, "--log-file")
            try:
                stack.enter_context(logging_to(path))
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}. Set --log-file to another.") from None
        # A terminal that closes is one more way to be stopped, unless nohup says otherwise.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.default_int_handler))
        folder = _new_folder(workspace, suite)
        results = run_suite(plan, folder, html or folder / "report.html")
    return _conclude(results)
