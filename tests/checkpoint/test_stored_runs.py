"""What earlier releases stored still opens. Each folder of `tests/stored/` is frozen: add one, never edit one.

Each holds a run that was stopped at step 3. Its `expected.json` is what the release that stored it gave on going on.
"""

import json
import re
import shutil

import pytest

import maxtrn
from helpers import ROOT, cli
from maxtrn.tools.sweep import runs

STORED = ROOT / "tests" / "stored"
SLOW = ("2-budget", "2-chat", "2-chat-data2", "2-checked-cache", "2-classifier", "2-dpo", "2-lora-held", "2-sparse")


@pytest.mark.parametrize(
    "name",
    [pytest.param(path.name, marks=pytest.mark.slow if path.name in SLOW else ()) for path in sorted(STORED.iterdir())],
)
@pytest.mark.core
def test_stored_run_and_cache_open_and_go_on(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))
    expected = json.loads((STORED / name / "expected.json").read_text())
    logits = maxtrn.load("run").logits([[0, 70, 71, 72]])[0]
    is_classifier = logits.ndim == 1
    assert (logits if is_classifier else logits[-1, :8]).tolist() == pytest.approx(expected["logits"], abs=1e-4)
    trainer = maxtrn.Trainer(maxtrn.load_config("recipe.py"))
    assert trainer.step == 3
    if trainer.config.train.budget_seconds:
        assert trainer.progress.train_seconds == expected["train_seconds"]
        assert expected["picks"].items() <= vars(trainer.config.optimizer).items()
    for metrics in trainer.steps():
        if metrics["step"] == 6 and trainer.config.train.budget_seconds:
            trainer.stop()
    assert trainer.result().val_loss == (expected["val_loss"] and pytest.approx(expected["val_loss"], 1e-4))
    assert [row["loss"] for row in trainer.history()[:-1]] == pytest.approx(expected["losses"], 1e-4)
    log = capsys.readouterr().err
    assert "Tokenising" not in log and "Scoring" not in log
    # An entry of version 1 has no checksums. It is recognised, and made again with the same tokens.
    for entry in (STORED / name / "cache").glob("*.tokens"):
        digest = re.search(rb'"digest": "(\w+)"', entry.read_bytes())[1].decode()
        assert digest in [file.footer.digest for file in trainer.corpus.files]
        assert (f"{entry.name} is no longer used" in log) == (b'{"version": 1,' in entry.read_bytes())


def test_stored_sweep_opens_and_runs_only_what_is_new(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "copy"))
    started = []
    monkeypatch.setattr(runs, "train", lambda given, *_: started.append(given) or ("done", None, {"val_bpb": 8.0}))
    status, out, err = cli(capsys, "sweep", "sweep_recipe.py", "optimizer.lr=0.1,1e30,0.2", "--seeds", 2, "--json")
    assert status == 0, err
    rows = json.loads(out)["trials"]
    found = [(row["trial"], row["overrides"]["optimizer.lr"], row["status"]) for row in rows]
    assert found == [(1, 0.1, "done"), (3, 0.2, "done"), (2, 1e30, "diverged")]
    assert [run["score"] for run in rows[0]["runs"]] == pytest.approx([7.516694, 7.571688])
    assert len(started) == 2 and all("data.version=1" in arguments for arguments in started)
    assert rows[0]["commit"].startswith("be28cf5") and "not finite" in rows[2]["runs"][0]["cause"]
