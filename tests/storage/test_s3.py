"""Runs, models and data in a bucket, against the same on a disk."""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

import maxtrn
from helpers import ROOT, TEXTS, assert_same, cli, learning, refused, tiny, write_jsonl
from maxtrn.checkpoint.held import hold
from maxtrn.data.corpus import prepare
from maxtrn.pretrained.resolving import resolve
from maxtrn.storage.s3 import lease, urls
from maxtrn.training.run.directory import RunDirectory
from s3_server import KEY_ID, SECRET, s3, s3_server  # noqa: F401
from servers import free_port

# ruff: noqa: F811

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_disk(tmp_path, monkeypatch):
    """Calling it moves to another machine: a new cache, and a new working folder."""

    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("MAXTRN_CACHE", str(tmp_path / name / "cache"))

    move("first")
    return move


def state(step):
    return maxtrn.TrainState(np.int32(step), {"w": np.full(3, step, np.int32)}, {}, (), np.uint32(0))


def folders(s3, prefix):
    return sorted({key.partition("/")[0] for key in s3.names(prefix)})


@slow
def test_run_rides_out_an_outage_moves_machine_and_opens_when_copied_down(
    s3, config, corpus, straight, own_disk, tmp_path, capsys
):
    data = s3.put("data/corpus.jsonl", corpus.read_bytes())
    settings = f"run.dir={s3.url}/my run", f"data.train={data}", "checkpoint.keep=1", "train.tensorboard=true"
    s3.proxy.outage(b"/checkpoints/5/optimizer/", 2)
    for metrics in (first := maxtrn.Trainer(config(*settings))).steps():
        if metrics["step"] == 5:
            first.save()
            first.store.wait()
            break
    assert s3.proxy.failed and "S3 is failing" in capsys.readouterr().err
    own_disk("second")
    second = maxtrn.Trainer(config(*settings))
    assert second.step == 5
    result = second.fit()
    assert_same(second.state, straight.state)
    assert str(result.run_dir) == f"{s3.url}/my run" and len(second.history()) == 13

    copy = s3.sync_down("my run", tmp_path / "copy")
    assert learning(copy) == learning(straight.directory.path)
    assert sorted(os.listdir(copy)) == sorted([*set(os.listdir(straight.directory.path)) - {".lock"}, "tensorboard"])
    assert os.listdir(copy / "checkpoints") == ["12"] and len(os.listdir(copy / "tensorboard")) == 2
    assert (copy / "train.log").read_text().count("step 5/12") == 1
    assert not any(key.encode() in s3.get(name) for name in s3.names() for key in (KEY_ID, SECRET))
    assert maxtrn.Trainer(config(f"run.dir={copy}")).step == 12
    assert_same(maxtrn.load(result.run_dir).params, straight.state.params)
    assert not list(tmp_path.glob("*/s3:")) and not list(tmp_path.glob("*/cache/*/**/zarr.json"))


def test_half_sent_checkpoint_never_counts_and_costs_no_old_one(s3, monkeypatch, tmp_path):
    store = maxtrn.CheckpointStore(f"{s3.url}/steps", keep=1)
    with store:
        store.save(state(1))
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    for step, lost in ((2, b"PUT /%b/steps/2/optimizer/step/c"), (3, b"PUT /%b/steps/3/metadata/")):
        s3.proxy.outage(lost % s3.name.encode(), 1000)
        with pytest.raises(maxtrn.TrainingError, match=r"S3 has failed.*Earlier checkpoints are intact"), store:
            store.save(state(step))
        s3.proxy.reset()
        assert store.steps() == [1]
    assert folders(s3, "steps/") == ["1", "3"]
    assert_same(store.restore(state(0)), state(1))
    copied = maxtrn.CheckpointStore(s3.sync_down("steps", tmp_path / "copy"))
    with pytest.raises(maxtrn.InputError, match=r"or ask for .*copy/1 in its place"):  # On a disk it looks like damage.
        copied.restore(state(0))
    assert_same(copied.restore(state(0), step=1), state(1))
    with store:
        store.save(state(4))
    assert folders(s3, "steps/") == ["4"]
    changes = [line.replace(f"/{s3.name}/steps", "") for line in s3.proxy.requests if line.startswith(("PUT", "DEL"))]
    assert changes[-4:-2] == ["PUT /4/metadata/metadata.json", "PUT /4/commit_success.txt"]
    assert changes[-2:] == ["DELETE /1/commit_success.txt", "DELETE /1/metadata/metadata.json"]


