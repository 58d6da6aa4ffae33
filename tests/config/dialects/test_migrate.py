"""Other tools' configs: what they translate to, and what is refused."""

import json
import math
import shutil
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import maxtrn
from foreign_jobs import sample, samples, shrunk
from helpers import ROOT, cli, learning, python, refused, sample_path
from maxtrn import redaction
from maxtrn.config.dialects import report
from maxtrn.config.loading import load_foreign
from maxtrn.optim.schedules import make_schedule
from maxtrn.planning.workload import Subject
from maxtrn.pretrained.resolving import resolve

LLAMA, GPT, PRIMUS = "hf_llama3_8B_config", "nxdt/megatron_gpt_config", "llama3.1_8B-BF16-pretrain"
NEMO, NO_START = "nemo/megatron_llama_config", "--config.model.init_from=None"


def translated(name, *overrides):
    return resolve(load_foreign(sample(name), [*map(str, overrides)])[1])


def dotted(tree, prefix=""):
    for key, value in tree.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def test_every_sample_has_each_key_accounted_for_and_a_recipe_that_equals_it(capsys, tmp_path):
    assert len(samples()) == 30
    for number, path in enumerate(samples()):
        recipe = tmp_path / f"{number}.py"
        status, out, err = cli(capsys, "migrate", path, NO_START, "--output", recipe, "--json")
        assert status == 0, err
        told = {entry["key"]: entry for entry in json.loads(out)["keys"]}
        written = {
            key.split("_trainer.")[-1].removeprefix("overrides.") for key in dotted(yaml.safe_load(path.read_text()))
        }
        assert written - {"extends"} <= told.keys()
        assert all(entry["detail"] and "does not know" not in entry["detail"] for entry in told.values())
        assert resolve(maxtrn.load_config(recipe)) == translated(path.as_posix().removesuffix(".yaml"), NO_START)
        assert len(recipe.read_text().splitlines()) < 90


@pytest.mark.parametrize(
    ("name", "config_json", "parameters"),
    [
        (LLAMA, "8B_config_llama3", 8_030_261_248),
        ("hf_llama3_70B_CP_config", "70B_config_llama3/config.json", 70_553_706_496),
        ("hf_llama3.1_405B_trn1_config", None, 405_853_388_800),
        ("hf_mixtral_8x7b_config", None, 46_702_792_704),
        ("megatron_llama_70b_config", None, 68_976_648_192),
        # Llama 3.1 8B, with the 131,072 rows of Primus's null tokenizer in its two tables.
        (PRIMUS, None, 8_030_261_248 + 2 * 4096 * (131_072 - 128_256)),
    ],
)
def test_the_model_has_its_published_count_of_parameters(name, config_json, parameters):
    words = [f"model.model_config={sample_path('nxdt/hf_configs') / config_json}"] if config_json else []
    assert Subject(translated(name, *words)).model.parameter_count == parameters


def test_plan_takes_the_jobs_own_count_of_nodes_and_needs_none_of_its_files(capsys):
    command = ["plan", "--json", sample("hf_llama3_70B_config"), "--hardware", "trn1.32xlarge"]
    facts = json.loads(cli(capsys, *command)[1])
    assert not facts["fits"] and json.loads(cli(capsys, *command, *facts["overrides_to_fit"])[1])["fits"]
    assert (facts["nodes"], facts["mesh"]["tensor"], facts["mesh"]["stage"], facts["mesh"]["data"]) == (16, 32, 8, 2)
    status, out, _ = cli(capsys, "config", "show", sample("hf_llama3_8B_SFT_config"))
    assert status == 0 and 'model.init_from = "/home/ubuntu/pretrained_ckpt/"' in out


def test_training_does_need_the_checkpoint(capsys, tmp_path):
    path = sample("hf_llama3_8B_SFT_config")
    missing = f"exp_manager.resume_from_checkpoint={tmp_path / 'gone'}"
    assert "gone" in refused(capsys, "train", path, *shrunk(path, tmp_path), missing, "mesh.cpu_devices=2")


