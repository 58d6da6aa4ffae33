"""The speed-run options of the model, the optimizer and the loader."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import maxtrn
from helpers import assert_close, assert_same, learning, write_jsonl
from maxtrn import Compute, ModelDef
from maxtrn.config.presets import fill_sizes
from maxtrn.config.schema import ModelConfig, OptimizerConfig
from maxtrn.data.batching.mixing import MovingMix
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData
from maxtrn.kernels.compute import running
from maxtrn.layers.ngrams import NGrams
from maxtrn.models.base import whole_rows
from maxtrn.models.definition import ParameterInfo
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.pretrained.resolving import resolve
from meshes import answerer, assert_agree, make_batch, make_setup

OPTIONS = {
    **{"activation": "relu2", "qk_norm": True, "embedding_norm": True, "residual_scalars": True, "logit_cap": 2.0},
    **{"value_embeddings": 2, "ngrams": 3, "ngram_rows": 22, "sliding_window": 3, "window_pattern": "SL"},
}
SHAPE = fill_sizes(ModelConfig(layers=3, width=40, heads=4, kv_heads=2, vocab_size=29, **OPTIONS))
TOKENS = np.random.default_rng(0).integers(29, size=(3, 10))


@functools.cache
def build():
    model, random = ModelDef.from_config(SHAPE), np.random.default_rng(1)
    arrays = {name: random.normal(not info.is_matrix, 0.2, info.shape) for name, info in model.params.items()}
    return model, {name: array.astype("f4") for name, array in arrays.items()}


@jax.jit
def logits_of(tokens):
    model, params = build()
    return model.bind(jax.device_put(params), {})(tokens, *whole_rows(tokens))


def in_pytorch(weights, ids):
    """The model of `SHAPE`, from its description in the manual."""
    import torch
    from torch.nn import functional

    def norm(x, scale):
        return functional.rms_norm(x, scale.shape, scale, 1e-5)

    def rotated(x):
        turn = torch.polar(torch.ones(1), torch.arange(10.0)[:, None, None] * 1e4 ** -(torch.arange(5) / 5))
        return torch.cat(torch.view_as_real(torch.complex(x[..., :5], x[..., 5:]) * turn).unbind(-1), -1)

    hashed, found = ids % 22, []
    for back in (1, 2):
        hashed = (hashed * 389 + functional.pad(ids + 1, (back, 0))[:, :-back]) % 22
        found.append(weights[f"ngrams.tables.{back - 1}.table"][hashed])
    x = weights["embedding.table"][ids] + torch.cat(found, -1) @ weights["ngrams.up.kernel"]
    x = first = norm(x, weights["embedding_norm.scale"])
    behind = torch.arange(10)[:, None] - torch.arange(10)
    for layer, (window, table) in enumerate([(10, 1), (3, 0), (10, 1)]):
        own = {
            name.split(".")[-2:][-1 if name.endswith("mix") else 0]: array[layer]
            for name, array in weights.items()
            if "block" in name
        }
        x = own["mix"][0] * x + own["mix"][1] * first
        fed = norm(x, own["attention_norm"])
        q, k, v = ((fed @ own[name]).unflatten(-1, (-1, 10)) for name in ("query", "key", "value"))
        gate = 2 * torch.sigmoid(fed[..., :32] @ own["value_gate"])
        v = v + gate[..., None] * weights[f"values.{table}.table"][ids].view_as(v)
        q, k = rotated(norm(q, own["query_norm"])), rotated(norm(k, own["key_norm"]))
        heads = (one.transpose(1, 2) for one in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads, (behind >= 0) & (behind < window), enable_gqa=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ own["out"]
        x = x + (norm(x, own["mlp_norm"]) @ own["up"]).relu().square() @ own["down"]
    return 2 * torch.tanh(norm(x, weights["norm.scale"]) @ weights["head.table"].T / 2)


def test_logits_and_gradients_match_the_same_model_in_pytorch():
    import torch

    model, params = build()
    weights, targets = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}, np.roll(TOKENS, 1)
    theirs = in_pytorch(weights, torch.tensor(TOKENS))
    torch.nn.functional.cross_entropy(theirs.flatten(0, 1), torch.tensor(targets).flatten()).backward()

    def loss(params):
        with running(None, Compute(scan_layers=True, remat="full", remat_layers=1)):
            return model.bind(params, {}).losses(TOKENS, *whole_rows(TOKENS), targets).mean()

    assert_close(logits_of(TOKENS), theirs.detach().numpy())
    assert_close(jax.jit(jax.grad(loss))(params), {name: x.grad.numpy() for name, x in weights.items()}, 1e-4)


def test_the_model_is_causal_and_its_rows_and_documents_are_independent():
    before = np.array(logits_of(TOKENS))
    for place in range(10):
        changed = TOKENS.copy()
        changed[1, place] = (changed[1, place] + 1) % 29
        differs = (np.array(logits_of(changed)) != before).any(-1)
        assert differs[1, place:].all() and not differs[1, :place].any() and not differs[[0, 2]].any()
    model, params = build()
    packed = TOKENS.reshape(1, -1), np.tile(np.arange(10), 3)[None], np.repeat(np.arange(3), 10)[None]
    assert_close(jax.jit(lambda params: model.bind(params, {})(*packed))(params).reshape(before.shape), before)


def test_generating_from_a_cache_gives_the_logits_of_the_whole_row():
    model, params = build()

    @jax.jit
    def run(params):
        module, start = model.bind(params, {}), np.array([3, 5, 6])
        cache = module.extend(module.new_cache(3, 10), TOKENS[:, :6], 0 * start, start - 1)[1]
        return module.extend(cache, TOKENS[range(3), start][:, None], start, 0 * start)[0]

    assert_close(run(params), np.array(logits_of(TOKENS))[range(3), [3, 5, 6]])


@pytest.mark.parametrize("rows", [388, 389, 778])
def test_a_hash_tells_the_last_token_whatever_the_count_of_rows(rows):
    pairs = np.stack([np.full(99, 7), np.arange(99)], 1)
    (hashes,) = NGrams(2, rows, 16, rngs=nnx.Rngs(0)).hashes(pairs, np.arange(2), np.zeros_like(pairs))
    assert len(set(hashes[:, 1].tolist())) == 99


def test_zero_init_starts_with_blocks_that_add_nothing_and_even_odds():
    params = jax.jit(ModelDef.from_config(dataclasses.replace(SHAPE, zero_init=True)).init)(jax.random.key(0))[0]
    zero = {name.split(".")[-2] for name, array in params.items() if not array.any()}
    assert zero == {"out", "down", "head", "value_gate", "0", "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", ["mesh.stage=2 mesh.tensor=2 mesh.fsdp=2", "mesh.context=2 mesh.tensor=2 mesh.sequence_parallel=true"]
)
def test_the_options_give_the_same_answer_on_a_mesh(mesh):
    options = " ".join(f"model.{key}={value}" for key, value in OPTIONS.items())
    assert_agree(answerer(f"{options} {mesh}")(make_batch()), answerer(options)(make_batch()))


@pytest.mark.parametrize(
    "mesh", ["mesh.data=3", "mesh.data=2 mesh.zero1=true mesh.fsdp=2 mesh.tensor=2", "mesh.data=2 mesh.stage=2"]
)
def test_sharded_muon_gives_the_updates_of_optax_on_one_device(mesh):
    setup = make_setup(mesh, "optimizer.name=muon optimizer.weight_decay=0 data.batch_size=12")
    like, random = setup.abstract_inputs()[0], np.random.default_rng(0)
    grads = {name: random.normal(size=leaf.shape).astype("f4") for name, leaf in like.params.items()}

    @jax.jit
    def update(grads):
        with running(setup.layout, setup.compute):
            return setup.optimizer.update(grads, setup.optimizer.init(grads), grads, learning_rate=1.0)[0]

    ours = update(jax.device_put(grads, {name: leaf.sharding for name, leaf in like.params.items()}))
    last_layer = {name: x[-1] for name, x in grads.items() if name.endswith("kernel")}
    oracle = optax.contrib.muon(1.0, consistent_rms=0.2)
    expected = jax.jit(lambda grads: oracle.update(grads, oracle.init(grads), grads)[0])(last_layer)
    assert_close({name: np.array(ours[name])[-1] for name in expected}, expected, 1e-4)


def test_each_group_has_its_own_rate():
    axes = {"embedding.table": ("vocab", "embed"), "head.table": ("vocab", "embed"), "norm.scale": ("layers", "embed")}
    params = {name: ParameterInfo((2, 2), "f4", named) for name, named in {**axes, "up": ("embed", "mlp")}.items()}
    config = OptimizerConfig(weight_decay=0, embedding_lr_scale=2, head_lr_scale=3, vector_lr_scale=4)
    optimizer, ones = make_optimizer(config, params), dict.fromkeys(params, np.ones((2, 2), "f4"))
    updates = optimizer.update(ones, optimizer.init(ones), ones, learning_rate=0.1)[0]
    # Adam's first step is the rate itself.
    assert [-updates[name][0, 0] for name in params] == pytest.approx([0.2, 0.3, 0.4, 0.1], rel=1e-4)


def test_the_mean_is_saved_and_validated_while_training_goes_on_undisturbed(config, straight):
    mean = None
    for last in (5, 12):
        trainer = maxtrn.Trainer(config("optimizer.average=0.5"))
        for metrics in trainer.steps():
            now, rate = jax.device_get(trainer.parameters()), 2 / (metrics["step"] + 1)
            mean = jax.tree.map(lambda old, new, rate=rate: old + rate * (new - old), mean or now, now)
            if metrics["step"] == last:
                break
    assert_close(learning(trainer.directory.path)[:-1], learning(straight.directory.path)[:-1])
    assert_close(maxtrn.load(trainer.directory.path).params, mean)
    assert trainer.result().val_loss != straight.result().val_loss


def rows_of(tmp_path, texts, count, *overrides):
    settings = [f"data.train={write_jsonl(tmp_path / 'a.jsonl', texts)}", "data.seq_len=8", "data.holdout=0"]
    config = resolve(maxtrn.load_config("base", [*settings, *overrides]))
    data = TrainingData(corpus := prepare(config), config.data, 3)
    return data.batch(0, range(count * data.rows_per_epoch)), corpus.tokenizer


def test_random_windows_begin_everywhere_and_cover_the_text_evenly(tmp_path):
    text = "".join(map(chr, range(33, 127)))
    fixed, shifted = (rows_of(tmp_path, [text], 40, f"data.sampling={way}")[0] for way in ("fixed", "random"))
    assert len(set(fixed["tokens"][:, 0])) == 12 and len(set(shifted["tokens"][:, 0])) > 85
    seen = np.bincount(shifted["targets"].flat)
    assert (
        shifted["weights"].all() and all(seen[ord(letter)] >= 15 for letter in text) and np.median(seen[33:127]) == 40
    )


def test_aligned_windows_begin_with_a_document_and_long_ones_are_not_cropped(tmp_path):
    batch, tokenizer = rows_of(tmp_path, ["abc", "de", "fghi"] * 9, 4, "data.sampling=aligned")
    assert (batch["tokens"][:, 0] == tokenizer.bos).mean() > 0.9
    batch, _ = rows_of(tmp_path, ["".join(map(chr, range(33, 127)))], 8, "data.sampling=aligned")
    assert set(batch["targets"].flat) >= set(range(33, 127))


def test_a_moving_mix_follows_its_weights_and_skips_no_row():
    parts = [[(name, index) for index in range(9000)] for name in "abc"]
    rows = list(map(MovingMix(parts, [8, 2, 0], [0, 1, 1], 8000), range(12_000)))
    for name in "abc":
        own = [row for row in rows if row[0] == name]
        assert own == parts["abc".index(name)][: len(own)]
    for start, shares in ((0, (0.75, 0.21875, 0.03125)), (3500, (0.4, 0.35, 0.25)), (10_000, (0, 0.5, 0.5))):
        counts = collections.Counter(name for name, _ in rows[start : start + 1000])
        assert [counts[name] / 1000 for name in "abc"] == pytest.approx(shares, abs=0.005)


def test_a_mix_goes_by_the_rows_consumed_whatever_the_batch(tmp_path):
    first, second = write_jsonl(tmp_path / "a.jsonl", ["a" * 99]), write_jsonl(tmp_path / "b.jsonl", ["b" * 99])
    mix = [f"data.train={{'{first}': 99, '{second}': 1}}", f"data.final_mix={{'{first}': 0}}", "data.mix_rows=50"]
    small, large = (rows_of(tmp_path, ["a" * 99], 4, *mix, f"data.batch_size={rows}")[0] for rows in (2, 16))
    assert_same(small, large)
    is_first = small["tokens"][:, 2] == ord("a")
    assert is_first[:10].sum() >= 8 and is_first[:50].sum() in (24, 25, 26) and not is_first[51:].any()