def test_refusal_or_outage_is_no_damage_and_a_changed_byte_is(s3, monkeypatch, tmp_path, capfd):
    # The keys are a profile's here, and TensorStore must sign with the same.
    (tmp_path / "keys").write_text(f"[mine]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    s3.proxy.refuse(lambda sent: sent.startswith(b"PUT /") and KEY_ID.encode() not in sent, 403, "AccessDenied")
    with maxtrn.CheckpointStore(f"{s3.url}/steps") as store:
        store.save(state(1))
    assert not capfd.readouterr().err
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    for status, words in ((403, "refuses TensorStore's request"), (503, "S3 has failed")):
        s3.proxy.refuse(lambda sent: b"params.w/c" in sent, status, "Refused")
        with pytest.raises(maxtrn.errors.MaxtrnError, match=words) as caught:
            store.restore(state(0))
        assert KEY_ID not in str(caught.value)
    s3.proxy.reset()
    s3.put(key := "steps/1/model/params.w/c.0", b"\7" + s3.get(key)[1:])
    with pytest.raises(maxtrn.InputError, match="1 is damaged"):
        store.restore(state(0))


def test_one_job_has_a_prefix_until_it_dies_or_is_cut_off(s3, own_disk, monkeypatch):
    def job(name):
        own_disk(name)
        monkeypatch.setattr("maxtrn.training.run.directory._holders", {})
        return RunDirectory(f"{s3.url}/run", job=name)

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    with job("a").locked(), pytest.raises(maxtrn.InputError, match=r"Another process, on .*, is using"):
        job("b").locked().__enter__()
    assert not s3.names()

    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    first = job("a")
    with pytest.raises(maxtrn.TrainingError, match="has taken over"), first.locked():
        left = s3.get("run/.lock")
        monkeypatch.setattr(lease, "LEASE_SECONDS", 0.1)
        with (second := job("b")).locked():
            second.append_metrics({"step": 1, "by": "b"})
            first.append_metrics({"step": 1, "by": "a"})
            store = maxtrn.CheckpointStore(first.checkpoints, check=first.check_held)
            with pytest.raises(maxtrn.TrainingError, match="Could not save"):
                store.save(state(1))
        s3.put("run/.lock", json.dumps({"job": "c", "host": "elsewhere"}))
    assert s3.names("run/") == [".lock", "metrics.jsonl"] and b'"b"' in s3.get("run/metrics.jsonl")

    s3.put("run/.lock", left)  # A job that died on this machine is known to be dead, and is not waited for.
    monkeypatch.setattr(lease, "LEASE_SECONDS", 10**6)
    with (again := job("a")).locked():
        assert again.read_metrics() == [{"step": 1, "by": "b"}]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_restart_waits_for_the_lock_of_the_job_before(in_bucket, s3, own_disk, monkeypatch, tmp_path):
    path = f"{s3.url}/run" if in_bucket else str(tmp_path / "run")
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setenv("MAXTRN_FAILURES", "1")
    with contextlib.ExitStack() as earlier:
        earlier.enter_context((first := RunDirectory(path, job="a")).locked())
        first.append_metrics({"step": 1})
        own_disk("second")
        monkeypatch.setattr("maxtrn.training.run.directory._holders", {})
        monkeypatch.setattr("maxtrn.storage.s3.restarts._LOCK_SECONDS", 0.1)
        with pytest.raises(maxtrn.InputError, match="is using"):
            RunDirectory(path, job="b").locked().__enter__()
        monkeypatch.setattr("maxtrn.storage.s3.restarts._LOCK_SECONDS", 600)
        threading.Timer(0.3, earlier.close).start()
        with (second := RunDirectory(path, job="b")).locked():
            assert second.read_metrics() == [{"step": 1}]


def test_bucket_that_cannot_be_used_is_refused_before_any_compile(s3, corpus, capsys, monkeypatch):
    monkeypatch.setattr("maxtrn.training.trainer.fit_to_memory", None)
    command = "train", "base", *tiny(corpus, f"{s3.url}/run")
    with s3.checking_keys():
        assert "S3 refuses the keys" in refused(capsys, *command)
    assert "There is no bucket absent" in refused(capsys, *command, "run.dir=s3://absent/run")
    assert "matches no object" in refused(capsys, *command, f"data.train={s3.url}/absent.txt")
    assert "absent does not exist" in refused(capsys, *command, f"model.init_from={s3.url}/absent")
    assert "is a URL" in refused(capsys, *command, f"data.cache_dir={s3.url}/tokens")
    s3.proxy.refuse(lambda sent: sent.startswith(b"PUT"), 403, "AccessDenied")
    assert f"denies access to {s3.url}/run/.lock" in refused(capsys, *command)
    assert not s3.names()


def test_data_in_a_bucket_is_the_same_as_on_a_disk(s3, tmp_path, capsys):
    def tokens(root, *overrides):
        found = prepare(resolve(maxtrn.load_config("base", [o.replace("@", str(root)) for o in overrides])))
        identity = json.dumps(found.identity()).replace(str(root), "@")
        return identity, found.tokenizer.fingerprint

    root = tmp_path / "data"
    for number, name in enumerate(("a b.jsonl", "deep/b.jsonl", "deep/[c].jsonl", ".hidden.jsonl", "valid.jsonl")):
        write_jsonl(root / "text" / name, TEXTS[number::5])
    (root / "text/d.txt.gz").write_bytes(gzip.compress(" ".join(TEXTS).encode()))
    for name in ("picture.png", "run/config.json", "run/checkpoints/1/model/zarr.json"):
        (root / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "text" / name).write_text("{}")
    shutil.copytree(ROOT / "tests/stored/1/run/checkpoints/3/tokenizer", root / "bpe")
    (root / "bpe/tokenizer_config.json").write_text('{"eos_token": "a"}')
    (root / "shard.bin").write_bytes(np.array([20240520, 1, 99, *[0] * 253], "<i4").tobytes() + b"\1\0" * 99)
    url = s3.sync_up(root, "data")
    for place in (root, url):
        assert cli(capsys, "prepare", "base", f"data.train={place}/text/deep", "--output", f"{place}/ids/web")[0] == 0
    assert s3.get("data/ids/web.bin") == (root / "ids/web.bin").read_bytes()
    assert "never overwritten" in refused(
        capsys, "prepare", "base", f"data.train={url}/text", "--output", f"{url}/ids/web"
    )
    for overrides in (
        ["data.train=@/text", "data.valid=@/text/valid.jsonl"],
        ["data.train=@/text/**/*.jsonl", "data.tokenizer=@/bpe"],
        ["data.train=@/text/deep/[c].jsonl", "data.tokenizer=@/bpe/tokenizer.json"],
        ['data.train={"@/text/a b.jsonl": 2, "@/text/de*": 1}'],
        ["data.train=0.3 @/ids/web 0.7 @/shard.bin"],
        ["data.train=@/ids/*.bin"],
    ):
        assert tokens(url, *overrides) == tokens(root, *overrides), overrides
    assert "text: 'picture.png', 'run/checkpoints" in capsys.readouterr().err
    assert not any("picture" in line or "zarr" in line for line in s3.proxy.requests)

    s3.proxy.reset()
    s3.delete("data/text/deep/b.jsonl")
    (root / "text/deep/b.jsonl").unlink()
    changed = root / "text/valid.jsonl"
    changed.write_text(changed.read_text().replace("cat", "cow"))
    s3.put("data/text/valid.jsonl", changed.read_bytes())
    assert tokens(url, "data.train=@/text") == tokens(root, "data.train=@/text")
    assert [line for line in s3.proxy.requests if "?" not in line] == [f"GET /{s3.name}/data/text/valid.jsonl"]
    bad = s3.put("bad.jsonl", b'{"text": "a"}\n{"text": ')
    assert f"{bad}, line 2" in refused(capsys, "prepare", "base", f"data.train={bad}")


def test_keys_cannot_lead_out_of_the_cache_or_past_its_room(s3, monkeypatch, capsys):
    s3.put("odd/../../../../a.txt", b"some text")
    assert "'..' in its key" in refused(capsys, "prepare", "base", f"data.train={s3.url}/odd/.*", "data.format=text")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=3))
    assert "a larger disk" in refused(capsys, "prepare", "base", f"data.train={s3.put('a.txt', b'some text')}")


