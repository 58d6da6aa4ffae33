"""A model on the Hub changes, and what was built on it keeps to its commit."""

import json
import shutil

import pytest

import maxtrn
from helpers import assert_same, cli, learning
from hub_server import hub  # noqa: F401
from maxtrn.pretrained.opening import open_model, reopen
from maxtrn.tokenizers.loading import read_tokenizer
from oracles import add_tokenizer, edit_config
from tuning import TEMPLATE, trainer

# ruff: noqa: F811


@pytest.fixture(scope="module")
def versions(straight, tmp_path_factory):
    """Two folders of one model. The second has other weights, another config and another tokenizer."""
    folder = tmp_path_factory.mktemp("versions")
    old = add_tokenizer(maxtrn.convert(straight.directory.path, folder / "old"), chat_template=TEMPLATE)
    new = add_tokenizer(shutil.copytree(old, folder / "new"), chat_template=f"!{TEMPLATE}", eos_token="<|bos|>")
    edit_config(new, rms_norm_eps=0.1)
    (new / "model.safetensors").write_bytes((old / "model.safetensors").read_bytes()[:-4] + bytes(4))
    return old, new


@pytest.mark.slow
@pytest.mark.parametrize("more", ["lora.rank=2", "train.objective=dpo", ""])
def test_a_run_resumes_at_its_commit(more, hub, versions, tmp_path):
    trainer(versions[0], tmp_path / "straight", more).fit()
    hub.push_model(versions[0])
    for metrics in trainer("us/tiny", tmp_path / "run", more).steps():
        if metrics["step"] == 2:
            break
    hub.push_model(versions[1])
    hub.restart("another machine")
    trainer("us/tiny", tmp_path / "run", more).fit()
    assert learning(tmp_path / "run") == learning(tmp_path / "straight")


def test_a_deferred_model_is_opened_at_a_revision_and_left_without_a_network(hub, versions, capsys, monkeypatch):
    job = "base", "model.init_from=us/tiny@v1", "run.defer_init=true"
    hub.push_model(versions[0], "v1")
    assert json.loads(cli(capsys, "config", "show", *job, "--json")[1])["model"]["width"] == 16
    hub.restart("laptop")
    monkeypatch.setattr("maxtrn.storage.hub._FIRST_CONTACT_SECONDS", 0)
    hub.fails = lambda request: "cut"
    for command in (["config", "show"], ["launch", "local", "--dry-run", "--", "train"]):
        status, _, err = cli(capsys, *command, *job)
        assert status == 0 and "model.init_from=us/tiny@v1" in err, err


def test_a_pin_opens_its_commit_and_an_older_pin_the_newest(hub, versions):
    commit = hub.push_model(versions[0])
    pin = open_model("us/tiny").pin()
    without_commit = pin | {"name": "us/tiny"}
    assert pin["name"] == f"us/tiny@{commit}" and reopen(without_commit, None, "the run").pin() == pin
    hub.push_model(versions[1])
    hub.restart("another machine")
    assert reopen(pin, None, "the run").settings == open_model(versions[0]).settings
    assert [read_tokenizer(name).eos for name in (pin["name"], "us/tiny")] == [257, 256]
    with pytest.raises(maxtrn.InputError, match="has changed"):
        reopen(without_commit, None, "the run")


@pytest.mark.slow
def test_an_adapter_and_its_export_keep_their_base_after_a_change_upstream(hub, versions, tmp_path):
    import peft

    commit = hub.push_model(versions[0])
    trainer("us/tiny", run := tmp_path / "run", "lora.rank=2").fit()
    expected = maxtrn.load(run, base=versions[0]).params
    hub.push_model(versions[1])
    hub.restart("another machine")
    adapter = maxtrn.convert(run, tmp_path / "adapter")
    theirs = peft.PeftConfig.from_pretrained(adapter)
    assert (theirs.base_model_name_or_path, theirs.revision) == ("us/tiny", commit)
    for model in (run, adapter):
        assert_same(maxtrn.load(model).params, expected)
    # As in Transformers, a revision means nothing for a folder.
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(versions[0])}))
    assert_same(maxtrn.load(adapter).params, expected)
