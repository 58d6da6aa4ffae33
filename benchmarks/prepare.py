"""Time and peak memory of `maxtrn prepare` on a corpus, and on ten times as much.

    python benchmarks/prepare.py FOLDER_OF_JSONL_FILES

The larger corpus is tried as ten times the files, and as one file. Each copy differs, so that the cache
cannot pass over it. A single file is taken for dialogues, and is repeated to 5,000 and to 50,000 of them:

    python benchmarks/prepare.py DIALOGUES.jsonl
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_copies(files: list[Path], folder: Path, copies: int, *, joined: bool) -> Path:
    folder.mkdir()
    for copy in range(copies):
        for path in files:
            with (
                path.open("rb") as rows,
                (folder / ("all.jsonl" if joined else f"{copy}-{path.name}")).open("a") as out,
            ):
                out.writelines(json.dumps({"text": f"{copy} {json.loads(row)['text']}"}) + "\n" for row in rows)
    return folder


def measure(folder: Path, tokenizer: str, *more: str) -> tuple[float, float]:
    """Seconds and peak MiB, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        overrides = [f"data.train={folder}", f"data.tokenizer={tokenizer}", f"data.cache_dir={cache}", *more]
        started = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, "-m", "maxtrn", "prepare", "base", *overrides], **quiet)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit(f"`maxtrn prepare base {' '.join(overrides)}` failed.")
        return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def dialogues(path: Path) -> None:
    rows = path.read_text().splitlines(keepends=True)
    for count in (5_000, 50_000):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(itertools.islice(itertools.cycle(rows), count))
            file.flush()
            settings = "train.objective=sft", "data.seq_len=16384"
            seconds, mib = measure(Path(file.name), "HuggingFaceTB/SmolLM2-135M-Instruct", *settings)
        print(f"{count:>7,} dialogues{seconds:7.1f} s{mib:7.0f} MiB")


def main() -> None:
    if len(sys.argv) == 2 and Path(sys.argv[1]).is_file():
        return dialogues(Path(sys.argv[1]))
    files = sorted(Path(sys.argv[1]).glob("*.jsonl")) if len(sys.argv) == 2 else []
    if not files:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        cases = {"1x": (1, False), "10x, many files": (10, False), "10x, one file": (10, True)}
        folders = {name: write_copies(files, Path(scratch, name), n, joined=one) for name, (n, one) in cases.items()}
        print(f"1x is {sum(path.stat().st_size for path in files) / 1e6:.0f} MB")
        for tokenizer in ("bytes", "bpe:4096"):
            results = {name: measure(folder, tokenizer) for name, folder in folders.items()}
            for name, (seconds, mib) in results.items():
                print(f"{tokenizer:<10}{name:<18}{seconds:7.1f} s{seconds / results['1x'][0]:6.1f} times{mib:7.0f} MiB")


if __name__ == "__main__":
    main()