def test_objectives_and_adapters():
    dpo, orpo, lora = (translated(f"hf_llama3_8B_{name}_config") for name in ("DPO", "ORPO", "SFT_lora"))
    assert (dpo.train.objective, dpo.train.options["beta"], dpo.train.reference) == ("dpo", 0.01, "precomputed")
    assert (dpo.data.seq_len, dpo.data.pack, dpo.train.continue_job) == (8192, False, False)
    assert orpo.train.options == {"beta": 0.1, "definition": "nxd"}
    assert (lora.lora.rank, lora.lora.alpha, lora.lora.targets, lora.data.max_examples) == (16, 32, ("qkv_proj",), 2250)
    assert translated("megatron_llama2_7B_SFT_config").train.objective == "sft"
    # It extends another experiment, and has its own keys outside `overrides`.
    child = translated("llama3_8B-BF16-lora-sft", NO_START)
    assert (child.optimizer.lr, child.lora.dropout, child.data.batch_size, child.data.seq_len) == (
        2e-4,
        0.05,
        256,
        2048,
    )


@pytest.mark.parametrize(
    ("name", "overrides", "prompt"),
    [
        ("llama3_8B-BF16-sft", ["sft_dataset_name=DATA", NO_START], "### Input:\n2 and 3\n\n### Response:\n"),
        (
            "nemo/megatron_llama_config",
            [
                *("model.data.fine_tuning=True", "model.data.train_ds.file_names=[DATA]"),
                r"model.data.train_ds.prompt_template='{{%{instruction}: {input}\n{output}'",
            ],
            "{{%Add: 2 and 3\n",
        ),
        (
            "nemo/megatron_llama_config",
            [
                *("model.data.fine_tuning=True", "model.data.train_ds.file_names=[DATA]"),
                *("model.data.train_ds.prompt_template=null", "+model.data.train_ds.context_key=instruction"),
                "+model.data.train_ds.separate_prompt_and_response_with_newline=True",
            ],
            "Add\n",
        ),
    ],
)
def test_a_prompt_is_written_as_the_tool_writes_it(capsys, tmp_path, name, overrides, prompt):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"instruction": "Add", "input": "2 and 3", "output": "5"}))
    words = [override.replace("DATA", str(path)) for override in overrides]
    status, out, err = cli(capsys, "prepare", sample(name), *words, "data.tokenizer=bytes", "--show", 1)
    assert status == 0, err
    assert f"{prompt}5" in json.loads(out)["text"] and json.loads(out)["supervised"][0].startswith("5")


def test_paths_of_another_machine_and_a_long_blend_translate():
    blend = " ".join(f"1 part_{n}" for n in range(500))
    words = ["mock_data=false", f"data_path={blend}", "tokenizer_model=~nobody_here/llama3", f"workspace={'x' * 300}"]
    config = translated(PRIMUS, *words)
    assert (len(config.data.train), config.model.vocab_size) == (500, 128_256)


def test_a_vocab_file_gives_the_vocabularys_size(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({str(n): n for n in range(300)}))
    assert translated(GPT, f"data.tokenizer.vocab_file={tmp_path / 'vocab.json'}").model.vocab_size == 300


def test_hydras_overrides_come_before_interpolation_and_ours_after_translation(capsys, monkeypatch):
    monkeypatch.setenv("LAYERS", "6")
    path = sample(GPT)
    status, out, err = cli(
        capsys,
        *("config", "show", "--config-path", path.parent, f"--config-name={path.stem}", "--json"),
        *("--config.data.micro_batch_size", 4, "data.micro_batch_size=2", "distributed_strategy.zero1=False"),
        *("model.encoder_seq_length=64", "model.num_layers=${oc.env:LAYERS}", "+model.num_kv_heads=8"),
        *(
            "data.global_batch_size=${multiply:${model.encoder_seq_length},2}",
            "~model.ffn_dropout",
            "optimizer.lr=3e-5",
        ),
        *("data.data_prefix=[.3,/a/books,.7,/a/${name}]", "--noconfig.train.tensorboard"),
    )
    assert status == 0, err
    data, model, shown = json.loads(out)["data"], json.loads(out)["model"], json.loads(out)
    assert (data["micro_batch_size"], data["seq_len"], data["batch_size"], data["split"]) == (4, 64, 128, "980,10,10")
    assert data["train"] == [["/a/books", 0.3], ["/a/megatron_gpt", 0.7]] and data["attend_across_documents"]
    assert (model["layers"], model["kv_heads"], model["max_positions"], model["mlp_dropout"]) == (6, 8, 64, 0)
    assert (shown["optimizer"]["lr"], shown["mesh"]["zero1"], shown["train"]["tensorboard"]) == (3e-5, False, False)


