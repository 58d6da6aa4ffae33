"""`train.eval_tasks`: scores benchmarks at each validation, and changes nothing in the run."""

import math
from collections.abc import Callable

from maxtrn.config.schema import Config
from maxtrn.errors import MaxtrnError
from maxtrn.hardware import watchdog
from maxtrn.inference.placed import PlacedModel
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.inference.tasks.suite import Suite
from maxtrn.inference.tasks.task import TaskOptions
from maxtrn.logs import log
from maxtrn.storage.files import JsonObject
from maxtrn.storage.metrics import TASK_PREFIX, Row


class _Abandoned(MaxtrnError):
    """The run is stopping, so the tasks are left unfinished."""


def task_options(config: Config) -> TaskOptions:
    """Returns how the run puts its `train.eval_tasks`."""
    train = config.train
    return TaskOptions(train.eval_task_shots, train.eval_task_limit or None, chat=train.eval_task_chat)


class TaskScores:
    """A run's benchmarks. Making it reads and checks them, so a bad row is found before the first step.

    Args:
        config: The run's config.
        model: Returns the model with its present weights.
    """

    def __init__(self, config: Config, model: Callable[[], PlacedModel]) -> None:
        self._suite = Suite(config.train.eval_tasks, task_options(config), "train.eval_tasks")
        self._model = model
        candidate = Candidate.of(model())
        self._suite.check(candidate)
        self._scorer = candidate.scorer  # It holds the compiled programs, and no weights.

    def __call__(self, is_stopping: Callable[[], bool] = lambda: False) -> Row:
        """Returns the scores of the present weights as metrics, or none if `is_stopping` says so after some batch."""

        def between_batches() -> None:
            with watchdog.phase("validation"):  # Leaving it gives the next batch a whole deadline.
                if is_stopping():
                    raise _Abandoned

        candidate = Candidate(self._model(), self._scorer, between_batches, shows_progress=False)
        try:
            return _as_metrics(self._suite.score(candidate))
        except _Abandoned:
            return {}
        except MaxtrnError as error:  # The training is sound, whatever becomes of its benchmarks.
            log.warning(f"This validation has no scores of train.eval_tasks. {error}")
            return {}


def _as_metrics(report: JsonObject) -> Row:
    metrics: Row = {}
    for name, score in report["tasks"].items():
        others = {key: one for key, one in score.get("metrics", {}).items() if key != score["metric"]}
        accuracy = {"value": score["accuracy"], "stderr": score["stderr"]}
        for key, one in ({"accuracy": accuracy} | others).items():
            if one["value"] is not None and math.isfinite(one["value"]):
                metrics |= {f"{name}/{key}": one["value"], f"{name}/{key}_stderr": one["stderr"]}
        metrics[f"{name}/rows"] = score["rows"]
    for name in report.keys() - {"tasks"}:  # A bundle's mean.
        mean = report[name]
        metrics |= {
            f"{name}/score": mean["score"],
            f"{name}/score_stderr": mean["stderr"],
            f"{name}/rows": mean["rows"],
        }
    return {TASK_PREFIX + name: value for name, value in metrics.items()}
