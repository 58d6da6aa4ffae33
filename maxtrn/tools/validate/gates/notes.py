"""What a log says between its step lines: the size of the job, its starts and ends, and its own summaries."""

import math
import re
from collections.abc import Callable, Iterator

NUMBER = r"[-+]?(?:(?:\d+(?:,\d{3})*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_COUNT = r"(\d[\d,]{0,19})"


def to_float(text: str) -> float:
    return float(text.replace(",", ""))


def _product(*texts: str) -> float:
    return math.prod(float(factor) for text in texts for factor in re.findall(r"\d+", text))


def _one() -> float:
    return 1


# Each is a name, some text that spares most lines the pattern, the pattern, and what turns its groups to a number.
# `start` is a line that each start prints once; `done` follows the last step; `enough` ends a run early on purpose.
_NOTES: list[tuple[str, str, str, Callable[..., float]]] = [
    # maxtrn
    *((name, "maxtrn ", r"(?:^|INFO )maxtrn \d+\.\d+\S*$", _one) for name in ("start", "maxtrn")),
    ("devices", " devices ", rf"  devices +{_COUNT} x ", to_float),
    ("flops_per_token", " flops ", rf"  flops +{_COUNT} a token", to_float),
    ("steps", " steps ", rf"  steps +{_COUNT} of \d+ x ", to_float),
    ("global_batch", " steps ", rf"  steps +\S+ of {_COUNT} x \d+ tokens(?!.*growing)", to_float),
    ("seq_len", " steps ", rf"  steps +\S+ of \d+ x {_COUNT} tokens", to_float),
    ("resumed_from", "Resuming from", rf"Resuming from step {_COUNT}", to_float),
    ("skipped", "Skipped step", rf"Skipped step {_COUNT}: its loss", to_float),
    ("stopped", "Stopped and saved", r"Stopped and saved at step", _one),
    ("enough", "Stopping early", r"Stopping early: ", _one),
    # MaxText
    ("start", "Config param steps", r"Config param steps: ", _one),
    ("steps", "Config param steps", rf"Config param steps: {_COUNT}", to_float),
    ("devices", "Num_devices", rf"Num_devices: {_COUNT}", to_float),
    ("resumed_from", "restoring from", rf"restoring from this run's directory.*? step {_COUNT}", to_float),
    ("enough", "Training stopped", r"Training stopped: Target loss", _one),
    ("stopped", "Training stopped", r"Training stopped: (?!Target loss)", _one),
    ("save_seconds", "Finished save", rf"Finished save in ({NUMBER}) seconds", to_float),
    ("load_seconds", "/jax/orbax/read", rf"/jax/orbax/read.*?time elapsed: ({NUMBER}) s", to_float),
    # Megatron, and the summary that ROCm's scripts append
    ("start", "before the start", r"\[before the start of training step\]", _one),
    ("devices", "world_size .", rf"\sworld_size \.+ {_COUNT}", to_float),
    ("seq_len", "seq_length .", rf"\sseq_length \.+ {_COUNT}", to_float),
    ("resumed_from", "successfully loaded", rf"successfully loaded checkpoint .* at iteration +{_COUNT}", to_float),
    ("done", "after training", r"\[after training is done\]", _one),
    ("mem_usage_gb", "max reserved", rf"\| max reserved: ({NUMBER})", lambda mib: to_float(mib) / 1024),
    ("throughput_per_gpu", "throughput per GPU:", rf"throughput per GPU:\s+({NUMBER})", to_float),
    ("tokens_per_gpu", "tokens/GPU/s:", rf"tokens/GPU/s:\s+({NUMBER})", to_float),
    ("elapsed_time_per_iteration", "per iteration:", rf"elapsed time per iteration:\s+({NUMBER})", to_float),
    ("mem_usage", "mem usages:", rf"mem usages:\s+({NUMBER})", to_float),
    # TorchTitan
    ("start", "Training starts", r"Training starts at step", _one),
    ("resumed_from", "Training starts", rf"Training starts at step {_COUNT}", lambda step: to_float(step) - 1),
    ("steps", "total steps", rf", total steps {_COUNT} \(warmup", to_float),
    ("global_batch", "total steps", rf"global batch size {_COUNT}", to_float),
    ("seq_len", "total steps", rf"sequence length {_COUNT}", to_float),
    ("step_tokens", "total steps", rf"{_COUNT} tokens per train step", to_float),
    ("devices", "device mesh", r"-D device mesh with \[.*\], \[([\d, ]+)\]", _product),
    ("devices", "device mesh", r"parallelism: (pp=\d+, dp_replicate=\d+, dp_shard=\d+, cp=\d+, tp=\d+)", _product),
    ("done", "Training completed", r"Training completed$", _one),
    ("stopped", "Ran out of data", r"Ran out of data", _one),
    ("save_seconds", "Finished s", rf"Finished s\w+ the checkpoint .*?in ({NUMBER}) seconds", to_float),
    ("load_seconds", "Finished loading", rf"Finished loading the checkpoint in ({NUMBER}) seconds", to_float),
]
_COMPILED = [(name, sign, re.compile(pattern), convert) for name, sign, pattern, convert in _NOTES]


def notes_in(line: str) -> Iterator[tuple[str, float]]:
    for name, sign, pattern, convert in _COMPILED:
        if sign in line and (found := pattern.search(line)):
            yield name, convert(*found.groups())
