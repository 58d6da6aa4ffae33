"""`status.json`, by itself."""

import json

import pytest

from helpers import ROOT
from maxtrn.storage.files import FileError
from maxtrn.storage.status import RunStatus, read_status


def test_stored_runs_are_read_with_the_file_and_without():
    assert read_status(ROOT / "tests/stored/2/run") is None
    assert read_status(ROOT / "tests/stored/2-lora-held/run") == RunStatus("stopped", 3, "The program left its loop.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade maxtrn"),
        ({"step": None}, "not as"),
        ({"status": []}, "not as"),
        ({"cause": 1}, "not as"),
    ],
)
def test_a_file_that_is_not_ours_is_refused(change, words, tmp_path):
    (tmp_path / "status.json").write_text(json.dumps({"version": 1, "status": "failed", "step": 1, **change}))
    with pytest.raises(FileError, match=words):
        read_status(tmp_path)