def test_export_is_whole_or_absent_and_opens_where_it_is(s3, straight, capsys, tmp_path):
    run, out = s3.sync_up(straight.directory.path, "run"), f"{s3.url}/out"
    s3.proxy.refuse(lambda sent: sent.startswith(b"PUT") and b"/out/config.json" in sent, 403, "AccessDenied")
    assert "denies access" in refused(capsys, "convert", run, out) and not s3.names("out/")
    s3.proxy.reset()
    assert cli(capsys, "convert", f"{run}/checkpoints/12", out, "--shard-gb", 2e-5)[:2] == (0, f"{out}\n")
    assert not any("/optimizer/" in line for line in s3.proxy.requests)
    here = maxtrn.convert(straight.directory.path, tmp_path / "out", shard_gb=2e-5)
    assert {key: s3.get(f"out/{key}") for key in s3.names("out/")} == {x.name: x.read_bytes() for x in here.iterdir()}
    assert "is not an empty folder" in refused(capsys, "convert", run, out)
    assert_same(maxtrn.load(out).params, straight.state.params)


@slow
def test_other_commands_and_formats_take_a_url(s3, straight, corpus, capsys):
    run, data = s3.sync_up(straight.directory.path, "run"), s3.put("a.jsonl", corpus.read_bytes())
    for verb, there, here in (("eval", ["--data", data], ["--data", corpus]), ("generate", *[["--prompt", "a"]] * 2)):
        assert cli(capsys, verb, run, *there)[:2] == (0, cli(capsys, verb, straight.directory.path, *here)[1])
    megatron = maxtrn.convert(run, f"{s3.url}/megatron", format="megatron", tensor=2)
    s3.put("megatron/iter_0000001/mp_rank_00/model_optim_rng.pt", b"older")
    model = maxtrn.load(megatron)
    assert_same(model.params, straight.state.params)
    assert model.source.pin()["name"].startswith(f"{megatron}/") and not any(
        "GET" in line and "iter_0000001/" in line for line in s3.proxy.requests
    )
    old = ROOT / "tests/stored/1/run"
    there, here = maxtrn.load(s3.sync_up(old, "old")), maxtrn.load(old)
    assert_same(there.params, here.params)
    assert there.source.pin()["digest"] == here.source.pin()["digest"]


