"""Reports and statistics leave a stack of layers, however the stack is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from maxtrn import Compute, Layout, ModelDef
from maxtrn.kernels.compute import running
from maxtrn.layers import Stack, record_statistic, report, running_state
from maxtrn.layers.auxiliary import collecting_reports, collecting_statistics


class Doubling(nnx.Module):
    def __init__(self, rngs):
        self.seen = running_state(jnp.ones(2), (None,), lambda seen, total: seen + total / total.max())

    def __call__(self, x):
        record_statistic(self.seen, x.sum(1))
        report("first", x[:, 0, 0], 0.5)
        return 2 * x


@pytest.mark.parametrize(
    ("mesh", "compute"),
    [({}, {"scan_layers": True, "remat": "full"}), ({}, {"scan_layers": False}), ({"stage": 2}, {"remat": "full"})],
)
def test_each_layer_updates_its_own_state_from_all_rows(mesh, compute):
    model = ModelDef(lambda rngs: Stack(Doubling, 3, rngs=rngs))
    params, frozen = model.init(jax.random.key(0))
    x = np.arange(1.0, 17.0, dtype=np.float32).reshape(4, 2, 2)

    layout = Layout.create(data=1, **mesh)

    @jax.jit
    def run(key):
        with (
            running(layout, Compute(**compute)),
            collecting_reports() as reports,
            collecting_statistics() as statistics,
        ):
            model.bind(params, frozen, key)(x)
        return reports, statistics

    reports, statistics = run(jax.random.key(0))
    totals = np.outer([1, 2, 4], x.sum((0, 1)))
    np.testing.assert_allclose(statistics["block.seen"], totals)
    np.testing.assert_allclose(reports["first"][0], x[:, 0, 0] * 7 / 3, rtol=1e-6)
    updated = model.updated_state(frozen, statistics)["block.seen"]
    np.testing.assert_allclose(updated, 1 + totals / totals.max(1, keepdims=True), rtol=1e-6)
    assert run(None)[1] == {}, "a module in evaluation mode records nothing"
