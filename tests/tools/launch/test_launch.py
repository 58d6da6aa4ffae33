"""`maxtrn launch` without JAX: what reaches the ranks, what is refused, and how faults are handled."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from faults import lines, planned
from helpers import cli, refused
from maxtrn.cli import launch
from maxtrn.cli.verbs import read_verb
from maxtrn.errors import InputError
from maxtrn.hardware import environment, host, processes, ranks
from maxtrn.hardware.chips import MACHINES
from maxtrn.tools.launch import slurm
from maxtrn.tools.launch.hosts import LOCAL
from maxtrn.tools.launch.spec import LaunchSpec
from servers import AWKWARD, SHOWING, TOKEN, free_port, is_gone, until

pytest_plugins = ["servers"]

LOST = "fail 1 'Lost another process of the job.' peer"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@pytest.mark.parametrize("launcher", ["local", "ssh"])
def test_overrides_and_paths_arrive_unchanged(launcher, request, capsys, tmp_path, monkeypatch):
    (tmp_path / "it's a $dir").mkdir()
    monkeypatch.chdir(tmp_path / "it's a $dir")
    Path("my recipe.py").write_text(SHOWING)
    where = (
        ["--processes=2"] if launcher == "local" else ["--cluster_file", request.getfixturevalue("ssh_cluster_file")]
    )
    flags = launcher, *where, f"--env=VALUE={AWKWARD}", "--log_dir=logs", "--log_file=merged"
    command = "--", "config", "show", "my recipe.py", f"--config.train.sample_prompt={AWKWARD}", "--json"
    status, shown, _ = cli(capsys, "launch", *flags, "--dry-run", *command)
    assert status == 0 and shown.count("# Rank") == 2 and 'HF_TOKEN="$HF_TOKEN"' in shown and not Path("logs").exists()
    status, out, err = cli(capsys, "launch", *flags, *command)
    assert status == 0, err
    assert json.loads(out)["train"]["sample_prompt"] == AWKWARD
    for rank in "01":
        assert json.loads(Path(f"seen{rank}").read_text()) == {"VALUE": AWKWARD, "HF_TOKEN": TOKEN}
        assert "token <HF_TOKEN>" in lines(f"logs/rank{rank}.log")
    assert {"token <HF_TOKEN>", "[rank 1] token <HF_TOKEN>"} <= set(lines("merged")) and TOKEN not in shown + err


def test_first_real_error_is_shown_and_restarts_are_counted(capsys):
    plans = [LOST, "idle", LOST], ["sleep 0.3; kill -9 $$", "sleep 0.3; exit 9", "sleep 0.3; fail 1 'Disk on fire.'"]
    status, _, err = cli(capsys, "launch", "local", "--processes=2", "--restarts=2", *planned(*plans))
    assert status == 1 and lines("starts1") == ["2"] * 3 and "Lost another" not in err
    assert "Rank 1 on localhost was ended by signal 9" in err and "Rank 1 on localhost exited with status 9" in err
    assert err.count("error: ") == 1 and "error: Rank 1 on localhost exited with status 1: Disk on fire." in err
    assert "Lost another" in Path("merged").read_text() and all(is_gone(int(pid)) for pid in lines("pids"))


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("idle", "fail 2 'Bad input.'", 2),
        ("idle", "fail 1 'The weights are no longer finite.' diverged", 1),
        (LOST, "sleep 0.3; exit 75", 75),
        (LOST, "kill -TERM $$", 75),
    ],
)
def test_what_is_not_restarted(first, second, status, capsys):
    found, _, err = cli(capsys, "launch", "local", "--processes=2", "--restarts=3", *planned([first], [second]))
    assert (found, lines("starts1")) == (status, ["2"]), err


def test_frozen_rank_is_found_and_the_restart_has_fewer(capsys):
    frozen = r"printf '\036maxtrn pulse step 0.1\n' >&2; kill -STOP $$"
    flags = "--processes=2", "--restarts=1", "--restart-processes=1"
    status, _, err = cli(capsys, "launch", "local", *flags, *planned(["idle", "true"], [frozen]))
    assert (status, lines("starts")) == (0, ["1"]) and "Rank 1 on localhost stopped answering in the step phase" in err
    assert all(is_gone(int(pid)) for pid in lines("pids"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_to_the_launcher_lets_every_rank_save(number):
    argv = [sys.executable, "-m", "maxtrn", "launch", "local", "--processes=2", "--restarts=1"]
    with subprocess.Popen([*argv, *planned(["idle"], ["idle"])]) as launcher:
        until(lambda: len(lines("ready")) == 2)
        launcher.send_signal(number)
    assert launcher.returncode == (-number if number == signal.SIGKILL else 75)
    until(lambda: all(is_gone(int(pid)) for pid in lines("pids")))
    assert len(lines("saved")) == len(lines("pids")) == 2


def test_only_a_restart_is_told_that_it_is_one(capsys):
    telling = 'echo "[$MAXTRN_FAILURES]" >>told'
    assert cli(capsys, "launch", "local", "--restarts=1", *planned([f"{telling}; exit 1", telling]))[0] == 0
    assert lines("told") == ["[]", "[1]"]


@pytest.mark.parametrize("between_starts", [False, True])
def test_job_that_has_trained_is_requeued_though_warned_while_restarting(between_starts, capsys, monkeypatch):
    def unusable_hosts(spec, hosts):
        if between_starts and lines("pids"):
            signal.raise_signal(signal.SIGUSR1)
        return {}

    requeued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(LaunchSpec, "unusable_hosts", unusable_hosts)
    stand_ins = {"check_installed": list, "allocated_hosts": lambda: [LOCAL], "with_coordinator_address": list}
    for name, function in {**stand_ins, "requeue": lambda: requeued.append(7)}.items():
        monkeypatch.setattr(slurm, name, function)
    plan = r"printf '\036maxtrn stepped\n' >&2; exit 1", f"kill -USR1 {os.getpid()}; idle"
    assert (cli(capsys, "launch", "slurm", "--restarts=1", *planned(plan))[0], requeued) == (75, [7])


def test_full_disk_for_the_logs_and_few_open_files_cost_no_job(capsys):
    Path("logs").mkdir()
    for name in ("logs/rank0.log", "merged"):
        Path(name).symlink_to("/dev/full")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 24, limits[1]))
    try:
        found = cli(capsys, "launch", "local", "--processes=12", "--log_dir=logs", *planned(*[["echo done"]] * 12))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found[:2] == (0, "done\n")


def test_coordinator_is_one_that_the_others_can_reach(capsys, monkeypatch):
    flags, command = ("launch", "ssh", "--hosts=localhost,b", "--dry-run"), ("--", "config", "list")
    assert "b cannot reach the first host" in refused(capsys, *flags, *command)
    assert cli(capsys, *flags, "--coordinator=a", "--port=7", *command)[1].count("COORDINATOR_ADDRESS=a:7\n") == 2

    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr("jax.distributed.initialize", None)
    for name, value in {**ranks.variables("alias:7", 2, 1), ranks.TETHERED: "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="knows no alias"):
        processes.join()


def test_restarts_take_the_hosts_that_answer(ssh_hosts, capsys):
    (first, second), dead = ssh_hosts, f"127.0.0.1:{free_port()}"
    flags = "ssh", "--hostfile=hosts", f"--key={first.key}", *(f"--ssh-option={option}" for option in first.options)
    Path("hosts").write_text(f"{first}\n{dead}\n")
    assert f"Cannot start on {dead}: ssh: " in refused(capsys, "launch", *flags, *planned()) and not lines("pids")
    plans = [f"echo {second} >>hosts; exit 1", f"echo {dead} >hosts; exit 1"], ["true"]
    status, _, err = cli(capsys, "launch", *flags, "--min-nodes=1", "--restarts=2", "--patience=0", *planned(*plans))
    assert (status, lines("starts"), lines("starts0")) == (1, ["1"], ["2"])
    assert err.count(f"Going on without '{dead}'") == 2 and "Too few hosts are left" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("local", "Say what to start"),
        ("local train base", "put -- before the verb"),
        ("local -- trian base", "Did you mean train?"),
        ("local -- train base optimizer.lrr=1", "optimizer.lr"),
        ("local --deadline=stpe=1 -- train base", "Did you mean step?"),
        ("local --env=MY_TOKEN=abc -- train base", "Use --secret MY_TOKEN"),
        ("local --secret=ABSENT -- train base", "ABSENT is not set here"),
        (f"local -- train base train.sample_prompt={TOKEN}", "holds the value of HF_TOKEN"),
        ("local -- eval s3://me:pass@b/run --data=x", "s3://***@b/run has a key in its URL"),
        ("local --python=/no/python -- train base", "Install maxtrn there"),
        ("local --image=x -- train base run.dir=/elsewhere", "would be lost with its container"),
        ("ssh -- train base", "either --hosts"),
        ("slurm -- train base", "There is no sbatch on PATH"),
        ("slurm --dry-run --time=soon -- train base", "not a time limit"),
        ("k8s --image=x -- train base run.dir=s3://b/run --no-such", "--no-such"),
        ("k8s --image=x --volume=c:/c -- train base run.dir=/c/run", "There is no kubectl on PATH"),
        ("k8s --image=x --name=My_Job -- train base", "cannot name a job"),
    ],
)
def test_refused_at_once(arguments, words, capsys, monkeypatch, tmp_path):
    (tmp_path / "sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(tmp_path))
    message = refused(capsys, "launch", *arguments.split())
    assert words in message and TOKEN not in message and not Path("runs").exists()


def test_what_cannot_be_started_here_is_rendered(capsys):
    flags = "--nodes=2", "--time=8", "--image=a.sqsh", "--mount=/my data:/data:ro", "--dry-run"
    status, script, _ = cli(capsys, "launch", "slurm", *flags, "--", "train", "base")
    assert status == 0 and "#SBATCH --signal=B:USR1@120\n" in script and script.count(" srun --nodes=1") == 2
    assert "--container-image=./a.sqsh" in script and r"/my\040data:/data:ro" in script and TOKEN not in script
    assert "#SBATCH --mem=0\n" in script and script.count("--cpu-bind=none") == 2
    other = cli(capsys, "launch", "slurm", "--sbatch=--mem-per-cpu=1G", "--dry-run", "--", "config", "list")[1]
    assert "--mem=" not in other and "USR1@660\n" in other
    assert subprocess.run(["bash", "-n"], input=script.encode()).returncode == 0
    limits = {"90": 5400, "1:30": 90, "1:02:03": 3723, "2-1": 176400, "1-0:30": 88200, "0": float("inf")}
    assert {text: slurm.parse_time_limit(text) for text in limits} == limits
    pods = "launch", "k8s", "--image=x", "--gpus=1", "--dry-run"
    status, text, _ = cli(capsys, *pods, "--secret=HF_TOKEN", "--", "train", "base")
    assert [one["kind"] for one in yaml.safe_load_all(text)] == ["Job", "Service"] and TOKEN not in text
    Path("mine.py").write_text(SHOWING)
    assert "mine.py is not copied" in cli(capsys, *pods, "--", "train", "mine.py")[2]


def test_tasks_of_srun_share_out_their_node(monkeypatch, tmp_path):
    task = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_NTASKS": "6"}
    assert ranks.from_slurm(task) == {} and ranks.count(task) == 1  # A batch script.
    step = {"ID": "0", "NUM_TASKS": "6", "NODELIST": "n[1-3]", "TASKS_PER_NODE": "2(x3)"}
    task |= {f"SLURM_STEP_{name}": value for name, value in step.items()} | {"JAX_COORDINATOR_ADDRESS": "first:7000"}
    assert not ranks.from_slurm(task | {"JAX_NUM_PROCESSES": "1"}) and not ranks.from_slurm(
        task | {"SLURM_PTY_PORT": "1"}
    )
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_STEP_NUM_TASKS", "6")
        with pytest.raises(InputError, match="Run it once"):
            launch.run(read_verb(["launch", "local", "--dry-run", "--", "config", "list"])[1])
    place = ranks.from_slurm(task)
    neuron = environment.defaults("neuron", MACHINES["trn1.32xlarge"], place, environment.RuntimeOptions())
    assert (neuron["NEURON_RT_VISIBLE_CORES"], neuron["NEURON_PJRT_PROCESS_INDEX"]) == ("16-31", "5")
    assert neuron["NEURON_PJRT_PROCESSES_NUM_DEVICES"] == "16,16,16,16,16,16"
    monkeypatch.setattr(host, "DEVICE_FOLDER", tmp_path)
    for index in range(4):
        os.mknod(f"nvidia{index}")
    seen = [ranks.own_gpus(place | {"CUDA_VISIBLE_DEVICES": visible}) for visible in ("", "4,6", "3")]
    assert seen == [[2, 3], [1], None]
    with pytest.raises(InputError, match="cannot share a host's 3 devices"):
        ranks.own_gpus(place | {"CUDA_VISIBLE_DEVICES": "0,1,2"})
