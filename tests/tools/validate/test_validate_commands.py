"""Other frameworks' commands, run for real, with stand-ins in the place of the trainers that need GPUs.

The stand-ins take only the names that the frameworks' sources take, and print their lines.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from maxtrn.tools.validate import rdma, runner, session
from servers import is_gone, until
from suites import actuals, edit, failed, filled, flags, reported, stage, statuses, validate

pytest_plugins = ["servers"]

MEGATRON = "megatron/mi325x_megatron_llama-3.3-70b_distributed.json"
LATER_MEGATRON = "later/mi3xx_megatron_llama-3.1-8b_single.json"
FP8 = "MBS=1,GBS=64,PRECISION=FP8"
NO_PROBES = ("--no-container", "--python", "false")
STEPS = r"""
for step in $(seq "${FIRST:-1}" "$TOTAL_ITERS"); do
  echo " [2026-01-01 00:00:00] iteration $step/ $TOTAL_ITERS | consumed samples: 64 |" \
    "elapsed time per iteration (ms): 400.0 | throughput per GPU (TFLOP/s/GPU): 410.0 | learning rate: 1.0E-04 |" \
    "global batch size: 64 | lm loss: $((90 - step)).0E-01 | loss scale: 1.0 | grad norm: 1.2 |"
done
"""


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def recorded(path):
    """Reads the environment that a stand-in saved with `env -0`."""
    return dict(line.split("=", 1) for line in path.read_text().split("\0") if line)


def wait_until_gone(pid):
    """A process that was sent SIGKILL is still there until it is next scheduled. Left alone, these sleep for 900 s."""
    until(lambda: is_gone(pid), 60)


@pytest.fixture
def megatron(tmp_path):
    """Makes the arguments that run the sample's FP8 cell with this `script` for ROCm's train_llama3.sh."""

    def arguments(script):
        write_executable(tmp_path / "lm/examples/llama/train_llama3.sh", script)
        config, root = filled(MEGATRON, tmp_path), f"config.megatron_root={tmp_path}/lm"
        return "megatron_distributed", root, "--config_file", config, "--cell", FP8, *NO_PROBES

    return arguments


def test_megatron_gets_its_variables_on_each_host_and_the_last_is_read(megatron, ssh_cluster_file, capsys, tmp_path):
    (token := tmp_path / "it's a token").write_text("hf_secret123\r\n")
    last = f'if [ "$NODE_RANK" = 1 ]; then {STEPS} echo "mem usages: 0.9"; fi'
    arguments = (*megatron(f"env -0 > env$NODE_RANK\n{last}"), f"config.hf_token_file={token}", "config.nic_type=none")
    baseline = f"scaling_baseline.tokens_per_sec_total={64 * 8192 / 0.4 / 2 / 0.9}"
    results = validate(capsys, tmp_path, *arguments, baseline, "--cluster_file", ssh_cluster_file, status=1)
    wanted = {"TP": "8", "PP": "1", "MBS": "1", "BS": "64", "SEQ_LENGTH": "8192", "MODEL_SIZE": "70", "TE_FP8": "1"}
    wanted |= {"TOTAL_ITERS": "10", "NNODES": "2", "MASTER_ADDR": "127.0.0.1", "NCCL_IB_HCA": "lo", "MOCK_DATA": "1"}
    for rank in "01":
        assert recorded(tmp_path / f"lm/env{rank}").items() >= {**wanted, "NODE_RANK": rank}.items()
    assert recorded(tmp_path / "lm/env0")["HF_TOKEN"] == "hf_secret123"
    assert not any(b"secret123" in path.read_bytes() for path in (tmp_path / "report").rglob("*.*") if path.is_file())
    [cell], found = results.cells, actuals(results.cells[0])
    assert failed(cell) == {"training.mem_usage"}  # 0.9 is over the sample's 0.85.
    assert found["training.tokens_per_gpu"] == pytest.approx(64 * 8192 / 0.4 / 16)
    assert found["training.scaling_efficiency_pct"] == pytest.approx(90)
    assert [statuses(results)[name] for name in ("smoke", "matmul", "checkpoint")] == ["PASS", "SKIP", "SKIP"]


def test_a_failed_smoke_test_skips_the_rest(megatron, capsys, tmp_path):
    # The script's `| tee` hides the trainer's status, so only its log tells.
    results = validate(capsys, tmp_path, *megatron("echo 'NCCL error: <b>'"), "config.nic_type=none", status=1)
    assert "NCCL error: <b>" in stage(results, "smoke").message
    assert stage(results, f"training[{FP8}]").message == "smoke failed."


def test_a_silent_job_is_ended(megatron, capsys, tmp_path, monkeypatch):
    arguments = (*megatron("echo $$ > pid; echo 'NCCL error'; exec sleep 900"), "config.nic_type=none", "smoke")
    monkeypatch.setattr(session, "_QUIET_SECONDS_AFTER_ERROR", 1)  # Unlike quiet_seconds, it cannot end a slow start.
    results = validate(capsys, tmp_path, *arguments, status=1)
    assert "No host printed anything for 1 s" in stage(results, "smoke").message
    wait_until_gone(int((tmp_path / "lm/pid").read_text()))


def test_ctrl_c_still_tears_down_and_reports(megatron, tmp_path):
    arguments = (*megatron("echo $$ > pid; exec sleep 900"), "config.nic_type=none", "--html", tmp_path / "report.html")
    with subprocess.Popen([sys.executable, "-m", "maxtrn", "validate", "run", *arguments]) as suite:
        pid = int(until(lambda: (tmp_path / "lm/pid").exists() and (tmp_path / "lm/pid").read_text()))
        suite.send_signal(signal.SIGINT)
    results = reported(tmp_path)
    wait_until_gone(pid)
    assert suite.returncode == 75 and results.verdict == "FAIL"
    assert "stopped" in stage(results, "smoke").message and statuses(results)[f"training[{FP8}]"] == "SKIP"


def test_a_host_that_does_not_answer_is_named(ssh_cluster_file, capsys, tmp_path):
    (cluster := tmp_path / "cluster.json").write_text(ssh_cluster_file.read_text())
    with socket.socket() as reserved:  # Nothing listens on this port, and no other test can take it meanwhile.
        reserved.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{reserved.getsockname()[1]}"
        edit(cluster, lambda tree: tree["node_dict"].update({closed: {}}))
        results = validate(capsys, tmp_path, "maxtrn_distributed", "--cluster-file", cluster, status=1)
    assert flags(results) == {closed: "unreachable"}
    assert set(list(statuses(results).values())[1:-1]) == {"SKIP"}


def test_the_configs_container_is_made_entered_and_removed(podman, megatron, capsys, tmp_path, monkeypatch):
    suite, root, _, config, *_ = megatron(f"test -e /run/.containerenv && {STEPS}")
    runtime = {"name": "podman", "args": {"volumes": [*podman.mounts, f"{tmp_path}:{tmp_path}"]}}
    edit(config, lambda tree: tree["container"].update(image=podman.image, runtime=runtime))
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    arguments = (suite, "test_smoke", root, "config.nic_type=none", "--config_file", config, "--python", "false")
    results = validate(capsys, tmp_path, *arguments)
    assert statuses(results)["smoke"] == "PASS" and results.card.image == podman.image and not podman.containers()


def test_adapters_are_required_and_their_errors_counted(megatron, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "ADAPTERS", str(tmp_path / "infiniband"))
    port = tmp_path / "infiniband/lo/ports/1"
    arguments = (*megatron(f"echo 7 > {port}/hw_counters/rx_drops\n{STEPS}"), "training")
    assert "no active RDMA" in stage(validate(capsys, tmp_path, *arguments, status=1), "setup_rdma").message
    for name, text in {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "hw_counters/rx_drops": "2"}.items():
        write_executable(port / name, text + "\n")
    write_executable(tmp_path / "bin/ibv_devinfo", "#!/bin/sh\necho 'hca_id: lo'")
    results = validate(capsys, tmp_path, *arguments, f"env_vars.PATH={tmp_path}/bin:$PATH", status=1)
    assert stage(results, "setup_rdma").message == "Each host has 1 RDMA port, 400 Gb/s."
    assert failed(results.cells[0]) == {"hosts_with_network_errors"} and "rx_drops by 5" in results.nodes[0].reason


def test_an_interfaces_errors_are_counted_also_when_the_job_fails(megatron, capsys, tmp_path, monkeypatch):
    for name in ("ADAPTERS", "INTERFACES"):
        monkeypatch.setattr(rdma, name, str(tmp_path / "net"))
    counter = tmp_path / "net/eth0/statistics/rx_errors"
    arguments = (*megatron(f"echo 9 > {counter}; exit 1"), "training", "nic_type=none")
    [cell] = validate(capsys, tmp_path, *arguments, status=1).cells
    assert (cell.metrics[-1].name, cell.metrics[-1].status) == ("hosts_with_network_errors", "SKIP")
    write_executable(counter, "1\n")
    assert "eth0 rx_errors by 8" in validate(capsys, tmp_path, *arguments, status=1).nodes[0].reason


def test_calibration_needs_a_falling_loss_and_leaves_a_file_that_the_next_run_takes(megatron, capsys, tmp_path):
    (limits := tmp_path / "limits.json").write_text(old := '{"GONE=1": {"loss": {"kind": "info"}}}')
    more = ("training", "nic_type=none", "--thresholds", limits)
    results = validate(capsys, tmp_path, *megatron(STEPS.replace("90 -", "80 +")), *more, "--calibrate", status=1)
    assert failed(results.cells[0]) >= {"loss_slope"} and limits.read_text() == old
    results = validate(capsys, tmp_path, *megatron(STEPS), *more, "--calibrate")
    assert statuses(results)[f"metrics[{FP8}]"] == "RECORD" and "no such cell: 'GONE=1'" in results.card.notices[-1]
    results = validate(capsys, tmp_path, *megatron(STEPS), *more, "metrics", "env_vars.MY_KEY=hunter2")
    assert statuses(results)[f"metrics[{FP8}]"] == "PASS"
    assert "nic_type=none 'env_vars.MY_KEY=***'" in results.card.facts["Command"]
    assert "Only these stages were asked for: training, metrics." in results.card.notices


def test_a_signal_between_two_stages_is_no_pass(megatron, capsys, tmp_path, monkeypatch):
    run_stage = runner._run_stage

    def interrupted(session, stage, function):
        if stage.name == "smoke":
            raise KeyboardInterrupt
        run_stage(session, stage, function)

    monkeypatch.setattr(runner, "_run_stage", interrupted)
    assert validate(capsys, tmp_path, *megatron(STEPS), "smoke", "nic_type=none", status=75).verdict == "FAIL"


@pytest.mark.parametrize(("first", "status"), [(21, 0), (1, 1)])
def test_primus_saves_and_must_go_on_from_there(first, status, capsys, tmp_path):
    parsing = (
        f"while [ $# != 0 ]; do case $1 in --train_iters) TOTAL_ITERS=$2;; --load) FIRST={first};; esac; shift; done"
    )
    write_executable(tmp_path / "primus/runner/primus-cli", f'echo "$@" >> calls\n{parsing}\n{STEPS}')
    arguments = ("megatron_single", "test_checkpoint", f"paths.primus_root={tmp_path}/primus", *NO_PROBES)
    results = validate(capsys, tmp_path, *arguments, "--config_file", filled(LATER_MEGATRON, tmp_path), status=status)
    saving, loading = (tmp_path / "primus/calls").read_text().splitlines()
    assert "-- train pretrain --config examples/megatron/configs/MI300X/llama3.1_8B-FP8-pretrain.yaml" in saving
    assert "--train_iters 21" in saving and saving.endswith("--save --save_interval 20")
    assert "--train_iters 25" in loading and loading.endswith("/checkpoint/saved/checkpoints")
    assert ("resumed_from_step" in failed(results.cells[0])) == bool(status)


def test_maxtext_gets_its_yaml_and_its_peers(ssh_cluster_file, capsys, tmp_path):
    write_executable(tmp_path / "train.py", "")
    lines = 'for n in $(seq 0 29); do echo "completed step: $n, seconds: 1.0, TFLOP/s/device: 300.0, '
    lines += 'Tokens/s/device: 9500.0, total_weights: 65536, loss: $((40 - n))"; done'
    write_executable(
        tmp_path / "bin/python", f'#!/bin/sh\nenv -0 > {tmp_path}/env$NODE_RANK; cat "$2" > "$1.$NODE_RANK"\n{lines}'
    )
    config = filled("later/mi3xx_jaxmaxtext_llama-3.1-8b_distributed.json", tmp_path)
    overrides = (f"train_params.train_script_paths={tmp_path}/train.py", f"env_vars.PATH={tmp_path}/bin:$PATH")
    arguments = ("jaxmaxtext_distributed", "test_metric[BS=4,PRECISION=FP8,SL=8192]", *overrides, "nic_type=none")
    results = validate(
        capsys, tmp_path, *arguments, "--config_file", config, "--cluster_file", ssh_cluster_file, *NO_PROBES
    )
    settings, env = yaml.safe_load((tmp_path / "train.py.1").read_text()), recorded(tmp_path / "env1")
    wanted = {"quantization": "nanoo_fp8", "per_device_batch_size": 4, "steps": 30, "profiler": "", "shardy": True}
    assert settings.items() >= wanted.items()
    wanted = {"NNODES": "2", "NODE_RANK": "1", "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": "12346"}
    assert env.items() >= wanted.items() and "--xla_gpu_autotune_level=0" in env["XLA_FLAGS"].split()
    assert actuals(results.cells[0])["training.tokens_per_sec_total"] == 16 * 9500


def test_aorta_gets_its_overrides_and_its_traces_are_read(capsys, tmp_path):
    config = filled("later/mi3xx_aorta_profile_overlap_2gpu_single.json", tmp_path)
    repo = tmp_path / "checkout"
    events = [("gemm", 0, 6000), ("ncclDevKernel_AllGather", 4000, 4000)]
    events = [{"ph": "X", "cat": "kernel", "name": name, "ts": at, "dur": took, "pid": 0} for name, at, took in events]
    write_executable(repo / "trace.json", json.dumps({"traceEvents": events}))
    write_executable(repo / "config/profile_overlap_2gpu.yaml", "training: {max_steps: 12}")
    copying = 'for n in $(seq $NPROC); do d="${last#*=}/torch_profiler/rank$n"; mkdir -p "$d"; cp trace.json "$d"; done'
    write_executable(repo / "scripts/launch_rocm.sh", f'echo "$@" > call; for last; do :; done\n{copying}')
    results = validate(capsys, tmp_path, "aorta_single", f"aorta_path={repo}", "--config_file", config, *NO_PROBES)
    words = [f"{repo}/config/profile_overlap_2gpu.yaml", "--override", "training.max_steps=15", "profiling.active=6"]
    assert (repo / "call").read_text().split()[:4] == words
    found = actuals(results.cells[0])
    assert (found["ranks_traced"], found["aorta.overlap_ratio"], found["aorta.compute_ratio"]) == (2, 0.5, 0.75)


@pytest.mark.slow
def test_torchtitan_is_started_by_the_real_torchrun(capsys, tmp_path):
    trainer = r"""
