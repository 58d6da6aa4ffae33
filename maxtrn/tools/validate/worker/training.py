"""A training run in which every rank tells each step, and which saves only when it is asked to."""

import contextlib
import itertools
import os
import random
import time
import zlib
from collections.abc import Generator
from typing import Any, cast

import jax
import numpy as np

from maxtrn.config.presets import Shape
from maxtrn.hardware import host, runtime
from maxtrn.parallel.mesh import find_devices
from maxtrn.storage.metrics import Row
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.messages import say
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.view import TrainerView
from maxtrn.training.run import summaries
from maxtrn.training.setup import runtime_options
from maxtrn.training.trainer import Trainer


class _Enough(Exception):
    """Ends the loop without the checkpoint that its own end would write."""


class _Telling(Callback):
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        if row["step"] <= self._steps:
            say("row", row)


def generated_text() -> list[str]:
    """Two megabytes, the same on every host, of made-up words that are as uneven in their use as real ones."""
    draw = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ["".join(draw.choices(syllables, k=1 + rank % 4)) for rank in range(2000)]
    shares = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [" ".join(draw.choices(words, cum_weights=shares, k=3000)) for _ in range(128)]


def state_digest(trainer: Trainer) -> str:
    """Of this process's part of the weights and the optimizer's state, and of the batch that comes next."""
    digest = 0
    for array in jax.tree.leaves(trainer.state):
        for shard in array.addressable_shards:
            digest = zlib.crc32(np.asarray(shard.data).tobytes(), digest)
    for rows in jax.tree.leaves(trainer.next_batch()):
        digest = zlib.crc32(rows.tobytes(), digest)
    return f"{digest:08x}"


def train(job: Job) -> Trainer:
    accelerator = host.installed_accelerator()
    if job.save_step and accelerator and accelerator.vendor != "neuron":
        # A GPU's scatters otherwise add in any order, and no two runs are equal.
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
    rough = job.config()
    devices = find_devices(rough.mesh, options=runtime_options(rough)) if job.rows_per_device else ()
    text = None if "data.train" in job.settings else generated_text()
    started = time.monotonic()
    trainer = Trainer(job.config(len(devices)), [_Telling(job.steps)], data=text)
    config = trainer.config
    layout = trainer.layout
    seconds = time.monotonic() - started
    facts = {
        **{"devices": layout.mesh.size, "platform": layout.device.platform, "mesh": layout.describe()},
        **{"device": runtime.device_name(layout.device), "parameters": trainer.setup.model.parameter_count},
        **{"batch_size": config.data.batch_size, "seq_len": config.data.seq_len, "step": trainer.step},
        "flops_per_token": trainer.setup.model.flops_per_token(Shape(**vars(config.model)), config.data.seq_len),
    }
    say("start", facts)
    if trainer.step:
        say("checkpoint", {"step": trainer.step, "seconds": seconds, "digest": state_digest(trainer)})
    steps = cast(Generator[dict[str, Any], None, None], trainer.steps())
    with contextlib.suppress(_Enough):
        for _ in steps:
            if trainer.step == job.save_step:
                digest = state_digest(trainer)
                started = time.monotonic()
                trainer.save()
                trainer.store.wait()
                say("checkpoint", {"step": trainer.step, "seconds": time.monotonic() - started, "digest": digest})
            if trainer.step == config.steps:
                digest = state_digest(trainer) if job.save_step else ""
                peak, most = summaries.device_memory(layout)
                say("end", {"digest": digest, "memory_gib": peak / 2**30, "memory_share": peak / most})
                steps.throw(_Enough())
    return trainer
