"""Choices that share a packed context get the likelihoods that Transformers gives each text alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxtrn
from family_cases import CASES, random_model
from helpers import tiny
from maxtrn.inference.likelihoods import packing
from maxtrn.inference.likelihoods.packing import Text
from maxtrn.inference.tasks.candidate import Candidate
from oracles import add_tokenizer, oracle

slow = pytest.mark.slow


def questions():
    """Contexts shorter and longer than any window, with choices of one token or many, and one that is asked twice."""
    random = np.random.default_rng(0)
    made = []
    for length, choices in ((1, 2), (3, 4), (12, 3), (30, 4), (18, 2), (40, 1)):
        context = random.integers(1, 256, length)
        endings = [random.integers(1, 256, random.integers(1, 12)) for _ in range(choices)]
        made.append([Text(np.concatenate([context, ending]), len(ending)) for ending in [*endings, endings[0][:1]]])
    return made


def expected_of(logits_of, asked):
    found = []
    for text in (text for choices in asked for text in choices):
        logits = np.asarray(logits_of(text.ids[None, :-1]), "f8")[0, -text.scored :]
        targets = text.ids[-text.scored :]
        total = (logits[range(text.scored), targets] - np.log(np.exp(logits).sum(-1))).sum()
        found.append((total, (logits.argmax(-1) == targets).all()))
    return found


def assert_scores_as(model, logits_of):
    asked = questions()
    greedy = asked[2][0].ids[:12]
    for _ in range(2):
        greedy = np.append(greedy, np.asarray(logits_of(greedy[None]))[0, -1].argmax())
    asked[2].append(Text(greedy, 2))
    done = []
    found = [one for choices in Candidate.of(model).likelihoods(asked, done.append) for one in choices]
    expected = expected_of(logits_of, asked)
    assert {is_greedy for _, is_greedy in expected} == {True, False} and sum(done) == pytest.approx(len(asked))
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def in_transformers(model):
    import torch

    return lambda ids: model(torch.tensor(ids), use_cache=False).logits.detach()


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("mistral", {}),
        pytest.param("gpt2", {"fsdp": 2, "context": 2, "tensor": 2, "sequence_parallel": True}, marks=slow),
        pytest.param("mixtral", {"stage": 2, "expert": 2}, marks=slow),
    ],
)
def test_shared_contexts_score_as_whole_texts_on_any_mesh(name, mesh, tmp_path):
    theirs = oracle(name, tmp_path)
    model = maxtrn.load(add_tokenizer(tmp_path), **({"data": 1} | mesh))
    assert Candidate.of(model).scorer.shares_contexts
    assert_scores_as(model, in_transformers(theirs))


@slow
@pytest.mark.parametrize("name", ["phi3", "gpt_oss", "qwen3_5"])
def test_long_rope_sinks_and_delta_nets_score_as_in_transformers(name, tmp_path):
    kind, config, *_ = CASES[name]
    theirs = random_model(kind, config)
    theirs.save_pretrained(tmp_path)
    model = maxtrn.load(add_tokenizer(tmp_path), data=1)
    assert Candidate.of(model).scorer.shares_contexts == (name != "qwen3_5")
    assert_scores_as(model, in_transformers(theirs))


@slow
def test_a_branch_has_the_n_grams_of_its_own_text(corpus, tmp_path):
    more = ("model.ngrams=3", "data.seq_len=64", "train.steps=3", "optimizer.lr=0.3")
    maxtrn.Trainer(maxtrn.load_config("base", tiny(corpus, tmp_path, *more))).fit()
    model = maxtrn.load(tmp_path, data=1)
    assert_scores_as(model, lambda ids: model.logits(np.pad(ids, ((0, 0), (0, 64 - ids.size))))[:, : ids.size])


def test_a_context_is_laid_out_once():
    choices = [Text(np.array([7, 8, 9, *ending]), len(ending)) for ending in ([1], [2, 3], [4, 5, 6])]
    (row,) = packing.packed_rows(list(packing.bundles_of([choices], 64)), 8)
    assert row.tokens.tolist() == [7, 8, 9, 2, 4, 5, 0, 0] and row.positions[:6].tolist() == [0, 1, 2, 3, 3, 4]
    assert row.places.tolist() == [2, 2, 3, 2, 4, 5] and row.targets.tolist() == [1, 2, 3, 4, 5, 6]


@given(st.lists(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=900), min_size=1, max_size=5), min_size=1))
def test_every_scored_token_is_packed_once_after_its_own_position(drawn):
    asked = [[Text(np.array(ids), len(ids) // 2) for ids in choices] for choices in drawn]
    bundles = list(packing.bundles_of(asked, 1024))
    rows = packing.packed_rows(bundles, packing.row_length(bundles, 2, packing.USUAL_ROW))
    found = [
        (owner, row.positions[place], row.tokens[place], target)
        for row in rows
        for owner, place, target in zip(row.owners, row.places, row.targets, strict=True)
    ]
    texts = enumerate(text for choices in asked for text in choices)
    assert sorted(found) == [
        (owner, at - 1, ids[at - 1], ids[at]) for owner, (ids, scored) in texts for at in range(len(ids))[-scored:]
    ]