@slow
def test_adapter_keeps_its_base_in_the_bucket(s3, straight, config, own_disk):
    base = s3.sync_up(straight.directory.path, "base")
    settings = f"model.init_from={base}", f"run.dir={s3.url}/lora", "lora.rank=2", "data.holdout=0"
    maxtrn.Trainer(config(*settings, "train.steps=2")).fit()
    own_disk("second")
    trainer = maxtrn.Trainer(config(*settings, "train.steps=3"))
    assert trainer.step == 2 and not any("frozen." in key for key in s3.names("lora/"))
    assert_same(trainer.state.frozen, straight.state.params)
    merged = maxtrn.load(f"{s3.url}/lora", base=straight.directory.path).params
    assert_same(maxtrn.load(maxtrn.convert(f"{s3.url}/lora", f"{s3.url}/peft")).params, merged)
    assert json.loads(s3.get("peft/adapter_config.json"))["base_model_name_or_path"].startswith(
        f"{s3.url}/lora/origins/"
    )
    held = [key for key in s3.names("lora/origins/") if "/metadata/" not in key]
    assert held and all("/model/" in key for key in held)
    for key in s3.names("base/"):
        s3.delete(key)
    assert_same(maxtrn.load(f"{s3.url}/lora").params, merged)


def test_weights_are_held_from_a_disk_to_a_bucket_and_back(s3, straight, tmp_path):
    there = urls.place(f"{s3.url}/run/origins/a")
    hold(straight.directory.checkpoints / "12", there)
    hold(there, tmp_path / "run/origins/a")
    assert_same(maxtrn.load(tmp_path / "run/origins/a").params, straight.state.params)


