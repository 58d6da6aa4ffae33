"""QLoRA against bitsandbytes, PEFT, one device and an uninterrupted run; and what it holds in memory."""

import functools
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxtrn
from helpers import assert_same, cli, learning
from maxtrn.layers import nf4
from maxtrn.models.base import whole_rows
from maxtrn.models.quantising import CODES, SCALES
from maxtrn.planning.memory import memory_by_kind
from maxtrn.planning.workload import Subject, Workload
from maxtrn.pretrained.opening import open_model
from maxtrn.training.state import shardings_of
from meshes import answerer_with, assert_agree, make_batch, make_setup
from oracles import TOKENS, assert_same_logits, reopened, their_logits
from tuning import PAIRS, chat_model, trainer, write_rows

slow = pytest.mark.slow
NF4 = "lora.rank=2 lora.base_precision=nf4"
# One block, and three: no mesh of two divides either number.
SIZES = {"hidden_size": 64, "intermediate_size": 192}
SHAPE = "model.layers=2 model.width=64 model.mlp_width=192"


def their_nf4(weight):
    """The bytes, the scales and the values that bitsandbytes makes of `weight` `[outputs, inputs]`."""
    import torch
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(torch.as_tensor(weight).contiguous(), blocksize=64, quant_type="nf4")
    values = functional.dequantize_4bit(codes, state)
    return codes.reshape(len(weight), -1), state.absmax.reshape(len(weight), -1), values


def rounded_by_bitsandbytes(folder):
    import torch

    model = reopened(folder)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = their_nf4(layer.weight.data)[2]
    return model


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a `base` and a `run` on it, and that run's trainer."""
    folder = tmp_path_factory.mktemp("qlora")
    chat_model(folder / "base", **SIZES)
    run = trainer(folder / "base", folder / "run", NF4, "optimizer.lr=0.02")
    run.fit()
    return folder, run


def test_codes_scales_and_values_are_those_of_bitsandbytes():
    weight = np.random.default_rng(0).standard_t(3, (96, 192)).astype("f4")
    weight[0, :64] = 0
    weight[1, :16] = [1, *(nf4.LEVELS[1:] + nf4.LEVELS[:-1]) / 2]  # Ties.
    weight[1, 16:64] = 0
    codes, scales, values = (tensor.numpy().T for tensor in their_nf4(weight))
    assert_same((nf4.codes_of(weight.T, np), nf4.scales_of(weight.T, np)), (codes, scales))
    assert_same(jax.jit(lambda matrix: nf4.codes_of(matrix, jnp))(weight.T), codes)
    for levels in (nf4.levels_of(codes, np), jax.jit(lambda codes: nf4.levels_of(codes, jnp))(codes)):
        assert_same(levels * np.repeat(scales, 64, 0), values)


def test_a_run_holds_bitsandbytes_codes_in_under_three_tenths_of_bf16(tuned):
    folder, run = tuned
    theirs = reopened(folder / "base").model.layers
    codes, scales, _ = their_nf4(theirs[1].mlp.down_proj.weight.data)
    frozen = run.state.frozen
    assert_same([frozen[f"layers.block.mlp.down.kernel{part}"][1].T for part in (CODES, SCALES)], [codes, scales])
    in_bf16 = sum(2 * weight.numel() for weight in theirs.parameters() if weight.ndim == 2)
    assert sum(array.nbytes for name, array in frozen.items() if ".kernel" in name) == 0.28125 * in_bf16
    setup = run.setup
    work = Workload(setup.config, Subject(setup.config), dict(setup.layout.mesh.shape), "fp32", None)
    assert memory_by_kind(work)["parameters"] == sum(array.nbytes for array in (frozen | run.state.params).values())
    assert work.weights.layer * 2 == sum(weight.numel() for weight in theirs.parameters()) + sum(
        array.size for array in run.state.params.values()
    )


def test_a_run_and_its_exports_have_the_base_that_it_was_trained_on(tuned, tmp_path, capsys):
    import peft

    folder, run = tuned
    for name, flags, words in [("adapter", [], "BitsAndBytesConfig"), ("merged", ["--merge"], "those rounded values")]:
        status, _, log = cli(capsys, "convert", folder / "run", tmp_path / name, *flags)
        assert status == 0 and words in log and words in (tmp_path / name / "README.md").read_text()
    theirs, on_original = (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
        for base in (rounded_by_bitsandbytes(folder / "base"), reopened(folder / "base"))
    )
    assert (their_logits(theirs) - their_logits(on_original)).abs().max() > 0.1
    module = run.setup.model.bind(run.state.params, run.state.frozen)
    as_trained = jax.jit(lambda module: module(TOKENS, *whole_rows(TOKENS)))(module)
    np.testing.assert_allclose(as_trained, their_logits(theirs).detach(), atol=3e-4)
    merged = reopened(tmp_path / "merged")
    np.testing.assert_allclose(their_logits(merged).detach(), their_logits(theirs).detach(), atol=3e-4)
    assert_same_logits(maxtrn.load(folder / "run"), merged)
    name = "layers.block.mlp.down.kernel"
    whole = merged.model.layers[1].mlp.down_proj.weight.data.numpy().T
    across_blocks = (slice(1, 2), slice(50, 130), slice(3, 9))
    np.testing.assert_allclose(open_model(tmp_path / "adapter").read(name, across_blocks)[0], whole[50:130, 3:9], 1e-5)


