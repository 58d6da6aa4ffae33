"""Every stage of `make test-gpu`, rehearsed on the CPU."""

import json
import os
import sys

import pytest

import gpu_stages
from helpers import ROOT, python

SCRIPT = ROOT / "tests/support/gpu_stages.py"


def rehearse(folder, devices, *stages):
    """Each stage's cases."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1"}
    done = python(SCRIPT, *stages, "--rehearse", "--results", folder, env=environment, status=None)
    results = {stage: json.loads((folder / f"{stage}.json").read_text()) for stage in stages}
    assert done.returncode == 0 and all(one["finished"] and one["rehearsal"] for one in results.values()), done.stdout
    return {stage: result["cases"] for stage, result in results.items()}


def outcomes(cases):
    return {name: case["outcome"] for name, case in cases.items()}


@pytest.mark.slow
def test_kernels_on_one_device_skip_only_the_ring(tmp_path):
    found = outcomes(rehearse(tmp_path, 1, "kernels")["kernels"])
    assert len(found) == 10
    assert [name for name in found if found[name] != "passed"] == ["a ring", "a ring in a window"]


@pytest.mark.slow
def test_steps_on_four_devices(tmp_path):
    cases = rehearse(tmp_path, 4, "steps")["steps"]
    assert list(outcomes(cases).values()) == ["passed"] * 7 and cases["fp8"]["devices"].startswith("4 x cpu")


@pytest.mark.slow
def test_training_and_the_benchmark_on_eight_devices(tmp_path):
    results = rehearse(tmp_path, 8, "training", "speed", "speed_fp8", "peer")
    assert results["training"]["killed and resumed"]["largest_difference"] == 0
    ours, eager = results["speed"]["one device"], results["peer"]["eager"]
    assert ", 1 x " in ours["about"] and ", 8 x " in results["speed"]["8 devices"]["about"]
    assert results["speed_fp8"]["one device"]["about"].endswith("fp8")
    assert eager["maxtrn_ratio"] == ours["tokens_per_second"] / eager["tokens_per_second"]


def test_a_failed_case_is_on_disk_at_once_and_does_not_stop_the_next(tmp_path):
    stage = gpu_stages.Stage("speed", tmp_path, is_rehearsal=True)
    stage.case("first", sys.exit, "The peer has died.")
    stage.case("second", lambda: json.loads(stage.path.read_text())["cases"]["first"] | {"outcome": "passed"})
    cases = json.loads(stage.path.read_text())["cases"]
    assert outcomes(cases) == {"first": "failed", "second": "passed"} and "has died" in cases["second"]["reason"]


@pytest.mark.slow
def test_a_cpu_is_never_taken_for_a_gpu(tmp_path):
    done = python(SCRIPT, "kernels", "--results", tmp_path, status=1)
    assert "JAX sees no GPU" in done.stderr and not json.loads((tmp_path / "kernels.json").read_text())["cases"]
