"""QLoRA beside plain LoRA: SFT of SmolLM2-135M-Instruct on the same rows, with the base in NF4 and in fp32.

    python benchmarks/qlora.py FILE [--steps N]    # FILE has prompts and replies, as dolly.jsonl does

Each run is a process of its own. Its peak resident memory is given once the weights are loaded, and at the end. Speed
is in CPU time, without the first step.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512
SETTINGS = [
    *(f"model.init_from={MODEL}", "lora.rank=16", "optimizer.lr=0.001", "train.precision=fp32", "train.remat=none"),
    *(f"data.seq_len={LENGTH}", "data.batch_size=1", "data.overlong=truncate", "data.holdout_max_tokens=32768"),
    *("train.eval_every=0", "train.log_every=1000", "train.sample_tokens=0", "train.tensorboard=false"),
]


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def tune(file: str, steps: int, base_precision: str) -> dict[str, Any]:
    import maxtrn

    with tempfile.TemporaryDirectory() as work:
        own = [f"data.train={file}", f"run.dir={work}", f"train.steps={steps}", f"lora.base_precision={base_precision}"]
        trainer = maxtrn.Trainer(maxtrn.load_config("sft", [*SETTINGS, *own]))
        frozen = trainer.state.frozen
        found = {
            "matrix_bytes": sum(array.nbytes for name, array in frozen.items() if ".kernel" in name),
            "frozen_bytes": sum(array.nbytes for array in frozen.values()),
            "loaded_gib": peak_gib(),
            "before": trainer.evaluate()["val_loss"],
        }
        times = [time.process_time() for _ in trainer.steps()][:-1]  # The last step ends with a validation.
        speed = LENGTH * (len(times) - 1) / (times[-1] - times[0])
        return {**found, "after": trainer.progress.validation["val_loss"], "speed": speed, "peak_gib": peak_gib()}


def measure(file: str, steps: int, base_precision: str) -> dict[str, Any]:
    """Runs `tune` in a new process, and prints its figures."""
    command = [sys.executable, __file__, file, "--steps", str(steps), "--one", base_precision]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    run = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{base_precision:5} frozen {run['frozen_bytes'] / 2**20:4.0f} MiB, peak {run['loaded_gib']:.2f} GiB loaded "
        f"and {run['peak_gib']:.2f} GiB in all, {run['speed']:.0f} tokens/s, "
        f"held-out loss {run['before']:.4f} -> {run['after']:.4f}",
        flush=True,
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--steps", type=int, default=36, help=f"of each run, with {LENGTH} tokens in each")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 3:
        parser.error("--steps must be 3 or more, since the first and the last are not timed")
    if arguments.one:
        print("\n" + json.dumps(tune(arguments.file, arguments.steps, arguments.one)))
        return
    nf4, plain = (measure(arguments.file, arguments.steps, precision) for precision in ("nf4", "fp32"))
    print(f"The layers' matrices take {nf4['matrix_bytes'] / (plain['matrix_bytes'] / 2):.3f} of their bytes in bf16.")
    before, after = (nf4[key] / plain[key] - 1 for key in ("before", "after"))
    print(f"The held-out loss in NF4 is {before:+.1%} of plain LoRA's before tuning, and {after:+.1%} after.")


if __name__ == "__main__":
    main()
