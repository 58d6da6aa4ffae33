"""What `launch` and `check` refuse before anything is allocated, and what they name as unchecked."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from foreign_jobs import sample
from helpers import ROOT, TEXTS, cli, python, refused, write_jsonl
from maxtrn.cli import launch as launch_verb
from maxtrn.errors import InputError
from maxtrn.hardware import host
from maxtrn.storage import hub
from maxtrn.tools.check.inputs import read_to_check
from maxtrn.tools.launch import slurm
from maxtrn.tools.launch.hosts import LOCAL
from s3_server import s3, s3_server  # noqa: F401

# ruff: noqa: F811

LAUNCHERS = ["local", "ssh --hosts=a,b", "slurm --nodes=2", "k8s --image=x --gpus=2 --volume=claim:/fsx"]
PODS = LAUNCHERS[-1]
SMALL = "model.layers=1 model.width=64 model.heads=8 run.dir=/fsx/run"
TOO_LARGE = "model.layers=8 train.remat=none data.micro_batch_size=64"
GATED = "{} is gated. Ask for access."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory that has a corpus, on a machine with no keys, to which every model on the Hub is gated."""

    def gated(name):
        raise InputError(GATED.format(name) if "/" in name else f"{name} does not exist here.")

    write_jsonl(tmp_path / "work/corpus.jsonl", TEXTS)
    write_jsonl(tmp_path / "beside/corpus.jsonl", TEXTS)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(hub, "description", gated)
    for name in ("AWS_ACCESS_KEY_ID", "HF_TOKEN", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


def words(flags, job):
    return "launch", *shlex.split(flags), "--dry-run", "--", "train", *shlex.split(job)


def refusal(capsys, flags, job):
    return refused(capsys, *words(flags, job))


def accepted(capsys, flags, job):
    """The warnings of a launch that is accepted."""
    status, out, err = cli(capsys, *words(flags, job))
    assert status == 0 and out, err
    return err


@pytest.mark.parametrize("flags", LAUNCHERS)
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=corpos.jsonl", "Did you mean corpus.jsonl?"),
        ("data.train=shards/*.jsonl", "matches no file"),
        ("data.train='0.3 corpus.jsonl 0.7 web'", "data.train=web does not exist"),
        ("data.valid=../beside/absent.jsonl", "data.valid=../beside/absent.jsonl does not exist"),
        ("data.train={tmp}/beside/corpos.jsonl", "Did you mean"),
        ("data.train=https://example.com/a.txt", "not one of S3"),
        ("data.tokenizer=mine/tokenizer.json", "mine/tokenizer.json does not exist"),
        ("train.objective=sft data.train=synthetic data.chat_template=chat.jinja", "chat.jinja does not exist"),
        ("train.options.beta=0.3", "train.options"),
        ("train.freeze=nope", "'nope' matches no parameter"),
        ("lora.rank=2 lora.targets=nope", "no linear layer 'nope'"),
        ("run.imports=parts.py", "Cannot import parts.py"),
        ("model.init_from=./models/absent run.defer_init=true", "models/absent does not exist"),
        ("train.objective=sft", "Set data.train=FILE"),
    ],
)
def test_a_missing_input_is_refused(flags, setting, message, capsys, tmp_path):
    assert message in refusal(capsys, flags, f"base {setting.format(tmp=tmp_path)}")


