"""What earlier releases stored still opens. Each folder of `formats/` is frozen: add one, never edit one."""

import json
import shutil

import pytest

import maxtrn
from helpers import ROOT


@pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "formats").iterdir()), ids=lambda path: path.name)
def test_stored_run_and_cache_open_and_go_on(stored, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    expected = json.loads((stored / "expected.json").read_text())
    logits = maxtrn.load("run").logits([[0, 70, 71, 72]])[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    trainer = maxtrn.Trainer(maxtrn.load_config("recipe.py"))
    assert trainer.step == 3
    assert trainer.fit().val_loss == pytest.approx(expected["val_loss"], 1e-4)
    assert [row["loss"] for row in trainer.history()[:-1]] == pytest.approx(expected["losses"], 1e-4)
    assert "Tokenising" not in capsys.readouterr().err