def test_hydras_escapes_are_read_as_in_the_tools_own_scripts():
    words = [r"model.resume_from_checkpoint=/efs/gpt--step\=5\ b.ckpt", r"model.data.data_prefix=[1.0,/lang\=en/a]"]
    config = load_foreign(sample(NEMO), words)[1]
    assert (config.model.init_from, config.data.train) == ("/efs/gpt--step=5 b.ckpt", "/lang=en/a")


def test_a_file_of_nemos_launcher_refers_to_itself_by_its_stage():
    words = ["+run.results_dir=${base_results_dir}/a", "exp_manager.explicit_log_dir=${training.run.results_dir}/b"]
    words += ["+base_results_dir=/r", "model.optim.name=mcore_distributed_optim", "model.wrap_with_zero=False"]
    config = translated(NEMO, *words, "+model.scale_positional_embedding=true", "trainer.max_epochs=9999")
    assert (config.run.dir, config.mesh.zero1, config.train.epochs) == ("/r/a/b", True, None)
    assert (config.model.rope_scaling["rope_type"], config.model.rope_scaling["factor"]) == ("llama3", 8)
    assert translated(NEMO, "+model.fsdp=true", "+model.fsdp_sharding_strategy=full").mesh.fsdp == -1


def test_a_file_that_leaves_its_shape_to_an_archive_takes_it_from_another_model(capsys):
    words = [sample(NEMO), "~model.hidden_size", "+model.restore_from_path=???", "model.hidden_dropout=0.25"]
    assert "--config.model.init_from=FOLDER" in refused(capsys, "migrate", *words)
    model = load_foreign(words[0], [*words[1:], "--config.model.init_from=/hf"])[1].model
    assert (model.init_from, model.dropout, model.layers) == ("/hf", 0.25, None)


def test_a_repeated_key_is_refused_as_hydra_refuses_it(capsys, tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"trainer:\n  max_steps: 5\n{sample(NEMO).read_text()}")
    assert "'trainer' twice, on lines 1 and" in refused(capsys, "migrate", path)


def test_a_bucket_is_not_taken_for_a_local_folder():
    assert load_foreign(sample(LLAMA), ["exp_manager.explicit_log_dir=s3://a/b"])[1].run.dir == "s3://a/b"
    assert load_foreign(sample(PRIMUS), ["workspace=s3://a"])[1].run.dir.startswith("s3://a/")


def test_a_dropout_of_0_is_kept_beside_a_checkpoint_that_may_have_another():
    model = load_foreign(sample(PRIMUS), ["load=/ckpt"])[1].model
    assert (model.dropout, model.attention_dropout) == (0, 0)


def test_ids_need_no_tokenizer(capsys, tmp_path):
    ids = sample_path("megatron/indexed") / "uint16_text_document"
    (folder := tmp_path / "llama3").mkdir()
    (folder / "tokenizer.model").touch()
    words = ["prepare", sample(PRIMUS), "mock_data=false", f"train_data_path={ids}", "seq_length=8"]
    advice = ["--config.data.tokenizer=bytes", "model.vocab_size=128256"]
    assert " ".join(advice) in cli(capsys, "migrate", *words[1:])[1]
    for more in ([f"tokenizer_model={folder}"], [f"tokenizer_model={folder / 'gone'}"], advice):
        status, out, err = cli(capsys, *words, *more)
        assert status == 0 and "3,253 tokens" in out + err, err


