"""A tiny model on any mesh: its loss and gradients, and its compiled step."""

import dataclasses
import functools

import jax
import numpy as np

import maxtrn
from maxtrn.config.layouts import check_layout
from maxtrn.hardware.chips import CHIPS
from maxtrn.hardware.runtime import StandIn
from maxtrn.kernels.compute import running
from maxtrn.pretrained.resolving import resolve
from maxtrn.training.compile_ahead import compile_ahead
from maxtrn.training.gradients import loss_and_gradients
from maxtrn.training.setup import Setup, make_layout
from maxtrn.training.state import shardings_of

# One key head for two shards, a vocabulary that does not divide, and packed, partly weighted rows.
BASE = (
    *("model.layers=4", "model.width=16", "model.heads=2", "model.kv_heads=1", "model.mlp_width=24"),
    *("model.vocab_size=37", "model.init_std=0.3"),
    *("data.batch_size=16", "data.seq_len=12", "train.precision=fp32", "optimizer.name=sgd", "train.scan_layers=true"),
)


def make_batch(rows=16, length=12):
    random = np.random.default_rng(0)
    ids = random.integers(37, size=(rows, length + 1), dtype=np.int32)
    segments = (random.random((rows, length)) < 3 / length).cumsum(1, dtype=np.int32)
    positions = np.arange(length, dtype=np.int32) - (segments[:, :, None] > segments[:, None, :]).sum(
        -1, dtype=np.int32
    )
    segments[0, -3:] = -1
    weights = ((random.random((rows, length)) < random.random((rows, 1))) & (segments >= 0)).astype("f4")
    packing = {"positions": positions, "segments": segments, "target_bytes": np.ones_like(segments)}
    return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": weights, **packing}


def make_config(*overrides):
    words = " ".join(overrides).split()
    has_experts = any(word.startswith(("model.experts=", "model.name=mixtral")) for word in words)
    routing = ["model.balance_weight=0.5", "model.router_z_weight=0.1"] if has_experts else []
    return resolve(maxtrn.load_config("base", [*BASE, *routing, "mesh.data=1", *words]))


@functools.cache
def rehearse(overrides):
    config = make_config(overrides)
    return compile_ahead(config, check_layout(config))


def make_setup(*overrides, chip=None):
    """With the name of a `chip`, the CPU gets that chip's program."""
    config = make_config(*overrides)
    return Setup(config, dataclasses.replace(make_layout(config), stand_in=chip and StandIn(CHIPS[chip])))


@functools.cache
def answerer(overrides, chip=None):
    """A function from a batch to the metrics and every gradient."""
    setup, random = make_setup(overrides, chip=chip), np.random.default_rng(1)
    # Much larger weights make the model so sensitive that one device disagrees with itself between compilations.
    values = tuple(
        {name: random.normal(not info.is_matrix, 0.15, info.shape).astype("f4") for name, info in group.items()}
        for group in (setup.model.params, setup.model.frozen)
    )
    weights = jax.device_put(values, shardings_of(setup.model.abstract(setup.layout)))
    return answerer_with(setup, weights)


def answerer_with(setup, weights):
    """As `answerer`, for parameters and frozen arrays that are on the devices already."""

    @jax.jit
    def run(weights, batch):
        state = maxtrn.TrainState(np.int32(0), *weights, (), np.uint32(0))
        with running(setup.layout, setup.compute):
            loss, grads = loss_and_gradients(setup.model, setup.objective, state, batch, setup.accumulation)
        return {name: total / count for name, (total, count) in loss.ratios().items()} | grads

    return lambda batch: jax.device_get(run(weights, setup.layout.shard_batch(batch)))


def assert_agree(got, expected, tolerance=1e-5):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(got[name] - value) <= tolerance * np.linalg.norm(value), name
