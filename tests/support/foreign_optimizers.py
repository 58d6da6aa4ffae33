"""Tiny jobs that megatron-core trained, and saved with their optimizers. `megatron_jobs/write.py` made them."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SAVED_AT = 4
# The forms in which the job `llama`, which alone has real losses, was saved.
FORMS = ("legacy", "dp_reshardable", "dp_zero_gather_scatter", "fully_reshardable")


def unpack(folder, job=""):
    """Writes `folder/JOB/FORM` and `folder/JOB/expected.npz`, for every job or for one. Returns `folder`."""
    for path in Path(__file__).with_name("megatron_jobs").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and job in ("", member.name.partition("/")[0]):
                    (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def continued_megatron_job(folder, form="dp_reshardable"):
    """Returns the overrides of `base` that go on from step 4 of a job, and Megatron's own losses for steps 5 to 8."""
    job = unpack(folder, "llama") / "llama"
    row = np.arange(32) ** 2 // 3 % 32  # The job's only row. Its last target is its first token.
    pq.write_table(pa.table({"input_ids": [np.append(np.tile(row, 80), row[0])]}), folder / "ids.parquet")
    settings = {
        **{"model.init_from": job / form, "train.continue_job": True, "run.dir": folder / "run"},
        **{"data.train": folder / "ids.parquet", "data.seq_len": 32, "data.batch_size": 8, "data.holdout": 0},
        **{"train.steps": 8, "train.precision": "fp32", "train.log_every": 1, "train.eval_every": 0},
        **{"train.sample_tokens": 0, "train.tensorboard": False, "mesh.cpu_devices": 1},
        **{"optimizer.name": "adamw", "optimizer.lr": 0.02, "optimizer.beta1": 0.9, "optimizer.beta2": 0.95},
        **{"optimizer.eps": 1e-8, "optimizer.weight_decay": 0.1, "optimizer.clip_norm": 1.0},
        **{"optimizer.schedule": "cosine", "optimizer.schedule_style": "megatron", "optimizer.warmup_steps": 2},
        "optimizer.min_lr_ratio": 0.1,
    }
    losses = np.load(job / "expected.npz")["losses"][SAVED_AT:].tolist()
    return [f"{key}={value}" for key, value in settings.items()], losses
