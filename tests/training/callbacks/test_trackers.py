import socket
import sys
import threading

import pytest

import maxtrn
from helpers import learning, python
from maxtrn.training.callbacks.trackers import Tracker


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}": tmp_path for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, str(value))


def wandb_history(file):
    """The rows in an offline run's log: blocks of 32 KiB, of records with a header of seven bytes."""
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
            if record.HasField("history"):
                yield {item.key or item.nested_key[0]: float(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_both_trackers_get_one_run_across_a_resume(config, straight, tmp_path):
    import mlflow
    import wandb

    both = 'train.trackers=["mlflow","wandb"]'
    for metrics in maxtrn.Trainer(config(both)).steps():
        if metrics["step"] == 5:
            break
    maxtrn.Trainer(config(both, "checkpoint.keep=3")).fit()
    wandb.teardown()
    losses = [(row["step"], row["loss"]) for row in straight.history() if "loss" in row]

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("maxtrn").experiment_id])
    assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")] == losses
    assert (run.info.status, run.data.metrics["val_loss"]) == ("FINISHED", straight.result().val_loss)
    assert (run.data.params["checkpoint.keep"], run.data.tags["resumed_with.checkpoint.keep"]) == ("2", "3")

    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert [(row["step"], row["loss"]) for log in logs for row in wandb_history(log) if "loss" in row] == losses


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

        def close(self, failed):
            self.failed = failed

    done, tracker = threading.Event(), Flaky()
    tracker.on_fit_start(straight)
    for step in range(120):
        tracker.on_log(straight, {"step": step, "loss": float("nan"), "mfu": None})
    assert done.wait(60)
    tracker.on_exception(straight, ValueError())
    tracker.on_fit_end(straight)
    assert (tracker.got, tracker.failed) == ([{"step": step} for step in range(120)], True)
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
