"""The stages that judge the cells after they have trained, and the one that writes the results as text."""

from collections.abc import Sequence

from maxtrn.errors import TrainingError, counted
from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate import formatting
from maxtrn.tools.validate.frameworks.aorta import Aorta
from maxtrn.tools.validate.gates.aorta import gate_traces
from maxtrn.tools.validate.gates.loss_curve import check_loss_curve
from maxtrn.tools.validate.gates.training import check_thresholds
from maxtrn.tools.validate.parsing.history import History
from maxtrn.tools.validate.plan import PlannedCell
from maxtrn.tools.validate.session import Session, StageRecorded, StageSkipped
from maxtrn.tools.validate.stages.runs import require_passed

_NOT_TRAINED = "The cell did not train to its end."


def metrics(session: Session, cell: PlannedCell) -> str:
    """Applies a cell's thresholds to its log, or in Aorta's suites to its traces."""
    plan = session.plan
    thresholds = plan.thresholds.for_cell(cell.key)
    if not isinstance(plan.framework, Aorta):
        return _conclude(session, cell, check_thresholds(_history(session, cell), thresholds, plan.gate_settings))
    if cell.key not in session.traces:
        raise StageSkipped(_NOT_TRAINED)
    ranks, expected_ranks = session.traces[cell.key]
    if not ranks:
        raise TrainingError("No rank left a trace with an operation in it. See each one's log.")
    judged, rank_nodes = gate_traces(cell.key, ranks, thresholds, plan.gate_settings.enforce, expected_ranks)
    session.results.nodes = [*session.nodes, *rank_nodes]
    return _conclude(session, cell, judged.metrics)


def loss_curve(session: Session, cell: PlannedCell) -> str:
    """Checks that a cell's loss fell, and stayed down."""
    return _conclude(session, cell, check_loss_curve(_history(session, cell), session.plan.gate_settings))


def results_table(session: Session) -> str:
    """Writes every metric so far to `results.txt`, and shows that as this stage's log."""
    path = session.folder / "results.txt"
    path.write_text(formatting.metric_tables(session.results) + "\n", encoding="utf-8")
    session.stage_logs[path] = "The table"
    return f"It is also in {path.name}."


def _history(session: Session, cell: PlannedCell) -> History:
    if cell.key not in session.histories:
        raise StageSkipped(cell.refusal or _NOT_TRAINED)
    return session.histories[cell.key]


def _conclude(session: Session, cell: PlannedCell, gates: Sequence[Metric]) -> str:
    """Adds `gates` to a cell's results, and ends the stage with the status that they come to."""
    session.cell_results(cell.config).metrics += gates
    require_passed(gates)
    statuses = [gate.status for gate in gates]
    passed = statuses.count("PASS")
    if passed and passed == len(gates):
        return f"{counted(passed, 'gate')} passed."
    if passed:
        return f"{counted(passed, 'gate')} passed; {len(gates) - passed} more recorded or skipped."
    if "RECORD" in statuses:
        raise StageRecorded(f"{counted(statuses.count('RECORD'), 'figure')} recorded, and none judged.")
    raise StageSkipped(gates[0].reason if gates else "Nothing was measured.")
