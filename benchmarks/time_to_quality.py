"""How good a model `configs/budget.py` trains in a given time, beside nanoGPT's CPU recipe and `configs/base.py`.

    python benchmarks/time_to_quality.py FOLDER [shakespeare] [books] [techniques]

FOLDER holds tinyshakespeare.txt, and books/ with its valid.jsonl. Runs take turns, each in a process of its own.
Every side's training time leaves out start-up through its fifth step, and is scored on all the validation text.
"""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from peers import import_transformers

CONTEXT, FREE_STEPS = 64, 5
# What each technique's row changes in the recipe.
TECHNIQUES = {
    "No n-gram tables": "model.ngrams=1",
    "AdamW for Muon": "optimizer.name=adamw optimizer.lr=0.006 optimizer.embedding_lr_scale=12",
    "One rate for all groups": "optimizer.embedding_lr_scale=1",
    "SwiGLU for ReLU squared": "model.activation=swiglu",
    "No QK-norm": "model.qk_norm=false",
    "No zeros at the start": "model.zero_init=false",
    "Rows on a fixed grid": "data.sampling=fixed",
    "Rows aligned to documents": "data.sampling=aligned",
    "Logit cap": "model.logit_cap=15",
    "Value embeddings": "model.value_embeddings=1",
    "Residual scalars": "model.residual_scalars=true",
    "Window pattern": "model.window_pattern=SL model.sliding_window=32",
    "Batch ramp": "data.ramp_stages=2",
    "Weight averaging": "optimizer.average=0.03",
}
SIZES = ["model.layers=2", "model.width=64", "model.ngram_rows=16381", "data.batch_size=16"]


def nanogpt(text: str, seed: int) -> tuple[float, float]:
    """Validation loss and training seconds of the hyper-parameters in nanoGPT's README, on Transformers' GPT-2."""
    import torch

    transformers, steps, warmup = import_transformers(), 2000, 100
    torch.manual_seed(seed)
    numbers = {letter: number for number, letter in enumerate(sorted(set(text)))}
    train, valid = torch.tensor([numbers[letter] for letter in text]).tensor_split([int(0.9 * len(text))])
    sizes = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": CONTEXT, "vocab_size": len(numbers)}
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {"bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **plain, activation_function="gelu", use_cache=False)
    )
    groups = [
        {
            "params": [weights for weights in model.parameters() if (weights.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def loss_on(rows: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    windows = train.unfold(0, CONTEXT + 1, 1)
    for step in range(steps):
        if step == FREE_STEPS:
            started = time.perf_counter()
        decayed = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * ((step + 1) / (warmup + 1) if step < warmup else decayed)
        loss_on(windows[torch.randint(len(windows), (12,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds, rows = time.perf_counter() - started, valid.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        return sum(loss_on(some).item() * len(some) for some in rows.split(64)) / len(rows), seconds


def ours(recipe: str, seconds: float, seed: int, *overrides: str) -> dict[str, Any]:
    """The summary of one `maxtrn train`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", f"run.seed={seed}", f"train.budget_seconds={seconds}", "train.sample_tokens=0"]
        command = [sys.executable, "-m", "maxtrn", "train", recipe, *settings, *overrides]
        done = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        summary = json.loads(Path(folder, "summary.json").read_text())
    figures = {name: round(summary[name], 4) for name in ("val_loss", "val_bpb", "train_seconds", "steps", "tokens")}
    print(
        f"  {recipe} {' '.join(overrides[-1:])}, {seconds:.1f} s, seed {seed}: {figures}", file=sys.stderr, flush=True
    )
    return summary


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def shakespeare(folder: Path, arguments: argparse.Namespace) -> None:
    file = folder / "tinyshakespeare.txt"
    data = f"data.train={file}", "data.split=9,1,0", "data.tokenizer=bytes", f"data.seq_len={CONTEXT}"
    found: dict[str, list[tuple[float, float]]] = {}
    for seed in range(arguments.seeds):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            loss, seconds = pool.submit(nanogpt, file.read_text(), seed).result()
        found.setdefault("nanoGPT's recipe", []).append((loss, seconds))
        for share in (20, 1):
            summary = ours("budget", seconds / share, seed, *data)
            found.setdefault(f"budget.py in 1/{share} of its time", []).append(
                (summary["val_loss"], summary["train_seconds"])
            )
    for name, runs in found.items():
        losses, times = map(list, zip(*runs, strict=True))
        print(f"Tiny Shakespeare, {name}: loss {spread(losses)}, seconds {spread(times)}", flush=True)


def _books(folder: Path, arguments: argparse.Namespace) -> list[str]:
    books = folder / "books"
    return [f"data.train={books}", f"data.valid={books / 'valid.jsonl'}", f"data.tokenizer={arguments.tokenizer}"]


def books(folder: Path, arguments: argparse.Namespace) -> None:
    data, seconds = _books(folder, arguments), arguments.seconds

    def plain(rate: float, seed: int, seconds: float) -> float:
        quiet = "checkpoint.every=0", "train.tensorboard=false", "train.log_every=50"  # As the other side has.
        return ours("base", seconds, seed, *data, *quiet, "optimizer.name=adamw", f"optimizer.lr={rate}")["val_bpb"]

    tried = {rate: plain(rate, 0, seconds * arguments.tuning_share) for rate in arguments.rates}
    best = min(tried, key=tried.__getitem__)
    if best in (min(tried), max(tried)):
        print(f"The best rate, {best}, is at an end of --rates, so the baseline may not be tuned.")
    baseline, budget = [], []
    for seed in range(arguments.seeds):
        baseline.append(plain(best, seed, seconds))
        budget.append(ours("budget", seconds, seed, *data)["val_bpb"])
    gain = 1 - statistics.mean(budget) / statistics.mean(baseline)
    print(f"Books in {seconds:g} s, bits per byte: base.py with AdamW at {best} {spread(baseline)}")
    print(f"  budget.py {spread(budget)}, which is {gain:.1%} lower", flush=True)


def techniques(folder: Path, arguments: argparse.Namespace) -> None:
    """The sizes are held, so that a row differs from the recipe in one thing."""
    data, seconds = [*_books(folder, arguments), *SIZES], arguments.technique_seconds
    recipe = [ours("budget", seconds, seed, *data)["val_bpb"] for seed in range(arguments.seeds)]
    print(f"The recipe in {seconds:g} s: {spread(recipe)} bits per byte", flush=True)
    for name, change in TECHNIQUES.items():
        found = ours("budget", seconds, 0, *data, *change.split())
        print(f"  {name}: {found['val_bpb'] / statistics.mean(recipe) - 1:+.1%} in {found['steps']} steps", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (shakespeare, books, techniques)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["shakespeare", "books"], help=f"of: {', '.join(parts)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=300, help="of each run on the books")
    parser.add_argument("--technique-seconds", type=float, default=30, help="of each run of `techniques`")
    parser.add_argument("--tokenizer", default="bytes", help="of both sides, on the books")
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3], help="to try for AdamW")
    parser.add_argument("--tuning-share", type=float, default=1 / 3, help="of --seconds, for each of those tries")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    for name in arguments.parts:
        parts[name](arguments.folder, arguments)


if __name__ == "__main__":
    main()