@pytest.mark.parametrize("flags", LAUNCHERS)
def test_without_a_dry_run_nothing_is_started(flags, capsys, tmp_path, monkeypatch):
    for name in ("sbatch", "kubectl", "ssh", "sh"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho >{tmp_path}/called")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "corpos" in refused(capsys, "launch", *flags.split(), "--", "train", "base", "data.train=corpos.jsonl")
    assert not (tmp_path / "called").exists() and os.listdir() == ["corpus.jsonl"]
    accepted(capsys, f"{flags} --no-check", "base data.train=corpos.jsonl")


@pytest.mark.parametrize(
    "key", ["data.train", "data.tokenizer", "data.chat_template", "model.init_from", "run.imports"]
)
def test_a_path_that_only_the_hosts_can_see_is_named(key, capsys):
    on_dialogues = "train.objective=sft data.train=/fsx/chats.jsonl " if key == "data.chat_template" else ""
    job = f"base {on_dialogues}{key}=/fsx/team/a.py"
    for flags in LAUNCHERS[1:]:
        assert f"Unchecked: {key}=/fsx/team/a.py" in accepted(capsys, flags, job)
    assert "/fsx/" in refusal(capsys, "local", job)


@pytest.mark.parametrize(
    ("flags", "path", "outcome"),
    [
        ("ssh --hosts=a", "corpus.jsonl", "checked"),
        ("ssh --hosts=a", "/tmp/only-theirs.jsonl", "unchecked"),
        ("ssh --hosts=a", "~/only-theirs.jsonl", "unchecked"),
        ("ssh --hosts=a", "{tmp}/work/new/absent.jsonl", "refused"),
        ("ssh --hosts=a --workdir=/only/theirs", "absent.jsonl", "unchecked"),
        ("ssh --hosts=a --workdir=/only/theirs", "corpus.jsonl", "unchecked"),
        ("slurm --workdir={tmp}/beside", "corpus.jsonl", "checked"),
        ("slurm --workdir={tmp}/beside", "../work", "checked"),
        ("local --workdir={tmp}", "beside/corpus.jsonl", "checked"),
        ("local --workdir={tmp}", "corpus.jsonl", "refused"),
        ("local --image=x --mount={tmp}/beside:/data", "/data/corpus.jsonl", "checked"),
        ("local --image=x --mount={tmp}/beside:/data", "/data/absent.jsonl", "refused"),
        ("local --image=x --mount={tmp}/beside:/app --workdir=/app", "corpus.jsonl", "checked"),
        ("local --image=x --mount=volume:/data", "/data/absent.jsonl", "unchecked"),
        ("local --image=x", "{tmp}/beside/corpus.jsonl", "unchecked"),
        ("local --image=x", "/opt/theirs/corpus.jsonl", "unchecked"),
        ("slurm --image=x --mount=/only/theirs:/data", "/data/corpus.jsonl", "unchecked"),
        ("slurm", "s3://bucket/corpus", "unchecked"),
        (PODS, "corpus.jsonl", "unchecked"),
        (PODS + " --workdir=/fsx", "absent.jsonl", "unchecked"),
        (PODS + " --volume=other:{tmp}", "{tmp}/beside/absent.jsonl", "unchecked"),
    ],
)
def test_where_a_path_is_looked_for(flags, path, outcome, capsys, tmp_path):
    status, _, err = cli(capsys, *words(flags.format(tmp=tmp_path), f"base data.train={path.format(tmp=tmp_path)}"))
    assert {0: "unchecked" if "Unchecked: data.train" in err else "checked", 2: "refused"}[status] == outcome, err
    assert Path.cwd() == tmp_path / "work"


@pytest.mark.slow
def test_a_bucket_is_listed_with_the_keys_that_the_ranks_get(s3, capsys):
    s3.put("corpus/a.txt", b"text")
    url = f"s3://{s3.name}"
    assert "data.train" not in accepted(capsys, "slurm", f"base data.train={url}/corpus")
    assert "matches no object" in refusal(capsys, "slurm", f"base data.train={url}/corpos")
    assert "Unchecked: data.train" in accepted(capsys, PODS, f"base data.train={url}/corpos")


def test_a_recipe_is_read_with_the_ranks_variables_or_left_to_them(capsys):
    recipe = (
        "import os, maxtrn\nget_config = lambda: maxtrn.load_config('base', ['data.train=' + os.environ['CORPUS']])"
    )
    Path("mine.py").write_text(recipe)
    assert "corpos.jsonl does not" in refusal(capsys, "slurm --env=CORPUS=corpos.jsonl", "mine.py")
    assert "CORPUS" not in os.environ
    assert "Unchecked: /fsx/team/my.py, and so the whole config" in accepted(capsys, "slurm", "/fsx/team/my.py")
    assert "mien.py is neither" in refusal(capsys, "slurm", "mien.py")
    assert "Unchecked: run.imports=theirs" in accepted(capsys, "slurm --python=/opt/python", "base run.imports=theirs")


def test_a_job_with_no_data_is_refused_though_it_can_be_checked(capsys):
    job = sample("megatron_llama_config"), "model.data.data_prefix=???"
    assert "data.train=synthetic to time it" in refusal(capsys, "slurm", shlex.join(map(str, job)))
    assert read_to_check(str(job[0]), job[1:], None)[1] == []


def test_a_starting_model_gives_its_shape_or_leaves_it_unchecked(capsys):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 3}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 300, **sizes}))
    assert "has no model.safetensors" in refusal(capsys, "slurm", "base model.init_from=model")
    assert "Unchecked" not in accepted(capsys, "local", f"base model.init_from={ROOT}/tests/stored/2/run")
    # The recipe's own heads would not suit this mesh, and are not the model's.
    flags, job = "slurm --gres=gpu:h100:8", "base model.heads=2 mesh.tensor=8 model.init_from=owner/gated"
    assert "Unchecked: memory, and the mesh against the model's shape" in accepted(capsys, flags, job)
    assert "does not divide model.heads=2" in refusal(capsys, flags, f"{job} run.defer_init=true")
    assert "the device count is 4" in refusal(capsys, "slurm --gres=gpu:4", job)
    assert "is gated" in refusal(capsys, "local", "base model.init_from=owner/gated")
    deferred = "base model.init_from=owner/gated data.tokenizer=owner/other run.defer_init=true"
    assert "Unchecked: model.init_from=owner/gated" in accepted(capsys, "local", deferred)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("k8s --image=x --gpus=4", 4),
        ("k8s --image=x --gpus=2 --nodes=3", 6),
        ("k8s --image=x --resource=amd.com/gpu=4", 4),
        ("k8s --image=x --neuron=1", 4),
        ("k8s --image=x --neuron=1 --nodes=3 --node-selector=node.kubernetes.io/instance-type=trn1.2xlarge", 6),
        ("slurm --gpus-per-node=4", 4),
        ("slurm --gpus-per-node=v100:2 --nodes=2", 4),
        ("slurm --gres=scratch:9,gpu:h100:4", 4),
        ("slurm --gres=gpu --nodes=3", 3),
        ("slurm --sbatch=--gpus=12 --nodes=3", 12),
        ("slurm --constraint='fast&trn2.3xlarge'", 4),
        ("ssh --hosts=a,b,c,d --nodes=3 --hardware=gb200", 12),
        ("ssh --hosts=a --hardware=h100 --env=CUDA_VISIBLE_DEVICES=0,1", 2),
        ("ssh --hosts=a --hardware=mi300x --processes=4", 4),
    ],
)
def test_a_mesh_that_does_not_suit_the_devices_is_refused(flags, count, capsys):
    message = refusal(capsys, flags, f"base {SMALL} mesh.tensor=8 data.batch_size=24")
    assert f"the device count is {count}." in message and "The nearest layout that works" in message