def test_megatrons_flags_and_the_environment(capsys, monkeypatch):
    flags = ["--micro_batch_size", 4, "--global-batch-size=256", "--recompute_num_layers", 40, "train_iters=7"]
    out = cli(capsys, "config", "show", "--config", sample("llama3.3_70B-BF16-pretrain"), *flags, "--json")[1]
    data, train, mesh = (json.loads(out)[name] for name in ("data", "train", "mesh"))
    assert (data["micro_batch_size"], data["batch_size"], data["train"], mesh["fsdp"]) == (4, 256, "synthetic", -1)
    assert (train["remat"], train["remat_layers"], train["steps"], train["log_format"]) == ("full", 40, 7, "megatron")
    monkeypatch.setenv("PRIMUS_SEQ_LENGTH", "512")
    monkeypatch.setenv("PRIMUS_TEAM", "us")
    blend = ["--train_data_path", "0.25", "a", "0.75", "b"]
    assert translated("qwen2.5_7B-BF16-pretrain", *blend).data.train == "synthetic"
    real = translated("qwen2.5_7B-BF16-pretrain", *blend, "--mock_data", "false", "--add_qkv_bias")
    assert (real.data.train, real.data.seq_len, real.model.name) == ((("a", 0.25), ("b", 0.75)), 512, "qwen2")
    assert real.run.dir == "output/us/root/qwen2.5_7B-pretrain"


def test_our_table_of_presets_gives_what_a_checkout_does(tmp_path):
    experiments = [path for path in samples() if "primus" in path.parts]
    for path in experiments:
        shutil.copytree(path.parent, tmp_path / path.parent.name, dirs_exist_ok=True)
        apart, beside = (
            load_foreign(tmp_path / path.parent.name / path.name, [NO_START]),
            load_foreign(path, [NO_START]),
        )
        assert len(apart[0].inherited) < 60 < len(beside[0].inherited) and resolve(apart[1]) == resolve(beside[1])
    checkout = shutil.copytree(sample_path("primus/primus"), tmp_path / "mine/primus")
    (checkout / "configs/models/megatron/deep.yaml").write_text("extends: llama3_8B.yaml\nnum_layers: 48\n")
    copy = tmp_path / "MI300X" / f"{PRIMUS}.yaml"
    assert maxtrn.load_config(copy, ["--primus", str(checkout.parent), "--model", "deep.yaml"]).model.layers == 48
    with pytest.raises(maxtrn.InputError, match=r"preset deep.*--primus FOLDER"):
        maxtrn.load_config(copy, ["--model", "deep.yaml"])


def nemo_cosine(taken, peak, floor, warmup, steps, constant=0):
    if taken <= warmup:
        return peak * (taken + 1) / (warmup + 1)
    if taken > steps - constant:
        return floor
    return floor + (peak - floor) * (1 + math.cos(math.pi * (taken - warmup) / (steps - constant - warmup))) / 2


def megatron(taken, peak, floor, warmup, end, left):
    if taken <= warmup:
        return peak * taken / warmup
    return floor if taken > end else floor + (peak - floor) * left((taken - warmup) / (end - warmup))


_SHORT = ["--train_iters", 60, "--lr_warmup_iters", 10, "--lr_decay_iters", 50, "--min_lr", 1e-6, "--lr_decay_style"]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        (LLAMA, [], lambda n: 1.5e-4 * (n / 100 if n < 100 else (10_000 - n) / 9900)),
        ("hf_mixtral_8x7b_config", [], lambda n: nemo_cosine(n, 3e-4, 3e-5, 4000, 22_500)),
        (GPT, [], lambda n: 1.5e-4 * (n + 1) / 751 if n <= 750 else 1e-5),
        ("nemo/megatron_llama_config", [], lambda n: nemo_cosine(n, 2e-4, 2e-5, 500, 100_000, 50_000)),
        (
            GPT,
            ["model.optim.sched.name=InverseSquareRootAnnealing"],
            lambda n: 1.5e-4 * min((n + 1) / 751, (751 / (n + 1)) ** 0.5),
        ),
        (
            GPT,
            ["model.optim.sched.name=SquareAnnealing"],
            lambda n: 1.5e-4 * (n + 1) / 751 if n <= 750 else max(1e-5, 1.5e-4 * ((20_000 - n) / 19_250) ** 2),
        ),
        (
            GPT,
            ["model.optim.sched.name=SquareRootAnnealing"],
            lambda n: 1.5e-4 * (n + 1) / 751 if n <= 750 else max(1e-5, 1.5e-4 * (1 - n / 20_000) ** 0.5),
        ),
        (PRIMUS, [], lambda n: megatron(n, 1e-5, 0, 2, 50, lambda x: (1 + math.cos(math.pi * x)) / 2)),
        (PRIMUS, [*_SHORT, "linear"], lambda n: megatron(n, 1e-5, 1e-6, 10, 50, lambda x: 1 - x)),
        (PRIMUS, [*_SHORT, "constant"], lambda n: 1e-5 * min(1, n / 10)),
        (
            PRIMUS,
            [*_SHORT, "inverse-square-root"],
            lambda n: 1e-5 * n / 10 if n <= 10 else 1e-6 if n > 50 else 1e-5 * (10 / n) ** 0.5,
        ),
        (
            PRIMUS,
            [*_SHORT, "WSD", "--lr_wsd_decay_iters", 20],
            lambda n: megatron(n, 1e-5, 1e-6, 10, 50, lambda x: min(1, 2 * 0.5 ** (2 * x - 1) - 1)),
        ),
    ],
)
def test_the_rate_is_the_tools_at_every_step(name, overrides, expected):
    config = translated(name, *overrides)
    rate = make_schedule(config.optimizer, config.steps)
    assert all(math.isclose(rate(n + 1), expected(n), rel_tol=1e-9, abs_tol=1e-18) for n in range(config.steps))


