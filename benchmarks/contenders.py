"""What the benchmarks of speed race. Each contender has its own process, and so its own allocator and threads."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from maxtrn.config.editable import default_config
from maxtrn.config.overrides import apply_overrides
from maxtrn.config.presets import Shape, lookup
from maxtrn.config.schema import Config, ModelConfig
from maxtrn.hardware import host
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import MODELS

LOOP, BARE, FP8, MAXTEXT, PEAK = "maxtrn", "maxtrn, bare step", "maxtrn, fp8", "MaxText", "matrix product"
Steps = dict[str, Callable[[], object]]
Ready = Iterator[tuple[Steps, dict[str, Any], Callable[[], int]]]  # With facts, and the device's peak bytes or 0.


def make_config(overrides: list[str], run_dir: str) -> Config:
    config = default_config()
    fixed = ["data.train=synthetic", "data.holdout=0", "train.steps=1000000", f"run.dir={run_dir}"]
    apply_overrides(config, [*fixed, "optimizer.name=adamw", "optimizer.lr=3e-4", *overrides])
    return resolve(config)


@contextlib.contextmanager
def maxtrn_steps(name: str, config: Config) -> Ready:
    """The whole loop (loader, logs, curves, checkpoints), and its jitted step alone on one batch."""
    import jax
    import numpy as np

    import maxtrn
    from maxtrn.hardware.runtime import device_name

    trainer = maxtrn.Trainer(config.replace("train", precision="fp8") if name == FP8 else config)
    loop, batch = trainer.steps(), trainer.layout.shard_batch(trainer.next_batch())

    def bare() -> None:
        # It shares the loop's process, whose peak would otherwise count a second set of temporaries.
        trainer._stepper.prepare_memory(config.data.batch_size)
        trainer.state, metrics = trainer.train_step(trainer.state, batch, learning_rate=np.float32(3e-4))
        jax.block_until_ready(metrics)

    setup, device = trainer.setup, trainer.layout.device
    facts = {
        "about": f"JAX {jax.__version__}, {setup.layout.mesh.size} x {device_name(device)}, {setup.compute.precision}",
        "kernels": str(trainer.kernels),
        "flops_per_token": setup.flops_per_token,
        "mfu_per_token_per_second": setup.mfu(1.0),
    }
    steps: Steps = {name: lambda: next(loop)} | ({BARE: bare} if name == LOOP else {})
    with contextlib.closing(trainer):
        yield steps, facts, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0)


def their_config(transformers: Any, shape: ModelConfig, length: int) -> Any:
    """Transformers' config of the same model."""
    family, _ = lookup(shape.name)
    if family == "llama":  # Described here so that the process, whose memory is measured, does not load JAX.
        return transformers.LlamaConfig(
            vocab_size=shape.vocab_size,
            hidden_size=shape.width,
            intermediate_size=shape.mlp_width,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            tie_word_embeddings=shape.tie_embeddings,
            max_position_embeddings=length,
            use_cache=False,
        )
    from maxtrn.pretrained.configs import write_config

    exported = write_config(Shape(**vars(shape) | {"max_positions": length}), MODELS.get(family).hugging_face)
    return transformers.AutoConfig.for_model(**exported | {"use_cache": False, "pad_token_id": None})


@contextlib.contextmanager
def peer_steps(name: str, config: Config) -> Ready:
    """The same work: forward, backward, clipping and AdamW, with PyTorch's fused optimizer and attention."""
    import torch
    from peers import import_transformers

    transformers = import_transformers()
    shape, data, device = config.model, config.data, "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and host.installed_accelerator() and os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit("maxtrn would run on the accelerator, and this build of torch on the CPU. Install one that sees it.")
    settings = their_config(transformers, shape, data.seq_len)
    options = {"attn_implementation": "sdpa"}
    if experts := re.search(r"(\w+) experts", name):
        options["experts_implementation"] = experts[1]
    model = transformers.AutoModelForCausalLM.from_config(settings, **options).to(device).train()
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

    facts = {"about": f"torch {torch.__version__} on {device}, Transformers {transformers.__version__}"}
    yield {name: step}, facts, lambda: torch.cuda.max_memory_allocated() if device == "cuda" else 0


@contextlib.contextmanager
def product_steps(name: str, config: Config) -> Ready:
    """Large square products in PyTorch, in the quickest type that the hardware has."""
    import torch

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    dtype = torch.bfloat16 if device == "cuda" or host.cpu_has_bf16() else torch.float32
    a, b, out = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    yield {name: lambda: torch.mm(a, b, out=out)[0, 0].item()}, {"work": 2 * size**3}, lambda: 0


