"""State that has no gradient, such as a router's bias: the step updates it once, from all the rows of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import maxtrn
from helpers import assert_same, learning
from maxtrn.layers import Embedding, Linear, record_statistic, running_state
from maxtrn.training import host_accumulation

BATCHES = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)


def rule(value, total):
    """It is not linear, so an update for each micro-batch or replica would give another result."""
    return 0.5 * value + total / abs(total).max()


class Centring(nnx.Module):
    def __init__(self, rngs):
        self.centre = running_state(jnp.ones(4), (None,), rule)
        self.linear = Linear(4, 4, (None, None), rngs=rngs)

    def __call__(self, x):
        record_statistic(self.centre, x - self.centre[...])
        return self.linear(x - self.centre[...])


def squares(module, batch):
    return maxtrn.Loss((module(batch["x"]) ** 2).sum(), len(batch["x"]))


def start(accumulation=1, **mesh):
    model, optimizer, layout = maxtrn.ModelDef(Centring), optax.sgd(0.1), maxtrn.Layout.create(**{"data": 1, **mesh})
    step = maxtrn.make_train_step(model, squares, optimizer, layout, accumulation=accumulation)
    return maxtrn.init_state(model, optimizer, layout), step, layout


@pytest.mark.parametrize(
    ("settings", "from_host"),
    [
        ({}, False),
        ({"accumulation": 4}, False),
        ({"accumulation": 4}, True),
        ({"data": 2}, False),
        ({"accumulation": 2, "data": 2, "fsdp": 2}, False),
        ({"accumulation": 2, "data": 2, "fsdp": 2}, True),
    ],
)
def test_it_follows_its_rule_however_the_rows_are_divided(settings, from_host, monkeypatch):
    monkeypatch.setattr(host_accumulation, "accumulates_from_host", lambda *_: from_host)
    state, step, layout = start(**settings)
    assert isinstance(step, host_accumulation.HostAccumulation) == from_host
    expected = np.ones(4)
    for x in BATCHES:
        state, _ = step(state, layout.shard_batch({"x": x}))
        expected = rule(expected, (x - expected).sum(0))
        np.testing.assert_allclose(state.frozen["centre"], expected, atol=1e-5)


def test_a_skipped_step_leaves_it_alone():
    state, step, layout = start()
    state, metrics = step(state, layout.shard_batch({"x": BATCHES[0] * np.nan}))
    assert metrics["skipped"] and state.frozen["centre"].tolist() == [1, 1, 1, 1]


def test_it_resumes_exactly_and_is_part_of_the_saved_model(config, tmp_path):
    @maxtrn.register_model("counting")
    class Counting(maxtrn.LanguageModel):
        def __init__(self, shape, *, rngs):
            self.table = Embedding(shape.vocab_size, 4, rngs=rngs)
            self.prior = running_state(jnp.zeros(shape.vocab_size), (None,), rule)

        def __call__(self, tokens, positions, segments):
            record_statistic(self.prior, jax.nn.one_hot(tokens, len(self.prior[...])).sum(1))
            return self.table.logits(self.table(tokens)) + self.prior[...]

    def trainer(name):
        settings = "model.name=counting", "train.steps=4", "train.eval_every=1", "data.micro_batch_size=4"
        return maxtrn.Trainer(config(*settings, f"run.dir={tmp_path / name}"))

    whole = trainer("whole")
    whole.fit()
    for metrics in trainer("resumed").steps():
        if metrics["step"] == 2:
            break
    resumed = trainer("resumed")
    assert resumed.step == 2
    resumed.fit()
    assert whole.state.frozen["prior"].max() > 1
    assert learning(tmp_path / "resumed") == learning(tmp_path / "whole")
    assert_same(resumed.state.frozen, whole.state.frozen)
    assert_same(maxtrn.load(tmp_path / "resumed").frozen, whole.state.frozen)
