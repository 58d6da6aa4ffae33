"""Fine-tunes BERT on banking77 with maxtrn and with Transformers, and compares their accuracy.

    python benchmarks/classify.py

The model is a six-layer BERT, small enough to learn the task on two cores; --model takes another.
Both start from the same weights, new head included, and take the same rows in the same order at the same rates.
Transformers also scores maxtrn's export. The exit status is 1 if the two are more than a point apart.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peers import import_transformers

import maxtrn

transformers = import_transformers()
DATA = Path(__file__).parents[2] / "shared/samples/finetune/banking77.csv"
Rows = list[dict[str, str]]


def with_maxtrn(start: Path, train: Rows, test: Rows, options: argparse.Namespace) -> tuple[float, list[Any], Any]:
    """Its accuracy; each step's batch, rate and loss; and its optimizer's settings."""
    settings = {
        **{"model.init_from": start, "run.dir": start.with_name("run"), "train.precision": "fp32"},
        "data.overlong": "truncate",  # As the peer does.
        **{"data.seq_len": options.seq_len, "data.batch_size": options.batch_size, "train.steps": options.steps},
        **{"optimizer.lr": options.lr, "optimizer.warmup_steps": options.steps // 10},
        **{"train.eval_every": 0, "checkpoint.every": 0, "mesh.cpu_devices": 1},
    }
    config = maxtrn.load_config("classify", [f"{key}={value}" for key, value in settings.items()])
    trainer = maxtrn.Trainer(config, data=train, valid=test)
    steps = [
        (trainer.data.batch((row["step"] - 1) * options.batch_size), row["learning_rate"], row["loss"])
        for row in trainer.steps()
    ]
    return trainer.history()[-1]["val_accuracy"], steps, trainer.config.optimizer


def with_transformers(model: Any, steps: list[Any], settings: Any) -> list[float]:
    """Trains `model`, and returns how far each step's loss is from maxtrn's."""
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True)
    model.train()
    gaps = []
    for batch, rate, ours in steps:
        tokens, segments, labels = (torch.tensor(batch[name]).long() for name in ("tokens", "segments", "labels"))
        loss = model(tokens, attention_mask=segments >= 0, labels=labels).loss
        loss.backward()
        gaps.append(abs(loss.item() - ours))
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return gaps


@torch.no_grad()
def accuracy(model: Any, tokenizer: Any, test: Rows, length: int) -> float:
    model.eval()
    right = 0
    for start in range(0, len(test), 50):
        rows = test[start : start + 50]
        texts = [row["text"] for row in rows]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
        chosen = model(**inputs).logits.argmax(-1).tolist()
        right += sum(model.config.id2label[index] == row["category"] for index, row in zip(chosen, rows, strict=True))
    return right / len(test)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"model": "sentence-transformers/all-MiniLM-L6-v2", "steps": 500, "batch-size": 16, "seq-len": 20}
    for name, default in {**defaults, "lr": 2e-4, "dropout": 0.0, "test-rows": 2000}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    options = parser.parse_args()
    with DATA.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    test, train = rows[: options.test_rows], rows[options.test_rows :]
    load, tokenizers = transformers.AutoModelForSequenceClassification.from_pretrained, transformers.AutoTokenizer
    torch.manual_seed(0)
    model = load(
        options.model,
        id2label=dict(enumerate(sorted({row["category"] for row in rows}))),
        hidden_dropout_prob=options.dropout,
        attention_probs_dropout_prob=options.dropout,
    )
    tokenizer = tokenizers.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        start = Path(scratch, "start")
        model.save_pretrained(start)
        tokenizer.save_pretrained(start)
        began = time.monotonic()
        ours, steps, settings = with_maxtrn(start, train, test, options)
        print(f"maxtrn        {ours:.1%}  in {time.monotonic() - began:.0f} s", flush=True)
        began = time.monotonic()
        gaps = with_transformers(model, steps, settings)
        print(f"Losses differ by up to {max(gaps[:20]):.1e} in the first 20 steps, and {max(gaps):.1e} in all")
        theirs = accuracy(model, tokenizer, test, options.seq_len)
        print(f"Transformers  {theirs:.1%}  in {time.monotonic() - began:.0f} s", flush=True)
        folder = maxtrn.convert(Path(scratch, "run"), Path(scratch, "export"))
        exported = accuracy(load(folder), tokenizers.from_pretrained(folder), test, options.seq_len)
        print(f"maxtrn's export, scored by Transformers  {exported:.1%}")
    return int(round(abs(ours - theirs), 6) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
