"""MLflow and Weights & Biases, as callbacks that never stop a run."""

import contextlib
import importlib
import numbers
import os
import queue
import threading
import time
import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from maxtrn.errors import InputError, suggest
from maxtrn.logs import log
from maxtrn.storage.files import finite, without_secrets
from maxtrn.training.callbacks.base import Callback

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer

Row = dict[str, float]
_MOST_WAITING = 100_000  # Rows kept for a tracker that is down. metrics.jsonl has them all.
_MOST_AT_ONCE = 50  # Rows. MLflow takes 1,000 numbers a request.


class Tracker(Callback):
    """Sends each row of `metrics.jsonl` from a thread of its own, so that a slow or dead server costs no step.

    The run's id is kept in each checkpoint, and a resumed run goes on under it.
    """

    package: ClassVar[str]  # Also the name of the extra.
    retry_seconds = 15.0
    closing_seconds = 30.0  # How long the end of training waits for what is still to send.

    def __init__(self) -> None:
        try:
            self._library = importlib.import_module(self.package)
        except ImportError as error:
            raise InputError(f"Cannot load {self.package} ({error}). Install maxtrn[{self.package}].") from None
        self.run_id: str | None = None
        self._thread: threading.Thread | None = None

    def open(self, name: str, config: dict[str, Any]) -> None:
        """Go on with the run `run_id`, or start it."""
        raise NotImplementedError

    def send(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError

    def on_fit_start(self, trainer: "Trainer") -> None:
        if trainer.directory.writes:
            # Our own, so that even a checkpoint saved before the server answers holds it.
            self.run_id = self.run_id or uuid.uuid4().hex[:16]
            self._rows: queue.Queue[Row] = queue.Queue(_MOST_WAITING)
            self._ending, self._failed = threading.Event(), False
            name = os.path.basename(trainer.config.run.dir.rstrip("/")) or "run"
            self._thread = threading.Thread(target=self._work, args=[name, trainer.config.to_dict()], daemon=True)
            self._thread.start()

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if self._thread:
            with contextlib.suppress(queue.Full):
                self._rows.put_nowait({key: float(x) for key, x in finite(row).items() if isinstance(x, numbers.Real)})

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        self._failed = True

    def on_fit_end(self, trainer: "Trainer") -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._ending.set()
            thread.join(self.closing_seconds)
            if thread.is_alive():
                log.warning(f"{self.package} gave no answer in {self.closing_seconds:g} s. metrics.jsonl has it all.")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]

    def _work(self, name: str, config: dict[str, Any]) -> None:
        waiting, ending = self._rows, self._ending
        rows: list[Row] = []
        is_open = is_down = False
        while True:
            is_last = ending.is_set()
            try:
                if not is_open:
                    self.open(name, config)
                    is_open = True
                while rows := rows or [waiting.get() for _ in range(min(waiting.qsize(), _MOST_AT_ONCE))]:
                    self.send(rows)
                    rows = []
                if is_last:
                    self.close(self._failed)
                is_down = False
            except Exception as error:
                if is_last or not is_down:
                    then = "metrics.jsonl has every row" if is_last else "Training goes on, and it will be tried again"
                    reason = without_secrets(str(error))[:200]  # MLflow quotes its URL, with any password.
                    log.warning(f"{self.package} failed ({type(error).__name__}: {reason}). {then}.")
                is_down = True
            if is_last:
                return
            ending.wait(self.retry_seconds if is_down else 1.0)


class MLflow(Tracker):
    """What is left unset comes from `MLFLOW_EXPERIMENT_NAME` and `MLFLOW_TRACKING_URI`."""

    package = "mlflow"

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        super().__init__()
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "maxtrn"
        self.tracking_uri = tracking_uri

    def open(self, name: str, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # That stream is for results.
        self._client = client = self._library.MlflowClient(self.tracking_uri)
        found = client.get_experiment_by_name(self.experiment)
        experiment = found.experiment_id if found else client.create_experiment(self.experiment)
        earlier = client.search_runs([experiment], f"tags.maxtrn_id = '{self.run_id}'")
        run = earlier[0] if earlier else client.create_run(experiment, run_name=name, tags={"maxtrn_id": self.run_id})
        self._id, known = run.info.run_id, run.data.params
        client.update_run(self._id, status="RUNNING")
        # MLflow refuses a new value for a parameter, so one that a resume has changed becomes a tag.
        flat = {f"{part}.{key}": str(value)[:500] for part, keys in config.items() for key, value in keys.items()}
        client.log_batch(self._id, params=[self._library.entities.Param(key, flat[key]) for key in flat.keys() - known])
        for key, value in flat.items():
            if known.get(key, value) != value:
                client.set_tag(self._id, f"resumed_with.{key}", value)

    def send(self, rows: list[Row]) -> None:
        point, now = self._library.entities.Metric, int(time.time() * 1000)
        points = [point(key, float(row[key]), now, int(row["step"])) for row in rows for key in row if key != "step"]
        self._client.log_batch(self._id, metrics=points)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class WandB(Tracker):
    """`options` go to `wandb.init`. What is left unset comes from the `WANDB_*` variables."""

    package = "wandb"

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options, self.run_id = options, options.get("id") or os.environ.get("WANDB_RUN_ID")

    def open(self, name: str, config: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {"settings": {"console": "off"}, "reinit": "create_new"}
        defaults |= {"project": os.environ.get("WANDB_PROJECT", "maxtrn"), "name": os.environ.get("WANDB_NAME", name)}
        self._run = self._library.init(**defaults | self.options | {"id": self.run_id, "resume": "allow"})
        self._run.config.update(config, allow_val_change=True)
        # Its own step may only rise, but a resume repeats the steps since the checkpoint.
        self._run.define_metric("*", step_metric="step")

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def named(names: Iterable[str]) -> list[Callback]:
    """The callbacks for `train.trackers`."""
    kinds = {kind.package: kind for kind in (MLflow, WandB)}
    for name in names:
        if name not in kinds:
            raise InputError(f"train.trackers cannot have {name!r}. {suggest(name, kinds)}")
    return [kinds[name]() for name in dict.fromkeys(names)]
