"""`examples/own_block_family.py`: a family from outside the package, against Transformers' EXAONE 4."""

import runpy

import jax
import pytest

import maxtrn
from helpers import ROOT, assert_same, learning
from maxtrn.config.presets import Shape
from maxtrn.registry import MODELS
from oracles import answerer, differences, oracle, reopened, their_answer

# Six layers, which the period of four does not divide, and a window that is shorter than the rows.
THEIRS = {"kind": "Exaone4ForCausalLM", "num_hidden_layers": 6, "sliding_window": 5}
MESH = ("mesh.cpu_devices=4", "mesh.stage=2", "mesh.tensor=2")


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setattr(MODELS, "_parts", dict(MODELS._parts))
    runpy.run_path(str(ROOT / "examples" / "own_block_family.py"))


def assert_matches(ours, theirs, scratch):
    assert max(differences(answerer(ours)(ours.params), their_answer(theirs, scratch))) < 1e-4


@pytest.mark.slow
def test_logits_and_gradients_match_transformers(tmp_path):
    theirs = oracle("mistral", tmp_path / "theirs", **THEIRS)
    assert_matches(maxtrn.load(tmp_path / "theirs"), theirs, tmp_path / "gradients")


@pytest.mark.slow
def test_it_trains_under_a_mesh_resumes_exactly_and_exports(config, tmp_path):
    model = ("model.name=exaone4", "model.layers=3", "model.sliding_window=5", "model.window_pattern=SSSL")
    settings = (*model, *MESH, "train.steps=4", "data.holdout=0")
    straight = maxtrn.Trainer(config(*settings, f"run.dir={tmp_path}/straight"))
    losses = [float(metrics["loss"]) for metrics in straight.steps()]
    assert losses[-1] < losses[0]

    for metrics in maxtrn.Trainer(config(*settings)).steps():
        if metrics["step"] == 2:
            break
    resumed = maxtrn.Trainer(config(*settings))
    assert resumed.step == 2
    resumed.fit()
    assert_same(jax.device_get(resumed.parameters()), jax.device_get(straight.parameters()))
    assert learning(resumed.config.run.dir) == learning(tmp_path / "straight")

    theirs = reopened(maxtrn.convert(tmp_path / "straight", tmp_path / "exported"))
    assert theirs.config.layer_types == ["sliding_attention", "sliding_attention", "full_attention"]
    assert_matches(maxtrn.load(tmp_path / "straight"), theirs, tmp_path / "gradients")


def test_a_block_of_its_own_refuses_the_speedrun_techniques_by_name():
    shape = Shape.of({"name": "exaone4", "vocab_size": 9, "residual_scalars": True, "value_embeddings": 2})
    with pytest.raises(maxtrn.InputError, match=r"implement model\.residual_scalars=True, model\.value_embeddings=2"):
        maxtrn.ModelDef.from_config(shape)