def test_what_would_change_learning_must_be_accepted(capsys, tmp_path):
    command = [
        "migrate",
        sample(GPT),
        "model.transformer_block_type=post_ln",
        "+model.novel=3",
        "--output",
        tmp_path / "r.py",
    ]
    message = refused(capsys, *command)
    assert "--accept model.transformer_block_type,model.novel" in message and not (tmp_path / "r.py").exists()
    assert "transformer_block_type" not in refused(capsys, *command, "--accept", "model.transformer_block_type")
    assert "accepted" in cli(capsys, *command, "--accept", "all")[1]
    assert "# - Accepted, and left out: model.novel=3" in (tmp_path / "r.py").read_text()
    assert "File exists" in refused(capsys, *command, "--accept=all")
    real = ["--mock_data", "false", "--data_path", "x"]
    assert "moe_router_force_load_balancing" in refused(capsys, "migrate", sample("v0.1-BF16-pretrain"), *real)


def test_the_account_says_which_is_followed_where_the_tool_departed_from_its_file(capsys):
    assert "decayed hf models by 0.01" in cli(capsys, "migrate", sample("hf_llama3_70B_config"))[1]
    assert translated("hf_llama3_70B_config").optimizer.weight_decay == 0.1
    assert "min_lr straight after warm-up" in cli(capsys, "migrate", sample(GPT))[1]


def test_a_job_under_way_goes_on_from_its_newest_whole_checkpoint_in_a_folder_of_its_own(tmp_path):
    for step, marks in ((9, ["checkpoint", "done"]), (10, ["checkpoint", "done"]), (20, ["checkpoint"])):
        (folder := tmp_path / f"checkpoints/job--step={step}-consumed_samples=8.0.ckpt").mkdir(parents=True)
        for mark in marks:
            (folder / mark).touch()
    config = load_foreign(sample(LLAMA), [f"exp_manager.explicit_log_dir={tmp_path}"])[1]
    assert "step=10-" in config.model.init_from and config.train.continue_job
    assert config.run.dir == str(tmp_path / "maxtrn")
    for mark in list(tmp_path.glob("checkpoints/*/done")):
        mark.unlink()
    translation, config = load_foreign(sample(LLAMA), [f"exp_manager.explicit_log_dir={tmp_path}"])
    assert config.model.init_from is None and any("none is taken up" in note for note in translation.notes)
    for finetune in (False, True):
        config = load_foreign(sample(PRIMUS), ["--load", "/old", f"--finetune={finetune}"])[1]
        assert (config.model.init_from, config.train.continue_job) == ("/old", not finetune)