def work(name: str, overrides: list[str]) -> None:
    """A contender's process: for each line of input, work for that many seconds and give the work done a second."""
    replies, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as folder:
        config = make_config(overrides, folder)
        ready = {LOOP: maxtrn_steps, FP8: maxtrn_steps, PEAK: product_steps}.get(name, peer_steps)
        with ready(name, config) as (steps, facts, device_bytes):
            for _ in range(2):
                steps[name]()
            print(json.dumps(facts), file=replies, flush=True)
            each = facts.get("work", config.data.batch_size * config.data.seq_len)
            for line in sys.stdin:
                spent, count = dict.fromkeys(steps, 0.0), 0
                # The loop and the bare step alternate step by step: their difference is far below the drift.
                while min(spent.values()) < float(line):
                    for label, step in steps.items():
                        started = time.perf_counter()
                        step()
                        spent[label] += time.perf_counter() - started
                    count += 1
                speeds = {label: count * each / spent[label] for label in steps}
                print(json.dumps([speeds, device_bytes()]), file=replies, flush=True)


class Contender:
    """`peak_bytes` is the accelerator's, or on a CPU the process's."""

    def __init__(
        self, name: str, overrides: list[str], stack: contextlib.ExitStack, variables: dict[str, str] | None = None
    ) -> None:
        print(f"Starting {name}", file=sys.stderr)
        self.name, self.peak_bytes = name, 0
        self._variables = variables or {}
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.facts = self._start(overrides, stack)

    def _start(self, overrides: list[str], stack: contextlib.ExitStack) -> dict[str, Any]:
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", **self._variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        command = [sys.executable, __file__, self.name, *overrides]
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        return json.loads(self._line())

    def run(self, seconds: float) -> dict[str, float]:
        print(seconds, file=self._process.stdin, flush=True)
        speeds, device_bytes = json.loads(self._line())
        self.peak_bytes = device_bytes or self._resident_bytes()
        return speeds

    def _resident_bytes(self) -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1])

    def _line(self) -> str:
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self.name} failed; --peers can leave it out.\n{self._log.read()[-3000:]}")
        return line


class MaxText(Contender):
    """Its own command, in its fastest set-up for a CPU. It is paused between turns, and timed by its step lines."""

    python = Path(os.environ.get("MAXTEXT_PYTHON") or Path(__file__).parents[1] / "build/maxtext/bin/python")

    def _start(self, overrides: list[str], stack: contextlib.ExitStack) -> dict[str, Any]:
        if not self.python.exists():
            sys.exit(f"{self.python} is missing. Run .ci/maxtext, or set MAXTEXT_PYTHON.")
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        config = make_config(overrides, folder)
        shape, data = config.model, config.data
        settings = {
            **{"run_name": "bench", "base_output_directory": folder, "hardware": "cpu", "dataset_type": "synthetic"},
            **dict.fromkeys(("enable_checkpointing", "enable_tensorboard", "log_config", "scan_layers"), False),
            **{"enable_goodput_recording": False, "monitor_goodput": False, "skip_jax_distributed_system": True},
            **{"decoder_block": "llama2", "attention": "dot_product", "remat_policy": "none", "dtype": "float32"},
            **{"base_num_decoder_layers": shape.layers, "base_emb_dim": shape.width, "base_mlp_dim": shape.mlp_width},
            **{"base_num_query_heads": shape.heads, "base_num_kv_heads": shape.kv_heads, "head_dim": shape.head_dim},
            **{"vocab_size": shape.vocab_size, "logits_via_embedding": shape.tie_embeddings, "jax_cache_dir": ""},
            **{"max_target_length": data.seq_len, "per_device_batch_size": data.batch_size, "steps": 100_000},
        }
        home = next(self.python.parents[1].glob("lib/python3.*/site-packages/maxtext"))
        command = [self.python, "-um", "maxtext.trainers.pre_train.train", home / "configs/base.yml"]
        command += [f"{key}={value}" for key, value in settings.items()]
        environment = {**os.environ, "DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder, text=True, **pipes))
        stack.callback(self._process.kill)
        self._tokens = data.batch_size * data.seq_len
        for _ in range(4):
            self._await_step()
        self._process.send_signal(signal.SIGSTOP)
        return {"about": f"MaxText {next(home.parent.glob('maxtext-*.dist-info')).stem.partition('-')[2]}, fp32"}

    def run(self, seconds: float) -> dict[str, float]:
        self._process.send_signal(signal.SIGCONT)
        self._await_step()  # The one that the pause cut in two.
        started, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < seconds:
            self._await_step()
            count += 1
        self._process.send_signal(signal.SIGSTOP)
        self.peak_bytes = self._resident_bytes()
        return {self.name: count * self._tokens / spent}

    def _await_step(self) -> None:
        while "completed step:" not in (line := self._line()):
            self._log.write(line)


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2:])
