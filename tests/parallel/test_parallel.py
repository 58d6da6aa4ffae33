"""Any combination of parallelism, experts and remat, against one device with none of them."""

import itertools

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, learning
from maxtrn.kernels import attention, blockwise
from maxtrn.kernels.compute import running
from maxtrn.parallel.zigzag import from_zigzag, to_zigzag
from meshes import answerer, assert_agree, make_batch, make_setup

FEATURES = {
    "data": "mesh.data=2",
    "zero1": "mesh.zero1=true",
    "fsdp": "mesh.fsdp=2",
    "tensor": "mesh.tensor=2",
    "sequence": "mesh.sequence_parallel=true",
    "ring": "mesh.context=2",
    "all_gather": "mesh.context=2 mesh.context_method=all_gather",
    "pipeline": "mesh.stage=2 mesh.microbatches=2",
    "circular": "mesh.stage_repeats=2",
    "uneven": "model.layers=5",
    "expert": "mesh.expert=2",
    "capacity": "model.experts=6 model.capacity_factor=1.0",
    "dropless": "model.experts=6",
    "accumulation": "data.micro_batch_size=1",
    "selective": "train.remat=selective",
    "full": "train.remat=full",
    "first": "train.remat_layers=1",
    "blockwise": "",
}
ALTERNATIVES = [{"ring", "all_gather"}, {"capacity", "dropless"}, {"selective", "full"}]
COVERING = [
    "data zero1 tensor sequence pipeline circular uneven capacity full first accumulation blockwise",
    "fsdp ring pipeline circular uneven dropless selective first accumulation blockwise",
    "tensor sequence all_gather expert dropless selective first accumulation blockwise",
    "data zero1 ring expert dropless full first accumulation blockwise",
    "data zero1 fsdp all_gather capacity selective",
    "all_gather pipeline circular uneven expert capacity full first blockwise",
    "fsdp tensor sequence ring capacity selective",
    "fsdp all_gather expert capacity full",
]
# The dense model, the options left off, and axes longer than 2, where a ring or a pipeline has a middle.
QUICK = ["tensor pipeline fsdp", "mesh.context=4 data zero1 accumulation"]
OTHERS = [
    "mesh.context=4 mesh.context_method=all_gather tensor sequence full",
    "mesh.context=3 capacity",
    "mesh.stage=4 mesh.microbatches=8 uneven data",
    "mesh.stage=2 mesh.microbatches=1 circular tensor train.scan_layers=false selective first",
    "tensor expert mesh.expert=3 dropless data.batch_size=12 model.experts_per_token=1 blockwise",
]


def test_cases_cover_every_pair_of_features():
    for pair in map(set, itertools.combinations(FEATURES, 2)):
        assert pair in ALTERNATIVES or any(pair <= set(case.split()) for case in COVERING), pair


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, marks=pytest.mark.core) for case in QUICK),
        *(pytest.param(case, marks=pytest.mark.slow) for case in COVERING + OTHERS),
    ],
)
def test_same_answer_as_one_device(case, capfd, monkeypatch):
    overrides = " ".join(FEATURES.get(word, word) for word in case.split()).split()
    batch = make_batch(12 if "data.batch_size=12" in overrides else 16, 24)
    overrides.append("data.seq_len=24")
    expected = answerer(" ".join(sorted(item for item in overrides if item.startswith("model."))))(batch)
    if "blockwise" in case:
        monkeypatch.setattr(attention, "KEEPS_WEIGHTS_UP_TO", 0)
        monkeypatch.setattr(blockwise, "tile_length", lambda platform: 5)
    assert_agree(answerer(" ".join(overrides))(batch), expected)
    assert (expected.get("dropped_tokens", 0) > 0.05) == ("capacity" in case)
    assert "rematerializ" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize("backend", ["whole", "blockwise", "ring", "all_gather"])
