"""The step on a mesh, or in micro-batches, against one device taking the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import maxtrn
from helpers import assert_close, assert_same
from maxtrn import Compute, Layout, Loss, ModelDef
from maxtrn.config.presets import fill_sizes
from maxtrn.config.schema import ModelConfig
from maxtrn.hardware import host
from maxtrn.inference.scoring import make_evaluator
from maxtrn.objectives.lm import language_modelling
from maxtrn.training.state import abstract_state, shardings_of
from maxtrn.training.stopping import abstract_stop_requests

MODEL = ModelDef.from_config(
    fill_sizes(ModelConfig(layers=1, width=16, heads=4, kv_heads=2, vocab_size=37, init_std=0.2))
)
# Its momentum after one step is the gradient itself.
SGD = optax.sgd(0.1, momentum=0.9)


def make_batch(supervised):
    ids = np.random.default_rng(0).integers(37, size=(len(supervised), 33), dtype=np.int32)
    places = np.broadcast_to(np.arange(32, dtype=np.int32), (len(supervised), 32))
    weights = (places < np.array(supervised)[:, None]).astype("f4")
    packing = {"positions": places % 20, "segments": places // 20}
    return {"tokens": ids[:, :-1], "targets": ids[:, 1:], "weights": weights, "target_bytes": places * 0 + 1, **packing}


SPARSE = make_batch([1, 3, 30, 0])


@functools.cache
def initial():
    return jax.device_get(maxtrn.init_state(MODEL, SGD, Layout.create(cpu_devices=1)))


@functools.cache
def stepper(accumulation=1, precision="fp32", clip_norm=0.0, **mesh):
    layout = Layout.create(**{"data": 1, **mesh})
    options = {"accumulation": accumulation, "compute": Compute(precision), "clip_norm": clip_norm}
    step = maxtrn.make_train_step(MODEL, language_modelling, SGD, layout, **options)
    shardings = shardings_of(abstract_state(MODEL, SGD, layout))
    return lambda batch: step(jax.device_put(jax.tree.map(np.copy, initial()), shardings), layout.shard_batch(batch))


@functools.cache
def mean_over_tokens():
    def loss(params):
        logits = MODEL.bind(params, {})(SPARSE["tokens"], SPARSE["positions"], SPARSE["segments"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, SPARSE["targets"])[SPARSE["weights"] > 0].mean()

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(initial().params))


def loss_and_gradients(state, metrics):
    return jax.device_get((metrics["loss"], state.opt_state[0].trace))


@pytest.mark.parametrize(("accumulation", "data"), [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2)])
def test_every_token_counts_the_same(accumulation, data):
    """Fault 6 (pytorch/torchtitan#1842): ranks and micro-batches were averaged separately."""
    assert_close(loss_and_gradients(*stepper(accumulation, data=data)(SPARSE)), mean_over_tokens())


@pytest.mark.parametrize(
    ("mesh", "up_shard"),
    [({"data": 2, "fsdp": 2, "tensor": 2}, (1, 8, 24)), ({"tensor": 4, "expert": 2}, (1, 16, 12))],
)
def test_sharded_step_matches_one_device(mesh, up_shard):
    state, metrics = stepper(**mesh)(SPARSE)
    assert_close(loss_and_gradients(state, metrics), mean_over_tokens())
    for arrays in (state.params, state.opt_state[0].trace):
        assert arrays["layers.block.mlp.up.kernel"].addressable_shards[0].data.shape == up_shard


def test_initial_weights_do_not_depend_on_the_mesh():
    assert_same(jax.device_get(maxtrn.init_state(MODEL, SGD, Layout.create(fsdp=2, tensor=2))), initial())


def test_bf16_is_used_and_close():
    got = loss_and_gradients(*stepper(precision="bf16", data=1)(SPARSE))
    assert_close(got, mean_over_tokens(), 0.05)
    with pytest.raises(AssertionError):
        assert_close(got, mean_over_tokens(), 1e-4)


def test_clipping_scales_to_the_limit():
    state, metrics = stepper(clip_norm=0.01)(SPARSE)
    _, grads = mean_over_tokens()
    norm = np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
    assert metrics["grad_norm"] == pytest.approx(norm, 1e-5) and norm > 0.1
    assert_close(state.opt_state[0].trace, {name: grad * 0.01 / norm for name, grad in grads.items()})


@pytest.mark.parametrize(("weight", "skipped"), [(np.nan, True), (np.inf, True), (0.0, False)])
def test_batch_with_no_usable_loss_changes_nothing(weight, skipped):
    state, metrics = stepper(1, data=1)({**SPARSE, "weights": np.full_like(SPARSE["weights"], weight)})
    assert (int(state.step), bool(metrics["skipped"])) == (1, skipped)
    assert_same((state.params, state.opt_state), (initial().params, initial().opt_state))


def test_validation_divides_once():
    """Fault 7 (pytorch/torchtitan#1759): batch means were averaged."""
    evaluate = make_evaluator(MODEL, lambda _, rows: Loss(*rows.sum(0)), Layout.create(cpu_devices=1), Compute())
    sums = np.array([[2.0, 1.0], [90.0, 9.0]])
    for batches in ([sums], [sums[:1], sums[1:]]):
        scores = evaluate(initial().params, {}, batches)
        assert (scores["loss"], scores["tokens"]) == (pytest.approx(9.2), 10)


@pytest.mark.core
def test_step_holds_nothing_that_neuron_cannot_compile():
    layout = Layout.create(cpu_devices=1)
    step = maxtrn.make_train_step(MODEL, language_modelling, SGD, layout, accumulation=2, clip_norm=1.0)
    program = str(step.trace(abstract_state(MODEL, SGD, layout), SPARSE).jaxpr)
    assert "scan[" in program and not any(
        word in program for word in ("cond[", "while[", "callback", "argmax", "sort[")
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["mesh.cpu_devices=4", "mesh.tensor=3"], "the device count is 4.* on 4 devices: mesh.tensor=4$"),
        (["mesh.cpu_devices=3", "mesh.tensor=3"], "mesh.tensor=3 does not divide"),
        (["mesh.cpu_devices=8", "mesh.tensor=8"], "mesh.tensor=8 does not divide model.heads=4"),
        (["mesh.cpu_devices=3"], "mesh.data=3 does not divide data.batch_size=8.* No layout of 3"),
        (["mesh.cpu_devices=16", "data.batch_size=16"], "Restart the notebook"),
    ],
)
def test_mesh_that_does_not_fit(overrides, words, config, tmp_path):
    with pytest.raises(maxtrn.InputError, match=words):
        maxtrn.Trainer(config(*overrides)).fit()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("device", "words"), [("neuron0", "Neuron"), ("nvidia0", "NVIDIA"), ("kfd", "AMD")])
