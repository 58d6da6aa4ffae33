"""What `model.init_from` says when a recipe's adapters do not suit its model."""

import pytest

import maxtrn
import tuning
from helpers import cli
from oracles import add_tokenizer, oracle


def test_a_recipe_is_told_that_an_adapter_brings_its_own_alpha(tmp_path, capsys):
    import peft

    model = tuning.chat_model(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5)).save_pretrained(tmp_path / "adapter")
    start = ("config", "show", "base", f"model.init_from={tmp_path}/adapter", f"lora.base={tmp_path}/base")
    assert "trained further" not in cli(capsys, *start, "lora.alpha=5")[2]
    assert "trained further" in cli(capsys, *start, "lora.alpha=64")[2]


def test_adapters_are_refused_on_a_model_with_no_head(tmp_path):
    oracle("llama2", tmp_path / "bare", kind="LlamaModel")
    add_tokenizer(tmp_path / "bare")
    with pytest.raises(maxtrn.InputError, match="would leave random"):
        tuning.trainer(tmp_path / "bare", tmp_path / "run", "lora.rank=2")
