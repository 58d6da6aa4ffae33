"""LoRA SFT on Dolly and then DPO on preference pairs, with SmolLM2-135M-Instruct, beside TRL with PEFT.

    python benchmarks/finetune.py FOLDER    # which holds dolly.jsonl and preference.jsonl

Both sides take the same rows, rank, targets, rate and precision, and about as many tokens a step. Each run is a process
of its own, whose peak resident memory is reported. Speed is real tokens a second, without the first step. TRL is run
in several set-ups, and the ratio is to the fastest.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from peers import import_transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {"sft": "dolly.jsonl", "dpo": "preference.jsonl"}
RANK, RATES, LENGTH, ROWS = 16, {"sft": 5e-4, "dpo": 2e-4}, 512, 2
# The options of TRL's config. Its batches of single examples are sized to hold about ROWS x LENGTH tokens.
PEERS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "packed": {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS},
        "packed, both rows at once": {"packing": True, "per_device_train_batch_size": ROWS},
        "padded": {"per_device_train_batch_size": 5},
    },
    "dpo": {"padded": {"per_device_train_batch_size": 7}},
}


def ours(objective: str, folder: Path, work: Path, steps: int) -> dict[str, Any]:
    import maxtrn

    start = MODEL if objective == "sft" else work / "sft"
    settings = [f"model.init_from={start}", f"data.train={folder / FILES[objective]}", f"run.dir={work / objective}"]
    settings += [
        f"lora.rank={RANK}",
        f"optimizer.lr={RATES[objective]}",
        f"train.steps={steps}",
        "train.precision=fp32",
    ]
    settings += [f"data.seq_len={LENGTH}", f"data.batch_size={ROWS}", "data.holdout_max_tokens=8192"]
    settings.append("data.overlong=truncate")  # As the peer does.
    trainer = maxtrn.Trainer(
        maxtrn.load_config(objective, [*settings, "train.log_every=1000", "train.tensorboard=false"])
    )
    before, tokens, seconds = trainer.evaluate(), 0, 0.0
    real = int((trainer.next_batch()["segments"] >= 0).sum())
    for metrics in trainer.steps():
        if metrics["step"] > 1:
            tokens, seconds = tokens + real, seconds + metrics["step_seconds"]
        real = int((trainer.next_batch()["segments"] >= 0).sum())
    scores = {
        key: [row[f"val_{key}"] for row in (before, trainer.progress.validation)]
        for key in ("loss", "accuracy")
        if f"val_{key}" in before
    }
    return {"speed": tokens / seconds, "fill": trainer.data.fill, **scores}


def _rows(objective: str, folder: Path) -> list[dict[str, Any]]:
    def turn(role: str, *texts: str) -> list[dict[str, str]]:
        return [{"role": role, "content": "\n\n".join(filter(None, texts))}]

    rows = map(json.loads, (folder / FILES[objective]).read_text().splitlines())
    if objective == "sft":
        return [
            {
                "prompt": turn("user", row["instruction"], row["context"]),
                "completion": turn("assistant", row["response"]),
            }
            for row in rows
        ]
    return [{key: turn("user" if key == "prompt" else "assistant", text) for key, text in row.items()} for row in rows]


def theirs(objective: str, folder: Path, work: Path, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    transformers = import_transformers()
    import datasets
    import peft
    import trl

    counts, times = [], []
    kind, config = (trl.SFTTrainer, trl.SFTConfig) if objective == "sft" else (trl.DPOTrainer, trl.DPOConfig)

    class Counting(kind):  # type: ignore[misc, valid-type]
        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            mask = inputs.get("attention_mask")
            counts.append((self.state.global_step, inputs["input_ids"].numel() if mask is None else int(mask.sum())))
            return super().training_step(model, inputs, *others)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            times.append(time.perf_counter())

    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    Counting(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=config(
            str(work / "trl"), max_steps=steps, max_length=LENGTH, learning_rate=RATES[objective], **plain | options
        ),
        train_dataset=datasets.Dataset.from_list(_rows(objective, folder)),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return {"speed": sum(count for step, count in counts if step) / (times[-1] - times[0])}


def measure(*arguments: Any) -> dict[str, Any]:
    """One of the two functions above, in a new process."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, __file__, "--one", json.dumps(arguments, default=str)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=30, help="of each of maxtrn's runs")
    parser.add_argument("--peer-steps", type=int, default=8, help="of each of TRL's")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        objective, folder, work, *more = json.loads(arguments.one)
        found = (theirs if len(more) > 1 else ours)(objective, Path(folder), Path(work), *more)
        print("\n" + json.dumps({**found, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))
        return
    if not arguments.folder:
        parser.error("give the folder of the two files")
    with tempfile.TemporaryDirectory() as work:
        for objective, peers in PEERS.items():
            own = measure(objective, arguments.folder, work, arguments.steps)
            changes = ", ".join(
                f"{key} {own[key][0]:.3f} -> {own[key][1]:.3f}" for key in ("loss", "accuracy") if key in own
            )
            print(f"{objective}: held-out {changes}; rows are {own['fill']:.1%} real tokens")
            print(f"  {'maxtrn':32}{own['speed']:7.1f} tokens/s {own['memory']:6.2f} GiB", flush=True)
            found = []
            for name, options in peers.items():
                found.append(peer := measure(objective, arguments.folder, work, arguments.peer_steps, options))
                print(f"  {'TRL, ' + name:32}{peer['speed']:7.1f} tokens/s {peer['memory']:6.2f} GiB", flush=True)
            best = max(found, key=lambda peer: peer["speed"])
            speed, memory = (own[key] / best[key] for key in ("speed", "memory"))
            print(f"  against the fastest: {speed:.2f}x the speed, {memory:.2f}x the memory")


if __name__ == "__main__":
    main()