def test_packed_documents_are_apart_in_every_form_of_attention(backend, monkeypatch):
    """Fault 8 (huggingface/trl#1230): packed examples attended to one another. `test_data.py` has the targets."""
    if backend == "blockwise":
        monkeypatch.setattr(attention, "KEEPS_WEIGHTS_UP_TO", 0)
        monkeypatch.setattr(blockwise, "tile_length", lambda platform: 5)
    setup = make_setup("model.layers=1", FEATURES.get(backend, ""))
    params = jax.device_get(jax.jit(setup.model.init)(jax.random.key(0))[0])
    first, other, second = [1, 2, 3, 4, 5], [9, 8, 7, 6, 5], [11, 12, 13, 14, 15, 16, 17]
    tokens = np.array([first + second, other + second, second + first, first + second])
    positions = np.array([[*range(5), *range(7)]] * 2 + [[*range(7), *range(5)], [*range(5), *range(7)]])
    segments = (positions == 0).cumsum(1) * np.array([[1], [1], [1], [0]])
    with running(setup.layout, setup.compute):
        logits = np.array(jax.jit(lambda params: setup.model.bind(params, {})(tokens, positions, segments))(params))
    np.testing.assert_array_equal(logits[0, 5:], logits[1, 5:])
    assert_close(logits[0, 5:], logits[2, :7])
    assert np.abs(logits[3, 5:] - logits[0, 5:]).max() > 0.1  # Without the boundary, the first does show.


def test_attention_of_a_model_that_does_not_reorder_its_tokens():
    random = np.random.default_rng(0)
    q, k, v = random.normal(size=(3, 1, 16, 2, 4)).astype("f4")
    segments, order = np.arange(16)[None] // 11, np.arange(16)[None]
    with running(maxtrn.Layout.create(context=4, data=1), maxtrn.Compute()):
        spread, dealt, back = jax.jit(
            lambda: (attention.attention(q, k, v, segments), to_zigzag(order), from_zigzag(to_zigzag(order)))
        )()
    assert dealt.tolist() == [[0, 1, 14, 15, 2, 3, 12, 13, 4, 5, 10, 11, 6, 7, 8, 9]] and (back == order).all()
    mask = (segments[:, :, None] == segments[:, None])[:, None]
    assert_close(np.array(spread), jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True))


def test_ignored_targets_and_padding_count_for_nothing_under_tensor_parallelism():
    """Fault 9 (huggingface/optimum-neuron#774): the parallel cross entropy had no ignore label."""
    answer, batch = answerer("mesh.tensor=2 model.layers=1 model.experts=2"), make_batch()
    ignored = {**batch, "targets": np.where(batch["weights"] > 0, batch["targets"], -100)}
    jax.tree.map(np.testing.assert_array_equal, answer(ignored), answer(batch))
    fill = {"segments": -1, "tokens": 5, "targets": 7}
    padded = {name: np.pad(array, ((0, 2), (0, 4)), constant_values=fill.get(name, 0)) for name, array in batch.items()}
    assert_agree(answer(padded), answer(batch))


@pytest.mark.slow
def test_odd_vocabulary_resumes_under_other_meshes_with_the_same_losses(config, tmp_path, capfd):
    """Fault 20 (hpcaitech/ColossalAI#6167): vocabulary padding differed between saving and loading."""
    model = "model.vocab_size=261", "model.layers=3", "train.steps=9"
    whole = maxtrn.Trainer(config(*model, f"run.dir={tmp_path}/whole"))
    whole.fit()
    meshes = {
        3: "mesh.tensor=4 mesh.fsdp=2",
        6: "mesh.tensor=2 mesh.stage=2 mesh.fsdp=2 mesh.sequence_parallel=true",
        9: "mesh.context=2 mesh.zero1=true data.micro_batch_size=1",
    }
    for last, mesh in meshes.items():
        trainer = maxtrn.Trainer(config(*model, "mesh.cpu_devices=8", *mesh.split()))
        assert trainer.step == last - 3
        next(metrics for metrics in trainer.steps() if metrics["step"] == last)
        assert trainer.generate("the", 6, 0) == maxtrn.load(tmp_path / "run").generate("the", 6, 0)
    for got, expected in zip(learning(tmp_path / "run"), learning(tmp_path / "whole"), strict=True):
        assert got == pytest.approx(expected, 1e-4)
    # The embedding keeps its size, though the tokenizer has only 258 tokens.
    assert maxtrn.load(tmp_path / "run").params["embedding.table"].shape == (261, 16)
    assert "rematerializ" not in capfd.readouterr().err.lower()
    assert_close(*jax.device_get((trainer.activations()["norm"], whole.activations()["norm"])), 1e-3)
