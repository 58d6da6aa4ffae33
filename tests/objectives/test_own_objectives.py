"""Objectives that users register, which declare their rows and whether they need a reference."""

import json

import jax
import numpy as np
import pytest

import maxtrn
from helpers import ROOT, assert_close, cli, learning
from maxtrn.objectives.dpo import dpo
from maxtrn.objectives.lm import language_modelling
from maxtrn.objectives.orpo import orpo
from maxtrn.registry import OBJECTIVES
from oracles import reopened
from tuning import PAIRS, chat_model, settings, trainer, write_rows

SIMPO = ROOT / "examples" / "simpo.py"


@pytest.fixture(autouse=True)
def forget_what_is_registered(monkeypatch):
    for table in ("_parts", "_needs"):
        monkeypatch.setattr(OBJECTIVES, table, dict(getattr(OBJECTIVES, table)))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    chat_model(folder := tmp_path_factory.mktemp("start"))
    return folder


def simpo_in_torch(model, beta=2.0, gamma=0.5):
    """The paper's loss, a pair at a time, on the text that `tuning.TEMPLATE` gives. The ids are bytes."""
    import torch

    def reward(prompt, reply):
        before = [256, *f"u:{prompt}".encode(), 257, *b"a:"]
        ids = torch.tensor([*before, *reply.encode(), 257])
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])
        return beta * scores[len(before) - 1 :].mean()

    margins = [reward(row["prompt"], row["chosen"]) - reward(row["prompt"], row["rejected"]) for row in PAIRS]
    return -torch.nn.functional.logsigmoid(torch.stack(margins) - gamma).mean()


@pytest.mark.slow
def test_the_simpo_example_trains_on_a_mesh_resumes_and_exports_as_pytorch_would(start, tmp_path, capsys):
    import torch

    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    # Each batch is all of the pairs, one to a row, so PyTorch can take the same steps.
    more = f"train.objective=simpo data.train={pairs} data.pack=false data.batch_size=12 data.micro_batch_size=3"
    more += " mesh.cpu_devices=4 mesh.fsdp=2 mesh.tensor=2 optimizer.name=sgd optimizer.schedule=constant"
    more += " optimizer.lr=0.002 optimizer.momentum=0 optimizer.clip_norm=0"
    for steps in (1, 3):
        status, _, err = cli(capsys, "train", SIMPO, *settings(start, tmp_path / "run", more, f"train.steps={steps}"))
        assert status == 0, err

    theirs, losses = reopened(start), []
    theirs.get_input_embeddings().padding_idx = None  # Transformers would not train the row of the EOS.
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.002)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := simpo_in_torch(theirs)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [row["loss"] for row in learning(tmp_path / "run")] == pytest.approx(losses, 1e-4)

    assert cli(capsys, "convert", tmp_path / "run", tmp_path / "export")[0] == 0
    before = reopened(start).state_dict()
    changes = [
        {name: (tensor - before[name]).numpy() for name, tensor in model.state_dict().items()}
        for model in (reopened(tmp_path / "export"), theirs)
    ]
    assert_close(*changes, 5e-3)
    _, out, _ = cli(capsys, "eval", tmp_path / "run", "--import", SIMPO, "--data", pairs, "--json")
    scores = json.loads(out)
    assert scores["loss"] == pytest.approx(simpo_in_torch(theirs).item(), 1e-4)
    assert (scores["perplexity"], scores["tokens"]) == (None, None)


@pytest.mark.parametrize(
    ("name", "function", "declared"),
    [
        pytest.param("orpo", orpo, {"data": "pairs"}, marks=pytest.mark.slow),
        ("dpo", dpo, {"data": "pairs", "reference": True}),
        pytest.param("sft", language_modelling, {"data": "chat"}, marks=pytest.mark.slow),
    ],
)
def test_a_built_in_objective_learns_the_same_under_another_name(name, function, declared, start, tmp_path):
    maxtrn.register_objective("mine", **declared)(function)
    rows = PAIRS if name != "sft" else [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    for objective in (name, "mine"):
        trainer(start, tmp_path / objective, f"train.objective={objective} train.steps=2", data=rows).fit()
    assert learning(tmp_path / "mine") == learning(tmp_path / name)


@pytest.mark.slow
def test_an_objective_on_text_has_the_starting_model_as_its_reference(start, tmp_path):
    @maxtrn.register_objective("with_drift", reference=True)
    def with_drift(model, batch):
        inputs = [batch[name] for name in ("tokens", "positions", "segments")]
        drift = ((model(*inputs) - jax.lax.stop_gradient(model.reference(*inputs))) ** 2).mean(-1)
        loss = language_modelling(model, batch)
        return maxtrn.Loss(loss.total, loss.weight, {"drift": (batch["weights"] * drift).sum()})

    text = "A short text."
    trainer(start, tmp_path, "train.objective=with_drift train.steps=2", data=[text] * 50).fit()
    assert [row["drift"] > 1e-8 for row in learning(tmp_path)] == [False, True]
    ids = [[256, *text.encode()]]
    expected = np.mean((maxtrn.load(tmp_path).logits(ids) - maxtrn.load(start).logits(ids)) ** 2)
    assert maxtrn.load(tmp_path).evaluate([text])["drift"] == pytest.approx(float(expected), 1e-3)


def test_a_loss_that_declared_no_reference_cannot_read_one(start, tmp_path):
    maxtrn.register_objective("mine", data="pairs")(dpo)
    with pytest.raises(maxtrn.InputError, match="reference=True"):
        trainer(start, tmp_path, "train.objective=mine train.steps=1", data=PAIRS).fit()


def test_declarations_that_cannot_hold_are_refused(config):
    with pytest.raises(maxtrn.InputError, match=r"data='pair'\. Did you mean pairs\?"):
        maxtrn.register_objective("mine", data="pair")
    with pytest.raises(maxtrn.InputError, match="Give True or False"):
        maxtrn.register_objective("mine", reference="base")
    maxtrn.register_objective("mine", data="chat", reference=True)(language_modelling)
    with pytest.raises(maxtrn.InputError, match=r"mine reads chat rows\. Set train\.reference=live"):
        config("train.objective=mine", "train.reference=precomputed")


def test_a_replaced_objective_keeps_the_rows_and_the_reference_of_its_name():
    maxtrn.register_objective("dpo")(dpo)
    needs = OBJECTIVES.needs("dpo")
    assert (needs.rows, needs.reference) == ("pairs", True)
