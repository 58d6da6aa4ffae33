"""Callbacks that send a run's metrics to MLflow or Weights & Biases, and that never stop it."""

from __future__ import annotations

import contextlib
import enum
import importlib
import numbers
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from maxtrn.errors import EXIT_STOPPED, InputError, suggest
from maxtrn.logs import log, warn_once
from maxtrn.redaction import redact
from maxtrn.storage.files import JsonObject, finite
from maxtrn.storage.metrics import Row
from maxtrn.training.callbacks.base import Callback

if TYPE_CHECKING:  # Making a tracker does not load JAX.
    from maxtrn.training.callbacks.view import TrainerView

Numbers = dict[str, float]  # The finite numbers of one row of `metrics.jsonl`.

_MAX_QUEUED_ROWS = 100_000  # Later rows are dropped while a tracker is down. `metrics.jsonl` has them all.
_MAX_ROWS_PER_REQUEST = 50  # MLflow takes 1,000 numbers in a request.
_MAX_NAME_LENGTH = 240  # MLflow takes 250, and a number may be added.


class Status(enum.Enum):
    """How a run has ended. The values are MLflow's words."""

    FINISHED = "FINISHED"
    STOPPED = "KILLED"  # Before its end, by a signal or by the caller. It can be resumed.
    FAILED = "FAILED"


class Tracker(Callback):
    """Sends each row of `metrics.jsonl` from a thread of its own, so that a slow or dead server delays no step.

    The tracker run's id is kept in each checkpoint, and a resumed run goes on under it. A subclass names its `package`
    and implements `open`, `send` and `close`, which are tried again if they raise.
    """

    package: ClassVar[str]  # This is also the name of maxtrn's extra.
    retry_seconds = 15.0
    closing_seconds = 30.0  # How long the end of training waits for the rows that are still to be sent.

    def __init__(self) -> None:
        try:
            self._library = importlib.import_module(self.package)
        except ImportError as error:
            raise InputError(f"Cannot load {self.package} ({error}). Install maxtrn[{self.package}].") from None
        self.run_id: str | None = None
        self._thread: threading.Thread | None = None

    def open(self, name: str, config: JsonObject) -> None:
        """Continues the tracker's run `run_id`, or starts it under `name`."""
        raise NotImplementedError

    def send(self, rows: list[Numbers]) -> None:
        """Sends rows, each of which has a `step`."""
        raise NotImplementedError

    def close(self, status: Status) -> None:
        """Marks the tracker's run as ended."""
        raise NotImplementedError

    def is_refusal(self, error: Exception) -> bool:
        """Returns whether `error` says that what was sent will never be taken, so that trying again is of no use."""
        return False

    def on_fit_start(self, trainer: TrainerView) -> None:
        if not trainer.directory.writes:
            return
        # The id is made here, so that even a checkpoint that is saved before the server answers holds it.
        self.run_id = self.run_id or uuid.uuid4().hex[:16]
        self._rows: queue.Queue[Numbers] = queue.Queue(_MAX_QUEUED_ROWS)
        self._ending = threading.Event()
        self._status: Status | None = None
        name = os.path.basename(trainer.config.run.dir.rstrip("/")) or "run"
        arguments = (name, trainer.config.to_dict(), self._rows, self._ending)
        self._thread = threading.Thread(target=self._keep_sending, args=arguments, daemon=True)
        self._thread.start()

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        if self._thread:
            values = {str(name): float(value) for name, value in finite(row).items() if isinstance(value, numbers.Real)}
            values.setdefault("step", trainer.step)
            with contextlib.suppress(queue.Full):
                self._rows.put_nowait(values)

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        is_stop = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code == EXIT_STOPPED)
        self._status = Status.STOPPED if is_stop else Status.FAILED

    def on_fit_end(self, trainer: TrainerView) -> None:
        thread = self._thread
        self._thread = None
        if thread:
            self._status = self._status or (Status.FINISHED if _is_finished(trainer) else Status.STOPPED)
            self._ending.set()
            thread.join(self.closing_seconds)
            if thread.is_alive():
                log.warning(f"{self.package} gave no answer in {self.closing_seconds:g} s. metrics.jsonl has it all.")

    def state_dict(self) -> JsonObject:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: JsonObject) -> None:
        self.run_id = state["run_id"]

    def _keep_sending(self, name: str, config: JsonObject, rows: queue.Queue[Numbers], ending: threading.Event) -> None:
        """Runs in the thread. It has its own `rows` and `ending`, since one that hangs may outlast the next start."""
        unsent: list[Numbers] = []
        is_open = False
        is_down = False
        while True:
            is_last_try = ending.is_set()
            try:
                if not is_open:
                    self.open(name, config)
                    is_open = True
                while unsent or not rows.empty():
                    if not unsent:
                        unsent = [rows.get() for _ in range(min(rows.qsize(), _MAX_ROWS_PER_REQUEST))]
                    with self._dropping_if_refused():
                        self.send(unsent)
                    unsent = []
                is_down = False
            except Exception as error:
                if is_last_try or not is_down:
                    self._warn(error, is_last_try)
                is_down = True
            if is_last_try:
                break
            ending.wait(self.retry_seconds if is_down else 1.0)
        try:
            if is_open:  # Even if some rows were not taken, the run must not be left as running.
                self.close(self._status or Status.STOPPED)
        except Exception as error:
            if not is_down:
                self._warn(error, is_last_try=True)

    @contextlib.contextmanager
    def _dropping_if_refused(self) -> Iterator[None]:
        """Goes on without what the block sends if the tracker refuses it, which would otherwise hold up all else."""
        try:
            yield
        except Exception as error:
            if not self.is_refusal(error):
                raise
            warn_once(f"{self.package} refuses some values ({redact(str(error))[:100]}). The run's folder has them.")

    def _warn(self, error: Exception, is_last_try: bool) -> None:
        outlook = "metrics.jsonl has every row" if is_last_try else "Training goes on, and it will be tried again"
        reason = redact(str(error))[:200]  # MLflow quotes its URL, with any password.
        log.warning(f"{self.package} failed ({type(error).__name__}: {reason}). {outlook}.")