@pytest.mark.core
def test_accelerator_that_jax_cannot_see(device, words, config, tmp_path, monkeypatch):
    (tmp_path / device).touch()
    monkeypatch.setattr(host, "DEVICE_FOLDER", tmp_path)
    assert Layout.create().device.platform == "cpu"  # Asked for, by JAX_PLATFORMS.
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(maxtrn.InputError, match=f"{words}.*JAX_PLATFORMS=cpu"):
            maxtrn.Trainer(config())
    finally:
        jax.config.update("jax_platforms", "cpu")


def test_objective_must_return_sums():
    layout = Layout.create(cpu_devices=1)
    step = maxtrn.make_train_step(MODEL, lambda *_: jnp.zeros(()), SGD, layout)
    with pytest.raises(maxtrn.InputError, match=r"maxtrn\.Loss"):
        step.trace(abstract_state(MODEL, SGD, layout), SPARSE)


def test_one_devices_stop_request_cancels_the_step_on_all():
    layout = Layout.create(data=2, fsdp=2)
    step = maxtrn.make_train_step(MODEL, language_modelling, SGD, layout)
    shardings = shardings_of(abstract_state(MODEL, SGD, layout))

    def run(requests):
        state = jax.device_put(jax.tree.map(np.copy, initial()), shardings)
        placed = jax.device_put(np.array(requests, "f4"), abstract_stop_requests(layout).sharding)
        return step(state, layout.shard_batch(SPARSE), stop_requests=placed)

    state, metrics = run([[0, 0], [2, 0], [0, 1], [15, 0]])
    assert metrics["stop_request"].tolist() == [15, 1]
    assert_same(state, initial())
    state, metrics = run([[0, 0]] * 4)
    assert state.step == 1 and not metrics["stop_request"].any()
    assert_close(state.opt_state[0].trace, mean_over_tokens()[1])
