"""Every count and size has a stated limit, and is refused at once past it."""

import argparse
import gzip
import importlib
import json
import os

import pytest

import maxtrn
from helpers import ROOT, python, refused, tiny
from maxtrn.config import reference
from maxtrn.config.checking import check_section
from maxtrn.config.fields import check_value, kind_of, rules_of
from maxtrn.config.loading import packaged_recipes
from maxtrn.config.model.catalog import PRESETS
from maxtrn.config.presets import Shape
from maxtrn.config.schema import FIELDS
from maxtrn.hardware import host
from maxtrn.tokenizers.tokenizer import ByteTokenizer

# These are rates and factors. None decides how much memory or time a run takes.
NOT_SIZES = {
    *(f"model.{name}" for name in "rope_theta norm_eps logit_cap init_std balance_weight router_z_weight".split()),
    *(f"optimizer.{name}" for name in "lr embedding_lr_scale head_lr_scale vector_lr_scale".split()),
    *("model.window_rope_theta", "optimizer.weight_decay", "optimizer.eps", "optimizer.clip_norm", "lora.alpha"),
}
SIZES = [key for key, field in FIELDS.items() if kind_of(field)[0] in (int, float) and key not in NOT_SIZES]
COMMANDS = {
    "prepare": ["prepare", "base"],
    "plan": ["plan", "base", "--hardware", "h100"],
    "check": ["check", "base", "--hardware", "h100"],
    "evaluate": ["eval", "model", "--data", "data.txt"],
    "generate": ["generate", "model", "--prompt", "a"],
}
HUGE = 10**20


def huge_flags():
    """A command for each flag that parses its value, with a huge one."""
    for module, command in COMMANDS.items():
        parser = argparse.ArgumentParser()
        importlib.import_module(f"maxtrn.cli.{module}").add_arguments(parser)
        for action in parser._actions:
            if action.type not in (None, str.lower):
                yield [*command, action.option_strings[0], f"0/{HUGE}" if action.metavar == "I/N" else str(HUGE)]


def test_every_count_and_size_in_the_schema_has_a_limit_that_the_reference_states():
    rows = {line.split("`")[1]: line for line in reference.render().splitlines() if line.startswith("| `")}
    for key in SIZES:
        rules = rules_of(FIELDS[key])
        assert rules.most or rules.below, f"Give {key} a limit, with most=."
        is_whole = kind_of(FIELDS[key])[0] is int
        with pytest.raises(maxtrn.InputError, match=f"{key} must be (at most|below) {rules.most or rules.below:,},"):
            check_value(key, FIELDS[key], rules.below or rules.most + 1)
        if is_whole or rules.most:
            most = rules.most or rules.below - 1
            assert check_value(key, FIELDS[key], most) == most and f" {most:,} |" in rows[key]


def test_every_numeric_flag_has_a_limit(capsys):
    commands = list(huge_flags())
    assert len(commands) >= 13
    for command in commands:
        message = refused(capsys, *command)
        assert command[-2] in message and ("at most" in message or "the limit" in message)


def test_the_presets_the_recipes_and_the_stored_runs_are_within_the_limits():
    for name in PRESETS:
        Shape.of({"name": name})
    for name in packaged_recipes():
        maxtrn.load_config(name)
    for path in (ROOT / "tests/stored").glob("*/run/config.json"):
        for section, values in json.loads(path.read_text()).items():
            check_section(section, {name: value for name, value in values.items() if f"{section}.{name}" in SIZES})


PRODUCTS = {
    "data.batch_size=1000000 data.seq_len=1000000": "8,589,934,592",
    "model.layers=4000 model.width=131072": "100,000,000,000,000",
    "model.layers=1000 model.width=8192 model.experts=16000": "100,000,000,000,000",
    "mesh.data=720720 mesh.fsdp=720720 mesh.tensor=720720": "1,048,576",
    "mesh.on_gpus.data=720720 mesh.on_gpus.fsdp=720720": "1,048,576",
}


@pytest.mark.parametrize("overrides", PRODUCTS)
def test_products_have_limits(overrides):
    with pytest.raises(maxtrn.InputError, match=f"the limit is {PRODUCTS[overrides]}"):
        maxtrn.load_config("base", overrides.split())


def test_a_shape_from_another_tools_file_has_the_same_limits():
    with pytest.raises(maxtrn.InputError, match=r"model\.layers must be at most 4,096"):
        Shape.of({"layers": 10**9})


def test_batches_that_this_machine_cannot_hold_are_refused_before_any_is_built(config, monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 2**30)
    with pytest.raises(maxtrn.InputError, match=r"this machine's memory, 1\.0 GiB.*data\.prefetch"):
        maxtrn.Trainer(config("data.batch_size=2048", "data.micro_batch_size=8", "data.prefetch=4096"))


CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from maxtrn.cli.main import main
for command in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as err:
        print(json.dumps([main(command), err.getvalue()]))
"""


def assert_refused_under_the_cap(commands):
    """All of `commands` together get 2 GiB and 10 seconds of CPU time, in one process."""
    done = python("-c", CAPPED, input=json.dumps([list(map(str, command)) for command in commands]))
    for command, line in zip(commands, done.stdout.splitlines(), strict=True):
        status, err = json.loads(line)
        assert (status, err.count("error: ")) == (2, 1), (command, err)
        assert any(words in err for words in ("must be at most", "must be below", "the limit")), (command, err)


@pytest.mark.slow
def test_huge_settings_and_flags_are_refused_in_2_gib_and_10_seconds():
    overrides = [f"{key}={HUGE}" for key in SIZES]
    overrides += ["data.batch_size=100000000", "model.layers=1000000000", "data.prefetch=1000000000", *PRODUCTS]
    overrides += ["data.tokenizer=bpe:1000000000"]
    assert_refused_under_the_cap([*(["train", "base", *words.split()] for words in overrides), *huge_flags()])


@pytest.mark.slow
def test_huge_files_and_jobs_are_refused_in_2_gib_and_10_seconds(corpus, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(gzip.compress(b"{" * 2**20) * 1024)
    (tmp_path / "tokenizer.pkl").write_bytes(gzip.compress(b"\x80" * 2**20) * 1024)
    (tmp_path / "ranks.tiktoken").write_bytes(gzip.compress(b"\n" * 2**20) * 20)
    (tmp_path / "sparse.model").write_text("a" * 8192)
    os.truncate(tmp_path / "sparse.model", 2**32)
    definition = json.loads(ByteTokenizer().library().to_str())
    definition["model"]["vocab"]["far"] = 4 * 10**9
    (tmp_path / "far.json").write_text(json.dumps(definition))
    files = "tokenizer.json", "tokenizer.pkl", "ranks.tiktoken", "sparse.model", "far.json"
    base = "base", *tiny(corpus, tmp_path / "run")
    assert_refused_under_the_cap(
        [
            *(["prepare", *base, f"data.tokenizer={tmp_path / name}"] for name in files),
            ["prepare", *base, "train.objective=sft", f"data.chat_template={tmp_path}/tokenizer.json"],
            ["train", *base, "mesh.cpu_devices=None", "mesh.data=1000000", "data.batch_size=1000000"],
        ]
    )
