"""Plants marked secrets by every way in, runs every command, and searches all that comes out."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from foreign_jobs import sample
from helpers import TEXTS, cli, tiny
from maxtrn import redaction
from maxtrn.cli.main import main
from maxtrn.cli.verbs import VERBS
from maxtrn.registry import OBJECTIVES, SOURCES
from maxtrn.tools.sweep import runs, sweep, vetting
from maxtrn.training.batches import DatasetBatches
from suites import SMALL

pytestmark = pytest.mark.slow

MARK = re.compile(rb"zq7mark\w*")
PARTS = f"""
import maxtrn
from maxtrn.objectives.lm import language_modelling

@maxtrn.register_source("planted")
def source(**options):
    assert "***" not in str(options), "A stand-in for a hidden option reached the source."
    if options.get("fail"):
        raise RuntimeError(f"The server refused {{options['accessToken']}} at {{options['url']}}.")
    if "path" in options:
        open(options["path"])
    return {TEXTS!r}

@maxtrn.register_objective("planted", data="text")
def objective(model, batch, style="", api_key="", judge=""):
    assert style == "plain"
    return language_modelling(model, batch)
"""
SOURCE_OPTIONS = {
    "accessToken": "zq7mark_camel",
    "private_key": "zq7mark_private",
    "unheard_of": "zq7mark_any",
    "headers": {"Authorization": "Bearer zq7mark_header"},
    "url": "https://zq7mark_url@host.invalid/a",
}
VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "JUDGE_KEY")
LOG = """> Authorization: Bearer zq7mark_bearer
python train.py --password zq7mark_flag --url https://zq7mark_logged@host.invalid
ValueError: the login with api_key='zq7mark_error' failed
{"step": 1, "loss": 2.0}
"""


def planted(name):
    return f"zq7mark_{name.lower()}_0123456789"


class Commands:
    """Runs commands in this process, and keeps what they print. `inputs` is the one folder that is not searched."""

    def __init__(self, folder, capfd, monkeypatch):
        self.folder, self.inputs = folder, folder / "inputs"
        self.capfd, self.monkeypatch = capfd, monkeypatch
        self.printed, self.verbs = {}, set()
        self.inputs.mkdir()
        (self.inputs / "parts.py").write_text(PARTS)

    def __call__(self, *arguments, status=0):
        self.monkeypatch.setattr(sys, "argv", ["maxtrn", *map(str, arguments)])
        self.monkeypatch.setattr(redaction, "_remembered", set())  # As in a new process.
        self.monkeypatch.setattr(redaction, "_source_strings", set())
        found, out, err = cli(self.capfd, *arguments)
        assert found == status, out + err
        self.verbs.add(arguments[0])
        self.printed[f"command {len(self.printed)}, {arguments[0]}"] = (out + err).encode()
        return out + err

    def job(self, run_dir, *more):
        options = f"data.options={json.dumps(SOURCE_OPTIONS)}", "train.options.api_key=zq7mark_objective"
        options += "train.options.style=plain", f"train.options.judge={planted('JUDGE_KEY')}"
        parts = f"run.imports={self.inputs}/parts.py", "train.objective=planted"
        return "base", *tiny("planted", run_dir, *parts, *options, "train.steps=2", *more)

    def leaks(self):
        files = (path for path in self.folder.rglob("*") if path.is_file() and self.inputs not in path.parents)
        contents = self.printed | {str(path): os.fsencode(path) + path.read_bytes() for path in files}
        return {name: set(MARK.findall(content)) for name, content in contents.items() if MARK.search(content)}


@pytest.fixture
def run(tmp_path_factory, capfd, monkeypatch):
    folder = tmp_path_factory.mktemp("planted")
    monkeypatch.chdir(folder)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}": folder for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    settings |= {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "MAXTRN_CACHE": folder / "cache"}
    for name, value in (settings | {name: planted(name) for name in VARIABLES}).items():
        monkeypatch.setenv(name, str(value))
    yield Commands(folder, capfd, monkeypatch)
    for registry in (SOURCES, OBJECTIVES):
        registry._parts.pop("planted", None)


def test_no_secret_comes_out_of_any_command(run, corpus, monkeypatch):
    job = run.job("run", "train.tensorboard=true", 'train.trackers=["mlflow","wandb"]')
    run("config", "show", *job)
    run("prepare", *job, "--show", 1)
    run("plan", *job, "--hardware=h100", "--json")
    run("check", *job, "--json")
    run("train", *job)
    # Keys are replaced, and the run goes on. A change to any other option still counts.
    replaced = "data.options.accessToken=zq7mark_new", "train.options.api_key=zq7mark_newer"
    assert "options" not in run("train", *job, *replaced, "train.steps=3")
    assert "'style': 'other'" in run("train", *job, "train.options.style=other", status=2)
    model = "run", f"--import={run.inputs}/parts.py"
    run("eval", *model, "--data", corpus, "--objective=lm", "--seq-len=16", "--json")
    assert "Give it again" in run("eval", *model, "--data=planted", "--objective=lm", status=2)
    again = f"data.options={json.dumps(SOURCE_OPTIONS)}", "train.options.api_key=zq7mark_again", "train.options.judge=a"
    run("eval", *model, "--data=planted", "--seq-len=16", *again)
    assert "The server refused ***" in run("train", *run.job("failed", "data.options.fail=true"), status=1)
    run("plan", "base", "--api_key=zq7mark_unknown_flag", status=2)
    run("generate", *model, "--prompt=the", "--max-tokens=2")
    (prompts := run.inputs / "prompts.txt").write_text("the\n")
    run("generate", "run", f"--prompts={prompts}", "--output=answers.jsonl", "--max-tokens=2")
    assert "no chat template" in run("chat", "run", status=2)
    run("convert", "run", "export", model[1])
    run("prepare", "base", "data.train=https://zq7mark_data@host.invalid/a.jsonl", status=2)

    def train_here(arguments, run_dir, timeout):
        assert main(["train", *arguments, f"run.dir={run_dir}"]) == 0
        return runs._finished(run_dir)

    monkeypatch.setattr(runs, "train", train_here)
    monkeypatch.setattr(sweep, "vet", vetting.vet_in_process)
    run("sweep", *run.job("sweep"), "data.options.unheard_of=zq7mark_one,zq7mark_two")

    yaml = run.inputs / "job.yaml"
    keys = "hf_token: ${oc.env:HF_TOKEN}\nalias: a-${oc.env:JUDGE_KEY}\npasswd: zq7mark_yaml\ncopy: ${passwd}\n"
    yaml.write_text(f"{sample('hf_llama3.1_8B_config').read_text()}\n{keys}")
    assert "--accept hf_token" in run("migrate", yaml, status=2)
    run("migrate", yaml, "--accept=all", "--output=recipe.py")
    run("migrate", yaml, "--accept=all", "--json", "--config.data.options.unheard_of=zq7mark_any")
    run("migrate", yaml, "--accept=all", "--output=other.py", "--config.data.options.token=zq7mark_any", status=2)

    cluster = run.inputs / "cluster.json"
    container = {"image": "x", "env": {"MY_TOKEN": "zq7mark_container"}}
    hosts = {"node_dict": {"127.0.0.1": {}}, "env_vars": {"PGPASSWORD": "zq7mark_cluster"}, "password": "zq7mark_ssh"}
    cluster.write_text(json.dumps(hosts | {"orchestrator": "container", "container": container}))
    for launcher in (["local"], ["ssh", f"--cluster_file={cluster}"], ["slurm"], ["k8s", "--image=x"]):
        flags = "launch", *launcher, "--dry-run"
        run(*flags, "--secret=JUDGE_KEY", "--", "config", "list")
        run(*flags, "--", "train", "base", "data.options.api_key=zq7mark_launch", status=2)
        run(*flags, "--env", "PGPASSWORD=zq7mark_env", "--", "config", "list", status=2)
    for flag in ("--container-option=--env=MY_TOKEN=", "--sbatch=--export=ALL,MY_TOKEN="):
        run("launch", "slurm", "--image=x", "--dry-run", f"{flag}zq7mark_flag", "--", "config", "list", status=2)
    (log := run.inputs / "trainer.log").write_text(LOG)
    (rank := run.inputs / "rank").write_text(f'#!/bin/sh\n[ "$1" = -c ] && exit\n(env; cat {log}) >&2; exit 1\n')
    rank.chmod(0o755)
    run("launch", "local", f"--python={rank}", "--log_file=merged.log", "--", "config", "list", status=1)

    Path("limits.json").write_text(json.dumps({"default": {"final_loss": {"kind": "max", "value": 9}}}))
    run("validate", "log", log, "--thresholds=limits.json", "--html=gated/report.html", status=1)
    suite = "validate", "run", "maxtrn_single", "launch_container", *SMALL, "env_vars.DB_PASSWD=zq7mark_suite"
    suite += ("data.options.unheard_of=zq7mark_any", "train.options.api_key=zq7mark_objective")
    run(*suite, "--dry-run", f"--cluster_file={cluster}")
    run(*suite, "--html=suite/report.html", "--log-file=suite.log")
    # As an earlier release left it.
    (old := run.inputs / "old").mkdir()
    (old / "config.json").write_text(json.dumps({"run": {}, "optimizer": {}, "data": {"options": SOURCE_OPTIONS}}))
    (old / "train.log").write_text(LOG)
    run("report", "run", "sweep", old, "gated")

    sys.modules["wandb"].teardown()
    assert any(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert run.verbs >= set(VERBS)
    expected = ("run/tensorboard/*", "run/checkpoints/3/*", "mlflow.db", "export/config.json", "gated/junit.xml")
    assert all(any(run.folder.glob(pattern)) for pattern in expected)
    assert run.leaks() == {}


def test_no_error_gives_away_a_string_of_a_sources_options(run, monkeypatch):
    job = "base", *tiny("planted", "run", f"run.imports={run.inputs}/parts.py", "data.options.path=/a/zq7mark/b")
    assert "No such file or directory: '***'" in run("train", *job, status=1)
    run("sweep", *job, "run.dir=sweep", "optimizer.lr=0.1,0.2", "--trials=1", status=1)
    run("report", "sweep", "--html=report/page.html")
    for name in ("sweep/sweep.json", "sweep/ledger.csv", "report/results.json"):
        assert "No such file or directory: '***'" in Path(name).read_text()

    def fail(*arguments):  # As a source does that is read again to mend the cache, once the run has begun.
        raise RuntimeError("Lost /a/zq7mark/b")

    monkeypatch.setattr(DatasetBatches, "take", fail)
    run("train", *job[:-1], "data.options.place=/a/zq7mark/b", "run.dir=late", status=1)
    assert all("Lost ***" in Path("late", name).read_text() for name in ("status.json", "train.log"))
    assert run.leaks() == {}
