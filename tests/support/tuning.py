"""A tiny chat model, rows to tune it on, and trainers for both."""

import json

import maxtrn
from oracles import add_tokenizer, oracle

# With no generation markers, and nothing after a turn's end.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PAIRS = [
    {"prompt": f"{a}+{b}?", "chosen": f"It is {a + b}", "rejected": "No" + "o" * (a * b % 7)}
    for a in range(1, 5)
    for b in (2, 30, 400)
]


def turn(role, content):
    return {"role": role, "content": content}


def chat_model(folder, name="llama2", **changes):
    """Transformers' model, saved in `folder` with a tokenizer of bytes whose padding is its EOS."""
    model = oracle(name, folder, bos_token_id=256, eos_token_id=257, **changes)
    add_tokenizer(folder, chat_template=TEMPLATE, pad_token="<|eos|>")
    return model


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings(start, run_dir, *more):
    return [
        *(f"model.init_from={start}", f"run.dir={run_dir}", "train.objective=sft", "data.holdout=0"),
        *("data.seq_len=64", "data.batch_size=8", "mesh.cpu_devices=1", "train.steps=4", "train.log_every=1"),
        *("train.precision=fp32", "train.sample_tokens=0", "train.tensorboard=false", "train.scan_layers=true"),
        *("optimizer.name=adamw", "optimizer.warmup_steps=0", "optimizer.lr=0.003", "checkpoint.every=0"),
        *" ".join(more).split(),
    ]


def trainer(start, run_dir, *more, data=PAIRS, **given):
    return maxtrn.Trainer(maxtrn.load_config("base", settings(start, run_dir, *more)), data=data, **given)
