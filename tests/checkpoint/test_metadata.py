"""The one function that brings stored metadata up to date, on the frozen runs of `tests/stored/`."""

import copy
import json

import pytest

from helpers import ROOT
from maxtrn.checkpoint.metadata import Metadata, stored_lora_config, stored_model_config, upgrade
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError
from maxtrn.training.run.progress import Progress

NAMES = sorted(path.name for path in (ROOT / "tests/stored").iterdir())


def stored(name):
    return json.loads((ROOT / "tests/stored" / name / "run/checkpoints/3/metadata/metadata.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_frozen_run_gains_every_field_and_keeps_its_values(name):
    before = stored(name)
    untouched = copy.deepcopy(before)
    metadata = upgrade(before, name)
    assert before == untouched and upgrade(metadata, name) == metadata
    assert metadata.keys() >= Metadata.__annotations__.keys()
    assert {f"{section}.{key}" for section, values in metadata["config"].items() for key in values} == set(FIELDS)
    for section, values in before["config"].items():
        assert values.items() <= metadata["config"][section].items()
    assert before["progress"].items() <= metadata["progress"].items()
    assert Progress.from_stored(metadata["progress"]).to_stored() == metadata["progress"]
    assert stored_model_config(metadata).width == before["config"]["model"]["width"]
    assert bool(stored_lora_config(metadata).rank) == ("lora" in name)


def test_a_model_setting_from_a_later_release_is_refused_and_any_other_is_dropped():
    later = stored("2")
    later["config"]["train"]["novelty"] = 1
    assert "novelty" not in upgrade(later, "run")["config"]["train"]
    later["config"]["model"]["novelty"] = 1
    with pytest.raises(InputError, match=r"run has settings .*model\.novelty.* Upgrade maxtrn"):
        upgrade(later, "run")


def test_secrets_that_an_early_release_stored_are_hidden():
    early = stored("1")
    early["config"]["data"]["options"] = {"token": "hf_abcdefgh12345678", "split": "train"}
    options = upgrade(early, "run")["config"]["data"]["options"]
    assert options == {"token": "***", "split": "***"}


def test_a_users_own_metadata_is_not_taken_for_a_trainers():
    own = {"format_version": 2, "step": 1, "arrays": {}, "config": "mine"}
    assert upgrade(own, "run") == {**own, "id": None, "val_loss": None, "score": None}
