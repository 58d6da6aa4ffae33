"""A real Slurm of two nodes."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from faults import AWAIT_SIGNAL, Run, kill, lines, planned
from helpers import cli, refused
from maxtrn.tools.launch.slurm import seconds_after_preemption
from servers import AWKWARD, SHOWING, TOKEN, output_of, until

pytest_plugins = ["servers"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]


def submitted(capsys, *arguments):
    status, number, err = cli(capsys, "launch", "slurm", "--nodes=2", "--log_dir=logs", *arguments)
    assert status == 0, err
    return number.strip()


def state(job):
    return output_of("squeue", "--noheader", "--format=%T", f"--jobs={job}").strip()


def test_text_arrives_unchanged_and_secrets_by_name(capsys, tmp_path, monkeypatch):
    (folder := tmp_path / 'it\'s a "$dir" #1 100%j').mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    Path("my recipe.py").write_text(SHOWING)
    name, command = 'a "b" #c\\d $e', ("config", "show", "my recipe.py", f"train.sample_prompt={AWKWARD}", "--json")
    job = submitted(capsys, f"--name={name}", "--partition=p", "--time=20", f"--env=VALUE={AWKWARD}", "--", *command)
    assert output_of("squeue", "--noheader", "--format=%j|%l|%D", f"--jobs={job}") == f"{name}|20:00|2\n"
    until(lambda: not state(job))
    said = Path(f"logs/slurm-{job}.log").read_text()
    assert f'"sample_prompt": {json.dumps(AWKWARD)}' in said and "token <HF_TOKEN>" in said
    for rank in "01":
        assert json.loads(Path(f"seen{rank}").read_text()) == {"VALUE": AWKWARD, "HF_TOKEN": TOKEN}
    assert not any(TOKEN in path.read_text() for path in Path("logs").iterdir())
    assert "invalid partition" in refused(capsys, "launch", "slurm", "--partition=absent", "--", "config", "list")


def test_requeued_job_and_plain_srun_give_the_losses_of_one_process(corpus, straight, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(corpus, tmp_path, {(3, 0): AWAIT_SIGNAL, (6, 0): AWAIT_SIGNAL, (9, 1): kill("SIGTERM")})
    job = submitted(capsys, "--restarts=1", "--", "train", *run.arguments)
    run.wait_for(3, lambda: state(job))
    output_of("scancel", "--batch", "--signal=USR1", job)  # As before a time limit.
    run.wait_for(6, lambda: state(job))
    output_of("scontrol", "requeue", job)  # As a preemption does.
    until(lambda: not state(job))
    said, shown = Path(f"logs/slurm-{job}.log").read_text(), output_of("scontrol", "show", "job", job)
    assert "Restarts=2" in shown and "ExitCode=75:0" in shown and run.saved() == 9, said + shown
    assert "saved at step 3" in said and said.count("step 3/12") == 1 and "Restart 1" not in said, said
    run.assert_none_left()
    argv = ["srun", "--nodes=2", sys.executable, "-m", "maxtrn.train", *run.arguments]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "in 2 processes" in done.stderr, done.stderr
    run.assert_learned_as(straight)


def test_tasks_know_their_places_and_a_batch_script_is_alone(tmp_path):
    code = "import json, os; from maxtrn.hardware import ranks; print(json.dumps(ranks.from_slurm(os.environ)))"
    shown = output_of("srun", "--nodes=2", "--ntasks=4", "--overcommit", sys.executable, "-c", code)
    addresses, *places = zip(*sorted(tuple(json.loads(line).values()) for line in shown.splitlines()), strict=True)
    assert len(set(addresses)) == 1 and list(map("".join, places)) == ["4444", "0123", "0101", "2222"]
    job = output_of(
        "sbatch", "--parsable", "--nodes=2", f"--output={tmp_path}/out", f"--wrap={sys.executable} -c '{code}'"
    )
    until(lambda: not state(job.strip()))
    assert (tmp_path / "out").read_text() == "{}\n"


def test_ranks_can_pin_memory_and_get_only_the_keys_that_they_need(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, f"{name.lower()}-0123456789")
    telling = 'echo "$(ulimit -l) $(ulimit -H -l) $HF_TOKEN,$WANDB_API_KEY,$AWS_SECRET_ACCESS_KEY" >>told'
    flags = planned([telling], [telling])
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (2**16, limits[1]))  # As on a login node.
    try:
        assert output_of("srun", "sh", "-c", "ulimit -l") == "64\n"
        job = submitted(capsys, "--secret=WANDB_API_KEY", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    until(lambda: not state(job))
    (soft, hard, keys), _ = map(str.split, lines("told"))
    assert soft == hard != "64" and keys == "hf_token-0123456789,wandb_api_key-0123456789,"
    assert seconds_after_preemption(None) is None  # This cluster preempts no job.


def test_ranks_of_a_cancelled_job_have_time_to_save(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = "trap 'trap : TERM; for _ in 1 2 3; do sleep 0.5; done; echo >>saved; exit 75' TERM"
    job = submitted(capsys, *planned(*[[f"{saving}; echo >>ready; while :; do sleep 0.1; done"]] * 2))
    until(lambda: len(lines("ready")) == 2 or not state(job))
    output_of("scancel", job)
    until(lambda: not state(job))
    assert len(lines("saved")) == 2, Path(f"logs/slurm-{job}.log").read_text()
