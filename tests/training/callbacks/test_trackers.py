import os
import signal
import socket
import sys
import threading

import pytest

import maxtrn
from helpers import learning, python
from maxtrn.training.callbacks.trackers import Status, Tracker


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}": tmp_path for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, str(value))


def wandb_records(file):
    """The records in an offline run's log: blocks of 32 KiB, of records with a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) in range(1, 7):
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            record, pieces = Record.FromString(pieces), b""
            yield record


def wandb_history(file):
    for record in wandb_records(file):
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: float(item.value_json) for item in record.history.item}


def mlflow_run():
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("maxtrn").experiment_id])
    return run


@pytest.mark.slow
def test_both_trackers_get_one_run_across_a_resume(config, straight, tmp_path):
    import mlflow
    import wandb

    both = 'train.trackers=["mlflow","wandb"]'
    for metrics in maxtrn.Trainer(config(both)).steps():
        if metrics["step"] == 5:
            break
    assert mlflow_run().info.status == "KILLED"
    maxtrn.Trainer(config(both, "checkpoint.keep=3")).fit()
    wandb.teardown()
    losses = [(row["step"], row["loss"]) for row in straight.history() if "loss" in row]

    client = mlflow.MlflowClient()
    run = mlflow_run()
    assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")] == losses
    assert (run.info.status, run.data.metrics["val_loss"]) == ("FINISHED", straight.result().val_loss)
    assert (run.data.params["checkpoint.keep"], run.data.tags["resumed_with.checkpoint.keep"]) == ("2", "3")

    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert [(row["step"], row["loss"]) for log in logs for row in wandb_history(log) if "loss" in row] == losses
    exits = [record.exit for log in logs for record in wandb_records(log) if record.HasField("exit")]
    assert [one.exit_code for one in exits] == [75, 0]


@pytest.mark.slow
def test_mlflow_takes_any_name_and_shows_how_the_run_ended(config, straight):
    class Ending(maxtrn.Callback):
        def __init__(self, end):
            self.end = end

        def on_step_end(self, trainer, metrics):
            self.end(trainer)

    for end, raised, status in (
        (lambda trainer: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "KILLED"),
        (lambda trainer: 1 / 0, ZeroDivisionError, "FAILED"),
    ):
        with pytest.raises(raised):
            maxtrn.Trainer(config("train.trackers=mlflow"), [Ending(end)]).fit()
        assert mlflow_run().info.status == status
    maxtrn.Trainer(config("train.trackers=mlflow"), [Ending(lambda trainer: trainer.stop())]).fit()
    run = mlflow_run()
    assert run.info.status == "FINISHED"

    names = {"acc@1": "acc_1_2", "acc_1": "acc_1", "/a//../b/": "_/a/_/_/b/_", "é" * 300: "é" * 240, "f1 (%)": "f1 ___"}
    tracker = maxtrn.MLflow()
    tracker.run_id = run.data.tags["maxtrn_id"]
    tracker.on_fit_start(straight)
    tracker.on_log(straight, {name: value for value, name in enumerate(names)})
    tracker.on_fit_end(straight)
    assert [mlflow_run().data.metrics[name] for name in names.values()] == list(range(len(names)))
    with pytest.raises(Exception, match="acc@1") as caught:
        tracker._client.log_metric(run.info.run_id, "acc@1", 1)
    assert tracker.is_refusal(caught.value) and not tracker.is_refusal(ConnectionError())


def test_rows_that_are_not_taken_hold_up_neither_later_ones_nor_the_status(straight, monkeypatch):
    class Picky(Tracker):
        package = "json"

        def open(self, name, config):
            self.got = []

        def send(self, rows):
            if error := {1: ValueError, 3: ConnectionError}.get(rows[0]["step"]):
                raise error
            self.got += rows

        def is_refusal(self, error):
            return isinstance(error, ValueError)

        def close(self, status):
            self.status = status

    monkeypatch.setattr("maxtrn.training.callbacks.trackers._MAX_ROWS_PER_REQUEST", 1)
    tracker = Picky()
    tracker.on_fit_start(straight)
    for step in range(4):
        tracker.on_log(straight, {"step": step})
    tracker.on_fit_end(straight)
    assert (tracker.got, tracker.status) == ([{"step": 0}, {"step": 2}], Status.FINISHED)


@pytest.mark.slow
def test_wandb_has_a_limit_on_its_wait_at_exit_beside_the_users_settings():
    import wandb

    for settings in ({"quiet": True}, wandb.Settings(quiet=True)):
        tracker = maxtrn.WandB(settings=settings)
        tracker.open("run", {})
        used = tracker._run.settings
        tracker.close(Status.FINISHED)
        assert (used.finish_timeout, used.quiet, used.console) == (30, True, "off")
    wandb.teardown()


@pytest.mark.slow
def test_a_server_that_refuses_or_never_answers_costs_no_step(config, straight, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        trackers = [maxtrn.MLflow(tracking_uri=f"http://127.0.0.1:{s.getsockname()[1]}") for s in (refusing, silent)]
        trackers[1].closing_seconds = 0.1
        trainer = maxtrn.Trainer(config(), trackers)
        trainer.fit()
    assert learning(trainer.directory.path) == learning(straight.directory.path)
    err = capsys.readouterr().err
    assert "mlflow failed" in err and "mlflow gave no answer" in err


def test_rows_wait_out_an_outage(straight, capsys):
    class Flaky(Tracker):
        package, retry_seconds = "json", 0.01

        def open(self, name, config):
            self.got, self.failures = [], 3

        def send(self, rows):
            if self.failures:
                self.failures -= 1
                raise ConnectionError("API request to http://me:sesame@127.0.0.1/api failed")
            self.got += rows
            if len(self.got) == 120:
                done.set()

        def close(self, status):
            self.status = status

    done, tracker = threading.Event(), Flaky()
    tracker.on_fit_start(straight)
    for step in range(120):
        tracker.on_log(straight, {"step": step, "loss": float("nan"), "mfu": None})
    assert done.wait(60)
    tracker.on_exception(straight, ValueError())
    tracker.on_fit_end(straight)
    assert (tracker.got, tracker.status) == ([{"step": step} for step in range(120)], Status.FAILED)
    assert "request to http://***@127.0.0.1/api failed" in capsys.readouterr().err


def test_a_wrong_name_or_a_missing_package_is_refused(config, monkeypatch):
    with pytest.raises(maxtrn.InputError, match="Did you mean wandb"):
        maxtrn.Trainer(config("train.trackers=wand"))
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(maxtrn.InputError, match=r"Install maxtrn\[mlflow\]"):
        maxtrn.Trainer(config("train.trackers=mlflow"))


@pytest.mark.slow
def test_the_curves_do_not_load_torch():
    code = "from maxtrn.training.callbacks.recorders import _import_tensorboardx as w; w()"
    code += "; import sys; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