def _is_finished(trainer: TrainerView) -> bool:
    """Returns whether the run has neither a step nor its last validation left."""
    progress = trainer.progress
    lacks_validation = bool(trainer.corpus.valid) and progress.validation.get("step") != progress.step
    return (progress.stopped or progress.is_at_end(trainer.config)) and not lacks_validation


class MLflow(Tracker):
    """Sends the config and every logged number to MLflow. If the server fails, training goes on.

    Args:
        experiment: The experiment's name. The default is `MLFLOW_EXPERIMENT_NAME`, or else "maxtrn".
        tracking_uri: The server. The default is MLflow's own, such as `MLFLOW_TRACKING_URI`.

    Example:
        >>> maxtrn.Trainer(config, callbacks=[maxtrn.MLflow("llama")]).fit()
    """

    package = "mlflow"

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        super().__init__()
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "maxtrn"
        self.tracking_uri = tracking_uri
        self._names: dict[str, str] = {}  # What MLflow calls each metric.

    def open(self, name: str, config: JsonObject) -> None:
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # That stream is for results.
        self._client = client = self._library.MlflowClient(self.tracking_uri)
        existing = client.get_experiment_by_name(self.experiment)
        experiment = existing.experiment_id if existing else client.create_experiment(self.experiment)
        # MLflow chooses its own ids, so ours is a tag.
        earlier = client.search_runs([experiment], f"tags.maxtrn_id = '{self.run_id}'")
        run = earlier[0] if earlier else client.create_run(experiment, run_name=name, tags={"maxtrn_id": self.run_id})
        self._mlflow_id = run.info.run_id
        client.update_run(self._mlflow_id, status="RUNNING")

        settings = {
            f"{section}.{key}": str(value)[:500] for section in config for key, value in config[section].items()
        }
        logged = run.data.params
        new = [self._library.entities.Param(key, value) for key, value in settings.items() if key not in logged]
        with self._dropping_if_refused():
            client.log_batch(self._mlflow_id, params=new)
        # MLflow refuses a new value for a parameter, so one that a resume has changed becomes a tag.
        for key, value in settings.items():
            if key in logged and logged[key] != value:
                client.set_tag(self._mlflow_id, f"resumed_with.{key}", value)

    def send(self, rows: list[Numbers]) -> None:
        metric = self._library.entities.Metric
        milliseconds = int(time.time() * 1000)
        points = []
        for row in rows:
            self._name_metrics(row)
            step = int(row["step"])
            points += [metric(self._names[name], row[name], milliseconds, step) for name in row if name != "step"]
        self._client.log_batch(self._mlflow_id, metrics=points)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._mlflow_id, status.value)

    def is_refusal(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")

    def _name_metrics(self, names: Iterable[str]) -> None:
        """Gives each new metric a name that MLflow takes and no other has. Those that need no change choose first."""
        new = [name for name in names if name not in self._names]
        for name in sorted(new, key=lambda name: (_mlflow_name(name) != name, name)):
            chosen = _mlflow_name(name)
            number = 1
            while chosen in self._names.values():
                number += 1
                chosen = f"{_mlflow_name(name)}_{number}"
            self._names[name] = chosen
            if chosen != name:
                log.info(f"In MLflow, the metric {name!r:.80} is {chosen!r:.80}.")


def _mlflow_name(name: str) -> str:
    """Returns `name` with `_` for what MLflow refuses. It takes only a plain relative path, as it may store a file."""
    parts = re.sub(r"[^\w./ -]", "_", name[:_MAX_NAME_LENGTH]).split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)