def test_users_text_stays_text_in_a_recipe(capsys, tmp_path):
    odd = 'a"""\\N{x}\nraise SystemExit(3) #\u2028'
    path = shutil.copy(sample(LLAMA), tmp_path / 'it\'s """ \\x.yaml')
    words = [f"data.train_dir={odd}", f"+{odd}={odd}", "--accept=all"]
    assert cli(capsys, "migrate", path, *words, "--output", tmp_path / "r.py")[0] == 0
    assert maxtrn.load_config(tmp_path / "r.py").data.train == odd


def test_a_file_as_windows_saves_it_and_one_that_builds_on_another(tmp_path):
    text = sample(LLAMA).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "job.YML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert resolve(maxtrn.load_config(tmp_path / "job.YML")) == translated(LLAMA)
    (tmp_path / "base.yaml").write_text(text)
    (tmp_path / "child.yaml").write_text("defaults: [base, _self_]\ntrainer: {max_steps: 12}\n")
    assert resolve(maxtrn.load_config(tmp_path / "child.yaml")) == translated(LLAMA, "trainer.max_steps=12")


_NXDT = "model_source: hf\n"
BAD_FILES = {
    "in a cycle: job.yaml -> other.yaml -> job.yaml": "extends: other.yaml",
    "node expansion exceeds": "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "recursive aliases": "a: &a [*a]",
    "nested over": "a: " + "[" * 99 + "]" * 99,
    "expands too far": _NXDT + "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{.a{n}}}\n" for n in range(30)),
    "refer to each other": _NXDT + "a: ${b}\nb: ${a}",
    "malformed interpolation": _NXDT + "a: ${b",
    "seed cannot be worked out": _NXDT + "seed: ${nowhere}",
    "seed is ???": _NXDT + "seed: ???",
    "seed must be a whole number": _NXDT + "seed: [1]",
    "line 2 is not valid YAML": "a: 1\n\tb: 2",
    "not valid YAML": "a: !!python/object/apply:os.getcwd []",
    "is empty": "",
    "is over 0.25 MiB": "#" * 300_000,
    "not a config of NxD Training": "apiVersion: v1",
    "environment variable NO_SUCH_NAME": "work_group: ${NO_SUCH_NAME}",
    "which job.yaml extends, does not exist": "extends: [gone.yaml]",
    "only megatron translates": "modules: {pre_trainer: {framework: torchtitan}}",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_quickly(capsys, tmp_path, cause):
    (tmp_path / "job.yaml").write_text(BAD_FILES[cause])
    (tmp_path / "other.yaml").write_text("extends: [job.yaml]")
    started = time.process_time()
    assert cause in refused(capsys, "config", "show", tmp_path / "job.yaml")
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("name", "overrides", "advice"),
    [
        (LLAMA, ["trainer.max_stepz=3"], "Did you mean trainer.max_steps?"),
        (LLAMA, ["--hardwar", "x"], "no option --hardwar"),
        (LLAMA, ["model.model_config=/no/such.json"], "model.model_config=FILE"),
        (GPT, ["data.data_prefix=[0.5,a,b]"], "a weight before each prefix"),
        (GPT, ["model.hidden_dropout=2"], "It comes from model.hidden_dropout"),
        (PRIMUS, ["--micro_batch_sise", "4"], "Did you mean micro_batch_size?"),
        (PRIMUS, ["--tensor_model_parallel_sise", "4"], "Did you mean tensor_model_parallel_size?"),
        (PRIMUS, ["--log_intervall", "4"], "did you mean log_interval?"),
        (PRIMUS, ["checkpoint.evry=3"], "Did you mean checkpoint.every?"),
        (PRIMUS, ["--mock_data", "false"], "--train_data_path"),
    ],
)
def test_a_bad_override_is_refused(capsys, name, overrides, advice):
    assert advice in refused(capsys, "config", "show", sample(name), *overrides)


JUNK = ["null", "-1", "0", "2.5", "1e400", "true", "word", "''", "[]", "[1,[2]]", "{a:1}", "???", "${seed}", "9" * 30]


