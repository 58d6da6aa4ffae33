"""The versions of an export's `maxtrn_run.json`."""

import json
import shutil

import pytest

import maxtrn
from helpers import ROOT
from maxtrn.pretrained.opening import open_model
from maxtrn.pretrained.records import RUN_FILE, RunRecord, run_record


def test_a_stored_record_opens_and_a_later_version_is_refused(straight, tmp_path):
    export = maxtrn.convert(straight.directory.path, tmp_path / "export")
    assert json.loads((export / RUN_FILE).read_text())["version"] == 1

    shutil.copy(ROOT / "tests/stored/2-dpo/export" / RUN_FILE, export)
    stored = json.loads((export / RUN_FILE).read_text())
    reference = {"digest": "2f5be88230831491677716cbbf3387ca", "name": str(tmp_path / "base")}
    expected = RunRecord("dpo", {}, {}, reference)
    assert run_record(open_model(export)) == expected
    (export / RUN_FILE).write_text(json.dumps({key: stored[key] for key in stored if key != "version"}))
    assert run_record(open_model(export)) == expected

    for version, words in ((2, "has version 2, and this maxtrn reads up to 1. Upgrade"), ("1", "not as maxtrn writes")):
        (export / RUN_FILE).write_text(json.dumps(stored | {"version": version}))
        with pytest.raises(maxtrn.InputError, match=words):
            run_record(open_model(export))