@slow
def test_gguf_and_megatron_exports_are_those_of_the_merged_model(tuned, tmp_path):
    import gguf

    folder, _ = tuned
    merged = maxtrn.convert(folder / "run", tmp_path / "merged", merge=True)
    theirs = reopened(merged)
    assert_same_logits(maxtrn.load(maxtrn.convert(folder / "run", tmp_path / "megatron", format="megatron")), theirs)
    file = maxtrn.convert(folder / "run", tmp_path / "model.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    assert_same(tensors["blk.1.ffn_down.weight"], theirs.model.layers[1].mlp.down_proj.weight.data.numpy())


def test_the_base_cannot_change_under_an_adapter(tuned, tmp_path):
    folder, _ = tuned
    with pytest.raises(maxtrn.InputError, match="gives the adapters another base"):
        trainer(folder / "base", folder / "run", "lora.rank=2 optimizer.lr=0.02 train.steps=6")
    with pytest.raises(maxtrn.InputError, match="base_precision='fp32' cannot take effect"):
        trainer(folder / "run", tmp_path / "further", "lora.base_precision=fp32")


@pytest.mark.parametrize(
    ("more", "words"),
    [("", "nothing to quantise"), (f"{SHAPE} model.experts=2 lora.targets=up", "Leave it out of lora.targets")],
)
def test_what_cannot_be_quantised_is_refused(more, words):
    with pytest.raises(maxtrn.InputError, match=words):
        make_setup(NF4, more).compile_step()


def test_loading_holds_one_layers_matrix_at_a_time(tmp_path):
    chat_model(tmp_path, num_hidden_layers=24, hidden_size=64, intermediate_size=512)
    source = open_model(tmp_path)
    like = {"layers.block.mlp.up.kernel" + CODES: jnp.zeros((24, 32, 512), jnp.uint8)}
    source.place(like)
    tracemalloc.start()
    try:
        source.place(like)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The result takes the room of three layers in fp32.
    assert 3 < peak / (64 * 512 * 4) < 10


@slow
@pytest.mark.parametrize("how", ["train.scan_layers=true", "train.scan_layers=false data.micro_batch_size=1"])
def test_a_step_never_holds_every_layer_widened(how):
    shape = "model.layers=3 model.width=256 model.mlp_width=256 data.batch_size=2 data.seq_len=2 mesh.cpu_devices=1"
    step = make_setup(NF4, shape, "lora.targets=query train.remat=none", how).compile_step()
    one_layer = 6 * 256 * 256 * 4
    assert step.memory_analysis().temp_size_in_bytes < 1.5 * one_layer


def gradients(overrides, is_widened=False):
    """The loss and the gradients. With `is_widened` they are plain LoRA's, on the values that the codes stand for."""
    setup, random = make_setup(NF4, SHAPE, overrides), np.random.default_rng(1)
    arrays = {}
    for name, info in (setup.model.base.params | setup.model.factors).items():
        arrays[name] = matrix = random.normal(not info.is_matrix, 0.08, info.shape).astype("f4")
        if name in setup.model.quantised:
            arrays |= {name + CODES: nf4.codes_of(matrix, np), name + SCALES: nf4.scales_of(matrix, np)}
            arrays[name] = nf4.levels_of(arrays[name + CODES], np) * np.repeat(arrays[name + SCALES], 64, -2)
    if is_widened:
        setup = make_setup("lora.rank=2", SHAPE, overrides)
    like = setup.model.abstract(setup.layout)
    weights = jax.device_put(tuple({name: arrays[name] for name in group} for group in like), shardings_of(like))
    return answerer_with(setup, weights)(make_batch())


@slow
def test_a_mesh_gives_plain_loras_gradients_on_the_rounded_base():
    model = "model.experts=2 lora.targets=query,router"
    mesh = "mesh.stage=2 mesh.tensor=2 mesh.fsdp=2"
    assert_agree(gradients(f"{model} {mesh}"), gradients(model, is_widened=True), 1e-4)


@slow
def test_a_run_resumes_exactly_and_reads_the_same_codes_on_another_mesh(tuned, tmp_path):
    folder, whole = tuned
    again = functools.partial(trainer, folder / "base", tmp_path, NF4, "optimizer.lr=0.02")
    first = again()
    next(first.steps())
    first.close()
    sharded = again("mesh.cpu_devices=4 mesh.fsdp=2 mesh.tensor=2")
    assert sharded.progress.step == 1
    assert_same(sharded.state.frozen, whole.state.frozen)
    sharded.close()
    again().fit()
    assert learning(tmp_path) == learning(folder / "run")


@slow
def test_dpo_is_scored_against_the_rounded_reference(tuned, tmp_path, capsys):
    """With no learning the model is its own reference, so the loss is log 2 only if both have the same base."""
    folder, _ = tuned
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS)
    more = f"data.train={rows} train.objective=dpo train.reference=base train.steps=1 optimizer.lr=1e-12"
    trainer(folder / "base", tmp_path / "run", NF4, more, data=None).fit()
    assert learning(tmp_path / "run")[0]["loss"] == pytest.approx(np.log(2), abs=1e-4)
    for model in (tmp_path / "run", maxtrn.convert(tmp_path / "run", tmp_path / "merged", merge=True)):
        _, out, err = cli(capsys, "eval", model, "--data", rows, "--json")
        assert json.loads(out)["loss"] == pytest.approx(np.log(2), abs=1e-4), err


@slow
def test_the_sampler_decodes_from_the_codes(tuned):
    folder, run = tuned
    options = {"max_tokens": 8, "temperature": 0}
    assert run.generate("1+2?", **options) == maxtrn.load(folder / "run").generate("1+2?", **options)
