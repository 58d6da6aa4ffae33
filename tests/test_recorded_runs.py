"""Tiny runs of each family, objective and mesh axis, against the losses and gradients recorded for them.

The other tests say that the numbers are right. This one says that they are still the same numbers, so it also holds
the initial weights, the dropout masks and the order of the rows. A change that is meant to alter what is learned
records them again, with `MAXTRN_RECORD=1 pytest -p no:xdist` on this file.
"""

import json
import os
import zlib

import numpy as np
import pytest

import maxtrn
from helpers import ROOT, TEXTS, tiny
from tuning import PAIRS

RECORDED = ROOT / "tests" / "recorded_runs.json"
SPEEDRUN = (
    "model.layers=4 model.value_embeddings=2 model.ngrams=3 model.ngram_rows=64 model.window_pattern=SL "
    "model.sliding_window=4 model.activation=relu2 model.qk_norm=true model.embedding_norm=true "
    "model.residual_scalars=true model.logit_cap=2 model.zero_init=true optimizer.name=muon"
)
RUNS = {
    "llama": "model.dropout=0.1",
    "mistral": "model.name=mistral model.sliding_window=5",
    "mixtral": "model.name=mixtral model.experts=4",
    "qwen2": "model.name=qwen2",
    "qwen3": "model.name=qwen3",
    "gpt2": "model.name=gpt2 model.kv_heads=4 model.dropout=0.1",
    "megatron_gpt": "model.name=megatron_gpt",
    "bert with mlm": "model.name=bert model.kv_heads=4 train.objective=mlm",
    "speedrun techniques": SPEEDRUN,
    "classify": "model.name=bert model.kv_heads=4 train.objective=classify data.seq_len=32",
    "sft with lora": "train.objective=sft data.seq_len=64 lora.rank=2",
    "dpo": "train.objective=dpo data.seq_len=64",
    "orpo": "train.objective=orpo data.seq_len=64 data.micro_batch_size=4",
    "data and fsdp": "mesh.cpu_devices=4 mesh.data=2 mesh.fsdp=2 mesh.zero1=true",
    "tensor and context": "mesh.cpu_devices=4 mesh.tensor=2 mesh.context=2 mesh.sequence_parallel=true",
    "stage and expert": "mesh.cpu_devices=4 mesh.stage=2 mesh.expert=2 model.experts=4 model.layers=5",
}
ROWS = {
    "classify": [{"text": text[:20], "label": "ab"[index % 2]} for index, text in enumerate(TEXTS)],
    "sft": [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS],
    "dpo": PAIRS,
    "orpo": PAIRS,
}


def summary(name, gradient):
    """A gradient's length, and its part along a direction that the parameter's name decides."""
    gradient = np.asarray(gradient, "f8")
    direction = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(gradient.shape)
    return [float(f"{value:.7g}") for value in (np.linalg.norm(gradient), (gradient * direction).sum())]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_learns_what_was_recorded(name, corpus, tmp_path):
    overrides = [*tiny(corpus, tmp_path), "train.steps=3", "data.holdout=0", *RUNS[name].split()]
    config = maxtrn.load_config("base", overrides)
    trainer = maxtrn.Trainer(config, data=ROWS.get(config.train.objective))
    losses = [float(metrics["loss"]) for metrics in trainer.steps()]
    gradients = {key: summary(key, value) for key, value in trainer.gradients().items()}

    recorded = json.loads(RECORDED.read_text())
    if os.environ.get("MAXTRN_RECORD"):
        recorded[name] = {"losses": losses, "gradients": gradients}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items())
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.skip("recorded, and not compared")
    expected = recorded[name]
    assert losses == pytest.approx(expected["losses"], rel=2e-5)
    assert gradients.keys() == expected["gradients"].keys()
    # A gradient that is zero by symmetry, such as that of a key's bias, is rounding noise.
    noise = 1e-5 * max(length for length, _ in expected["gradients"].values())
    for key, (length, along) in expected["gradients"].items():
        assert gradients[key] == pytest.approx([length, along], abs=2e-3 * length + noise), key
