"""A suite from its first stage to its report. Whatever happens, the teardown runs and the report is written."""

import contextlib
import functools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from maxtrn.errors import MaxtrnError, listing
from maxtrn.logs import log
from maxtrn.tools.report.results import Log, Results, RunCard, Stage
from maxtrn.tools.report.text import duration, visible
from maxtrn.tools.report.writing import write_report
from maxtrn.tools.validate import formatting
from maxtrn.tools.validate.gates import calibration
from maxtrn.tools.validate.plan import Plan
from maxtrn.tools.validate.session import Session, Skipped
from maxtrn.tools.validate.stages import preparing, probing, resuming, training
from maxtrn.tools.validate.suites import packaged_configs
from maxtrn.version import __version__


def results_table(session: Session) -> str:
    path = session.folder / "results.txt"
    path.write_text(formatting.table(session.results) + "\n", encoding="utf-8")
    session.logs[path] = "The table"
    return f"It is also in {path.name}."


_ONCE: dict[str, Callable[[Session], str]] = {
    stage.__name__: stage
    for stage in (
        *(preparing.launch_container, preparing.setup_rdma, preparing.setup_tokenizer, preparing.build),
        *(probing.matmul, probing.agreement, probing.collective, training.smoke, resuming.checkpoint),
        *(results_table, preparing.teardown),
    )
}
_FOR_EACH_CELL = {stage.__name__: stage for stage in (training.training, training.metrics, training.loss_curve)}
_SET_UP = ("setup_rdma", "setup_tokenizer", "build")
_NEEDS = {
    **dict.fromkeys(("smoke", "training", "checkpoint"), _SET_UP),
    **dict.fromkeys(("metrics", "loss_curve"), (*_SET_UP, "training")),
    "results_table": (*_SET_UP, "training", "metrics"),
    "collective": ("setup_rdma",),
}
# After a failure of one of these, nothing else can be learned. A slow or wrong host still trains.
_VITAL = ("launch_container", *_SET_UP, "smoke")


def stages_of(plan: Plan) -> list[str]:
    """Those that are asked for, with those that they cannot do without."""
    asked = [*plan.stages, *["metrics", "loss_curve"] * plan.request.calibrate] if plan.stages else plan.suite.stages
    needed = {"launch_container", "teardown", *asked, *(other for name in asked for other in _NEEDS.get(name, ()))}
    return [name for name in plan.suite.stages if name in needed]


def run_suite(plan: Plan, folder: Path, html: Path) -> Results:
    """A `KeyboardInterrupt` is raised again once the report is written."""
    session = Session(plan, folder)
    results, card = session.results, _card(plan, session)
    results.card = card
    for notice in card.notices:
        log.info(visible(notice))
    waiting: list[tuple[Stage, Callable[[], str]]] = []
    for name in stages_of(plan):
        if name in _ONCE:
            waiting.append((Stage(name, "SKIP"), functools.partial(_ONCE[name], session)))
        for work in plan.cells if name in _FOR_EACH_CELL else ():
            for_cell = functools.partial(_FOR_EACH_CELL[name], session, work)
            waiting.append((Stage(name, "SKIP", cell=work.trial.key), for_cell))
    results.stages = [stage for stage, _ in waiting]
    *body, last = waiting
    try:
        for stage, _ in body:
            stage.message = "The suite was stopped before it."
        blocked = ""
        for stage, perform in body:
            if blocked:
                stage.message = blocked
            else:
                _perform(session, stage, perform)
                blocked = f"{stage.name} failed." * (stage.name in _VITAL and stage.status == "FAIL")
    except KeyboardInterrupt:
        if results.verdict != "FAIL":  # It came between two stages, and what has run so far is no pass.
            next((stage for stage, _ in body if stage.start is None), body[-1][0]).status = "FAIL"
        raise
    finally:
        with _uninterrupted():
            _perform(session, *last)
            if plan.request.calibrate:
                _calibrate(plan, session)
            # A host of which nothing was measured has no row to show.
            results.nodes = [node for node in results.nodes if node.metrics or node.flag or node.facts]
            write_report(results, html)
            log.info(f"Wrote {html}. The logs are in {folder}.")
    return results


def _perform(session: Session, stage: Stage, perform: Callable[[], str]) -> None:
    session.logs, stage.start = {}, time.time()
    stage.status, stage.message = "FAIL", "It was stopped by a signal."
    log.info(f"{visible(stage.title)} ...")
    try:
        stage.status, stage.message = "PASS", perform()
    except Skipped as reason:
        stage.status, stage.message = reason.status, str(reason)
    except MaxtrnError as error:
        stage.message = str(error)
    except Exception:
        stage.message = traceback.format_exc()
    finally:
        stage.seconds = time.time() - stage.start
        stage.logs = [
            Log.read(path, name) for path, name in session.logs.items() if path.exists() and path.stat().st_size
        ]
        log.info(visible(f"  {stage.status} in {duration(stage.seconds)}. {stage.message}").replace("\n", "\n    "))


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not leave containers behind, or lose the report."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    before = [signal.signal(number, lambda *_: None) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _calibrate(plan: Plan, session: Session) -> None:
    results, target, margin = session.results, plan.limits.path, plan.request.margin
    if target.parent == next(iter(packaged_configs().values())).parent:
        target = session.folder / target.name
    trained = [cell for cell in results.cells if cell.key in session.histories or cell.key in session.traces]
    if results.verdict == "FAIL":
        results.card.notices.append(calibration.NOT_GOOD)
        return
    try:
        calibration.calibrate(trained, target, margin, plan.limits.stale)
    except MaxtrnError as error:
        results.stages.append(Stage("calibrate", "FAIL", message=str(error)))
    else:
        use = "" if target == plan.limits.path else " Give it to later runs with --thresholds."
        stale = f" Left out, as the sweep has no such cell: {listing(plan.limits.stale)}." * bool(plan.limits.stale)
        results.card.notices.append(calibration.written(target, margin) + stale + use)


def _card(plan: Plan, session: Session) -> RunCard:
    facts = {"Command": formatting.command(plan.request), "Config": str(plan.path)}
    facts |= {"Cluster file": plan.request.cluster_file or ""}
    facts |= {"Thresholds": str(plan.limits.path) * plan.limits.path.exists()} | formatting.differences(plan)
    return RunCard(
        plan.suite.name,
        "maxtrn" if plan.on_maxtrn else plan.framework.title,
        plan.framework.model,
        plan.container.image if plan.container else "",
        [node.name for node in session.nodes],
        {"maxtrn": __version__},
        formatting.notices(plan),
        {name: value for name, value in facts.items() if value},
    )