import os, shutil, sys
assert sys.argv[1] == "--job.config_file" and os.environ["WORLD_SIZE"] == "2"
if os.environ["RANK"] == "1":  # The pipeline's last stage.
    shutil.copy(sys.argv[2], "seen.toml")
for step in range(1, 11):
    loss = 12 - step if os.environ["RANK"] == "1" else -1
    # One write, as a logger makes. print() writes the newline apart, and the other rank's line could come before it.
    sys.stdout.write(f"step: {step:2}  loss: {loss:8.5f}  grad_norm:  1.2040  memory: 41.20GiB(52.10%)  tps: 11,767  "
                     "tflops: 410.20  mfu: 41.50%\n")
"""
    write_executable(tmp_path / "titan/torchtitan/train.py", trainer)
    write_executable(tmp_path / "titan/huggingface_hub.py", "def snapshot_download(name, **_):\n    return name")
    overrides = (
        f"config.torchtitan_root={tmp_path}/titan",
        "gpus_per_node=2",
        "model_params.pipeline_parallel_degree=2",
        f"env_vars.PATH={Path(sys.executable).parent}{os.pathsep}$PATH",
        "env_vars.MASTER_PORT=0",  # Any port that is free when torchrun binds it.
        "env_vars.HF_HUB_OFFLINE=1",
        "enforce_thresholds=true",
    )
    config = filled("torchtitan/mi355_llama3_1_8b_single_config.json", tmp_path)
    arguments = ("torchtitan_single", "metrics[MBS=1,GBS=8,PRECISION=fp8]", *overrides, *NO_PROBES)
    results = validate(capsys, tmp_path, *arguments, "--config_file", config)
    seen = tomllib.loads((tmp_path / "titan/seen.toml").read_text())
    assert seen["model"].items() >= {"name": "llama3", "flavor": "8B", "converters": ["quantize.linear.float8"]}.items()
    assert seen["training"].items() >= {"local_batch_size": 1, "global_batch_size": 8, "seq_len": 8192}.items()
    assert (seen["optimizer"]["lr"], seen["metrics"]["log_freq"], seen["compile"]["enable"]) == (3e-4, 1, False)
    assert "meta-llama/Llama-3.1-8B" in stage(results, "setup_tokenizer").logs[0].text
    assert actuals(results.cells[0]).items() >= {"training.throughput_per_gpu": 11767, "training.loss": 2}.items()
