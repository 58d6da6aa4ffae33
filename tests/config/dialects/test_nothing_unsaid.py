"""A job that moves here is changed in no way that goes unsaid."""

import json
import re

import pytest
import yaml

from foreign_jobs import sample, samples
from helpers import cli, refused
from maxtrn.config.dialects import primus
from maxtrn.config.dialects.hydra import nemo, nxdt
from maxtrn.config.dialects.translation import translate
from maxtrn.pretrained.foreign.model_config import read_description

LLAMA, GPT, NEMO = "hf_llama3_8B_config", "nxdt/megatron_gpt_config", "nemo/megatron_llama_config"
PRIMUS, SAVING = "llama3.1_8B-BF16-pretrain", "exp_manager.checkpoint_callback_params"
# What a glob may stand for. Before you add to this, check in the tool's source that no such key can change learning.
_LOGGERS = r"\w+(logger|writer|timing|timer)_kwargs\.|nsys_profile\.|(timing_)?log_|\w*profiler?_|straggler_"
_TRACKERS = "tensorboard_|wandb_|mlflow_|one_logger_|app_tag_"
_LAUNCHERS = r"run\.|hydra\.|platform\.|env\.(NCCL|RCCL|HSA)_|inprocess_|ub_tp_comm_overlap_cfg\."
_NOT_TRAINING = r"checkpoint_callback_params\.|data\.(validation|test)_ds\."
_REFUSED = r"early_stopping_callback_params\.|peft\.(adapter|p|ia3|selective)_tuning\.|muon_|weight_deosc_"
_REFUSED += "|odc_|lb_mini_"
_OTHER_PROGRAMS = r"(bert|vision|swin|dino|retro|retriever|biencoder|ict|inference|rl|grpo|langrl)_|mock_dataset\."


def test_a_glob_covers_only_what_cannot_change_learning():
    harmless = "|".join([_LOGGERS, _TRACKERS, _LAUNCHERS, _NOT_TRAINING, _REFUSED, _OTHER_PROGRAMS])
    globs = [key for tool in (primus, nxdt, nemo) for rule in tool.RULES for key in rule.keys if "*" in key]
    assert [key for key in globs if not re.fullmatch(rf"(model\.|exp_manager\.)?({harmless})\*", key)] == []


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (PRIMUS, "novel_fusion use_turbo_novelty fp8_novelty novel_checkpoint_mode NOVELTY"),
        (NEMO, "model.novel_fusion model.peft.lora_tuning.use_dora model.data.train_ds.novelty model.grad_novelty"),
        (LLAMA, "model.fusions.novelty precision.novelty neuron_novelty model.optim.overlap_novelty"),
    ],
)
@pytest.mark.parametrize("value", ["true", "false"])
def test_an_unknown_key_is_refused_until_it_is_accepted(capsys, name, keys, value):
    words = [sample(name), *(f"{'+' * (name != PRIMUS)}{key}={value}" for key in keys.split())]
    message = refused(capsys, "migrate", *words)
    assert all(f"{key}={value.title()}: maxtrn does not know this key" in message for key in keys.split())
    assert cli(capsys, "migrate", *words, "--accept", ",".join(keys.split()))[0] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["use_checkpoint_opt_param_scheduler=true"],
        ["sft_dataset_split=test"],
        ["enable_odc_lb_mini=true"],
        ["no_load_optim=true", "load=/old", "finetune=false"],
    ],
    ids=str,
)
def test_megatrons_keys_that_change_learning_are_refused(capsys, words):
    assert f"--accept {words[0].partition('=')[0]}" in refused(capsys, "migrate", sample(PRIMUS), *words)


def test_a_variable_that_primus_would_export_is_not_passed_over(capsys, tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"{sample(PRIMUS).read_text()}\nenv: {{NCCL_DEBUG: 1, PRIMUS_X: 1}}\n")
    assert refused(capsys, "migrate", path).strip().endswith("--accept env.PRIMUS_X")