def apart(folder, *overrides):
    """Two processes with a working folder and a cache each. Gives their exit statuses and what they said."""
    joining = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}", "JAX_NUM_PROCESSES": "2"}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in "01":
            (home := folder / rank).mkdir(parents=True)
            own = {"JAX_PROCESS_ID": rank, "MAXTRN_CACHE": str(home / "cache"), "PYTHONPATH": str(ROOT)}
            said = stack.enter_context((home / "said").open("w"))
            command = [sys.executable, "-m", "maxtrn.train", "base", *overrides]
            started.append(subprocess.Popen(command, cwd=home, env=os.environ | joining | own, stderr=said))
            stack.callback(started[-1].kill)
        yield started
        yield [process.wait(800) for process in started], [(folder / rank / "said").read_text() for rank in "01"]


@slow
def test_processes_with_no_common_disk_survive_a_kill_an_outage_and_damage(
    s3, corpus, config, straight, tmp_path, monkeypatch, capsys
):
    run, data = f"{s3.url}/run", s3.put("corpus.jsonl", corpus.read_bytes())
    overrides = *tiny(data, run), "mesh.fsdp=2", "checkpoint.every=3", "checkpoint.keep=3"

    # Killed as the checkpoint of step 9 is about to count, with all its arrays sent.
    due = threading.Event()
    s3.proxy.fails = lambda sent: (sent.startswith(b"PUT") and b"/9/metadata/" in sent and due.set()) or due.is_set()
    job = apart(tmp_path / "killed", *overrides)
    ranks = next(job)
    while not due.wait(0.1):
        assert all(rank.poll() is None for rank in ranks), next(job)
    job.close()
    s3.proxy.reset()
    assert folders(s3, "run/checkpoints/") == ["3", "6", "9"] and ".lock" in s3.names("run/")

    # The damage is to a shard that only the second process reads.
    s3.delete(key := "run/checkpoints/6/model/params.layers.block.mlp.up.kernel/c.0.1.0")
    s3.delete("run/.lock")  # As the docs allow, in place of waiting for it to lapse.
    s3.proxy.outage(b"/checkpoints/9/model/params.embedding.table/c", 3)
    _, (statuses, said) = apart(tmp_path / "again", *overrides, "train.steps=12")
    assert statuses == [0, 0], said
    assert "6 is DAMAGED (as process 1 found)" in said[0] and "Resuming from step 3" in said[0]
    assert "params.layers.block.mlp.up.kernel" in said[1] and s3.proxy.failed
    assert folders(s3, "run/checkpoints/") == ["12", "6", "6.damaged", "9"] and key in s3.names()
    assert len(s3.names("run/checkpoints/6.damaged/")) == len(s3.names("run/checkpoints/6/")) - 1
    copy = s3.sync_down("run", tmp_path / "copy")
    for got, expected in zip(learning(copy), learning(straight.directory.path), strict=True):
        assert got == pytest.approx(expected, 1e-4)

    # One process, on another mesh, takes up what the two wrote.
    alone = maxtrn.Trainer(config(f"run.dir={run}", "mesh.cpu_devices=4", "mesh.tensor=2", "train.steps=13"))
    assert_same(alone.state, maxtrn.CheckpointStore(copy / "checkpoints").restore(straight.state))
