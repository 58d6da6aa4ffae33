"""Adam's state in Megatron's checkpoints, against what megatron-core's optimizer held in memory when it saved them."""

import argparse
import dataclasses
import random
import shutil

import jax
import numpy as np
import optax
import pytest
import torch

import maxtrn
from foreign_optimizers import FORMS, SAVED_AT, continued_megatron_job, unpack
from helpers import assert_same, sample_path
from maxtrn.errors import InputError
from maxtrn.pretrained.opening import open_model

_PLAIN = ("legacy", "torch_dist")
_READ = {
    "llama": FORMS,
    "plain_fp32": _PLAIN,
    "plain_bf16": _PLAIN,
    "plain_experts": _PLAIN,
    "gpt": FORMS[:3],
    "stages": FORMS[:3],
    "experts": FORMS,
    "grouped": ("dp_reshardable",),
    "local_experts": FORMS[:2],
    "older": ("legacy", "fully_sharded_model_space"),
    "older_experts": ("fully_sharded_model_space",),
}
_QUICK = ("gpt/dp_reshardable", "plain_bf16/legacy", "older/fully_sharded_model_space")
_CASES = [f"{job}/{form}" for job, forms in _READ.items() for form in forms]


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("megatron"))


def whole(source, name):
    return source.read(name, tuple(slice(0, size) for size in source.arrays[name]))


def edited(jobs, case, folder, edit):
    """A copy of a legacy checkpoint, in which `edit` has changed what each rank saved."""
    shutil.copytree(jobs / case, folder)
    for path in folder.rglob("model_optim_rng.pt"):
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path)
        edit(content)
        torch.save(content, path)
    return open_model(folder)


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in _QUICK else pytest.mark.slow) for c in _CASES])
def test_the_state_is_what_megatron_held(jobs, case):
    source = open_model(jobs / case)
    moments, expected = source.moments(), dict(np.load((jobs / case).parent / "expected.npz"))
    assert moments.steps == SAVED_AT
    assert (moments.weights is source) == case.startswith("plain_fp32")
    draw = random.Random(0)
    for kind in ("first", "second", "weights"):
        own = getattr(moments, kind)
        assert {f"{kind}/{name}" for name in own.arrays} == {key for key in expected if key.startswith(kind)}
        for name, shape in own.arrays.items():
            index = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in shape)
            assert_same((whole(own, name), own.read(name, index)), (array := expected[f"{kind}/{name}"], array[index]))


def test_only_the_weights_of_norms_are_stored_less_one(jobs, tmp_path):
    source = edited(jobs, "plain_bf16/legacy", tmp_path / "a", lambda c: setattr(c["args"], "apply_layernorm_1p", True))
    moments, expected = source.moments(), np.load(jobs / "plain_bf16/expected.npz")
    for kind, shift in (("first", 0), ("second", 0), ("weights", 1)):
        assert_same(whole(getattr(moments, kind), "norm.scale"), expected[f"{kind}/norm.scale"] + shift)


def test_the_count_of_steps_may_be_each_groups_as_in_fused_adam(jobs, tmp_path):
    def edit(content):
        for state in content["optimizer"]["state"].values():
            del state["step"]
        for group in content["optimizer"]["param_groups"]:
            group["step"] = 3  # One of the job's four was skipped.

    assert edited(jobs, "plain_fp32/legacy", tmp_path / "a", edit).moments().steps == 3


def swap_two_matrices(content):
    model = content["model"]
    first, second = (f"decoder.layers.{layer}.mlp.linear_fc2.weight" for layer in range(2))
    model[first], model[second] = model[second], model[first]


@pytest.mark.parametrize(
    ("job", "edit", "why"),
    [
        ("llama", lambda content: content.pop("optimizer"), "without its optimizer"),
        ("llama", lambda content: setattr(content["args"], "optimizer", "muon"), "not Adam"),
        ("llama", lambda content: setattr(content["args"], "use_precision_aware_optimizer", True), "precision-aware"),
        ("llama", swap_two_matrices, "do not line up"),
        ("plain_fp32", lambda content: content["optimizer"]["param_groups"][0]["params"].pop(0), "do not line up"),
        ("plain_fp32", lambda content: content["optimizer"]["state"][0].pop("exp_avg_sq"), "form that is not read"),
        ("plain_fp32", lambda content: content["optimizer"]["param_groups"][1].update(wd_mult=1), "told apart"),
    ],
)
def test_a_state_that_cannot_be_read_gives_the_reason(jobs, tmp_path, job, edit, why):
    assert why in edited(jobs, f"{job}/legacy", tmp_path / "a", edit).moments()


def test_what_megatron_saved_from_the_wrong_places_is_not_taken(jobs):
    """Megatron warned of "data corruption" as it wrote this one, whose buckets are padded."""
    assert "do not line up" in open_model(jobs / "gpt/fully_reshardable").moments()


def test_a_missing_file_gives_the_reason_and_a_damaged_one_is_refused(jobs, tmp_path):
    assert open_model(sample_path("megatron/torch_dist")).moments() == "it was saved without its optimizer"
    path = shutil.copytree(jobs / "llama/legacy", tmp_path / "a") / "iter_0000004/mp_rank_01/distrib_optim.pt"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"distrib_optim\.pt is damaged"):
        open_model(tmp_path / "a").moments()
    path.unlink()
    assert open_model(tmp_path / "a").moments() == "mp_rank_01 has no distrib_optim.pt"


@pytest.mark.slow
def test_with_the_moments_adam_takes_megatrons_next_steps(tmp_path):
    overrides, losses = continued_megatron_job(tmp_path)
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides))
    moments, params = open_model(trainer.config.model.init_from).moments(), trainer.state.params
    adam = optax.ScaleByAdamState(np.int32(moments.steps), moments.first.place(params), moments.second.place(params))
    states = jax.tree.map(lambda _: adam, trainer.state.opt_state, is_leaf=lambda state: type(state) is type(adam))
    trainer.state = dataclasses.replace(trainer.state, opt_state=states)
    assert [metrics["loss"] for metrics in trainer.steps()] == pytest.approx(losses, abs=1e-5)
