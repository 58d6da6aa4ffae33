"""How good a model `configs/budget.py` trains in a given time, beside nanoGPT's CPU recipe and an earlier self.

    python benchmarks/time_to_quality.py FOLDER [shakespeare] [books] [repeats] [techniques]

FOLDER holds tinyshakespeare.txt, and books/ with its valid.jsonl. Runs take turns, each in a process of its own.
Every side's training time leaves out start-up through its fifth step. The recipe was tuned on the first half of each
validation text, so the books are scored on the second, and Tiny Shakespeare on that and on the whole.
"""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from peers import import_transformers

REPOSITORY = Path(__file__).resolve().parents[1]
CONTEXT, FREE_STEPS = 64, 5
SMALL_TEXT = 40_000  # In characters.
# What each technique's row changes in the recipe.
TECHNIQUES = {
    "No n-gram tables": "model.ngrams=1",
    "Dense updates of small tables": "optimizer.ngram_lr=0 model.ngrams=6 model.ngram_rows=16381",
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
SIZES = ["model.layers=2", "model.width=64", "data.batch_size=16"]


def nanogpt(text: str, seed: int) -> tuple[float, float, float]:
    """Trains Transformers' GPT-2 with the hyper-parameters in nanoGPT's README.

    Returns the loss on the validation text, that on its second half, and the seconds of training.
    """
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
    seconds = time.perf_counter() - started

    @torch.no_grad()
    def score(letters: Any) -> float:
        rows = letters.unfold(0, CONTEXT + 1, CONTEXT)
        return sum(loss_on(some).item() * len(some) for some in rows.split(64)) / len(rows)

    return score(valid), score(valid[len(valid) // 2 :]), seconds


def command(*words: str, code: Path = REPOSITORY) -> str:
    """Returns what `maxtrn WORDS` prints, when it is run from the source in `code`."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(code)}
    line = [sys.executable, "-m", "maxtrn", *words]
    done = subprocess.run(line, env=environment, cwd=code, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def ours(
    seconds: float, seed: int, *overrides: str, also_on: Path | None = None, code: Path = REPOSITORY
) -> dict[str, Any]:
    """Returns the summary of one run of `budget.py`, and as `other_loss` its loss on the file `also_on`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", f"run.seed={seed}", f"train.budget_seconds={seconds}", "train.sample_tokens=0"]
        command("train", str(code / "configs/budget.py"), *settings, *overrides, code=code)
        summary = json.loads(Path(folder, "summary.json").read_text())
        if also_on:
            summary["other_loss"] = json.loads(command("eval", folder, "--data", str(also_on), "--json"))["loss"]
    figures = {name: round(summary[name], 4) for name in ("val_loss", "val_bpb", "train_seconds", "steps", "tokens")}
    print(f"  {' '.join(overrides[-1:])}, {seconds:.1f} s, seed {seed}: {figures}", file=sys.stderr, flush=True)
    return summary


def earlier_source(arguments: argparse.Namespace) -> Path:
    """Returns a folder with this repository's files as they were at the commit `--earlier`."""
    folder = arguments.scratch / "earlier"
    if not folder.exists():
        archive = arguments.scratch / "earlier.zip"
        subprocess.run(["git", "archive", f"--output={archive}", arguments.earlier], cwd=REPOSITORY, check=True)
        shutil.unpack_archive(archive, folder)
    return folder


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def shakespeare(folder: Path, arguments: argparse.Namespace) -> None:
    file = folder / "tinyshakespeare.txt"
    data = f"data.train={file}", "data.split=9,1,0", "data.tokenizer=bytes", f"data.seq_len={CONTEXT}"
    text = file.read_text()
    second_half = arguments.scratch / "second_half.txt"
    second_half.write_text(text[(int(0.9 * len(text)) + len(text)) // 2 :])
    found: dict[str, list[tuple[float, float, float]]] = {}
    for seed in range(arguments.seeds):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peer = pool.submit(nanogpt, text, seed).result()
        found.setdefault("nanoGPT's recipe", []).append(peer)
        for share in (50, 1):
            summary = ours(peer[-1] / share, seed, *data, also_on=second_half)
            found.setdefault(f"budget.py in 1/{share} of its time", []).append(
                (summary["val_loss"], summary["other_loss"], summary["train_seconds"])
            )
    for name, runs in found.items():
        whole, half, times = (spread(list(values)) for values in zip(*runs, strict=True))
        print(f"Tiny Shakespeare, {name}: loss {whole}, on the second half {half}, seconds {times}", flush=True)


def _books(folder: Path, arguments: argparse.Namespace) -> list[str]:
    documents = (folder / "books/valid.jsonl").read_bytes().splitlines(keepends=True)
    valid = arguments.scratch / "valid.jsonl"
    valid.write_bytes(b"".join(documents[len(documents) // 2 :]))
    return [f"data.train={folder}/books/train*.jsonl", f"data.valid={valid}", f"data.tokenizer={arguments.tokenizer}"]


def _beside_earlier(title: str, seconds: float, data: list[str], arguments: argparse.Namespace) -> None:
    earlier, present = [], []
    for seed in range(arguments.seeds):
        earlier.append(ours(seconds, seed, *data, code=earlier_source(arguments))["val_bpb"])
        present.append(ours(seconds, seed, *data)["val_bpb"])
    gain = 1 - statistics.mean(present) / statistics.mean(earlier)
    print(f"{title} in {seconds:g} s, bits per byte: {spread(present)}")
    print(f"  which is {gain:.1%} below the {spread(earlier)} of {arguments.earlier}", flush=True)


def books(folder: Path, arguments: argparse.Namespace) -> None:
    _beside_earlier("Books", arguments.seconds, _books(folder, arguments), arguments)


def repeats(folder: Path, arguments: argparse.Namespace) -> None:
    """Trains on the start of one of the books, which is read dozens of times, and scores on what follows it."""
    lines = (folder / "books/train-00000.jsonl").read_bytes().splitlines()
    small = arguments.scratch / "small.txt"
    small.write_text("".join(json.loads(line)["text"] for line in lines)[:SMALL_TEXT])
    _beside_earlier("A small text", arguments.repeat_seconds, [f"data.train={small}", "data.split=3,1,0"], arguments)


def techniques(folder: Path, arguments: argparse.Namespace) -> None:
    """The sizes are held, so that a row differs from the recipe in one thing."""
    data, seconds = [*_books(folder, arguments), *SIZES], arguments.technique_seconds
    recipe = [ours(seconds, seed, *data)["val_bpb"] for seed in range(arguments.seeds)]
    print(f"The recipe in {seconds:g} s: {spread(recipe)} bits per byte", flush=True)
    for name, change in TECHNIQUES.items():
        found = ours(seconds, 0, *data, *change.split())
        print(f"  {name}: {found['val_bpb'] / statistics.mean(recipe) - 1:+.1%} in {found['steps']} steps", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (shakespeare, books, repeats, techniques)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["shakespeare", "books"], help=f"of: {', '.join(parts)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=300, help="of each run on the books")
    parser.add_argument("--technique-seconds", type=float, default=30, help="of each run of `techniques`")
    parser.add_argument("--tokenizer", default="bytes", help="of both sides, on the books")
    parser.add_argument("--repeat-seconds", type=float, default=60, help="of each run of `repeats`")
    parser.add_argument("--earlier", default="6cf9c25", help="the commit to compare with; this has dense n-gram tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = Path(scratch)
        for name in arguments.parts:
            parts[name](arguments.folder.resolve(), arguments)


if __name__ == "__main__":
    main()
