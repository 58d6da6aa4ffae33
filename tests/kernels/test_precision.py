import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, assert_same, learning
from maxtrn.kernels.compute import running
from maxtrn.kernels.matmul import matmuls
from maxtrn.optim.rounding import rounded_like


@pytest.mark.core
def test_fp8_products_take_e4m3_forward_and_e5m2_gradients():
    x, weight, dy = np.random.default_rng(0).normal(size=(3, 16, 16)).astype("f4") * [[[1e3]], [[1e-3]], [[1e-6]]]
    x, weight, dy = (array.astype("f4") for array in (x, weight, dy))

    def rounded(array, dtype, through="f4"):
        scale = np.abs(array).max() / np.float32(ml_dtypes.finfo(dtype).max)
        return (array / scale).astype(through).astype(dtype).astype("f4") * scale

    # Some releases of XLA round to fp16 first on a CPU, which moves a value that is next to a tie.
    x[rounded(x, ml_dtypes.float8_e4m3fn) != rounded(x, ml_dtypes.float8_e4m3fn, "f2")] = 0

    def both_ways(x, weight):
        y, pull = jax.vjp(lambda x, weight: matmuls(x, [weight])[0], x, weight)
        return y, *pull(dy)

    with running(None, maxtrn.Compute("fp8")):
        got, zeros = jax.jit(both_ways)(x, weight), jax.jit(both_ways)(x * 0, weight)
    x8, w8 = rounded(x, ml_dtypes.float8_e4m3fn), rounded(weight, ml_dtypes.float8_e4m3fn)
    dy8 = rounded(dy, ml_dtypes.float8_e5m2)
    assert_close(got, (x8 @ w8, dy8 @ w8.T, x8.T @ dy8))
    assert np.abs(got[0] - x @ weight).max() > 0.01 and not zeros[0].any()


def test_stochastic_rounding_is_right_on_average():
    values = np.array([1 + 2**-10, -3 - 2**-7, 0.5, 0, np.inf], "f4")
    many = jnp.broadcast_to(values, (20_000, 5))
    rounded = np.array(rounded_like(many, many.astype(jnp.bfloat16), jax.random.key(0)), "f8")
    assert [sorted(set(column)) for column in rounded.T] == [[1, 1 + 2**-7], [-3 - 2**-6, -3], [0.5], [0], [np.inf]]
    np.testing.assert_allclose(rounded.mean(0), values, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16_sr", "fp8"])
def test_narrow_run_on_a_mesh_follows_fp32_and_resumes(precision, config, straight, tmp_path):
    narrow = f"train.precision={precision}", "mesh.cpu_devices=8", "mesh.tensor=2", "mesh.fsdp=2", "mesh.zero1=true"
    whole = maxtrn.Trainer(config(*narrow, f"run.dir={tmp_path}/whole"))
    assert whole.fit().val_loss == pytest.approx(straight.result().val_loss, 0.02)
    assert whole.result().val_loss != pytest.approx(straight.result().val_loss, 1e-6)
    kinds = {leaf.dtype.name for leaf in jax.tree.leaves((whole.state.params, whole.state.opt_state)) if leaf.ndim}
    assert kinds == {"bfloat16" if precision == "bf16_sr" else "float32"}

    next(metrics for metrics in maxtrn.Trainer(config(*narrow)).steps() if metrics["step"] == 5)
    widened = maxtrn.Trainer(config())
    assert (widened.step, widened.state.params["norm.scale"].dtype) == (5, "float32")
    resumed = maxtrn.Trainer(config(*narrow))
    resumed.fit()
    assert_same(resumed.state, whole.state)
    assert learning(tmp_path / "run") == learning(tmp_path / "whole")
    assert maxtrn.load(tmp_path / "run").params["norm.scale"].dtype == "float32"
