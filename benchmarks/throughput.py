"""Training speed of maxtrn's own loop beside Transformers on PyTorch, as ratios from one run.

    python benchmarks/throughput.py [--rounds N] [--seconds S] [--json] [KEY=VALUE ...]

Each contender has its own process, so none inherits another's allocator or threads. They take turns,
so a busy machine slows them alike; a ratio is the median over the rounds of that round's ratio.
Overrides apply to maxtrn, and those of the model's and the batch's shape to the peers as well.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from maxtrn.config.checking import resolve
from maxtrn.config.loading import default_config
from maxtrn.config.overrides import apply_overrides
from maxtrn.config.schema import Config

REFERENCE_SHAPE = [
    *("model.layers=4", "model.width=256", "model.heads=4", "model.mlp_width=768", "model.vocab_size=4096"),
    *("model.tie_embeddings=false", "data.batch_size=8", "data.seq_len=256", "optimizer.name=adamw"),
]
LOOP, BARE = "maxtrn", "maxtrn, bare step"
PEERS = [f"Transformers, {mode}, {dtype}" for mode in ("eager", "compiled") for dtype in ("fp32", "bf16")]
HOPELESS = 0.4  # A peer this far behind the fastest after the first round takes no more turns.
Steps = dict[str, Callable[[], object]]


def make_config(overrides: list[str], run_dir: str) -> Config:
    config = default_config()
    fixed = ["data.train=synthetic", "data.holdout=0", "train.steps=1000000", "optimizer.lr=3e-4", f"run.dir={run_dir}"]
    apply_overrides(config, [*REFERENCE_SHAPE, *fixed, *overrides])
    return resolve(config)


@contextlib.contextmanager
def maxtrn_steps(config: Config) -> Iterator[tuple[Steps, str]]:
    """The whole loop (loader, logs, curves, checkpoints), and its jitted step alone on one batch."""
    import jax
    import numpy as np

    import maxtrn
    from maxtrn.hardware.runtime import device_name

    trainer = maxtrn.Trainer(config)
    loop, batch = trainer.steps(), trainer.layout.shard_batch(trainer.next_batch())

    def bare() -> None:
        trainer.state, metrics = trainer.train_step(trainer.state, batch, learning_rate=np.float32(3e-4))
        jax.block_until_ready(metrics)

    layout = trainer.layout
    about = (
        f"JAX {jax.__version__}, {layout.mesh.size} x {device_name(layout.device)}, {trainer.setup.compute.precision}"
    )
    with contextlib.closing(trainer):
        yield {LOOP: lambda: next(loop), BARE: bare}, about


@contextlib.contextmanager
def peer_steps(name: str, config: Config) -> Iterator[tuple[Steps, str]]:
    """The same work: forward, backward, clipping and AdamW, with PyTorch's fused optimizer and attention."""
    import torch
    from peers import import_transformers

    transformers = import_transformers()
    shape, data, device = config.model, config.data, "cuda" if torch.cuda.is_available() else "cpu"
    settings = transformers.LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.tie_embeddings,
        max_position_embeddings=data.seq_len,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="sdpa").to(device).train()
    forward = torch.compile(model) if "compiled" in name else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def step() -> float:
        tokens = torch.randint(settings.vocab_size, (data.batch_size, data.seq_len), device=device)
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in name):
            loss = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    yield {name: step}, f"torch {torch.__version__} on {device}, Transformers {transformers.__version__}"


def work(name: str, overrides: list[str]) -> None:
    """A contender's process: for each line of input, train for that many seconds and give tokens a second."""
    replies, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as folder:
        config = make_config(overrides, folder)
        with maxtrn_steps(config) if name == LOOP else peer_steps(name, config) as (steps, about):
            for step in [*steps.values()] * 2:
                step()
            print(json.dumps(about), file=replies, flush=True)
            for line in sys.stdin:
                spent, count = dict.fromkeys(steps, 0.0), 0
                # The loop and the bare step alternate step by step: their difference is far below the drift.
                while min(spent.values()) < float(line):
                    for label, step in steps.items():
                        started = time.perf_counter()
                        step()
                        spent[label] += time.perf_counter() - started
                    count += 1
                tokens = count * config.data.batch_size * config.data.seq_len
                print(json.dumps({label: tokens / spent[label] for label in steps}), file=replies, flush=True)


class Contender:
    def __init__(self, name: str, overrides: list[str], stack: contextlib.ExitStack) -> None:
        print(f"Starting {name}", file=sys.stderr)
        self.name, self._log = name, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, str(Path(__file__)), "--worker", name, *overrides]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        self.about = self._reply()

    def run(self, seconds: float) -> dict[str, float]:
        print(seconds, file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self.name} failed; --peers can leave it out.\n{self._log.read()[-3000:]}")
        return json.loads(line)


def compare(arguments: argparse.Namespace) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        names = [LOOP, *(peer for peer in PEERS if any(word in peer for word in arguments.peers))]
        contenders = [Contender(name, arguments.overrides, stack) for name in names]
        about = list(dict.fromkeys(contender.about for contender in contenders))
        for number in range(arguments.rounds):
            for contender in contenders[:: -1 if number % 2 else 1]:
                for label, speed in contender.run(arguments.seconds).items():
                    speeds.setdefault(label, []).append(speed)
            fastest = max(speeds[name][0] for name in names[1:])
            contenders = [one for one in contenders if one.name == LOOP or speeds[one.name][0] > HOPELESS * fastest]

    def ratios(label: str) -> list[float]:
        return [ours / theirs for ours, theirs in zip(speeds[LOOP], speeds[label], strict=False)]

    medians = {label: statistics.median(values) for label, values in speeds.items()}
    best = max(names[1:], key=medians.__getitem__)
    return {
        "software": about,
        "tokens_per_second": medians,
        "maxtrn_ratio": {label: statistics.median(ratios(label)) for label in speeds},
        "fastest_peer": best,
        "ratio_to_fastest_peer": statistics.median(ratios(best)),
        "ratio_range": [min(ratios(best)), max(ratios(best))],
        "loop_overhead": 1 / statistics.median(ratios(BARE)) - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=3.0, help="length of one turn")
    parser.add_argument("--peers", type=lambda text: text.split(";"), default=[""], help='as in "eager, fp32;compiled"')
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.worker:
        work(arguments.worker, arguments.overrides)
        return
    report = compare(arguments)
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    print(*report["software"], f"\n{'':<32}{'tokens/s':>10}{'maxtrn / this':>16}", sep="\n")
    for label, speed in report["tokens_per_second"].items():
        print(f"{label:<32}{speed:>10,.0f}{report['maxtrn_ratio'][label]:>16.2f}")
    low, high = report["ratio_range"]
    print(f"\nRatio to the fastest peer: {report['ratio_to_fastest_peer']:.2f} (rounds: {low:.2f} to {high:.2f})")
    print(f"The loop adds {report['loop_overhead']:.1%} to the bare step.")


if __name__ == "__main__":
    main()