class WandB(Tracker):
    """Sends the config and every logged number to Weights & Biases. If the server fails, training goes on.

    Args:
        **options: Passed to `wandb.init`. What is left unset comes from the `WANDB_*` variables.

    Example:
        >>> maxtrn.Trainer(config, callbacks=[maxtrn.WandB(project="llama")]).fit()
    """

    package = "wandb"

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options
        self.run_id = options.get("id") or os.environ.get("WANDB_RUN_ID")

    def open(self, name: str, config: JsonObject) -> None:
        settings: JsonObject = {"console": "off", "x_disable_meta": True}  # Its metadata has the command line.
        # By default W&B keeps the process from exiting until its server has everything. Older releases have no limit.
        if "finish_timeout" in self._library.Settings.model_fields and "WANDB_FINISH_TIMEOUT" not in os.environ:
            settings["finish_timeout"] = self.closing_seconds
        own = self.options.get("settings") or {}
        settings |= own if isinstance(own, dict) else {key: getattr(own, key) for key in own.model_fields_set}
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", "maxtrn"),
            "name": os.environ.get("WANDB_NAME", name),
            "reinit": "create_new",
        }
        options = {**defaults, **self.options, "settings": settings, "id": self.run_id, "resume": "allow"}
        self._run = self._library.init(**options)
        self._run.config.update(config, allow_val_change=True)
        # W&B's own step may only rise, but a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def send(self, rows: list[Numbers]) -> None:
        for row in rows:
            self._run.log(row)

    def close(self, status: Status) -> None:
        if status is Status.STOPPED:
            self._run.mark_preempting()  # With an exit code other than 0, W&B then shows it as preempted.
        self._run.finish(exit_code={Status.FINISHED: 0, Status.STOPPED: EXIT_STOPPED, Status.FAILED: 1}[status])


def make_trackers(names: Iterable[str]) -> list[Callback]:
    """Returns the callbacks that `train.trackers` names, each once."""
    classes = {tracker.package: tracker for tracker in (MLflow, WandB)}
    for name in names:
        if name not in classes:
            raise InputError(f"train.trackers cannot have {name!r}. {suggest(name, classes)}")
    return [classes[name]() for name in dict.fromkeys(names)]