def test_a_local_launch_counts_this_hosts_gpus(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "DEVICE_FOLDER", tmp_path)
    for index in range(4):
        (tmp_path / f"nvidia{index}").touch()
    accepted(capsys, "local", f"base {SMALL} mesh.tensor=8")  # The tests ask for the CPU.
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "the device count is 4" in refusal(capsys, "local", f"base {SMALL} mesh.tensor=8")


def test_every_size_that_the_job_may_have_is_checked(capsys):
    job = f"base {SMALL} data.batch_size=16"
    assert "the device count is 6" in refusal(capsys, "local --processes=3", f"{job} mesh.tensor=4 mesh.cpu_devices=2")
    assert "--restart-processes 3" in refusal(capsys, "local --processes=4 --restart-processes=3", job)
    assert "do not suit 3 ranks" in refusal(capsys, "ssh --hosts=a,b,c", job)
    assert "cannot share" in refusal(capsys, "slurm --gres=gpu:4 --processes=3", job)
    assert "Raise that to 4" in refusal(capsys, "slurm --gres=gpu:2 --nodes=8 --min-nodes=3", job)
    said = accepted(capsys, "slurm --gres=gpu:2 --nodes=8 --min-nodes=2", job)
    assert "on 3, 5-7 nodes, which would fail. The job runs on 2, 4, 8." in said
    # It suits the 8 devices of two later chips, though not the 4 of two Trainium1.
    assert "name the machine with --hardware" in accepted(capsys, "k8s --image=x --neuron=2", f"{job} mesh.tensor=8")
    accepted(capsys, "slurm --gres=gpu:3", "budget")  # Its batch is picked to suit.


@pytest.mark.parametrize(
    ("flags", "machine", "settings", "message"),
    [
        ("slurm --gres=gpu:h100:8", "h100 --nodes 3", "", "does not divide data.batch_size=512"),
        ("slurm --hardware=trn2", "trn2 --nodes 1", "model.layers=1 mesh.tensor=8", "cannot route"),
        (
            "ssh --hosts=a --hardware=h100",
            "h100 --nodes 1",
            TOO_LARGE,
            "To fit on",
        ),
    ],
)
def test_what_plan_finds_doomed_is_refused_with_a_fix_that_works(flags, machine, settings, message, capsys):
    recipe = f"llama3_8b data.train=synthetic {settings}"
    flags += " --nodes=" + machine.split()[-1]
    status, out, _ = cli(capsys, "plan", *recipe.split(), "--hardware", *machine.split(), "--json")
    assert status == 2 or not (json.loads(out)["fits"] and json.loads(out)["routes"])
    said = refusal(capsys, flags, recipe)
    assert message in said and "--no-check" in said
    if status == 0:
        assert "Unchecked" not in accepted(capsys, flags, f"{recipe} {said.splitlines()[0].rpartition(': ')[2]}")


