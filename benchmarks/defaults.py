"""Whether the tuning recipes help when they are given nothing but data: the held-out score before and after.

    python benchmarks/defaults.py FOLDER    # which has text/tinyshakespeare.txt, and finetune/ with sgd_chat.jsonl and
                                            # preference.jsonl

Each job is the command that a user would type, on the first part of a file so that it ends within minutes on a laptop.
The validation data is what `data.holdout` sets aside. The status is 1 if any job ends no better than it began.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Each job's recipe and overrides, its file, and how many of that file's lines it takes.
JOBS = {
    "continued": ("continued.py", "text/tinyshakespeare.txt", 3000),
    "sft": ("sft.py", "finetune/sgd_chat.jsonl", 60),
    "lora": ("sft.py lora.rank=16", "finetune/sgd_chat.jsonl", 60),
    "dpo": ("dpo.py", "finetune/preference.jsonl", 400),
    "base": ("base.py model.init_from=distilbert/distilgpt2 train.steps=6", "text/tinyshakespeare.txt", 4000),
}


def run_job(name: str, samples: Path, folder: Path) -> tuple[str, bool]:
    """Trains one job. Returns its row of the table, and whether it helped."""
    command, file, count = JOBS[name]
    data = folder / Path(file).name
    data.write_bytes(b"".join((samples / file).read_bytes().splitlines(keepends=True)[:count]))
    run = folder / name
    arguments = ["train", *f"configs/{command}".split(), f"data.train={data}", f"run.dir={run}"]
    subprocess.run([sys.executable, "-m", "maxtrn", *arguments], check=True, stdout=sys.stderr)
    summary, config = (json.loads((run / file).read_text()) for file in ("summary.json", "config.json"))
    before, after = summary["start_val_loss"], summary["val_loss"]
    cells = [f"`{command}`", f"{config['optimizer']['lr']:g}", summary["steps"], f"{before:.3f}", f"{after:.3f}"]
    return f"| {' | '.join(map(str, cells))} |", after < before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    print("| Job | Rate | Steps | Held-out loss at step 0 | At the end |\n|---|---|---|---|---|")
    helped = []
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            row, has_helped = run_job(name, arguments.folder, Path(folder))
        print(row, flush=True)
        helped.append(has_helped)
    return 0 if all(helped) else 1


if __name__ == "__main__":
    sys.exit(main())
