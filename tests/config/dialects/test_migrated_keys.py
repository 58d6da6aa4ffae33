"""The data and model keys that other tools' jobs need."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from helpers import cli, refused
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import validation_batches
from maxtrn.layers import MLP
from maxtrn.pretrained.resolving import resolve


@pytest.fixture
def tuning(tmp_path):
    rows = [{"instruction": f"Add {n}.", "input": "1" * (n % 2), "output": f"Sum {n}"} for n in range(6)]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["base", f"data.train={path}", "train.objective=sft", "data.holdout=0"]


def test_a_prompt_template_makes_the_prompt_and_only_the_reply_is_learned(capsys, tuning):
    template = "data.prompt_template=Q: {{ prompt }}{% if context %} ({{ row['input'] }}){% endif %}\nA:\n"
    cli(capsys, "prepare", *tuning)  # The cache must not serve these ids for the template's.
    shown = [json.loads(line) for line in cli(capsys, "prepare", *tuning, template, "--show", 2)[1].splitlines()]
    assert "Q: Add 0.\nA:\nSum 0" in shown[0]["text"] and "Q: Add 1. (1)\nA:\nSum 1" in shown[1]["text"]
    assert shown[1]["supervised"][0].startswith("Sum 1")
    message = refused(capsys, "prepare", *tuning, "data.prompt_template={{ row['title'] }}")
    assert "line 1" in message and "title" in message


def test_max_examples_keeps_the_first(config, tuning):
    corpus = prepare(resolve(config(*tuning[1:], "data.seq_len=64", "data.max_examples=4")))
    texts = [corpus.tokenizer.decode(corpus.train[0].content[at].tokens.tolist()) for at in range(4)]
    assert len(corpus.train[0].content) == 4 and all(f"Sum {n}" in text for n, text in enumerate(texts))


@pytest.mark.parametrize("learns", [False, True])
def test_a_documents_first_token_is_a_target_only_if_asked(config, learns):
    made = resolve(config("data.seq_len=128", f"data.learn_document_starts={learns}"))
    corpus = prepare(made)
    row = next(validation_batches(corpus.train, corpus.tokenizer, made.data, 1))
    starts = row["targets"] == corpus.tokenizer.bos
    assert starts.any() and (row["weights"][starts] == learns).all() and row["weights"][~starts].all()


def test_mlp_dropout_drops_hidden_units_in_training_only():
    mlp = MLP(512, 512, "gelu", rngs=nnx.Rngs(0), std=1.0, out_std=1.0, bias=False, dropout=0.25)
    mlp.down.kernel[...] = np.eye(512, dtype=np.float32)
    x = 0.01 * jax.random.normal(jax.random.key(0), (1, 4, 512))
    thinned = np.asarray(mlp(x))
    mlp.eval()
    whole, kept = np.asarray(mlp(x)), thinned != 0
    assert 0.7 < kept.mean() < 0.8
    np.testing.assert_allclose(thinned[kept], whole[kept] / 0.75, rtol=1e-5)
