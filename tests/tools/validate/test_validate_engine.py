"""CVS's samples, shrunk and run on maxtrn; and calibration."""

import json

import pytest

from suites import SMALL, actuals, copied, edit, failed, filled, statuses, validate

pytestmark = pytest.mark.slow

SWAPPED = ("--engine", "maxtrn", "--shrink")


def test_torchtitans_sample_runs_every_stage(capsys, tmp_path):
    config, key = filled("torchtitan/mi355_llama3_1_8b_single_config.json", tmp_path), "MBS=1,GBS=8,PRECISION=bf16"
    results = validate(capsys, tmp_path, "torchtitan_single", "--config_file", config, "--cell", key, *SWAPPED)
    assert {name for name, status in statuses(results).items() if status == "SKIP"} == {"setup_tokenizer", "checkpoint"}
    assert statuses(results)[f"metrics[{key}]"] == "RECORD"  # The sample does not enforce its thresholds.
    card = results.card
    assert card.engine == "maxtrn" and "in place of TorchTitan" in card.notices[0] and "shrunk" in card.notices[1]
    assert "model.layers=2" in card.facts["Shrunk or overridden"] and "fsdp=2" in card.facts["Model"]
    assert "dataset" in card.facts["Not carried over to maxtrn"]


def test_megatrons_sample_fails_only_the_speeds_of_its_gpus(capsys, tmp_path):
    config = filled("megatron/mi325x_megatron_llama-3.1-8b_single.json", tmp_path)
    cells = [f"--cell=MBS=4,GBS=128,PRECISION={name}" for name in ("FP8", "MXFP4")]
    arguments = ("megatron_single", "metrics", "loss_curve", "--config_file", config, *cells, *SWAPPED)
    results = validate(capsys, tmp_path, *arguments, status=1)
    [cell] = results.cells
    speeds = {f"training.{name}" for name in ("throughput_per_gpu", "tokens_per_gpu", "elapsed_time_per_iteration")}
    assert "training.throughput_per_gpu" in failed(cell) <= speeds and cell.config["train.precision"] == "fp8"
    assert [stage.status for stage in results.stages[2:-1]] == ["PASS", "SKIP", "FAIL", "SKIP", "PASS", "SKIP"]


def test_maxtexts_sample_reaches_its_target(capsys, tmp_path):
    config = filled("later/mi3xx_jaxmaxtext_llama-3.1-8b_distributed.json", tmp_path)
    arguments = (
        "jaxmaxtext_single",
        "loss_curve",
        "metrics[BS=4,PRECISION=BF16,SL=8192]",
        "convergence.target_value=4",
    )
    [cell] = validate(capsys, tmp_path, *arguments, "--config_file", config, *SWAPPED).cells
    losses = list(cell.curves["loss"].values)
    assert len(losses) == 30 and actuals(cell)["training.steps_to_target"] == 1 + [x <= 4 for x in losses].index(True)


def test_aortas_sample_is_judged_by_each_ranks_trace(capsys, tmp_path):
    config = filled("aorta/aorta_benchmark.yaml", tmp_path)
    loose = ("enforce_thresholds=false", "probes.max_slowdown=1e6", "mesh.cpu_devices=1")
    results = validate(capsys, tmp_path, "aorta", "test_validate_thresholds", *loose, "--config_file", config, *SWAPPED)
    found = actuals(results.cells[0])
    assert found["ranks_traced"] == len(list(tmp_path.rglob("*.xplane.pb"))) == 2
    assert 0 < found["aorta.compute_ratio"] < 1 and found["aorta.communication_ms"] > 0
    assert 0 <= found["aorta.overlap_ratio"] < 1


def test_a_calibrated_threshold_is_then_enforced(capsys, tmp_path):
    config, thresholds = copied(capsys, "maxtrn_single", tmp_path), tmp_path / "mine_threshold.json"
    arguments = ("maxtrn_single", "metrics[PRECISION=FP32]", *SMALL, "--config_file", config)
    loss = actuals(validate(capsys, tmp_path, *arguments, "--calibrate", "--margin", 1).cells[0])["training.final_loss"]
    written = json.loads(thresholds.read_text())["PRECISION=FP32"]
    assert written["training.final_loss"]["value"] == pytest.approx(1.01 * loss, rel=1e-5)
    edit(thresholds, lambda tree: tree.update({"PRECISION=FP32": {"final_loss": written["training.final_loss"]}}))
    results = validate(capsys, tmp_path, *arguments, "optimizer.lr=0.003", status=1)
    assert failed(results.cells[0]) == {"training.final_loss"}