@pytest.mark.parametrize("name", ["megatron_mixtral_8x7b_config", "hf_llama3_8B_DPO_config", "llama3_8B-BF16-sft"])
@settings(max_examples=10)
@given(data=st.data())
def test_any_value_of_any_key_translates_or_is_refused(name, data):
    keys = [entry.key for entry in load_foreign(sample(name), [])[0].entries if entry.fate == "carried over"]
    override = f"{data.draw(st.sampled_from(keys))}={data.draw(st.sampled_from(JUNK))}"
    try:
        assert translated(name, override, NO_START).data.batch_size > 0
    except maxtrn.InputError as error:
        assert len(str(error)) < 1000


def test_translation_loads_no_jax():
    code = "import sys; from maxtrn.cli.main import main; [main(['migrate', p]) for p in sys.argv[1:]]"
    paths = [sample(name) for name in ("hf_llama3_8B_DPO_config", "llama3_8B-BF16-sft", "nemo/megatron_gpt_config")]
    assert python("-c", f"{code}; assert 'jax' not in sys.modules", *paths, cwd=ROOT).stdout.count("Carried over") == 3


def test_the_key_tables_are_current():
    assert (ROOT / "docs/migrating.md").read_text().endswith(f"{report.TABLES}\n{report.key_tables()}"), "make docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objective", "axes"),
    [
        ("hf_llama3_70B_CP_config", "lm", {"tensor", "stage", "context"}),
        ("hf_llama3_8B_DPO_config", "dpo", {"tensor", "data"}),
        (GPT, "lm", {"tensor", "data"}),
        ("mixtral_8x7B_v0.1-BF16-pretrain", "lm", {"expert", "data"}),
        ("llama3_8B-BF16-lora-sft", "sft", {"data"}),
    ],
)
def test_a_shrunk_sample_trains(tmp_path, name, objective, axes):
    trainer = maxtrn.Trainer(maxtrn.load_config(sample(name), shrunk(sample(name), tmp_path)))
    trainer.fit()
    losses = [row["loss"] for row in learning(tmp_path / "run") if "loss" in row]
    assert trainer.config.train.objective == objective
    assert {axis for axis, size in trainer.layout.mesh.shape.items() if size > 1} == axes
    # Where a model starts: indifferent between a pair's texts, or among all its tokens.
    start = math.log(2 if objective == "dpo" else trainer.config.model.vocab_size)
    assert len(losses) == 3 and losses == pytest.approx([start] * 3, rel=0.12)


def test_a_hyperpod_recipe_gives_the_settings_of_its_plain_job(tmp_path):
    job = yaml.safe_load(sample(LLAMA).read_text())
    saving = job["exp_manager"]["checkpoint_callback_params"]
    saving["every_n_train_steps"] = 0
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    expected = maxtrn.load_config(tmp_path / "job.yaml")
    saving["every_n_train_steps"] = -1
    job["run"] = {"name": "job", "results_dir": "${base_results_dir}/${.name}", "time_limit": "0-02:00:00"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert maxtrn.load_config(tmp_path / "job.yaml").to_dict() == expected.to_dict()


@pytest.mark.parametrize("value", ["MARKkey002", "Zq7"])
def test_the_value_of_a_secret_variable_is_hidden_however_short(value, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    monkeypatch.setenv("MY_API_KEY", value)
    hydra, primus = tmp_path / "hydra.yaml", tmp_path / "primus.yaml"
    hydra.write_text(sample(LLAMA).read_text() + "\nmything: ${oc.env:MY_API_KEY}\n")
    tree = yaml.safe_load(sample(PRIMUS).read_text())
    tree["modules"]["pre_trainer"]["overrides"]["mything"] = "${MY_API_KEY}"
    primus.write_text(yaml.safe_dump(tree))
    for path in (hydra, primus):
        redaction._remembered.clear()
        recipe = path.with_suffix(".py")
        status, out, err = cli(capsys, "migrate", path, NO_START, "--accept=all", "--output", recipe)
        assert status == 0 and "mything=***" in out and value not in out + err + recipe.read_text()

    redaction._remembered.clear()
    carried = "migrate", sample(LLAMA), NO_START, "data.train_dir=/data/${oc.env:MY_API_KEY}"
    status, out, err = cli(capsys, *carried, "--json")
    assert status == 0 and value not in out + err and json.loads(out)["settings"]["data.train"] == "***"
    assert "data.train holds a secret" in refused(capsys, *carried, "--output", tmp_path / "other.py")
