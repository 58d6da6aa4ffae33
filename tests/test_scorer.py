import json
import math
import runpy

import pytest
import torch

import maxtrn
from helpers import ROOT, cli, write_jsonl

BOS, EOS = 256, 257


def bits_per_byte(model, rows, token_bytes):
    """As a competition's scorer has it: from the logits alone, with special tokens in neither sum."""
    inputs, targets = rows[:, :-1], rows[:, 1:]
    nats = torch.nn.functional.cross_entropy(model(inputs).transpose(1, 2), targets, reduction="none")
    sizes = token_bytes[targets]
    return (nats[sizes > 0].double().sum() / (math.log(2) * sizes.sum())).item()


def test_a_pytorch_scorer_agrees_with_eval(straight, tmp_path, capsys):
    run, text = straight.directory.path, "the naïve cat sees a small red bird, the dog finds a café river"[:61]
    ids = torch.tensor([BOS, *text.encode(), EOS])
    assert len(ids) == 4 * 16 + 1
    _, out, _ = cli(capsys, "eval", run, "--data", write_jsonl(tmp_path / "one.jsonl", [text]), "--json")
    load_for_eval = runpy.run_path(str(ROOT / "examples/torch_scorer.py"))["load_for_eval"]
    model = load_for_eval(run, torch.device("cpu"))
    rows = ids.unfold(0, model.max_seq_len + 1, model.max_seq_len)
    score = bits_per_byte(model, rows, torch.tensor([1] * 256 + [0, 0]))
    assert score == pytest.approx(json.loads(out)["bpb"], rel=1e-5)
    assert isinstance(model, torch.nn.Module) and not model.training
    with pytest.raises(maxtrn.InputError, match="token id 258"):
        model(rows + 1)
