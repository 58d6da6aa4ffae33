"""The two tutorials, as they are written, and every sample file."""

import io
import json
import re
import shlex

import numpy as np
import pytest

import maxtrn
from helpers import ROOT, cli, python, sample_path
from servers import needs, output_of
from tuning import chat_model, trainer

pytestmark = pytest.mark.slow


def test_the_tutorial_works_in_the_order_written(tmp_path, monkeypatch, capsys):
    """It is made quick with a fiftieth of the steps, and a smaller model and validation set."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text()
    page = re.sub(r"train\.steps=(\d+)", lambda found: f"train.steps={max(1, int(found[1]) // 50)}", page)
    small = ["mesh.cpu_devices=1", "model.layers=1", "data.batch_size=4", "data.holdout_max_tokens=512"]
    small += ["train.sample_tokens=0", "optimizer.name=adamw"]
    page = page.replace('["run.dir=runs/first_program"', f'[*{small}, "run.dir=runs/first_program"')
    commands = [line for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()]
    for program, verb, recipe, *words in map(shlex.split, commands):
        if program == "python":  # It prints a text, which the shell would put in the file that ends the line.
            (tmp_path / words[-1]).write_text(python(verb, recipe).stdout)
            continue
        defaults = ["train.steps=6", *small] if verb == "train" else []
        given = [word.partition("=")[0] for word in words]
        more = [word for word in defaults if word.partition("=")[0] not in given]
        status, _, err = cli(capsys, verb, recipe, *words, *more)
        assert status == 0, err
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], made := {})
    assert made["result"].steps == 1 and json.loads((tmp_path / "runs/base/summary.json").read_text())["steps"] == 8
    assert (tmp_path / "compare.html").exists() and (tmp_path / "base_model/config.json").exists()


def shrink(name):
    """A hub model's tokenizer and config with a few random weights, in a folder here that takes its name."""
    import torch
    import transformers

    sizes = {"num_hidden_layers": 2, "hidden_size": 24, "head_dim": 4, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.3}
    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(name, **sizes),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    tokenizer.save_pretrained(name)


def test_the_fine_tuning_tutorial_runs_at_a_small_size(tmp_path, monkeypatch, capsys):
    import torch

    for name, sample in (("chats", "sgd_chat"), ("pairs", "preference")):
        lines = sample_path(f"finetune/{sample}.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines[:3]))
    (tmp_path / "quiz.jsonl").write_text("\n".join(sample_path("benchmarks/copa.jsonl").read_text().splitlines()[:5]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Say hello.\n"))
    shrink(maxtrn.load_config("sft").model.init_from)
    opening = (ROOT / "docs/finetuning.md").read_text().partition("## Data")[0]
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", opening, re.DOTALL))
    small = [
        "data.batch_size=1",
        "train.steps=1",
        "train.sample_tokens=0",
        "optimizer.warmup_steps=0",
    ]
    said = {}
    *commands, llama_cpp = filter(None, (shlex.split(line, comments=True) for line in blocks["sh"].splitlines()))
    for _, verb, *words in commands:
        more = {"train": small, "eval": ["--json"]}.get(verb, [])
        status, said[verb], err = cli(capsys, verb, *words, *more)
        assert status == 0, err
        assert "--tasks" not in words or json.loads(said[verb])["tasks"]["quiz"]["rows"] == 5
    assert said["chat"] == said["generate"] and len(said["chat"]) > 20
    assert said["chat"].strip()[:20] in output_of(needs(llama_cpp[0]), *llama_cpp[1:])
    assert json.loads(said["eval"])["margin"] > 0
    exec(blocks["python"], made := {})
    chat = made["tokenizer"].apply_chat_template(
        [{"role": "user", "content": "Say hello."}], add_generation_prompt=True
    )
    ids = torch.tensor([chat["input_ids"]])
    np.testing.assert_allclose(made["adapted"](ids).logits.detach(), made["merged"](ids).logits.detach(), atol=1e-3)
    reply = made["merged"].generate(ids, do_sample=False, max_new_tokens=20)[0, ids.shape[1] :]
    assert made["tokenizer"].decode(reply, skip_special_tokens=True) + "\n" == said["generate"]


def test_the_reinforcement_learning_tutorial_runs_at_a_small_size(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chat_model(tmp_path / maxtrn.load_config("grpo").model.init_from, max_position_embeddings=128)
    section = (ROOT / "docs/rl.md").read_text().partition("## From a reward")[2].partition("## Prompts")[0]
    write_prompts, reward, commands = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    exec(write_prompts, {})
    (tmp_path / "brief.py").write_text(reward)
    for _, verb, *words in map(shlex.split, commands.splitlines()):
        more = {"train": ["train.steps=1", "train.sample_tokens=0"], "generate": ["--max-tokens=2"]}.get(verb, [])
        status, _, err = cli(capsys, verb, *words, *more)
        assert status == 0, err
    kept = [json.loads(line) for line in (tmp_path / "runs/brief/completions.jsonl").read_text().splitlines()]
    request = kept[0]["prompt"][0]["content"]
    topic = request.split()[-1][:-1]
    openings = [row["completion"].lower().split(".")[0] for row in kept]
    assert [row["reward"] for row in kept] == [(topic in text) - len(text) / 100 for text in openings]
    assert request in (tmp_path / "brief.html").read_text() and (tmp_path / "brief_model/config.json").exists()


@pytest.mark.parametrize(
    "name", ["dolly.jsonl", "sgd_chat.jsonl", "glaive_sharegpt.jsonl", "preference.jsonl", "banking77.csv"]
)
def test_every_sample_trains_with_no_mapping(name, tmp_path):
    chat_model(tmp_path / "base")
    more = f"data.train={sample_path(f'finetune/{name}')} data.seq_len=512 data.overlong=truncate"
    more += " data.batch_size=2 train.steps=8 optimizer.lr=0.02"
    losses = [metrics["loss"] for metrics in trainer(tmp_path / "base", tmp_path / "run", more, data=None).steps()]
    assert losses[-1] < losses[0] - 0.5


def test_benchmarks_can_import_transformers():
    """It looks for a package named `kernels`, and `benchmarks/kernels.py` is first on their path."""
    script = "import peers; peers.import_transformers().LlamaForCausalLM"
    python("-c", f"import sys; sys.path.insert(0, {str(ROOT / 'benchmarks')!r}); {script}")
    assert not [
        path
        for path in (ROOT / "benchmarks").glob("*.py")
        if re.search(r"^ *import transformers", path.read_text(), re.M) and path.stem != "peers"
    ]
