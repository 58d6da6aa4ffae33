"""The validation loss that each precision reaches, beside fp32's, from one seed and one order of data.

    python benchmarks/precision.py FOLDER [KEY=VALUE ...]

FOLDER holds the training files and `valid.jsonl`.
"""

import sys
import tempfile
from pathlib import Path

import maxtrn

RECIPE = ["data.tokenizer=bpe:1024", "train.steps=600", "optimizer.name=adamw", "optimizer.lr=3e-3"]
QUIET = ["train.log_every=200", "train.tensorboard=false", "checkpoint.every=0"]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    data = [f"data.train={sys.argv[1]}", f"data.valid={Path(sys.argv[1], 'valid.jsonl')}"]
    losses = {}
    for precision in ("fp32", "bf16", "bf16_sr", "fp8"):
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*data, *RECIPE, *QUIET, *sys.argv[2:], f"train.precision={precision}", f"run.dir={folder}"]
            losses[precision] = maxtrn.Trainer(maxtrn.load_config("base", overrides)).fit().val_loss
    for precision, loss in losses.items():
        print(f"{precision:<9}{loss:.4f}{loss / losses['fp32'] - 1:+9.2%}")


if __name__ == "__main__":
    main()