@pytest.mark.parametrize("name", [LLAMA, NEMO])
@pytest.mark.parametrize(
    ("overrides", "every"),
    [
        ("SAVING.train_time_interval=3600 SAVING.every_n_train_steps=0", 100),
        ("SAVING.train_time_interval=3600 SAVING.every_n_train_steps=null trainer.val_check_interval=400000", 100),
        ("SAVING.train_time_interval={_target_:datetime.timedelta,hours:1} SAVING.every_n_train_steps=0", 100),
        ("SAVING.train_time_interval=3600 SAVING.every_n_train_steps=7", 7),
        ("SAVING.every_n_epochs=1 SAVING.every_n_train_steps=0", 100),
        ("SAVING.every_n_train_steps=null trainer.val_check_interval=0.5", 100),
        ("SAVING.train_time_interval=null SAVING.every_n_train_steps=0", 0),
        ("SAVING.train_time_interval=3600 exp_manager.create_checkpoint_callback=false", 0),
    ],
)
def test_a_job_that_saved_by_the_clock_still_saves(name, overrides, every):
    words = [f"++{word.replace('SAVING', SAVING)}" for word in overrides.split()]
    translation = translate(sample(name), ["exp_manager.create_checkpoint_callback=true", *words])
    assert translation.settings["checkpoint.every"] == every
    assert any("saves by steps" in note for note in translation.notes) == bool(every)


def quoted(value):
    if isinstance(value, dict):
        return {key: quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [quoted(item) for item in value]
    return str(value) if isinstance(value, int | float) else value


@pytest.mark.slow
def test_every_sample_reads_the_same_with_its_numbers_and_switches_in_quotes(tmp_path):
    for path in samples():
        tree = yaml.safe_load(path.read_text())
        if "extends" not in tree:
            outcomes = []
            for content in (tree, quoted(tree)):
                (tmp_path / "job.yaml").write_text(yaml.safe_dump(content))
                translation = translate(tmp_path / "job.yaml")
                fates = [(entry.key, entry.fate) for entry in translation.entries]
                outcomes.append((translation.settings, translation.nodes, fates))
            assert outcomes[1] == outcomes[0], path


def test_a_quoted_size_still_names_the_published_model(tmp_path):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(quoted(yaml.safe_load(sample(LLAMA).read_text()))))
    assert translate(path).settings["model.name"] == "llama3_8b"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(GPT, ["~model.optim.sched", "~model.optim.lr", "trainer.limit_val_batches=0"]), (PRIMUS, ["lr_warmup_iters=0"])],
)
def test_a_recipe_spells_out_what_would_otherwise_be_chosen_for_it(capsys, tmp_path, name, overrides):
    keys = {"optimizer.lr", "optimizer.warmup_steps", "train.eval_every"}
    assert keys <= translate(sample(name), overrides).settings.keys()
    out = cli(capsys, "migrate", sample(name), *overrides, "--json", "--output", tmp_path / "r.py")[1]
    settings = json.loads(out)["settings"]
    assert keys <= settings.keys() and (settings["optimizer.warmup_steps"], settings["train.eval_every"]) == (0, 0)
    assert read_description(tmp_path / "r.py").guessed == ()  # So it can describe the job's checkpoint.


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        (GPT, [], set()),
        (GPT, ["model.hidden_size=64", "+model.num_kv_heads=2", "model.layers=2"], {"model.width", "model.kv_heads"}),
        (GPT, ["model.hidden_size=64", "--config.model.width=32", "~model.ffn_dropout"], set()),
        (NEMO, ["model.optim={lr:0.1}"], {"optimizer.lr"}),
        (PRIMUS, ["--num-layers", "3", "modules.pre_trainer.overrides.lr=1e-3"], {"model.layers", "optimizer.lr"}),
        (PRIMUS, ["--untie_embeddings_and_output_weights"], {"model.tie_embeddings"}),  # As the family has it anyway.
    ],
)
def test_a_translation_says_which_settings_the_tools_overrides_gave(name, overrides, expected):
    assert translate(sample(name), overrides).overridden == expected
