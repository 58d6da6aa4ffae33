"""The loader's speed, start-up on a very large index, and a long run's memory. It needs Linux and 3 GB of scratch disk.

    python benchmarks/scale.py [loader] [index] [long]

`loader` draws batches as the training loop does, with the default `data.workers` and `data.prefetch`, from files that
were just written. Documents have log-normal lengths that average about 1,000 tokens, and fine-tuning examples 140.
`index` starts and resumes `maxtrn train` on a Megatron pair whose .bin is a sparse file. `long` trains a tiny model for
5,000 steps.
"""

import contextlib
import dataclasses
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import maxtrn
from maxtrn.data.corpus import prepare
from maxtrn.data.formats import megatron
from maxtrn.data.loader import TrainingData
from maxtrn.pretrained.resolving import resolve

GPT2 = "model.vocab_size=50257"
TINY = ["model.layers=1", "model.width=32", "model.heads=2", "model.kv_heads=2", "optimizer.name=adamw"]
TINY += ["data.batch_size=8", "data.holdout_max_tokens=4096", "train.sample_tokens=0", "mesh.cpu_devices=1"]


def document_lengths(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(6.4, 1.0, count).astype("<i4") + 8


def write_pair(prefix: Path, documents: int, *, sparse: bool = False) -> int:
    """Returns the count of tokens. The index is written a million documents at a time."""
    repeats = max(1, documents // 10**6)
    lengths = document_lengths(documents // repeats)
    ends, tokens = lengths.cumsum(dtype="<i8"), repeats * int(lengths.sum())
    with open(f"{prefix}.idx", "wb") as index:
        index.write(megatron.HEADER.pack(megatron.MAGIC, megatron.VERSION, 8, documents, documents + 1))
        index.writelines(lengths.data for _ in range(repeats))
        index.writelines((2 * (ends - lengths + at * ends[-1])).data for at in range(repeats))
        index.writelines(np.arange(at, at + len(lengths)).data for at in range(0, documents, len(lengths)))
        index.write(documents.to_bytes(8, "little"))
    with open(f"{prefix}.bin", "wb") as data:
        data.write(b"" if sparse else np.random.default_rng(0).integers(50256, size=tokens, dtype="<u2").data)
        data.truncate(2 * tokens)
    return tokens


def write_texts(folder: Path, files: int, documents: int, seed: int, reply: bool = False) -> Path:
    folder.mkdir()
    for number, lengths in enumerate(np.split(document_lengths(documents, seed), files)):
        texts = (f"{at} ".ljust(length, "x") for at, length in enumerate(lengths // (8 if reply else 1)))
        rows = ({"prompt": "Say it.", "completion": text} if reply else {"text": text} for text in texts)
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_shards(folder: Path, count: int, documents: int) -> Path:
    folder.mkdir()
    for number in range(count):
        lengths, header = document_lengths(documents // count, number), np.zeros(256, "<i4")
        ids = np.random.default_rng(number).integers(50256, size=lengths.sum(), dtype="<u2")
        ids[lengths.cumsum() - lengths], header[:3] = 50256, (20240520, 1, len(ids))
        (folder / f"{number}.bin").write_bytes(header.tobytes() + ids.tobytes())
    return folder


def rates(overrides: list[str], length: int, seconds: float = 1.0) -> tuple[float, float]:
    """Millions of tokens for each second on the clock, and for each second of CPU time."""
    config = resolve(maxtrn.load_config("base", [*overrides, f"data.seq_len={length}", "data.batch_size=8"]))
    with contextlib.closing(TrainingData(prepare(config), config.data, seed=0).batches(0)) as batches:
        next(batches)
        tokens, started, charged = 0, time.perf_counter(), time.process_time()
        while time.process_time() - charged < seconds:
            tokens += next(batches)["tokens"].size
        return tokens / 1e6 / (time.perf_counter() - started), tokens / 1e6 / (time.process_time() - charged)


def loader(scratch: Path) -> None:
    text, many = write_texts(scratch / "text", 4, 20_000, 0), write_texts(scratch / "many", 500, 10_000, 1)
    replies = write_texts(scratch / "replies", 1, 5_000, 2, reply=True)
    write_pair(scratch / "pair", 100_000)
    cases = {
        "token cache": [f"data.train={text}"],
        "token cache, 500 files": [f"data.train={many}"],
        "mix of three": [f"data.train=5 {text}/[01].jsonl 3 {text}/2.jsonl 2 {text}/3.jsonl"],
        "Megatron": [f"data.train={scratch}/pair", GPT2],
        "token shards": [f"data.train={write_shards(scratch / 'shards', 4, 100_000)}", GPT2],
        "fine-tuning, packed": [f"data.train={replies}", "train.objective=sft", "data.overlong=truncate"],
    }
    print("Millions of tokens a second, in batches of 8 rows; in brackets, for a second of CPU time")
    print(f"{'Tokens a row':<24}" + "".join(f"{length:>16,}" for length in (256, 4096, 8192)))
    for name, overrides in cases.items():
        cells = ("{:.1f} ({:.1f})".format(*rates(overrides, length)) for length in (256, 4096, 8192))
        print(f"{name:<24}" + "".join(f"{cell:>16}" for cell in cells))


def memory_mib(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def until_step(step: int, overrides: list[str]) -> str:
    """The time from launching `maxtrn train` to the log line of `step`, and its peak memory by then."""
    command, started = [sys.executable, "-m", "maxtrn", "train", "base", *overrides], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        seen = ""
        for line in run.stdout:
            if f"step {step}/" in line.replace(",", ""):
                waited, peak = time.perf_counter() - started, memory_mib(run.pid, "VmHWM")
                ticks = sum(map(int, Path(f"/proc/{run.pid}/stat").read_text().split()[13:15]))
                run.kill()
                return f"{waited:5.1f} s ({ticks / os.sysconf('SC_CLK_TCK'):.1f} of CPU), {peak:.0f} MiB"
            seen += line
    sys.exit(f"`maxtrn train` ended before step {step}:\n{seen}")


def skip_to(step: int, overrides: list[str]) -> None:
    """Save a checkpoint whose counts say that the run has come that far."""
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides))
    trainer.progress.step, trainer.progress.rows = step, step * trainer.config.data.batch_size
    trainer.state = dataclasses.replace(trainer.state, step=trainer.state.step + step)
    trainer.save()


def index(scratch: Path) -> None:
    print("From launch to the end of a step, with a warm compile cache, and peak memory")
    for number, documents in enumerate((100_000, 100_000_000)):
        prefix = scratch / f"sparse{number}"
        tokens = write_pair(prefix, documents, sparse=True)
        steps = tokens // (8 * 256)
        job = [*TINY, f"data.train={prefix}", "data.split=969,30,1", "data.seq_len=256", f"train.steps={steps}"]
        job += ["train.log_every=1", "checkpoint.every=0"]
        if not number:
            until_step(1, [*job, f"run.dir={prefix}-warm-up"])
        print(f"{tokens:,} tokens in {documents:,} documents")
        print(f"  {'start':<28}{until_step(1, [*job, f'run.dir={prefix}-start'])}")
        skip_to(late := steps * 9 // 10, resumed := [*job, f"run.dir={prefix}-late"])
        print(f"  {f'resume at step {late:,}':<28}{until_step(late + 1, resumed)}")
    for length in (256, 4096):  # Each row is in a part of the index, and of the data, that has not been read before.
        speeds = "{:.1f} million tokens a second ({:.1f} for one of CPU time)".format(*rates(job, length))
        print(f"  {f'the loader, at 8 x {length:,}':<28}{speeds}")


class Watch(maxtrn.Callback):
    """Looks at the process every 500 steps, before that step's validation and checkpoint."""

    def __init__(self) -> None:
        self.traces = self.compiles = 0
        jax.monitoring.register_event_duration_secs_listener(self._count)

    def _count(self, event: str, seconds: float, **_: Any) -> None:
        self.traces += event.endswith("/jaxpr_trace_duration")
        self.compiles += event.endswith("/backend_compile_duration")

    def on_step_end(self, trainer: maxtrn.Trainer, metrics: dict[str, Any]) -> None:
        if trainer.step % 500 == 0:
            trainer.store.wait()
            gc.collect()
            counts = trainer.step, sys.getallocatedblocks(), len(jax.live_arrays()), self.traces, self.compiles
            print("".join(f"{count:>15,}" for count in counts) + f"{memory_mib(os.getpid(), 'VmRSS'):>15.1f}")


def long(scratch: Path) -> None:
    """TensorStore's `to_json` keeps a few Python blocks for each array of each checkpoint, and none for a step."""
    print("A run that logs every 10 steps, and validates and saves every 250. Traces and compilations are totals.")
    print("".join(f"{name:>15}" for name in ("Step", "Python blocks", "Arrays", "Traces", "Compilations", "MiB")))
    job = [*TINY, f"data.train={write_texts(scratch / 'text', 1, 2_000, 0)}", f"run.dir={scratch}/run"]
    job += ["data.seq_len=32", "train.steps=5000", "train.log_every=10", "train.eval_every=250", "checkpoint.every=250"]
    maxtrn.Trainer(maxtrn.load_config("base", job), [Watch()]).fit()


@contextlib.contextmanager
def own_folder() -> Iterator[Path]:
    """For the data and the caches. What a run logs is kept there too, out of the tables' way."""
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "w") as log, contextlib.redirect_stderr(log):
        os.environ["MAXTRN_CACHE"] = f"{name}/cache"
        yield Path(name)


def main() -> None:
    parts, names = {part.__name__: part for part in (loader, index, long)}, sys.argv[1:]
    if not parts.keys() >= {*names}:
        sys.exit(__doc__)
    if len(names) == 1:
        with own_folder() as scratch:
            parts[names[0]](scratch)
        return
    for name in names or parts:  # Each in a process of its own, so that none inherits another's memory.
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
