"""The versions of an export's `maxtrn_run.json`."""

import json
import shutil

import pytest

import maxtrn
from helpers import ROOT, assert_same, refused, tiny
from maxtrn.pretrained.opening import open_model
from maxtrn.pretrained.records import RUN_FILE, RunRecord, run_record


def test_a_stored_record_opens_and_a_later_version_is_refused(straight, tmp_path):
    export = maxtrn.convert(straight.directory.path, tmp_path / "export")
    assert json.loads((export / RUN_FILE).read_text())["version"] == 2

    shutil.copy(ROOT / "tests/stored/2-dpo/export" / RUN_FILE, export)
    stored = json.loads((export / RUN_FILE).read_text())
    reference = {"digest": "2f5be88230831491677716cbbf3387ca", "name": str(tmp_path / "base")}
    expected = RunRecord("dpo", {}, {}, reference)
    assert run_record(open_model(export)) == expected
    (export / RUN_FILE).write_text(json.dumps({key: stored[key] for key in stored if key != "version"}))
    assert run_record(open_model(export)) == expected

    for version, words in ((3, "has version 3, and this maxtrn reads up to 2. Upgrade"), ("1", "not as maxtrn writes")):
        (export / RUN_FILE).write_text(json.dumps(stored | {"version": version}))
        with pytest.raises(maxtrn.InputError, match=words):
            run_record(open_model(export))


def test_an_exported_adapter_takes_only_its_own_checkpoint_as_its_base(straight, tmp_path, capsys):
    sample = ROOT / "tests/stored/2-lora-held"
    run = shutil.copytree(sample / "run", tmp_path / "run")
    (held,) = (run / "origins").iterdir()
    expected = maxtrn.load(run).params
    adapter = maxtrn.convert(run, tmp_path / "adapter")
    assert run_record(open_model(adapter)).base == held.name
    shutil.copy(sample / "adapter" / RUN_FILE, adapter)

    own = shutil.copytree(held, tmp_path / "own")
    own_export = maxtrn.convert(own, tmp_path / "own export")
    unmarked = shutil.copytree(own_export, tmp_path / "unmarked", ignore=shutil.ignore_patterns(RUN_FILE))
    again = maxtrn.convert(adapter, tmp_path / "again", base=unmarked)
    shutil.rmtree(run)
    for base in (own, own_export, maxtrn.convert(own_export, tmp_path / "shards", shard_gb=1e-5), unmarked):
        assert_same(maxtrn.load(adapter, base=base).params, expected)

    other = straight.directory.path
    for model, base in ((adapter, other), (adapter, maxtrn.convert(other, tmp_path / "other")), (again, other)):
        message = refused(capsys, "convert", model, tmp_path / "merged", "--merge", "--base", base)
        assert "trained on other weights" in message and f"origins/{held.name}" in message
    assert not (tmp_path / "merged").exists()

    # An earlier release's export does not say what its base was.
    shutil.copy(ROOT / "tests/stored/2-dpo/export" / RUN_FILE, adapter)
    assert_same(maxtrn.load(adapter, base=own).params, expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_marked", [True, False])
def test_an_adapter_of_a_folder_takes_a_copy_of_it_and_no_other_run(is_marked, straight, corpus, tmp_path):
    folder = maxtrn.convert(straight.directory.path, tmp_path / "folder")
    copy = shutil.copytree(folder, tmp_path / "copy")
    if not is_marked:  # As a model from elsewhere is.
        (folder / RUN_FILE).unlink()
    overrides = tiny(corpus, tmp_path / "run", f"model.init_from={folder}", "lora.rank=2", "train.steps=2")
    maxtrn.Trainer(maxtrn.load_config("base", [*overrides, "data.holdout=0"])).fit()
    adapter = maxtrn.convert(tmp_path / "run", tmp_path / "adapter")
    expected = maxtrn.load(tmp_path / "run").params
    shutil.rmtree(folder)
    for base in (copy, straight.directory.path) if is_marked else (copy,):
        assert_same(maxtrn.load(adapter, base=base).params, expected)
    with pytest.raises(maxtrn.InputError, match="trained on other weights"):
        maxtrn.load(adapter, base=ROOT / "tests/stored/2/run")