def test_a_job_has_accelerators_or_says_that_it_means_cpus(capsys):
    pods, job = "k8s --image=x --resource=memory=9Gi", f"base {SMALL}"
    assert "Add --neuron N or --gpus N" in refusal(capsys, f"{pods} --gpus=0", job)
    assert "Add --neuron 16." in refusal(capsys, f"{pods} --hardware=trn2", "/fsx/my.py")
    label = "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3"
    assert "Add --gpus 8." in refusal(capsys, f"{pods} --node-selector={label}", job)
    assert "Unchecked" not in accepted(capsys, f"{pods} --hardware=cpu", job)
    assert "Unchecked" not in accepted(capsys, pods, f"{job} mesh.cpu_devices=2")
    accepted(capsys, f"{pods} --resource=nvidia.com/mig-3g.40gb=1", job)
    assert "which it lacks" in refusal(capsys, f"{pods} --gpus=8 --hardware=trn2", job)
    assert "has 16 chips" in refusal(capsys, f"{pods} --neuron=64 --hardware=trn2", job)
    assert "Add --gpus-per-node 8" in refusal(capsys, "slurm --cpus=8 --hardware=h100", job)
    assert "asks for no GPUs" in accepted(capsys, "slurm", f"{job} kernels.attention=cudnn")
    assert "has none" in refused(capsys, "launch", "local", "--hardware=h100", "--", "config", "list")


def test_a_job_that_was_accepted_is_not_refused_later(capsys, monkeypatch):
    script = cli(capsys, *words("slurm", "base data.train=corpus.jsonl"))[1]
    _, _, _, *again = shlex.split(re.search("^exec (.*)", script, re.MULTILINE)[1])
    Path("corpus.jsonl").unlink()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(slurm, "check_installed", list)
    monkeypatch.setattr(slurm, "allocated_hosts", lambda: [LOCAL])
    monkeypatch.setattr(launch_verb, "_supervise", lambda *_: launch_verb.Outcome())
    assert cli(capsys, *again) == (0, "", "")
    status, _, err = cli(capsys, *(word for word in again if word != "--no-check"))
    assert status == 0 and "The job may fail: data.train=corpus.jsonl does not exist" in err
    monkeypatch.setenv("MAXTRN_FAILURES", "1")
    accepted(capsys, "local", "base data.train=corpus.jsonl")


def test_check_refuses_and_names_the_same_inputs(capsys):
    elsewhere = "--hardware", "p5.4xlarge"
    for where in ((), elsewhere):
        assert "Did you mean corpus.jsonl?" in refused(capsys, "check", "base", "data.train=corpos.jsonl", *where)
        assert "chat.jinja does not" in refused(
            capsys, "check", "base", "train.objective=sft", "data.chat_template=chat.jinja", *where
        )
    assert "does not exist" in refused(capsys, "check", "base", "data.train=/fsx/team/corpus")


@pytest.mark.slow
def test_check_passes_without_what_only_the_hosts_have(capsys):
    job = f"base {SMALL} train.objective=sft data.valid=/fsx/team/a model.init_from=owner/gated run.defer_init=true"
    status, out, err = cli(capsys, "check", *job.split(), "--hardware", "p5.4xlarge", "--json")
    assert status == 0, out + err
    assert [line.partition("=")[0] for line in json.loads(out)["unchecked"]] == ["data.valid", "model.init_from"]


LAUNCHING = """
import os, sys
from maxtrn.cli.main import main
before = dict(os.environ)
assert main(sys.argv[1:]) == 0 and dict(os.environ) == before
print("PLATFORMS", sys.modules["jax"].config.jax_platforms if "jax" in sys.modules else None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "platforms"), [("local", "None"), ("local --hardware=h100", "cpu")])
def test_the_launcher_loads_jax_only_to_plan_and_keeps_it_on_the_cpu(flags, platforms):
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    out = python("-c", LAUNCHING, *words(flags, "base data.train=corpus.jsonl"), env=env).stdout
    assert out.split()[-1] == platforms and "JAX_PLATFORMS" not in out and sys.executable in out


@pytest.mark.slow
def test_the_manuals_examples_pass_with_real_data_and_runs_of_their_own(capsys):
    examples = re.findall(r"^maxtrn launch (.*)", (ROOT / "docs/clusters.md").read_text().replace("\\\n", ""), re.M)
    assert len(examples) >= 7
    for example in examples:
        flags, _, job = example.partition(" -- ")
        assert re.search(r"data\.train=\S*corpus", job) and "run.dir=" in job and "runs/base" not in job
        assert "would be lost" not in accepted(capsys, flags, job.strip().removeprefix("train"))
