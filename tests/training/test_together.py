"""Features that were built apart, each pair against a run without one of them. Storage has its own tests."""

import json

import jax
import numpy as np
import pytest
from test_distributed import two_processes

import maxtrn
from helpers import assert_close, learning, tiny
from meshes import answerer, assert_agree, make_batch
from tuning import PAIRS, chat_model, trainer

pytestmark = pytest.mark.slow


def assert_learns_as_one_device(start, folder, mesh):
    """`start(run_dir, overrides)` makes a trainer. The one on `mesh` stops after two steps, and another resumes."""
    alone, first = start(folder / "alone", ""), start(folder / "spread", mesh)
    before = jax.tree.map(np.array, alone.state.params)
    alone.fit()
    next(metrics for metrics in first.steps() if metrics["step"] == 2)
    first.close()
    second = start(folder / "spread", mesh)
    assert second.step == 2 and second.layout.mesh.size > 1
    second.fit()
    for got, expected in zip(learning(folder / "spread"), learning(folder / "alone"), strict=True):
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)
    after = jax.device_get((second.state.params, alone.state.params))
    assert_close(*({name: params[name] - before[name] for name in before} for params in after), 1e-3)
    return second


# Adam would hide a gradient of the wrong size.
SGD = "optimizer.name=sgd optimizer.lr=0.1"


def test_lora_with_a_pipeline(tmp_path):
    chat_model(tmp_path / "base", num_hidden_layers=3)

    def start(folder, mesh):
        return trainer(tmp_path / "base", folder, "lora.rank=2", SGD, mesh, valid=PAIRS[1:])

    run = assert_learns_as_one_device(start, tmp_path, "mesh.cpu_devices=4 mesh.stage=2 mesh.fsdp=2")
    assert all(".lora_" in name for name in run.state.params)


@pytest.mark.parametrize(("reference", "method"), [("live", "ring"), ("precomputed", "all_gather")])
def test_dpo_with_context_parallelism(reference, method, tmp_path):
    chat_model(tmp_path / "base", num_hidden_layers=1)

    def start(folder, mesh):
        return trainer(tmp_path / "base", folder, f"train.objective=dpo train.reference={reference}", SGD, mesh)

    run = assert_learns_as_one_device(
        start, tmp_path, f"mesh.cpu_devices=2 mesh.context=2 mesh.context_method={method}"
    )
    assert run.history()[0]["loss"] == pytest.approx(np.log(2)) and run.history()[-1]["loss"] < 0.65


def test_muon_with_fsdp_and_experts(config, tmp_path):
    model = "model.experts=4", "model.layers=1", "model.init_std=0.2", "optimizer.name=muon", "train.steps=4"

    def start(folder, mesh):
        return maxtrn.Trainer(config(*model, "data.holdout=0", f"run.dir={folder}", *mesh.split()))

    run = assert_learns_as_one_device(start, tmp_path, "mesh.cpu_devices=4 mesh.fsdp=2 mesh.expert=2")
    experts = run.state.params["layers.block.mlp.up"]
    assert experts.addressable_shards[0].data.size == experts.size / 4


@pytest.mark.parametrize("remat", ["light", "selective", "full"])
def test_fp8_with_remat(remat):
    """What is computed again is scaled and rounded as it was the first time."""
    narrow, batch = "model.layers=2 train.precision=fp8", make_batch()
    expected = answerer(narrow)(batch)
    assert_agree(answerer(f"{narrow} train.remat={remat}")(batch), expected)
    with pytest.raises(AssertionError):
        assert_agree(answerer("model.layers=2")(batch), expected)


SLOW_SECOND = """
import json, sys, time
import jax, maxtrn

class Lag(maxtrn.Callback):
    def on_step_start(self, trainer, batch):
        self.rows = len(batch["tokens"]) * jax.process_count()
        time.sleep(1.0 if trainer.step == 5 else 0.1 * jax.process_index())

trainer = maxtrn.Trainer(maxtrn.load_config("base", sys.argv[1:]), [lag := Lag()])
steps = [(lag.rows, metrics["learning_rate"], float(metrics["loss"])) for metrics in trainer.steps()]
print("result", json.dumps([trainer.progress.train_seconds, steps]))
"""


def test_a_time_budget_over_two_processes(corpus, config, tmp_path):
    """They take the same rates and stop on the same step, and one device that is told those has their losses."""
    overrides = [*tiny(corpus, tmp_path / "both"), "train.budget_seconds=5", "data.ramp_stages=2"]
    first, second = two_processes(tmp_path, "-c", SLOW_SECOND, *overrides)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    said = [json.loads(out.partition("result ")[2].splitlines()[0]) for _, out, _ in (first, second)]
    seconds, steps = said[0]
    assert said[0] == said[1] and 1 < seconds <= 5

    alone, taken = maxtrn.Trainer(config()), 0
    state, step = alone.state, alone.setup.make_step([])
    for rows, rate, loss in steps:
        batch = alone.layout.shard_batch(alone.data.batch(taken, range(rows)))
        state, metrics = step(state, batch, learning_rate=np.float32(rate))
        assert metrics["loss"] == pytest.approx(loss, 1e-3)
        taken += rows
